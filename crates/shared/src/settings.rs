//! The `RSRS_*` settings.
//!
//! A bad value is always reported. In a setting that restricts, it then counts as the strictest value:
//! the user wanted something left out, and the default would accelerate it.

use crate::names::{Names, SystemNames};
use crate::scope::{STAYS_ON_TCP, Scope, unquoted};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use sys::process;

/// A rendezvous costs about as much as ten round trips on TCP, so a connection must first show that it is busy.
pub const BUSY_AFTER_CALLS: u64 = 128;
/// A connection to a service that has had busy ones need only show that it is not for a single request.
pub const EARLY_CALLS: u64 = 6;
/// By default a large transfer counts as one more call for each of these.
pub const BYTES_PER_CALL: usize = 8 * 1024;
/// A lane that has served this many calls has paid for its rendezvous.
pub const CALLS_THAT_PAY: u64 = 48;
/// A send that comes later than this after the last one is not worth the service thread's attention.
pub const SPARSE_SENDS: Duration = Duration::from_millis(100);
pub const DEFAULT_RENDEZVOUS_DIR: &str = "/run/rsrs";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connect {
    TcpFirst,
    RdmaFirst,
    /// The fork mode of librspreload.
    UpstreamFork,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateMode {
    Always,
    Shared,
}

/// How much the library logs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Off,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transports {
    pub shm: bool,
    pub rdma: bool,
}

#[derive(Debug, PartialEq)]
pub struct Settings {
    pub transports: Transports,
    /// If it is `None`, the mode depends on which call created the socket.
    pub connect: Option<Connect>,
    pub promote_after: Option<u64>,
    pub spin: Option<Duration>,
    pub rdma_tos: Option<u8>,
    /// If it is `None`, the mode depends on the kind of socket.
    pub gate: Option<GateMode>,
    pub log: Level,
    pub scope: Scope,
    pub stats: bool,
    /// Where ends in different network namespaces meet. It need not exist.
    pub rendezvous_dir: Option<String>,
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value)
}

const OFF: [&str; 5] = ["off", "none", "no", "0", "false"];
const ON: [&str; 4] = ["on", "yes", "1", "true"];
const DEFAULT_APPLIES: &str = "the default applies";
/// Likely misspellings of the variables that restrict, each with the correct name.
const MISSPELT: [(&str, &str); 2] = [("RSRS_TRANSPORT", "RSRS_TRANSPORTS"), ("RSRS_EXCLUDE", "RSRS_EXCEPT")];

impl Transports {
    pub const ALL: Self = Self { shm: true, rdma: true };
    pub const NONE: Self = Self { shm: false, rdma: false };
}

fn transports(text: &str) -> Option<Transports> {
    let names: Vec<_> = text.split(',').map(unquoted).filter(|name| !name.is_empty()).collect();
    let is_valid = match names[..] {
        [] => false,
        [only] if OFF.contains(&only) => true,
        _ => names.iter().all(|name| ["shm", "rdma"].contains(name)),
    };
    is_valid.then(|| Transports { shm: names.contains(&"shm"), rdma: names.contains(&"rdma") })
}

fn switch(text: &str) -> Option<bool> {
    (ON.contains(&text) || OFF.contains(&text)).then(|| ON.contains(&text))
}

fn spin(text: &str) -> Option<Duration> {
    let microseconds = if OFF.contains(&text) { 0 } else { text.parse::<u32>().ok()? };
    Some(Duration::from_micros(microseconds.into()))
}

fn level(text: &str) -> Option<Level> {
    let levels = [("warn", Level::Warn), ("info", Level::Info), ("debug", Level::Debug)];
    if OFF.contains(&text) { Some(Level::Off) } else { one_of(text, &levels) }
}

fn byte(text: &str) -> Option<u8> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u8::from_str_radix(digits, 16)).ok()
}

struct Parser<F> {
    variable: F,
    complaints: Vec<String>,
}

/// The variable has a value that cannot be understood.
struct BadValue;

