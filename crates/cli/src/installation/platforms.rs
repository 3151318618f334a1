//! The folder through which every kind of program can be given one `LD_PRELOAD`. The library's `build.rs` uses this too.
//!
//! glibc's loader replaces `$PLATFORM` in a path with the name of the processor, so a 32-bit program finds an empty library
//! where ours would make it complain. musl's loader, which could not start a program with ours, replaces nothing. It finds
//! no file, and is silent about that. `$LIB` would not do: `lib` is 32-bit on some distributions and 64-bit on others.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

/// Its number changes only if a program that was linked earlier would break.
pub const SONAME: &str = "librsrs.so.0";

/// Every name that glibc has for a processor in this mode.
pub fn names(architecture: &str) -> &'static [&'static str] {
    if architecture == "aarch64" { &["aarch64"] } else { &["x86_64", "haswell", "xeon_phi"] }
}

/// A 32-bit shared object with no code and no symbols.
fn empty_library(machine: u32, flags: u32) -> Vec<u8> {
    const SEGMENTS: u32 = 52;
    const DYNAMIC: u32 = SEGMENTS + 3 * 32;
    const HASH: u32 = DYNAMIC + 6 * 8;
    const SYMBOLS: u32 = HASH + 16;
    const STRINGS: u32 = SYMBOLS + 16;
    const END: u32 = STRINGS + 4;
    const READ_WRITE: u32 = 6;
    let halves = |low: u32, high: u32| low | high << 16;
    let parts: [&[u32]; 9] = [
        // ELFCLASS32, little-endian, ET_DYN, and no sections
        &[u32::from_le_bytes(*b"\x7fELF"), 0x01_01_01, 0, 0, halves(3, machine), 1, 0, SEGMENTS, 0, flags],
        &[halves(SEGMENTS, 32), halves(3, 40), 0],
        // PT_LOAD and PT_DYNAMIC. Without PT_GNU_STACK the loader would make the stack executable.
        &[1, 0, 0, 0, END, END, READ_WRITE, 0x1_0000],
        &[2, DYNAMIC, DYNAMIC, DYNAMIC, HASH - DYNAMIC, HASH - DYNAMIC, READ_WRITE, 4],
        &[0x6474_e551, 0, 0, 0, 0, 0, READ_WRITE, 16],
        // DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL
        &[4, HASH, 5, STRINGS, 6, SYMBOLS, 10, 1, 11, 16, 0, 0],
        // One empty bucket, the null symbol and the empty string
        &[1, 1, 0, 0],
        &[0; 4],
        &[0],
    ];
    parts.concat().into_iter().flat_map(u32::to_le_bytes).collect()
}

/// Adds a folder for each platform to `folder`, in which the library is or will be under its soname.
pub fn populate(folder: &Path, architecture: &str) -> io::Result<()> {
    let (narrow, empty): (&[&str], _) = match architecture {
        "aarch64" => (&["v7l", "v8l"], empty_library(40, 0x0500_0000)), // EM_ARM, EABI 5
        _ => (&["i586", "i686"], empty_library(3, 0)),                  // EM_386
    };
    for platform in names(architecture).iter().chain(narrow) {
        let (own, file) = (folder.join(platform), folder.join(platform).join(SONAME));
        fs::create_dir_all(&own)?;
        fs::set_permissions(&own, Permissions::from_mode(0o755))?;
        if narrow.contains(platform) {
            fs::write(&file, &empty)?;
            fs::set_permissions(&file, Permissions::from_mode(0o644))?;
        } else if !file.is_symlink() {
            symlink(Path::new("..").join(SONAME), file)?;
        }
    }
    Ok(())
}
