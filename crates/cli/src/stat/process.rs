//! What `/proc` tells about a process. None of it needs the right to trace it.

use super::sockets::{self, Kind};
use crate::output::Context;
use rustix::fs::{Dir, readlinkat};
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};
use sys::sysv;
use sys::tcp::Addresses;

pub struct Process {
    pub pid: i32,
    pub name: String,
    /// Its folder in `/proc`, or that of one of its threads if the first has ended.
    pub folder: PathBuf,
    /// The ids of the System V segments that look like the library's.
    pub segments: Vec<usize>,
    pub has_fast_path: bool,
    pub container: Option<String>,
}

fn numbered_entries<T: std::str::FromStr>(folder: &Path) -> io::Result<impl Iterator<Item = (T, PathBuf)> + use<T>> {
    Ok(fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))))
}

/// The parser of a process id on the command line.
pub fn id() -> clap::builder::RangedI64ValueParser<i32> {
    clap::value_parser!(i32).range(1..)
}

fn all_pids() -> Result<Vec<i32>, String> {
    Ok(numbered_entries("/proc".as_ref()).context("cannot read /proc")?.map(|(pid, _)| pid).collect())
}

/// Every other process that has the library, and is ours to see.
pub fn all() -> Result<Vec<Process>, String> {
    let others = all_pids()?.into_iter().filter(|&pid| pid as u32 != std::process::id());
    Ok(others.filter_map(|pid| Process::open(pid).ok().flatten()).collect())
}

pub fn with_descendants(roots: &[i32]) -> Result<BTreeSet<i32>, String> {
    let parent = |pid: i32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The state and the parent follow the name, which is in brackets and may have any character.
        str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split(' ').nth(2)?.parse::<i32>().ok()
    };
    let links: BTreeSet<_> = all_pids()?.into_iter().filter_map(|pid| Some((parent(pid)?, pid))).collect();
    let (mut family, mut pending) = (BTreeSet::new(), roots.to_vec());
    while let Some(pid) = pending.pop() {
        if family.insert(pid) {
            pending.extend(links.range((pid, 0)..=(pid, i32::MAX)).map(|(_, child)| child));
        }
    }
    Ok(family)
}

/// The process can set its name to anything, so escape it before printing.
pub fn name(pid: i32) -> io::Result<String> {
    let name = fs::read(format!("/proc/{pid}/comm"))?;
    Ok(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned())
}

/// Explains why a process cannot be read.
pub fn failure(pid: i32, error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound => format!("there is no process {pid}"),
        ErrorKind::PermissionDenied => {
            let advice = if rustix::process::geteuid().is_root() { "" } else { ": try sudo" };
            format!("process {pid} is another user's, or has changed its user{advice}")
        }
        _ => format!("cannot read process {pid}: {error}"),
    }
}

pub fn without_library(pid: i32) -> String {
    format!("process {pid} has not loaded the library")
}

/// The inode at each descriptor that is a socket.
pub fn sockets(folder: &Path) -> io::Result<BTreeMap<u32, u64>> {
    let descriptors = fs::File::open(folder.join("fd"))?;
    let socket = |entry: rustix::fs::DirEntry| {
        let link = readlinkat(&descriptors, entry.file_name(), Vec::new()).ok()?;
        let inode = link.to_str().ok()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?;
        Some((entry.file_name().to_str().ok()?.parse().ok()?, inode))
    };
    Ok(Dir::read_from(&descriptors)?.flatten().filter_map(socket).collect())
}

fn owner(inode: u64) -> Option<i32> {
    let holds =
        |pid: &i32| sockets(format!("/proc/{pid}").as_ref()).is_ok_and(|all| all.values().any(|&it| it == inode));
    all_pids().ok()?.into_iter().find(holds)
}

