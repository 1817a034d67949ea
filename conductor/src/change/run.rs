//! Runs a change: prepares the sites, executes the plan, and plans again when that is needed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::pin::pin;
use std::sync::Arc;

use ancor_compiler::name::InstanceId;
use ancor_compiler::requirement::Method;
use ancor_compiler::target::{Placement, Purpose, Target};
use ancor_sites::provider::Providers;
use ancor_store::{Lease, Write};
use tokio::time::timeout;
use tracing::{Instrument, Span, debug, info_span};

use super::pipeline::Footprint;
use super::retry::CONTINUES;
use super::{Change, ChangeError, Retries};
use crate::event::Event;
use crate::executor::{self, Controls, Effects, MAX_WITHDRAWAL_DELAY, Outcome, Withdrawal};
use crate::runtime::backups::StepBackups;
use crate::runtime::{agents, inspector, sites};
use crate::state::environment::PENDING;
use crate::state::{Checks, Context, Environment, Redactor, Vault, history, notes, secrets};
use crate::{Error, Result};

impl Change<'_> {
    /// Runs the change to its end, or until it fails. A later `Request::Commit` resumes it.
    pub async fn run(mut self, controls: &Controls<'_>) -> Result<()> {
        let lease = self.take_lease()?;
        if let Some(manual_repair) = self.manual_repair.take() {
            return Box::pin(manual_repair.run(self, &lease, controls)).await;
        }
        let outcome = self.run_under(&lease, controls).await;
        Box::pin(self.roll_back_if_asked(outcome, &lease, controls)).await
    }

    pub(super) async fn run_under(&mut self, lease: &Lease, controls: &Controls<'_>) -> Result<()> {
        let span = self.span();
        let result = Box::pin(self.run_in_span(lease, controls)).instrument(span.clone()).await;
        // The error's text is not logged, because it can quote a hook's output.
        let outcome = match &result {
            Ok(()) => "succeeded",
            Err(Error::Unfinished { .. }) => "unfinished",
            Err(Error::Unhealthy(_)) => "unhealthy",
            Err(_) => "failed",
        };
        span.in_scope(|| debug!(outcome, "change ended"));
        result
    }

    pub(super) fn span(&self) -> Span {
        let (environment, purpose) = (&self.environment.name, self.revision.target.purpose);
        info_span!("change", environment, ?purpose)
    }

    async fn run_in_span(&mut self, lease: &Lease, controls: &Controls<'_>) -> Result<()> {
        if !self.is_accepted {
            self.context.check_store(&self.environment.name).await?;
        }
        for provider in self.connections.providers.values() {
            provider.respawn().await;
        }
        let outcome = self.run_to_end(lease, controls).await;
        // A rollback may follow, and need the repository.
        self.abandon_backups(controls).await;
        if outcome.is_ok() && self.revision.target.purpose != Purpose::Teardown {
            self.upgrade_agents(controls).await?;
        }
        outcome
    }

    /// This comes last, so that an instance which does not answer delays no step.
    async fn upgrade_agents(&self, controls: &Controls<'_>) -> Result<()> {
        let answers = |id: &InstanceId| !self.plan.observed().unreachable.contains(id);
        let providers = &self.connections.providers;
        let left = agents::upgrade_all(self.context, &self.environment, providers, answers).await?;
        if !left.is_empty() {
            let names = left.join(", ");
            let text = format!(
                "The agent could not be upgraded on {names}, so nothing restarts a service there. \
                 The next change tries again."
            );
            progress(controls, &text);
        }
        Ok(())
    }

    async fn run_to_end(&mut self, lease: &Lease, controls: &Controls<'_>) -> Result<()> {
        if self.is_accepted {
            self.run_accepted(lease, controls).await
        } else if self.is_no_op() {
            // A cloud's firewall rules and jump host depend on ancor.yaml, and may have drifted.
            let addresses = lease.deadline.clone().during(self.reserve()).await?;
            let mut batch = self.record_reserved(addresses)?;
            lease.deadline.clone().during(self.release_unused()).await?;
            batch.extend(self.forget_released()?);
            batch.extend(self.supersedes_pending.then_some(Write::DeleteKind(PENDING)));
            self.context.store.write(lease, batch).await?;
            self.report_what_is_down()
        } else {
            self.environment.run = None;
            Box::pin(self.run_plans(lease, controls)).await
        }
    }

    /// Runs the plan, and plans again as often as needed, until the change is committed or fails.
    pub(super) async fn run_plans(&mut self, lease: &Lease, controls: &Controls<'_>) -> Result<()> {
        let store = self.context.store();
        let (mut retries, asked_for) = (Retries::of(self), history::counts(&self.plan));
        let (mut has_begun, mut footprint) = (self.is_accepted, Footprint::default());
        let mut is_first = true;
        let mut unhealthy = loop {
            footprint.add(&self.environment.model, &self.revision.target, &self.plan);
            let known = self.known_failures();
            let overdue =
                Some(&known).filter(|_| std::mem::take(&mut is_first) && !self.is_reviewed);
            let withdrawn =
                self.set_up(lease, std::mem::take(&mut has_begun), overdue, controls).await?;
            let mut outcome = Outcome::default();
            outcome.is_obsolete = !withdrawn.is_empty() || !retries.withdrawn.is_empty();
            let is_new_failure = |id: &InstanceId| {
                !known.contains(id) && !self.plan.observed().unhealthy.contains(id)
            };
            outcome.unhealthy.extend(withdrawn.into_iter().filter(|it| is_new_failure(&it.0)));
            outcome.unhealthy.extend(std::mem::take(&mut retries.withdrawn));
            let effects = self.effects_for_plan().await?;
            if !outcome.is_obsolete {
                let (environment, plan) = (&mut self.environment, &self.plan);
                outcome =
                    executor::execute(store, lease, environment, plan, &effects, controls).await?;
                let logs = std::mem::take(&mut outcome.logs);
                self.context.notes(&self.environment.name).keep_logs(logs).await?;
            }
            if outcome.is_obsolete && outcome.unhealthy.is_empty() && outcome.has_no_failure() {
                if controls.is_halted() {
                    return Err(Error::Unfinished { failures: Vec::new() });
                }
                progress(controls, CONTINUES);
                let rest = self.again(BTreeSet::new());
                self.plan_again("withdrawal", rest, &mut retries, lease, controls).await?;
                continue;
            }
            let is_outdated = self.environment.model.instances.values().any(|it| it.is_outdated);
            if is_outdated && (outcome.is_done || outcome.awaits_outputs) {
                // This cannot repeat for ever, because outputs cross no cycle of imports.
                progress(controls, "Outputs have changed. Reconfiguring their importers.");
                let rest = self.again(BTreeSet::new());
                self.plan_again("new outputs", rest, &mut retries, lease, controls).await?;
                continue;
            }
            self.check_afterwards(&mut outcome, &footprint, &effects, lease, controls).await?;
            if outcome.is_done && outcome.unhealthy.is_empty() {
                break outcome.unhealthy;
            }
            self.report_rollout_failures(&mut outcome, controls);
            self.require_repairs(&outcome, &footprint);
            if self.plan_after_failure(&outcome, &mut retries, lease, controls).await {
                continue;
            }
            // The change is committed if every unhealthy instance still runs what it ran before.
            if outcome.is_done && !outcome.unhealthy.keys().any(|id| self.runs_new_version(id)) {
                break outcome.unhealthy;
            }
            if !outcome.unhealthy.is_empty() {
                let mut withdrawal = Withdrawal::new(store, lease, &effects, controls);
                withdrawal.run(&mut self.environment, &mut outcome.unhealthy).await?;
            }
            return Err(Error::Unfinished { failures: outcome.into_failures() });
        };
        // The change stays unfinished until its host has rebooted, so any later commit completes it.
        if !self.revision.target.suspended.is_empty() {
            return self.fail_if_down(&unhealthy);
        }
        let is_removal = self.revision.target.purpose == Purpose::Teardown;
        let left = Some(&self.environment.model).filter(|_| !is_removal);
        self.context.notes(&self.environment.name).prune(left).await?;
        let ((), withdrawn) =
            self.withdrawing_during(lease, controls, self.release_unused()).await?;
        self.reload_after(&withdrawn).await?;
        let instances = &self.environment.model.instances;
        let is_covered = |id: &InstanceId| instances.get(id).is_some_and(|it| footprint.covers(it));
        unhealthy.extend(withdrawn.into_iter().filter(|it| is_covered(&it.0)));
        let mut batch = self.forget_released()?;
        batch.extend(self.commit_writes(asked_for).await?);
        store.write(lease, batch).await?;
        self.finish_backups(controls).await?;
        self.fail_if_down(&unhealthy)
    }

    fn known_failures(&self) -> BTreeSet<InstanceId> {
        let failed = self.environment.model.instances.iter().filter(|it| it.1.failure.is_some());
        failed.map(|it| it.0).chain(self.revision.target.faults.failed.keys()).cloned().collect()
    }

    /// Does the work that precedes a plan's first step, and returns the instances that were
    /// withdrawn meanwhile. If building images is slow, the `overdue` instances are withdrawn too.
    async fn set_up(
        &mut self,
        lease: &Lease,
        has_begun: bool,
        overdue: Option<&BTreeSet<InstanceId>>,
        controls: &Controls<'_>,
    ) -> Result<Checks> {
        let preparing = async {
            let mut preparing = pin!(self.prepare(controls));
            if let Some(overdue) = overdue.filter(|it| !it.is_empty()) {
                if let Ok(prepared) = timeout(MAX_WITHDRAWAL_DELAY, &mut preparing).await {
                    return prepared;
                }
                self.context.notes(&self.environment.name).set(notes::WITHDRAW, overdue).await?;
            }
            preparing.await
        };
        let (backups, mut withdrawn) = self.withdrawing_during(lease, controls, preparing).await?;
        self.takes_backups |=
            !self.revision.target.backups.is_empty() || !self.backups_first.is_empty();
        (self.backups, self.backups_first) = (backups, Vec::new());
        self.reload_after(&withdrawn).await?;
        if !has_begun {
            self.begin(lease).await?;
        }
        self.rename_backups().await?;
        let reserving = async {
            let addresses = self.reserve().await?;
            self.wake().await;
            Ok(addresses)
        };
        let (addresses, more) = self.withdrawing_during(lease, controls, reserving).await?;
        self.reload_after(&more).await?;
        withdrawn.extend(more);
        let batch = self.record_reserved(addresses)?;
        if !batch.is_empty() {
            self.context.store.write(lease, batch).await?;
        }
        Ok(withdrawn)
    }

    async fn effects_for_plan(&self) -> Result<Effects> {
        let mut images = BTreeMap::new();
        for provider in self.creators().collect::<Vec<_>>() {
            images.extend(provider.images().await);
        }
        let Self { context, environment, connections, revision, vault, plan, .. } = self;
        if let Some(backups) = &self.backups {
            backups.expect(environment, &revision.target, self.backup_reason()).await;
        }
        let effects =
            build_effects(context, environment, &revision.target, &connections.providers, vault);
        Ok(Effects {
            images,
            force: plan.waivers.force,
            promotion_candidates: plan.observed().positions.keys().cloned().collect(),
            aborts_ready_checks: revision.cause.is_some(),
            is_reviewed: self.is_reviewed,
            backups: self.backups.clone(),
            ..effects.await?
        })
    }

    /// Prepares the sites and the backups.
    async fn prepare(&self, controls: &Controls<'_>) -> Result<Option<Arc<StepBackups>>> {
        let mut halt = controls.halt.clone();
        let report = &|text: &str| progress(controls, text);
        let roles = &self.revision.target.blueprint.roles;
        let is_agent =
            |it: &&Placement| matches!(roles[&it.role].build.method, Method::Agent { .. });
        for site in self.created().filter(is_agent).map(|it| &it.site).collect::<BTreeSet<_>>() {
            sites::connect_master(self.context, site)?.check().await?;
        }
        let mut created: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.created().for_each(|it| created.entry(&it.site).or_default().push(it));
        for (site, created) in created {
            let Some(provider) = self.connections.providers.get(site) else { continue };
            tokio::select! {
                prepared = provider.prepare(&self.revision.target, &created, report) => prepared?,
                Ok(_) = halt.wait_for(|halt| *halt) => {
                    return Err(ChangeError::HaltedBeforeFirstStep.into());
                }
            }
        }
        tokio::select! {
            biased;
            backups = Box::pin(self.prepare_backups(controls)) => backups,
            Ok(_) = halt.wait_for(|halt| *halt) => Err(ChangeError::HaltedBeforeFirstStep.into()),
        }
    }

    /// Starts the machines of the failed instances that the plan repairs. Errors are ignored here,
    /// because a machine that does not start fails its first step.
    async fn wake(&self) {
        let instances = &self.environment.model.instances;
        let has_failed = |id| instances.get(id).is_some_and(|it| it.failure.is_some());
        let failed = self.revision.target.instances.iter().filter(|it| has_failed(&it.id));
        let waking =
            failed.filter_map(|it| Some(self.connections.providers.get(&it.site)?.power_on(it)));
        futures_util::future::join_all(Vec::from_iter(waking)).await;
    }
}

