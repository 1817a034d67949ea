//! Withdraws failed members from their importers' lists, separately from the plan of any change.

use std::collections::BTreeSet;
use std::pin::pin;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation};
use ancor_compiler::planner::{Scope, can_withdraw};
use ancor_compiler::system::{Failure, Faults, SystemModel};
use ancor_compiler::target::Target;
use ancor_store::{Lease, Store};

use super::verified::VerifiedPlan;
use super::{Controls, Effects, Executor, Outcome, POLL_INTERVAL};
use crate::Result;
use crate::event::{Event, StepFailure};
use crate::runtime::checker::{Checker, TRIES};
use crate::state::environment::Environment;
use crate::state::health::{Checks, Health, Verdict};

/// Runs a series of small plans that update the member lists.
pub(crate) struct Withdrawal<'a> {
    store: &'a dyn Store,
    lease: &'a Lease,
    effects: &'a Effects,
    controls: &'a Controls<'a>,
    /// The instances on which a plan has failed. Later plans do not try them again.
    pub(super) given_up: BTreeSet<InstanceId>,
    pub failures: Vec<StepFailure>,
}

impl<'a> Withdrawal<'a> {
    pub fn new(
        store: &'a dyn Store,
        lease: &'a Lease,
        effects: &'a Effects,
        controls: &'a Controls<'a>,
    ) -> Self {
        Self { store, lease, effects, controls, given_up: BTreeSet::new(), failures: Vec::new() }
    }

    pub fn would_update_a_list(model: &SystemModel, target: &Target, found: &Checks) -> bool {
        can_withdraw(model, target, &faults(model, found, &Scope::unrestricted()))
    }

    /// No step may be running in the environment. Members that fail meanwhile are added to `found`.
    pub async fn run(&mut self, environment: &mut Environment, found: &mut Checks) -> Result<()> {
        self.run_within(environment, found, &Scope::unrestricted()).await
    }

    pub(super) async fn run_within(
        &mut self,
        environment: &mut Environment,
        found: &mut Checks,
        scope: &Scope,
    ) -> Result<()> {
        while let Some(plan) = self.next_plan(environment, found, scope).await? {
            self.run_plan(environment, found, scope, &plan).await?;
        }
        Ok(())
    }

    /// Stores the failures, and plans the next update. After a halt, it plans no more restarts.
    pub(super) async fn next_plan(
        &self,
        environment: &mut Environment,
        found: &Checks,
        scope: &Scope,
    ) -> Result<Option<VerifiedPlan>> {
        let changed = environment.model.apply_faults(&faults(&environment.model, found, scope));
        if !changed.is_empty() {
            let batch = changed.iter().map(|key| environment.write_record(key));
            self.store.write(self.lease, batch.collect::<Result<_>>()?).await?;
        }
        let scope = Scope {
            excluded: &scope.excluded | &self.given_up,
            fixed_lists: scope.fixed_lists.clone(),
            allows_restarts: scope.allows_restarts && !self.controls.is_halted(),
        };
        let (model, target) = (&environment.model, &self.effects.target);
        let plan = VerifiedPlan::list_update(model, target, &scope, &self.given_up)?;
        Ok(Some(plan).filter(|it| !it.steps.is_empty()))
    }

