//! `rsrs off` and `rsrs on`: set the switch that a process keeps in its statistics, and check that it has had effect.

use crate::output::{self, BAD, DOUBTFUL, GOOD, Outcome, escaped};
use crate::stat::connection::Path;
use crate::stat::process::{self, Process};
use crate::stat::scan::{self, Scan};
use crate::stat::segment;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Longer than a tick of the library's service thread, which recalls what an idle program has left unread.
const TIME_BETWEEN_CHECKS: Duration = Duration::from_millis(60);
const LONGEST_WAIT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// These processes, and their descendants
    #[arg(value_name = "PID", required_unless_present = "all", value_delimiter = ',', value_parser = process::id())]
    pids: Vec<i32>,
    /// Every process under the library that you may switch
    #[arg(short, long, conflicts_with = "pids")]
    all: bool,
    /// Print a JSON array on one line
    #[arg(short, long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum State {
    Off,
    On,
    /// It was not named, has no switch, and has nothing to switch off either.
    Skipped,
    Failed,
}

#[derive(serde::Serialize)]
struct Finding {
    pid: i32,
    process: Option<String>,
    state: State,
    /// Whether the switch stood the other way before.
    changed: bool,
    connections: usize,
    /// Promoted connections that were on a fast path before, and those that still are.
    were_fast: usize,
    still_fast: usize,
    direct_rsockets: usize,
    error: Option<String>,
}

impl Finding {
    fn new(pid: i32, process: Option<String>, state: State, error: Option<String>) -> Self {
        Self {
            pid,
            process,
            state,
            changed: false,
            connections: 0,
            were_fast: 0,
            still_fast: 0,
            direct_rsockets: 0,
            error,
        }
    }

    fn line(&self) -> String {
        let name = self.process.as_deref().map_or_else(|| "process".into(), escaped);
        let (style, state) = match self.state {
            State::Off => (GOOD, "off"),
            State::On => (GOOD, "on"),
            State::Skipped => (DOUBTFUL, "skipped"),
            State::Failed => (BAD, "failed"),
        };
        let counted = |count: usize, what: &str| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
        let mut details = match (&self.error, self.state) {
            (Some(error), _) => escaped(error),
            (None, _) if !self.changed => format!("as it was, with {}", counted(self.connections, "connection")),
            (None, State::Off) => {
                format!("{} of {} moved to TCP", self.were_fast, counted(self.connections, "connection"))
            }
            (None, _) => {
                format!("{} may leave TCP when busy", counted(self.connections - self.direct_rsockets, "connection"))
            }
        };
        if self.direct_rsockets != 0 && self.state != State::On {
            details += &format!("; {} cannot move", counted(self.direct_rsockets, "direct rsocket"));
        }
        format!("{name} {}: {style}{state}{style:#}, {details}\n", self.pid)
    }
}

struct Operation<'a> {
    options: &'a Options,
    wanted: State,
    findings: BTreeMap<i32, Finding>,
}

fn promoted(scan: &Scan, pid: i32) -> usize {
    let rows = scan.connections.iter().filter(|row| row.pid == pid && !row.is_direct);
    rows.filter(|row| matches!(row.path, Path::Shm | Path::Rdma)).count()
}

fn sent_on_shm(scan: &Scan, pid: i32) -> Option<u64> {
    scan.totals.iter().find(|(other, ..)| *other == pid).map(|(.., totals)| totals.bytes.0[1][0])
}

