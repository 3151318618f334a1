//! Owning wrappers around libibverbs and librdmacm, which are opened on first need and never linked.

mod block;
#[cfg(all(test, feature = "check-declarations"))]
mod check;
mod cm;
mod completion_channel;
mod completion_queue;
mod datagram;
mod declarations;
mod descriptor;
mod domain;
mod library;
mod loan;
mod native;
mod path;
mod queue_pair;
pub mod reading;
pub mod sysfs;
mod work;

use std::ffi::c_int;
use std::ptr::NonNull;

pub use block::{Block, Extent};
pub use cm::{Event, EventChannel, EventKind, Id};
pub use completion_channel::SpareChannel;
pub use datagram::{AddressHandle, DatagramQueuePair};
pub use descriptor::{Uninherited, close_inherited};
use domain::Domain;
pub use domain::uninherited_mapping;
pub use library::{Library, freeze};
pub use loan::Loan;
pub use native::NativeAddress;
pub use path::Path;
pub use queue_pair::QueuePair;
use rustix::io::Errno;
pub use work::{BATCH, Capacity, Completion, Operation, ReceiveRequest, Remote, SendRequest};

use sys::errno;

fn last_errno() -> Errno {
    errno::from_code(errno::get())
}

/// librdmacm returns -1 and sets errno, while most verbs return the error number.
fn check(result: c_int) -> Result<(), Errno> {
    match result {
        0 => Ok(()),
        -1 => Err(last_errno()),
        number => Err(errno::from_code(number.saturating_abs())),
    }
}

fn created<T>(object: *mut T) -> Result<NonNull<T>, Errno> {
    NonNull::new(object).ok_or_else(last_errno)
}
