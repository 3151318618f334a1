//! Values that several commands take.

use crate::output::Context;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.01 to 1000000")
}

pub fn resolve(host: &str, port: u16) -> Result<SocketAddr, String> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    addresses.context(format!("cannot resolve {host}"))?.next().ok_or_else(|| format!("{host} has no address"))
}
