//! Private descriptors that a forked child must close.
//!
//! A child that kept them would keep its parent's connections, ports and devices alive. Their owners
//! cannot be asked after a fork, so one table knows them all.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, Errno, dup3};

use runtime::lock::Lock;
use runtime::private::{self, PrivateField};

/// By the address of the field. Taken only under `private::lock`, so no fork finds it held.
static ADOPTED: Lock<BTreeMap<usize, PrivateField>> = Lock::new(BTreeMap::new());

/// A descriptor kept in a field of someone else's. Drop this just before they close it.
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

    /// Closes the file but keeps the number in use, because its owner will still close that.
    pub(super) fn hollow_out(&self) {
        let Ok(filler) = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK) else { return };
        let _no_move = private::lock();
        // SAFETY: the descriptor is open, and this does not close it.
        let mut fd = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(self.0.load(Ordering::Acquire)) });
        let _ = dup3(filler, &mut fd, DupFlags::CLOEXEC);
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

/// A descriptor of our own.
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

/// For a forked child. An owner that is still used there finds a number that is never open.
pub fn close_inherited() {
    let inherited = std::mem::take(&mut *ADOPTED.lock());
    for private in inherited.into_values() {
        let fd = private.take();
        // SAFETY: the descriptor's owner stays behind in the parent.
        unsafe { rustix::io::close(fd) };
    }
}
