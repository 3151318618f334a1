//! Checks the RDMA devices and their ports, as sysfs shows them.

use super::report::Report;
use crate::output::quoted;
use rustix::fs::{Access, access};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

pub struct Device {
    pub name: String,
    /// The network interfaces whose addresses it serves.
    pub interfaces: BTreeSet<String>,
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn text(file: PathBuf) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn interfaces_of(device: &Path, port: &Path) -> BTreeSet<String> {
    // A RoCE port names an interface for each of its addresses, and a software device names its parent interface.
    // For other devices, take the interfaces of the same card.
    let mut interfaces: BTreeSet<_> = entries(port.join("gid_attrs/ndevs")).into_iter().filter_map(text).collect();
    interfaces.extend(text(device.join("parent")));
    if interfaces.is_empty() {
        interfaces.extend(entries(device.join("device/net")).iter().map(|path| name(path)));
    }
    interfaces
}

/// What a bug report needs to know of this host: its versions, its limits, and a line for each port.
pub fn describe_host() -> Vec<String> {
    let fact =
        |file: PathBuf| text(file).filter(|it| !it.is_empty()).map_or("unknown".into(), |it| it.replace('\t', " "));
    let [kernel, wmem_max, tcp_wmem] =
        ["kernel/osrelease", "net/core/wmem_max", "net/ipv4/tcp_wmem"].map(|it| fact(Path::new("/proc/sys").join(it)));
    let memlock = sys::memlock::binding_limit().map_or("unlimited".into(), |limit| format!("{} KiB", limit / 1024));
    let mut lines = vec![
        format!("rsrs {}, Linux {kernel}, {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH),
        format!("memlock {memlock}, wmem_max {wmem_max}, tcp_wmem {tcp_wmem}"),
    ];
    for device in entries("/sys/class/infiniband") {
        for port in entries(device.join("ports")) {
            let [model, firmware] = ["device/device", "fw_ver"].map(|file| fact(device.join(file)));
            let [layer, rate] = ["link_layer", "rate"].map(|file| fact(port.join(file)));
            let with_mtu =
                |it: String| format!(", {it} MTU {}", fact(Path::new("/sys/class/net").join(&it).join("mtu")));
            let (device_name, number) = (name(&device), name(&port));
            let mtus: String = interfaces_of(&device, &port).into_iter().map(with_mtu).collect();
            lines.push(format!(
                "{device_name} port {number}: model {model}, firmware {firmware}, {layer}, {rate}{mtus}"
            ));
        }
    }
    lines
}

fn check_port(report: &mut Report, device: &Path, port: &Path) -> BTreeSet<String> {
    let interfaces = interfaces_of(device, port);
    let state = text(port.join("state")).unwrap_or_default();
    let state = state.rsplit(' ').next().unwrap_or_default();
    let kind = match text(port.join("link_layer")).as_deref() {
        Some("InfiniBand") => "InfiniBand",
        _ if text(device.join("node_type")).is_some_and(|kind| kind.contains("RNIC")) => "iWARP",
        _ => "RoCE",
    };
    let finding = format!("{} port {} ({kind}) is {state}", name(device), name(port));
    match interfaces.first() {
        _ if state == "ACTIVE" => report.ok("device", &finding),
        _ if state == "INIT" => report.problem("device", &finding, "sudo systemctl start opensm    # a subnet manager"),
        Some(interface) => report.problem("device", &finding, &format!("sudo ip link set {} up", quoted(interface))),
        None => report.problem("device", &finding, "rdma link show    # and check the cable"),
    }
    interfaces
}

fn check_access(report: &mut Report) {
    let verbs = entries("/sys/class/infiniband_verbs").into_iter().map(|path| name(&path));
    for node in verbs.filter(|name| name.starts_with("uverbs")).chain(["rdma_cm".into()]) {
        let path = format!("/dev/infiniband/{node}");
        let Err(error) = access(&path, Access::READ_OK | Access::WRITE_OK) else { continue };
        let fix = match Path::new(&path).exists() {
            true => format!("sudo chmod a+rw {}    # the rdma-core package has a udev rule for this", quoted(&path)),
            false => "sudo modprobe -a ib_uverbs rdma_ucm    # for a container: --device /dev/infiniband".into(),
        };
        report.problem("device", &format!("cannot open {path}: {error}"), &fix);
    }
}

pub fn check(report: &mut Report) -> Vec<Device> {
    let folders = entries("/sys/class/infiniband");
    if folders.is_empty() {
        let fix = "sudo rdma link add rxe0 type rxe netdev eth0    # a software device, for trying RDMA out";
        report.note("device", "no RDMA device, so connections to other hosts stay on TCP", Some(fix));
    } else {
        check_access(report);
    }
    let check_device = |folder: &PathBuf| Device {
        name: name(folder),
        interfaces: entries(folder.join("ports")).iter().flat_map(|port| check_port(report, folder, port)).collect(),
    };
    folders.iter().map(check_device).collect()
}
