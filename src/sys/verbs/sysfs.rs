//! What can be learnt about devices without loading a library.

use std::fs;
use std::path::PathBuf;

fn devices() -> impl Iterator<Item = PathBuf> {
    fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn has_device() -> bool {
    devices().next().is_some()
}

/// For each device, whether it speaks iWARP.
pub fn iwarp_flags() -> Vec<bool> {
    devices().map(|path| fs::read_to_string(path.join("node_type")).is_ok_and(|kind| kind.contains("RNIC"))).collect()
}
