//! `ancor instance`: listing and changing instances, reading their logs and running commands.

use std::io::ErrorKind;

use ancor_conductor::change::Request;
use ancor_conductor::query::{InstanceFacts, InstanceRow};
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
    use InstanceCommand::*;
    let change = async |request, run| cli.change(request, None, run).await;
    let Cli { backend, environment, .. } = &cli;
    match &command {
        List { role } => cli.list_instances(role.as_deref()).await,
        Add { role, run } => change(Request::AddInstance { role }, run).await,
        Remove { name, run } => change(Request::RemoveInstance { name }, run).await,
        Replace { name, run } => change(Request::ReplaceInstance { name }, run).await,
        ReplaceAll { role, run } => change(Request::ReplaceAll { role }, run).await,
        Checks { name } => cli.checks(name).await,
        Logs { name, lines, follow } => {
            attached(async |io| backend.logs(environment, name, *lines, *follow, io).await).await
        }
        Exec { name, command } => {
            attached(async |io| backend.exec(environment, name, command, io).await).await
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
            let InstanceFacts { name, role, index, site, ip_address: ip, .. } = it;
            let (version, public) = (or_dash(it.version.as_ref()), or_dash(*public_ip));
            let (stage, planned, health) =
                (word(it.stage), word(it.planned_stage), word(it.health));
            let exports = it.exports.iter();
            let exports =
                joined(exports.map(|(name, it)| format!("{name}={it}/{}", it.protocol())));
            cells![name, role, index, version, site, ip, public, stage, planned, health, exports]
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
