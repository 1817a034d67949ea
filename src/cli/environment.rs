//! `ancor environment`: planning, committing, inspecting and managing an environment.

use std::path::PathBuf;

use ancor_conductor::Result;
use ancor_conductor::change::Request;
use ancor_conductor::query::EnvironmentDetail;
use ancor_conductor::supervisor::Instruction;
use ancor_sites::files;
use ancor_sites::layout::Drift;
use clap::Subcommand;
use serde_json::json;

use super::inspect::{print_endpoints, print_roles, yes_no};
use super::options::{CommitArguments, Confirm, Hierarchy, PlanArguments, Reveal, RunOptions};
use super::output::{self, cells, print, rows};
use super::session::{Cli, Status, done};
use super::spec;
use crate::api::operations::environments::{
    AddEnvironment, EnvironmentEdit, FindDrift, FindResourceDrift, ListEnvironments, ListHistory,
    NewEnvironment, OnlyRole, Protect, ShowEnvironment,
};
use crate::api::operations::hiera::{self, ExportHierarchy, Prefix};
use crate::api::operations::plans::Halt;
use crate::api::{Json, Query, Slug, Within};
use crate::text::{joined, or_dash, time, word};

#[derive(Subcommand)]
pub enum EnvironmentCommand {
    /// Plan a spec, and show and store the plan
    Plan(PlanArguments),
    /// Print the stored plan or a plan file, and say whether it is stale
    ShowPlan {
        /// A file from `plan --out`
        file: Option<PathBuf>,
    },
    /// Run the pending plan, or resume an unfinished change
    Commit(CommitArguments),
    /// Stop a change that a server runs, after the steps that are running
    Halt,
    /// Write every instance's published data as a Hiera hierarchy
    Export {
        #[command(flatten)]
        out: Hierarchy,
        #[command(flatten)]
        secrets: Reveal,
    },
    /// List environments
    List,
    /// Show an environment's state, roles and public endpoints
    Show { name: Option<String> },
    /// List the finished changes
    History,
    /// List how the sites and services differ from the stored state. Exits with 3 if they differ
    Drift {
        /// Also report the resources that a Puppet or Ansible run would change
        #[arg(long)]
        deep: bool,
    },
    /// Check every instance, and repair what has failed or drifted
    Repair {
        #[command(flatten)]
        run: RunOptions,
    },
    /// List what the supervisor has decided, and why
    Decisions,
    /// Pause the supervisor's actions. It still checks the environment
    Pause,
    /// Let the supervisor repair, scale, rotate and notify again
    Resume,
    /// Let the supervisor remove the environment after a time, with a warning first
    Expire {
        /// The time from now, like 90m, 8h or 1d12h
        #[arg(required_unless_present = "never", value_name = "DURATION")]
        after: Option<String>,
        /// Cancel the expiry
        #[arg(long, conflicts_with = "after")]
        never: bool,
    },
    /// Postpone the environment's expiry
    Extend {
        /// Like 90m, 8h or 1d12h
        #[arg(value_name = "DURATION")]
        by: String,
    },
    /// Deploy the spec of an earlier revision. By default, undo the last change of spec
    Rollback {
        /// A number from `environment history`
        revision: Option<u64>,
        /// Also restore that revision's secrets. By default, secrets keep their latest values
        #[arg(long)]
        restore_secrets: bool,
        #[command(flatten)]
        run: RunOptions,
    },
    /// Protect an environment from being removed, or from getting an unrelated spec
    Protect {
        name: String,
        /// Remove the protection
        #[arg(long)]
        off: bool,
    },
    /// Create an empty environment
    Add { name: String },
    /// Remove an environment and all that runs in it. Its volumes are kept
    Remove {
        name: String,
        #[command(flatten)]
        confirm: Confirm,
        #[command(flatten)]
        run: RunOptions,
    },
}

