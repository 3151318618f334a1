//! Finds out whether a spin has its core to itself, and who else wants it.
//!
//! The scheduler is asked by a yield. That returns at once on a core which nobody else wants, and otherwise lets the
//! other thread run.

use crate::thread::{current_cpu, local};
use crossbeam_utils::CachePadded;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use sys::clock::{MICROSECOND, MILLISECOND, Ticks};
use sys::tasks;

/// A yield that takes longer has let another thread run.
const LONE_YIELD: u64 = 3 * MICROSECOND;
/// After so many in a row that have not, each is trusted for a while: a message that comes during a yield waits for its end.
/// One alone proves little, as the scheduler may pass over a thread that has had more than its share.
const LONE_YIELDS_FOR_TRUST: u32 = 64;
const IDLENESS_HOLDS: u64 = 50 * MICROSECOND;
/// A yield that takes longer has given a whole time slice to a thread that does not wait. A sleeper would have been
/// woken ahead of that thread.
const TIME_SLICE: u64 = MILLISECOND;
/// That is not so if our other threads have begun waits on this core meanwhile, once in this time on average. They are taking turns.
const TURN: u64 = 400 * MICROSECOND;
/// After a lost time slice, nobody yields for this many times as long.
const REST_FACTOR: u64 = 32;
const LONGEST_REST: u64 = 500 * MILLISECOND;
/// Two lost time slices within the first of these times show a CPU-bound neighbour, for the second.
const NEIGHBOUR_SHOWS_WITHIN: u64 = 1000 * MILLISECOND;
const NEIGHBOUR_STAYS: u64 = 4000 * MILLISECOND;
/// How long we trust a look at the cgroup's quota.
const QUOTA_HOLDS: u64 = 5000 * MILLISECOND;

/// All in ticks. The first three are zero while they do not apply.
static REST_ENDS: AtomicU64 = AtomicU64::new(0);
static QUOTA_ENDS: AtomicU64 = AtomicU64::new(0);
static NEIGHBOUR_LEAVES: AtomicU64 = AtomicU64::new(0);
static SLICE_LOST: AtomicU64 = AtomicU64::new(0);
static QUOTA_CHECKED: AtomicU64 = AtomicU64::new(0);

/// How many waits our threads have begun, by core. Cores that share a place only make a lost slice harder to notice.
static WAITS: [CachePadded<AtomicU64>; 16] = [const { CachePadded::new(AtomicU64::new(0)) }; 16];

#[inline]
fn waits_on_this_core() -> &'static AtomicU64 {
    &WAITS[current_cpu() as usize % WAITS.len()]
}

/// A count that another thread overwrites does no harm.
#[inline]
pub fn count_wait() {
    let waits = waits_on_this_core();
    waits.store(waits.load(Relaxed) + 1, Relaxed);
}

#[inline]
fn is_ahead(time: &AtomicU64) -> bool {
    let end = time.load(Relaxed);
    if end != 0 && Ticks::from(end).since(Ticks::now()) > QUOTA_HOLDS {
        time.store(0, Relaxed);
        return false;
    }
    end != 0
}

/// Whether the cgroup limits our CPU time.
#[inline]
pub fn has_quota() -> bool {
    is_ahead(&QUOTA_ENDS)
}

/// Whether a yield has lately cost a time slice.
#[inline]
pub fn is_resting() -> bool {
    is_ahead(&REST_ENDS)
}

/// Whether two ends on one core must take turns by sleeping. If they yield to each other, both count as running, and the
/// scheduler moves one of them to the neighbour's core.
#[inline]
pub fn has_busy_neighbour() -> bool {
    is_ahead(&NEIGHBOUR_LEAVES)
}

/// Yields if that is due, and returns whether nobody else has wanted the core.
pub fn offer_core(is_peer_waiting: bool) -> bool {
    let now = Ticks::now();
    if !is_peer_waiting && now.since(local().core_idle_at.load(Relaxed).into()) < IDLENESS_HOLDS {
        return true;
    }
    if now.since(QUOTA_CHECKED.load(Relaxed).into()) >= QUOTA_HOLDS {
        QUOTA_CHECKED.store(now.into(), Relaxed);
        // Under a quota even an idle core is not free: the time is taken from the program's work.
        if tasks::has_cpu_quota() {
            QUOTA_ENDS.store(now.after(QUOTA_HOLDS).into(), Relaxed);
        }
        return !has_quota();
    }
    let waits = waits_on_this_core();
    let waits_before = waits.load(Relaxed);
    rustix::thread::sched_yield();
    let away = Ticks::now().since(now);
    if away >= TIME_SLICE && waits.load(Relaxed).saturating_sub(waits_before) >= away / TURN {
        // What looked like a neighbour was the peer's crowd of threads.
        REST_ENDS.store(0, Relaxed);
        NEIGHBOUR_LEAVES.store(0, Relaxed);
    } else if away >= TIME_SLICE {
        let rest = away.saturating_mul(REST_FACTOR).min(LONGEST_REST);
        REST_ENDS.fetch_max(Ticks::now().after(rest).into(), Relaxed);
        if now.since(SLICE_LOST.swap(now.into(), Relaxed).into()) < NEIGHBOUR_SHOWS_WITHIN {
            NEIGHBOUR_LEAVES.store(now.after(NEIGHBOUR_STAYS).into(), Relaxed);
        }
    }
    let lone_yields = if away < LONE_YIELD { local().lone_yields.load(Relaxed).saturating_add(1) } else { 0 };
    local().lone_yields.store(lone_yields, Relaxed);
    local().has_lost_core.store((lone_yields == 0).into(), Relaxed);
    if lone_yields >= LONE_YIELDS_FOR_TRUST {
        local().core_idle_at.store(now.into(), Relaxed);
    }
    away < LONE_YIELD
}
