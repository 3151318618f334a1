//! The listing for people.

use super::connection::{Connection, Path};
use crate::output::{DOUBTFUL, GOOD, HEADING, escaped};
use anstyle::Style;
use std::collections::BTreeMap;

const HEADINGS: [&str; 12] = [
    "Process",
    "PID",
    "FD",
    "Local",
    "Peer",
    "Path",
    "TCP out/in",
    "SHM out/in",
    "RDMA out/in",
    "Sleeps",
    "Wake-ups",
    "Reason",
];
const PATH_COLUMN: usize = 5;

/// To three digits, with a decimal prefix.
fn short(count: u64) -> String {
    let (mut value, mut prefixes) = (count as f64, "kMGTPE".chars());
    let mut prefix = None;
    while value >= 999.5 {
        (value, prefix) = (value / 1000.0, prefixes.next());
    }
    match prefix {
        None => count.to_string(),
        Some(prefix) => format!("{value:.*}{prefix}", usize::from(value < 99.95) + usize::from(value < 9.995)),
    }
}

fn cells(row: &Connection) -> [String; 12] {
    let pair = |[sent, received]: [u64; 2]| format!("{}/{}", short(sent), short(received));
    let [tcp, shm, rdma, sleeps, gate_wakeups] = match row.counts {
        Some(counts) => {
            let [tcp, shm, rdma] = counts.bytes.map(pair);
            [tcp, shm, rdma, short(counts.sleeps), short(counts.gate_wakeups)]
        }
        None => ["-"; 5].map(String::from),
    };
    let (name, pid, fd) = (escaped(&row.process), row.pid.to_string(), row.fd.to_string());
    let (local, peer) = (row.addresses.local.to_string(), row.addresses.peer.to_string());
    let reason = row.path.reason().map_or("", |(code, _)| code);
    [name, pid, fd, local, peer, row.path.name().into(), tcp, shm, rdma, sleeps, gate_wakeups, reason.into()]
}

fn line(cells: &[String; 12], widths: [usize; 12], style: impl Fn(usize) -> Style) -> String {
    let padded = cells.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
        let style = style(column);
        format!("{style}{cell}{style:#}{:1$}", "", width - cell.chars().count() + 2)
    });
    padded.collect::<String>().trim_end().to_owned() + "\n"
}

pub fn render(connections: &[Connection]) -> String {
    let (headings, rows) = (HEADINGS.map(String::from), connections.iter().map(cells).collect::<Vec<_>>());
    let widths = std::array::from_fn(|column| {
        rows.iter().chain([&headings]).map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = line(&headings, widths, |_| HEADING);
    for (cells, connection) in rows.iter().zip(connections) {
        let colour = if matches!(connection.path, Path::Shm | Path::Rdma) { GOOD } else { DOUBTFUL };
        text += &line(cells, widths, |column| if column == PATH_COLUMN { colour } else { Style::new() });
    }
    let reasons: BTreeMap<_, _> = connections.iter().filter_map(|connection| connection.path.reason()).collect();
    if !reasons.is_empty() {
        text.push('\n');
    }
    text.extend(reasons.iter().map(|(code, words)| format!("{HEADING}{code}{HEADING:#}: {words}\n")));
    text
}
