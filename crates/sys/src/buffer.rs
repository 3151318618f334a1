//! Cursors over the program's buffers.
#![allow(unsafe_code)]

use crate::copy::try_copy;
use crate::memory::Span;
use crate::{Errno, Result};
use libc::iovec;
use std::ptr;

/// The kernel's cap on one transfer.
const MOST_BYTES: usize = 0x7fff_f000;
const MOST_PARTS: usize = 1024;

/// Whether `address` lies in user space and outside the first page. The hooks answer `EFAULT` for any other. They
/// cannot detect an unmapped address within that range without a system call.
pub fn is_plausible<T>(address: *const T) -> bool {
    (4096..1 << 56).contains(&address.addr())
}

#[derive(Clone, Copy)]
struct Cursor<'a> {
    next: *mut u8,
    /// Bytes left at `next`.
    room: usize,
    rest: &'a [iovec],
    remaining: usize,
    done: usize,
}

impl<'a> Cursor<'a> {
    fn single(next: *mut u8, len: usize) -> Self {
        let len = len.min(MOST_BYTES);
        Self { next, room: len, rest: &[], remaining: len, done: 0 }
    }

    #[inline]
    unsafe fn checked(buffers: Buffers) -> Result<Self> {
        let check = |start: *mut u8, len: usize| match len {
            0 => Ok(0),
            _ if len > isize::MAX as usize => Err(Errno::INVAL),
            _ if is_plausible(start) => Ok(len),
            _ => Err(Errno::FAULT),
        };
        let rest = match buffers {
            Buffers::One(_, len) if len > isize::MAX as usize => return Err(Errno::FAULT),
            Buffers::One(start, len) => return Ok(Self::single(start, check(start, len)?)),
            Buffers::Many(_, 0) => &[],
            Buffers::Many(_, count) if count > MOST_PARTS => return Err(Errno::INVAL),
            Buffers::Many(parts, _) if !is_plausible(parts) => return Err(Errno::FAULT),
            // SAFETY: the caller vouches for the array.
            Buffers::Many(parts, count) => unsafe { std::slice::from_raw_parts(parts, count) },
        };
        let mut total = 0;
        for part in rest {
            total = (total + check(part.iov_base.cast(), part.iov_len)?).min(MOST_BYTES);
        }
        Ok(Self { next: ptr::null_mut(), room: 0, rest, remaining: total, done: 0 })
    }

    /// Moves past at most `len` bytes, and returns how many. For each contiguous piece it calls `visit` with the
    /// piece's address, the bytes moved before it, and its length.
    #[inline(always)]
    fn advance(&mut self, len: usize, mut visit: impl FnMut(*mut u8, usize, usize)) -> usize {
        let (len, mut moved) = (len.min(self.remaining), 0);
        // For a single buffer the compiler knows that no parts follow, and leaves the loop out.
        if self.rest.is_empty() && len != 0 {
            visit(self.next, 0, len);
            (self.next, self.room, moved) = (self.next.wrapping_add(len), self.room - len, len);
        }
        while moved < len {
            if self.room == 0 {
                let Some((part, rest)) = self.rest.split_first() else { break };
                (self.next, self.room, self.rest) = (part.iov_base.cast(), part.iov_len, rest);
                continue;
            }
            let piece = self.room.min(len - moved);
            visit(self.next, moved, piece);
            self.next = self.next.wrapping_add(piece);
            self.room -= piece;
            moved += piece;
        }
        self.remaining -= moved;
        self.done += moved;
        moved
    }

    fn remainder(mut self) -> Parts {
        if self.rest.is_empty() {
            return Parts::One([iovec { iov_base: self.next.cast(), iov_len: self.remaining }]);
        }
        let mut parts = Vec::new();
        self.advance(usize::MAX, |start, _, iov_len| parts.push(iovec { iov_base: start.cast(), iov_len }));
        Parts::Many(parts)
    }
}

/// The buffer argument of a C call: a pointer with a length, or an `iovec` array with its count.
#[derive(Clone, Copy)]
pub enum Buffers {
    One(*mut u8, usize),
    Many(*const iovec, usize),
}

