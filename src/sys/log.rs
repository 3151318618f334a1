//! One line for each event, on stderr or in `RSRS_LOG_FILE`.

use super::private::PrivateFd;
use super::{Fd, Result, kernel, process};
use once_cell::race::OnceBox;
use rustix::fs::{self, Mode, OFlags};
use std::ffi::OsStr;
use std::fmt::Arguments;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Off,
    Warn,
    Info,
    Debug,
}

enum Target {
    File(PrivateFd),
    /// The file that descriptor 2 was at start-up. The program may reuse the number for its data.
    Stderr((u64, u64)),
}

const STDERR: Fd = Fd(2);

static LEVEL: AtomicU8 = AtomicU8::new(Level::Off as u8);
static TARGET: OnceBox<Target> = OnceBox::new();

/// Chooses where lines go. If the file cannot be opened they go to stderr.
pub fn open(file: Option<&OsStr>) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
    let opened = file.map(|path| PrivateFd::new(fs::open(path, flags, Mode::from_raw_mode(0o666))?)).transpose();
    let outcome = opened.as_ref().map(drop).map_err(|&error| error);
    if let Some(target) =
        opened.ok().flatten().map(Target::File).or_else(|| kernel::identity(STDERR).ok().map(Target::Stderr))
    {
        let _ = TARGET.set(Box::new(target));
    }
    outcome
}

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Relaxed);
}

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
    let _ = match TARGET.get() {
        Some(Target::File(file)) => rustix::io::write(file, line.as_bytes()),
        Some(Target::Stderr(identity)) if kernel::identity(STDERR) == Ok(*identity) => {
            rustix::io::write(STDERR, line.as_bytes())
        }
        _ => return,
    };
}

macro_rules! at_level {
    ($level:ident, $($message:tt)*) => {
        if $crate::sys::log::enabled($crate::sys::log::Level::$level) {
            $crate::sys::log::write($crate::sys::log::Level::$level, format_args!($($message)*));
        }
    };
}
macro_rules! log_warn { ($($message:tt)*) => { $crate::sys::log::at_level!(Warn, $($message)*) } }
macro_rules! info { ($($message:tt)*) => { $crate::sys::log::at_level!(Info, $($message)*) } }
macro_rules! debug { ($($message:tt)*) => { $crate::sys::log::at_level!(Debug, $($message)*) } }
pub(crate) use {at_level, debug, info, log_warn as warn};
