//! `ancor secret`: listing and rotating secrets and certificates.

use ancor_conductor::Result;
use ancor_conductor::change::{Request, SecretSelection};
use ancor_conductor::state::credentials::Credential;
use clap::Subcommand;
use jiff::Timestamp;

use super::options::{RunOptions, ValueOptions};
use super::output::{cells, rows};
use super::session::{Cli, Status};
use crate::api::operations::secrets::ListSecrets;
use crate::text::{age, joined, or_dash, time, word};

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "a process parses one command")]
pub enum SecretCommand {
    /// List secrets and certificates, with their ages and holders and without their values
    List,
    /// Replace secrets or certificates: exporters accept both, importers switch, exporters drop the old
    Rotate {
        /// A name from `secret list`, such as ROLE.CHANNEL.NAME. A parameter needs its new value too
        #[arg(value_name = "NAME", required_unless_present_any = ["all", "ca"])]
        names: Vec<String>,
        /// Every secret that ancor has generated for a channel
        #[arg(long)]
        all: bool,
        /// The environment's certificate authority, and with it every certificate
        #[arg(long)]
        ca: bool,
        #[command(flatten)]
        values: ValueOptions,
        #[command(flatten)]
        run: RunOptions,
    },
}

impl Cli {
    pub async fn secret(&self, command: SecretCommand) -> Result<Status> {
        match command {
            SecretCommand::List => {
                let (all, now) = (self.call::<ListSecrets>(self.slug()).await?, Timestamp::now());
                let header = ["NAME", "KIND", "AGE", "NEXT", "EXPIRES", "HOLDERS"];
                rows(self.json, &all, header, |it| {
                    let (next, expires) =
                        (next_replacement(it, now), or_dash(it.expires_at.map(time)));
                    cells![
                        it.name,
                        word(it.kind),
                        or_dash(it.created_at.map(age)),
                        next,
                        expires,
                        joined(&it.holders)
                    ]
                });
                Ok(0)
            }
            SecretCommand::Rotate { names, all, ca, values, run } => {
                let selection = SecretSelection { names, all, ca, values: values.assignments()? };
                self.change(Request::RotateSecrets(selection), None, &run).await
            }
        }
    }
}

fn next_replacement(credential: &Credential, now: Timestamp) -> String {
    match credential.due_at {
        _ if credential.is_rotating => "rotating".into(),
        _ if credential.is_due(now) => "due".into(),
        due_at => or_dash(due_at.map(time)),
    }
}
