//! poll, select and epoll over any mix of our sockets and other descriptors.

pub mod epoll;
mod followed;
mod pace;
pub mod poll;
mod scan;
pub mod select;
#[cfg(test)]
#[cfg(not(loom))]
mod stress;
mod terms;

pub use followed::{concerns_us, is_before_first_socket, may_concern_us};
pub use terms::{Answer, Terms};
