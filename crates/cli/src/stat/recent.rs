//! Tells what connections are doing now, from two readings of their counts.

use super::connection::{Bytes, Connection, Rates};
use super::process::Process;
use super::{record, segment};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// The time between the readings of a single listing.
const GLANCE: Duration = Duration::from_millis(100);

/// For each process, when it was read, and the bytes at each descriptor.
pub struct Reading(HashMap<i32, (Instant, HashMap<u32, Bytes>)>, Instant);

impl Reading {
    /// Returns when enough time has passed for the second reading.
    pub fn glance(processes: &[Process]) -> Self {
        let read = |process: &Process| {
            let (segments, now) = (segment::attach_all(process).unwrap_or_default(), Instant::now());
            let records = segments.iter().filter(|segment| segment.is_own).flat_map(record::all);
            (process.pid, (now, records.map(|record| (record.fd, record.counts.bytes)).collect()))
        };
        let start = Instant::now();
        let reading = Self(processes.iter().map(read).collect(), start);
        if reading.0.values().any(|(_, records)| !records.is_empty()) {
            std::thread::sleep(GLANCE.saturating_sub(start.elapsed()));
        }
        reading
    }

    pub fn of(connections: &[Connection]) -> Self {
        let mut processes = HashMap::new();
        for row in connections {
            let (_, records) = processes.entry(row.pid).or_insert_with(|| (row.read_at, HashMap::new()));
            records.extend(row.counts.map(|counts| (row.fd, counts.bytes)));
        }
        Self(processes, Instant::now())
    }

    /// Gives each connection its rates since this reading.
    pub fn compare(&self, connections: &mut [Connection]) {
        for row in connections {
            let earlier = self.0.get(&row.pid);
            let seconds = (row.read_at - earlier.map_or(self.1, |(when, _)| *when)).as_secs_f64().max(1e-3);
            let before = earlier.and_then(|(_, records)| records.get(&row.fd)).copied().unwrap_or_default();
            row.rates = row.counts.map(|counts| Rates::of(counts.bytes.since(before), seconds));
        }
    }
}
