//! Man pages and shell completions, made from the command line's own description.

use crate::output::{self, Context, Outcome};
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use shared::reason::Reason;
use std::io::{self, Write};
use std::path::Path;

/// The commands that are not hidden. clap's generators of man pages and completions would include the hidden ones.
fn public_commands(tool: &Command) -> impl Iterator<Item = &Command> {
    tool.get_subcommands().filter(|command| !command.is_hide_set())
}

pub fn print_completions(tool: &Command, shell: clap_complete::Shell) -> Outcome {
    let mut public = Command::new("rsrs").version(env!("CARGO_PKG_VERSION")).subcommands(public_commands(tool));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public, "rsrs", &mut script);
    output::print(&String::from_utf8_lossy(&script)).map(|()| 0)
}

fn add_item(page: &mut Roff, term: &str, meaning: &str) {
    page.control("TP", []).text([bold(term)]).text([roman(meaning)]);
}

/// The text after the options has headings, and under them indented pairs of a term and its meaning.
fn closing_sections(tool: &Command, command: &Command) -> Roff {
    let mut page = Roff::new();
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    for line in text.lines().filter(|line| !line.is_empty()) {
        match line.trim().split_once("  ") {
            Some((term, meaning)) => add_item(&mut page, term, meaning.trim()),
            None => drop(page.control("SH", [line.trim_end_matches(':').to_uppercase().as_str()])),
        }
    }
    if command.get_name() == "stat" {
        page.control("SH", ["REASONS"]);
        Reason::ALL.iter().for_each(|reason| add_item(&mut page, reason.code(), &reason.words().replace('`', "")));
    }
    let others = public_commands(tool).map(|other| format!(", rsrs-{}(1)", other.get_name())).collect::<String>();
    page.control("SH", ["SEE ALSO"]).text([roman(format!("rsrs(1){others}"))]);
    page.control("PP", []).text([roman("The full manual is in share/doc/rsrs under the installation's prefix.")]);
    page
}

fn write_page(tool: &Command, command: &Command, folder: &Path) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("rsrs ", env!("CARGO_PKG_VERSION"))).manual("User Commands");
    let mut file = std::fs::File::create(folder.join(man.get_filename()))?;
    man.render_title(&mut file)?;
    man.render_name_section(&mut file)?;
    man.render_synopsis_section(&mut file)?;
    man.render_description_section(&mut file)?;
    man.render_options_section(&mut file)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut file)?;
    }
    file.write_all(closing_sections(tool, command).render().as_bytes())
}

pub fn write_pages(tool: Command, folder: &Path) -> Outcome {
    let mut tool = tool.disable_help_subcommand(true);
    tool.build();
    let mut pages = [&tool].into_iter().chain(public_commands(&tool));
    pages.try_for_each(|command| write_page(&tool, command, folder)).context(folder.display()).map(|()| 0)
}
