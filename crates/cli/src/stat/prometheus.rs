//! The listing as metrics.

use super::connection::{Connection, Counts, PATH_NAMES};
use crate::output::escaped;
use std::collections::BTreeMap;

fn process_labels(row: &Connection) -> String {
    let name = escaped(&row.process).replace('\\', r"\\").replace('"', r#"\""#);
    format!(r#"pid="{}",process="{name}""#, row.pid)
}

fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) -> String {
    let samples: String = samples.into_iter().map(|(labels, value)| format!("{name}{{{labels}}} {value}\n")).collect();
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
}

pub fn render(connections: &[Connection]) -> String {
    let mut totals = BTreeMap::new();
    let mut counted: Vec<(String, Counts)> = Vec::new();
    for row in connections {
        let (process, addresses) = (process_labels(row), row.addresses);
        let (path, reason) = (row.path.name(), row.path.reason().map_or("", |(code, _)| code));
        *totals.entry(format!(r#"{process},path="{path}",reason="{reason}""#)).or_insert(0) += 1;
        let labels = format!(r#"{process},fd="{}",local="{}",peer="{}""#, row.fd, addresses.local, addresses.peer);
        counted.extend(row.counts.map(|counts| (labels, counts)));
    }
    let bytes = |flow: usize| {
        counted.iter().flat_map(move |(labels, counts)| {
            let paths = PATH_NAMES.into_iter().zip(counts.bytes);
            paths.map(move |(path, bytes)| (format!(r#"{labels},path="{path}""#), bytes[flow]))
        })
    };
    let events =
        |count: fn(&Counts) -> u64| counted.iter().map(move |(labels, counts)| (labels.clone(), count(counts)));
    let (sleeps, gate_wakeups) = (events(|counts| counts.sleeps), events(|counts| counts.gate_wakeups));
    [
        family("rsrs_connections", "gauge", "Live connections, by path and by the reason for TCP.", totals),
        family("rsrs_sent_bytes_total", "counter", "Bytes that a connection has sent on a path.", bytes(0)),
        family("rsrs_received_bytes_total", "counter", "Bytes that a connection has received on a path.", bytes(1)),
        family("rsrs_sleeps_total", "counter", "Calls that went to sleep for a connection.", sleeps),
        family("rsrs_gate_wakeups_total", "counter", "Sleeps that another thread ended.", gate_wakeups),
    ]
    .concat()
}
