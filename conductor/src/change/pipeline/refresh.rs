//! Plans a change from the live state. A plan shows which instances and volumes it depends on, so
//! this checks those and plans again until the checks find nothing new.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::lower::Intent;
use ancor_compiler::name::{InstanceId, SiteName};
use ancor_compiler::plan::Reason;
use ancor_compiler::system::{Instance, Phase, SystemModel};
use ancor_compiler::target::Target;
use ancor_sites::layout::{Drift, DriftKind};
use futures_util::future::join_all;

use super::connections::{self, Connections};
use super::preflight::Preflight;
use super::{
    Footprint, LiveState, Proposal, prepare, prepare_with_any_waiver, renewal, repairs_everything,
    started_volumes,
};
use crate::executor::VerifiedPlan;
use crate::plan_report::PlanReport;
use crate::runtime::checker::{Checker, TRIES};
use crate::runtime::configurer::{Lifecycle, failover_build};
use crate::runtime::inspector::{self, check_from_drift, is_checkable, with_site_timeout};
use crate::runtime::sites::drift_at;
use crate::state::{Check, Context, Environment, Verdict};
use crate::{Error, Result};

pub(crate) struct Planned {
    pub target: Target,
    pub plan: VerifiedPlan,
    pub live: LiveState,
}

/// Plans and verifies a proposal. A site that does not answer moves to `connections.unreachable`.
pub(crate) async fn plan_change(
    context: &Context,
    environment: &Environment,
    connections: &mut Connections,
    proposal: &Proposal,
) -> Result<Planned> {
    let started = std::time::Instant::now();
    let sites = connections::site_facts(context, environment, connections, proposal).await?;
    let live = LiveState {
        sites,
        providers: connections.kinds(&context.config),
        checks: proposal.checks.clone().unwrap_or_default(),
        expiring: renewal::due(environment, proposal),
        takes_backups: context.config.backups.is_some(),
        ..LiveState::default()
    };
    let checker = inspector::build_checker(context, environment, &connections.providers).await;
    let mut refresh =
        Refresh { environment, connections, proposal, checker, live, drift: BTreeMap::new() };
    refresh.check_requested_roles().await;
    let (target, mut plan) = loop {
        refresh.ask_positions().await;
        let prepared = prepare(environment, &refresh.live, proposal, &proposal.waivers);
        let (target, plan) = prepared.map_err(|error| refresh.explain(error))?;
        let mut footprint = Footprint::default();
        footprint.add(&environment.model, &target, &plan);
        connections.refuse_if_needed(&footprint, &plan)?;
        let found_unhealthy = refresh.check(|it| footprint.covers(it)).await;
        if !(refresh.look_for_volumes(&target, &plan).await | found_unhealthy) {
            break (target, plan);
        }
    };
    let live = refresh.live;
    let preflight = Preflight { context, environment, connections, target: &target, plan: &plan };
    let notes = preflight.run(proposal).await?;
    plan.add_notes(notes);
    if proposal.reviewed.is_some() {
        plan.add_notes(renewal::missed_by_stored_plan(environment, &live.expiring));
    }
    let (steps, seconds) = (plan.steps.len(), started.elapsed().as_secs_f64());
    tracing::debug!(environment = environment.name, steps, seconds, "change planned");
    Ok(Planned { target, plan, live })
}

/// Predicts the model after a proposal, as if every instance were healthy. Returns `None` if there
/// is no such plan, which [`plan_change`] then explains.
pub(crate) async fn model_after(
    context: &Context,
    environment: &Environment,
    connections: &mut Connections,
    proposal: &Proposal,
) -> Result<Option<SystemModel>> {
    let sites = connections::site_facts(context, environment, connections, proposal).await?;
    let providers = connections.kinds(&context.config);
    let live = LiveState { sites, providers, ..LiveState::default() };
    let planned = prepare_with_any_waiver(environment, &live, proposal).ok();
    Ok(planned.map(|(target, plan)| environment.model.after(&target, &plan)))
}

