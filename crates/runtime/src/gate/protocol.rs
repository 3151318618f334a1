//! The gate's protocol, apart from any descriptor. `docs/gate.md` explains why it is right.

use crate::sync::{AtomicU32, Lock};
use shared::settings::GateMode;
use std::sync::atomic::Ordering::Relaxed;
use sys::Result;

/// What sleepers watch: readable from `wake` until `clear`.
pub trait Waker: Sized {
    fn create() -> Result<Self>;
    fn wake(&self);
    fn clear(&self);
}

/// Two are enough unless a woken thread is slow to leave.
const KEPT_GENERATIONS: usize = 2;

struct Generation<B> {
    waker: B,
    poll_count: u32,
    /// The bell is ringing. Nobody may join until the last sleeper has left.
    suspended: bool,
}

pub struct Gate<B> {
    generations: Lock<Vec<Generation<B>>>,
    /// The sum of the poll counts. The lock of the socket that a sleeper re-checks and a waker
    /// changes orders the accesses to it.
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

    /// Counts the caller in. Rather than wait for a suspended generation, whose last thread may be
    /// stuck in a signal handler, it joins or makes another. Fails only if none can be made.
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

    pub fn with_waker<R>(&self, place: GenerationIndex, look: impl FnOnce(&B) -> R) -> R {
        look(&self.generations.lock()[place.0].waker)
    }

    /// `None` if there is no such generation.
    pub fn is_suspended(&self, place: GenerationIndex) -> Option<bool> {
        self.generations.lock().get(place.0).map(|generation| generation.suspended)
    }

    pub fn leave(&self, place: GenerationIndex) {
        let mut generations = self.generations.lock();
        let generation = &mut generations[place.0];
        generation.poll_count -= 1;
        if generation.poll_count == 0 && generation.suspended {
            generation.waker.clear();
            generation.suspended = false;
        }
        if self.sleepers.fetch_sub(1, Relaxed) == 1 {
            generations.truncate(KEPT_GENERATIONS);
        }
    }

    /// Follows a change of the socket that `audience` sleeps on. A caller that is itself counted, at
    /// `own` or as a member, must look at that socket again before it sleeps.
    pub fn announce(&self, mode: GateMode, audience: &Audience, own: Option<GenerationIndex>, is_member: bool) {
        if mode == GateMode::Always || audience.has_others(is_member) {
            self.raise(own);
        }
    }

    /// Sends every other counted thread back to re-check its sockets.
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

    /// In a forked child, whose bells are its parent's and whose sleepers are gone.
    pub fn reset(&self) {
        self.generations.lock().clear();
        self.sleepers.store(0, Relaxed);
    }

    /// Makes sure that the usual generations exist.
    pub fn replenish(&self) -> Result<()> {
        let mut generations = self.generations.lock();
        while generations.len() < KEPT_GENERATIONS {
            generations.push(Self::generation()?);
        }
        Ok(())
    }
}

/// The threads that sleep on one socket, which decides whether a change there raises the gate.
pub struct Audience {
    sleepers: AtomicU32,
}

impl Audience {
    pub fn new() -> Self {
        Self { sleepers: AtomicU32::new(0) }
    }

    /// Like the gate's own count, this comes before arming and re-checking.
    pub fn join(&self) {
        self.sleepers.fetch_add(1, Relaxed);
    }

    pub fn part(&self) {
        self.sleepers.fetch_sub(1, Relaxed);
    }

    /// Whether anybody but the caller is there.
    fn has_others(&self, caller_joined: bool) -> bool {
        self.sleepers.load(Relaxed) > u32::from(caller_joined)
    }
}
