//! Turns a `Proposal` into a verified plan. Every command, retry and repair is planned here.
//!
//! `plan_change` in `refresh` asks the sites (`connections`) for the `LiveState` and calls
//! `prepare`, which is pure so that simulations can use it too. `prepare` decides what to do
//! about failed instances (`diagnosis`), makes a plan or revalidates a stored one (`review`),
//! applies the `guards`, and runs the verifier. `preflight` then makes the checks that need a site.

mod connections;
mod diagnosis;
mod footprint;
mod guards;
mod planned_drain;
mod preflight;
mod proposal;
mod refresh;
mod renewal;
mod review;

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::lower::{Baseline, SiteFacts, Sites, full_ranges, lower};
use ancor_compiler::name::{InstanceId, RoleName, SiteName, VolumeId};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::planner;
use ancor_compiler::system::{Instance, Observed};
use ancor_compiler::target::Target;
use ancor_compiler::verify::Guarantee;

use super::StaleReason;
use crate::executor::VerifiedPlan;
use crate::state::{Check, Checks, Environment, Verdict};
use crate::{Error, Result};
pub(super) use connections::{Connections, check_name_is_free, connect, remaining_capacity};
pub(crate) use diagnosis::{Repairs, roles_down};
pub(super) use diagnosis::{has_new_config, repairs_everything};
pub(super) use footprint::Footprint;
pub(super) use guards::{is_same_system, started_volumes};
pub(crate) use planned_drain::PlannedDrain;
pub(crate) use proposal::{Proposal, base_revision};
pub(super) use refresh::{Planned, model_after, plan_change};
pub(super) use review::{Reviewed, shows};

/// The state of the real system when a plan is made.
#[derive(Default)]
pub(crate) struct LiveState {
    pub sites: Sites,
    /// The kind of provider that each site has now.
    pub providers: BTreeMap<SiteName, String>,
    /// An instance without a check is assumed to be as the model describes it.
    pub checks: Checks,
    /// How far each replica has replicated, if its master has failed.
    pub positions: BTreeMap<InstanceId, i128>,
    /// Volumes that have held data, and that their site no longer has.
    pub lost_volumes: BTreeSet<VolumeId>,
    /// The roles whose certificates the change should renew.
    pub expiring: BTreeSet<RoleName>,
    /// Whether ancor.yaml names a repository for backups.
    pub takes_backups: bool,
}

impl LiveState {
    /// Invents the sites, for a change that will not run.
    pub fn imaginary(environment: &Environment, proposal: &Proposal) -> Self {
        let sites = proposal.blueprint.sites().into_iter().chain(environment.model.networks.keys());
        Self { sites: SiteFacts::stateless(sites), ..Self::default() }
    }

    fn verdict(&self, instance: &Instance) -> Option<Verdict> {
        self.checks.get(&instance.placement.id).map(|it| it.verdict)
    }

    pub fn is_healthy(&self, instance: &Instance) -> bool {
        instance.failure.is_none() && self.verdict(instance).is_none_or(|it| it == Verdict::Healthy)
    }

    fn unhealthy(&self) -> impl Iterator<Item = (&InstanceId, &Check)> {
        self.checks.iter().filter(|it| it.1.verdict != Verdict::Healthy)
    }
}

/// Like [`prepare`], but it grants each waiver that the change needs. The plan lists them.
pub(crate) fn prepare_with_any_waiver(
    environment: &Environment,
    live: &LiveState,
    proposal: &Proposal,
) -> Result<(Target, VerifiedPlan)> {
    // No waiver is granted in advance, because downtime that only a bound forces must be reported
    // as a conflict.
    let mut waivers = proposal.waivers.clone();
    loop {
        match prepare(environment, live, proposal, &waivers) {
            Err(Error::Plan(error)) if error.is_data_loss() => waivers.data_loss = true,
            Err(Error::Plan(error)) if !error.downtime().is_empty() => {
                waivers.downtime.extend(error.downtime().to_vec())
            }
            prepared => return prepared,
        }
    }
}

fn prepare(
    environment: &Environment,
    live: &LiveState,
    proposal: &Proposal,
    waivers: &Waivers,
) -> Result<(Target, VerifiedPlan)> {
    let mut draft = match &proposal.reviewed {
        Some(reviewed) => review::revalidate(environment, live, proposal, reviewed, waivers)?,
        None => Draft::new(environment.baseline(), live, proposal, waivers)?,
    };
    guards::check(environment, live, &mut draft)?;
    let Draft { target, mut plan, observed } = draft;
    plan.notes.extend(diagnosis::notes(&environment.model, live, &target));
    if proposal.reviewed.is_none() && !plan.steps.is_empty() {
        for (site, range) in full_ranges(&target, &live.sites) {
            plan.notes.push(format!(
                "no address is free in {range} at `{site}`, so an instance must stop before its \
                 replacement can start"
            ));
        }
    }
    match VerifiedPlan::new(&environment.model, &target, plan, observed) {
        Ok(plan) => Ok((target, plan)),
        // Another environment may have taken the capacity that a stored plan needs.
        Err(it) if it.guarantee == Guarantee::Capacity && proposal.reviewed.is_some() => {
            Err(StaleReason::CapacityTaken(it).into())
        }
        Err(violation) => Err(violation.into()),
    }
}

/// A plan that has not been verified yet.
struct Draft {
    target: Target,
    plan: Plan,
    observed: Observed,
}

impl Draft {
    fn new(
        baseline: Baseline,
        live: &LiveState,
        proposal: &Proposal,
        waivers: &Waivers,
    ) -> Result<Self> {
        renewal::where_possible(&live.expiring, |expiring| {
            Self::renewing(baseline, live, proposal, waivers, expiring)
        })
    }

    fn renewing(
        baseline: Baseline,
        live: &LiveState,
        proposal: &Proposal,
        waivers: &Waivers,
        expiring: BTreeSet<RoleName>,
    ) -> Result<Self> {
        let Proposal { blueprint, intent, .. } = proposal;
        let (model, mut waivers) = (baseline.model, waivers.clone());
        let mut observed = Observed { expiring, ..diagnosis::observe(model, live) };
        let lowered = |observed: &Observed| {
            lower(blueprint, Baseline { observed, ..baseline }, &live.sites, intent)
        };
        // What to do about a failed instance depends on whether the change keeps it.
        let mut target = lowered(&observed)?;
        if let Some(repairs) = &proposal.repairs {
            observed.failed = diagnosis::diagnose(model, live, &target, repairs);
        }
        // Damaged data is the usual reason for a failing check here, and only the restore mends that.
        if !target.restores.is_empty() {
            observed
                .failed
                .retain(|id, _| live.checks.get(id).is_some_and(|it| it.verdict.is_dead()));
        }
        if !observed.failed.is_empty() {
            target = lowered(&observed)?;
            waivers.downtime.extend(roles_down(model, blueprint, &target.faults));
        }
        if !waivers.force {
            guards::refuse_to_abandon(model, &target)?;
        }
        let plan = planner::plan(model, &target, &waivers)?;
        Ok(Self { target, plan, observed })
    }
}
