//! The library that a tool from `cargo install` carries inside, and where it is unpacked.

use super::cache::Trusted;
use super::platforms::{self, SONAME};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Empty in every other build.
static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library"));

/// Makes `folder` hold the library. Other copies of the tool may be doing the same, and programs may have an older
/// library mapped, so everything arrives by a rename.
fn unpack(trusted: &Trusted, folder: &Path) -> io::Result<PathBuf> {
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
    trusted.check(folder, false)?;
    if trusted.check(&file, false).is_err() || fs::read(&file)? != LIBRARY {
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(LIBRARY)?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.persist(&file)?;
    }
    Ok(file)
}

/// The library's file, if this tool carries one. It is kept beside the tool, or else in the user's cache.
pub fn library(tool: &Path) -> Option<Result<PathBuf, String>> {
    (!LIBRARY.is_empty()).then(|| {
        let trusted = Trusted::users();
        unpack(&trusted, &tool.with_file_name(".rsrs-library")).or_else(|beside| {
            trusted.place_in_cache("library", tool).and_then(|folder| unpack(&trusted, &folder)).map_err(|cache| {
                format!("cannot keep the library beside {} ({beside}) or in the cache ({cache})", tool.display())
            })
        })
    })
}
