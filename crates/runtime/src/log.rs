//! One line for each event, on stderr or in `RSRS_LOG_FILE`.

use crate::private::{self, PrivateFd};
use crate::signal;
use once_cell::race::OnceBox;
use rustix::fd::AsRawFd;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io;
use rustix::net::{AddressFamily, sockopt};
use shared::settings;
pub use shared::settings::Level;
use std::ffi::OsStr;
use std::fmt::Arguments;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use sys::{Fd, Result, kernel, process};

/// A file's device and inode.
type Identity = (u64, u64);

const STDERR: Fd = Fd(2);

static LEVEL: AtomicU8 = AtomicU8::new(Level::Off as u8);
static FILE: OnceBox<(PrivateFd, Identity)> = OnceBox::new();
/// The file that was stderr at start-up. We write to descriptor 2 only while it is still that file, since the
/// program may have reused the number for its own data.
static FIRST_STDERR: OnceBox<Option<Identity>> = OnceBox::new();

/// Remembers which file stderr is. It uses the loader's system call, which a seccomp filter must allow.
pub fn note_stderr() {
    let status = || fs::statat(STDERR, c"", AtFlags::EMPTY_PATH).ok();
    FIRST_STDERR.get_or_init(|| Box::new(status().map(|status| (status.st_dev, status.st_ino))));
}

/// A network socket as stderr, as under inetd, carries the program's data.
fn is_network_socket(fd: Fd) -> bool {
    sockopt::socket_domain(fd).is_ok_and(|domain| domain != AddressFamily::UNIX)
}

/// Sends the lines to a file instead of stderr.
fn open(path: &OsStr) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
    // A FIFO without a reader would block the open.
    let file = PrivateFd::new(fs::open(path, flags | OFlags::NONBLOCK, Mode::from_raw_mode(0o666))?)?;
    fs::fcntl_setfl(&file, OFlags::APPEND)?;
    let identity = kernel::identity(Fd(file.raw()))?;
    let _ = FILE.set(Box::new((file, identity)));
    Ok(())
}

fn deliver(line: &str) {
    note_stderr();
    let (fd, identity) = match FILE.get() {
        Some((file, identity)) => (Fd(file.raw()), Some(*identity)),
        None => (STDERR, FIRST_STDERR.get().copied().flatten()),
    };
    // Another thread could replace the descriptor between our check of it and the write. It cannot replace a copy.
    let copy = (!process::is_single_threaded()).then(|| private::brief_copy(fd).ok()).flatten();
    let fd = copy.as_ref().map_or(fd, |copy| Fd(copy.as_raw_fd()));
    if identity.is_some_and(|identity| kernel::identity(fd) == Ok(identity))
        && (FILE.get().is_some() || !is_network_socket(fd))
    {
        let _ = signal::without_write_signals(|| io::write(fd, line.as_bytes()));
    }
}

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Relaxed);
}

#[inline]
pub fn enabled(level: Level) -> bool {
    level as u8 <= LEVEL.load(Relaxed)
}

/// Writes a line whatever the level in force, with control characters escaped.
#[cold]
pub fn write(level: Level, message: Arguments) {
    let name = format!("{level:?}").to_lowercase();
    let mut line = format!("rsrs[{}] {name}: ", process::owner());
    for character in message.to_string().chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line.push('\n');
    deliver(&line);
}

/// Opens `RSRS_LOG_FILE`, at most once.
pub(crate) fn open_configured_file() {
    static OPENED: AtomicBool = AtomicBool::new(false);
    if !OPENED.swap(true, Relaxed)
        && let Some(file) = settings::path("RSRS_LOG_FILE")
        && let Err(error) = open(&file)
    {
        complain(&[format!("ignoring RSRS_LOG_FILE={file:?}: expected a file to append to: {error}")]);
    }
}

/// Reports bad settings, whatever the level of the log.
pub(crate) fn complain(complaints: &[String]) {
    for complaint in complaints {
        open_configured_file();
        write(Level::Warn, format_args!("{complaint}"));
    }
}

#[doc(hidden)]
#[macro_export]
macro_rules! at_level {
    ($level:ident, $($message:tt)*) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            $crate::log::write($crate::log::Level::$level, format_args!($($message)*));
        }
    };
}
#[doc(hidden)]
#[macro_export]
macro_rules! log_warn { ($($message:tt)*) => { $crate::log::at_level!(Warn, $($message)*) } }
#[doc(hidden)]
#[macro_export]
macro_rules! info { ($($message:tt)*) => { $crate::log::at_level!(Info, $($message)*) } }
#[doc(hidden)]
#[macro_export]
macro_rules! debug { ($($message:tt)*) => { $crate::log::at_level!(Debug, $($message)*) } }
pub use {at_level, debug, info, log_warn as warn};
