//! A flag for each setting, checked by the library's own parser.

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgMatches, Command, ValueHint};
use shared::scope::COULD_MEAN;
use shared::settings::Settings;
use std::ffi::OsString;

/// For each setting: its environment variable, the placeholder for its value, and its help text.
pub const SETTINGS: [(&str, &str, &str); 13] = [
    ("RSRS_TRANSPORTS", "LIST", "Paths allowed besides kernel TCP: shm, rdma, shm,rdma or none"),
    ("RSRS_ONLY", "RULES", "Accelerate only these ports, servers (HOST:PORT), peer subnets and programs"),
    ("RSRS_EXCEPT", "RULES", "Never accelerate these"),
    ("RSRS_CONNECT", "MODE", "How connections begin: tcp-first, rdma-first or upstream-fork"),
    ("RSRS_PROMOTE_AFTER", "CALLS", "Calls after which a connection counts as busy"),
    ("RSRS_SPIN_US", "MICROSECONDS", "Busy wait before sleeping"),
    ("RSRS_RDMA_TOS", "CLASS", "Traffic class of RDMA packets, from 0 to 255"),
    ("RSRS_GATE", "MODE", "When the gate wakes sleepers: always or shared"),
    ("RSRS_STATS", "SWITCH", "Whether `rsrs stat` can see the connections: on or off"),
    ("RSRS_LOG", "LEVEL", "off, warn, info or debug"),
    ("RSRS_LOG_FILE", "FILE", "Append the log here instead of stderr"),
    ("RSRS_CONFIG_DIR", "DIR", "The folder of rdma-core's rsocket files"),
    ("RSRS_RENDEZVOUS_DIR", "DIR", "The folder in which containers meet, or off"),
];

/// The environment variables that the given flags stand for, with their values.
pub struct Flags(pub Vec<(&'static str, OsString)>);

fn checked(variable: &str, value: OsString) -> Result<OsString, String> {
    let (_, complaints) = Settings::parse(|name| (name == variable).then(|| value.to_string_lossy().into_owned()));
    // Whether a name is clear depends on the program that runs, so the library reports that.
    let Some(complaint) = complaints.iter().find(|complaint| !complaint.contains(COULD_MEAN)) else { return Ok(value) };
    // Nothing runs after a bad flag, so the complaint's last part, which says what applies instead, is left out.
    let cause = complaint.rsplit_once("; ").map_or(&complaint[..], |(cause, _)| cause);
    Err(cause.rfind("expected").map_or(cause, |start| &cause[start..]).to_owned())
}

fn flag((variable, value_name, meaning): (&'static str, &'static str, &'static str)) -> Arg {
    let name: &str = variable.trim_start_matches("RSRS_").to_lowercase().replace('_', "-").leak();
    let flag = Arg::new(variable).long(name).value_name(value_name).help(format!("{meaning} [{variable}]"));
    // Paths are made absolute, because the program or its children may change their working directory.
    let path = OsStringValueParser::new().try_map(|path| std::path::absolute(path).map(OsString::from));
    match value_name {
        "FILE" => flag.value_hint(ValueHint::FilePath).value_parser(path),
        "DIR" if variable == "RSRS_RENDEZVOUS_DIR" => {
            flag.value_hint(ValueHint::DirPath).value_parser(OsStringValueParser::new().try_map(move |value| {
                checked(variable, value.clone()).or_else(|_| std::path::absolute(value).map(Into::into))
            }))
        }
        "DIR" => flag.value_hint(ValueHint::DirPath).value_parser(path),
        _ => flag
            .value_hint(ValueHint::Other)
            .value_parser(OsStringValueParser::new().try_map(move |value| checked(variable, value))),
    }
    .help_heading("Settings")
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(SETTINGS.map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |(variable, ..): (&'static str, _, _)| Some((variable, matches.get_one(variable).cloned()?));
        Ok(Self(SETTINGS.into_iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
