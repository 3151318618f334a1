//! `rsrs stat`: the live connections of processes that have the library.

mod connection;
mod json;
mod process;
mod prometheus;
mod record;
mod scan;
mod segment;
mod sockets;
mod table;

use crate::arguments::seconds;
use crate::output::{self, Context, Outcome};
use std::io::{IsTerminal, Write};
use std::time::Duration;

const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

/// List live connections, the path of each, and why one is on TCP
///
/// Reads what processes under the library publish, without stopping or signalling
/// them. A user sees their own processes, and root sees all.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(after_help = "\
Examples:
  rsrs stat                    Every connection
  rsrs stat --watch 812        Those of process 812, anew each second
  rsrs stat --json             For scripts
  rsrs stat --prometheus       For node_exporter's textfile collector

Exit status:
  0  The connections were listed, if there are any
  1  PID does not exist, cannot be read, or does not have the library")]
pub struct Options {
    /// Only this process
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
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

pub fn run(options: &Options) -> Outcome {
    let redraws = options.watch && !options.json && std::io::stdout().is_terminal();
    loop {
        let scan = scan::run(options.pid)?;
        if redraws {
            std::io::stdout().write_all(CLEAR_SCREEN).context("cannot write the output")?;
        }
        output::print(&match options {
            Options { json: true, .. } => json::render(&scan.connections)?,
            Options { prometheus: true, .. } => prometheus::render(&scan.connections),
            _ => table::render(&scan.connections),
        })?;
        scan.warnings.iter().for_each(|warning| output::warning(warning));
        if !options.watch {
            return Ok(0);
        }
        std::thread::sleep(options.interval);
    }
}
