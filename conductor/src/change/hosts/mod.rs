//! Changes that concern a host, and therefore every environment that has an instance on it.

mod drain;
mod error;
mod reboot;

use ancor_store::Lease;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::drain::Drain;
use self::error::HostError;
use self::reboot::Reboot;
use super::pipeline::Proposal;
use super::stage::stage_past_withdrawals;
use super::{Change, StageOptions, Trigger, stage_leased};
use crate::executor::Controls;
use crate::plan_report::PlanReport;
use crate::query::hosts::Host;
use crate::query::{HostRow, list_hosts};
use crate::state::{Context, Environment, drained_hosts, snapshot};
use crate::{Error, Result};

/// A `host` is an address, or a name from `ancor.yaml`. `site` is needed if several sites have it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum HostAction {
    /// Moves every instance off a host, and places no new instance on it.
    Drain { host: String, site: Option<String> },
    /// Allows new instances on a host again. Nothing moves.
    Undrain { host: String, site: Option<String> },
    /// Reboots a host, after running the shell command `run` on it as root.
    Reboot { host: String, site: Option<String>, run: Option<String> },
    /// Reboots one host after another.
    RebootAll { site: Option<String>, run: Option<String> },
}

/// What a change to hosts will do.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct HostPlan {
    /// The addresses of the hosts, in the order in which they are changed.
    pub hosts: Vec<String>,
    /// For a drain, the plan of each environment. For a reboot, the plans that take each host's
    /// instances out of service.
    pub plans: Vec<PlanReport>,
    pub notes: Vec<String>,
}

pub struct HostChange<'a> {
    pub plan: HostPlan,
    context: &'a Context,
    work: Work<'a>,
}

enum Work<'a> {
    Drain(Drain<'a>),
    Undrain(Host),
    Reboot(Reboot),
}

/// Plans and verifies the action in every environment that it affects, and changes nothing.
pub async fn stage<'a>(
    context: &'a Context,
    action: HostAction,
    options: &StageOptions,
) -> Result<HostChange<'a>> {
    let (name, site) = match &action {
        HostAction::Drain { host, site }
        | HostAction::Undrain { host, site }
        | HostAction::Reboot { host, site, .. } => (Some(host.as_str()), site),
        HostAction::RebootAll { site, .. } => (None, site),
    };
    let hosts = choose(context, name, site.as_deref()).await?;
    let addresses = hosts.iter().map(|it| it.0.address.to_string()).collect();
    let mut plan = HostPlan { hosts: addresses, ..HostPlan::default() };
    let work = match action {
        HostAction::Drain { .. } => {
            Work::Drain(Drain::stage(context, &hosts[0], options, &mut plan).await?)
        }
        HostAction::Undrain { .. } => Work::Undrain(hosts[0].0.clone()),
        HostAction::Reboot { run, .. } | HostAction::RebootAll { run, .. } => {
            Work::Reboot(Reboot::stage(context, hosts, run, options, &mut plan).await?)
        }
    };
    Ok(HostChange { plan, context, work })
}

impl HostChange<'_> {
    pub async fn run(self, controls: &Controls<'_>) -> Result<()> {
        match self.work {
            Work::Drain(drain) => Box::pin(drain.run(self.context, controls)).await,
            Work::Undrain(it) => {
                drained_hosts::set(self.context, &it.site, it.address, false).await
            }
            Work::Reboot(reboot) => Box::pin(reboot.run(self.context, controls)).await,
        }
    }
}

/// Returns the named host, or all hosts. The list is never empty.
async fn choose(
    context: &Context,
    name: Option<&str>,
    site: Option<&str>,
) -> Result<Vec<(Host, HostRow)>> {
    site.map(|it| context.config.site(it)).transpose()?;
    let mut rows = list_hosts(context).await?;
    rows.retain(|it| site.is_none_or(|site| it.site.as_str() == site));
    if rows.is_empty() {
        return Err(HostError::NoHosts.into());
    }
    if let Some(name) = name {
        let is_named =
            |it: &HostRow| it.name == name || it.address.is_some_and(|it| it.to_string() == name);
        if !rows.iter().any(is_named) {
            return Err(Error::unknown("host", name, rows.iter().map(|it| it.name.as_str())));
        }
        rows.retain(is_named);
        if let [first, second, ..] = &rows[..] {
            let sites = [first.site.clone(), second.site.clone()];
            return Err(HostError::Ambiguous { host: name.into(), sites }.into());
        }
    }
    let with_host = |row: HostRow| match row.address {
        Some(address) => Ok((Host { site: row.site.clone(), address }, row)),
        None => Err(HostError::unreachable(&row).into()),
    };
    rows.into_iter().map(with_host).collect()
}

/// The names of the environments that have an instance on the host.
async fn tenants(context: &Context, host: &Host) -> Result<Vec<String>> {
    let all = snapshot::load_all(context).await?;
    all.refuse_unreadable()?;
    let all = all.readable.iter().map(|it| &it.environment);
    let mut names: Vec<_> =
        all.filter(|it| host.instances(it).next().is_some()).map(|it| it.name.clone()).collect();
    names.sort();
    Ok(names)
}

/// The instances on the host that belong to environments of other stores.
fn foreign_instances(row: &HostRow) -> Option<String> {
    let foreign = row.instances.iter().filter(|it| it.role.is_none());
    let names: Vec<_> = foreign.map(|it| format!("{}/{}", it.environment, it.name)).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

/// Plans what `propose` returns for the environment's current state. A dry run has no lease.
async fn stage_in<'a>(
    context: &'a Context,
    name: &str,
    options: &StageOptions,
    lease: Option<&Lease>,
    propose: impl Fn(&Environment) -> Result<Proposal>,
) -> Result<Change<'a>> {
    let stage = || async {
        let proposal = propose(&context.environment(name).await?)?;
        stage_leased(context, name, Trigger::Proposed(proposal.into()), options, lease).await
    };
    match lease {
        Some(lease) => stage_past_withdrawals(context, lease, &Controls::quiet(), stage).await,
        None => Box::pin(stage()).await,
    }
}
