//! Watches the program's sockets from outside. The log misses those of a process that bypasses the library, and those that
//! are open when a signal ends their process.

use super::log::Logged;
use super::observation::{Hindrance, Observation};
use crate::run::program;
use crate::stat::process::{self, Process};
use crate::stat::sockets;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use sys::diag;

/// The pause between two looks doubles from the first to the second, so that a brief program is seen too.
const PAUSES: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));
/// On a host with many sockets, looking takes at most one part in this many of the time.
const SHARE_OF_TIME: u32 = 20;

struct Sighting {
    pid: i32,
    first_seen: Instant,
    observation: Observation,
}

pub struct Watch {
    root: i32,
    pause: Duration,
    /// By inode.
    sightings: HashMap<u64, Sighting>,
}

fn hindrance(pid: i32) -> Option<Hindrance> {
    let is_unloaded = || matches!(Process::open(pid), Ok(None));
    let unloaded = || {
        format!("{} was started without LD_PRELOAD, or cannot read the library", process::name(pid).unwrap_or_default())
    };
    program::obstacle_of_running(pid).or_else(|| is_unloaded().then(unloaded)).map(Hindrance::Program)
}

impl Watch {
    pub fn new(root: i32) -> Self {
        Self { root, pause: PAUSES.0, sightings: HashMap::new() }
    }

    pub fn pause(&self) -> Duration {
        self.pause
    }

    pub fn look(&mut self) {
        let start = Instant::now();
        let family = process::with_descendants(&[self.root]).unwrap_or_default();
        let sockets = |pid: i32| process::sockets(format!("/proc/{pid}").as_ref()).unwrap_or_default();
        let holders: HashMap<_, _> =
            family.into_iter().flat_map(|pid| sockets(pid).into_values().map(move |inode| (inode, pid))).collect();
        if !holders.is_empty() {
            self.note(&holders, &diag::all_tcp_sockets().unwrap_or_default(), start);
        }
        self.pause = (2 * self.pause).min(PAUSES.1).max(SHARE_OF_TIME * start.elapsed());
    }

    fn note(&mut self, holders: &HashMap<u64, i32>, sockets: &[diag::TcpSocketSummary], now: Instant) {
        let listening = sockets.iter().filter(|it| it.is_listening).map(|it| it.addresses.local.port()).collect();
        let mut hindrances = HashMap::new();
        for socket in sockets.iter().filter(|socket| !socket.is_listening) {
            let Some(&pid) = holders.get(&socket.inode) else { continue };
            let addresses = socket.addresses;
            let sighting = self.sightings.entry(socket.inode).or_insert_with(|| {
                let observation = Observation {
                    addresses,
                    is_client: sockets::server_port(&listening, addresses) != addresses.local.port(),
                    bytes: 0,
                    calls: 0,
                    lifetime: Duration::ZERO,
                    hindrance: hindrances.entry(pid).or_insert_with(|| hindrance(pid)).clone(),
                    is_sampled: true,
                };
                Sighting { pid, first_seen: now, observation }
            });
            let Observation { bytes, calls, lifetime, .. } = &mut sighting.observation;
            (*bytes, *calls, *lifetime) = (socket.bytes, socket.segments, now - sighting.first_seen);
        }
    }

    /// Adds the connections that the log does not have.
    pub fn complete(self, Logged { mut closed, refusals }: Logged) -> Vec<Observation> {
        let ends = |observation: &Observation| (observation.addresses.local, observation.addresses.peer);
        let logged: HashSet<_> = closed.iter().map(ends).collect();
        for Sighting { pid, mut observation, .. } in self.sightings.into_values() {
            if !logged.contains(&ends(&observation)) {
                observation.hindrance = refusals.get(&pid).copied().map(Hindrance::Reason).or(observation.hindrance);
                closed.push(observation);
            }
        }
        closed
    }
}
