//! Prints results and errors. Colour is used only on a terminal, and text from other processes is escaped.

use anstyle::{AnsiColor, Style};
use std::fmt::Display;
use std::io::Write;

/// The exit status of a command, or what went wrong.
pub type Outcome = Result<i32, String>;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const HEADING: Style = Style::new().bold();

/// Escapes the characters that could move the cursor, end the line or change the direction of the text.
pub fn escaped(text: &str) -> String {
    let spell = |letter: char| match letter {
        '\'' | '"' | '\\' => letter.to_string(),
        _ => letter.escape_debug().to_string(),
    };
    text.chars().map(spell).collect()
}

/// Quotes `word` for a shell, for use in a command that we suggest.
pub fn quoted(word: &str) -> String {
    match word.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-./:,".contains(letter)) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// One line of ASCII. JSON lets some control characters through that a terminal would obey.
pub fn json(value: &impl serde::Serialize) -> Result<String, String> {
    let mut line = String::new();
    for unit in serde_json::to_string(value).context("cannot write JSON")?.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => line.push(byte.into()),
            _ => line += &format!("\\u{unit:04x}"),
        }
    }
    Ok(line + "\n")
}

/// Styles are dropped unless standard output is a terminal that wants them.
pub fn print(text: &str) -> Result<(), String> {
    let mut stdout = anstream::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("cannot write the output")
}

fn report(style: Style, kind: &str, message: &str) {
    let line = format!("rsrs: {style}{kind}:{style:#} {}\n", escaped(message));
    let _ = anstream::stderr().write_all(line.as_bytes());
}

pub fn warning(message: &str) {
    report(DOUBTFUL.bold(), "warning", message);
}

pub fn error(message: &str) {
    report(BAD, "error", message);
}

pub trait Context<T> {
    /// Says what failed, before the cause.
    fn context(self, what: impl Display) -> Result<T, String>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T, String> {
        self.map_err(|cause| format!("{what}: {cause}"))
    }
}