impl Operation<'_> {
    /// The processes that are meant. One that is named and cannot be read is a failure.
    fn targets(&mut self) -> Result<Vec<Process>, String> {
        if self.options.all {
            return process::all();
        }
        let mut targets = Vec::new();
        for pid in process::with_descendants(&self.options.pids)? {
            match Process::open(pid) {
                Ok(Some(process)) => targets.push(process),
                Ok(None) if !self.options.pids.contains(&pid) => {}
                Err(error) if error.kind() == std::io::ErrorKind::NotFound && !self.options.pids.contains(&pid) => {}
                outcome => {
                    let error =
                        outcome.map_or_else(|error| process::failure(pid, &error), |_| process::without_library(pid));
                    self.findings.entry(pid).or_insert(Finding::new(pid, None, State::Failed, Some(error)));
                }
            }
        }
        Ok(targets)
    }

    fn set_switch(&mut self, process: &Process, before: &Scan) {
        let (pid, name) = (process.pid, Some(process.name.clone()));
        let finding = match segment::set_switch(process, self.wanted == State::Off) {
            Ok(Some(changed)) => {
                Finding { changed, were_fast: promoted(before, pid), ..Finding::new(pid, name, self.wanted, None) }
            }
            Ok(None) => {
                let is_harmless = !process.has_fast_path && !self.options.pids.contains(&pid);
                let error = "it has no switch: it has not used a TCP socket yet, or publishes no statistics";
                Finding::new(pid, name, if is_harmless { State::Skipped } else { State::Failed }, Some(error.into()))
            }
            Err(error) => Finding::new(pid, name, State::Failed, Some(format!("cannot reach its switch: {error}"))),
        };
        self.findings.insert(pid, finding);
    }

    /// Switches the processes that have not been yet, and returns whether there were any. A child that was forked
    /// meanwhile may have copied the old position.
    fn switch_new(&mut self, targets: &[Process], scan: &Scan) -> bool {
        let count = |findings: &BTreeMap<_, Finding>| findings.values().filter(|it| it.changed).count();
        let before = count(&self.findings);
        for process in targets {
            if self.findings.get(&process.pid).is_none_or(|finding| finding.error.is_some()) {
                self.set_switch(process, scan);
            }
        }
        count(&self.findings) != before
    }

    /// Returns whether each process that is off has left its fast paths.
    fn check(&mut self, earlier: &Scan, scan: &Scan, is_last: bool) -> bool {
        let mut is_done = true;
        for finding in self.findings.values_mut().filter(|finding| finding.error.is_none()) {
            let (pid, rows) = (finding.pid, || scan.connections.iter().filter(|row| row.pid == finding.pid));
            (finding.connections, finding.direct_rsockets) =
                (rows().count(), rows().filter(|row| row.is_direct).count());
            finding.still_fast = promoted(scan, pid);
            let is_sending = sent_on_shm(scan, pid) > sent_on_shm(earlier, pid);
            if finding.state == State::Off && (finding.still_fast != 0 || is_sending) {
                is_done = false;
                if is_last {
                    let error = "its switch is off, but it is still on a fast path: it leaves that when it next runs";
                    (finding.state, finding.error) = (State::Failed, Some(error.into()));
                }
            }
        }
        is_done
    }
}

fn run(options: &Options, wanted: State) -> Outcome {
    let mut operation = Operation { options, wanted, findings: BTreeMap::new() };
    let targets = operation.targets()?;
    let mut earlier = scan::of(&targets);
    operation.switch_new(&targets, &earlier);
    let start = Instant::now();
    loop {
        std::thread::sleep(TIME_BETWEEN_CHECKS);
        let (is_last, targets) = (start.elapsed() >= LONGEST_WAIT, operation.targets()?);
        let scan = scan::of(&targets);
        let is_done = operation.check(&earlier, &scan, is_last);
        if (!operation.switch_new(&targets, &scan) && is_done) || is_last {
            break;
        }
        earlier = scan;
    }
    let findings: Vec<_> = operation.findings.into_values().collect();
    output::print(&match &findings[..] {
        _ if options.json => output::json(&findings)?,
        [] => "No process that you may switch has the library.\n".into(),
        _ => findings.iter().map(Finding::line).collect(),
    })?;
    let has_failed = findings.iter().any(|finding| finding.state == State::Failed);
    let has_direct = wanted == State::Off && findings.iter().any(|finding| finding.direct_rsockets != 0);
    Ok(if has_failed {
        1
    } else if has_direct {
        3
    } else {
        0
    })
}

pub fn off(options: &Options) -> Outcome {
    run(options, State::Off)
}

pub fn on(options: &Options) -> Outcome {
    run(options, State::On)
}
