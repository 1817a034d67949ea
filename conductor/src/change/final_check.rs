//! Checks the instances after a plan, and decides which unhealthy instances fail the change.

use std::collections::BTreeSet;

use ancor_compiler::name::InstanceId;
use ancor_compiler::system::Instance;
use ancor_store::Lease;
use futures_util::FutureExt;

use super::pipeline::{Footprint, has_new_config, repairs_everything};
use super::{Change, ChangeError};
use crate::Result;
use crate::event::Event;
use crate::executor::{Controls, Effects, Outcome};
use crate::reconcile::role_index_key;
use crate::runtime::checker::TRIES;
use crate::runtime::inspector::is_checkable;
use crate::state::{Check, Checks, Verdict};

/// An importer may need some seconds to reconnect to an exporter that has just restarted.
const FINAL_TRIES: u32 = 10;

impl Change<'_> {
    /// Adds the unhealthy instances to `outcome`. After a finished plan, it checks the plan's
    /// footprint. After an unfinished plan, it checks the serving instances whose steps failed.
    pub(super) async fn check_afterwards(
        &mut self,
        outcome: &mut Outcome,
        footprint: &Footprint,
        effects: &Effects,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        if self.repairs.is_none() {
            return Ok(());
        }
        // A withdrawal may restart instances during the checks, so repeat the checks after one.
        let checks = loop {
            let checking = self.final_checks(outcome, footprint, effects).map(Ok);
            let (checks, withdrawn) = self.withdrawing_during(lease, controls, checking).await?;
            if withdrawn.is_empty() {
                break checks;
            }
            self.reload_after(&withdrawn).await?;
            outcome.unhealthy.extend(withdrawn);
        };

        let (model, known) = (&self.environment.model, &self.plan.observed().unhealthy);
        let repairs_all = repairs_everything(self.revision.target.purpose);
        let healthy = checks.iter().filter(|it| it.1.verdict == Verdict::Healthy);
        let serving: BTreeSet<_> =
            healthy.map(|it| &model.instances[it.0].placement.role).collect();
        for (id, check) in checks.iter().filter(|it| it.1.verdict != Verdict::Healthy) {
            let it = &model.instances[id];
            let is_unreachable = check.verdict == Verdict::Unreachable;
            // Tolerate an instance that was already unhealthy and that the plan did not touch, if
            // the plan could rely on other members of the role or needed none.
            let is_tolerated = known.contains(id)
                && !footprint.touches(it)
                && (is_unreachable || !repairs_all)
                && (serving.contains(&it.placement.role)
                    || !footprint.covers(it) && !footprint.is_empty());
            if !outcome.is_done && !is_unreachable {
                outcome.unhealthy.insert(id.clone(), check.clone());
            } else if outcome.is_done && !is_tolerated {
                let last = self.plan.steps.len().saturating_sub(1);
                let failure = outcome.add_unhealthy(it, check, last, "at the end of the change");
                (controls.observer)(Event::Failed(failure));
            }
        }
        Ok(())
    }

    async fn final_checks(
        &self,
        outcome: &Outcome,
        footprint: &Footprint,
        effects: &Effects,
    ) -> Checks {
        let (model, known) = (&self.environment.model, &self.plan.observed().unhealthy);
        let failed =
            outcome.failures.iter().filter_map(|it| self.plan.steps[it.step.id].action.instance());
        let failed: BTreeSet<_> = failed.collect();
        let repairs_all = repairs_everything(self.revision.target.purpose);
        let is_due = |it: &&Instance| match outcome.is_done {
            _ if !it.is_in_service() || !is_checkable(it, false) => false,
            true => footprint.covers(it) || repairs_all && known.contains(&it.placement.id),
            false => failed.contains(&it.placement.id),
        };
        let due = model.instances.values().filter(is_due);
        let tries = if outcome.is_done { FINAL_TRIES } else { TRIES };
        let (known_unhealthy, others): (Vec<_>, Vec<_>) =
            due.partition(|it| known.contains(&it.placement.id) && !footprint.touches(it));
        let (mut checks, more) = tokio::join!(
            effects.checker.check_all(model, others, tries),
            effects.checker.check_all(model, known_unhealthy, TRIES)
        );
        checks.extend(more);
        checks
    }

    /// Reports a withdrawn instance as a failure of the change if it runs the new version.
    pub(super) fn report_rollout_failures(&self, outcome: &mut Outcome, controls: &Controls<'_>) {
        if !outcome.has_no_failure() {
            return;
        }
        let last = self.plan.steps.len().saturating_sub(1);
        for (id, check) in outcome.unhealthy.clone().iter().filter(|it| self.runs_new_version(it.0))
        {
            let it = &self.environment.model.instances[id];
            let failure = outcome.add_unhealthy(it, check, last, "during the change");
            (controls.observer)(Event::Failed(failure));
        }
    }

    /// Makes the change responsible for the failed instances in its footprint, because exit status
    /// 0 promises that the footprint is healthy.
    pub(super) fn require_repairs(&mut self, outcome: &Outcome, footprint: &Footprint) {
        let instances = &self.environment.model.instances;
        let failed = outcome.unhealthy.keys().filter_map(|id| instances.get(id));
        if let Some(repairs) = &mut self.repairs {
            repairs.required.extend(failed.filter(|it| footprint.covers(it)).map(role_index_key));
        }
    }

    /// Returns true if a remaining instance has code or data that its role was not committed with.
    pub(super) fn runs_new_version(&self, id: &InstanceId) -> bool {
        let model = &self.environment.model;
        let Some(it) = model.instances.get(id).filter(|it| !it.leaving) else { return false };
        let proven = self.environment.committed.as_ref().map(|it| &it.target.blueprint.roles);
        proven.and_then(|roles| roles.get(&it.placement.role)).is_none_or(|role| {
            !model.build_of(it).is_compatible_with(&role.build) || has_new_config(model, it, role)
        })
    }

    /// Like `fail_if_down` for a change without steps. It reuses the checks made for the plan.
    pub(super) fn report_what_is_down(&self) -> Result<()> {
        let repairs_all = repairs_everything(self.revision.target.purpose);
        let known = self.plan.observed().unhealthy.iter().filter(|_| repairs_all);
        let down = known
            .map(|id| (id.clone(), Check::new(Verdict::Failing, "it does not pass its check")));
        self.fail_if_down(&down.collect())
    }

    /// Fails if the finished change is responsible for an instance that is still down.
    pub(super) fn fail_if_down(&self, unhealthy: &Checks) -> Result<()> {
        let purpose = self.revision.target.purpose;
        let is_responsible_for = |instance| {
            self.repairs.as_ref().is_some_and(|it| it.is_responsible_for(instance, purpose))
        };
        let instances = self.environment.model.by_role().into_values().flatten();
        let down = instances.filter_map(|it| {
            let why = unhealthy.get(&it.placement.id).map(|it| &it.detail);
            let why = it.failure.as_ref().filter(|_| is_responsible_for(it)).or(why)?;
            Some(format!("{} is not healthy: {why}", it.placement.name))
        });
        let (environment, unhealthy) = (self.environment.name.clone(), Vec::from_iter(down));
        if unhealthy.is_empty() {
            return Ok(());
        }
        Err(ChangeError::EndedUnhealthy { environment, unhealthy }.into())
    }
}
