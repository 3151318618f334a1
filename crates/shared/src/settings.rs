//! The `RSRS_*` settings.

use crate::scope::Scope;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use sys::process;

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
    /// Without a value, the call that made the socket decides.
    pub connect: Option<Connect>,
    pub promote_after: Option<u64>,
    pub spin: Option<Duration>,
    pub rdma_tos: Option<u8>,
    pub gate: GateMode,
    pub log: Level,
    pub scope: Scope,
    pub stats: bool,
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value)
}

fn transports(text: &str) -> Option<Transports> {
    let names: Vec<_> = text.split(',').map(str::trim).collect();
    (names == ["none"] || names.iter().all(|name| ["shm", "rdma"].contains(name)))
        .then(|| Transports { shm: names.contains(&"shm"), rdma: names.contains(&"rdma") })
}

fn byte(text: &str) -> Option<u8> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u8::from_str_radix(digits, 16)).ok()
}

struct Parser<F> {
    variable: F,
    complaints: Vec<String>,
}

impl<F: Fn(&str) -> Option<String>> Parser<F> {
    fn read<T>(&mut self, name: &str, allowed: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let given = (self.variable)(name).filter(|text| !text.trim().is_empty())?;
        let value = parse(&given.trim().to_ascii_lowercase());
        if value.is_none() {
            self.complaints.push(format!("ignoring {name}={given:?}: expected {allowed}"));
        }
        value
    }
}

impl Settings {
    /// Returns the settings, and a complaint about each value that the default replaced.
    pub fn parse(variable: impl Fn(&str) -> Option<String>) -> (Self, Vec<String>) {
        let mut parser = Parser { variable, complaints: Vec::new() };
        let connects = [
            ("tcp-first", Connect::TcpFirst),
            ("rdma-first", Connect::RdmaFirst),
            ("upstream-fork", Connect::UpstreamFork),
        ];
        let gates = [("always", GateMode::Always), ("shared", GateMode::Shared)];
        let levels = [("off", Level::Off), ("warn", Level::Warn), ("info", Level::Info), ("debug", Level::Debug)];
        let settings = Self {
            transports: parser
                .read("RSRS_TRANSPORTS", "shm, rdma, both with a comma, or none", transports)
                .unwrap_or(Transports { shm: true, rdma: true }),
            connect: parser
                .read("RSRS_CONNECT", "tcp-first, rdma-first or upstream-fork", |text| one_of(text, &connects)),
            promote_after: parser.read("RSRS_PROMOTE_AFTER", "a number of calls", |text| text.parse().ok()),
            spin: parser.read("RSRS_SPIN_US", "a number of microseconds below 2^32", |text| {
                text.parse::<u32>().ok().map(|microseconds| Duration::from_micros(microseconds.into()))
            }),
            rdma_tos: parser.read("RSRS_RDMA_TOS", "a number from 0 to 255", byte),
            gate: parser.read("RSRS_GATE", "always or shared", |text| one_of(text, &gates)).unwrap_or(GateMode::Always),
            log: parser
                .read("RSRS_LOG", "off, warn, info or debug", |text| one_of(text, &levels))
                .unwrap_or(Level::Off),
            scope: Scope::parse(&parser.variable, process::own_names, &mut parser.complaints),
            stats: parser
                .read("RSRS_STATS", "on or off", |text| one_of(text, &[("on", true), ("off", false)]))
                .unwrap_or(true),
        };
        (settings, parser.complaints)
    }
}

/// A setting that names a file or a folder.
pub fn path(name: &str) -> Option<OsString> {
    let given = process::trusted_variable(name)?;
    Some(OsStr::from_bytes(given.as_bytes().trim_ascii()).to_owned()).filter(|path| !path.is_empty())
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
    fn an_empty_value_is_the_default() {
        assert_eq!(parse("RSRS_GATE", " "), parse("", ""));
    }

    #[test]
    fn a_bad_value_is_reported_by_name_and_the_default_applies() {
        for (name, value) in [("RSRS_GATE", "never"), ("RSRS_SPIN_US", "-1"), ("RSRS_TRANSPORTS", "shm,none")] {
            let (settings, complaints) = parse(name, value);
            assert_eq!(settings, parse("", "").0);
            assert!(matches!(&complaints[..], [only] if only.contains(name) && only.contains("expected")));
        }
    }
}
