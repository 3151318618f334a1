//! Private descriptors that a forked child must close.
//!
//! A child that kept them would keep its parent's connections, ports and devices alive. The child cannot reach the
//! objects that own them, whose locks may be held, so one table lists them all.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::io::Errno;

use runtime::lock::Lock;
use runtime::private::{self, PrivateField};

/// The descriptors, keyed by the address of the field that holds the number. This lock is taken only under
/// `private::lock`, which the fork handlers hold, so a child never inherits it locked.
static ADOPTED: Lock<BTreeMap<usize, PrivateField>> = Lock::new(BTreeMap::new());

/// A descriptor whose number is stored in its owner's structure, such as one of libibverbs'. While this exists, the
/// descriptor has a private number and a forked child closes it. Drop this just before the owner closes it.
pub struct Adopted(&'static AtomicI32);

impl Adopted {
    /// # Safety
    /// As for [`PrivateField::adopt`].
    pub(super) unsafe fn new(field: *mut c_int) -> Result<Self, Errno> {
        // SAFETY: the caller vouches for the field.
        let (private, home) = unsafe { (PrivateField::adopt(field)?, AtomicI32::from_ptr(field)) };
        let _no_fork = private::lock();
        ADOPTED.lock().insert(field.addr(), private);
        Ok(Self(home))
    }
}

impl AsFd for Adopted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open while it is adopted, and a child uses nothing that it inherited.
        unsafe { BorrowedFd::borrow_raw(self.0.load(Ordering::Acquire)) }
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        let no_fork = private::lock();
        let private = ADOPTED.lock().remove(&self.0.as_ptr().addr());
        drop(no_fork);
        drop(private);
    }
}

/// A descriptor that we own, at a private number, and that a forked child closes.
pub struct Uninherited {
    adopted: Adopted,
    _number: Number,
}

struct Number(Box<AtomicI32>);

impl Drop for Number {
    fn drop(&mut self) {
        // SAFETY: we own the descriptor, and its adoption has ended.
        unsafe { rustix::io::close(self.0.load(Ordering::Acquire)) };
    }
}

impl Uninherited {
    pub fn new(fd: OwnedFd) -> Result<Self, Errno> {
        let number = Number(Box::new(AtomicI32::new(fd.into_raw_fd())));
        // SAFETY: the box alone holds the number, and is dropped after the adoption.
        Ok(Self { adopted: unsafe { Adopted::new(number.0.as_ptr()) }?, _number: number })
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.adopted.as_fd()
    }
}

/// Closes all adopted descriptors in a forked child. Each owner's field gets a number that is never open, so a later
/// use fails with EBADF and cannot reach another file.
pub fn close_inherited() {
    let inherited = std::mem::take(&mut *ADOPTED.lock());
    for private in inherited.into_values() {
        let fd = private.take();
        // SAFETY: the descriptor's owner stays behind in the parent.
        unsafe { rustix::io::close(fd) };
    }
}
