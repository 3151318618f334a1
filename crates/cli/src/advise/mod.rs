//! `rsrs advise`: runs a program on plain TCP, and tells which of its traffic the library would move.

mod child;
mod log;
mod observation;
mod text;
mod verdict;
mod watch;

use crate::installation;
use crate::output::{self, Context};
use crate::run::{self, OWN_FAILURE, program};
use child::{Child, Ending};
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

/// Run a program on plain TCP, and tell what would be accelerated
///
/// The library is loaded with every fast path disabled, and only counts. When COMMAND
/// ends, a report on each server port goes to standard error. Stop a server as usual,
/// with Ctrl-C or a signal to this process. It predicts no speed-up: measure that with
/// `rsrs run`.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(after_help = "\
Examples:
  rsrs advise redis-benchmark -t get -q           Would this client gain?
  rsrs advise --json -o report.json redis-server  Watch a server until it is stopped

Exit status:
  125  The library was not found, or the report's file cannot be made
  126  COMMAND cannot be run
  127  COMMAND was not found
  any  COMMAND's own")]
pub struct Options {
    #[command(flatten)]
    library: installation::Choice,
    /// Write the report as a JSON object on one line
    #[arg(short, long)]
    json: bool,
    /// Write the report into this file
    #[arg(short, long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    output: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn write_report(options: &Options, file: Option<File>, report: &verdict::Report) -> Result<(), String> {
    let text = if options.json { output::json(report)? } else { text::render(report) };
    match file {
        Some(file) => anstream::StripStream::new(file).write_all(text.as_bytes()),
        None => anstream::stderr().write_all(text.as_bytes()),
    }
    .context("cannot write the report")
}

fn observe(options: &Options) -> Result<Ending, String> {
    let mut variables = run::preloading_for(&options.command[0], &options.library.find()?)?;
    let file = options.output.as_ref().map(|path| File::create(path).context(path.display())).transpose()?;
    let log = log::Log::create()?;
    variables.extend([
        ("RSRS_TRANSPORTS", "none".into()),
        ("RSRS_LOG", "info".into()),
        ("RSRS_LOG_FILE", log.path().into()),
    ]);
    let (start, mut child) = (Instant::now(), Child::start(&options.command, &variables)?);
    let mut watch = watch::Watch::new(child.pid());
    let ending = loop {
        match child.wait(watch.pause()) {
            Some(ending) => break ending,
            None => watch.look(),
        }
    };
    // The program has run, so its status stands whatever becomes of the report.
    let reported = log.read().and_then(|logged| {
        let (observations, obstacle) = (watch.complete(logged), program::obstacle(&options.command[0]));
        write_report(options, file, &verdict::report(&observations, obstacle, start.elapsed()))
    });
    reported.err().inspect(|failure| output::error(failure));
    Ok(ending)
}

pub fn run(options: &Options) -> i32 {
    observe(options).inspect_err(|failure| output::error(failure)).map_or(OWN_FAILURE, Ending::pass_on)
}
