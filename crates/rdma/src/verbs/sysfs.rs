//! What can be learnt about devices without loading a library.

use std::fs;
use std::path::PathBuf;

use rustix::fs::{Dir, Mode, OFlags, open};

const DEVICES: &str = "/sys/class/infiniband";

fn devices() -> impl Iterator<Item = PathBuf> {
    fs::read_dir(DEVICES).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Whether any RDMA device exists. It makes only raw system calls, since a send in a signal handler may call it.
pub fn has_device() -> bool {
    let folder = open(DEVICES, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    folder
        .and_then(Dir::new)
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| !entry.file_name().to_bytes().starts_with(b"."))
}

/// For each device, whether it speaks iWARP.
pub fn iwarp_flags() -> Vec<bool> {
    devices().map(|path| fs::read_to_string(path.join("node_type")).is_ok_and(|kind| kind.contains("RNIC"))).collect()
}
