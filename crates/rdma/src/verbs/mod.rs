//! Owning wrappers around libibverbs, which is opened on first need and never linked, and the kernel's connection manager.

mod block;
#[cfg(all(test, feature = "check-declarations"))]
mod check;
mod cm;
mod completion_channel;
mod completion_queue;
mod datagram;
mod declarations;
mod descriptor;
mod device;
mod domain;
mod errors;
mod library;
mod native;
mod path;
mod queue_pair;
pub mod reading;
pub mod sysfs;
mod transitions;
mod ucma;
mod user_buffer;
mod work;

pub use block::{Extent, RegisteredBlock};
pub use cm::{CmEvent, EventChannel, EventKind, Id};
pub use completion_channel::CompletionChannel;
pub use datagram::{AddressHandle, DatagramQueuePair};
pub use descriptor::{Uninherited, close_inherited};
use domain::Domain;
pub use domain::uninherited_mapping;
use errors::{check, created};
pub use library::{Library, freeze};
pub use native::NativeAddress;
pub use path::PathRecord;
pub use queue_pair::QueuePair;
pub use transitions::AckTimeout;
pub use user_buffer::UserBuffer;
pub use work::{AddedRing, BATCH, Capacity, Completion, Operation, ReceiveRequest, Remote, SendRequest};
