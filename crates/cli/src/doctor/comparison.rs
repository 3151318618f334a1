//! `rsrs doctor --report PEER` and `--serve`: measures TCP and RDMA side by side between two hosts.

use super::devices;
use super::echo::{self, Measurement};
use super::report::Report;
use super::transfers::{last_words, under_library};
use crate::output::{self, Context, Outcome};
use shared::reason::Reason;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

const ROUNDS: usize = 3;

struct Way {
    name: &'static str,
    transports: &'static str,
    connect: &'static str,
    /// Direct rsockets have a port of their own, since a software iWARP device takes it from TCP.
    port_offset: u16,
}

const TCP: Way = Way { name: "tcp", transports: "none", connect: "tcp-first", port_offset: 0 };
const PROMOTED: Way = Way { name: "promoted", transports: "rdma", ..TCP };
const DIRECT: Way = Way { name: "direct", transports: "rdma", connect: "rdma-first", port_offset: 1 };

impl Way {
    fn command(&self, library: &Path, role: &str, mut address: SocketAddr) -> Result<Command, String> {
        address.set_port(address.port() + self.port_offset);
        let mut command = under_library(library, self.transports, self.connect)?;
        command.args(["echo", role, &address.to_string()]);
        Ok(command)
    }

    fn measure(&self, library: &Path, peer: SocketAddr) -> Result<Measurement, String> {
        let role = if self.name == TCP.name { "tcp" } else { "rdma" };
        let line = last_words(self.command(library, role, peer)?.stdin(Stdio::null()))?;
        serde_json::from_str(&line).context("cannot read the measurement")
    }
}

pub fn serve(library: &Path, address: SocketAddr) -> Outcome {
    let mut servers = Vec::new();
    for way in [PROMOTED, DIRECT] {
        let mut command = way.command(library, "serve", address)?;
        let mut server =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start a server")?;
        // One that fails has said why.
        if server.stdout.take().and_then(|output| BufReader::new(output).lines().next()).is_none() {
            return Ok(1);
        }
        servers.push(server);
    }
    let port = address.port();
    output::print(&format!("listening on ports {port} and {} for `rsrs doctor --report`; Ctrl-C stops\n", port + 1))?;
    // `wait` would close the pipe whose end tells a server to stop.
    let _pipes: Vec<_> = servers.iter_mut().map(|server| server.stdin.take()).collect();
    Err(format!("the server has ended: {}", servers[0].wait().context("cannot wait")?))
}

fn median(rounds: &[Measurement], figure: fn(&Measurement) -> f64) -> f64 {
    let mut figures: Vec<_> = rounds.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Returns whether RDMA has carried the bytes in some way.
pub fn compare(report: &mut Report, library: &Path, peer: SocketAddr, is_iwarp: bool) -> bool {
    devices::describe_host().iter().for_each(|line| report.ok("this host", line));
    let start_server = format!("rsrs doctor --serve --port {}    # on {}", peer.port(), peer.ip());
    match echo::description(peer) {
        Ok(text) => text.lines().for_each(|line| report.ok("peer", line)),
        Err(error) => {
            report.problem("peer", &format!("no answer over TCP from {peer}: {error}"), &start_server);
            return false;
        }
    }
    let ways = if is_iwarp { &[TCP, DIRECT][..] } else { &[TCP, PROMOTED, DIRECT] };
    let mut results = Vec::from_iter(ways.iter().map(|_| Ok(Vec::new())));
    for (index, way) in (0..ROUNDS).flat_map(|_| ways.iter().enumerate()) {
        if let Ok(rounds) = &mut results[index]
            && let Err(failure) = way.measure(library, peer).map(|round| rounds.push(round))
        {
            results[index] = Err(failure);
        }
    }
    let conclusions = ways.iter().zip(results).map(|(way, rounds)| conclude(report, way, rounds, peer));
    conclusions.filter(|&has_used_rdma| has_used_rdma).count() != 0
}

fn conclude(report: &mut Report, way: &Way, rounds: Result<Vec<Measurement>, String>, peer: SocketAddr) -> bool {
    let fix =
        format!("rsrs ping -c -S 4096 -a {}    # with `rsrs ping -s -S 4096` there; and compare the MTUs", peer.ip());
    let Ok(rounds) = rounds.inspect_err(|failure| report.problem(way.name, failure, &fix)) else { return false };
    let (round_trip, gigabits) = (median(&rounds, |it| it.round_trip_us), median(&rounds, |it| it.gigabits));
    let percent = 100.0 * median(&rounds, |it| it.share_on_rdma);
    let figures =
        format!("round trip {round_trip:.1} us, {gigabits:.2} Gb/s each way, {percent:.0}% on RDMA, bytes verified");
    if way.name == TCP.name || percent >= 50.0 {
        report.ok(way.name, &figures);
    } else {
        let reason = rounds.iter().find_map(|round| Reason::ALL.iter().find(|reason| reason.code() == round.reason));
        let why = reason.map(|reason| format!(" ({}). {}", reason.code(), reason.words())).unwrap_or_default();
        report.problem(way.name, &format!("{figures}{why}"), &fix);
    }
    percent >= 50.0
}
