//! Runs the probe under the library, once for each way in which bytes could travel.

use super::fabric::Endpoint;
use super::report::Report;
use crate::installation;
use crate::output::{Context, quoted};
use shared::settings::Settings;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::process::{Command, Stdio};

struct Trial {
    title: String,
    path: &'static str,
    connect: &'static str,
    address: IpAddr,
}

/// The tool itself under the library, without the user's `RSRS_*` variables. Other checks cover those, so a failure then means
/// that the path itself is broken.
pub fn under_library(library: &Path, transports: &str, connect: &str) -> Result<Command, String> {
    let mut command = Command::new(std::env::current_exe().context("cannot find the tool's own file")?);
    let settings = std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RSRS_"));
    settings.for_each(|(name, _)| _ = command.env_remove(name));
    command.envs([("RSRS_TRANSPORTS", transports), ("RSRS_CONNECT", connect)]);
    command.env("RSRS_CONFIG_DIR", "/dev/null").envs(installation::preloading(library)?);
    Ok(command)
}

/// Runs `probe`, and returns the last line of its result or of its error.
pub fn last_words(probe: &mut Command) -> Result<String, String> {
    let output = probe.output().context("cannot start the probe")?;
    let last_line = |bytes| String::from_utf8_lossy(bytes).lines().last().map(str::to_owned);
    match (last_line(&output.stdout), last_line(&output.stderr)) {
        (Some(summary), _) if output.status.success() => Ok(summary),
        (_, Some(failure)) if output.status.code().is_some() => Err(failure.replace("rsrs: error: ", "")),
        _ => Err(format!("the probe ended with {}", output.status)),
    }
}

impl Trial {
    fn run(&self, library: &Path) -> Result<String, String> {
        let mut probe = under_library(library, self.path, self.connect)?;
        last_words(probe.args(["probe", self.path, &self.address.to_string()]).stdin(Stdio::null()))
    }

    fn fix(&self, library: &Path) -> String {
        let Self { path, connect, address, .. } = self;
        let flags = format!("--library {} --transports {path} --connect {connect}", quoted(&library.to_string_lossy()));
        format!("rsrs run {flags} --log debug rsrs probe {path} {address}    # shows the step that fails")
    }
}

/// Returns the paths that work.
pub fn check(report: &mut Report, library: &Path, settings: &Settings, endpoints: &[Endpoint]) -> Vec<&'static str> {
    let local = Ipv4Addr::LOCALHOST.into();
    let mut trials = vec![Trial { title: "shared memory".into(), path: "shm", connect: "tcp-first", address: local }];
    for &Endpoint { address, is_iwarp } in endpoints {
        let trial = |how, connect| Trial { title: format!("{how} at {address}"), path: "rdma", connect, address };
        if is_iwarp {
            let finding = format!("{address} is on iWARP, where only direct rsockets use RDMA");
            report.note("transfer", &finding, Some("export RSRS_CONNECT=rdma-first"));
        } else {
            trials.push(trial("promotion to RDMA", "tcp-first"));
        }
        trials.push(trial("direct RDMA", "rdma-first"));
    }
    let mut working = Vec::new();
    for trial in trials {
        if !(if trial.path == "shm" { settings.transports.shm } else { settings.transports.rdma }) {
            let finding = format!("{}: turned off by RSRS_TRANSPORTS", trial.title);
            report.note("transfer", &finding, Some("unset RSRS_TRANSPORTS"));
            continue;
        }
        match trial.run(library) {
            Ok(summary) => {
                report.ok("transfer", &format!("{}: {summary}", trial.title));
                working.push(trial.path);
            }
            Err(failure) => report.problem("transfer", &format!("{}: {failure}", trial.title), &trial.fix(library)),
        }
    }
    working.dedup();
    working
}