struct Refresh<'a> {
    environment: &'a Environment,
    connections: &'a Connections,
    proposal: &'a Proposal,
    checker: Checker,
    live: LiveState,
    /// The answer of each site that has been asked for its drift.
    drift: BTreeMap<SiteName, Result<Vec<Drift>, String>>,
}

impl Refresh<'_> {
    /// Checks the roles that the request is about. The first plan needs their true state, because
    /// that plan decides what else is checked.
    async fn check_requested_roles(&mut self) {
        let Proposal { intent, reviewed, repairs, blueprint, .. } = self.proposal;
        let model = &self.environment.model;
        let latest = self.environment.latest();
        let resumes_full_repair = repairs.as_ref().is_some_and(|it| it.are_requested)
            || latest.is_some_and(|it| repairs_everything(it.target.purpose));
        let named: Vec<&InstanceId> = match (intent, reviewed) {
            (_, Some(it)) => it.pending.revision.target.faults.failed.keys().collect(),
            (
                Intent::Apply | Intent::Rollback | Intent::RotateSecrets(_) | Intent::Restore(_),
                _,
            ) => model.instances.keys().collect(),
            (Intent::Resume, _) if resumes_full_repair => model.instances.keys().collect(),
            (Intent::Remove(id), _) => vec![id],
            (
                Intent::Replace(ids)
                | Intent::Rotate(ids)
                | Intent::Restart(ids)
                | Intent::Suspend(ids),
                _,
            ) => ids.iter().collect(),
            (Intent::Converge { reruns, restarts }, _) => reruns.iter().chain(restarts).collect(),
            (Intent::Retry(ids), _) => {
                let failed = model.instances.iter().filter(|it| it.1.failure.is_some());
                failed.map(|it| it.0).chain(ids).chain(&self.proposal.suspects).collect()
            }
            _ => Vec::new(),
        };
        let named = named.into_iter().filter_map(|id| model.instances.get(id));
        let mut roles: BTreeSet<_> = named.map(|it| &it.placement.role).collect();
        if let Intent::Scale(role, _) = intent {
            roles.insert(role);
        } else {
            let masters = roles.iter().filter_map(|it| blueprint.roles.get(*it));
            roles.extend(masters.filter_map(|it| it.failover.as_ref()).collect::<Vec<_>>());
        }
        self.check(|it| roles.contains(&it.placement.role)).await;
    }

    /// Checks the chosen instances that have no check yet. Returns true if any is not healthy.
    async fn check(&mut self, is_chosen: impl Fn(&Instance) -> bool) -> bool {
        if self.proposal.checks.is_some() {
            return false;
        }
        let model = &self.environment.model;
        let is_due = |it: &&Instance| {
            is_checkable(it, false)
                && is_chosen(it)
                && !self.live.checks.contains_key(&it.placement.id)
        };
        let due: Vec<_> = model.instances.values().filter(is_due).collect();
        let mut checks = self.checker.check_all(model, due.iter().copied(), TRIES).await;
        for it in due {
            let (Some(check), site) = (checks.get_mut(&it.placement.id), &it.placement.site) else {
                continue;
            };
            let build = model.build_of(it);
            let is_immutable = build.method.is_immutable();
            let needs_site = match check.verdict {
                Verdict::Healthy => is_immutable,
                Verdict::Gone | Verdict::Unreachable => true,
                _ => !it.placement.volumes.is_empty(),
            };
            let provider = self.connections.providers.get(site).filter(|_| needs_site);
            let Some(provider) = provider else { continue };
            let from_site = match self.ask(site).await {
                Ok(drift) => check_from_drift((it, build), check, drift, provider.can_power_on()),
                Err(why) => (is_immutable || check.verdict == Verdict::Gone)
                    .then(|| Check::new(Verdict::Unreachable, why)),
            };
            from_site.into_iter().for_each(|it| *check = it);
        }
        let found_unhealthy = checks.values().any(|it| it.verdict != Verdict::Healthy);
        self.live.checks.extend(checks);
        found_unhealthy
    }

    /// Looks for the volumes that the plan mounts. Returns true if it finds another one missing.
    async fn look_for_volumes(&mut self, target: &Target, plan: &VerifiedPlan) -> bool {
        let (volumes, known) = (&self.environment.model.volumes, self.live.lost_volumes.len());
        let started = started_volumes(target, plan).into_keys().filter_map(|id| volumes.get(id));
        for site in started.filter(|it| it.has_data).map(|it| &it.site).collect::<BTreeSet<_>>() {
            let _ = self.ask(site).await;
        }
        self.live.lost_volumes.len() > known
    }

    async fn ask(&mut self, site: &SiteName) -> &Result<Vec<Drift>, String> {
        if !self.drift.contains_key(site) {
            let answer = match self.connections.providers.get(site) {
                Some(provider) => {
                    with_site_timeout(drift_at(self.environment, site, &**provider)).await
                }
                None => Ok(Vec::new()),
            };
            let missing = answer.iter().flatten().filter(|it| it.kind == DriftKind::Missing);
            let volumes = &self.environment.model.volumes;
            let lost = missing.filter_map(|it| volumes.get_key_value(it.subject.as_str()));
            self.live.lost_volumes.extend(lost.filter(|it| it.1.has_data).map(|it| it.0.clone()));
            self.drift.insert(site.clone(), answer);
        }
        &self.drift[site]
    }

    /// Asks the replicas of a failed master how far they have replicated. The furthest must be
    /// promoted, because the master can no longer bring a replica up to date.
    async fn ask_positions(&mut self) {
        let Proposal { blueprint, intent, waivers, .. } = self.proposal;
        let model = &self.environment.model;
        let may_have_failed = |it: &Instance| {
            let id = &it.placement.id;
            waivers.force
                || it.failure.is_some()
                || self.live.checks.get(id).is_some_and(|it| it.verdict == Verdict::Gone)
                || matches!(intent, Intent::Repair(faults) if faults.failed.contains_key(id))
        };
        let masters = model.instances.values().filter(|it| may_have_failed(it));
        let masters = masters.filter_map(|it| blueprint.roles.get(&it.placement.role));
        let masters: BTreeMap<_, _> =
            masters.filter_map(|it| Some((it.failover.as_ref()?, it))).collect();
        let instances = model.instances.values();
        let replicas = instances.filter(|it| it.phase == Phase::Ready && it.promoted_to.is_none());
        let unknown = replicas.filter(|it| !self.live.positions.contains_key(&it.placement.id));
        let asked = unknown.filter_map(|it| {
            let master = masters.get(&it.placement.role)?;
            let provider = self.connections.providers.get(&it.placement.site)?;
            let lifecycle = Lifecycle {
                build: failover_build([model.build_of(it)], vec![&master.build]).into(),
                reason: Reason::Replace,
                ..Lifecycle::new(&**provider, model, it)
            };
            Some(async move { Some((it.placement.id.clone(), lifecycle.position().await.ok()?)) })
        });
        let answers = join_all(asked.collect::<Vec<_>>()).await;
        self.live.positions.extend(answers.into_iter().flatten());
    }

    /// Adds to a refusal the plan that a waiver would allow, or its place in the spec.
    fn explain(&self, error: Error) -> Error {
        let Self { environment, proposal, live, .. } = self;
        let error = match error {
            Error::Plan(error) => error,
            error => return self.connections.explain(error),
        };
        let can_be_waived = !error.downtime().is_empty() || error.is_data_loss();
        if can_be_waived
            && let Ok((target, plan)) = prepare_with_any_waiver(environment, live, proposal)
        {
            let mut plan = PlanReport::new(&environment.name, &environment.model, &target, &plan);
            (plan.site, plan.waivers) = (proposal.site.clone(), proposal.waivers.clone());
            return Error::NeedsWaiver { why: error.into(), plan: plan.into() };
        }
        let spec = proposal.spec_source.as_ref().and_then(|it| it.check().spec);
        Error::at_spec(error, spec.as_ref())
    }
}