/// Gathers what the steps need. The environment's model must already have adopted `target`.
pub(super) async fn build_effects(
    context: &Context,
    environment: &Environment,
    target: &Target,
    providers: &Providers,
    vault: &Vault,
) -> Result<Effects> {
    let mut members: HashMap<_, Vec<_>> = HashMap::new();
    for (id, it) in &environment.model.instances {
        members.entry(it.placement.role.clone()).or_default().push(id.clone());
    }
    let mut files = HashMap::new();
    // A leaving instance is reconfigured from the files that it was created with.
    for digest in environment.model.builds.values().filter_map(|it| it.options.files.as_ref()) {
        if !files.contains_key(digest) {
            let bundle = environment.load_files(context.store(), digest).await?;
            files.insert(digest.clone(), Arc::new(bundle));
        }
    }
    let redactor = secrets::build_redactor(context, environment).await;
    Ok(Effects {
        store: context.store.clone(),
        images: BTreeMap::new(),
        members,
        target: target.clone(),
        providers: providers.clone(),
        masters: sites::connect_masters(context, &environment.model),
        files,
        vault: vault.clone(),
        redactor: redactor.unwrap_or(Redactor::Everything),
        checker: inspector::build_checker(context, environment, providers).await,
        promotion_candidates: BTreeSet::new(),
        force: false,
        aborts_ready_checks: false,
        is_reviewed: false,
        backups: None,
    })
}

pub(super) fn progress(controls: &Controls<'_>, text: &str) {
    (controls.observer)(Event::Preparing(text));
}
