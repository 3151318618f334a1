//! The short way of a wait in a set whose sockets have only ever used TCP: announce the sleeper, and make the program's own call.
//!
//! Like `calls::tcp_only` it is one straight line, since the kernel's code has pushed ours out of the caches by the next call.

use super::ready_queue::{ReadyQueue, SleepKind, is_token};
use super::set::Set;
use super::wait::{EarlierSleep, wait_generally};
use crate::common::statistics;
use crate::exit;
use crate::interface::ALWAYS;
use crate::mux::scan::WaitState;
use crate::mux::terms::Terms;
use libc::{EPOLLERR, epoll_event};
use std::cell::Cell;
use std::hint::cold_path;
use sys::Result;

/// Withdraws the sleeper, however the sleep ends.
struct Sleeper<'a>(&'a ReadyQueue);

impl Drop for Sleeper<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.end_sleep(SleepKind::Plain, true);
    }
}

/// Waits like `epoll_wait`. `is_precise` keeps the nanoseconds of a timeout, as `epoll_pwait2` does.
#[inline(always)]
pub fn wait(
    set: &Set,
    events: &[Cell<epoll_event>],
    terms: &mut Terms,
    is_precise: bool,
    mut original: impl FnMut() -> Result<usize>,
) -> Result<usize> {
    let mut earlier = None;
    if set.may_be_on_tcp() && begin_sleep(set) {
        statistics::share_after_fork();
        let mut state = WaitState::new(terms);
        terms.start_clock();
        let result = runtime::sleep(
            Sleeper(set.queue()),
            #[inline(always)]
            |_| original(),
        );
        // Another thread may have promoted a socket meanwhile, and a probe may have caused an error.
        let is_programs = |event: &Cell<epoll_event>| {
            let epoll_event { events, u64: data } = event.get();
            !is_token(data) && events & ALWAYS != EPOLLERR as u32
        };
        if events[..result.unwrap_or(0)].iter().all(is_programs) && finish(set) {
            exit::stop_if_exiting();
            return result;
        }
        cold_path();
        let _ = state.begin_sleep();
        earlier = Some(EarlierSleep { state, result });
    }
    wait_generally(set, events, terms, is_precise, &mut original, earlier)
}

/// Returns false if the wait must take the general way.
#[inline(always)]
fn begin_sleep(set: &Set) -> bool {
    let state = &mut *set.state().lock();
    if !set.is_on_tcp(state) {
        cold_path();
        return false;
    }
    state.entries.sync(set.queue());
    let has_begun = set.queue().begin_deaf_sleep();
    state.history.fetchers += u32::from(has_begun);
    has_begun
}

/// Returns false if the general way must merge the events.
#[inline(always)]
fn finish(set: &Set) -> bool {
    let state = &mut *set.state().lock();
    let is_on_tcp = set.is_on_tcp(state);
    if is_on_tcp {
        state.history.end_fetch();
    }
    is_on_tcp
}
