//! `ancor state`: exporting, importing and rekeying all the state of a store.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ancor_conductor::state::state_file::StateSummary;
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use clap::Subcommand;

use super::output;
use super::session::{Cli, Status, done};
use crate::api::operations::state::{
    ExportState, FromBackup, Import, ImportBackedUpState, ImportState,
};
use crate::api::{Body, Json, Query};
use crate::text::counted;

#[derive(Subcommand)]
pub enum StateCommand {
    /// Write every environment and token to a file
    Export {
        /// The file to write [default: standard output]
        file: Option<PathBuf>,
    },
    /// Add a file's environments and tokens to the store
    Import {
        /// The file to read, or `-` for standard input
        #[arg(required_unless_present = "from_backup")]
        file: Option<PathBuf>,
        /// Read the repository for backups instead: the store as the backup ID has it, or else the latest
        #[arg(long, value_name = "ID", conflicts_with = "file")]
        from_backup: Option<Option<String>>,
        /// Overwrite a stored environment if the file has a different one of the same name
        #[arg(long)]
        replace: bool,
    },
    /// Encrypt every secret in the store with another key. No instance changes
    Rekey {
        /// The file with the new key, such as the output of `openssl rand -hex 32`
        #[arg(long, value_name = "FILE")]
        new_key_file: PathBuf,
    },
}

impl Cli {
    pub async fn state(&self, command: StateCommand) -> Result<Status> {
        match command {
            StateCommand::Export { file } => {
                let state = self.call::<ExportState>(()).await?;
                let Some(path) = file.filter(|it| it != Path::new("-")) else {
                    output::print(state.to_text().trim_end());
                    return Ok(0);
                };
                files::replace(&path, state.to_text().as_bytes(), 0o600)?;
                let summary = state.summary();
                let text = format!("Wrote {} to {}.", describe(&summary), path.display());
                done(self.json, &summary, text)
            }
            StateCommand::Import { file: None, from_backup, replace } => {
                let input = Json(FromBackup { id: from_backup.flatten(), replace });
                let summary = self.call::<ImportBackedUpState>(input).await?;
                done(self.json, &summary, format!("Imported {}.", describe(&summary)))
            }
            StateCommand::Import { file: Some(file), replace, .. } => {
                let mut bytes = Vec::new();
                let read = match file == Path::new("-") {
                    true => std::io::stdin().read_to_end(&mut bytes),
                    false => File::open(&file).and_then(|mut it| it.read_to_end(&mut bytes)),
                };
                read.map_err(Error::io("read", &file))?;
                let input = (Query(Import { replace: Some(replace) }), Body(bytes.into()));
                let summary = self.call::<ImportState>(input).await?;
                done(self.json, &summary, format!("Imported {}.", describe(&summary)))
            }
            StateCommand::Rekey { new_key_file } => self.rekey(&new_key_file).await,
        }
    }
}

fn describe(StateSummary { environments, tokens, .. }: &StateSummary) -> String {
    format!("{} and {}", counted(environments.len(), "environment"), counted(*tokens, "token"))
}
