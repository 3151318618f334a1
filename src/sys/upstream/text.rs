//! Reads the configuration files as people save them, and words the complaints.

use crate::sys::Errno;
use rustix::fs::{self, Mode, OFlags};
use std::path::{Path, PathBuf};

const LONGEST_FILE: usize = 1 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

pub struct Config {
    folder: PathBuf,
    pub complaints: Vec<String>,
}

impl Config {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, complaints: Vec::new() }
    }

    /// Shows `apply` each line that is more than a comment, and reports those that it refuses.
    pub fn each_line(&mut self, name: &str, mut apply: impl FnMut(&str) -> Result<(), String>) {
        let path = self.folder.join(name);
        let bytes = match read(&path) {
            Ok(bytes) => bytes,
            Err(Errno::NOENT) => return,
            Err(error) => return self.complaints.push(format!("ignoring {}: {error}", path.display())),
        };
        let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
        for (line, number) in text.trim_start_matches(BYTE_ORDER_MARK).split(['\n', '\r']).zip(1..) {
            let content = line.split('#').next().unwrap_or(line).trim();
            if !content.is_empty()
                && let Err(cause) =
                    if content.contains('\0') { Err("expected ASCII or UTF-8 text".into()) } else { apply(content) }
            {
                self.complaints.push(format!("ignoring {}:{number}: {cause}", path.display()));
            }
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

    /// 0 means that the variable is not set.
    pub fn variable(&mut self, name: &str, value: &str) -> Option<u32> {
        let number = parse_number(Some(value.trim()).filter(|value| !value.is_empty())?);
        number.map_err(|cause| self.complaints.push(format!("ignoring {name}: {cause}"))).ok().filter(|&n| n != 0)
    }
}

fn parse_number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("expected a decimal number below 2^32, found {text:?}"))
}

/// By raw system calls, which no hook sees and which are no cancellation points.
fn read(path: &Path) -> Result<Vec<u8>, Errno> {
    let file = fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    let (mut bytes, mut piece) = (Vec::new(), [0; 1024]);
    while bytes.len() <= LONGEST_FILE {
        match rustix::io::read(&file, &mut piece)? {
            0 => return Ok(bytes),
            count => bytes.extend_from_slice(&piece[..count]),
        }
    }
    Err(Errno::FBIG)
}
