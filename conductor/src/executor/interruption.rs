//! Interrupts a running plan for a withdrawal.
//!
//! A withdrawal makes the plan obsolete, because the plan's member lists are then out of date. The
//! executor starts only the steps that bring a member back into service, and its caller plans
//! again. A failover is the exception: it first gives the importers their new master, because
//! writes wait for that. Until then, the withdrawal avoids everything that the plan will change.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation, StepId};
use ancor_compiler::planner::{Scope, plan_list_update};
use ancor_compiler::system::{Phase, SystemModel};

use super::withdrawal::{Withdrawal, confirm_failures, poll_during, restarted};
use super::{Executor, Move, Position, Status, StepController, StepError, Task};
use crate::Result;
use crate::state::health::Checks;
use crate::state::notes;

/// How long a slow step or image build may keep a failed member in its importers' lists.
pub(crate) const MAX_WITHDRAWAL_DELAY: Duration = Duration::from_secs(5);

impl Executor<'_> {
    pub(super) async fn check_withdrawal_requests(&mut self) {
        let found = self.confirm_requests(&self.journal.environment.model).await;
        self.outcome.unhealthy.extend(found);
        self.lists_may_be_stale = self.is_withdrawing();
    }

    fn is_withdrawing(&self) -> bool {
        self.outcome.is_obsolete || !self.outcome.unhealthy.is_empty()
    }

    /// A plan that repairs a failed member updates the importers' lists only once, after the repair
    /// or after other members have joined. If that takes too long, the plan is abandoned so that
    /// the member is withdrawn first. A plan that a user reviewed or is debugging runs as shown.
    pub(super) fn give_up_if_slow_to_withdraw(&mut self) {
        let model = &self.journal.environment.model;
        let instance = |task: &Task| self.plan.instance_of(task.step);
        let is_slow = |task: &Task| task.is_effect && task.began.elapsed() >= MAX_WITHDRAWAL_DELAY;
        let is_slow = self.tasks.values().any(is_slow);
        let may_deviate = self.withdrawal_scope.is_none()
            && self.controls.controller.is_none()
            && !self.effects.is_reviewed;
        if is_slow && may_deviate && !self.is_withdrawing() && !self.is_failing_over() {
            let excluded = self.tasks.values().filter_map(instance).cloned().collect();
            let scope = Scope { excluded, ..Scope::unrestricted() };
            self.outcome.is_obsolete =
                !plan_list_update(model, &self.effects.target, &scope).steps.is_empty();
            self.lists_may_be_stale = self.outcome.is_obsolete;
        }
    }

    async fn confirm_requests(&self, model: &SystemModel) -> Checks {
        // Failing to read a note is no reason to stop a change.
        let name = &self.journal.environment.name;
        let asked = notes::take_withdrawals(self.store, name).await.unwrap_or_default();
        let idle = asked.iter().filter(|id| !self.is_busy(id));
        confirm_failures(&self.effects.checker, model, idle).await
    }

    pub(super) fn skip_obsolete_steps(&mut self) {
        // After a halt, a withdrawal still finishes the restarts that it has begun, and still
        // updates the importers that only need a reload.
        let is_halted = self.withdrawal_scope.is_some()
            && self.controls.is_halted()
            && restarted(self.plan).next().is_some();
        if !self.is_withdrawing() && !is_halted {
            return;
        }
        self.outcome.is_obsolete |= self.withdrawal_scope.is_some() || !self.is_failing_over();
        for id in self.journal.core.schedule.enabled().collect::<Vec<_>>() {
            if self.is_given_up(id) {
                self.journal.core.schedule.skip(id);
            }
        }
    }

    /// Whether a step would act on a withdrawn member. In an obsolete plan, also whether it would
    /// publish a list, or act on a member that is in service or that a withdrawal is restarting.
    pub(super) fn is_given_up(&self, step: StepId) -> bool {
        let is_obsolete = self.outcome.is_obsolete;
        let action = &self.plan.steps[step].action;
        let Action::Instance { id, operation } = action else {
            return is_obsolete && matches!(action, Action::Publish { .. });
        };
        let Some(it) = self.journal.environment.model.instances.get(id) else { return false };
        let confirms = matches!(operation, Operation::Ready { .. } | Operation::Expose { .. })
            && !self.withdrawal.given_up.contains(id);
        let is_withdrawn = it.failure.is_some()
            && it.phase == Phase::Stopping
            && (is_obsolete || self.outcome.unhealthy.contains_key(id));
        let is_restarting = it.is_left_down_by_withdrawal() && self.withdrawal_scope.is_none();
        is_withdrawn || is_obsolete && (it.is_in_service() && !confirms || is_restarting)
    }

    /// Whether an importer may still use a master that has been demoted.
    fn is_failing_over(&self) -> bool {
        let model = &self.journal.environment.model;
        let mut demoted = model.instances.values().filter(|it| it.is_demoted && it.leaving);
        demoted.any(|it| {
            let (role, id) = (&it.placement.role, &it.placement.id);
            let importers = model.instances.values().filter(|it| it.failure.is_none());
            let configs = importers.flat_map(|it| it.configs_in_use());
            let generations: BTreeSet<_> = configs.filter_map(|it| it.views.get(role)).collect();
            generations.iter().any(|&&at| model.members_at(role, at).contains(id))
        })
    }

    /// Returns what a withdrawal may change while this plan runs. With `interrupts_checks`, that
    /// includes an importer in service whose running step is only a ready check.
    fn scope(&self, interrupts_checks: bool) -> Scope {
        let (model, schedule) = (&self.journal.environment.model, &self.journal.core.schedule);
        let serves = |id: &InstanceId| model.instances.get(id).is_some_and(|it| it.is_in_service());
        let mut scope = self.withdrawal_scope.clone().unwrap_or_default();
        let is_idle = self.tasks.is_empty() && schedule.enabled().next().is_none();
        let continues_failover = self.withdrawal_scope.is_none()
            && !self.outcome.is_obsolete
            && !is_idle
            && self.is_failing_over();
        scope.allows_restarts = self.withdrawal_scope.is_none() && !continues_failover;

        let checks_importer = |step| {
            let is_healthy = |id| serves(id) && !self.outcome.unhealthy.contains_key(id);
            self.plan.is_ready_check(step) && self.plan.instance_of(step).is_some_and(is_healthy)
        };
        let effects =
            self.running_effects().filter(|&id| !(interrupts_checks && checks_importer(id)));
        let due = self.tasks.values().map(|it| it.step).chain(schedule.enabled());
        let instance = |id: StepId| self.plan.instance_of(id);
        let returning = due.filter_map(instance).filter(|id| !serves(id));
        scope.excluded.extend(effects.filter_map(instance).chain(returning).cloned());

        let steps = self.plan.steps.iter().zip(schedule.status());
        for (step, _) in steps.filter(|it| continues_failover && *it.1 != Status::Succeeded) {
            match &step.action {
                Action::Publish { role, .. } => drop(scope.fixed_lists.insert(role.clone())),
                Action::Instance { id, .. } if self.outcome.unhealthy.contains_key(id) => {}
                Action::Instance { id, operation } => {
                    let reloads =
                        matches!(operation, Operation::Configure { .. } | Operation::Ready { .. });
                    let leaving = model.instances.get(id).filter(|_| !reloads);
                    scope.fixed_lists.extend(leaving.map(|it| it.placement.role.clone()));
                    scope.excluded.insert(id.clone());
                }
                _ => {}
            }
        }
        scope
    }

    /// Runs the withdrawal's next plan, and returns whether there was one. Running steps continue,
    /// but a ready check on an importer that gets a new list starts over afterwards.
    pub(super) async fn update_lists(&mut self) -> Result<bool> {
        let is_due = self.lists_may_be_stale || self.running.is_empty();
        if !is_due || !self.is_withdrawing() {
            return Ok(false);
        }
        let scope = self.scope(true);
        let found = &self.outcome.unhealthy;
        let plan = self.withdrawal.next_plan(self.journal.environment, found, &scope).await?;
        self.lists_may_be_stale = plan.is_some();
        let Some(plan) = plan else { return Ok(false) };

        let touched: BTreeSet<_> =
            plan.steps.iter().filter_map(|it| it.action.instance()).collect();
        let interrupted = self.tasks.extract_if(|_, task| {
            task.is_effect
                && self.plan.instance_of(task.step).is_some_and(|id| touched.contains(id))
        });
        let interrupted: Vec<_> = interrupted.map(|it| it.1).collect();
        interrupted.iter().for_each(|it| it.handle.abort());
        let (scope, found) = (self.scope(false), &mut self.outcome.unhealthy);
        self.withdrawal.run_plan(self.journal.environment, found, &scope, &plan).await?;
        for task in interrupted {
            // Passing the check would confirm data that the importer may not have applied.
            let instance = self.plan.instance_of(task.step);
            if instance.is_some_and(|id| self.withdrawal.given_up.contains(id)) {
                self.end(task.step, Err(StepError::ListNotApplied.into()), task.began.elapsed())?;
            } else {
                self.spawn_effect(task.step);
            }
        }
        Ok(true)
    }

    /// Asks the controller for its next move. A user may take a long time to choose, so withdrawals
    /// continue meanwhile, on a copy of the environment.
    pub(super) async fn ask(
        &mut self,
        controller: &dyn StepController,
        is_first: bool,
    ) -> Result<Move> {
        let position = Position {
            environment: self.journal.environment,
            plan: self.journal.core.plan,
            labels: &self.journal.log.labels,
            schedule: &self.journal.core.schedule,
            failures: &self.outcome.failures,
            is_first,
            effects: self.effects,
        };
        let (mut copy, mut found, mut given_up) =
            (None, self.outcome.unhealthy.clone(), BTreeSet::new());
        let poll = async || {
            let more =
                self.confirm_requests(&copy.as_ref().unwrap_or(position.environment).model).await;
            if more.is_empty() {
                return Ok(());
            }
            found.extend(more);
            let environment = copy.get_or_insert_with(|| position.environment.clone());
            let mut withdrawal =
                Withdrawal::new(self.store, self.lease, self.effects, self.controls);
            withdrawal.run_within(environment, &mut found, &self.scope(false)).await?;
            given_up.append(&mut withdrawal.given_up);
            Ok(())
        };
        let mut chosen = poll_during(controller.choose(&position), poll).await?;
        let Some(copy) = copy else { return Ok(chosen) };
        (self.journal.environment.model, self.outcome.unhealthy) = (copy.model, found);
        self.withdrawal.given_up.extend(given_up);
        self.skip_obsolete_steps();
        // The withdrawal may have made the chosen steps obsolete.
        let is_enabled =
            |id: &StepId| self.journal.core.schedule.status()[*id] == Status::Waiting(0);
        match &mut chosen {
            Move::Start(steps) | Move::Crash { steps, .. } => steps.retain(is_enabled),
            Move::Fail(id) if !is_enabled(id) => chosen = Move::Start(Vec::new()),
            _ => {}
        }
        Ok(chosen)
    }
}
