//! What is known of one connection when the program has ended.

use shared::reason::Reason;
use std::time::Duration;
use sys::tcp::Addresses;

#[derive(Clone, PartialEq)]
pub enum Hindrance {
    Reason(Reason),
    /// Why the process's calls do not reach the library.
    Program(String),
}

#[derive(Clone)]
pub struct Observation {
    pub addresses: Addresses,
    pub is_client: bool,
    pub bytes: u64,
    /// Calls that moved bytes.
    pub calls: u64,
    pub lifetime: Duration,
    pub hindrance: Option<Hindrance>,
    /// It was seen only from outside, now and then. Segments then stand in for calls, and its last moments are missing.
    pub is_sampled: bool,
}

impl Observation {
    pub fn server_port(&self) -> u16 {
        if self.is_client { self.addresses.peer.port() } else { self.addresses.local.port() }
    }
}
