//! `ancor import`: writing a spec from the files of another tool.

use std::path::PathBuf;

use ancor_compiler::bundle::File;
use ancor_compiler::diagnostic::Severity;
use ancor_conductor::compose::{self, Imported};
use ancor_conductor::puppet::Puppet;
use ancor_conductor::source::SpecFile;
use ancor_conductor::stateless::StatelessSpec;
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use ancor_sites::transport::quoted;
use clap::Subcommand;
use serde_json::json;

use super::session::{Status, done};
use super::{bundled, output};
use crate::text::counted;

#[derive(Subcommand)]
pub enum ImportCommand {
    /// Write a spec with a role for each service of a Compose application
    Compose {
        /// The Compose files. A later file overrides an earlier one
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The folder for spec.yaml, the files that it mounts, and the values of its secrets
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Ask no registry about the images
        #[arg(long)]
        offline: bool,
    },
}

pub async fn run(command: ImportCommand, as_json: bool) -> Result<Status> {
    let ImportCommand::Compose { files, out, offline } = command;
    let Imported { mut files, services, notes } = compose::import(&files, offline).await?;
    let ignores_already = out.join(".gitignore").exists();
    if files.get(compose::VALUES).is_some() && !ignores_already {
        files.insert(".gitignore", File::new(format!("/{}\n", compose::VALUES)));
    }
    files::write_new(&out, &files)?;
    let spec = out.join(compose::SPEC);
    let values =
        files.get(compose::VALUES).map(|_| out.join(compose::VALUES).display().to_string());

    let mut lines = Vec::new();
    for it in &services {
        lines.push(if it.role == it.service {
            it.role.clone()
        } else {
            format!("{}, as the role {}", it.service, it.role)
        });
        lines.extend(it.notes.iter().map(|note| format!("  note: {note}")));
    }
    lines.push(String::new());
    lines.extend(notes.iter().map(|note| format!("note: {note}")));
    lines.push(format!("Wrote {} with {}.", spec.display(), counted(services.len(), "role")));
    if let Some(values) = &values {
        let advice = if ignores_already { " Add it to the .gitignore there." } else { "" };
        lines.push(format!("The passwords are in {values}, which only you can read.{advice}"));
    }
    let word = |it: &str| {
        if it.contains(|c: char| !c.is_alphanumeric() && !"./_-".contains(c)) {
            quoted(it)
        } else {
            it.into()
        }
    };
    let option = values.as_ref().map(|it| format!(" --values {}", word(it))).unwrap_or_default();
    lines.push(format!("Run it with: ancor up {}{option}", word(&spec.to_string_lossy())));
    let result = json!({ "spec": spec, "values": values, "services": services, "notes": notes });
    done(as_json, result, lines.join("\n"))?;

    // Compose accepts some values that a spec cannot have, and only the user can choose others.
    let checked = StatelessSpec::diagnose(
        &SpecFile::read(&spec)?,
        Default::default(),
        &bundled::library(),
        &Puppet::find(),
    );
    let mut errors = match checked {
        Ok(found) | Err(Error::Invalid(found)) => found,
        Err(error) => return Err(error),
    };
    errors.retain(|it| it.severity == Severity::Error);
    if !errors.is_empty() {
        output::diagnostics(&errors);
        output::eprint("The spec needs these corrections before it can run.");
    }
    Ok((!errors.is_empty()).into())
}
