//! Carrying a change out: its plan, the plans that follow a failure, and the check at its end.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use ancor_compiler::name::InstanceId;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::Instance;
use ancor_compiler::target::{Placement, Purpose, Target};

use super::pipeline::{Reliance, repairs_everything};
use super::retry::Retries;
use super::{Change, Conductor, can_be_judged};
use crate::checker::TRIES;
use crate::environment::Environment;
use crate::event::Event;
use crate::executor::{self, Controls, Effects, Outcome};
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
        let unhealthy = loop {
            reliance.add(&self.environment.model, &self.revision.target, &self.plan);
            let effects = self.set_up(lease, std::mem::take(&mut has_begun), controls).await?;
            let running = executor::execute(
                store,
                lease,
                &mut self.environment,
                &self.plan,
                &effects,
                controls,
            );
            let mut outcome = running.await?;
            if outcome.is_done && self.environment.model.instances.values().any(|it| it.is_outdated)
            {
                self.pass_outputs_on(&retries, controls).await?;
                continue;
            }
            self.check_afterwards(&mut outcome, &reliance, &effects, lease, controls).await?;
            if outcome.is_done && outcome.unhealthy.is_empty() {
                break outcome.unhealthy;
            }
            self.take_on_repairs(&outcome, &reliance);
            if self.plan_around(&outcome, &mut retries, controls).await {
                continue;
            }
            // The change is not to blame for an instance that runs what ran before it.
            if outcome.is_done && !outcome.unhealthy.keys().any(|id| self.is_on_trial(id)) {
                break outcome.unhealthy;
            }
            if !outcome.unhealthy.is_empty() {
                let (environment, found) = (&mut self.environment, &outcome.unhealthy);
                executor::withdraw(store, lease, environment, found, &effects, controls).await?;
            }
            return Err(Error::Unfinished { failures: outcome.into_failures() });
        };
        let is_removal = self.revision.target.purpose == Purpose::Teardown;
        let left = Some(&self.environment.model).filter(|_| !is_removal);
        notes::prune(store, &self.environment.name, left).await?;
        let mut batch = lease.tenure.clone().during(self.tidy()).await?;
        batch.extend(self.conclude(asked_for).await?);
        store.write(lease, batch).await?;
        self.fail_if_down(&unhealthy)
    }

    /// Does all that comes before a plan's first step.
    async fn set_up(
        &mut self,
        lease: &Lease,
        has_begun: bool,
        controls: &Controls<'_>,
    ) -> Result<Effects> {
        self.prepare(controls).await?;
        if !has_begun {
            self.begin(lease).await?;
        }
        let reserved = lease.tenure.clone().during(self.reserve()).await?;
        if !reserved.is_empty() {
            self.conductor.store.write(lease, reserved).await?;
        }
        lease.tenure.clone().during(self.wake()).await?;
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
        &self,
        outcome: &mut Outcome,
        reliance: &Reliance,
        effects: &Effects,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        if self.repairs.is_none() {
            return Ok(());
        }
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
        let checking = async {
            let checker = &effects.checker;
            let (mut checks, more) = tokio::join!(
                checker.check_all(model, others, tries),
                checker.check_all(model, doubted, TRIES)
            );
            checks.extend(more);
            Ok(checks)
        };
        let checks = lease.tenure.clone().during(checking).await?;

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
