//! Limits how often strangers in the folder can guess at this process's sequence numbers.
//!
//! Each exchange counts as a guess from the moment that the other side could learn its outcome, until it has proven right.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;
use sys::clock;
use zerocopy::{FromBytes, IntoBytes, transmute};

const FREE_GUESSES: u16 = 8;
/// Each further guess comes after a pause, which doubles from one second up to about an hour.
const MOST_DOUBLINGS: u16 = 12;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
struct Account {
    /// The second on the monotonic clock at which the pause ends.
    due: u32,
    spent: u16,
    doublings: u16,
}

impl Account {
    fn after_guess(self, now: Duration) -> Option<Self> {
        let now = now.as_secs() as u32;
        let (spent, doublings) = match self.spent < FREE_GUESSES {
            true => (self.spent + 1, self.doublings),
            false if now > self.due => (self.spent, MOST_DOUBLINGS.min(self.doublings + 1)),
            false => return None,
        };
        Some(Self { due: now + (1 << doublings), spent, doublings })
    }
}

/// One word, so that neither a fork nor a signal handler can find it half changed.
static ACCOUNT: AtomicU64 = AtomicU64::new(0);
static UNDECIDED: AtomicUsize = AtomicUsize::new(0);

fn update(change: impl Fn(Account) -> Option<Account>) -> bool {
    ACCOUNT.fetch_update(Relaxed, Relaxed, |word| change(transmute!(word)).map(|account| transmute!(account))).is_ok()
}

/// Whether failed guesses, and not exchanges that are still under way, have used up the allowance.
pub fn are_used_up() -> bool {
    let account: Account = transmute!(ACCOUNT.load(Relaxed));
    UNDECIDED.load(Relaxed) == 0 && account.after_guess(clock::monotonic()).is_none()
}

/// It has failed if it is dropped.
pub struct Guess(());

impl Guess {
    pub fn allow() -> Option<Self> {
        let now = clock::monotonic();
        update(|account| account.after_guess(now)).then(|| {
            UNDECIDED.fetch_add(1, Relaxed);
            Self(())
        })
    }

    /// It was right, or can be of no use to anybody.
    pub fn refund(self) {
        update(|account| Some(Account { spent: account.spent.saturating_sub(1), ..account }));
    }
}

impl Drop for Guess {
    fn drop(&mut self) {
        UNDECIDED.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;

    #[test]
    fn a_stranger_gets_the_guesses_that_the_manual_states() {
        let (mut account, mut by_day) = (Account::default(), [0; 2]);
        for second in 0..2 * 86_400 {
            while let Some(next) = account.after_guess(Duration::from_secs(second)) {
                account = next;
                by_day[second as usize / 86_400] += 1;
            }
        }
        assert!(by_day[0] <= 41 && (1..=22).contains(&by_day[1]), "{by_day:?}");
    }
}
