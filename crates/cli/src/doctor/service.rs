//! `rsrs doctor PID`: explains one running process from outside.

use super::environment;
use super::report::Report;
use crate::output::{Outcome, quoted};
use crate::run::program;
use crate::stat::connection::{Connection, Path};
use crate::stat::process::{self, Process};
use crate::stat::{scan, segment};
use crate::{installation, remedies};
use shared::names::{Names, SystemNames};
use shared::reason::Reason;
use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

/// The library starts its thread only if the task limit leaves room for at least this many more.
const SPARE_TASKS: u64 = 32;

struct Service {
    pid: i32,
    folder: PathBuf,
    /// The systemd service that it belongs to.
    unit: Option<String>,
}

/// The names of a host, as a program with these own names sees them.
struct Running(Vec<String>);

impl Names for Running {
    fn own(&self) -> Vec<String> {
        self.0.clone()
    }

    fn is_installed(&self, program: &str) -> bool {
        SystemNames.is_installed(program)
    }

    fn hosts(&self) -> String {
        SystemNames.hosts()
    }
}

impl Service {
    fn new(pid: i32) -> Self {
        let mut service = Self { pid, folder: format!("/proc/{pid}").into(), unit: None };
        let groups = service.text("cgroup");
        let names = groups.lines().filter_map(|line| line.rsplit('/').next());
        service.unit = names.filter(|name| name.ends_with(".service")).map(String::from).next();
        service
    }