/// A process that has the other end of a connection, in the network namespace of the process with this folder.
pub fn owner_of_far_end(folder: &Path, Addresses { local, peer }: Addresses) -> Option<i32> {
    owner(sockets::read(folder).find(|kind, far| kind == Kind::Connection && (far.local, far.peer) == (peer, local))?)
}

pub fn owner_of_listener(address: SocketAddr) -> Option<i32> {
    let serves =
        |own: SocketAddr| own.port() == address.port() && (own.ip() == address.ip() || own.ip().is_unspecified());
    owner(
        sockets::read("/proc/self".as_ref())
            .find(|kind, addresses| kind == Kind::Listener && serves(addresses.local))?,
    )
}

/// The inode and the name of each mapped file.
fn mapped_files(maps: &str) -> impl Iterator<Item = (&str, &str)> {
    maps.lines().filter_map(|line| {
        let mut fields = line.splitn(6, ' ').skip(4);
        Some((fields.next()?, fields.next()?.trim_start().trim_end_matches(" (deleted)")))
    })
}

fn segment_id((inode, name): (&str, &str)) -> Option<usize> {
    let key = i32::from_str_radix(name.strip_prefix("/SYSV")?, 16).ok()?;
    inode.parse().ok().filter(|_| sysv::KEYS.contains(&key))
}

/// The short id that Docker, Podman, containerd and CRI-O put into the name of a container's cgroup.
fn container_id(cgroups: &str) -> Option<&str> {
    cgroups.rsplit(|letter: char| !letter.is_ascii_hexdigit()).find(|word| word.len() == 64)?.get(..12)
}

/// The id of the process's container, or else its network namespace if that is not ours.
fn container(folder: &Path) -> Option<String> {
    let cgroups = fs::read(folder.join("cgroup")).unwrap_or_default();
    let network = namespace(folder, "net").filter(|&it| Some(it) != namespace("/proc/self".as_ref(), "net"));
    container_id(&String::from_utf8_lossy(&cgroups)).map(Into::into).or(network.map(|inode| format!("net:{inode}")))
}

impl Process {
    /// `None` if it does not have the library.
    pub fn open(pid: i32) -> io::Result<Option<Self>> {
        let mut folder = PathBuf::from(format!("/proc/{pid}"));
        let mut maps = fs::read(folder.join("maps"))?;
        if maps.is_empty() {
            // The first thread has ended, which empties the process's own `maps`. Any other thread still shows
            // them.
            if let Some((_, thread)) = numbered_entries::<i32>(&folder.join("task"))?.find(|(id, _)| *id != pid) {
                (maps, folder) = (fs::read(thread.join("maps"))?, thread);
            }
        }
        let maps = String::from_utf8_lossy(&maps);
        let maps_any = |test: fn(&str) -> bool| mapped_files(&maps).any(|(_, name)| test(name));
        let mut segments: Vec<_> = mapped_files(&maps).filter_map(segment_id).collect();
        segments.dedup();
        if segments.is_empty() && !maps_any(|name| name.contains("/librsrs.so")) {
            return Ok(None);
        }
        let has_fast_path = maps_any(|name| name == "/memfd:rsrs" || name.contains("/libibverbs.so"));
        Ok(Some(Self { pid, name: name(pid)?, container: container(&folder), folder, segments, has_fast_path }))
    }

    /// Like `open`, for a process that the user has named.
    pub fn named(pid: i32) -> Result<Self, String> {
        Self::open(pid).map_err(|error| failure(pid, &error))?.ok_or_else(|| without_library(pid))
    }

    pub fn sockets(&self) -> io::Result<BTreeMap<u32, u64>> {
        sockets(&self.folder)
    }

    /// The inode that identifies the process's namespace of this `kind`, such as "net".
    pub fn namespace(&self, kind: &str) -> Option<u64> {
        namespace(&self.folder, kind)
    }
}

pub fn namespace(folder: &Path, kind: &str) -> Option<u64> {
    fs::metadata(folder.join("ns").join(kind)).ok().map(|metadata| metadata.ino())
}
