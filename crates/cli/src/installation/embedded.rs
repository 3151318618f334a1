//! The library that a tool from `cargo install` carries inside, and where it is unpacked.

use super::platforms::{self, SONAME};
use rustix::fs::Mode;
use rustix::process::geteuid;
use std::fs::{self, Metadata, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Empty in every other build.
static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library"));

/// The users who could replace the tool itself: its owner, its caller and root.
struct Trusted([u32; 3]);

impl Trusted {
    /// In a sticky folder others can add names, but cannot take ours.
    fn controls(&self, entry: &Metadata, may_be_sticky: bool) -> bool {
        let mode = Mode::from_raw_mode(entry.mode());
        let is_closed = !mode.intersects(Mode::WGRP | Mode::WOTH) || (may_be_sticky && mode.contains(Mode::SVTX));
        self.0.contains(&entry.uid()) && is_closed
    }

    fn check(&self, path: &Path, may_be_sticky: bool) -> io::Result<()> {
        match self.controls(&path.symlink_metadata()?, may_be_sticky) {
            true => Ok(()),
            false => Err(io::Error::other(format!("other users can change {}", path.display()))),
        }
    }

    /// Makes `folder` hold the library. Other copies of the tool may be doing the same, and programs may have an older
    /// library mapped, so everything arrives by a rename.
    fn unpack(&self, folder: &Path) -> io::Result<PathBuf> {
        let (parent, file) = (folder.parent().unwrap_or(folder), folder.join(SONAME));
        if folder.symlink_metadata().is_err() {
            let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
            platforms::populate(draft.path(), std::env::consts::ARCH)?;
            // Programs that change their user must still be able to load it.
            fs::set_permissions(draft.path(), Permissions::from_mode(0o755))?;
            match fs::rename(draft.path(), folder) {
                Ok(()) => draft.disable_cleanup(true),
                Err(error) if folder.symlink_metadata().is_err() => return Err(error),
                Err(_) => {}
            }
        }
        self.check(folder, false)?;
        if self.check(&file, false).is_err() || fs::read(&file)? != LIBRARY {
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(LIBRARY)?;
            draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
            draft.persist(&file)?;
        }
        Ok(file)
    }

    fn unpack_in_cache(&self, tool: &Path) -> io::Result<PathBuf> {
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
        tool.hash(&mut hasher);
        self.unpack(&cache.join(format!("library-{:016x}", hasher.finish())))
    }
}

/// The library's file, if this tool carries one. It is kept beside the tool, or else in the user's cache.
pub fn library(tool: &Path) -> Option<Result<PathBuf, String>> {
    (!LIBRARY.is_empty()).then(|| {
        // If the tool has just been removed, its path may name another user's file.
        let owner = fs::metadata("/proc/self/exe").map_or(0, |running| running.uid());
        let trusted = Trusted([owner, geteuid().as_raw(), 0]);
        trusted.unpack(&tool.with_file_name(".rsrs-library")).or_else(|beside| {
            trusted.unpack_in_cache(tool).map_err(|cache| {
                format!("cannot keep the library beside {} ({beside}) or in the cache ({cache})", tool.display())
            })
        })
    })
}
