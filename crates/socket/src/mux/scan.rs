//! What one pass over a wait's sockets has found, and the spin that may follow. poll and epoll share both.

use super::terms::Terms;
use crate::interface::{KernelRole, Purpose, Readiness, SpinTarget};
use runtime::signal::Interruptions;
use runtime::spin::{Spin, SpinPolicy};
use std::time::Duration;
use sys::clock::Ticks;
use sys::{Errno, Result};

const MOST_REFUSED_SLEEPS: u8 = 4;

#[derive(Default)]
pub struct Scan {
    ready: usize,
    must_ask_kernel: bool,
    can_spin: bool,
    /// Some peer runs on another processor, so it can make progress while we spin.
    has_peer_elsewhere: bool,
    /// Some socket shows a change only to a new scan.
    has_queue: bool,
}

impl Scan {
    #[inline]
    pub fn add(&mut self, readiness: &Readiness, is_ready: bool) {
        self.ready += usize::from(is_ready);
        self.must_ask_kernel |= readiness.kernel == KernelRole::Ask;
        match readiness.spin_target {
            SpinTarget::Nothing => {}
            SpinTarget::Memory { runs_apart, .. } => {
                self.can_spin = true;
                self.has_peer_elsewhere |= runs_apart;
            }
            SpinTarget::Queue => (self.can_spin, self.has_peer_elsewhere, self.has_queue) = (true, true, true),
        }
    }

    /// `None` if the scan has met no socket to spin for.
    #[inline]
    pub fn has_peer_elsewhere(&self) -> Option<bool> {
        self.can_spin.then_some(self.has_peer_elsewhere)
    }

    /// Adds lanes that a doorbell watches.
    #[inline]
    pub fn add_doorbell(&mut self, runs_apart: bool) {
        self.can_spin = true;
        self.has_peer_elsewhere |= runs_apart;
    }

    /// Leaves only a spin on completion queues.
    pub fn forbid_spin_on_memory(&mut self) {
        self.can_spin = self.has_queue;
    }

    /// How many sockets have something to report.
    #[inline(always)]
    pub fn ready(&self) -> usize {
        self.ready
    }

    #[inline(always)]
    pub fn must_ask_kernel(&self) -> bool {
        self.must_ask_kernel
    }
}

/// The state of one wait between its first scan and its end.
pub struct WaitState {
    spin: Option<Spin>,
    interruptions: Interruptions,
    has_slept: bool,
    refused_sleeps: u8,
}

impl WaitState {
    #[inline]
    pub fn new(terms: &Terms) -> Self {
        Self {
            spin: None,
            interruptions: Interruptions::watch(false, terms.mask()),
            has_slept: false,
            refused_sleeps: 0,
        }
    }

    /// The purpose of the next scan: `spinning` unless the wait has slept, after which no spin follows.
    pub fn purpose(&self, spinning: Purpose) -> Purpose {
        if self.has_slept { Purpose::Check } else { spinning }
    }

    pub fn has_waited(&self) -> bool {
        self.has_slept || self.has_spun()
    }

    fn has_spun(&self) -> bool {
        self.spin.as_ref().is_some_and(Spin::has_begun)
    }

    /// Called when news has come just before a sleep. A peer can fake that for ever, so signals must get their turn.
    pub fn note_refused_sleep(&mut self) -> Result<()> {
        self.refused_sleeps += 1;
        runtime::critical::interruption_point();
        if self.refused_sleeps > 1 && self.interruptions.occurred() { Err(Errno::INTR) } else { Ok(()) }
    }

    /// Whether sleeps have been refused so often that the kernel's descriptors must be asked without one.
    #[inline(always)]
    pub fn is_kept_awake(&mut self) -> bool {
        let is_due = self.refused_sleeps >= MOST_REFUSED_SLEEPS;
        if is_due {
            self.refused_sleeps = 0;
        }
        is_due
    }

