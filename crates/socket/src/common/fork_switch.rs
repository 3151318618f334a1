//! Whether a connection in librspreload's fork mode has yet to become a direct rsocket.

use runtime::critical::guarded;
use rustix::thread::futex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use sys::Result;

const SETTLED: u32 = 0;
const UNDER_WAY: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum ForkRole {
    Client = 2,
    Server = 3,
}

/// `SETTLED`, `UNDER_WAY`, or the role in which the switch is due. The switch blocks, so it cannot run under the
/// socket's lock, and other threads wait on this word instead.
#[derive(Default)]
pub struct ForkSwitch(AtomicU32);

/// The right to make the switch. Dropping it wakes the threads that have arrived meanwhile.
pub struct SwitchTurn<'a> {
    switch: &'a ForkSwitch,
    role: ForkRole,
    is_settled: bool,
}

impl ForkSwitch {
    pub fn expect(&self, role: ForkRole) {
        self.0.store(role as u32, Release);
    }

    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.0.load(Acquire) == SETTLED
    }

    /// Runs `switch` on one thread, and makes the others wait for it.
    pub fn run_once(&self, switch: impl FnOnce(&mut SwitchTurn) -> Result<()>) -> Result<()> {
        loop {
            match self.0.load(Acquire) {
                SETTLED => return Ok(()),
                UNDER_WAY => {
                    let _ = runtime::sleep((), |()| futex::wait(&self.0, futex::Flags::PRIVATE, UNDER_WAY, None));
                }
                due if self.0.compare_exchange(due, UNDER_WAY, Acquire, Acquire).is_ok() => {
                    let role = if due == ForkRole::Server as u32 { ForkRole::Server } else { ForkRole::Client };
                    return guarded(SwitchTurn { switch: self, role, is_settled: false }, switch);
                }
                _ => {}
            }
        }
    }
}

impl SwitchTurn<'_> {
    pub fn role(&self) -> ForkRole {
        self.role
    }

    /// From here on the switch is never tried again. Until then, a thread that is cancelled leaves it to the next.
    pub fn settle(&mut self) {
        self.is_settled = true;
    }
}

impl Drop for SwitchTurn<'_> {
    fn drop(&mut self) {
        self.switch.0.store(if self.is_settled { SETTLED } else { self.role as u32 }, Release);
        let _ = futex::wake(&self.switch.0, futex::Flags::PRIVATE, i32::MAX as u32);
    }
}
