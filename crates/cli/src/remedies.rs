//! What to do about each reason for TCP, in the manual's words.

use shared::reason::Reason;

const MANUAL: &str = include_str!("../../../docs/troubleshooting.md");

/// Keeps the text of each Markdown link, and names the page that it leads to.
fn without_links(mut text: &str) -> String {
    let mut plain = String::new();
    while let Some((before, rest)) = text.split_once('[')
        && let Some((label, rest)) = rest.split_once("](")
        && let Some((target, rest)) = rest.split_once(')')
    {
        plain += &format!("{before}{label} ({target})");
        text = rest;
    }
    plain + text
}

pub fn advice(reason: Reason) -> String {
    let start = format!("| `{}` |", reason.code());
    let row = MANUAL.lines().find(|line| line.starts_with(&start));
    without_links(
        row.and_then(|row| row.trim_end_matches(" |").rsplit(" | ").next()).unwrap_or("See troubleshooting.md."),
    )
}
