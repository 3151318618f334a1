//! Groups connections by process, server port, path and reason.

use super::connection::{Bytes, Connection, Path, Rates};
use std::collections::BTreeMap;

pub struct Group<'a> {
    pub pid: i32,
    pub process: &'a str,
    pub port: u16,
    pub path: Path,
    pub connections: u64,
    pub bytes: Bytes,
    pub rates: Rates,
}

pub fn groups(connections: &[Connection]) -> Vec<Group<'_>> {
    let mut groups = BTreeMap::new();
    for row in connections {
        let Connection { pid, ref process, server_port: port, path, .. } = *row;
        let empty =
            || Group { pid, process, port, path, connections: 0, bytes: Bytes::default(), rates: Rates::default() };
        let group = groups.entry((pid, port, path.name(), path.code())).or_insert_with(empty);
        group.connections += 1;
        group.bytes = group.bytes.plus(row.counts.unwrap_or_default().bytes);
        group.rates = group.rates.plus(row.rates.unwrap_or_default());
    }
    groups.into_values().collect()
}
