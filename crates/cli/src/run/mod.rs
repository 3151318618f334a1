//! `rsrs run`: becomes a program, with the library preloaded.

pub mod program;

use crate::{flags, installation, output};
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

// The same exit statuses as those of `env`.
pub const OWN_FAILURE: i32 = 125;
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

/// Run a program under the library
///
/// Adds the library to LD_PRELOAD and becomes COMMAND, whose children inherit it.
/// Each setting is the environment variable that its description names; a flag wins
/// over the variable. Warns if the library cannot help the program.
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
#[command(after_help = "\
Examples:
  rsrs run redis-server --port 6380                Accelerate a server
  rsrs run --log info redis-benchmark -p 6380      Accelerate its client, and log each path
  rsrs run --transports shm --only 5432 ./app      Only shared memory, and only to PostgreSQL

Exit status:
  125  The library was not found
  126  COMMAND cannot be run
  127  COMMAND was not found
  any  COMMAND's own")]
pub struct Options {
    #[command(flatten)]
    library: installation::Choice,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    settings: flags::Flags,
}

/// Calls `execvp`. The standard library's `Command::exec` would reset the disposition of SIGPIPE, which the program
/// must inherit unchanged.
#[allow(unsafe_code)]
fn exec(command: &[OsString], variables: &[(&str, OsString)]) -> io::Error {
    let words: Vec<_> = command.iter().filter_map(|word| CString::new(word.clone().into_vec()).ok()).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: the process has one thread, and the array of live strings ends with a null pointer.
    unsafe {
        variables.iter().for_each(|(name, value)| std::env::set_var(name, value));
        libc::execvp(pointers[0], pointers.as_ptr());
    }
    io::Error::last_os_error()
}

/// A library that has been copied alone has no name that every loader takes. A program that would reject it goes without.
pub fn preloading_for(program: &OsStr, library: &Path) -> Result<Vec<(&'static str, OsString)>, String> {
    match installation::folder_for_all_programs(library).is_none() && program::rejects_library(program) {
        true => Ok(Vec::new()),
        false => installation::preloading(library),
    }
}

pub fn run(Options { library, settings, command }: Options) -> i32 {
    let variables = match library.find().and_then(|library| preloading_for(&command[0], &library)) {
        Ok(preloading) => [preloading, settings.0].concat(),
        Err(failure) => {
            output::error(&failure);
            return OWN_FAILURE;
        }
    };
    program::obstacle(&command[0]).inspect(|obstacle| output::warning(obstacle));
    become_program(&command, &variables)
}

/// Returns only if that fails, with the status to exit with.
pub fn become_program(command: &[OsString], variables: &[(&str, OsString)]) -> i32 {
    let error = exec(command, variables);
    output::error(&format!("cannot run {}: {error}", command[0].display()));
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }
}
