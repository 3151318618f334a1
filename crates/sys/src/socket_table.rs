//! Reads the kernel's tables of sockets in `/proc/PID/net`.

use crate::tcp::Addresses;
use crate::{Result, kernel};
use std::net::{IpAddr, SocketAddr};

const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";

#[derive(Clone, Copy)]
pub struct SocketRow {
    pub addresses: Addresses,
    pub is_listening: bool,
    pub is_established: bool,
    pub uid: u32,
    /// Zero if no process has the socket open.
    pub inode: u64,
}

/// The address is in hexadecimal words of the machine's own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |index: usize| Some(u32::from_str_radix(words.get(8 * index..)?.get(..8)?, 16).ok()?.to_ne_bytes());
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(1)?, word(2)?, word(3)?].as_flattened()).ok()?),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

fn row(line: &[u8]) -> Option<SocketRow> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let addresses = Addresses { local: address(fields.nth(1)?)?, peer: address(fields.next()?)? }.canonical();
    let state = fields.next()?;
    Some(SocketRow {
        addresses,
        is_listening: state == LISTENING,
        is_established: state == ESTABLISHED,
        uid: fields.nth(3)?.parse().ok()?,
        inode: fields.nth(1)?.parse().ok()?,
    })
}

/// Visits the rows of a table such as `/proc/self/net/tcp6`, until `visit` returns false.
pub fn read(path: &str, mut visit: impl FnMut(SocketRow) -> bool) -> Result<()> {
    let (file, mut buffer, mut kept) = (kernel::open_to_read(path)?, vec![0; 16 * 1024], 0);
    while let count @ 1.. = rustix::io::read(&file, &mut buffer[kept..])? {
        let filled = kept + count;
        let whole = buffer[..filled].iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        if !buffer[..whole].split(|&byte| byte == b'\n').filter_map(row).all(&mut visit) {
            break;
        }
        buffer.copy_within(whole..filled, 0);
        kept = filled - whole;
    }
    Ok(())
}
