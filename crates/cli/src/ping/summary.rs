//! What a test prints: the text of each round if asked, and the rounds' times at the end.

use crate::output::{self, BAD, Context, GOOD, escaped};
use hdrhistogram::Histogram;
use std::time::Duration;

/// A histogram of the rounds' times in nanoseconds. It is accurate to one percent, and does not grow with the
/// number of rounds.
pub struct Latencies(Histogram<u64>);

impl Latencies {
    pub fn new() -> Result<Self, String> {
        Histogram::new(2).map(Self).context("cannot keep statistics")
    }

    pub fn record(&mut self, time: Duration) {
        let _ = self.0.record(time.as_nanos() as u64);
    }

    pub fn add(&mut self, other: &Self) {
        let _ = self.0.add(&other.0);
    }

    pub fn rounds(&self) -> u64 {
        self.0.len()
    }

    /// Prints the summary, and returns the exit status.
    pub fn conclude(&self, title: &str, has_passed: bool) -> Result<i32, String> {
        let (style, verdict) = if has_passed { (GOOD, "passed") } else { (BAD, "failed") };
        let mut text = format!("{title}: {} rounds, {style}{verdict}{style:#}\n", self.rounds());
        if self.rounds() != 0 {
            let times = [0.0, 0.5, 0.99, 1.0].map(|share| self.0.value_at_quantile(share) as f64 / 1000.0);
            text += &format!("round min/median/p99/max = {} us\n", times.map(|time| format!("{time:.1}")).join("/"));
        }
        output::print(&text).map(|()| i32::from(!has_passed))
    }
}

/// The text, without its NUL and what follows that.
pub fn text_of(buffer: &[u8]) -> &[u8] {
    buffer.split(|&byte| byte == 0).next().unwrap_or(buffer)
}

pub fn show(prefix: &str, buffer: &[u8]) -> Result<(), String> {
    output::print(&format!("{prefix}ping data: {}\n", escaped(&String::from_utf8_lossy(text_of(buffer)))))
}
