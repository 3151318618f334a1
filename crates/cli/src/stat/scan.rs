//! Joins what processes publish with what the kernel knows of their sockets.

use super::connection::{Connection, Path};
use super::process::{self, Process};
use super::sockets::{self, Kind, Sockets};
use super::{record, segment};
use crate::output::Context;
use shared::reason::Reason;
use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};

#[derive(Default)]
pub struct Scan {
    pub connections: Vec<Connection>,
    pub warnings: Vec<String>,
    /// The kernel's socket tables, read once for each network namespace.
    tables: HashMap<Option<u64>, Sockets>,
}

impl Scan {
    fn add(&mut self, process: &Process) -> io::Result<()> {
        let inodes = process.sockets()?;
        if inodes.is_empty() {
            return Ok(());
        }
        let segments = segment::attach_all(process).unwrap_or_else(|failure| {
            self.warnings.push(format!("cannot read the statistics of process {}: {failure}", process.pid));
            Vec::new()
        });
        let own = || segments.iter().filter(|segment| segment.is_own);
        let unrecorded = match segments.iter().find_map(record::general_reason) {
            Some(reason) => Path::Tcp(Some(reason)),
            None if own().any(record::has_room) => Path::Tcp(Some(Reason::NotFollowed)),
            None if process.has_fast_path => Path::Unknown,
            None => Path::Tcp(Some(Reason::NoStatistics)),
        };
        let table = self.tables.entry(process.namespace("net")).or_insert_with(|| sockets::read(&process.folder));
        let row = |fd, inode, addresses, path, counts| Connection {
            pid: process.pid,
            process: process.name.clone(),
            fd,
            inode,
            addresses,
            path,
            counts,
        };
        // A socket has one row, however many descriptors it has and whatever the records claim.
        let mut seen = HashSet::new();
        for record in own().flat_map(record::all) {
            let Some(&inode) = inodes.get(&record.fd).filter(|&&inode| seen.insert(inode)) else { continue };
            let known = table.get(&inode).filter(|(kind, _)| *kind != Kind::Listener).map(|&(_, addresses)| addresses);
            // The kernel has other addresses for a stand-in, and none for a direct rsocket.
            if let Some(addresses) = record.addresses.or(known) {
                self.connections.push(row(record.fd, inode, addresses, record.path, Some(record.counts)));
            }
        }
        for (&fd, &inode) in inodes.iter().filter(|&(_, &inode)| seen.insert(inode)) {
            if let Some(&(Kind::Connection, addresses)) = table.get(&inode) {
                self.connections.push(row(fd, inode, addresses, unrecorded, None));
            }
        }
        Ok(())
    }

    /// Fills in the reason for a socket that a process has inherited or received, and not used since. That process
    /// has no record of it, but another process that holds the same socket may have one.
    fn ask_other_holders(&mut self) {
        let for_others = |row: &Connection| match row.path {
            Path::Tcp(_) => Some((row.inode, row.path)),
            // Only a forked child can hold a socket beside the owner of its lane.
            Path::Shm => Some((row.inode, Path::Tcp(Some(Reason::SharedAfterFork)))),
            Path::Rdma | Path::Unknown => None,
        };
        let known: HashMap<_, _> =
            self.connections.iter().filter(|row| row.counts.is_some()).filter_map(for_others).collect();
        for row in self.connections.iter_mut().filter(|row| row.counts.is_none()) {
            row.path = known.get(&row.inode).copied().unwrap_or(row.path);
        }
    }
}

pub fn run(only: Option<i32>) -> Result<Scan, String> {
    let mut scan = Scan::default();
    if let Some(pid) = only {
        let outcome = Process::open(pid).and_then(|process| process.map(|process| scan.add(&process)).transpose());
        match outcome.map_err(|error| (error.kind(), error)) {
            Ok(Some(())) => {}
            Ok(None) => return Err(format!("process {pid} has not loaded the library")),
            Err((ErrorKind::NotFound, _)) => return Err(format!("there is no process {pid}")),
            Err((ErrorKind::PermissionDenied, _)) => {
                let advice = if rustix::process::geteuid().is_root() { "" } else { ": try sudo" };
                return Err(format!("process {pid} is another user's, or has changed its user{advice}"));
            }
            Err((_, error)) => return Err(format!("cannot read process {pid}: {error}")),
        }
    } else {
        // Those that have ended meanwhile, or are not ours to see, are left out.
        for pid in process::all_pids().context("cannot read /proc")? {
            let _ = Process::open(pid).ok().flatten().map(|process| scan.add(&process));
        }
    }
    scan.ask_other_holders();
    scan.connections.sort_by_key(|row| (row.pid, row.fd));
    Ok(scan)
}
