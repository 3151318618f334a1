//! `rsrs stat`: the live connections of processes that have the library.

pub mod connection;
mod json;
pub mod process;
mod prometheus;
mod recent;
mod record;
pub mod scan;
pub mod segment;
pub mod sockets;
mod summary;
mod table;
mod totals;

use crate::arguments::seconds;
use crate::output::{self, Context, Outcome};
use process::Process;
use recent::Reading;
use scan::Scan;
use std::io::{IsTerminal, Write};
use std::time::Duration;

const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

/// List live connections, the path of each, and why one is on TCP
///
/// Reads what processes under the library publish, without stopping or signalling
/// them. A user sees their own processes, and root sees all. "Fast" is the share of the
/// bytes of the last moment that took shared memory or RDMA. If none moved, the share
/// so far is in brackets.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(after_help = "\
Examples:
  rsrs stat                    Every connection
  rsrs stat --watch 812        Those of process 812, anew each second and with rates
  rsrs stat --summary          One row for each process, server port, path and reason
  rsrs stat --json             For scripts
  rsrs stat --prometheus       For node_exporter's textfile collector

Exit status:
  0  The connections were listed, if there are any
  1  PID does not exist, cannot be read, or does not have the library")]
pub struct Options {
    /// Only this process
    #[arg(value_parser = process::id())]
    pid: Option<i32>,
    /// Group the connections. With --prometheus, leave out the series of single connections
    #[arg(short, long)]
    summary: bool,
    /// Show every column, whatever the width
    #[arg(short = 'W', long, conflicts_with_all = ["json", "prometheus"])]
    wide: bool,
    /// Print a JSON array on one line
    #[arg(short, long)]
    json: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    /// Repeat until interrupted
    #[arg(short, long)]
    watch: bool,
    /// The time between repeats
    #[arg(short = 'n', long, value_name = "SECONDS", default_value = "1", requires = "watch", value_parser = seconds)]
    interval: Duration,
}

fn processes(options: &Options) -> Result<Vec<Process>, String> {
    options.pid.map_or_else(process::all, |pid| Process::named(pid).map(|process| vec![process]))
}

fn scan(options: &Options) -> Result<Scan, String> {
    match options.pid {
        Some(pid) => scan::of_one(&Process::named(pid)?),
        None => Ok(scan::of(&process::all()?)),
    }
}

fn render(options: &Options, scan: &Scan) -> Result<String, String> {
    let (connections, layout) = (&scan.connections, table::Layout { is_wide: options.wide, has_rates: options.watch });
    match options {
        Options { prometheus: true, .. } => Ok(prometheus::render(scan, options.summary)),
        Options { json: true, summary: true, .. } => json::summary(&summary::groups(connections)),
        Options { json: true, .. } => json::connections(connections),
        Options { summary: true, .. } => Ok(table::summary(&summary::groups(connections), layout)),
        _ => Ok(table::connections(connections, layout)),
    }
}

pub fn run(options: &Options) -> Outcome {
    let redraws = options.watch && !options.json && std::io::stdout().is_terminal();
    let mut earlier = if options.prometheus { Reading::of(&[]) } else { Reading::glance(&processes(options)?) };
    loop {
        let mut scan = scan(options)?;
        earlier.compare(&mut scan.connections);
        if redraws {
            std::io::stdout().write_all(CLEAR_SCREEN).context("cannot write the output")?;
        }
        output::print(&render(options, &scan)?)?;
        scan.warnings.iter().for_each(|warning| output::warning(warning));
        if !options.watch {
            return Ok(0);
        }
        earlier = Reading::of(&scan.connections);
        std::thread::sleep(options.interval);
    }
}