impl Buffers {
    /// The buffer of a `send` or `recv`. The kernel shortens an oversized length for those calls, whereas `read`
    /// and `write` fail.
    pub fn clamped(start: *const libc::c_void, len: usize) -> Self {
        Self::One(start.cast_mut().cast(), len.min(MOST_BYTES))
    }
}

/// The unused part of a cursor, as an `iovec` array for `sendmsg` or `recvmsg`.
pub(super) enum Parts {
    One([iovec; 1]),
    Many(Vec<iovec>),
}

impl Parts {
    pub(super) fn as_slice(&self) -> &[iovec] {
        match self {
            Self::One(part) => part,
            Self::Many(parts) => parts,
        }
    }
}

/// Bytes to send, and how many of them are done. A clone keeps its own position, so a caller can copy from one and
/// discard it if the send is refused.
#[derive(Clone)]
pub struct Source<'a>(Cursor<'a>);

impl<'a> Source<'a> {
    pub fn from_slice(bytes: &'a [u8]) -> Self {
        Self(Cursor::single(bytes.as_ptr().cast_mut(), bytes.len()))
    }

    /// # Safety
    /// Every plausible address in `buffers` must be readable for its length during `'a`.
    #[inline]
    pub unsafe fn new(buffers: Buffers) -> Result<Self> {
        // SAFETY: the same contract as this function's.
        unsafe { Cursor::checked(buffers) }.map(Self)
    }

    /// Runs `body` with no more than `len` bytes remaining.
    #[inline]
    pub fn at_most<R>(&mut self, len: usize, body: impl FnOnce(&mut Self) -> R) -> R {
        let hidden = self.0.remaining.saturating_sub(len);
        self.0.remaining -= hidden;
        let result = body(self);
        self.0.remaining += hidden;
        result
    }

    pub fn remaining(&self) -> usize {
        self.0.remaining
    }

    pub fn done(&self) -> usize {
        self.0.done
    }

    pub fn skip(&mut self, len: usize) {
        self.0.advance(len, |_, _, _| {});
    }

    /// Copies as many bytes as both sides have, and returns how many.
    #[inline(always)]
    pub fn copy_to(&mut self, target: Span) -> usize {
        // SAFETY: `advance` stays inside the buffers and inside the span's length.
        let copy = |from: *mut u8, at, len| unsafe { ptr::copy_nonoverlapping(from, target.as_ptr().add(at), len) };
        self.0.advance(target.len(), copy)
    }

    /// Like `copy_to`, and returns false if a page of the buffers is missing. The position is of no use after that.
    #[inline(always)]
    #[must_use]
    pub fn try_copy_to(&mut self, target: Span) -> bool {
        let mut is_whole = true;
        // SAFETY: `advance` stays inside the buffers and inside the span's length.
        self.0
            .advance(target.len(), |from, at, len| is_whole &= unsafe { try_copy(target.as_ptr().add(at), from, len) });
        is_whole
    }

    /// Like `try_copy_to`, and stays where it was if that fails.
    #[inline(always)]
    #[must_use]
    pub fn copy_all_to(&mut self, target: Span) -> bool {
        let bookmark = self.0;
        let is_whole = self.try_copy_to(target);
        if !is_whole {
            self.0 = bookmark;
        }
        is_whole
    }

    /// Why a send has taken none of the next `len` bytes: `EFAULT` if one of their pages is missing, or else `EAGAIN`.
    #[cold]
    pub fn refusal(&self, len: usize) -> Errno {
        let (mut cursor, mut byte, mut is_whole) = (self.0, 0, true);
        cursor.advance(len, |from, _, len| {
            // SAFETY: `advance` stays inside the buffers, and passes no empty piece.
            let has_page = |offset| unsafe { try_copy(&raw mut byte, from.add(offset), 1) };
            is_whole &= (0..len).step_by(4096).chain([len - 1]).all(has_page);
        });
        if is_whole { Errno::AGAIN } else { Errno::FAULT }
    }

    pub(super) fn remainder(&self) -> Parts {
        self.0.remainder()
    }
}

