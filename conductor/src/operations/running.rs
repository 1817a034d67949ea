//! Carrying a change out: its plan, the plans that follow a failure, and the check at its end.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use ancor_compiler::name::InstanceId;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::Instance;
use ancor_compiler::target::{Placement, Purpose, Target};
use futures_util::FutureExt;

use super::pipeline::{Reliance, repairs_everything};
use super::retry::Retries;
use super::{Change, Conductor, can_be_judged};
use crate::checker::TRIES;
use crate::environment::Environment;
use crate::event::Event;
use crate::executor::{self, Controls, Effects, Outcome, Withdrawal};
use crate::health::{Check, Checks, Verdict};
use crate::provider::Providers;
use crate::redactor::Redactor;
use crate::store::Lease;
use crate::supervisor::slot_of;
use crate::vault::Vault;
use crate::{Error, Result, history, notes};

/// An importer may need some seconds to reconnect to what the last steps have restarted.
const FINAL_TRIES: u32 = 10;
const MOST_NAMED: usize = 5;

impl Change<'_> {
    pub(super) async fn carry_out(&mut self, lease: &Lease, controls: &Controls<'_>) -> Result<()> {
        let store = self.conductor.store();
        let (mut retries, asked_for) = (Retries::of(self), history::counts(&self.plan));
        let (mut has_begun, mut reliance) = (self.is_accepted, Reliance::default());
        let mut unhealthy = loop {
            reliance.add(&self.environment.model, &self.revision.target, &self.plan);
            let withdrawn = self.set_up(lease, std::mem::take(&mut has_begun), controls).await?;
            let (is_void, mut outcome) = (!withdrawn.is_empty(), Outcome::default());
            let is_news =
                |it: &(InstanceId, Check)| !self.plan.observed().unhealthy.contains(&it.0);
            outcome.unhealthy.extend(withdrawn.into_iter().filter(is_news));
            outcome.unhealthy.extend(std::mem::take(&mut retries.withdrawn));
            if is_void && outcome.unhealthy.is_empty() {
                self.plan_after_withdrawal(&mut retries, lease, controls).await?;
                continue;
            }
            let effects = self.own_effects().await?;
            if outcome.unhealthy.is_empty() {
                let (environment, plan) = (&mut self.environment, &self.plan);
                outcome =
                    executor::execute(store, lease, environment, plan, &effects, controls).await?;
            }
            if outcome.is_done && self.environment.model.instances.values().any(|it| it.is_outdated)
            {
                self.pass_outputs_on(&mut retries, lease, controls).await?;
                continue;
            }
            self.check_afterwards(&mut outcome, &reliance, &effects, lease, controls).await?;
            if outcome.is_done && outcome.unhealthy.is_empty() {
                break outcome.unhealthy;
            }
            self.report_failed_trials(&mut outcome, controls);
            self.take_on_repairs(&outcome, &reliance);
            if self.plan_around(&outcome, &mut retries, lease, controls).await {
                continue;
            }
            // The change is not to blame for an instance that runs what ran before it.
            if outcome.is_done && !outcome.unhealthy.keys().any(|id| self.is_on_trial(id)) {
                break outcome.unhealthy;
            }
            if !outcome.unhealthy.is_empty() {
                let mut withdrawal = Withdrawal::new(store, lease, &effects, controls);
                withdrawal.run(&mut self.environment, &mut outcome.unhealthy).await?;
            }
            return Err(Error::Unfinished { failures: outcome.into_failures() });
        };
        let is_removal = self.revision.target.purpose == Purpose::Teardown;
        let left = Some(&self.environment.model).filter(|_| !is_removal);
        notes::prune(store, &self.environment.name, left).await?;
        let ((), withdrawn) = self.withdrawing_during(lease, controls, self.tidy()).await?;
        self.take_in(&withdrawn).await?;
        let instances = &self.environment.model.instances;
        let is_covered = |id: &InstanceId| instances.get(id).is_some_and(|it| reliance.covers(it));
        unhealthy.extend(withdrawn.into_iter().filter(|it| is_covered(&it.0)));
        let mut batch = self.forget_released()?;
        batch.extend(self.conclude(asked_for).await?);
        store.write(lease, batch).await?;
        self.fail_if_down(&unhealthy)
    }

    /// Does all that comes before a plan's first step. Returns the instances that have been withdrawn meanwhile.
    async fn set_up(
        &mut self,
        lease: &Lease,
        has_begun: bool,
        controls: &Controls<'_>,
    ) -> Result<Checks> {
        let ((), mut withdrawn) =
            self.withdrawing_during(lease, controls, self.prepare(controls)).await?;
        self.take_in(&withdrawn).await?;
        if !has_begun {
            self.begin(lease).await?;
        }
        let reserving = async {
            let addresses = self.reserve().await?;
            self.wake().await.map(|()| addresses)
        };
        let (addresses, more) = self.withdrawing_during(lease, controls, reserving).await?;
        self.take_in(&more).await?;
        withdrawn.extend(more);
        let batch = self.note_reserved(addresses)?;
        if !batch.is_empty() {
            self.conductor.store.write(lease, batch).await?;
        }
        Ok(withdrawn)
    }

    async fn own_effects(&self) -> Result<Effects> {
        let mut images = BTreeMap::new();
        for provider in self.creators().collect::<Vec<_>>() {
            images.extend(provider.images().await);
        }
        let Self { environment, connections, revision, vault, plan, .. } = self;
        let effects =
            self.conductor.effects(environment, &revision.target, &connections.providers, vault);
        Ok(Effects {
            images,
            force: plan.waivers.force,
            rivals: plan.observed().positions.keys().cloned().collect(),
            gives_way: revision.cause.is_some(),
            ..effects.await?
        })
    }

    async fn prepare(&self, controls: &Controls<'_>) -> Result<()> {
        let mut halt = controls.halt.clone();
        let roles = &self.revision.target.blueprint.roles;
        let is_agent =
            |it: &&Placement| matches!(roles[&it.role].build.method, Method::Agent { .. });
        for site in self.created().filter(is_agent).map(|it| &it.site).collect::<BTreeSet<_>>() {
            self.conductor.master(site)?.check().await?;
        }
        for provider in self.creators().collect::<Vec<_>>() {
            tokio::select! {
                prepared = provider.prepare(&self.revision.target, controls.observer) => prepared?,
                Ok(_) = halt.wait_for(|halt| *halt) => {
                    return Err(Error::Refused("stopped before the first step".into()));
                }
            }
        }
        Ok(())
    }

    /// Starts the machines of the failed instances that are to join again. One that does not start
    /// fails its own first step.
    async fn wake(&self) -> Result<()> {
        let instances = &self.environment.model.instances;
        for it in &self.revision.target.instances {
            let has_failed = instances.get(&it.id).is_some_and(|it| it.failure.is_some());
            if let Some(provider) = self.connections.providers.get(&it.site).filter(|_| has_failed)
            {
                let _ = provider.wake(it).await;
            }
        }
        Ok(())
    }

    /// Adds to an outcome the instances that are not healthy now: after a whole plan, of those that it
    /// touched or relied on, and otherwise, of those in service whose step has failed.
    async fn check_afterwards(
        &mut self,
        outcome: &mut Outcome,
        reliance: &Reliance,
        effects: &Effects,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        if self.repairs.is_none() {
            return Ok(());
        }
        // A withdrawal may restart instances under the checks, which are then made again.
        let checks = loop {
            let checking = self.final_checks(outcome, reliance, effects).map(Ok);
            let (checks, withdrawn) = self.withdrawing_during(lease, controls, checking).await?;
            if withdrawn.is_empty() {
                break checks;
            }
            self.take_in(&withdrawn).await?;
            outcome.unhealthy.extend(withdrawn);
        };

        let (model, known) = (&self.environment.model, &self.plan.observed().unhealthy);
        let is_wholesale = repairs_everything(self.revision.target.purpose);
        let healthy = checks.iter().filter(|it| it.1.verdict == Verdict::Healthy);
        let serving: BTreeSet<_> =
            healthy.map(|it| &model.instances[it.0].placement.role).collect();
        for (id, check) in checks.iter().filter(|it| it.1.verdict != Verdict::Healthy) {
            let it = &model.instances[id];
            let is_unreachable = check.verdict == Verdict::Unreachable;
            // The plan knew of it and left it alone, and counted on other members or on none.
            let is_set_aside = known.contains(id)
                && !reliance.touches(it)
                && (is_unreachable || !is_wholesale)
                && (serving.contains(&it.placement.role)
                    || !reliance.covers(it) && !reliance.is_empty());
            if !outcome.is_done && !is_unreachable {
                outcome.unhealthy.insert(id.clone(), check.clone());
            } else if outcome.is_done && !is_set_aside {
                let failure = outcome.add_unhealthy(
                    it,
                    check,
                    self.plan.steps.len().saturating_sub(1),
                    "at the end of the change",
                );
                (controls.observer)(Event::Failed(failure));
            }
        }
        Ok(())
    }

    async fn final_checks(
        &self,
        outcome: &Outcome,
        reliance: &Reliance,
        effects: &Effects,
    ) -> Checks {
        let (model, known) = (&self.environment.model, &self.plan.observed().unhealthy);
        let failed =
            outcome.failures.iter().filter_map(|it| self.plan.steps[it.step.id].action.instance());
        let failed: BTreeSet<_> = failed.collect();
        let is_wholesale = repairs_everything(self.revision.target.purpose);
        let is_due = |it: &&Instance| match outcome.is_done {
            _ if !it.is_in_service() || !can_be_judged(it, false) => false,
            true => reliance.covers(it) || is_wholesale && known.contains(&it.placement.id),
            false => failed.contains(&it.placement.id),
        };
        let (due, tries) = (
            model.instances.values().filter(is_due),
            if outcome.is_done { FINAL_TRIES } else { TRIES },
        );
        let (doubted, others): (Vec<_>, Vec<_>) =
            due.partition(|it| known.contains(&it.placement.id) && !reliance.touches(it));
        let (mut checks, more) = tokio::join!(
            effects.checker.check_all(model, others, tries),
            effects.checker.check_all(model, doubted, TRIES)
        );
        checks.extend(more);
        checks
    }

    /// An instance that the supervisor has found failed is the change's own failure if it runs what the change rolls out.
    fn report_failed_trials(&self, outcome: &mut Outcome, controls: &Controls<'_>) {
        let found = outcome.unhealthy.iter().filter(|_| outcome.has_no_failure());
        let trials: Checks = found
            .filter(|it| self.is_on_trial(it.0))
            .map(|(id, it)| (id.clone(), it.clone()))
            .collect();
        for (id, check) in &trials {
            let (it, last) =
                (&self.environment.model.instances[id], self.plan.steps.len().saturating_sub(1));
            let failure = outcome.add_unhealthy(it, check, last, "during the change");
            (controls.observer)(Event::Failed(failure));
        }
    }

    /// Status 0 promises that what a change has touched or relied on is healthy, so the change must repair that.
    fn take_on_repairs(&mut self, outcome: &Outcome, reliance: &Reliance) {
        let instances = &self.environment.model.instances;
        let failed = outcome.unhealthy.keys().filter_map(|id| instances.get(id));
        if let Some(repairs) = &mut self.repairs {
            repairs.owed.extend(failed.filter(|it| reliance.covers(it)).map(slot_of));
        }
    }

    /// Whether an instance has code or data that no finished change has given its role.
    pub(super) fn is_on_trial(&self, id: &InstanceId) -> bool {
        let model = &self.environment.model;
        let Some(it) = model.instances.get(id) else { return false };
        let proven = self.environment.committed.as_ref().map(|it| &it.target.blueprint.roles);
        proven.and_then(|roles| roles.get(&it.placement.role)).is_none_or(|role| {
            !model.build_of(it).serves_as(&role.build)
                || it.published.as_ref().is_some_and(|it| model.wirings[&it.wiring] != role.wiring)
        })
    }

    /// For a change with no steps, whose plan has just been made from checks.
    pub(super) fn report_what_is_down(&self) -> Result<()> {
        let is_wholesale = repairs_everything(self.revision.target.purpose);
        let known = self.plan.observed().unhealthy.iter().filter(|_| is_wholesale);
        let down = known
            .map(|id| (id.clone(), Check::new(Verdict::Failing, "it does not pass its check")));
        self.fail_if_down(&down.collect())
    }

    /// Fails if a change that has ended leaves an instance down that it answers for.
    fn fail_if_down(&self, unhealthy: &Checks) -> Result<()> {
        let purpose = self.revision.target.purpose;
        let answers_for =
            |instance| self.repairs.as_ref().is_some_and(|it| it.answers_for(instance, purpose));
        let instances = self.environment.model.by_role().into_values().flatten();
        let down = instances.filter_map(|it| {
            let why = unhealthy.get(&it.placement.id).map(|it| &it.detail);
            let why = it.failure.as_ref().filter(|_| answers_for(it)).or(why)?;
            Some(format!("\n  {} is not healthy: {why}", it.placement.name))
        });
        let mut down: Vec<_> = down.collect();
        if down.len() > MOST_NAMED {
            let more = format!("\n  and {} more", down.len() - MOST_NAMED);
            down.splice(MOST_NAMED.., [more]);
        }
        match down.is_empty() {
            true => Ok(()),
            false => Err(Error::Unhealthy(format!(
                "the change has ended, but `{}` is not healthy:{}\nSee `ancor status` and `ancor instance logs NAME`, then run \
                 `ancor environment repair` or `ancor instance replace NAME`",
                self.environment.name,
                down.concat()
            ))),
        }
    }
}

impl Conductor {
    /// What steps need in order to act on an environment whose model has adopted `target`.
    pub(super) async fn effects(
        &self,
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
        // An instance that is leaving is reconfigured from the files that it was made with.
        for digest in environment.model.builds.values().filter_map(|it| it.handling.files.as_ref())
        {
            if !files.contains_key(digest) {
                files.insert(
                    digest.clone(),
                    Arc::new(environment.load_files(self.store(), digest).await?),
                );
            }
        }
        Ok(Effects {
            images: BTreeMap::new(),
            members,
            target: target.clone(),
            providers: providers.clone(),
            masters: self.masters(&environment.model),
            files,
            vault: vault.clone(),
            redactor: self.redactor(environment).await.unwrap_or(Redactor::Everything),
            checker: self.checker(environment, providers).await,
            rivals: BTreeSet::new(),
            force: false,
            gives_way: false,
        })
    }
}
