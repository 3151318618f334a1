//! What one look at a wait's sockets found, and the spin that may follow. Shared by poll and epoll.

use super::Terms;
use crate::readiness::{Kernel, Outlook, Purpose, Spinning};
use runtime::signal::Interruptions;
use runtime::spin::{Spin, SpinPolicy};
use std::time::Duration;
use sys::clock::Ticks;
use sys::{Errno, Result};

#[derive(Default)]
pub struct Survey {
    /// Sockets with something to report.
    pub ready: usize,
    pub must_ask_kernel: bool,
    can_spin: bool,
    has_peer_elsewhere: bool,
    /// A socket cannot be watched by its expectation alone.
    has_queue: bool,
}

impl Survey {
    #[inline]
    pub fn add(&mut self, outlook: &Outlook, is_ready: bool) {
        self.ready += usize::from(is_ready);
        self.must_ask_kernel |= outlook.kernel == Kernel::Ask;
        match outlook.spinning {
            Spinning::Useless => {}
            Spinning::OnLane { runs_apart, .. } => {
                self.can_spin = true;
                self.has_peer_elsewhere |= runs_apart;
            }
            Spinning::OnQueue => (self.can_spin, self.has_peer_elsewhere, self.has_queue) = (true, true, true),
        }
    }
}

/// The state of one wait between its first look and its end.
pub struct Vigil {
    spin: Option<Spin>,
    pub interruptions: Interruptions,
    has_slept: bool,
}

impl Vigil {
    pub fn new(terms: &Terms) -> Self {
        Self { spin: None, interruptions: Interruptions::watch(false, terms.mask), has_slept: false }
    }

    /// Lanes are opened only for a spin. A read opens its own anyway.
    pub fn purpose(&self, habit: SpinPolicy, watching: Purpose) -> Purpose {
        if self.has_slept || habit.budget(true).is_zero() { Purpose::Glance } else { watching }
    }

    pub fn has_waited(&self) -> bool {
        self.has_slept || self.has_spun()
    }

    fn has_spun(&self) -> bool {
        self.spin.as_ref().is_some_and(Spin::has_begun)
    }

    /// Whether it is time to sleep. A wait with a mask always ends that way if nothing is ready,
    /// because only the kernel can let the signals in.
    pub fn must_sleep(&mut self, survey: &Survey, terms: &Terms, habit: &mut SpinPolicy) -> bool {
        if survey.ready != 0 {
            return false;
        }
        if terms.has_expired() {
            // Otherwise a loop of short timeouts would spin for ever.
            if self.has_spun() && !self.has_slept {
                habit.spin_failed();
            }
            return terms.mask.is_some() && !self.has_slept;
        }
        let spin = self.spin.get_or_insert_with(|| {
            let budget =
                if survey.has_queue { habit.budget_on_queue() } else { habit.budget(survey.has_peer_elsewhere) };
            Spin::new(budget.min(terms.timeout.unwrap_or(Duration::MAX)))
        });
        if survey.can_spin && !spin.is_over() && !self.has_slept {
            return false;
        }
        if spin.has_begun() && !self.has_slept {
            habit.spin_failed();
        }
        true
    }

    pub fn note_sleep(&mut self) {
        self.has_slept = true;
    }

    pub fn note_success(&self, survey: &Survey, habit: &mut SpinPolicy) {
        match &self.spin {
            _ if self.has_slept || survey.ready == 0 => self.note_other_end(habit),
            Some(spin) if spin.has_begun() => habit.spin_succeeded(spin, survey.ready),
            _ => habit.served_at_once(survey.ready),
        }
    }

    /// For a wait that something other than a fast socket has ended.
    pub fn note_other_end(&self, habit: &mut SpinPolicy) {
        self.spin.iter().for_each(|spin| habit.pay_for(spin));
    }

    /// Spins until `changed`, or for `pause` ticks. Returns whether the pause ran out.
    #[inline(always)]
    pub fn spin(
        &mut self,
        survey: &Survey,
        terms: &mut Terms,
        pause: u64,
        mut changed: impl FnMut() -> bool,
    ) -> Result<bool> {
        let (Some(spin), start) = (&mut self.spin, Ticks::now()) else { return Ok(false) };
        let looks_again = survey.has_queue || survey.must_ask_kernel;
        if survey.has_queue {
            spin.make_way();
        }
        loop {
            let is_first = !spin.has_begun();
            let found = spin.round(|| looks_again || changed());
            if found && is_first && !looks_again {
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

    #[test]
    fn waits_that_time_out_during_their_spin_stop_spinning() {
        let (mut habit, mut survey) = (SpinPolicy::NEW, Survey::default());
        survey.add(&Outlook { spinning: Spinning::OnQueue, ..Outlook::KERNEL_ONLY }, false);
        for _ in 0..3 {
            let mut terms = Terms::new(Some(Duration::from_micros(1)), None);
            let mut vigil = Vigil::new(&terms);
            assert!(!vigil.must_sleep(&survey, &terms, &mut habit));
            while !terms.has_expired() {
                runtime::critical::section(|| vigil.spin(&survey, &mut terms, 0, || false)).ok();
            }
            assert!(!vigil.must_sleep(&survey, &terms, &mut habit));
            vigil.note_success(&survey, &mut habit);
        }
        assert_eq!(habit.budget(true), Duration::ZERO);
    }

    #[test]
    fn spins_that_the_kernel_ends_use_up_the_savings() {
        let (mut habit, mut survey) = (SpinPolicy::NEW, Survey::default());
        survey.add(&Outlook { spinning: Spinning::OnQueue, ..Outlook::KERNEL_ONLY }, false);
        habit.served_at_once(1000);
        assert!(habit.budget(true) > SpinPolicy::NEW.budget(true));
        let mut terms = Terms::new(None, None);
        let mut vigil = Vigil::new(&terms);
        assert!(!vigil.must_sleep(&survey, &terms, &mut habit));
        while !vigil.spin.as_ref().is_some_and(Spin::is_over) {
            runtime::critical::section(|| vigil.spin(&survey, &mut terms, 0, || false)).ok();
        }
        vigil.note_success(&survey, &mut habit);
        assert_eq!(habit.budget(true), SpinPolicy::NEW.budget(true));
    }
}
