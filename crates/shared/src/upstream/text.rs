//! Reads configuration files, with any kind of line end and an optional byte order mark, and collects a complaint
//! for each line that it cannot use.

use rustix::fs::{self, Mode, OFlags};
use std::path::{Path, PathBuf};
use sys::Errno;

const LONGEST_FILE: usize = 1 << 20;
const LONGEST_LINE: usize = 4096;
/// The most bad lines that are reported one by one for a file.
const MOST_COMPLAINTS: usize = 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

pub struct Config {
    folder: PathBuf,
    pub complaints: Vec<String>,
}

impl Config {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, complaints: Vec::new() }
    }

    /// Reports a folder that is missing or is no folder.
    pub fn require_folder(&mut self) {
        if let Err(error) = fs::stat(self.folder.join(".")) {
            self.complaints.push(format!("ignoring RSRS_CONFIG_DIR={:?}: expected a folder: {error}", self.folder));
        }
    }

    /// Calls `apply` with each line of the file that is not empty or a comment, and records a complaint for each
    /// error that it returns.
    pub fn each_line(&mut self, name: &str, mut apply: impl FnMut(&str) -> Result<(), String>) {
        let path = self.folder.join(name);
        let bytes = match read(&path) {
            Ok(bytes) => bytes,
            // The error of `open` does not show whether the file exists: a dangling link gives ENOENT, and a full
            // descriptor table gives EMFILE even where there is no file.
            Err(_) if matches!(fs::lstat(&path), Err(Errno::NOENT | Errno::NOTDIR)) => return,
            Err(error) => return self.complaints.push(format!("ignoring {}: {error}", path.display())),
        };
        let (text, mut refused) = (String::from_utf8_lossy(&bytes), 0);
        let lines = text.trim_start_matches(BYTE_ORDER_MARK).lines().flat_map(|line| line.split('\r'));
        for (line, number) in lines.zip(1..) {
            let content = line.split('#').next().unwrap_or(line).trim();
            let outcome = match content {
                "" => continue,
                _ if content.contains('\0') => Err("expected ASCII or UTF-8 text".into()),
                _ if content.len() > LONGEST_LINE => Err(format!("expected at most {LONGEST_LINE} bytes")),
                _ => apply(content),
            };
            refused += usize::from(outcome.is_err());
            if let (Err(cause), ..=MOST_COMPLAINTS) = (outcome, refused) {
                self.complaints.push(format!("ignoring {}:{number}: {cause}", path.display()));
            }
        }
        if refused > MOST_COMPLAINTS {
            self.complaints.push(format!("ignoring {} more lines of {}", refused - MOST_COMPLAINTS, path.display()));
        }
    }

    pub fn number(&mut self, name: &str) -> Option<u32> {
        let mut value = None;
        self.each_line(name, |line| match (parse_number(line)?, value) {
            (_, Some(first)) => Err(format!("the file has already given {first}")),
            (number, None) => {
                value = Some(number);
                Ok(())
            }
        });
        value
    }

    /// Parses the `value` of the environment variable `name`. Zero counts as unset.
    pub fn variable(&mut self, name: &str, value: &str) -> Option<u32> {
        let number = parse_number(Some(value.trim()).filter(|value| !value.is_empty())?);
        number.map_err(|cause| self.complaints.push(format!("ignoring {name}: {cause}"))).ok().filter(|&n| n != 0)
    }
}

fn parse_number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("expected a decimal number below 2^32, found {text:?}"))
}

/// Reads a whole file with raw system calls, which do not enter our hooks and are not cancellation points.
fn read(path: &Path) -> Result<Vec<u8>, Errno> {
    let file = fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    let (mut bytes, mut piece, size) = (Vec::new(), [0; 1024], fs::fstat(&file)?.st_size);
    // A device or a pipe reports no size and may never end, so the limit applies to the bytes read as well.
    while bytes.len().max(size as usize) <= LONGEST_FILE {
        match rustix::io::read(&file, &mut piece)? {
            0 => return Ok(bytes),
            count => bytes.extend_from_slice(&piece[..count]),
        }
    }
    Err(Errno::FBIG)
}
