//! Printing. Results go to standard output, and everything else goes to standard error.

use std::fmt::Display;
use std::io::{BufWriter, ErrorKind, IsTerminal, Write};

use ancor_compiler::diagnostic::Diagnostic;
use ancor_conductor::Error;
use miette::{GraphicalReportHandler, GraphicalTheme};
use serde::Serialize;

use crate::text::word;

const MAX_DIAGNOSTICS: usize = 100;

/// Prints a line of the result. A closed pipe is ignored, so that it cannot abort a change.
pub fn print(line: impl Display) {
    // Without a buffer, each line of a long result would be a separate write.
    let mut output = BufWriter::new(std::io::stdout().lock());
    match writeln!(output, "{line}").and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            eprint(format_args!("error: cannot write the result: {error}"));
            std::process::exit(1);
        }
        _ => {}
    }
}

/// Prints a line of progress or explanation.
pub fn eprint(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn json(value: &impl Serialize) {
    print(format_args!("{:#}", serde_json::json!(value)));
}

/// Converts values of any types to the cells of a table's row.
macro_rules! cells {
    ($($value:expr),* $(,)?) => { [$($value.to_string()),*] };
}
pub(super) use cells;

/// Prints rows as JSON, or as a table.
pub fn rows<T: Serialize, const N: usize>(
    as_json: bool,
    rows: &[T],
    header: [&str; N],
    cells: impl Fn(&T) -> [String; N],
) {
    if as_json {
        return json(&rows);
    }
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.iter().map(cells));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    print(table.trim_fmt());
}

pub fn diagnostics<'a>(diagnostics: impl IntoIterator<Item = &'a Diagnostic>) {
    let is_coloured = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let theme =
        if is_coloured { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
    let handler = GraphicalReportHandler::new_themed(theme).with_links(false).with_width(100);
    let mut diagnostics = diagnostics.into_iter();
    for diagnostic in diagnostics.by_ref().take(MAX_DIAGNOSTICS) {
        let mut text = String::new();
        match handler.render_report(&mut text, diagnostic) {
            Ok(()) if diagnostic.is_quotable() => {}
            outcome => {
                let (line, column) = diagnostic.position();
                text = outcome.map_or(format!("{diagnostic}\n"), |()| text);
                text += &format!("  at {}:{line}:{column}\n", diagnostic.source.name());
            }
        }
        eprint(format_args!("{}: {}", word(diagnostic.severity), text.trim_start()));
    }
    if let more @ 1.. = diagnostics.count() {
        eprint(format_args!("... and {more} more, which `ancor check --json` lists\n"));
    }
}

pub fn quote(output: &str) {
    output.lines().for_each(|line| eprint(format_args!("  | {line}")));
}

pub fn error(error: &Error) {
    match error {
        Error::Invalid(found) => diagnostics(found),
        Error::Unfinished { failures, .. } => {
            for failure in failures {
                eprint(format_args!("\nerror: {failure}"));
                quote(&failure.output);
            }
            eprint("");
        }
        _ => {}
    }
    eprint(format_args!("error: {error}"));
    if let Error::Hook { output, .. } = error {
        quote(output);
    }
}
