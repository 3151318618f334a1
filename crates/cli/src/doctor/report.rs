//! Prints each finding as it is made.

use crate::output::{self, BAD, DOUBTFUL, GOOD, escaped};
use anstyle::Style;

#[derive(Default)]
pub struct Report {
    problems: usize,
}

/// Prints one finding. It ignores a failed write, because `conclude` writes to the same place and reports that.
fn print(style: Style, verdict: &str, topic: &str, finding: &str, fix: Option<&str>) {
    let fix = fix.map(|fix| format!("{:20}fix: {}\n", "", escaped(fix))).unwrap_or_default();
    let _ = output::print(&format!("{style}{verdict:7}{style:#}  {topic:10} {}\n{fix}", escaped(finding)));
}

impl Report {
    pub fn ok(&mut self, topic: &str, finding: &str) {
        print(GOOD, "ok", topic, finding, None);
    }

    /// Reports something that limits the library but may be intended. It does not count as a problem.
    pub fn note(&mut self, topic: &str, finding: &str, fix: Option<&str>) {
        print(DOUBTFUL, "note", topic, finding, fix);
    }

    pub fn problem(&mut self, topic: &str, finding: &str, fix: &str) {
        self.problems += 1;
        print(BAD, "problem", topic, finding, Some(fix));
    }

    pub fn conclude(&self, working: &[&str]) -> Result<(), String> {
        let paths = match working {
            [] => format!("{BAD}No fast path works.{BAD:#}"),
            _ => format!("{GOOD}Working: {}.{GOOD:#}", working.join(" and ")),
        };
        let plural = if self.problems == 1 { "" } else { "s" };
        output::print(&format!("\n{paths} {} problem{plural}.\n", self.problems))
    }
}
