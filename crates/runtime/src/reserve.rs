//! Address space that is set aside for when the kernel refuses to map more.
//!
//! Rust aborts the process when an allocation fails, so the heap falls back on this reserve. The library
//! tracks a new socket or epoll set, or starts a fast path, only while the reserve is full. It then covers
//! what the existing ones may still allocate in a wait or a fork. Its pages use no memory until then.

use crate::{heap, pages};
use sys::Result;

/// Fills the reserve up. If that fails, the caller must leave its new socket or epoll set to the kernel.
#[inline]
pub fn refill() -> Result<()> {
    if pages::is_reserve_full() { Ok(()) } else { grow() }
}

#[cold]
fn grow() -> Result<()> {
    let _heap = heap::lock();
    pages::grow_reserve()
}

/// Calls `map` for a mapping of `len` bytes that the library cannot do without. If the kernel refuses, this
/// unmaps as much of the reserve and calls `map` again.
pub fn make_room_for<T>(len: usize, map: impl Fn(usize) -> Result<T>) -> Result<T> {
    map(len).or_else(|_| {
        let _heap = heap::lock();
        pages::release_reserve(len)?;
        map(len)
    })
}
