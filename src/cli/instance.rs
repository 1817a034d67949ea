//! `ancor instance`: listing and changing instances, reading their logs and running commands.

use std::io::ErrorKind;

use ancor_conductor::change::Request;
use ancor_conductor::query::InstanceRow;
use ancor_conductor::{Error, Result};
use ancor_sites::transport::Streams;
use clap::Subcommand;
use tokio::io::{self, AsyncWriteExt};

use super::options::RunOptions;
use super::output::{cells, rows};
use super::session::{Cli, Status};
use crate::api::operations::lists::{Filter, ListInstances};
use crate::api::{Instance, Query};
use crate::text::{joined, or_dash, word};

#[derive(Subcommand)]
pub enum InstanceCommand {
    /// List instances, with the pending plan taken into account
    List {
        /// List only the instances of this role
        #[arg(long)]
        role: Option<String>,
    },
    /// Add an instance to a role
    Add {
        role: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Remove an instance, once its importers have stopped using it
    Remove {
        name: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Replace an instance with a new one
    Replace {
        name: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Replace every instance of a role
    #[command(name = "replace_all", alias = "replace-all")]
    ReplaceAll {
        role: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// List how an instance's health has changed
    Checks { name: String },
    /// Print what an instance's hooks and service have printed
    Logs {
        name: String,
        /// Only the last N lines
        #[arg(short = 'n', long, value_name = "N")]
        lines: Option<usize>,
        /// Keep printing as the log grows
        #[arg(short, long)]
        follow: bool,
    },
    /// Run a command in an instance's working folder, and exit with its status
    Exec {
        name: String,
        #[arg(last = true, required = true, value_name = "CMD")]
        command: Vec<String>,
    },
}

pub async fn run(cli: Cli, command: InstanceCommand) -> Result<Status> {
    match command {
        InstanceCommand::List { role } => cli.list_instances(role.as_deref()).await,
        InstanceCommand::Add { role, run } => {
            cli.change(Request::AddInstance { role: &role }, None, &run).await
        }
        InstanceCommand::Remove { name, run } => {
            cli.change(Request::RemoveInstance { name: &name }, None, &run).await
        }
        InstanceCommand::Replace { name, run } => {
            cli.change(Request::ReplaceInstance { name: &name }, None, &run).await
        }
        InstanceCommand::ReplaceAll { role, run } => {
            cli.change(Request::ReplaceAll { role: &role }, None, &run).await
        }
        InstanceCommand::Checks { name } => cli.checks(&name).await,
        InstanceCommand::Logs { name, lines, follow } => {
            attached(async |io| cli.backend.logs(&cli.environment, &name, lines, follow, io).await)
                .await
        }
        InstanceCommand::Exec { name, command } => {
            attached(async |io| cli.backend.exec(&cli.environment, &name, &command, io).await).await
        }
    }
}

impl Cli {
    pub async fn list_instances(&self, role: Option<&str>) -> Result<Status> {
        let filter = Filter { role: role.map(Into::into), without: Some("depends_on".into()) };
        let instances = self.list::<ListInstances>((self.within(), Query(filter))).await?;
        let instances: Vec<_> = instances.into_iter().map(Instance::into_row).collect();
        let header = [
            "NAME", "ROLE", "INDEX", "VERSION", "SITE", "ADDRESS", "PUBLIC", "STAGE", "PLANNED",
            "HEALTH", "EXPORTS",
        ];
        rows(self.json, &instances, header, |InstanceRow { facts: it, public_ip }| {
            let exports = it.exports.iter();
            let exports =
                exports.map(|(name, ports)| format!("{name}={ports}/{}", ports.protocol()));
            cells![
                it.name,
                it.role,
                it.index,
                or_dash(it.version.as_ref()),
                it.site,
                it.ip_address,
                or_dash(*public_ip),
                word(it.stage),
                word(it.planned_stage),
                word(it.health),
                joined(exports),
            ]
        });
        Ok(0)
    }
}

/// Runs a command with this process's standard output and error, until it ends or Ctrl-C.
async fn attached(command: impl AsyncFnOnce(Streams) -> Result<Status>) -> Result<Status> {
    let (input, mut output, mut errors) = (&mut io::empty(), io::stdout(), io::stderr());
    let outcome = tokio::select! {
        outcome = command(Streams { input, output: &mut output, errors: &mut errors }) => outcome,
        _ = tokio::signal::ctrl_c() => Ok(130),
    };
    let _ = tokio::join!(output.flush(), errors.flush());
    match outcome {
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => Ok(0),
        outcome => outcome,
    }
}
