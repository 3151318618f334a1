//! The verbs that a connection uses, as a trait, so that tests can replace the device.

use std::os::fd::BorrowedFd;

use crate::verbs::{self, AddedRing, Capacity, Completion, ReceiveRequest, SendRequest, UserBuffer};
use sys::Result;

/// A queue pair with one completion queue, one completion channel and its registered memory.
pub trait QueuePair: Send {
    fn remote_key(&self) -> u32;
    /// What the device has granted, which may be less than was asked for.
    fn capacity(&self) -> Capacity;
    /// Registers more memory, which the peer may write if it `is_exposed`.
    fn add_ring(&mut self, size: usize, is_exposed: bool) -> Result<AddedRing>;
    fn remove_ring(&mut self, id: u32);
    fn post_send(&mut self, request: &SendRequest) -> Result<()>;
    fn post_receives(&mut self, requests: &[ReceiveRequest]) -> Result<()>;
    /// Appends at most [`verbs::BATCH`] completions. Fewer means that the queue is empty.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()>;
    /// Takes one event from the channel, if it holds any.
    fn take_event(&mut self) -> bool;
    /// Asks for one event at the next completion. Those already queued cause none.
    fn request_event(&mut self) -> Result<()>;
    fn channel(&self) -> BorrowedFd<'_>;
    /// Lets the peer write the buffer under the returned key, until `withdraw`.
    fn expose(&mut self, user_buffer: UserBuffer) -> Result<u32>;
    fn withdraw(&mut self, key: u32);
    /// Moves the queue pair to the error state, which flushes its requests, and tells the peer's connection manager.
    /// Returns false if the device was removed, so that no flushed completions will come.
    fn disconnect(&mut self) -> bool;
}

impl QueuePair for verbs::QueuePair {
    fn remote_key(&self) -> u32 {
        self.remote_key()
    }

    fn capacity(&self) -> Capacity {
        self.capacity()
    }

    fn add_ring(&mut self, size: usize, is_exposed: bool) -> Result<AddedRing> {
        self.add_ring(size, is_exposed)
    }

    fn remove_ring(&mut self, id: u32) {
        self.remove_ring(id);
    }

    fn post_send(&mut self, request: &SendRequest) -> Result<()> {
        self.post_send(request)
    }

    fn post_receives(&mut self, requests: &[ReceiveRequest]) -> Result<()> {
        self.post_receives(requests)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        self.poll(completions)
    }

    fn take_event(&mut self) -> bool {
        self.take_event()
    }

    fn request_event(&mut self) -> Result<()> {
        self.request_event()
    }

    fn channel(&self) -> BorrowedFd<'_> {
        self.channel()
    }

    fn expose(&mut self, user_buffer: UserBuffer) -> Result<u32> {
        self.expose(user_buffer)
    }

    fn withdraw(&mut self, key: u32) {
        self.withdraw(key);
    }

    fn disconnect(&mut self) -> bool {
        self.disconnect()
    }
}
