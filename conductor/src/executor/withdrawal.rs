//! Taking failed members out of their importers' lists in the middle of a change.
//!
//! The change's own plan is void from then on, since its lists are out of date. So it starts only the
//! steps that bring back a member which is down, and its owner plans again.

use std::collections::BTreeSet;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation};
use ancor_compiler::system::{Failure, Faults, Key, Phase, SystemModel};

use super::{Controls, Effects, Shell};
use crate::checker::TRIES;
use crate::environment::Environment;
use crate::event::{Event, StepFailure};
use crate::health::{Checks, Health, Verdict};
use crate::store::{Lease, Store};
use crate::verified::VerifiedPlan;
use crate::{Result, notes};

/// Records that instances have failed, and corrects the lists that name them. Returns the steps that failed.
pub(crate) async fn withdraw(
    store: &dyn Store,
    lease: &Lease,
    environment: &mut Environment,
    found: &Checks,
    effects: &Effects,
    controls: &Controls<'_>,
) -> Result<Vec<StepFailure>> {
    let changed = record(&mut environment.model, found);
    if !changed.is_empty() {
        let batch = changed.iter().map(|key| environment.write_record(key));
        store.write(lease, batch.collect::<Result<_>>()?).await?;
    }
    let plan = VerifiedPlan::relisting(&environment.model, &effects.target.limits)?;
    relist(store, lease, environment, &plan, effects, controls).await
}

async fn relist(
    store: &dyn Store,
    lease: &Lease,
    environment: &mut Environment,
    plan: &VerifiedPlan,
    effects: &Effects,
    controls: &Controls<'_>,
) -> Result<Vec<StepFailure>> {
    if plan.steps.is_empty() {
        return Ok(Vec::new());
    }
    (controls.observer)(Event::Preparing(
        "Taking the failed instances out of their importers' lists.",
    ));
    // It is no part of the change, so it runs to its end and has no place among the change's steps.
    let halt = tokio::sync::watch::channel(false).1;
    let quiet = Controls { observer: &|_| {}, halt, pilot: None, ..controls.clone() };
    let mut shell = Shell::new(store, lease, environment, plan, effects, &quiet);
    shell.journal.is_aside = true;
    Box::pin(shell.run()).await?;
    for failure in &shell.outcome.failures {
        (controls.observer)(Event::Preparing(&format!("warning: {failure}")));
    }
    Ok(shell.outcome.failures)
}

/// One that may still be serving is left in service while no other member of its role is.
fn record(model: &mut SystemModel, found: &Checks) -> Vec<Key> {
    let serving =
        model.instances.iter().filter(|(id, it)| it.is_in_service() && !found.contains_key(*id));
    let serving: BTreeSet<_> = serving.map(|it| &it.1.placement.role).collect();
    let failed = found.iter().filter(|(id, check)| {
        model.instances.get(*id).filter(|it| it.is_in_service()).is_some_and(|it| {
            check.verdict.is_dead()
                || check.verdict == Verdict::Failing && serving.contains(&it.placement.role)
        })
    });
    let failed =
        failed.map(|(id, it)| (id.clone(), Failure { why: it.detail.clone(), remedy: None }));
    model.suffer(&Faults { failed: failed.collect(), ..Faults::default() })
}

impl Shell<'_> {
    /// Checks the instances that the supervisor has asked this change to withdraw.
    pub(super) async fn heed_supervisor(&mut self) -> Result<()> {
        let Environment { name, model, .. } = &*self.journal.environment;
        // Failing to read a note is no reason to stop a change.
        let asked = notes::take_withdrawals(self.store, name).await.unwrap_or_default();
        let asked =
            asked.iter().filter(|id| !self.is_busy(id)).filter_map(|id| model.instances.get(id));
        let asked: Vec<_> = asked.filter(|it| it.is_in_service()).collect();
        for (id, mut check) in self.effects.checker.check_all(model, asked, TRIES).await {
            // The supervisor has waited long enough to take silence for failure.
            if check.verdict.health() == Health::Unknown {
                check.verdict = Verdict::Failing;
            }
            if check.verdict != Verdict::Healthy {
                self.outcome.unhealthy.insert(id, check);
                self.must_withdraw = true;
            }
        }
        Ok(())
    }

    /// Gives up the steps that would publish a list or act on a member in service, if the plan is void.
    /// A failover goes on to its end first, since writes wait for it.
    pub(super) fn skip_void_steps(&mut self) {
        let (model, core) = (&self.journal.environment.model, &mut self.journal.core);
        self.is_void |= self.must_withdraw
            && !model
                .instances
                .values()
                .any(|it| it.is_demoted && it.leaving && is_listed(model, &it.placement.id));
        if !self.is_void {
            return;
        }
        for id in core.schedule.enabled().collect::<Vec<_>>() {
            if is_void(&core.plan.steps[id].action, model) {
                core.schedule.skip(id);
            }
        }
    }

    /// Corrects the lists as soon as no step is running on an instance that this concerns.
    pub(super) async fn withdraw_if_due(&mut self) -> Result<()> {
        if !self.must_withdraw
            || !self.is_void
            || self.outcome.unhealthy.keys().any(|id| self.is_busy(id))
        {
            return Ok(());
        }
        self.journal.amend(|model| record(model, &self.outcome.unhealthy));
        let plan =
            VerifiedPlan::relisting(&self.journal.environment.model, &self.effects.target.limits)?;
        if plan.steps.iter().filter_map(|it| it.action.instance()).any(|id| self.is_busy(id)) {
            return Ok(());
        }
        self.must_withdraw = false;
        self.launch(Vec::new()).await?;
        relist(
            self.store,
            self.lease,
            self.journal.environment,
            &plan,
            self.effects,
            self.controls,
        )
        .await?;
        Ok(())
    }
}

pub(super) fn is_void(action: &Action, model: &SystemModel) -> bool {
    match action {
        Action::Publish { .. } => true,
        Action::Instance { id, operation } => model.instances.get(id).is_some_and(|it| {
            let confirms = matches!(operation, Operation::Ready { .. } | Operation::Expose { .. });
            it.is_in_service() && !confirms || it.failure.is_some() && it.phase == Phase::Stopping
        }),
        _ => false,
    }
}

/// Whether any importer in service may still use an instance.
fn is_listed(model: &SystemModel, id: &InstanceId) -> bool {
    let role = &model.instances[id].placement.role;
    let configs = model.instances.values().flat_map(|it| it.configs_in_use());
    let generations: BTreeSet<_> = configs.filter_map(|it| it.views.get(role)).collect();
    generations
        .into_iter()
        .any(|&at| model.views.get(role).is_some_and(|it| it.members_at(at).contains(id)))
}