impl<F: Fn(&str) -> Option<String>> Parser<F> {
    /// `Ok(None)` if the variable is unset or empty. `instead` tells the user what a bad value leads to.
    fn try_read<T>(
        &mut self,
        name: &str,
        allowed: &str,
        instead: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, BadValue> {
        let Some(given) = (self.variable)(name).filter(|text| !unquoted(text).is_empty()) else { return Ok(None) };
        let value = parse(&unquoted(&given).to_ascii_lowercase());
        if value.is_none() {
            self.complaints.push(format!("ignoring {name}={given:?}: expected {allowed}; {instead}"));
        }
        value.map(Some).ok_or(BadValue)
    }

    /// For a setting that restricts nothing, so that a bad value can count as unset.
    fn read<T>(&mut self, name: &str, allowed: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        self.try_read(name, allowed, DEFAULT_APPLIES, parse).unwrap_or(None)
    }

    /// A relative path would lead elsewhere after the program's `chdir`.
    fn read_rendezvous_dir(&mut self) -> Option<String> {
        const NAME: &str = "RSRS_RENDEZVOUS_DIR";
        let is_on = |text: &str| (text.starts_with('/') || OFF.contains(&text)).then(|| text.starts_with('/'));
        match self.try_read(NAME, "an absolute path, or off", "no folder is used", is_on) {
            Ok(None) => Some(DEFAULT_RENDEZVOUS_DIR.to_owned()),
            Ok(Some(true)) => (self.variable)(NAME).map(|path| unquoted(&path).to_owned()),
            Ok(Some(false)) | Err(BadValue) => None,
        }
    }

    fn finds_misspelt_name(&mut self) -> bool {
        let mut is_bad = |(wrong, right)| self.try_read(wrong, right, STAYS_ON_TCP, |_| None::<()>).is_err();
        MISSPELT.into_iter().filter(|&names| is_bad(names)).count() != 0
    }
}

impl Settings {
    /// Returns the settings, and a complaint about each bad value.
    pub fn parse(variable: impl Fn(&str) -> Option<String>) -> (Self, Vec<String>) {
        Self::parse_with(variable, &SystemNames)
    }

