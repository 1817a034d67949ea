//! Withdraws failed instances when the supervisor cannot plan a repair, because a change is running
//! or a user's change is unfinished. To withdraw an instance is to take it out of its importers'
//! member lists.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::name::InstanceId;
use ancor_store::{Lease, Write};

use super::takeover::with_stored_halt;
use super::{Change, ChangeError, pipeline, run};
use crate::executor::{self, Controls, Effects, Withdrawal};
use crate::reconcile::SupervisorIntent;
use crate::state::{Check, Checks, Context, Environment, Verdict, kinds, notes, secrets};
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A withdrawal that holds the lease of an environment in which a user's change is unfinished.
pub struct StagedWithdrawal<'a> {
    context: &'a Context,
    lease: Lease,
    environment: Environment,
    effects: Effects,
    found: Checks,
}

impl StagedWithdrawal<'_> {
    /// Updates the member lists without resuming the change. A user's command can halt this.
    pub async fn run(self, controls: &Controls<'_>) -> Result<()> {
        let Self { context, lease, mut environment, effects, mut found } = self;
        let (store, notes) = (context.store(), context.notes(&environment.name));
        let run = run_id(environment.header.revision);
        let withdraw = async |controls: &Controls| {
            let mut withdrawal = Withdrawal::new(store, &lease, &effects, controls);
            withdrawal.run(&mut environment, &mut found).await.map(|()| withdrawal.failures)
        };
        let failures = with_stored_halt(&notes, &run, controls, withdraw).await;
        drop(lease);
        end_withdrawal(context, &environment.name, environment.header.revision).await?;
        let failures = failures?;
        if failures.is_empty() { Ok(()) } else { Err(Error::Unfinished { failures }) }
    }
}

impl Change<'_> {
    /// Calls [`withdrawing_during`]. The caller must pass the returned checks to `reload_after`.
    pub(super) async fn withdrawing_during<T>(
        &self,
        lease: &Lease,
        controls: &Controls<'_>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, Checks)> {
        let work = Box::pin(lease.deadline.clone().during(work));
        let (done, withdrawn) = withdrawing_during(self.context, lease, controls, work).await?;
        Ok((done?, withdrawn))
    }

    /// Reloads the model if instances were withdrawn, since a withdrawal changes only the store.
    pub(super) async fn reload_after(&mut self, withdrawn: &Checks) -> Result<()> {
        if !withdrawn.is_empty() {
            let stored = self.context.environment(&self.environment.name).await?;
            self.environment.model = stored.model;
            self.environment.header.revision = stored.header.revision;
            self.environment.header.changed_at = stored.header.changed_at;
        }
        Ok(())
    }

    /// Waits until the supervisor needs the environment for a withdrawal. Call this while a change
    /// holds the lease but has not begun, and drop the change when this returns.
    pub async fn wait_for_withdrawal_request(&self) -> Error {
        let requests = async || {
            let taken = notes::take_withdrawals(self.context.store(), &self.environment.name);
            taken.await.unwrap_or_default()
        };
        // Discard old requests. The supervisor repeats a current request in each round.
        requests().await;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            // The plan already handles the instances that were failing when it was made.
            let new = &requests().await - &self.plan.observed().unhealthy;
            if let Some(it) = new.iter().find_map(|id| self.environment.model.instances.get(id)) {
                let instance = it.placement.name.clone();
                return ChangeError::FailedSincePlanned { instance }.into();
            }
        }
    }
}

