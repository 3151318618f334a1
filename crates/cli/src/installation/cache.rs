//! The user's cache, and the check that no other user can change what we keep for the loader.

use rustix::fs::Mode;
use rustix::process::geteuid;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

/// The users who could replace the tool itself: its owner, its caller and root.
pub struct Trusted([u32; 3]);

impl Trusted {
    pub fn users() -> Self {
        // If the tool has just been removed, its path may name another user's file.
        let owner = fs::metadata("/proc/self/exe").map_or(0, |running| running.uid());
        Self([owner, geteuid().as_raw(), 0])
    }

    /// In a sticky folder others can add names, but cannot take ours.
    pub fn check(&self, path: &Path, may_be_sticky: bool) -> io::Result<()> {
        let entry = path.symlink_metadata()?;
        let mode = Mode::from_raw_mode(entry.mode());
        let is_closed = !mode.intersects(Mode::WGRP | Mode::WOTH) || (may_be_sticky && mode.contains(Mode::SVTX));
        match self.0.contains(&entry.uid()) && is_closed {
            true => Ok(()),
            false => Err(io::Error::other(format!("other users can change {}", path.display()))),
        }
    }

    /// The path in the cache for the `kind` of entry that belongs to `origin`. The entry itself may not exist yet.
    pub fn place_in_cache(&self, kind: &str, origin: &Path) -> io::Result<PathBuf> {
        let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
        let cache = cache.ok_or_else(|| io::Error::other("HOME is not set"))?.join("rsrs");
        // Under sudo, HOME may be another user's, in which nothing is to be made.
        let existing = cache.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
        existing.ancestors().try_for_each(|path| self.check(path, true))?;
        fs::DirBuilder::new().recursive(true).mode(0o755).create(&cache)?;
        let cache = cache.canonicalize()?;
        cache.ancestors().try_for_each(|path| self.check(path, true))?;
        let mut hasher = DefaultHasher::new();
        origin.hash(&mut hasher);
        Ok(cache.join(format!("{kind}-{:016x}", hasher.finish())))
    }
}

/// Another name for `folder`: a symbolic link in the cache.
pub fn link_to(folder: &Path) -> io::Result<PathBuf> {
    let trusted = Trusted::users();
    let link = trusted.place_in_cache("link", folder)?;
    // Whoever had made the link in a sticky folder could replace it later.
    trusted.check(link.parent().unwrap_or(&link), false)?;
    match symlink(folder, &link) {
        Err(error) if !link.read_link().is_ok_and(|target| target == folder) => Err(error),
        _ => Ok(link),
    }
}
