//! Plans the rest of a change again after failures, withdrawals or new outputs.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::lower::Intent;
use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation, Plan, Reason, Step};
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Purpose;
use ancor_store::Lease;

use super::pipeline::{self, Planned, Proposal, shows};
use super::run::progress;
use super::withdrawal::withdrawing_during;
use super::{Change, ChangeError};
use crate::Result;
use crate::event::Event;
use crate::executor::{Controls, Outcome};
use crate::reconcile::role_index_key;
use crate::state::Checks;

/// How often a change repairs the instance at one role and index: once for each remedy.
const MAX_RECOVERIES: usize = 3;

pub(super) const CONTINUES: &str = "The failed instances are withdrawn, and the change continues.";

#[derive(Clone, Default)]
pub(crate) struct Retries {
    count: usize,
    /// The instances that have been given a second try.
    failed: BTreeSet<InstanceId>,
    /// For each role and index, how often a serving instance has failed, and the latest remedy.
    recoveries: BTreeMap<String, usize>,
    remedies: BTreeMap<String, Remedy>,
    /// What the change's first plan has shown the user.
    shown: Plan,
    /// The instances that the supervisor withdrew while the latest plan was being made.
    pub withdrawn: Checks,
}

impl Retries {
    pub(super) fn of(change: &Change) -> Self {
        let Plan { changes, downtime, data_loss, .. } = &*change.plan;
        let shown = Plan {
            changes: if change.is_reviewed { changes.clone() } else { Vec::new() },
            downtime: downtime.clone(),
            data_loss: data_loss.clone(),
            ..Plan::default()
        };
        let mut retries = Self { shown, ..Self::default() };
        retries.record_remedies(change);
        retries
    }

    fn record_remedies(&mut self, change: &Change) {
        let failed = change.revision.target.faults.failed.iter();
        self.remedies.extend(failed.filter_map(|(id, failure)| {
            Some((role_index_key(change.environment.model.instances.get(id)?), failure.remedy?))
        }));
    }

    /// Counts a retry, and returns the instances to replace: those that could not be created, and
    /// those that have failed twice. Returns `None` if the change must fail instead.
    pub fn next<'a>(
        &mut self,
        model: &SystemModel,
        failed: impl Iterator<Item = &'a Step>,
        max_retries: usize,
    ) -> Option<BTreeSet<InstanceId>> {
        let mut discarded = BTreeSet::new();
        self.count = Some(self.count + 1).filter(|it| *it <= max_retries)?;
        for step in failed {
            let (id, operation) = match &step.action {
                Action::CreateNetwork { .. } => continue,
                Action::Instance { id, operation } => (id, operation),
                _ => return None,
            };
            let instance = model.instances.get(id)?;
            let is_immutable = model.build_of(instance).method.is_immutable();
            let is_rollout = step.reason == Reason::Replace;
            let is_discarded = match operation {
                _ if instance.has_served || instance.leaving => return None,
                Operation::Migrate | Operation::Job { .. } => return None,
                // A promoted replica has the only copy of the data, so it is never replaced.
                _ if instance.placement.promoted_from.is_some() => false,
                Operation::Create => true,
                // A cloud creates an immutable instance only at this step.
                Operation::Configure { .. } if is_immutable => true,
                // A failed ready check in a rollout means that the new version is bad.
                Operation::Ready { .. } if is_rollout => return None,
                _ => !self.failed.insert(id.clone()) && !is_rollout,
            };
            discarded.extend(is_discarded.then(|| id.clone()));
        }
        Some(discarded)
    }
}

