//! Lays text out for a terminal of 80 columns.

use crate::output::HEADING;
use anstyle::Style;

pub const WIDTH: usize = 80;
/// A column is not cut to less.
const NARROWEST: usize = 8;

pub struct Table {
    pub headings: Vec<&'static str>,
    /// The cells of each row, and the style of its cell under "Path".
    pub rows: Vec<(Vec<String>, Style)>,
}

/// To three digits, with a decimal prefix.
pub fn short(count: u64) -> String {
    let (mut value, mut prefixes) = (count as f64, "kMGTPE".chars());
    let mut prefix = None;
    while value >= 999.5 {
        (value, prefix) = (value / 1000.0, prefixes.next());
    }
    match prefix {
        None => count.to_string(),
        Some(prefix) => format!("{value:.*}{prefix}", usize::from(value < 99.95) + usize::from(value < 9.995)),
    }
}

/// Reads 0% or 100% only if that is exact.
pub fn percent(share: f64) -> String {
    let rounded = (share * 100.0).round();
    format!("{}%", if share > 0.0 && share < 1.0 { rounded.clamp(1.0, 99.0) } else { rounded })
}

/// Breaks a line between words, and indents the further lines.
pub fn wrapped(first: &str, text: &str, indent: &str) -> String {
    let (mut lines, mut column) = (first.to_owned(), anstream::adapter::strip_str(first).to_string().chars().count());
    for word in text.split(' ') {
        let len = word.chars().count();
        if column + 1 + len > WIDTH {
            lines.extend(["\n", indent]);
            column = indent.len();
        } else {
            lines.push(' ');
            column += 1;
        }
        lines += word;
        column += len;
    }
    lines + "\n"
}

/// The middle goes, since the ends of an address or a name tell more.
fn cut(cell: &str, width: usize) -> String {
    let letters: Vec<_> = cell.chars().collect();
    if letters.len() <= width {
        return cell.to_owned();
    }
    let head = (width - 1) / 2;
    letters[..head].iter().chain(&['~']).chain(&letters[letters.len() - (width - 1 - head)..]).collect()
}

impl Table {
    /// The columns with these headings are cut as far as it takes to fit `WIDTH`.
    pub fn render(&self, cuttable: &[&str]) -> String {
        let headings = (self.headings.iter().map(ToString::to_string).collect(), HEADING);
        let lines = || [&headings].into_iter().chain(&self.rows);
        let widest = |column: usize| lines().map(|(cells, _)| cells[column].chars().count()).max().unwrap_or(0);
        let mut widths: Vec<_> = (0..self.headings.len()).map(widest).collect();
        let fits = |widths: &[usize], gap: usize| widths.iter().sum::<usize>() + gap * (widths.len() - 1) <= WIDTH;
        let gap = if cuttable.is_empty() || fits(&widths, 2) { 2 } else { 1 };
        while !fits(&widths, gap) {
            let columns = widths.iter_mut().zip(&self.headings).filter(|(_, heading)| cuttable.contains(heading));
            let Some(width) = columns.map(|(width, _)| width).max().filter(|width| **width > NARROWEST) else { break };
            *width -= 1;
        }
        let line = |(number, (cells, style)): (usize, &(Vec<String>, Style))| {
            let padded = cells.iter().zip(&widths).zip(&self.headings).map(|((cell, &width), &heading)| {
                let (cell, style) =
                    (cut(cell, width), if number == 0 || heading == "Path" { *style } else { Style::new() });
                format!("{style}{cell}{style:#}{:1$}", "", width - cell.chars().count() + gap)
            });
            padded.collect::<String>().trim_end().to_owned() + "\n"
        };
        lines().enumerate().map(line).collect()
    }
}
