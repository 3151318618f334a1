//! Checks what a process would start with: the library, settings, files and limits.

use super::report::Report;
use crate::flags::SETTINGS;
use crate::installation::{self, Choice};
use crate::output::quoted;
use rustix::fs::{Access, access};
use shared::names::{Names, SystemNames};
use shared::settings::{self, Settings};
use shared::upstream;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use sys::memory::Mapping;
use sys::sysv;

const KIB: u64 = 1024;
/// Promoted connections may pin half of the limit, and each pins 256 KiB.
const LIMIT_FOR_EACH_LINK: u64 = 512 * KIB;
const ENOUGH_LINKS: u64 = 128;
const RAISE_MEMLOCK: &str = "sudo prlimit --memlock=unlimited --pid $$    # in a systemd unit: LimitMEMLOCK=infinity";

pub fn check_library(report: &mut Report, choice: &Choice) -> Option<PathBuf> {
    let library = choice.find().and_then(|library| installation::preloading(&library).map(|_| library));
    let library = library.inspect_err(|failure| report.problem("library", failure, "sudo scripts/install")).ok()?;
    let scope = if installation::system_wide().as_ref() == Some(&library) { ", in /etc/ld.so.preload" } else { "" };
    report.ok("library", &format!("{}{scope}", library.display()));
    let is_closed = |path: &&Path| {
        path.metadata().is_ok_and(|metadata| metadata.mode() & if metadata.is_dir() { 0o001 } else { 0o004 } == 0)
    };
    if let Some(closed) = library.ancestors().find(is_closed) {
        let finding = format!("other users cannot load it, because of the mode of {}", closed.display());
        report.note("library", &finding, Some("sudo scripts/install"));
    }
    Some(library)
}

fn check_log_file(report: &mut Report) -> bool {
    let Some(file) = settings::path("RSRS_LOG_FILE") else { return true };
    let file = std::path::absolute(&file).unwrap_or(file.into());
    let place = if file.exists() { &file } else { file.parent().unwrap_or(&file) };
    let is_usable = !file.is_dir() && access(place, Access::WRITE_OK).is_ok();
    if !is_usable {
        report.problem("settings", &format!("cannot append to RSRS_LOG_FILE={file:?}"), "unset RSRS_LOG_FILE");
    }
    is_usable
}

pub fn check_settings(report: &mut Report) -> Settings {
    let text = |word: OsString| word.to_string_lossy().into_owned();
    let variables: BTreeMap<_, _> = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    let is_clean = check_log_file(report);
    let unset = |name: &str| format!("unset {}    # `rsrs run --help` lists the settings", quoted(name));
    check_variables(report, &variables, &SystemNames, is_clean, unset);
    Settings::parse(|name| variables.get(name).cloned()).0
}

/// `is_clean` if no problem with the settings has been reported yet.
pub fn check_variables(
    report: &mut Report,
    variables: &BTreeMap<String, String>,
    names: &impl Names,
    mut is_clean: bool,
    unset: impl Fn(&str) -> String,
) {
    let mut sound = Vec::new();
    for (name, value) in variables.iter().filter(|(name, _)| name.starts_with("RSRS_")) {
        let (_, mut complaints) = Settings::parse_with(|asked| (asked == name).then(|| value.clone()), names);
        if complaints.is_empty() && !SETTINGS.iter().any(|(known, ..)| *known == name) {
            complaints.push(format!("{name} is not a setting"));
        }
        if complaints.is_empty() {
            sound.push(format!("{name}={}", quoted(value)));
        }
        is_clean &= complaints.is_empty();
        complaints.iter().for_each(|complaint| report.problem("settings", complaint, &unset(name)));
    }
    if !sound.is_empty() {
        report.ok("settings", &sound.join(" "));
    } else if is_clean {
        report.ok("settings", "all at their defaults");
    }
}

pub fn check_files(report: &mut Report) {
    let upstream::Inspection { folder, complaints, restricts } = upstream::inspect();
    let folder = folder.to_string_lossy();
    for complaint in &complaints {
        // A complaint begins with the name of a variable or the path of a file, from which we derive the fix.
        let subject = complaint.trim_start_matches("ignoring ");
        let name = |text: &str| text.split([':', '=']).next().unwrap_or_default().to_owned();
        let fix = match subject.strip_prefix(&*folder) {
            Some(rest) => format!("sudoedit {}", quoted(&format!("{folder}{}", name(rest)))),
            None => format!("unset {}", quoted(&name(subject))),
        };
        report.problem("files", complaint, &fix);
    }
    if restricts {
        report.note("files", &format!("only the programs in {folder}/preload_config are accelerated"), None);
    } else if complaints.is_empty() {
        report.ok("files", &format!("nothing amiss in {folder}"));
    }
}

pub fn check_statistics(report: &mut Report, settings: &Settings) {
    match Mapping::private(64 * KIB as usize).and_then(|memory| sysv::replace_by_segment(&memory)) {
        _ if !settings.stats => report.note("statistics", "off, so `rsrs stat` sees little", Some("unset RSRS_STATS")),
        Ok(()) => report.ok("statistics", "processes can publish them for `rsrs stat`"),
        Err(error) => {
            let finding = format!("`rsrs stat` will see little, for want of a System V segment: {error}");
            report.problem("statistics", &finding, "sudo sysctl kernel.shmmni=32768");
        }
    }
}

pub fn check_memlock(report: &mut Report) {
    check_memlock_limit(report, sys::memlock::binding_limit().map(|limit| limit as u64), RAISE_MEMLOCK);
}

pub fn check_memlock_limit(report: &mut Report, limit: Option<u64>, raise: &str) {
    let Some(limit) = limit else { return report.ok("memlock", "unlimited") };
    let links = limit / LIMIT_FOR_EACH_LINK;
    let finding = format!("{} KiB, enough to promote {links} connections of a process to RDMA", limit / KIB);
    match links {
        0 => report.problem("memlock", &finding, raise),
        1..ENOUGH_LINKS => report.note("memlock", &finding, Some(raise)),
        _ => report.ok("memlock", &finding),
    }
}
