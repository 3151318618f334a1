//! `rsrs doctor`: checks what the fast paths need, and tries them.

mod comparison;
mod devices;
pub mod echo;
mod environment;
mod fabric;
mod folder;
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
///
/// With --report it also measures TCP and RDMA to a peer that runs --serve, checks
/// the bytes, and prints both hosts' devices, MTUs and limits for a bug report.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(after_help = "\
Examples:
  rsrs doctor                       Check this host
  rsrs doctor 192.0.2.2             Also check that RDMA reaches that peer
  rsrs doctor --serve               Wait for a peer's --report
  rsrs doctor --report 192.0.2.2    Measure TCP and RDMA to that peer
  rsrs doctor 812                   Explain process 812

Exit status:
  0  A fast path works (with --report: RDMA to PEER), or PID has no problem
  1  Otherwise, or PEER has no address, or PID cannot be read")]
pub struct Options {
    /// Print a JSON object on one line
    #[arg(short, long)]
    json: bool,
    /// Measure TCP and RDMA to PEER, which runs --serve
    #[arg(long, requires = "peer")]
    report: bool,
    /// Answer anybody's --report until interrupted, at all addresses or at PEER
    #[arg(long, conflicts_with_all = ["report", "json"])]
    serve: bool,
    /// The port for --serve and --report. They also use the next one
    #[arg(short, long, default_value_t = 7475, value_parser = clap::value_parser!(u16).range(1..65535))]
    port: u16,
    /// A host whose route to check, where nothing needs to run; or the number of a process
    #[arg(value_name = "PEER|PID", value_hint = clap::ValueHint::Hostname)]
    peer: Option<String>,
    #[command(flatten)]
    library: installation::Choice,
}

pub fn run(options: &Options) -> Outcome {
    if options.serve {
        let address = resolve(options.peer.as_deref().unwrap_or("0.0.0.0"), options.port)?;
        return comparison::serve(&options.library.find()?, address);
    }
    let report = &mut Report::new(options.json);
    if let Some(pid) =
        options.peer.as_deref().and_then(|word| word.parse().ok()).filter(|&pid| pid > 0 && !options.report)
    {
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

    let working = library.as_ref().map(|it| transfers::check(report, it, &settings, &endpoints)).unwrap_or_default();
    library.iter().filter(|_| working.contains(&"shm")).for_each(|library| folder::check(report, library, &settings));
    let is_iwarp = !endpoints.is_empty() && endpoints.iter().all(|endpoint| endpoint.is_iwarp);
    let has_succeeded = match library.zip(peer).filter(|_| options.report) {
        Some((library, mut peer)) => {
            peer.set_port(options.port);
            comparison::compare(report, &library, peer, is_iwarp)
        }
        None => !working.is_empty(),
    };
    report.conclude(&working).map(|()| i32::from(!has_succeeded))
}
