//! Planning and running a change to hosts, in this process or on a server.

use ancor_conductor::Result;
use ancor_conductor::change::StageOptions;
use ancor_conductor::change::hosts::{self, HostAction, HostChange, HostPlan};
use ancor_conductor::executor::Controls;

use super::Backend;
use super::client::Events;
use crate::api::Update;
use crate::api::operations::hosts::HostRequest;
use crate::cli::error::CliError;
use crate::cli::options::RunOptions;

pub enum StagedHosts<'a> {
    Local(Box<HostChange<'a>>),
    /// The server is already running the change.
    Remote(Events),
    DryRun,
}

impl Backend {
    pub async fn stage_hosts(
        &self,
        action: HostAction,
        run: &RunOptions,
        dry_run: bool,
    ) -> Result<(HostPlan, StagedHosts<'_>)> {
        let options = StageOptions { dry_run, ..run.plan.stage_options() };
        let client = match self {
            Self::Remote(client) => client,
            Self::Local(caller) => {
                let options = StageOptions { actor: Some(caller.grant.name.clone()), ..options };
                let mut change = Box::pin(hosts::stage(&caller.context, action, &options)).await?;
                let plan = std::mem::take(&mut change.plan);
                return Ok((
                    plan,
                    if dry_run { StagedHosts::DryRun } else { StagedHosts::Local(change.into()) },
                ));
            }
        };
        let (waivers, parallelism, retries) = (options.waivers, run.parallelism, Some(run.retries));
        let request = HostRequest { action, waivers, dry_run, parallelism, retries };
        let post = client.post(&["hosts", "changes"])?.json(&request);
        if dry_run {
            return Ok((client.json(post).await?, StagedHosts::DryRun));
        }
        let mut events = client.events(post).await?;
        match events.next().await? {
            Update::HostPlan { plan } => Ok((*plan, StagedHosts::Remote(events))),
            _ => Err(CliError::NoPlanEvent.into()),
        }
    }
}

impl StagedHosts<'_> {
    pub async fn run(self, controls: &Controls<'_>) -> Result<()> {
        let mut events = match self {
            Self::Local(change) => return change.run(controls).await,
            Self::Remote(events) => events,
            Self::DryRun => return Ok(()),
        };
        loop {
            match events.next().await? {
                Update::Done => return Ok(()),
                Update::Error { problem } => return Err(problem.into()),
                update => update.as_event().into_iter().for_each(controls.observer),
            }
        }
    }
}
