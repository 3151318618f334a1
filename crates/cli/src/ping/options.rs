//! The command line of `rsrs ping`.

use crate::arguments::seconds;
use std::time::Duration;

/// Test RDMA between two hosts, or against rping
///
/// In each round the server reads a text from the client's memory and writes it
/// back. Either end may be rdma-core's rping instead. Both end with a summary of
/// the rounds' times, also on Ctrl-C.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(group = clap::ArgGroup::new("role").required(true), after_help = "\
Examples:
  rsrs ping -s -P                         Serve clients until interrupted
  rsrs ping -c -a 192.0.2.1 -C 100 -V     Run 100 rounds, and check every byte

Exit status:
  0  The test passed: every round that was asked for, or at least one without -C. With -P, no client has failed
  1  It did not")]
pub struct Options {
    /// Be the server
    #[arg(short, long, group = "role")]
    pub server: bool,
    /// Be the client
    #[arg(short, long, group = "role", requires = "address")]
    pub client: bool,
    /// The server's address; a server listens on every IPv4 address by default
    #[arg(short, long, value_hint = clap::ValueHint::Hostname)]
    pub address: Option<String>,
    /// The server's port
    #[arg(short, long, default_value_t = 7174, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// The client's own address
    #[arg(short = 'I', long, value_name = "ADDRESS", conflicts_with = "server")]
    pub source: Option<String>,
    /// The client's rounds; 0 goes on until interrupted
    #[arg(short = 'C', long, default_value_t = 0)]
    pub count: u64,
    /// Bytes in each round; a server takes at most this many
    #[arg(short = 'S', long, value_name = "BYTES", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    pub size: u32,
    /// Have the client check that the text came back unchanged
    #[arg(short = 'V', long)]
    pub validate: bool,
    /// Print the text of each round
    #[arg(short, long)]
    pub verbose: bool,
    /// Serve any number of clients at once, until interrupted
    #[arg(short = 'P', long, conflicts_with = "client")]
    pub persistent: bool,
    /// How long to wait for each answer of the peer
    #[arg(short = 'W', long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    pub timeout: Duration,
}
