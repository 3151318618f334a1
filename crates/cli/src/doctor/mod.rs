//! `rsrs doctor`: checks what the fast paths need, and tries them.

mod devices;
mod environment;
mod fabric;
mod ipsec;
pub mod probe;
mod report;
mod service;
mod transfers;

use crate::arguments::resolve;
use crate::installation;
use crate::output::Outcome;
use report::Report;

/// Check this host, or explain one running process
///
/// Checks the library, the settings in this environment, rdma-core's libraries and
/// files, RDMA devices and their addresses, locked memory and IPsec. Each problem
/// comes with a command that fixes it. Run it as the service's user, with the
/// service's environment. It also moves real bytes on each fast path.
///
/// With a PID it looks at that process from outside: its library, settings, limits,
/// sandbox and namespaces, and what would lift each reason for TCP.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(after_help = "\
Examples:
  rsrs doctor              Check this host
  rsrs doctor 192.0.2.2    Also check the route to that peer
  rsrs doctor 812          Explain process 812

Exit status:
  0  At least one fast path works, or process PID has no problem
  1  Otherwise, or PEER has no address, or PID cannot be read")]
pub struct Options {
    /// Print a JSON object on one line
    #[arg(short, long)]
    json: bool,
    /// A host whose route to check, where nothing needs to run; or the number of a process
    #[arg(value_name = "PEER|PID", value_hint = clap::ValueHint::Hostname)]
    peer: Option<String>,
    #[command(flatten)]
    library: installation::Choice,
}

pub fn run(options: &Options) -> Outcome {
    let report = &mut Report::new(options.json);
    if let Some(pid) = options.peer.as_deref().and_then(|word| word.parse().ok()).filter(|&pid| pid > 0) {
        return service::run(pid, &options.library, report);
    }
    let peer = options.peer.as_deref().map(|peer| resolve(peer, fabric::ANY_PORT)).transpose()?;
    let library = environment::check_library(report, &options.library);
    let settings = environment::check_settings(report);
    environment::check_files(report);
    environment::check_statistics(report, &settings);

    let devices = devices::check(report);
    let fabric = fabric::open(report, !devices.is_empty());
    let endpoints = fabric.as_ref().map(|fabric| fabric.check_addresses(report, &devices)).unwrap_or_default();
    if !devices.is_empty() {
        environment::check_memlock(report);
    }
    if let Some(peer) = peer {
        fabric::check_route(report, fabric.as_ref(), peer);
    }
    ipsec::check(report, peer.map(|peer| peer.ip()), &settings, !devices.is_empty());

    let working = library.map(|library| transfers::check(report, &library, &settings, &endpoints)).unwrap_or_default();
    report.conclude(&working).map(|()| i32::from(working.is_empty()))
}