    /// Whether it is time to sleep. A wait with a signal mask always ends in a sleep if nothing is ready, even without
    /// a timeout left, because only the kernel can let the signals in.
    pub fn must_sleep(&mut self, scan: &Scan, terms: &Terms, policy: &mut SpinPolicy) -> bool {
        if scan.ready != 0 {
            return false;
        }
        if terms.has_expired() {
            // This counts as a failed spin, or a loop of waits with short timeouts would spin for ever.
            if let Some(spin) = self.spin.as_ref().filter(|spin| spin.has_begun() && !self.has_slept) {
                policy.spin_failed(spin);
            }
            return terms.mask().is_some() && !self.has_slept;
        }
        let spin = self.spin.get_or_insert_with(|| {
            let timeout = terms.timeout().unwrap_or(Duration::MAX);
            match scan.has_queue {
                true => Spin::new(policy.budget_on_queue().min(timeout)),
                false => Spin::on_idle_core(policy.budget().min(timeout), scan.has_peer_elsewhere),
            }
        });
        if scan.can_spin && !spin.is_over() && !self.has_slept {
            return false;
        }
        if spin.has_begun() && !self.has_slept {
            policy.spin_failed(spin);
        }
        true
    }

    /// Called just before a sleep. The result says whether a signal handler has run since the wait first spun or slept,
    /// which must end it with `EINTR`.
    pub fn begin_sleep(&mut self) -> impl Fn() -> bool + Copy + use<> {
        let (has_waited, interruptions) = (self.has_waited(), self.interruptions);
        self.has_slept = true;
        move || has_waited && interruptions.occurred()
    }

    /// Tells the policy how a wait has gone that is about to return.
    pub fn note_success(&self, scan: &Scan, policy: &mut SpinPolicy) {
        match &self.spin {
            _ if self.has_slept || scan.ready == 0 => self.note_other_end(policy),
            Some(spin) if spin.has_begun() => policy.spin_succeeded(spin, scan.ready),
            _ => policy.served_at_once(scan.ready),
        }
    }

    /// For a wait that a signal, the timeout or the kernel's events have ended.
    pub fn note_other_end(&self, policy: &mut SpinPolicy) {
        self.spin.iter().for_each(|spin| policy.deduct_spin_time(spin));
    }

    /// Spins until `changed`, or for `pause` ticks. Returns whether the pause has run out.
    #[inline(always)]
    pub fn spin(
        &mut self,
        scan: &Scan,
        terms: &mut Terms,
        pause: u64,
        mut changed: impl FnMut() -> bool,
    ) -> Result<bool> {
        let (Some(spin), start) = (&mut self.spin, Ticks::now()) else { return Ok(false) };
        let scans_again = scan.has_queue || scan.must_ask_kernel;
        if scan.has_queue {
            spin.yield_if_due();
        }
        loop {
            let is_first = !spin.has_begun();
            let found = spin.round(|| scans_again || changed());
            if found && is_first && !scans_again {
                return Ok(false);
            }
            terms.start_clock();
            if self.interruptions.occurred() {
                return Err(Errno::INTR);
            }
            if found || spin.is_over() {
                return Ok(false);
            }
            if Ticks::now().since(start) >= pause {
                return Ok(true);
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use runtime::critical;

    fn scan_of_an_idle_queue() -> Scan {
        let mut scan = Scan::default();
        scan.add(&Readiness { spin_target: SpinTarget::Queue, ..Readiness::KERNEL_ONLY }, false);
        scan
    }

    #[test]
    fn waits_that_time_out_during_their_spin_stop_spinning() {
        let (mut policy, scan) = (SpinPolicy::NEW, scan_of_an_idle_queue());
        for _ in 0..3 {
            let mut terms = Terms::new(Some(Duration::from_micros(1)), None);
            let mut state = WaitState::new(&terms);
            assert!(!state.must_sleep(&scan, &terms, &mut policy));
            while !terms.has_expired() {
                critical::section(|| state.spin(&scan, &mut terms, 0, || false)).ok();
            }
            assert!(!state.must_sleep(&scan, &terms, &mut policy));
            state.note_success(&scan, &mut policy);
        }
        assert_eq!(policy.budget_on_queue(), Duration::ZERO);
    }

    #[test]
    fn spins_that_the_kernel_ends_use_up_the_savings() {
        let (mut policy, scan) = (SpinPolicy::NEW, scan_of_an_idle_queue());
        policy.served_at_once(1000);
        assert!(policy.budget_on_queue() > SpinPolicy::NEW.budget_on_queue());
        let mut terms = Terms::new(None, None);
        let mut state = WaitState::new(&terms);
        assert!(!state.must_sleep(&scan, &terms, &mut policy));
        while !state.spin.as_ref().is_some_and(Spin::is_over) {
            critical::section(|| state.spin(&scan, &mut terms, 0, || false)).ok();
        }
        state.note_success(&scan, &mut policy);
        assert_eq!(policy.budget_on_queue(), SpinPolicy::NEW.budget_on_queue());
    }
}
