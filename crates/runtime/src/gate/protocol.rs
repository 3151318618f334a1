//! The gate's protocol, independent of real descriptors so that loom can check it. `docs/gate.md` explains why it loses
//! no wake-up.

use crate::sync::{AtomicU32, Lock};
use shared::settings::GateMode;
use std::sync::atomic::Ordering::Relaxed;
use sys::Result;

/// The descriptor that sleepers poll. It is readable from `wake` until `clear`.
pub trait Waker: Sized {
    fn create() -> Result<Self>;
    fn wake(&self);
    fn clear(&self);
}

/// How many generations stay allocated while nobody sleeps. More are needed only if a woken thread is slow to
/// leave.
const KEPT_GENERATIONS: usize = 2;

/// One waker, and the threads that sleep on it.
struct Generation<B> {
    waker: B,
    poll_count: u32,
    /// The waker is readable. No thread may join until the last sleeper has left and cleared it, or the newcomer's
    /// `poll` would return at once.
    suspended: bool,
}

pub struct Gate<B> {
    generations: Lock<Vec<Generation<B>>>,
    /// The sum of the poll counts. Relaxed accesses suffice: a sleeper adds itself before it locks its socket to
    /// re-check, and a waking thread reads this after changing the socket under the same lock.
    sleepers: AtomicU32,
}

/// The generation in which a thread is counted.
#[derive(Clone, Copy, PartialEq)]
pub struct GenerationIndex(pub usize);

impl<B: Waker> Gate<B> {
    pub fn new() -> Result<Self> {
        let generations = (0..KEPT_GENERATIONS).map(|_| Self::generation()).collect::<Result<_>>()?;
        Ok(Self { generations: Lock::new(generations), sleepers: AtomicU32::new(0) })
    }

    fn generation() -> Result<Generation<B>> {
        Ok(Generation { waker: B::create()?, poll_count: 0, suspended: false })
    }

    /// Counts the caller as a sleeper, in a generation that is not suspended, and makes one if there is none. It
    /// must not wait for a suspended one, whose last thread may stay in a signal handler indefinitely.
    pub fn enter(&self) -> Result<GenerationIndex> {
        let mut generations = self.generations.lock();
        let open = generations.iter().enumerate().filter(|(_, generation)| !generation.suspended);
        let index = match open.min_by_key(|(_, generation)| generation.poll_count == 0) {
            Some((index, _)) => index,
            None => {
                generations.push(Self::generation()?);
                generations.len() - 1
            }
        };
        generations[index].poll_count += 1;
        self.sleepers.fetch_add(1, Relaxed);
        Ok(GenerationIndex(index))
    }

    pub fn with_waker<R>(&self, index: GenerationIndex, visit: impl FnOnce(&B) -> R) -> R {
        visit(&self.generations.lock()[index.0].waker)
    }

    /// `None` if there is no such generation.
    pub fn is_suspended(&self, index: GenerationIndex) -> Option<bool> {
        self.generations.lock().get(index.0).map(|generation| generation.suspended)
    }

    pub fn leave(&self, index: GenerationIndex) {
        let mut generations = self.generations.lock();
        let generation = &mut generations[index.0];
        generation.poll_count -= 1;
        if generation.poll_count == 0 && generation.suspended {
            generation.waker.clear();
            generation.suspended = false;
        }
        if self.sleepers.fetch_sub(1, Relaxed) == 1 {
            generations.truncate(KEPT_GENERATIONS);
        }
    }

    /// Raises the gate as `mode` demands, after a change of the socket that `audience` sleeps on. `own` is the
    /// caller's generation and `is_member` says that it has joined `audience`. The caller is not woken, so it must
    /// check that socket again before it sleeps.
    pub fn announce(&self, mode: GateMode, audience: &Audience, own: Option<GenerationIndex>, is_member: bool) {
        if mode == GateMode::Always || audience.has_others(is_member) {
            self.raise(own);
        }
    }

    /// Wakes every counted thread but the caller, so that each checks its sockets again.
    pub fn raise(&self, own: Option<GenerationIndex>) {
        if cfg!(feature = "mute-gate") || self.sleepers.load(Relaxed) <= u32::from(own.is_some()) {
            return;
        }
        for (index, generation) in self.generations.lock().iter_mut().enumerate() {
            if !generation.suspended && generation.poll_count > u32::from(own == Some(GenerationIndex(index))) {
                generation.suspended = true;
                generation.waker.wake();
            }
        }
    }

    #[cfg(not(loom))]
    pub fn freeze(&self) -> impl Sized {
        self.generations.lock()
    }

    /// Empties the gate in a forked child. The wakers are shared with the parent, and the sleeping threads do not
    /// exist here.
    pub fn reset(&self) {
        self.generations.lock().clear();
        self.sleepers.store(0, Relaxed);
    }

    /// Creates generations until there are `KEPT_GENERATIONS`, as is needed after `reset`.
    pub fn replenish(&self) -> Result<()> {
        let mut generations = self.generations.lock();
        while generations.len() < KEPT_GENERATIONS {
            generations.push(Self::generation()?);
        }
        Ok(())
    }
}

/// Counts the threads that sleep on one socket. With `RSRS_GATE=shared`, a change of the socket raises the gate
/// only if there are any.
pub struct Audience {
    sleepers: AtomicU32,
}

impl Audience {
    pub fn new() -> Self {
        Self { sleepers: AtomicU32::new(0) }
    }

    /// Counts the caller. Like `Gate::enter`, this must come before it arms and re-checks the socket.
    pub fn join(&self) {
        self.sleepers.fetch_add(1, Relaxed);
    }

    pub fn leave(&self) {
        self.sleepers.fetch_sub(1, Relaxed);
    }

    /// Whether a thread other than the caller is counted.
    fn has_others(&self, caller_joined: bool) -> bool {
        self.sleepers.load(Relaxed) > u32::from(caller_joined)
    }
}