impl Change<'_> {
    /// Replaces the plan with one that handles the failures. Returns false if there is none.
    pub(super) async fn plan_after_failure(
        &mut self,
        outcome: &Outcome,
        retries: &mut Retries,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> bool {
        // If no step has failed, the supervisor asked for the withdrawal. A stored plan did not
        // show the repair, so the supervisor makes that repair after the change.
        if let Some(repairs) = self.repairs.as_mut().filter(|_| self.is_reviewed) {
            repairs.only_withdraw |= outcome.has_no_failure();
        }
        let Some(proposal) = self.retry_proposal(outcome, retries, controls) else { return false };
        // If planning fails, the user needs the original failures more than the planning error.
        if let Err(error) = self.plan_again("failures", proposal, retries, lease, controls).await {
            if outcome.has_no_failure() {
                let why = error.in_one_line();
                let warning = format!("warning: cannot continue after the withdrawal: {why}");
                progress(controls, &warning);
            }
            return false;
        }
        retries.record_remedies(self);
        if outcome.has_no_failure() {
            progress(controls, CONTINUES);
        } else {
            let retry = retries.recoveries.values().max().map_or(0, |it| *it).max(retries.count);
            let (failures, retries) =
                (&outcome.clone().into_failures(), controls.retries.max(retry));
            (controls.observer)(Event::Replanning { failures, retry, retries });
        }
        true
    }

    /// Returns `None` if a failure shows that the new version is bad, or if no retry is left.
    fn retry_proposal(
        &mut self,
        outcome: &Outcome,
        retries: &mut Retries,
        controls: &Controls<'_>,
    ) -> Option<Proposal> {
        let is_allowed = match outcome.has_no_failure() {
            true => !outcome.unhealthy.is_empty(),
            false => controls.retries > 0,
        };
        let has_rollout_failed = outcome.unhealthy.keys().any(|id| self.runs_new_version(id));
        // A repair could replace a restored instance with an empty one.
        let is_restore = self.revision.target.purpose == Purpose::Restore;
        if !is_allowed || is_restore || controls.is_halted() || has_rollout_failed {
            return None;
        }
        let model = &self.environment.model;
        let mut to_repair = BTreeSet::from_iter(outcome.unhealthy.keys().cloned());
        let mut failed_steps = Vec::new();
        for step in outcome.failures.iter().map(|it| &self.plan.steps[it.step.id]) {
            let needs_repair = |id: &&InstanceId| {
                // A failing check is not enough, since new member lists may be its cause.
                let has_died = outcome.unhealthy.get(*id).is_some_and(|it| it.verdict.is_dead());
                let instance = model.instances.get(*id);
                let is_being_repaired = self.revision.target.faults.remedy(id).is_some()
                    && instance.is_some_and(|it| it.failure.is_some() && !it.leaving)
                    && (!self.runs_new_version(id) || self.environment.committed.is_none());
                self.repairs.is_some() && (has_died || is_being_repaired)
            };
            match step.action.instance().filter(needs_repair) {
                Some(id) => drop(to_repair.insert(id.clone())),
                None => failed_steps.push(step),
            }
        }
        let discarded = match failed_steps.is_empty() {
            true => BTreeSet::new(),
            false => retries.next(model, failed_steps.into_iter(), controls.retries)?,
        };
        for slot in to_repair.iter().filter_map(|id| model.instances.get(id)).map(role_index_key) {
            let count = retries.recoveries.entry(slot.clone()).or_default();
            *count = Some(*count + 1).filter(|it| *it <= MAX_RECOVERIES)?;
            if let Some((repairs, &remedy)) = self.repairs.as_mut().zip(retries.remedies.get(&slot))
            {
                repairs.tried.insert(slot, remedy);
            }
        }
        Some(Proposal { suspects: to_repair, ..self.again(discarded) })
    }

    pub(super) fn again(&self, discarded: BTreeSet<InstanceId>) -> Proposal {
        let Self { environment, revision, repairs, .. } = self;
        let proposal =
            Proposal::from_revision(environment, Some(revision), Intent::Retry(discarded));
        Proposal { waivers: revision.waivers.clone(), repairs: repairs.clone(), ..proposal }
    }

    /// Replaces the plan. The new plan may lose only data that the first plan showed. If the first
    /// plan was a stored plan, the new plan may also make only the repairs that were shown.
    pub(super) async fn plan_again(
        &mut self,
        why: &str,
        proposal: Proposal,
        retries: &mut Retries,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        tracing::debug!(why, "planning again");
        let Planned { target, plan, live } = loop {
            let Self { context, environment, connections, .. } = self;
            let planning =
                Box::pin(pipeline::plan_change(context, environment, connections, &proposal));
            let (planned, withdrawn) =
                withdrawing_during(context, lease, controls, planning).await?;
            if withdrawn.is_empty() {
                break planned?;
            }
            self.reload_after(&withdrawn).await?;
            retries.withdrawn.extend(withdrawn);
        };
        let shown = &retries.shown;
        let repairs = !plan.observed().failed.is_empty();
        if !plan.data_loss.iter().all(|it| shown.data_loss.contains(it))
            || self.is_reviewed && repairs && !shows(shown, &plan)
        {
            return Err(ChangeError::ExceedsShownPlan.into());
        }
        // If a failed instance has no remedy left and cannot be withdrawn, every new plan would try
        // to start it again.
        let has_no_remedy = |id: &InstanceId| {
            target.faults.failed.get(id).is_some_and(|it| it.remedy.is_none())
                && target.instances.iter().any(|it| it.id == *id)
        };
        let is_still_down = |id: &InstanceId| {
            let is_withdrawn = target.withdrawn.iter().any(|it| it.id == *id);
            plan.steps.is_empty() && plan.observed().unhealthy.contains(id) && !is_withdrawn
        };
        if proposal.suspects.iter().any(|id| has_no_remedy(id) || is_still_down(id)) {
            return Err(ChangeError::NoRemedyLeft.into());
        }
        self.revision.waivers = plan.waivers.clone();
        (self.revision.target, self.plan, self.lost_volumes) = (target, plan, live.lost_volumes);
        Ok(())
    }
}
