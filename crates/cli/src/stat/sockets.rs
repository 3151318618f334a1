//! The kernel's tables of sockets, as a process's network namespace has them.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use sys::tcp::Addresses;

const LISTENING: &str = "0A";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Connection,
    Listener,
    Datagram,
}

/// The sockets of one network namespace, by inode.
pub type Sockets = HashMap<u64, (Kind, Addresses)>;

/// The address is in hexadecimal words of the machine's own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |start| Some(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?, u16::from_str_radix(port, 16).ok()?))
}

fn entry(line: &str, kind: Kind) -> Option<(u64, (Kind, Addresses))> {
    let fields: Vec<_> = line.split_ascii_whitespace().collect();
    let [_, local, peer, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let addresses = Addresses { local: address(local)?, peer: address(peer)? }.canonical();
    Some((inode.parse().ok()?, (if state == LISTENING { Kind::Listener } else { kind }, addresses)))
}

pub fn read(process_folder: &Path) -> Sockets {
    let mut sockets = Sockets::new();
    for (name, kind) in [("tcp", Kind::Connection), ("udp", Kind::Datagram)] {
        for family in ["", "6"] {
            // A kernel without IPv6 has no such table.
            let table = std::fs::read_to_string(process_folder.join(format!("net/{name}{family}"))).unwrap_or_default();
            sockets.extend(table.lines().filter_map(|line| entry(line, kind)));
        }
    }
    sockets
}
