//! The kernel's tables of sockets, as a process's network namespace has them.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use sys::socket_table;
use sys::tcp::Addresses;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Connection,
    Listener,
    Datagram,
}

/// The sockets of one network namespace.
pub struct Sockets {
    by_inode: HashMap<u64, (Kind, Addresses)>,
    listening: HashSet<u16>,
}

/// Which of a connection's ports is the server's. Where no listener tells, it is the lower one.
pub fn server_port(listening: &HashSet<u16>, Addresses { local, peer }: Addresses) -> u16 {
    let ports = [local.port(), peer.port()];
    ports.into_iter().find(|port| listening.contains(port)).unwrap_or(ports[0].min(ports[1]))
}

impl Sockets {
    pub fn get(&self, inode: u64) -> Option<(Kind, Addresses)> {
        self.by_inode.get(&inode).copied()
    }

    /// The inode of a socket that passes the test.
    pub fn find(&self, test: impl Fn(Kind, Addresses) -> bool) -> Option<u64> {
        self.by_inode.iter().find(|(_, (kind, addresses))| test(*kind, *addresses)).map(|(inode, _)| *inode)
    }

    pub fn server_port(&self, addresses: Addresses) -> u16 {
        server_port(&self.listening, addresses)
    }
}

pub fn read(process_folder: &Path) -> Sockets {
    let mut by_inode = HashMap::new();
    for (name, kind) in [("tcp", Kind::Connection), ("udp", Kind::Datagram)] {
        for family in ["", "6"] {
            // A kernel without IPv6 has no such table.
            let _ = socket_table::read(&format!("{}/net/{name}{family}", process_folder.display()), |row| {
                by_inode.insert(row.inode, (if row.is_listening { Kind::Listener } else { kind }, row.addresses));
                true
            });
        }
    }
    let listeners = by_inode.values().filter(|(kind, _)| *kind == Kind::Listener);
    Sockets { listening: listeners.map(|(_, addresses)| addresses.local.port()).collect(), by_inode }
}
