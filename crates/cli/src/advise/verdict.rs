//! Applies the library's rules for promotion to the connections that were observed. Fields may be added, but never changed.

use super::observation::{Hindrance, Observation};
use crate::remedies;
use crate::run::program;
use crate::stat::process::{self, Process};
use shared::reason::Reason;
use shared::settings::{BUSY_AFTER_CALLS, BYTES_PER_CALL, CALLS_THAT_PAY, EARLY_CALLS, SPARSE_SENDS, Settings};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

/// A process that sends this often in a second uses its fast paths, however quiet each connection is.
const DENSE_SENDS: f64 = 1000.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    ThisHost,
    /// Or in another network namespace.
    OtherHost,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// At least half of the bytes would take a fast path.
    Yes,
    Partly,
    No,
}

#[derive(Clone, serde::Serialize)]
pub struct Obstacle {
    pub code: &'static str,
    pub connections: u64,
    pub finding: String,
    pub fix: String,
}

#[derive(serde::Serialize)]
pub struct Port {
    pub port: u16,
    pub role: &'static str,
    pub peer: Place,
    /// One of the peers.
    pub peer_address: IpAddr,
    pub connections: u64,
    /// Some were seen only from outside, so the counts are lower bounds.
    pub is_sampled: bool,
    pub bytes: u64,
    pub median_seconds: f64,
    pub median_calls: u64,
    pub verdict: Verdict,
    pub path: &'static str,
    pub fast_share: f64,
    /// What the verdict takes for granted.
    pub conditions: Vec<String>,
    pub obstacles: Vec<Obstacle>,
}

#[derive(serde::Serialize)]
pub struct Report {
    pub seconds: f64,
    pub program_obstacle: Option<String>,
    pub ports: Vec<Port>,
}

fn obstacle(code: &'static str, finding: impl Into<String>, fix: impl Into<String>) -> Obstacle {
    Obstacle { code, connections: 0, finding: finding.into(), fix: fix.into() }
}

fn of_program(code: &'static str, finding: &str) -> Obstacle {
    obstacle(code, finding, "Only a program that loads the library, and calls glibc for its sockets, can gain.")
}

fn median<T: Ord + Default>(values: impl Iterator<Item = T>) -> T {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    let middle = values.len() / 2;
    values.into_iter().nth(middle).unwrap_or_default()
}

/// The connections of one role to one port, whose peers are in one place.
struct Group<'a> {
    members: Vec<&'a Observation>,
    place: Place,
    /// Whether the program is at their other end too.
    has_both_ends: bool,
}

