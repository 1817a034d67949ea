//! `ancor role`: listing, scaling, restarting and converging roles, and acting on all their instances at once.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::system::Stage;
use ancor_conductor::Result;
use ancor_conductor::change::Request;
use ancor_conductor::runtime::configurer::split_time;
use ancor_sites::layout::DriftKind;
use ancor_sites::transport::Streams;
use clap::Subcommand;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, stream};
use tokio::io::{empty, sink};

use super::attach::{prefixed, until_interrupted};
use super::error::CliError;
use super::options::RunOptions;
use super::output;
use super::session::{Cli, Status};
use crate::api::Exec;

/// Each command uses a few file descriptors, and the usual limit is 1,024.
const MAX_CONCURRENT: usize = 128;
/// How often `logs --follow` looks for instances that have joined.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum RoleCommand {
    /// List roles, with the pending plan taken into account
    List,
    /// List the supervisor's last samples of a role, averaged over its instances
    Metrics { role: String },
    /// Set a role's number of instances. Later plans keep this count
    Scale {
        role: String,
        #[arg(required_unless_present = "reset", value_name = "N")]
        count: Option<u32>,
        /// Let the count follow `min` again
        #[arg(long, conflicts_with = "count")]
        reset: bool,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Restart every instance of a role, in a verified rollout
    Restart {
        role: String,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Run Puppet or Ansible on every instance of a role now, in a verified rollout
    Converge {
        role: String,
        /// Only list what the run would change
        #[arg(long)]
        noop: bool,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Print the logs of all a role's instances, with the instance's name before each line
    Logs {
        role: String,
        /// Only the last N lines of each instance
        #[arg(short = 'n', long, value_name = "N")]
        lines: Option<usize>,
        /// Keep printing as the logs grow, and as instances join
        #[arg(short, long)]
        follow: bool,
    },
    /// Run a command on all a role's instances at once, and exit with the highest status
    Exec {
        role: String,
        #[arg(last = true, required = true, value_name = "CMD")]
        command: Vec<String>,
    },
}

pub async fn run(cli: Cli, command: RoleCommand) -> Result<Status> {
    match command {
        RoleCommand::List => cli.list_roles().await,
        RoleCommand::Metrics { role } => cli.samples(&role).await,
        RoleCommand::Scale { role, count, run, .. } => {
            cli.change(Request::Scale { role: &role, count }, None, &run).await
        }
        RoleCommand::Restart { role, run } => {
            cli.change(Request::RestartRole { role: &role }, None, &run).await
        }
        RoleCommand::Converge { role, noop: false, run } => {
            cli.change(Request::Converge { role: &role }, None, &run).await
        }
        RoleCommand::Converge { role, noop: true, .. } => {
            let found = cli.resource_drift(Some(role)).await?;
            cli.print_drift(&found, "A run would change nothing.");
            Ok(found.iter().any(|it| it.kind == DriftKind::Failed).into())
        }
        RoleCommand::Logs { role, lines, follow: false } => cli.print_role_logs(&role, lines).await,
        RoleCommand::Logs { role, lines, follow: true } => {
            until_interrupted(cli.follow_role_logs(&role, lines)).await
        }
        RoleCommand::Exec { role, command } => {
            until_interrupted(cli.exec_on_role(&role, command)).await
        }
    }
}

impl Cli {
    /// Returns the names of the role's instances that have been set up.
    async fn members(&self, role: &str) -> Result<Vec<String>> {
        let rows = self.instance_rows(Some(role), false).await?.into_iter();
        let rows = rows.filter(|it| !matches!(it.facts.stage, Stage::Undefined | Stage::Setup));
        Ok(rows.map(|it| it.facts.name).collect())
    }

    async fn some_members(&self, role: &str) -> Result<Vec<String>> {
        let members = self.members(role).await?;
        if members.is_empty() {
            Err(CliError::NoMembers { role: role.into() }.into())
        } else {
            Ok(members)
        }
    }

    async fn exec_on_role(&self, role: &str, command: Vec<String>) -> Result<Status> {
        let exec = &Exec { command, terminal: None };
        let run = async |name: String| {
            let command = async |streams: Streams<'_>| {
                self.backend.exec(&self.environment, &name, exec, empty(), streams).await
            };
            let status = prefixed(&name, command).await?;
            if status != 0 {
                output::eprint(format_args!("{name}: exit status {status}"));
            }
            Ok(status)
        };
        let statuses =
            stream::iter(self.some_members(role).await?).map(run).buffer_unordered(MAX_CONCURRENT);
        statuses
            .collect::<Vec<Result<_>>>()
            .await
            .into_iter()
            .try_fold(0, |highest, it| Ok(it?.max(highest)))
    }

    /// Prints the lines of all logs in the order of their times.
    async fn print_role_logs(&self, role: &str, lines: Option<usize>) -> Result<Status> {
        let read = async |name: String| {
            let mut log = Vec::new();
            let streams = Streams { input: &mut empty(), output: &mut log, errors: &mut sink() };
            let outcome = self.backend.logs(&self.environment, &name, lines, false, streams).await;
            (name, outcome.map(|_| String::from_utf8_lossy(&log).into_owned()))
        };
        let logs = stream::iter(self.some_members(role).await?).map(read).buffered(MAX_CONCURRENT);
        let (logs, mut all, mut status) = (logs.collect::<Vec<_>>().await, Vec::new(), 0);
        for (name, log) in &logs {
            match log {
                Ok(log) => {
                    let mut time = None;
                    all.extend(log.lines().map(|line| {
                        time = split_time(line).0.or(time);
                        (time, name, line)
                    }));
                }
                Err(error) => {
                    output::eprint(format_args!("{name}: error: {}", error.in_one_line()));
                    status = 1;
                }
            }
        }
        all.sort_by_key(|it| it.0);
        all.into_iter().for_each(|(_, name, line)| output::print(format_args!("{name}: {line}")));
        Ok(status)
    }

    async fn follow_role_logs(&self, role: &str, lines: Option<usize>) -> Result<Status> {
        let follow = async |name: String, lines| {
            let read = async |streams: Streams<'_>| {
                self.backend.logs(&self.environment, &name, lines, true, streams).await
            };
            prefixed(&name, read).await
        };
        let (mut seen, mut following) = (BTreeSet::new(), FuturesUnordered::new());
        let (mut members, mut lines) = (self.some_members(role).await?, lines);
        loop {
            let joined = members.into_iter().filter(|it| seen.insert(it.clone()));
            following.extend(joined.map(|name| follow(name, lines)));
            // An instance that joins later is shown from its first line.
            lines = None;
            let mut next = std::pin::pin!(async {
                tokio::time::sleep(POLL_INTERVAL).await;
                self.members(role).await
            });
            members = loop {
                tokio::select! {
                    members = &mut next => break members?,
                    Some(ended) = following.next() => drop(ended?),
                }
            };
        }
    }
}
