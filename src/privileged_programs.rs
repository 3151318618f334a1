//! The set-uid, set-gid and capability programs that root allows to leave TCP. Their environment cannot say so.

use rustix::fd::OwnedFd;
use rustix::fs::{self, Mode, OFlags};
use sys::{Errno, Result, kernel};

const FOLDER: &str = "/etc/rsrs";
/// It has the full path of one program on each line.
const FILE: &str = "privileged-programs";

fn is_only_roots(file: &OwnedFd) -> bool {
    fs::fstat(file).is_ok_and(|status| status.st_uid == 0 && status.st_mode & (libc::S_IWGRP | libc::S_IWOTH) == 0)
}

fn read_list() -> Result<Vec<u8>> {
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let folder = fs::openat(fs::CWD, FOLDER, flags | OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?;
    let file = fs::openat(&folder, FILE, flags, Mode::empty())?;
    if is_only_roots(&folder) && is_only_roots(&file) { kernel::read_all(&file) } else { Err(Errno::PERM) }
}

/// It goes by the kernel's name for the file, since whoever starts the program chooses all others.
pub fn names_this_one() -> bool {
    let (Ok(list), Ok(own)) = (read_list(), fs::readlinkat(fs::CWD, "/proc/self/exe", Vec::new())) else {
        return false;
    };
    list.split(|&byte| byte == b'\n').any(|line| line.trim_ascii() == own.as_bytes())
}