impl Group<'_> {
    /// What the other end needs, or why it cannot take part.
    fn judge_peer(&self) -> Result<Vec<String>, Obstacle> {
        let first = self.members[0];
        let address = first.addresses.peer.ip();
        if self.place == Place::OtherHost {
            return match rdma::verbs::sysfs::has_device() {
                true => Ok(vec![
                    "The peer runs under the library too.".into(),
                    format!("`rsrs doctor {address}` finds a route on RDMA."),
                ]),
                false => Err(obstacle(
                    "no-rdma-device",
                    "The peer is on another host or in another network namespace, and this host has no RDMA device.",
                    "On one host, give both ends the rendezvous folder. Otherwise give both hosts an InfiniBand or RoCE device.",
                )),
            };
        }
        if self.has_both_ends {
            return Ok(Vec::new());
        }
        let Some(pid) = first.is_client.then(|| process::owner_of_listener(first.addresses.peer)).flatten() else {
            return Ok(vec![format!(
                "The {} under the library too.",
                if first.is_client { "server runs" } else { "clients run" }
            )]);
        };
        match (program::obstacle_of_running(pid), Process::open(pid)) {
            (Some(finding), _) => Err(of_program("peer-program", &format!("The server {finding}"))),
            (None, Ok(Some(_))) => Ok(Vec::new()),
            (None, _) => Ok(vec![format!(
                "The server, {} ({pid}), is restarted under the library.",
                process::name(pid).unwrap_or_default()
            )]),
        }
    }

    /// The bytes that would take a fast path. They are taken to be spread evenly over the calls. `has_had_busy` is whether
    /// an earlier connection has been promoted.
    fn fast_bytes(
        &self,
        member: &Observation,
        given: Option<u64>,
        has_had_busy: bool,
        is_dense: bool,
    ) -> Result<f64, Obstacle> {
        let calls = member.calls.saturating_add(if given.is_none() { member.bytes / BYTES_PER_CALL as u64 } else { 0 });
        let is_early = has_had_busy && self.place == Place::ThisHost && calls >= EARLY_CALLS + CALLS_THAT_PAY;
        let threshold = given.unwrap_or(if is_early { EARLY_CALLS } else { BUSY_AFTER_CALLS });
        if calls <= threshold {
            let finding =
                format!("They end before they have made the {threshold} calls after which a connection is promoted.");
            return Err(obstacle(Reason::NotBusy.code(), finding, "Keep connections alive, or pool them."));
        }
        if !is_dense && member.lifetime.as_secs_f64() > SPARSE_SENDS.as_secs_f64() * calls as f64 / 2.0 {
            let finding = format!(
                "Their messages are more than {} ms apart, and such messages take TCP.",
                SPARSE_SENDS.as_millis()
            );
            return Err(obstacle(
                "sparse",
                finding,
                "None is needed: they cost next to nothing. Try again under real load.",
            ));
        }
        Ok(member.bytes as f64 * (calls - threshold) as f64 / calls as f64)
    }

    fn judge(&self, settings: &Settings, seconds: f64) -> Port {
        let (first, peer, members) = (self.members[0], self.judge_peer(), || self.members.iter());
        let is_dense = members().map(|member| member.calls as f64).sum::<f64>() / 2.0 >= DENSE_SENDS * seconds;
        let (mut fast, mut obstacles) = (0.0, BTreeMap::new());
        for member in members() {
            let own = match &member.hindrance {
                Some(Hindrance::Program(finding)) => Err(of_program("program", finding)),
                Some(Hindrance::Reason(reason)) => {
                    Err(obstacle(reason.code(), reason.words(), remedies::advice(*reason)))
                }
                None => self.fast_bytes(member, settings.promote_after, fast > 0.0, is_dense),
            };
            fast += own.as_ref().ok().filter(|_| peer.is_ok()).unwrap_or(&0.0);
            for found in own.err().into_iter().chain(peer.as_ref().err().cloned()) {
                obstacles.entry((found.code, found.finding.clone())).or_insert(found).connections += 1;
            }
        }
        let bytes = members().fold(0u64, |sum, member| sum.saturating_add(member.bytes));
        let fast_share = fast / bytes.max(1) as f64;
        Port {
            port: first.server_port(),
            role: if first.is_client { "client" } else { "server" },
            peer: self.place,
            peer_address: first.addresses.peer.ip(),
            connections: self.members.len() as u64,
            is_sampled: members().any(|member| member.is_sampled),
            bytes,
            median_seconds: median(members().map(|member| member.lifetime)).as_secs_f64(),
            median_calls: median(members().map(|member| member.calls)),
            verdict: match fast_share {
                0.5.. => Verdict::Yes,
                0.0 => Verdict::No,
                _ => Verdict::Partly,
            },
            path: match self.place {
                _ if fast == 0.0 => "tcp",
                Place::ThisHost => "shm",
                Place::OtherHost => "rdma",
            },
            fast_share,
            conditions: peer.ok().filter(|_| fast > 0.0).unwrap_or_default(),
            obstacles: obstacles.into_values().collect(),
        }
    }
}

pub fn report(observations: &[Observation], program_obstacle: Option<String>, time: Duration) -> Report {
    let (settings, _) = Settings::parse(|name| std::env::var(name).ok());
    let own: Vec<_> = if_addrs::get_if_addrs().unwrap_or_default().iter().map(if_addrs::Interface::ip).collect();
    let mut groups: BTreeMap<(u16, bool, Place), Vec<_>> = BTreeMap::new();
    for observation in observations {
        let (local, peer) = (observation.addresses.local.ip(), observation.addresses.peer.ip());
        let place =
            if peer.is_loopback() || peer == local || own.contains(&peer) { Place::ThisHost } else { Place::OtherHost };
        groups.entry((observation.server_port(), observation.is_client, place)).or_default().push(observation);
    }
    let judge = |(&(port, is_client, place), members): (&(u16, bool, Place), &Vec<_>)| {
        let has_both_ends = groups.contains_key(&(port, !is_client, place));
        Group { members: members.clone(), place, has_both_ends }.judge(&settings, time.as_secs_f64())
    };
    Report { seconds: time.as_secs_f64(), program_obstacle, ports: groups.iter().map(judge).collect() }
}
