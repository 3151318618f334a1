//! Prints each finding as it is made, or all of them at the end as JSON.

use crate::output::{self, BAD, DOUBTFUL, GOOD, escaped};
use anstyle::Style;
use serde_json::{Value, json};

#[derive(Default)]
pub struct Report {
    problems: usize,
    /// `None` unless the output is JSON.
    findings: Option<Vec<Value>>,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { problems: 0, findings: is_json.then(Vec::new) }
    }

    /// It ignores a failed write, because the conclusion goes to the same place and reports that.
    fn add(&mut self, style: Style, verdict: &str, topic: &str, finding: &str, fix: Option<&str>) {
        if let Some(findings) = &mut self.findings {
            return findings.push(json!({"verdict": verdict, "topic": topic, "finding": finding, "fix": fix}));
        }
        let fix = fix.map(|fix| format!("{:20}fix: {}\n", "", escaped(fix))).unwrap_or_default();
        let _ = output::print(&format!("{style}{verdict:7}{style:#}  {topic:10} {}\n{fix}", escaped(finding)));
    }

    pub fn ok(&mut self, topic: &str, finding: &str) {
        self.add(GOOD, "ok", topic, finding, None);
    }

    /// Reports something that limits the library but may be intended. It does not count as a problem.
    pub fn note(&mut self, topic: &str, finding: &str, fix: Option<&str>) {
        self.add(DOUBTFUL, "note", topic, finding, fix);
    }

    pub fn problem(&mut self, topic: &str, finding: &str, fix: &str) {
        self.problems += 1;
        self.add(BAD, "problem", topic, finding, Some(fix));
    }

    fn end(&self, words: &str, (name, value): (&str, Value)) -> Result<(), String> {
        let plural = if self.problems == 1 { "" } else { "s" };
        output::print(&match &self.findings {
            Some(findings) => output::json(&json!({"findings": findings, "problems": self.problems, name: value}))?,
            None => format!("\n{words} {} problem{plural}.\n", self.problems),
        })
    }

    pub fn conclude(&self, working: &[&str]) -> Result<(), String> {
        let paths = match working {
            [] => format!("{BAD}No fast path works.{BAD:#}"),
            _ => format!("{GOOD}Working: {}.{GOOD:#}", working.join(" and ")),
        };
        self.end(&paths, ("working", json!(working)))
    }

    /// For a process with this many connections on a fast path. Returns the number of problems.
    pub fn conclude_service(&self, fast: usize) -> Result<usize, String> {
        self.end(&format!("Connections on a fast path: {fast}."), ("fast_connections", json!(fast)))
            .map(|()| self.problems)
    }
}