pub async fn run(mut cli: Cli, command: EnvironmentCommand) -> Result<Status> {
    match command {
        EnvironmentCommand::Plan(arguments) => cli.plan(&arguments).await,
        EnvironmentCommand::ShowPlan { file } => cli.show_plan(file.as_deref()).await,
        EnvironmentCommand::Commit(arguments) => cli.commit(&arguments).await,
        EnvironmentCommand::Halt => {
            cli.call::<Halt>(cli.slug()).await?;
            let Cli { environment, json, .. } = cli;
            let text =
                format!("The change to {environment} stops after the steps that are running.");
            done(json, json!({ "halted": environment }), text)
        }
        EnvironmentCommand::Export { out, secrets } => {
            if secrets.reveal {
                files::create_private(&out.out)?;
            }
            let prefix = Query(Prefix { prefix: Some(out.prefix) });
            let reveal = Query(hiera::Reveal { reveal: secrets.reveal });
            let files = cli.call::<ExportHierarchy>((cli.slug(), (prefix, reveal))).await?;
            spec::write_hierarchy(&out.out, &files.into_checked_bundle()?, cli.json)
        }
        EnvironmentCommand::List => cli.list_environments().await,
        EnvironmentCommand::Show { name } => {
            cli.environment = name.unwrap_or(cli.environment);
            cli.show_environment().await
        }
        EnvironmentCommand::Drift { deep } => cli.drift(deep).await,
        EnvironmentCommand::Repair { run } => cli.change(Request::Repair, None, &run).await,
        EnvironmentCommand::Decisions => cli.decisions().await,
        EnvironmentCommand::Pause => cli.instruct(Instruction::Pause).await,
        EnvironmentCommand::Resume => cli.instruct(Instruction::Resume).await,
        EnvironmentCommand::Expire { after, .. } => match after {
            Some(after) => cli.instruct(Instruction::Expire { after }).await,
            None => cli.instruct(Instruction::NeverExpire).await,
        },
        EnvironmentCommand::Extend { by } => cli.instruct(Instruction::Extend { by }).await,
        EnvironmentCommand::History => cli.history().await,
        EnvironmentCommand::Rollback { revision, restore_secrets, run } => {
            cli.change(Request::Rollback { revision, restore_secrets }, None, &run).await
        }
        EnvironmentCommand::Protect { name, off } => {
            let edit = EnvironmentEdit { commit: None, protected: Some(!off) };
            let summary = cli.call::<Protect>((Slug::path(&name), Json(edit))).await?;
            let state = if off { "not protected" } else { "protected" };
            done(cli.json, &summary, format!("The environment {name} is {state}."))
        }
        EnvironmentCommand::Add { name } => {
            let added =
                cli.call::<AddEnvironment>(Json(NewEnvironment { slug: name.clone() })).await?;
            done(cli.json, &added, format!("Added the environment {name}."))
        }
        EnvironmentCommand::Remove { name, confirm, run } => {
            Cli { environment: name, ..cli }.down(&confirm, &run).await
        }
    }
}

impl Cli {
    pub async fn list_environments(&self) -> Result<Status> {
        let header = ["NAME", "SITES", "STATE", "INSTANCES", "LOCKED", "PROTECTED"];
        let all = self.call::<ListEnvironments>(Query(Within { environment: None })).await?;
        rows(self.json, &all, header, |it| {
            let (locked, protected) = (yes_no(it.locked), yes_no(it.protected));
            cells![it.slug, joined(&it.sites), it.state, it.instances, locked, protected]
        });
        Ok(0)
    }

    pub async fn show_environment(&self) -> Result<Status> {
        let shown = self.call::<ShowEnvironment>(self.slug()).await?;
        if self.json {
            output::json(&shown);
            return Ok(0);
        }
        let EnvironmentDetail { summary, supervision, roles, endpoints, parameters, .. } = shown;
        let (site, revision) = (joined(&summary.sites), summary.revision);
        print(format_args!("Environment  {}\nSites        {site}", summary.slug));
        print(format_args!("State        {}\nRevision     {revision}", summary.state));
        print(format_args!("Supervisor   {}", super::supervision::describe(&supervision)));
        if let Some(at) = supervision.expires_at {
            print(format_args!("Expires      {at:.0}"));
        }
        if let Some(error) = summary.error {
            print(format_args!("Error        {error}"));
        }
        for (name, value) in parameters {
            print(format_args!("Parameter    {name} = {value}"));
        }
        print("");
        print_roles(false, &roles);
        print_endpoints(&endpoints);
        Ok(0)
    }

    pub async fn history(&self) -> Result<Status> {
        let entries = self.call::<ListHistory>(self.slug()).await?;
        let header = [
            "REVISION",
            "FINISHED",
            "PURPOSE",
            "SPEC",
            "ADDED",
            "RECONFIGURED",
            "REMOVED",
            "ACTOR",
            "CAUSE",
        ];
        rows(self.json, &entries, header, |it| {
            let (finished, purpose) = (time(it.finished_at), word(it.purpose));
            let (spec, cause) = (format!("{:.8}", it.spec), or_dash(it.cause.as_ref()));
            cells![
                it.revision,
                finished,
                purpose,
                spec,
                it.added,
                it.reconfigured,
                it.removed,
                or_dash(it.actor.as_ref()),
                cause
            ]
        });
        Ok(0)
    }

    pub async fn drift(&self, deep: bool) -> Result<Status> {
        let mut found = self.call::<FindDrift>(self.slug()).await?;
        if deep {
            found.extend(self.resource_drift(None).await?);
        }
        self.print_drift(&found, "No drift.");
        Ok(if found.is_empty() { 0 } else { 3 })
    }

    pub async fn resource_drift(&self, role: Option<String>) -> Result<Vec<Drift>> {
        self.call::<FindResourceDrift>((self.slug(), Query(OnlyRole { role }))).await
    }

    pub fn print_drift(&self, found: &[Drift], if_none: &str) {
        if found.is_empty() && !self.json {
            return output::print(if_none);
        }
        rows(self.json, found, ["SITE", "KIND", "SUBJECT", "DETAIL"], |it| {
            cells![it.site, word(it.kind), it.subject, it.detail]
        });
    }
}
