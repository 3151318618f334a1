//! Joins what processes publish with what the kernel knows of their sockets.

use super::connection::{Connection, Path};
use super::process::{self, Process};
use super::sockets::{self, Kind, Sockets};
use super::totals::{self, Totals};
use super::{record, segment};
use shared::reason::Reason;
use std::collections::{HashMap, HashSet};
use std::io;
use std::time::Instant;
use sys::tcp::Addresses;

#[derive(Default)]
pub struct Scan {
    pub connections: Vec<Connection>,
    /// With each process's id and name.
    pub totals: Vec<(i32, String, Totals)>,
    pub warnings: Vec<String>,
    /// The kernel's socket tables, read once for each network namespace.
    tables: HashMap<Option<u64>, Sockets>,
}

/// A library publishes the path as of the program's last call, and the switch may have moved since.
fn with_switch(path: Path, is_switched_off: bool) -> Path {
    match path {
        Path::Shm | Path::Tcp(_) if is_switched_off => Path::Tcp(Some(Reason::SwitchedOff)),
        _ => path,
    }
}

impl Scan {
    fn add(&mut self, process: &Process) -> io::Result<()> {
        let inodes = process.sockets()?;
        let segments = segment::attach_all(process).unwrap_or_else(|failure| {
            self.warnings.push(format!("cannot read the statistics of process {}: {failure}", process.pid));
            Vec::new()
        });
        let (own, read_at) = (|| segments.iter().filter(|segment| segment.is_own), Instant::now());
        let (records, totals): (Vec<_>, _) = (own().flat_map(record::all).collect(), totals::read(&segments));
        let is_switched_off = totals.as_ref().is_some_and(|totals| totals.is_switched_off);
        self.totals.extend(totals.map(|totals| (process.pid, process.name.clone(), totals)));
        if inodes.is_empty() {
            return Ok(());
        }
        let unrecorded = match segments.iter().find_map(record::general_reason) {
            Some(reason) => Path::Tcp(Some(reason)),
            None if own().any(record::has_room) => Path::Tcp(Some(Reason::NotFollowed)),
            None if process.has_fast_path => Path::Unknown,
            None => Path::Tcp(Some(Reason::NoStatistics)),
        };
        let network = process.namespace("net");
        let table = &*self.tables.entry(network).or_insert_with(|| sockets::read(&process.folder));
        let row = |fd, inode, addresses, path, counts| Connection {
            pid: process.pid,
            process: process.name.clone(),
            container: process.container.clone(),
            fd,
            inode,
            network,
            addresses,
            server_port: table.server_port(addresses),
            path: with_switch(path, is_switched_off),
            is_direct: path == Path::Rdma && !matches!(table.get(inode), Some((Kind::Connection, _))),
            counts,
            read_at,
            rates: None,
        };
        // A socket has one row, however many descriptors it has and whatever the records claim.
        let mut seen = HashSet::new();
        for record in records {
            let Some(&inode) = inodes.get(&record.fd).filter(|&&inode| seen.insert(inode)) else { continue };
            let known = table.get(inode).filter(|(kind, _)| *kind != Kind::Listener).map(|(_, addresses)| addresses);
            // The kernel has other addresses for a stand-in, and none for a direct rsocket.
            if let Some(addresses) = record.addresses.or(known) {
                self.connections.push(row(record.fd, inode, addresses, record.path, Some(record.counts)));
            }
        }
        for (&fd, &inode) in inodes.iter().filter(|&(_, &inode)| seen.insert(inode)) {
            if let Some((Kind::Connection, addresses)) = table.get(inode) {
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

    /// Corrects the rows that depend on the other end. An idle program has not noticed what its peer has done, and no
    /// library can tell a peer that stays on TCP from one that has no library.
    fn ask_peers(&mut self) {
        let mut ends = HashMap::new();
        for row in self.connections.iter().filter(|row| row.counts.is_some()) {
            let path = ends.entry((row.network, row.addresses.local, row.addresses.peer)).or_insert(row.path);
            // Of several holders, the one that has the lane speaks for the socket.
            *path = if row.path == Path::Shm { row.path } else { *path };
        }
        for row in self.connections.iter_mut().filter(|row| depends_on_peer(row)) {
            let Addresses { local, peer } = row.addresses;
            let Some(&Path::Tcp(theirs)) = ends.get(&(row.network, peer, local)) else { continue };
            row.path = match (row.path, theirs) {
                // Neither has a reason left, and their next calls will resume the lane.
                (Path::Tcp(Some(Reason::PeerOnTcp)), Some(Reason::PeerOnTcp)) => Path::Tcp(Some(Reason::NotBusy)),
                (own, Some(Reason::NotBusy | Reason::NoPeerLibrary | Reason::PeerOnTcp | Reason::PeerNotLocal)) => own,
                _ => Path::Tcp(Some(Reason::PeerOnTcp)),
            };
        }
    }

    fn finish(mut self) -> Self {
        self.ask_peers();
        self.ask_other_holders();
        self.connections.sort_by_key(|row| (row.pid, row.fd));
        self
    }
}

fn depends_on_peer(row: &Connection) -> bool {
    matches!(row.path, Path::Shm | Path::Tcp(Some(Reason::NoPeerLibrary | Reason::PeerOnTcp)))
}

/// Those that have ended meanwhile are left out.
pub fn of(processes: &[Process]) -> Scan {
    let mut scan = Scan::default();
    processes.iter().for_each(|process| _ = scan.add(process));
    scan.finish()
}

/// Lists one process, and reads others only for what they know about its connections.
pub fn of_one(process: &Process) -> Result<Scan, String> {
    let mut scan = Scan::default();
    scan.add(process).map_err(|error| process::failure(process.pid, &error))?;
    let own_warnings = scan.warnings.len();
    if scan.connections.iter().any(depends_on_peer) {
        let is_neighbour =
            |other: &&Process| other.pid != process.pid && other.namespace("net") == process.namespace("net");
        process::all()?.iter().filter(is_neighbour).for_each(|other| _ = scan.add(other));
    }
    let mut scan = scan.finish();
    scan.warnings.truncate(own_warnings);
    scan.connections.retain(|row| row.pid == process.pid);
    scan.totals.retain(|(pid, ..)| *pid == process.pid);
    Ok(scan)
}