    /// Like `parse`, for another program than this one.
    pub fn parse_with(variable: impl Fn(&str) -> Option<String>, names: &impl Names) -> (Self, Vec<String>) {
        let mut parser = Parser { variable, complaints: Vec::new() };
        let connects = [
            ("tcp-first", Connect::TcpFirst),
            ("rdma-first", Connect::RdmaFirst),
            ("upstream-fork", Connect::UpstreamFork),
        ];
        let gates = [("always", GateMode::Always), ("shared", GateMode::Shared)];
        let allowed =
            parser.try_read("RSRS_TRANSPORTS", "shm, rdma, both with a comma, or none", STAYS_ON_TCP, transports);
        let threshold =
            parser.try_read("RSRS_PROMOTE_AFTER", "a number of calls", STAYS_ON_TCP, |text| text.parse().ok());
        let (transports, promote_after) = match (allowed, threshold, parser.finds_misspelt_name()) {
            (Ok(allowed), Ok(threshold), false) => (allowed.unwrap_or(Transports::ALL), threshold),
            _ => (Transports::NONE, None),
        };
        let settings = Self {
            transports,
            connect: parser
                .read("RSRS_CONNECT", "tcp-first, rdma-first or upstream-fork", |text| one_of(text, &connects)),
            promote_after,
            spin: parser.read("RSRS_SPIN_US", "a number of microseconds below 2^32", spin),
            rdma_tos: parser.read("RSRS_RDMA_TOS", "a number from 0 to 255", byte),
            gate: parser.read("RSRS_GATE", "always or shared", |text| one_of(text, &gates)),
            log: parser.read("RSRS_LOG", "off, warn, info or debug", level).unwrap_or(Level::Off),
            scope: Scope::parse(&parser.variable, names, &mut parser.complaints),
            stats: parser
                .try_read("RSRS_STATS", "on or off", "no statistics are published", switch)
                .is_ok_and(|is_on| is_on.unwrap_or(true)),
            rendezvous_dir: parser.read_rendezvous_dir(),
        };
        (settings, parser.complaints)
    }
}

/// A setting that names a file or a folder.
pub fn path(name: &str) -> Option<OsString> {
    let given = process::trusted_variable(name)?;
    // Some environment files, such as Docker's, leave the quotes in the value.
    let path = match given.as_bytes().trim_ascii() {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner,
        bare => bare,
    };
    Some(OsStr::from_bytes(path).to_owned()).filter(|path| !path.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, value: &str) -> (Settings, Vec<String>) {
        Settings::parse(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        let (settings, complaints) = parse("RSRS_TRANSPORTS", " RDMA , Shm\t");
        assert_eq!((settings.transports, complaints), (Transports { shm: true, rdma: true }, vec![]));
        assert_eq!(parse("RSRS_TRANSPORTS", "None").0.transports, Transports { shm: false, rdma: false });
        assert_eq!(parse("RSRS_RDMA_TOS", "0X68").0.rdma_tos, Some(104));
    }

    #[test]
    fn quotes_and_the_usual_words_for_off_are_understood() {
        for off in ["off", "No", "0", "FALSE", "none", "\"off\"", "'none'\r"] {
            for (name, clean) in
                [("RSRS_TRANSPORTS", "none"), ("RSRS_STATS", "off"), ("RSRS_SPIN_US", "0"), ("RSRS_LOG", "off")]
            {
                assert_eq!(parse(name, off), (parse(name, clean).0, vec![]), "{name}={off}");
            }
        }
        assert_eq!(parse("RSRS_TRANSPORTS", "\"shm\","), parse("RSRS_TRANSPORTS", "shm"));
        assert_eq!(parse("RSRS_STATS", "1"), parse("RSRS_STATS", "''"));
    }

    #[test]
    fn a_slip_in_a_restriction_counts_as_the_strictest_value() {
        let transports = ["shm,none", "shm rdma", ",", "smh", "sh\u{fffd}"].map(|value| ("RSRS_TRANSPORTS", value));
        let others = [("RSRS_PROMOTE_AFTER", "1e9"), ("RSRS_TRANSPORT", "shm"), ("RSRS_EXCLUDE", "22")];
        for (name, value) in transports.into_iter().chain(others) {
            let (settings, complaints) = parse(name, value);
            assert_eq!(settings.transports, Transports::NONE, "{name}={value}");
            assert!(matches!(&complaints[..], [only] if only.contains(name) && only.ends_with(STAYS_ON_TCP)));
        }
        assert!(!parse("RSRS_STATS", "of").0.stats);
    }

    #[test]
    fn the_rendezvous_folder_keeps_its_case_and_can_be_switched_off() {
        let folder = |value| parse("RSRS_RENDEZVOUS_DIR", value).0.rendezvous_dir;
        assert_eq!(folder(" '/Run/x' ").as_deref(), Some("/Run/x"));
        assert_eq!(folder("").as_deref(), Some(DEFAULT_RENDEZVOUS_DIR));
        assert_eq!([folder("Off"), folder("run/x")], [None, None]);
        assert_eq!(parse("RSRS_RENDEZVOUS_DIR", "run/x").1.len(), 1);
    }

    #[test]
    fn an_empty_value_is_the_default() {
        assert_eq!(parse("RSRS_GATE", " "), parse("", ""));
    }

    #[test]
    fn a_bad_value_is_reported_by_name_and_the_default_applies() {
        for (name, value) in [("RSRS_GATE", "never"), ("RSRS_SPIN_US", "-1"), ("RSRS_LOG", "loud")] {
            let (settings, complaints) = parse(name, value);
            assert_eq!(settings, parse("", "").0);
            assert!(matches!(&complaints[..], [only] if only.contains(name) && only.contains("expected")));
        }
    }
}
