//! The listings for scripts. Fields may be added, but never changed.

use super::connection::{Bytes, Connection, Path, Rates};
use super::summary::Group;
use crate::output;
use std::net::SocketAddr;

/// Named as in `struct rsrs_socket_info`.
#[derive(serde::Serialize)]
struct Traffic {
    path: &'static str,
    reason: Option<&'static str>,
    explanation: Option<&'static str>,
    tcp_sent: Option<u64>,
    tcp_received: Option<u64>,
    shm_sent: Option<u64>,
    shm_received: Option<u64>,
    rdma_sent: Option<u64>,
    rdma_received: Option<u64>,
    sent_per_second: Option<u64>,
    received_per_second: Option<u64>,
    recent_fast_share: Option<f64>,
}

#[derive(serde::Serialize)]
struct Row<'a> {
    pid: i32,
    process: &'a str,
    container: Option<&'a str>,
    fd: u32,
    local: SocketAddr,
    peer: SocketAddr,
    #[serde(flatten)]
    traffic: Traffic,
    sleeps: Option<u64>,
    gate_wakeups: Option<u64>,
}

#[derive(serde::Serialize)]
struct GroupRow<'a> {
    pid: i32,
    process: &'a str,
    port: u16,
    connections: u64,
    #[serde(flatten)]
    traffic: Traffic,
}

fn traffic(path: Path, bytes: Option<Bytes>, rates: Option<Rates>) -> Traffic {
    let (reason, explanation) = path.reason().unzip();
    let [[tcp_sent, tcp_received], [shm_sent, shm_received], [rdma_sent, rdma_received]] =
        bytes.map_or_else(Default::default, |bytes| bytes.0.map(|pair| pair.map(Some)));
    Traffic {
        path: path.name(),
        reason,
        explanation,
        tcp_sent,
        tcp_received,
        shm_sent,
        shm_received,
        rdma_sent,
        rdma_received,
        sent_per_second: rates.map(|rates| rates.sent as u64),
        received_per_second: rates.map(|rates| rates.received as u64),
        recent_fast_share: rates.and_then(Rates::fast_share),
    }
}

pub fn connections(connections: &[Connection]) -> Result<String, String> {
    let rows = connections.iter().map(|row| Row {
        pid: row.pid,
        process: &row.process,
        container: row.container.as_deref(),
        fd: row.fd,
        local: row.addresses.local,
        peer: row.addresses.peer,
        traffic: traffic(row.path, row.counts.map(|counts| counts.bytes), row.rates),
        sleeps: row.counts.map(|counts| counts.sleeps),
        gate_wakeups: row.counts.map(|counts| counts.gate_wakeups),
    });
    output::json(&rows.collect::<Vec<_>>())
}

pub fn summary(groups: &[Group]) -> Result<String, String> {
    let rows = groups.iter().map(|&Group { pid, process, port, path, connections, bytes, rates }| GroupRow {
        pid,
        process,
        port,
        connections,
        traffic: traffic(path, Some(bytes), Some(rates)),
    });
    output::json(&rows.collect::<Vec<_>>())
}