    pub(super) async fn run_plan(
        &mut self,
        environment: &mut Environment,
        found: &mut Checks,
        scope: &Scope,
        plan: &VerifiedPlan,
    ) -> Result<()> {
        (self.controls.observer)(Event::Preparing(&announcement(plan, &environment.model)));
        // These steps are not part of the change, so they are neither reported nor controlled.
        let quiet = Controls { observer: &|_| {}, controller: None, ..self.controls.clone() };
        let mut executor =
            Executor::new(self.store, self.lease, environment, plan, self.effects, &quiet);
        executor.journal.stores_only_model = true;
        executor.withdrawal_scope =
            Some(Scope { excluded: &scope.excluded | &self.given_up, ..scope.clone() });
        executor.journal.amend(|model| model.mark_restarts(restarted(plan)));
        Box::pin(executor.run()).await?;

        let Outcome { is_done, failures, unhealthy, .. } = executor.outcome;
        let failed = failures.iter().filter_map(|it| plan.instance_of(it.step.id));
        let known = self.given_up.len();
        self.given_up.extend(failed.chain(unhealthy.keys()).cloned());
        if !is_done && self.given_up.len() == known {
            self.given_up.extend(plan.steps.iter().filter_map(|it| it.action.instance()).cloned());
        }
        for failure in &failures {
            (self.controls.observer)(Event::Preparing(&format!("warning: {failure}")));
        }
        self.failures.extend(failures);
        found.extend(unhealthy);
        Ok(())
    }
}

pub(super) fn restarted(plan: &VerifiedPlan) -> impl Iterator<Item = &InstanceId> {
    plan.steps.iter().filter_map(|step| match &step.action {
        Action::Instance { id, operation: Operation::Start } => Some(id),
        _ => None,
    })
}

fn announcement(plan: &VerifiedPlan, model: &SystemModel) -> String {
    let names = restarted(plan).map(|id| model.instances[id].placement.name.as_str());
    match Vec::from_iter(BTreeSet::from_iter(names)).join(", ") {
        none if none.is_empty() => "Updating member lists after a failure.".into(),
        names => format!("Restarting {names} to update member lists after a failure."),
    }
}

/// Chooses the members to withdraw. A member that fails its check may still be serving, so it is
/// withdrawn only if another member of its role is in service.
fn faults(model: &SystemModel, found: &Checks, scope: &Scope) -> Faults {
    let serving = model.instances.values().filter(|it| it.is_in_service());
    let serving = serving.map(|it| &it.placement).filter(|it| !found.contains_key(&it.id));
    let serving: BTreeSet<_> = serving.map(|it| &it.role).collect();
    let failed = found.iter().filter(|(id, check)| {
        let instance = model.instances.get(*id).filter(|_| !scope.excluded.contains(*id));
        instance.filter(|it| it.is_in_service()).is_some_and(|it| {
            check.verdict.is_dead()
                || check.verdict == Verdict::Failing && serving.contains(&it.placement.role)
        })
    });
    let failed =
        failed.map(|(id, it)| (id.clone(), Failure { why: it.detail.clone(), remedy: None }));
    Faults { failed: failed.collect(), ..Faults::default() }
}

/// Checks the instances that the supervisor wants withdrawn, and returns those that still fail.
pub(crate) async fn confirm_failures(
    checker: &Checker,
    model: &SystemModel,
    asked: impl IntoIterator<Item = &InstanceId>,
) -> Checks {
    let asked = asked.into_iter().filter_map(|id| model.instances.get(id));
    let asked: Vec<_> = asked.filter(|it| it.is_in_service()).collect();
    let mut checks = checker.check_all(model, asked, TRIES).await;
    checks.retain(|_, it| it.verdict != Verdict::Healthy);
    // The supervisor has already waited long enough to treat no answer as a failure.
    for check in checks.values_mut().filter(|it| it.verdict.health() == Health::Unknown) {
        check.verdict = Verdict::Failing;
    }
    checks
}

/// Runs `work` and meanwhile calls `poll` at intervals. A call of `poll` is never cancelled.
pub(crate) async fn poll_during<T>(
    work: impl Future<Output = T>,
    mut poll: impl AsyncFnMut() -> Result<()>,
) -> Result<T> {
    let mut work = pin!(work);
    loop {
        if let Ok(done) = tokio::time::timeout(POLL_INTERVAL, &mut work).await {
            return Ok(done);
        }
        let mut polling = pin!(poll());
        tokio::select! {
            polled = &mut polling => polled?,
            done = &mut work => return polling.await.map(|()| done),
        }
    }
}
