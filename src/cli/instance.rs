//! `ancor instance`: listing and changing instances, reading their logs and running commands.

use ancor_conductor::Result;
use ancor_conductor::change::Request;
use ancor_conductor::query::{InstanceFacts, InstanceRow};
use clap::Subcommand;
use tokio::io::stdin;

use super::attach::attached;
use super::options::RunOptions;
use super::output::{cells, rows};
use super::session::{Cli, Status};
use crate::api::operations::lists::{Filter, ListInstances};
use crate::api::{self, Instance, Query};
use crate::text::{joined, or_dash, word};

#[derive(Subcommand)]
pub enum InstanceCommand {
    /// List instances, with the pending plan taken into account
    List {
        /// List only the instances of this role
        #[arg(long)]
        role: Option<String>,
        /// Do not ask the instances how often they have restarted
        #[arg(long)]
        no_refresh: bool,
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
    /// Restart an instance, once its importers have stopped using it
    Restart {
        name: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// List how an instance's health has changed
    Checks { name: String },
    /// Print what an instance's hooks and service have printed, even up to 7 days after its removal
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
        /// Run the command in a terminal, as in `exec -it NAME -- bash`
        #[arg(short, long)]
        tty: bool,
        /// Pass on the standard input. This is the default
        #[arg(short, long)]
        interactive: bool,
        #[arg(last = true, required = true, value_name = "CMD")]
        command: Vec<String>,
    },
}

pub async fn run(cli: Cli, command: InstanceCommand) -> Result<Status> {
    use InstanceCommand::*;
    let change = async |request, run| cli.change(request, None, run).await;
    let Cli { backend, environment, .. } = &cli;
    match &command {
        List { role, no_refresh } => cli.list_instances(role.as_deref(), !no_refresh).await,
        Add { role, run } => change(Request::AddInstance { role }, run).await,
        Remove { name, run } => change(Request::RemoveInstance { name }, run).await,
        Replace { name, run } => change(Request::ReplaceInstance { name }, run).await,
        ReplaceAll { role, run } => change(Request::ReplaceAll { role }, run).await,
        Restart { name, run } => change(Request::RestartInstance { name }, run).await,
        Checks { name } => cli.checks(name).await,
        Logs { name, lines, follow } => {
            attached(async |io| backend.logs(environment, name, *lines, *follow, io).await).await
        }
        Exec { name, command, tty: true, .. } => cli.exec_in_terminal(name, command.clone()).await,
        Exec { name, command, .. } => {
            let exec = api::Exec { command: command.clone(), terminal: None };
            attached(async |io| backend.exec(environment, name, &exec, stdin(), io).await).await
        }
    }
}

impl Cli {
    pub async fn instance_rows(
        &self,
        role: Option<&str>,
        refresh: bool,
    ) -> Result<Vec<InstanceRow>> {
        let filter = Filter {
            role: role.map(Into::into),
            without: Some("depends_on".into()),
            refresh: Some(refresh),
        };
        let instances = self.list::<ListInstances>((self.within(), Query(filter))).await?;
        Ok(instances.into_iter().map(Instance::into_row).collect())
    }

    pub async fn list_instances(&self, role: Option<&str>, refresh: bool) -> Result<Status> {
        let instances = self.instance_rows(role, refresh).await?;
        let header = [
            "NAME", "ROLE", "INDEX", "VERSION", "SITE", "ADDRESS", "PUBLIC", "STAGE", "PLANNED",
            "HEALTH", "RESTARTS", "EXPORTS",
        ];
        rows(self.json, &instances, header, |InstanceRow { facts: it, public_ip }| {
            let InstanceFacts { name, role, index, site, ip_address: ip, .. } = it;
            let (version, public) = (or_dash(it.version.as_ref()), or_dash(*public_ip));
            let (stage, planned, health) =
                (word(it.stage), word(it.planned_stage), word(it.health));
            let exports = it.exports.iter();
            let exports =
                joined(exports.map(|(name, it)| format!("{name}={it}/{}", it.protocol())));
            cells![
                name,
                role,
                index,
                version,
                site,
                ip,
                public,
                stage,
                planned,
                health,
                or_dash(it.restarts),
                exports
            ]
        });
        Ok(0)
    }
}
