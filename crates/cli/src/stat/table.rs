//! The listings for people.

use super::connection::{Bytes, Connection, Path, Rates};
use super::summary::Group;
use crate::columns::{Table, percent, short, wrapped};
use crate::output::{DOUBTFUL, GOOD, HEADING, escaped};
use anstyle::Style;
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub struct Layout {
    pub is_wide: bool,
    /// Bytes in each second take the place of bytes so far.
    pub has_rates: bool,
}

const UNKNOWN: &str = "-";

/// The recent share, or in brackets the share so far if nothing has moved lately.
fn fast_share(bytes: Bytes, rates: Rates) -> String {
    let so_far = || bytes.fast_share().map(|share| format!("({})", percent(share)));
    rates.fast_share().map(percent).or_else(so_far).unwrap_or_else(|| UNKNOWN.into())
}

fn colour(path: Path, bytes: Bytes, rates: Rates) -> Style {
    let is_mostly_fast = rates.fast_share().or(bytes.fast_share()).is_none_or(|share| share >= 0.5);
    if matches!(path, Path::Shm | Path::Rdma) && is_mostly_fast { GOOD } else { DOUBTFUL }
}

impl Layout {
    /// The columns that every listing ends with.
    fn last_headings(self) -> Vec<&'static str> {
        let per_path = ["TCP out/in", "SHM out/in", "RDMA out/in"].into_iter().filter(|_| self.is_wide);
        ["Path", "Fast", if self.has_rates { "Bytes/s" } else { "Bytes" }].into_iter().chain(per_path).collect()
    }

    fn last_cells(self, path: Path, bytes: Option<Bytes>, rates: Rates) -> Vec<String> {
        let known = |cell: &dyn Fn(Bytes) -> String| bytes.map_or_else(|| UNKNOWN.into(), cell);
        let amount = |bytes: Bytes| short(if self.has_rates { rates.total() as u64 } else { bytes.total() });
        let per_path = (0..3).filter(|_| self.is_wide).map(|path| known(&|bytes| bytes.0[path].map(short).join("/")));
        let cells = [path.name().into(), known(&|bytes| fast_share(bytes, rates)), known(&amount)];
        cells.into_iter().chain(per_path).collect()
    }

    fn finish(self, table: &Table, paths: impl Iterator<Item = Path>) -> String {
        let mut text = table.render(if self.is_wide { &[] } else { &["Process", "Peer"] });
        let reasons: BTreeMap<_, _> = paths.filter_map(Path::reason).collect();
        if !reasons.is_empty() {
            text.push('\n');
        }
        text.extend(reasons.iter().map(|(code, words)| wrapped(&format!("{HEADING}{code}{HEADING:#}:"), words, "  ")));
        text
    }
}

pub fn connections(connections: &[Connection], layout: Layout) -> String {
    let (own, more): (&[_], &[_]) =
        if layout.is_wide { (&["FD", "Local"], &["Sleeps", "Wake-ups"]) } else { (&["Port"], &[]) };
    let has_containers = connections.iter().any(|row| row.container.is_some());
    let container = if has_containers { &["Container"][..] } else { &[] };
    let headings =
        [&["Process", "PID"], container, own, &["Peer"], &layout.last_headings(), more, &["Reason"]].concat();
    let row = |row: &Connection| {
        let (bytes, rates) = (row.counts.map(|counts| counts.bytes), row.rates.unwrap_or_default());
        let mut cells = vec![escaped(&row.process), row.pid.to_string()];
        cells.extend(has_containers.then(|| row.container.as_deref().unwrap_or(UNKNOWN).into()));
        match layout.is_wide {
            true => cells.extend([row.fd.to_string(), row.addresses.local.to_string()]),
            false => cells.push(row.addresses.local.port().to_string()),
        }
        cells.push(row.addresses.peer.to_string());
        cells.extend(layout.last_cells(row.path, bytes, rates));
        if layout.is_wide {
            cells.extend(
                row.counts.map_or([UNKNOWN; 2].map(String::from), |it| [it.sleeps, it.gate_wakeups].map(short)),
            );
        }
        cells.push(row.path.code().into());
        (cells, colour(row.path, bytes.unwrap_or_default(), rates))
    };
    let table = Table { headings, rows: connections.iter().map(row).collect() };
    layout.finish(&table, connections.iter().map(|row| row.path))
}

pub fn summary(groups: &[Group], layout: Layout) -> String {
    let headings = [&["Process", "PID", "Port", "Count"][..], &layout.last_headings(), &["Reason"]].concat();
    let row = |group: &Group| {
        let mut cells = vec![escaped(group.process), group.pid.to_string(), group.port.to_string()];
        cells.push(group.connections.to_string());
        cells.extend(layout.last_cells(group.path, Some(group.bytes), group.rates));
        cells.push(group.path.code().into());
        (cells, colour(group.path, group.bytes, group.rates))
    };
    layout.finish(&Table { headings, rows: groups.iter().map(row).collect() }, groups.iter().map(|group| group.path))
}
