//! `token` and `state`.

use std::io::Read;
use std::path::Path;

use ancor_conductor::state::state_file::{StateFile, StateSummary};
use ancor_conductor::state::token::Grant;
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use serde_json::json;

use super::{Cli, Status, done};
use crate::arguments::{StateCommand, TokenCommand};
use crate::output::{self, counted, joined, word};

impl Cli {
    /// `only` is the environment that was named, if one was.
    pub async fn token(&self, command: TokenCommand, only: Option<String>) -> Result<Status> {
        match command {
            TokenCommand::Create { name, scopes } => {
                let reach = only.clone().unwrap_or("all environments".into());
                let grant = Grant { name, scopes: scopes.into_iter().collect(), environment: only };
                let new = self.backend.create_token(grant).await?;
                output::tell(format_args!(
                    "Made the token {}, for {reach}. It is not shown again.",
                    new.facts.id
                ));
                done(self.json, json!(new), new.token)
            }
            TokenCommand::List => {
                let header = ["ID", "NAME", "SCOPES", "ENVIRONMENT", "CREATED"];
                output::rows(self.json, &self.backend.tokens().await?, header, |it| {
                    let Grant { name, scopes, environment } = it.grant.clone();
                    let (scopes, created) =
                        (joined(scopes.iter().map(word)), format!("{:.0}", it.created_at));
                    [it.id.clone(), name, scopes, environment.unwrap_or("all".into()), created]
                });
                Ok(0)
            }
            TokenCommand::Revoke { token } => {
                let revoked = self.backend.revoke_token(&token).await?;
                done(
                    self.json,
                    json!(revoked),
                    format!("Revoked {} ({}).", revoked.grant.name, revoked.id),
                )
            }
        }
    }

    pub async fn state(&self, command: StateCommand) -> Result<Status> {
        match command {
            StateCommand::Export { file } => {
                let state = self.backend.export_state().await?;
                let Some(path) = file.filter(|it| it != Path::new("-")) else {
                    output::say(state.to_text().trim_end());
                    return Ok(0);
                };
                files::replace(&path, state.to_text().as_bytes(), 0o600)?;
                let summary = state.summary();
                done(
                    self.json,
                    &summary,
                    format!("Wrote {} to {}.", describe(&summary), path.display()),
                )
            }
            StateCommand::Import { file, replace } => {
                let mut bytes = Vec::new();
                let read = match file == Path::new("-") {
                    true => std::io::stdin().read_to_end(&mut bytes),
                    false => {
                        std::fs::File::open(&file).and_then(|mut it| it.read_to_end(&mut bytes))
                    }
                };
                read.map_err(Error::io("read", &file))?;
                let state = StateFile::from_bytes(&bytes)?;
                let summary = state.summary();
                self.backend.import_state(state, replace).await?;
                done(self.json, json!(summary), format!("Imported {}.", describe(&summary)))
            }
        }
    }
}

fn describe(StateSummary { environments, tokens, .. }: &StateSummary) -> String {
    format!("{} and {}", counted(environments.len(), "environment"), counted(*tokens, "token"))
}
