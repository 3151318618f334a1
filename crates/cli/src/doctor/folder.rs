//! Checks the folder in which containers meet.

use super::report::Report;
use super::transfers::{last_words, under_library};
use crate::output::quoted;
use shared::settings::{DEFAULT_RENDEZVOUS_DIR, Settings};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;

const TOPIC: &str = "containers";

pub fn check(report: &mut Report, library: &Path, settings: &Settings) {
    let Some(folder) = settings.rendezvous_dir.as_deref().filter(|_| settings.transports.shm) else { return };
    let (name, make) = (quoted(folder), format!("sudo install -d -m 0777 {}", quoted(folder)));
    let status = match std::fs::metadata(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound && folder == DEFAULT_RENDEZVOUS_DIR => {
            let finding = format!("there is no {name}, so connections between network namespaces stay on TCP");
            return report.note(TOPIC, &finding, Some(&format!("{make}    # and mount it in each container")));
        }
        Err(error) => return report.problem(TOPIC, &format!("cannot use {name}: {error}"), &make),
        Ok(status) => status,
    };
    if status.mode() & libc::S_ISVTX != 0 {
        let finding = format!("{name} is sticky, so only its own user can clear away what a killed process has left");
        report.note(TOPIC, &finding, Some(&format!("sudo chmod -t {name}")));
    }
    let carried = under_library(library, "shm", "tcp-first").and_then(|mut probe| {
        probe.args(["probe", "--apart", "shm", "127.0.0.1"]).env("RSRS_RENDEZVOUS_DIR", folder);
        last_words(probe.stdin(Stdio::null()))
    });
    match carried {
        Ok(summary) => report.ok(TOPIC, &format!("through {name}: {summary}")),
        Err(failure) => report.problem(TOPIC, &format!("through {name}: {failure}"), &make),
    }
}
