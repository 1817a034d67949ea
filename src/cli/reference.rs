//! The commands that print ARML's schema, shell completions and man pages.

use std::path::Path;

use ancor_compiler::arml;
use ancor_conductor::{Error, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use super::arguments::Arguments;
use super::output;
use super::session::{Status, done};

pub fn schema() -> Result<Status> {
    print_bytes(arml::SCHEMA.as_bytes())
}

pub fn completions(shell: Shell) -> Result<Status> {
    // Write to a buffer, because the generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "ancor", &mut script);
    print_bytes(&script)
}

pub fn man(out: Option<&Path>, as_json: bool) -> Result<Status> {
    let command = Arguments::command().disable_help_subcommand(true);
    let Some(out) = out else {
        let mut page = Vec::new();
        clap_mangen::Man::new(command).render(&mut page).map_err(Error::io("make", "ancor.1"))?;
        return print_bytes(&page);
    };
    std::fs::create_dir_all(out)
        .and_then(|()| clap_mangen::generate_to(command, out))
        .map_err(Error::io("write to", out))?;
    let out = out.display().to_string();
    done(as_json, json!({ "out": out }), format!("Wrote the man pages to {out}."))
}

fn print_bytes(text: &[u8]) -> Result<Status> {
    output::print(String::from_utf8_lossy(text).trim_end());
    Ok(0)
}
