//! Whether the library follows this process's sockets. Where it could not serve them exactly, it stands aside.

use super::{privileged_programs, startup};
use once_cell::race::OnceBool;
use runtime::log::info;
use runtime::{critical, reserve, signal};
use shared::reason::Reason;
use socket::calls::origin::Api;
use socket::lifetime::is_retired;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use sys::{clock, process, seccomp};

/// A reason that may be unset. Several threads may find one at once, and none waits for another.
struct ReasonCell(AtomicUsize);

impl ReasonCell {
    const fn new() -> Self {
        Self(AtomicUsize::new(usize::MAX))
    }

    fn get(&self) -> Option<Reason> {
        Reason::ALL.get(self.0.load(Acquire)).copied()
    }

    /// Returns whether it is news.
    fn set(&self, reason: Reason) -> bool {
        self.0.swap(reason as usize, Release) != reason as usize
    }
}

/// Keeps out the sockets of `socket`, but not those that the program asks `rsocket` for.
static FOR_LIBC: ReasonCell = ReasonCell::new();
static FOR_ALL: ReasonCell = ReasonCell::new();
static ANNOUNCED: ReasonCell = ReasonCell::new();
static IS_PREPARED: AtomicBool = AtomicBool::new(false);

/// From now on, no socket of libc's is followed.
pub fn refuse(reason: Reason) {
    FOR_LIBC.set(reason);
}

fn refuse_all(reason: Reason) {
    FOR_ALL.set(reason);
    socket::process::keep_out(reason);
}

fn is_refusing() -> bool {
    FOR_LIBC.get().is_some()
}

/// Why a socket has been refused, if one has.
pub fn announced_reason() -> Option<Reason> {
    ANNOUNCED.get()
}

/// Comes before a socket is followed. The first call prepares the process for that.
#[inline]
pub fn admits(api: Api) -> bool {
    startup::ensure();
    if is_retired() || (api == Api::Libc && !process::is_preloaded()) {
        return false;
    }
    let is_plain = IS_PREPARED.load(Acquire) && !is_refusing();
    (is_plain || examine(api)) && !critical::is_open()
}

fn obstacle(api: Api) -> Option<Reason> {
    let neighbour = startup::neighbour();
    let for_all = || FOR_ALL.get().or(neighbour.filter(|it| it.excludes_rsockets).map(|it| it.reason));
    for_all().or(FOR_LIBC.get().or(neighbour.map(|it| it.reason)).filter(|_| api == Api::Libc))
}

/// Whether the process has no seccomp filter that would kill it for a call of ours. It is found out once.
pub fn may_make_calls() -> bool {
    static VERDICT: OnceBool = OnceBool::new();
    // The probe must run none of the program's handlers. A program without any may live under a filter that forbids blocking.
    let probe = || if seccomp::has_handlers() { signal::with_all_blocked(seccomp::probe) } else { seccomp::probe() };
    let survives = || probe() && seccomp::allows(seccomp::Extra::FutexWaitv);
    VERDICT.get_or_init(|| !seccomp::is_filtered() || survives())
}

#[cold]
fn examine(api: Api) -> bool {
    if obstacle(api).is_none() && !IS_PREPARED.load(Acquire) && !critical::is_open() {
        if !may_make_calls() {
            refuse_all(Reason::InheritedSeccomp);
        } else if process::is_privileged() && !privileged_programs::names_this_one() {
            refuse_all(Reason::Privileged);
        } else if reserve::refill().is_ok() {
            process::claim_memory_if_unclaimed();
            clock::check_cycle_counter();
            signal::begin_wrapping();
            startup::neighbour().inspect(|neighbour| refuse(neighbour.reason));
            IS_PREPARED.store(true, Release);
        }
    }
    let is_short = !IS_PREPARED.load(Acquire) && !critical::is_open();
    let Some(reason) = obstacle(api).or(is_short.then_some(Reason::NoResources)) else { return true };
    if ANNOUNCED.set(reason) {
        info!("the process's sockets are not followed: path=tcp reason={}", reason.code());
        if IS_PREPARED.load(Acquire) || !seccomp::is_filtered() {
            socket::process::publish_general_reason(reason);
        }
    }
    false
}