/// Takes the lease for a withdrawal. A note in the store exists from before the lease until after
/// it, so that a user's command that finds the environment locked can ask the holder to halt.
pub(crate) async fn stage_withdrawal<'c>(
    context: &'c Context,
    name: &str,
    decided: &SupervisorIntent,
) -> Result<StagedWithdrawal<'c>> {
    context.notes(name).set(notes::WITHDRAWING, &(decided.revision + 1)).await?;
    let taking = async {
        let lease = context.store.lease(name).await?;
        kinds::refuse_unknown_kinds(context, name).await?;
        context.check_store(name).await?;
        let mut environment = context.environment(name).await?;
        if environment.active.is_none() || environment.header.revision != decided.revision {
            return Err(Error::Locked { environment: name.into(), holder: "someone else".into() });
        }
        let mut effects = withdrawal_effects(context, &environment).await?;
        effects.aborts_ready_checks = true;
        // The member lists in stored plans predate the withdrawal.
        context.store.write(&lease, vec![environment.outdate_plans()?]).await?;
        Ok(StagedWithdrawal { context, lease, environment, effects, found: decided.failures() })
    };
    let staged = taking.await;
    if staged.is_err() {
        end_withdrawal(context, name, decided.revision + 1).await?;
    }
    staged
}

async fn end_withdrawal(context: &Context, name: &str, revision: u64) -> Result<()> {
    let notes = context.notes(name);
    if notes.get(notes::WITHDRAWING).await? == Some(revision) {
        notes.write(vec![Write::DeleteKind(notes::WITHDRAWING)]).await?;
    }
    Ok(())
}

/// Returns the id by which a running withdrawal can be asked to halt.
pub(super) async fn running_withdrawal(
    context: &Context,
    environment: &Environment,
) -> Result<Option<String>> {
    let revision = context.notes(&environment.name).get(notes::WITHDRAWING).await?;
    // A server that has died leaves its note behind.
    Ok(revision.filter(|it| *it >= environment.header.revision).map(run_id))
}

/// Runs `work` while serving the supervisor's withdrawal requests. `work` must change no instance.
/// Also returns the withdrawn instances. If there are any, the stored model has changed.
pub(super) async fn withdrawing_during<T>(
    context: &Context,
    lease: &Lease,
    controls: &Controls<'_>,
    work: impl Future<Output = T>,
) -> Result<(T, Checks)> {
    let (name, mut withdrawn) = (&lease.space, Checks::new());
    let look = async || {
        let asked = notes::take_withdrawals(context.store(), name).await.unwrap_or_default();
        let withdrawing = withdraw(context, lease, controls, &asked, &mut withdrawn);
        if !asked.is_empty()
            && let Err(error) = Box::pin(withdrawing).await
        {
            let why = error.in_one_line();
            run::progress(controls, &format!("warning: cannot withdraw a failed instance: {why}"));
        }
        Ok(())
    };
    let done = executor::poll_during(work, look).await?;
    Ok((done, withdrawn))
}

async fn withdraw(
    context: &Context,
    lease: &Lease,
    controls: &Controls<'_>,
    asked: &BTreeSet<InstanceId>,
    withdrawn: &mut Checks,
) -> Result<()> {
    kinds::refuse_unknown_kinds(context, &lease.space).await?;
    let mut environment = context.environment(&lease.space).await?;
    let effects = withdrawal_effects(context, &environment).await?;
    let model = &environment.model;
    let mut found = executor::confirm_failures(&effects.checker, model, asked).await;
    found.extend(asked.iter().filter_map(|id| {
        let why = model.instances.get(id)?.failure.as_ref()?;
        Some((id.clone(), Check::new(Verdict::Failing, why)))
    }));
    if found.is_empty() || !Withdrawal::would_update_a_list(model, &effects.target, &found) {
        return Ok(());
    }
    context.check_store(&environment.name).await?;
    withdrawn.extend(found);
    context.store.write(lease, vec![environment.outdate_plans()?]).await?;
    let mut withdrawal = Withdrawal::new(context.store(), lease, &effects, controls);
    withdrawal.run(&mut environment, withdrawn).await
}

async fn withdrawal_effects(context: &Context, environment: &Environment) -> Result<Effects> {
    let Some(latest) = environment.latest() else {
        return Err(ChangeError::NothingToWithdraw { environment: environment.name.clone() }.into());
    };
    let connections = pipeline::connect(context, environment, BTreeSet::new(), false).await?;
    let vault =
        secrets::vault_for(context, environment, &latest.target.blueprint, false, false).await?;
    run::build_effects(context, environment, &latest.target, &connections.providers, &vault).await
}

fn run_id(revision: u64) -> String {
    format!("withdrawal {revision}")
}
