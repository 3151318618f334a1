//! What `/proc` tells about a process. None of it needs the right to trace it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};
use sys::sysv;

pub struct Process {
    pub pid: i32,
    pub name: String,
    /// Its folder in `/proc`, or that of one of its threads if the first has ended.
    pub folder: PathBuf,
    /// The ids of the System V segments that look like the library's.
    pub segments: Vec<usize>,
    pub has_fast_path: bool,
}

fn numbered_entries<T: std::str::FromStr>(folder: &Path) -> io::Result<impl Iterator<Item = (T, PathBuf)> + use<T>> {
    Ok(fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))))
}

pub fn all_pids() -> io::Result<Vec<i32>> {
    Ok(numbered_entries("/proc".as_ref())?.map(|(pid, _)| pid).collect())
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
        let name = fs::read(format!("/proc/{pid}/comm"))?;
        let name = String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned();
        let has_fast_path = maps_any(|name| name == "/memfd:rsrs" || name.contains("/libibverbs.so"));
        Ok(Some(Self { pid, name, folder, segments, has_fast_path }))
    }

    /// The inode at each descriptor that is a socket.
    pub fn sockets(&self) -> io::Result<BTreeMap<u32, u64>> {
        let inode = |link: PathBuf| {
            fs::read_link(link).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        };
        Ok(numbered_entries(&self.folder.join("fd"))?.filter_map(|(fd, link)| Some((fd, inode(link)?))).collect())
    }

    /// The inode that identifies the process's namespace of this `kind`, such as "net".
    pub fn namespace(&self, kind: &str) -> Option<u64> {
        namespace(&self.folder, kind)
    }
}

pub fn namespace(folder: &Path, kind: &str) -> Option<u64> {
    fs::metadata(folder.join("ns").join(kind)).ok().map(|metadata| metadata.ino())
}