    fn text(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join(file)).unwrap_or_default()).into_owned()
    }

    /// The first word after `label` in one of its files.
    fn field(&self, file: &str, label: &str) -> Option<String> {
        self.text(file).lines().find_map(|line| Some(line.strip_prefix(label)?.split_whitespace().next()?.to_owned()))
    }

    /// `None` if it is unlimited.
    fn limit(&self, name: &str) -> Option<u64> {
        self.field("limits", name)?.parse().ok()
    }

    /// A line for the unit if there is one, and otherwise the other way to make the change.
    fn change(&self, line: &str, otherwise: &str) -> String {
        let Some(unit) = self.unit.as_deref().map(quoted) else { return otherwise.to_owned() };
        format!("sudo systemctl edit {unit}    # under [Service] add {line}, and then restart it")
    }

    fn unset(&self, name: &str) -> String {
        self.change(&format!("UnsetEnvironment={name}"), &format!("restart it without {}", quoted(name)))
    }

    fn raise(&self, unit_line: &str, flag: &str) -> String {
        let for_good = self.unit.as_ref().map(|_| format!("    # and in the unit: {unit_line}")).unwrap_or_default();
        format!("sudo prlimit {flag} --pid {}{for_good}", self.pid)
    }

    fn raise_memlock(&self) -> String {
        self.raise("LimitMEMLOCK=infinity", "--memlock=unlimited")
    }

    fn environment(&self) -> BTreeMap<String, String> {
        variables(&self.text("environ"))
    }

    fn has_own(&self, namespace: &str) -> bool {
        process::namespace(&self.folder, namespace) != process::namespace("/proc/self".as_ref(), namespace)
    }

    fn has_filter(&self) -> bool {
        self.field("status", "Seccomp:").is_some_and(|mode| mode != "0")
    }

    /// What rules may call it.
    fn names(&self) -> Vec<String> {
        let first_word = PathBuf::from(self.text("cmdline").split('\0').next().unwrap_or_default());
        let paths = self.folder.join("exe").read_link().into_iter().chain([first_word]);
        paths.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).chain(process::name(self.pid)).collect()
    }

    fn hides_users(&self) -> bool {
        !self.text("uid_map").trim_end().ends_with(" 4294967295")
    }

    fn program_obstacle(&self) -> Option<String> {
        program::obstacle_of_running(self.pid)
    }

    fn explain_missing_library(&self, report: &mut Report, choice: &installation::Choice) {
        let found = choice.find().ok().map(|library| installation::folder_and_name(&library));
        let library = found.map_or("librsrs.so.0".into(), |(folder, name)| folder.join(name).display().to_string());
        let preload = self.environment().remove("LD_PRELOAD").filter(|list| list.contains("librsrs"));
        let (finding, fix) = match (self.program_obstacle(), preload) {
            (Some(obstacle), _) => (obstacle, "use a build that calls glibc and needs no privileges from its file".into()),
            (None, Some(list)) => (
                format!("LD_PRELOAD={list} is set, but the loader could not load the library"),
                self.change(
                    "ExecPaths= with the library's folder if the unit has NoExecPaths=; install it outside /home and /tmp",
                    "sudo scripts/install    # the process's user must be able to read the file",
                ),
            ),
            (None, None) => (
                "not loaded".into(),
                self.change(&format!("Environment=LD_PRELOAD={library}"), "restart it as: rsrs run COMMAND"),
            ),
        };
        report.problem("library", &finding, &fix);
    }

    /// Servers such as redis overwrite their environment with a title, so the library's own copy comes first.
    fn check_settings(&self, report: &mut Report, process: Option<&Process>) {
        let segments = process.and_then(|process| segment::attach_all(process).ok()).unwrap_or_default();
        let published = segments.iter().find(|segment| segment.is_first()).and_then(|first| first.settings());
        let variables = published.map_or_else(|| self.environment(), |text| variables(&text));
        environment::check_variables(report, &variables, &Running(self.names()), true, |name| self.unset(name));
    }

    fn check_limits(&self, report: &mut Report) {
        let open = fs::read_dir(self.folder.join("fd")).map_or(0, Iterator::count) as u64;
        match self.limit("Max open files") {
            Some(limit) if open >= limit - limit / 8 => {
                let fix = self.raise(&format!("LimitNOFILE={}", 4 * limit), &format!("--nofile={}", 4 * limit));
                report.problem("limits", &format!("{open} of {limit} descriptors are in use"), &fix);
            }
            limit => report.ok("limits", &format!("{open} of {} descriptors are in use", limit.unwrap_or(u64::MAX))),
        }
        if let Some(limit @ 2..SPARE_TASKS) = self.limit("Max processes") {
            let finding = format!("{limit} tasks leave no room for the library's thread");
            report.problem("limits", &finding, &self.raise("LimitNPROC=4096", "--nproc=4096"));
        }
        for folder in self.control_groups("pids") {
            let number = |file| fs::read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
            if let Some((most, now)) =
                number("pids.max").zip(number("pids.current")).filter(|(most, now)| *most < now + SPARE_TASKS)
            {
                let enough = now + 4 * SPARE_TASKS;
                let otherwise =
                    format!("echo {enough} | sudo tee {}", quoted(&folder.join("pids.max").to_string_lossy()));
                let finding = format!("{now} of its cgroup's {most} tasks leave no room for the library's thread");
                report.problem("limits", &finding, &self.change(&format!("TasksMax={enough}"), &otherwise));
            }
        }
        if rdma::verbs::sysfs::has_device() {
            environment::check_memlock_limit(report, self.limit("Max locked memory"), &self.raise_memlock());
        }
    }

    /// Its cgroup for this controller, and those above it.
    fn control_groups(&self, controller: &str) -> Vec<PathBuf> {
        let folder = |line: &str| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, name, path] if name.is_empty() || name == controller => {
                Some(PathBuf::from(format!("/sys/fs/cgroup/{name}{path}")))
            }
            _ => None,
        };
        let own: Vec<_> = self.text("cgroup").lines().filter_map(folder).collect();
        own.iter().flat_map(|folder| folder.ancestors().map(PathBuf::from)).collect()
    }

    fn check_sandbox(&self, report: &mut Report) {
        match self.has_filter() {
            false => report.ok("sandbox", "no seccomp filter"),
            true => {
                report.note("sandbox", "it has a seccomp filter; the reasons below show whether that matters", None)
            }
        }
        if rdma::verbs::sysfs::has_device() && !self.folder.join("root/dev/infiniband").exists() {
            let fix = self.change("PrivateDevices=no", "give its container --device /dev/infiniband");
            report.note("sandbox", "it cannot see /dev/infiniband, so it cannot use RDMA", Some(&fix));
        }
    }

    fn check_namespaces(&self, report: &mut Report) {
        let (has_own_network, hides_users) = (self.has_own("net"), self.hides_users());
        if has_own_network {
            let fix = self.change(
                "PrivateNetwork=no",
                &format!("start its peers with: sudo nsenter --net --target {}", self.pid),
            );
            report.note(
                "namespaces",
                "it has a network of its own, so its peers must be there too, or share a rendezvous folder",
                Some(&fix),
            );
        }
        if hides_users {
            let finding = "its user namespace hides other users, whose connections stay on TCP";
            report.note("namespaces", finding, Some(&self.show_users()));
        }
        if !has_own_network && !hides_users {
            report.ok("namespaces", "it shares our network, and sees every user");
        }
    }

    fn show_users(&self) -> String {
        self.change("PrivateUsers=no", "run its peers as a user that its namespace maps")
    }

    fn remedy(&self, reason: Reason, example: &Connection) -> String {
        let peer = example.addresses.peer;
        match reason {
            Reason::SwitchedOff => format!("rsrs on {}", self.pid),
            Reason::Disabled => self.unset("RSRS_TRANSPORTS"),
            Reason::Excluded => format!(
                "restart it with {} in RSRS_ONLY, if that is set, and without the rule of RSRS_EXCEPT that matches",
                example.server_port
            ),
            Reason::Memlock | Reason::LockedMemory => self.raise_memlock(),
            Reason::UntrustedPeer if self.hides_users() => self.show_users(),
            Reason::InheritedSeccomp => self.change("SystemCallFilter=@system-service", &remedies::advice(reason)),
            Reason::NoStatistics if self.environment().contains_key("RSRS_STATS") => self.unset("RSRS_STATS"),
            // A library that stands aside for a filter cannot publish that.
            Reason::NoStatistics if self.has_filter() => self.remedy(Reason::InheritedSeccomp, example),
            Reason::PeerNotLocal | Reason::RdmaUnreachable => {
                format!("rsrs doctor {}    # here, and likewise at the peer", peer.ip())
            }
            Reason::IpsecOrTunnel => {
                format!("ip route get {}; sudo ip xfrm policy    # only a plain route may be bypassed", peer.ip())
            }
            Reason::Privileged => format!(
                "sudo mkdir -p /etc/rsrs && sudo readlink /proc/{}/exe | sudo tee -a /etc/rsrs/privileged-programs",
                self.pid
            ),
            Reason::NoPeerLibrary | Reason::PeerOnTcp
                if let Some(pid) = process::owner_of_far_end(&self.folder, example.addresses) =>
            {
                format!("rsrs doctor {pid}    # that is the peer")
            }
            _ => remedies::advice(reason),
        }
    }

    /// Returns how many connections are on a fast path.
    fn check_connections(&self, report: &mut Report, process: &Process) -> Result<usize, String> {
        let scan = scan::of_one(process)?;
        for warning in &scan.warnings {
            report.problem("statistics", warning, "run this as root, with the tool of the library's release");
        }
        if scan.totals.iter().any(|(.., totals)| totals.is_switched_off) {
            report.problem("switch", "`rsrs off` has switched it off", &format!("rsrs on {}", self.pid));
        }
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        scan.connections.iter().for_each(|row| groups.entry((row.path.name(), row.path.code())).or_default().push(row));
        if groups.is_empty() {
            report.note(
                "traffic",
                "it has no connection now; a server's workers have theirs",
                Some("rsrs stat --summary"),
            );
        }
        for rows in groups.values() {
            let (path, plural) = (rows[0].path, if rows.len() == 1 { "" } else { "s" });
            let why = path.reason().map(|(code, words)| format!(", {code}: {words}")).unwrap_or_default();
            let finding = format!("{} connection{plural} on {}{why}", rows.len(), path.name());
            match path {
                Path::Shm | Path::Rdma => report.ok("traffic", &finding),
                Path::Tcp(Some(reason @ (Reason::NotBusy | Reason::Closing))) => {
                    report.note("traffic", &finding, Some(&self.remedy(reason, rows[0])));
                }
                Path::Tcp(Some(reason)) => report.problem("traffic", &finding, &self.remedy(reason, rows[0])),
                Path::Unknown => report.note("traffic", &finding, Some(&self.remedy(Reason::NoStatistics, rows[0]))),
                Path::Tcp(None) => report.note("traffic", &finding, None),
            }
        }
        Ok(scan.connections.iter().filter(|row| matches!(row.path, Path::Shm | Path::Rdma)).count())
    }
}

fn variables(text: &str) -> BTreeMap<String, String> {
    text.split('\0')
        .filter_map(|entry| entry.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

pub fn run(pid: i32, choice: &installation::Choice, report: &mut Report) -> Outcome {
    let process = Process::open(pid).map_err(|error| process::failure(pid, &error))?;
    let service = Service::new(pid);
    let unit = service.unit.as_ref().map(|unit| format!(", of {unit}")).unwrap_or_default();
    let user = service.field("status", "Uid:").unwrap_or_default();
    report.ok("process", &format!("{} ({pid}), run by user {user}{unit}", process::name(pid).unwrap_or_default()));
    match (&process, service.program_obstacle()) {
        (None, _) => service.explain_missing_library(report, choice),
        (Some(_), Some(obstacle)) => report.note("library", &format!("loaded, but {obstacle}"), None),
        (Some(_), None) => report.ok("library", "loaded"),
    }
    service.check_settings(report, process.as_ref());
    service.check_limits(report);
    service.check_sandbox(report);
    service.check_namespaces(report);
    let fast = process.map_or(Ok(0), |process| service.check_connections(report, &process))?;
    report.conclude_service(fast).map(|problems| i32::from(problems != 0))
}
