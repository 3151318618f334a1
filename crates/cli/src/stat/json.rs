//! The listing for scripts. Fields may be added, but never changed.

use super::connection::Connection;
use crate::output::Context;
use std::net::SocketAddr;

/// Named as in `struct rsrs_socket_info`.
#[derive(serde::Serialize)]
struct Row<'a> {
    pid: i32,
    process: &'a str,
    fd: u32,
    local: SocketAddr,
    peer: SocketAddr,
    path: &'static str,
    reason: Option<&'static str>,
    explanation: Option<&'static str>,
    tcp_sent: Option<u64>,
    tcp_received: Option<u64>,
    shm_sent: Option<u64>,
    shm_received: Option<u64>,
    rdma_sent: Option<u64>,
    rdma_received: Option<u64>,
    sleeps: Option<u64>,
    gate_wakeups: Option<u64>,
}

fn row(connection: &Connection) -> Row<'_> {
    let (counts, (reason, explanation)) = (connection.counts, connection.path.reason().unzip());
    let [[tcp_sent, tcp_received], [shm_sent, shm_received], [rdma_sent, rdma_received]] =
        counts.map_or_else(Default::default, |counts| counts.bytes.map(|pair| pair.map(Some)));
    Row {
        pid: connection.pid,
        process: &connection.process,
        fd: connection.fd,
        local: connection.addresses.local,
        peer: connection.addresses.peer,
        path: connection.path.name(),
        reason,
        explanation,
        tcp_sent,
        tcp_received,
        shm_sent,
        shm_received,
        rdma_sent,
        rdma_received,
        sleeps: counts.map(|counts| counts.sleeps),
        gate_wakeups: counts.map(|counts| counts.gate_wakeups),
    }
}

pub fn render(connections: &[Connection]) -> Result<String, String> {
    let text = serde_json::to_string(&connections.iter().map(row).collect::<Vec<_>>()).context("cannot write JSON")?;
    // JSON lets some control characters through that a terminal would obey.
    let as_ascii = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(as_ascii).chain(["\n".into()]).collect())
}
