//! The kernel's side of a segment's futexes.

use loom::sync::{Condvar, Mutex};
use std::collections::BTreeMap;

pub fn is_muted() -> bool {
    std::env::var_os("MUTE_DOORBELL").is_some()
}

#[derive(Default)]
pub struct Futexes {
    /// How often each word has been woken.
    wakes: Mutex<BTreeMap<usize, usize>>,
    woken: Condvar,
}

impl Futexes {
    pub fn wake(&self, word: *const u32) {
        if !is_muted() {
            *self.wakes.lock().unwrap().entry(word.addr()).or_default() += 1;
            self.woken.notify_all();
        }
    }

    pub fn wait(&self, word: *const u32, expected: u32, value: impl FnOnce() -> u32) {
        let mut wakes = self.wakes.lock().unwrap();
        let before = wakes.get(&word.addr()).copied();
        if value() == expected {
            while wakes.get(&word.addr()).copied() == before {
                wakes = self.woken.wait(wakes).unwrap();
            }
        }
    }
}
