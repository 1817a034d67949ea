//! `ancor host`: listing, draining and rebooting the hosts of `static` sites.

use std::io::IsTerminal;

use ancor_conductor::Result;
use ancor_conductor::change::hosts::{HostAction, HostPlan};
use ancor_conductor::executor::Controls;
use ancor_conductor::query::HostRow;
use clap::{Args, Subcommand};

use super::change::ask;
use super::interrupt::{self, Work};
use super::options::{Confirm, RunOptions};
use super::output::{self, cells, rows};
use super::plan_text;
use super::progress::Progress;
use super::session::{Cli, Status, done};
use crate::api::operations::hosts::ListHosts;

#[derive(Subcommand)]
pub enum HostCommand {
    /// List each host, what it runs, the room that is left, and what would be down without it
    List,
    /// Move every instance of every environment off a host, and keep the host empty
    Drain {
        #[arg(value_name = "HOST")]
        name: String,
        #[command(flatten)]
        options: HostOptions,
    },
    /// Allow new instances on a drained host. Nothing moves back
    Undrain {
        #[arg(value_name = "HOST")]
        name: String,
        #[command(flatten)]
        options: HostOptions,
    },
    /// Take a host's instances out of service, reboot it, and bring them back
    Reboot {
        #[arg(value_name = "HOST", required_unless_present = "all")]
        name: Option<String>,
        /// Reboot every host, one at a time
        #[arg(long, conflicts_with = "name")]
        all: bool,
        /// A shell command to run on each host as root, just before it reboots
        #[arg(long = "run", value_name = "CMD")]
        command: Option<String>,
        #[command(flatten)]
        options: HostOptions,
    },
}

#[derive(Args)]
pub struct HostOptions {
    /// Consider only the hosts of this site
    #[arg(long)]
    site: Option<String>,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    run: RunOptions,
}

impl Cli {
    pub async fn host(&self, command: HostCommand) -> Result<Status> {
        let (action, options, outcome) = match command {
            HostCommand::List => return self.list_hosts().await,
            HostCommand::Drain { name: host, options } => {
                let outcome =
                    format!("Drained {host}. It gets no instance until `ancor host undrain`.");
                (HostAction::Drain { host, site: options.site.clone() }, options, outcome)
            }
            HostCommand::Undrain { name: host, options } => {
                let outcome = format!("{host} can get new instances again.");
                (HostAction::Undrain { host, site: options.site.clone() }, options, outcome)
            }
            HostCommand::Reboot { name, command: run, options, .. } => {
                let outcome = format!("Rebooted {}.", name.as_deref().unwrap_or("every host"));
                let site = options.site.clone();
                let action = match name {
                    Some(host) => HostAction::Reboot { host, site, run },
                    None => HostAction::RebootAll { site, run },
                };
                (action, options, outcome)
            }
        };
        let HostOptions { confirm, run, .. } = options;
        let is_undrain = matches!(action, HostAction::Undrain { .. });
        // Like `role restart`, these commands name what they do, so a script need not confirm.
        let asks = !confirm.yes && !is_undrain && std::io::stdin().is_terminal();
        if asks || run.plan.dry_run {
            let staged = self.backend.stage_hosts(action.clone(), &run, true).await;
            let (plan, _) = staged.inspect_err(|error| self.show_refused_plan(error))?;
            if run.plan.dry_run {
                return done(self.json, &plan, render(&plan));
            }
            output::eprint(render(&plan));
            ask("Go ahead?")?;
        }
        let staged = self.backend.stage_hosts(action, &run, false).await;
        let (plan, change) = staged.inspect_err(|error| self.show_refused_plan(error))?;
        if !asks && !is_undrain {
            if self.json { output::eprint(render(&plan)) } else { output::print(render(&plan)) }
        }
        let work = async |controls: Controls<'_>| change.run(&run.apply_to(controls)).await;
        interrupt::guard(Work::Change, Progress::new(), work).await?;
        done(self.json, &plan, outcome)
    }

    async fn list_hosts(&self) -> Result<Status> {
        let hosts = self.list::<ListHosts>(()).await?;
        let joined = |all: Vec<String>| if all.is_empty() { "-".into() } else { all.join(", ") };
        let header = ["HOST", "SITE", "STATE", "INSTANCES", "LEFT", "DOWN IF LOST"];
        rows(self.json, &hosts, header, |host| {
            let HostRow { name, site, state, left, down_if_lost, .. } = host;
            let instances =
                host.instances.iter().map(|it| format!("{}/{}", it.environment, it.name));
            cells![
                name,
                site,
                state,
                joined(instances.collect()),
                left,
                joined(down_if_lost.clone())
            ]
        });
        for (host, error) in hosts.iter().filter_map(|it| Some((&it.name, it.error.as_ref()?))) {
            output::eprint(format_args!("warning: {host} does not answer: {error}"));
        }
        Ok(0)
    }
}

fn render(plan: &HostPlan) -> String {
    let mut parts: Vec<_> = plan.plans.iter().map(plan_text::render).collect();
    if parts.is_empty() {
        parts.push(format!("No instance has to leave {}.", plan.hosts.join(", ")));
    }
    let notes: Vec<_> = plan.notes.iter().map(|it| format!("note: {it}")).collect();
    parts.extend((!notes.is_empty()).then(|| notes.join("\n")));
    parts.join("\n\n")
}
