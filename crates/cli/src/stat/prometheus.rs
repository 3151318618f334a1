//! The listing as metrics.

use super::connection::{Connection, Counts, PATH_NAMES};
use super::scan::Scan;
use super::totals::Totals;
use crate::output::escaped;
use std::collections::BTreeMap;
use std::fmt::Display;

fn process_labels(pid: i32, name: &str) -> String {
    let name = escaped(name).replace('\\', r"\\").replace('"', r#"\""#);
    format!(r#"pid="{pid}",process="{name}""#)
}

fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, impl Display)>) -> String {
    let samples: String = samples.into_iter().map(|(labels, value)| format!("{name}{{{labels}}} {value}\n")).collect();
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
}

fn live_connections(connections: &[Connection]) -> String {
    let mut counts = BTreeMap::new();
    for row in connections {
        *counts.entry((row.pid, &row.process, row.path.name(), row.path.code())).or_insert(0u64) += 1;
    }
    let samples = counts.into_iter().map(|((pid, name, path, reason), count)| {
        (format!(r#"{},path="{path}",reason="{reason}""#, process_labels(pid, name)), count)
    });
    family("rsrs_connections", "gauge", "Live connections, by path and by the reason for TCP.", samples)
}

fn for_each_connection(connections: &[Connection]) -> String {
    let labelled = |row: &Connection| {
        let (process, addresses) = (process_labels(row.pid, &row.process), row.addresses);
        let labels = format!(r#"{process},fd="{}",local="{}",peer="{}""#, row.fd, addresses.local, addresses.peer);
        Some((labels, row.counts?))
    };
    let counted: Vec<(String, Counts)> = connections.iter().filter_map(labelled).collect();
    let bytes = |flow: usize| {
        counted.iter().flat_map(move |(labels, counts)| {
            let paths = PATH_NAMES.into_iter().zip(counts.bytes.0);
            paths.map(move |(path, bytes)| (format!(r#"{labels},path="{path}""#), bytes[flow]))
        })
    };
    let events =
        |count: fn(&Counts) -> u64| counted.iter().map(move |(labels, counts)| (labels.clone(), count(counts)));
    let (sleeps, gate_wakeups) = (events(|counts| counts.sleeps), events(|counts| counts.gate_wakeups));
    [
        family("rsrs_sent_bytes_total", "counter", "Bytes that a connection has sent on a path.", bytes(0)),
        family("rsrs_received_bytes_total", "counter", "Bytes that a connection has received on a path.", bytes(1)),
        family("rsrs_sleeps_total", "counter", "Calls that went to sleep for a connection.", sleeps),
        family("rsrs_gate_wakeups_total", "counter", "Sleeps that another thread ended.", gate_wakeups),
    ]
    .concat()
}

fn for_each_process(processes: &[(i32, String, Totals)]) -> String {
    let all = || processes.iter().map(|(pid, name, totals)| (process_labels(*pid, name), totals));
    let by = |label: &'static str, values: fn(&Totals) -> Vec<(&'static str, u64)>| {
        all().flat_map(move |(process, totals)| {
            values(totals).into_iter().map(move |(name, value)| (format!(r#"{process},{label}="{name}""#), value))
        })
    };
    let sent = by("path", |totals| PATH_NAMES.into_iter().zip(totals.bytes.0.map(|[sent, _]| sent)).collect());
    let received =
        by("path", |totals| PATH_NAMES.into_iter().zip(totals.bytes.0.map(|[_, received]| received)).collect());
    let promotions = by("path", |totals| PATH_NAMES.into_iter().skip(1).zip(totals.promotions).collect());
    let demotions = by("reason", |totals| totals.demotions.clone().into_iter().collect());
    let recalls = all().map(|(labels, totals)| (labels, totals.recalls));
    let spin = all().map(|(labels, totals)| (labels, totals.spin.as_secs_f64()));
    let switch = all().map(|(labels, totals)| (labels, u8::from(totals.is_switched_off)));
    [
        family("rsrs_process_sent_bytes_total", "counter", "Bytes that a process has sent on a path.", sent),
        family(
            "rsrs_process_received_bytes_total",
            "counter",
            "Bytes that a process has received on a path.",
            received,
        ),
        family("rsrs_process_promotions_total", "counter", "Moves from TCP to a fast path.", promotions),
        family("rsrs_process_demotions_total", "counter", "Moves from a fast path back to TCP.", demotions),
        family("rsrs_process_recalls_total", "counter", "Times that unread bytes were sent again over TCP.", recalls),
        family("rsrs_process_spin_seconds_total", "counter", "Time that threads have spent in busy waits.", spin),
        family("rsrs_process_switched_off", "gauge", "1 after rsrs off, and 0 after rsrs on.", switch),
    ]
    .concat()
}

/// A summary leaves out the series of single connections.
pub fn render(scan: &Scan, is_summary: bool) -> String {
    let singles = if is_summary { String::new() } else { for_each_connection(&scan.connections) };
    live_connections(&scan.connections) + &singles + &for_each_process(&scan.totals)
}
