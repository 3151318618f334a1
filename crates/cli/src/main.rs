//! The operator's tool. It uses the lower crates of the library, but none of the hooks.
// Rust's own start-up ignores SIGPIPE and reopens closed standard descriptors. The program that `rsrs run` executes
// would inherit both changes.
#![no_main]

mod advise;
mod arguments;
mod columns;
mod doctor;
mod flags;
mod installation;
mod manual;
mod output;
mod ping;
mod remedies;
mod run;
mod stat;
mod switch;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser};

/// Run programs under the rsrs library, and see whether it helps them
///
/// The library moves the busy TCP connections of unmodified programs to shared
/// memory on one host, or to RDMA between hosts. Both ends of a connection need it.
#[derive(Parser)]
#[command(verbatim_doc_comment)]
#[command(
    name = "rsrs",
    version,
    after_help = "\
Examples:
  rsrs advise redis-server    Find out what would be accelerated
  rsrs run redis-server       Start a server under the library
  rsrs stat                   See which path each connection is on, and why
  rsrs off 812                Put a running process back on TCP
  rsrs doctor                 Check this host"
)]
enum Command {
    Run(run::Options),
    Advise(advise::Options),
    Stat(stat::Options),
    /// Put running processes back on TCP
    ///
    /// Their connections leave shared memory and RDMA with nothing lost. New connections
    /// and forked children stay on TCP too, until `rsrs on`. Direct rsockets have no TCP
    /// connection to return to. Only a process's user and root may switch it.
    #[command(verbatim_doc_comment)]
    #[command(after_help = "\
Examples:
  rsrs off 812      Process 812 and its descendants
  rsrs off --all    Every process that you may switch

Exit status:
  0  Every connection is on TCP
  1  A process could not be switched, or is still on a fast path
  3  Only direct rsockets are left on RDMA")]
    Off(switch::Options),
    /// Let processes use fast paths again after `rsrs off`
    ///
    /// Each connection returns to its fast path when it is next busy. Only a process's
    /// user and root may switch it.
    #[command(verbatim_doc_comment)]
    #[command(after_help = "\
Examples:
  rsrs on 812      Process 812 and its descendants
  rsrs on --all    Every process that you may switch

Exit status:
  0  Every process is switched on
  1  A process could not be switched")]
    On(switch::Options),
    Doctor(doctor::Options),
    Ping(ping::Options),
    /// Print the completion script for a shell
    #[command(after_help = "Examples:\n  source <(rsrs completions bash)    Complete in this shell")]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
    #[command(flatten)]
    Internal(Internal),
}

#[derive(clap::Subcommand)]
enum Internal {
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
    /// Move bytes under the library, for the doctor
    #[command(hide = true)]
    Probe(doctor::probe::Options),
    /// One end of a measurement, for the doctor
    #[command(hide = true)]
    Echo(doctor::echo::Options),
}

/// A usage error quotes the command line, which a terminal must not obey.
fn with_escaped_words(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand] {
        if let Some(ContextValue::String(word)) = error.get(kind).cloned()
            && output::escaped(&word) != word
        {
            error.insert(kind, ContextValue::String(output::escaped(&word)));
            // The tips repeat the word.
            error.remove(ContextKind::Suggested);
        }
    }
    error
}

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    let outcome = match Command::try_parse().unwrap_or_else(|error| with_escaped_words(error).exit()) {
        Command::Run(options) => Ok(run::run(options)),
        Command::Advise(options) => Ok(advise::run(&options)),
        Command::Stat(options) => stat::run(&options),
        Command::Off(options) => switch::off(&options),
        Command::On(options) => switch::on(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Ping(options) => ping::run(&options),
        Command::Completions { shell } => manual::print_completions(&Command::command(), shell),
        Command::Internal(Internal::Manual { folder }) => manual::write_pages(Command::command(), &folder),
        Command::Internal(Internal::Probe(options)) => doctor::probe::run(&options),
        Command::Internal(Internal::Echo(options)) => doctor::echo::run(&options),
    };
    std::process::exit(outcome.unwrap_or_else(|failure| {
        output::error(&failure);
        1
    }))
}