/// The buffers of a receive, and how much of them is filled.
pub struct Sink<'a> {
    cursor: Cursor<'a>,
    discards: bool,
    has_faulted: bool,
}

impl<'a> Sink<'a> {
    pub fn from_slice(bytes: &'a mut [u8]) -> Self {
        Self { cursor: Cursor::single(bytes.as_mut_ptr(), bytes.len()), discards: false, has_faulted: false }
    }

    /// # Safety
    /// Every plausible address in `buffers` must be writable for its length during `'a`.
    #[inline]
    pub unsafe fn new(buffers: Buffers) -> Result<Self> {
        // SAFETY: the same contract as this function's.
        unsafe { Cursor::checked(buffers) }.map(|cursor| Self { cursor, discards: false, has_faulted: false })
    }

    /// Counts up to `len` bytes and stores none, as `MSG_TRUNC` asks.
    pub fn discarding(len: usize) -> Self {
        Self { cursor: Cursor::single(ptr::null_mut(), len), discards: true, has_faulted: false }
    }

    pub fn discards(&self) -> bool {
        self.discards
    }

    /// Runs `fill`, and then moves back to the earlier position, so that the next copy overwrites what `fill`
    /// stored.
    pub fn tentatively<R>(&mut self, fill: impl FnOnce(&mut Self) -> R) -> R {
        let bookmark = self.cursor;
        let result = fill(self);
        self.cursor = bookmark;
        result
    }

    /// Runs `fill`, and returns its result. If that is false, the sink moves back as after `tentatively`.
    #[inline(always)]
    pub fn keep_if(&mut self, fill: impl FnOnce(&mut Self) -> bool) -> bool {
        let bookmark = self.cursor;
        let keeps = fill(self);
        if !keeps {
            self.cursor = bookmark;
        }
        keeps
    }

    /// Runs `body` with no more than `len` bytes remaining.
    #[inline]
    pub fn at_most<R>(&mut self, len: usize, body: impl FnOnce(&mut Self) -> R) -> R {
        let hidden = self.cursor.remaining.saturating_sub(len);
        self.cursor.remaining -= hidden;
        let result = body(self);
        self.cursor.remaining += hidden;
        result
    }

    pub fn remaining(&self) -> usize {
        self.cursor.remaining
    }

    pub fn done(&self) -> usize {
        self.cursor.done
    }

    pub fn skip(&mut self, len: usize) {
        self.cursor.advance(len, |_, _, _| {});
    }

    /// Copies as many bytes as both sides have, and returns how many.
    #[inline(always)]
    pub fn copy_from(&mut self, origin: Span) -> usize {
        let discards = self.discards;
        self.cursor.advance(origin.len(), |to, at, len| {
            if !discards {
                // SAFETY: `advance` stays inside the buffers and inside the span's length.
                unsafe { ptr::copy_nonoverlapping(origin.as_ptr().add(at), to, len) }
            }
        })
    }

    /// Like `copy_from`, except that a missing page in the buffers makes `has_faulted` true. The caller must then move back.
    #[inline(always)]
    pub fn try_copy_from(&mut self, origin: Span) {
        let Self { cursor, discards, has_faulted } = self;
        cursor.advance(origin.len(), |to, at, len| {
            // SAFETY: `advance` stays inside the buffers and inside the span's length.
            *has_faulted |= !*discards && !unsafe { try_copy(to, origin.as_ptr().add(at), len) };
        });
    }

    /// Copies as many bytes as both sides have, and returns how many. That is none if it makes `has_faulted` true.
    #[inline(always)]
    pub fn copy_all_from<'b>(&mut self, origins: impl IntoIterator<Item = Span<'b>>) -> usize {
        let before = self.done();
        self.keep_if(|sink| {
            origins.into_iter().filter(|origin| origin.len() != 0).for_each(|origin| sink.try_copy_from(origin));
            !sink.has_faulted
        });
        self.done() - before
    }

    #[inline(always)]
    pub fn has_faulted(&self) -> bool {
        self.has_faulted
    }

    pub(super) fn remainder(&self) -> Parts {
        self.cursor.remainder()
    }
}
