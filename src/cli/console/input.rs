//! Reads the console's commands from a terminal, a pipe or a script file.

use std::collections::VecDeque;
use std::io::{IsTerminal, Write};
use std::path::Path;

use ancor_compiler::yaml;
use ancor_conductor::{Error, Result};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};
use tokio::sync::watch;

use crate::cli::error::CliError;
use crate::cli::{output, value_files};

const PROMPT: &str = "(ancor) ";

pub struct Input {
    source: Source,
    line: usize,
    halt: watch::Receiver<bool>,
}

enum Source {
    Terminal(Lines<BufReader<Stdin>>),
    Pipe(Lines<BufReader<Stdin>>),
    File(String, VecDeque<String>),
}

impl Input {
    pub fn new(script: Option<&Path>, halt: watch::Receiver<bool>) -> Result<Self> {
        let lines = || BufReader::new(tokio::io::stdin()).lines();
        let source = match script.filter(|it| *it != Path::new("-")) {
            Some(path) => {
                let name = path.to_string_lossy();
                let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
                let lines = yaml::decode(&name, &bytes)?.text().lines().map(Into::into).collect();
                Source::File(name.into(), lines)
            }
            None if std::io::stdin().is_terminal() => Source::Terminal(lines()),
            None if value_files::has_read_stdin() => Err(CliError::ConsoleWithoutInput)?,
            None => Source::Pipe(lines()),
        };
        Ok(Self { source, line: 0, halt })
    }

    /// Returns `None` at the end of the input, and after Ctrl-C.
    pub async fn next(&mut self) -> Result<Option<String>> {
        self.line += 1;
        let is_typed = matches!(self.source, Source::Terminal(_));
        if is_typed {
            let _ = write!(std::io::stderr(), "{PROMPT}");
        }
        let reading = async {
            match &mut self.source {
                Source::Terminal(lines) | Source::Pipe(lines) => lines.next_line().await,
                Source::File(_, lines) => Ok(lines.pop_front()),
            }
        };
        let line = tokio::select! {
            biased;
            Ok(_) = self.halt.wait_for(|halt| *halt) => None,
            line = reading => line.map_err(Error::io("read", "the commands"))?,
        };
        let line = line.map(|it| it.trim_start_matches('\u{feff}').trim().to_owned());
        if let Some(line) = line.as_ref().filter(|it| !is_typed && !it.is_empty()) {
            output::eprint(format_args!("{PROMPT}{line}"));
        }
        Ok(line)
    }

    /// Returns the last command's place in a script, or `None` if the user typed it and can retry.
    pub fn place(&self) -> Option<String> {
        match &self.source {
            Source::Terminal(_) => None,
            Source::Pipe(_) => Some(format!("line {}", self.line)),
            Source::File(name, _) => Some(format!("{name}:{}", self.line)),
        }
    }
}
