//! The supervisor's withdrawals from an environment that it cannot plan a repair for: one in which a
//! change is running, or in which a user's change is unfinished.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::lower::Intent;
use ancor_compiler::name::InstanceId;
use ancor_store::{Lease, Write};

use super::Change;
use super::takeover::with_stored_halt;
use crate::event::Event;
use crate::executor::{self, Controls, Effects, Withdrawal};
use crate::reconcile::Order;
use crate::state::context::Conductor;
use crate::state::environment::Environment;
use crate::state::health::{Check, Checks, Verdict};
use crate::state::notes;
use crate::state::record::put;
use crate::{Error, Result};

const LOOKS: Duration = Duration::from_millis(500);

/// Holds an environment in which a user's change is unfinished.
pub struct StagedWithdrawal<'a> {
    conductor: &'a Conductor,
    lease: Lease,
    environment: Environment,
    effects: Effects,
    found: Checks,
}

impl StagedWithdrawal<'_> {
    /// Corrects the lists, and leaves the unfinished change where it is. It gives way to a user's command.
    pub async fn run(self, controls: &Controls<'_>) -> Result<()> {
        let Self { conductor, lease, mut environment, effects, mut found } = self;
        let (store, name) = (conductor.store(), environment.name.clone());
        let run = run_id(environment.header.revision);
        let withdraw = async |controls: &Controls| {
            let mut withdrawal = Withdrawal::new(store, &lease, &effects, controls);
            withdrawal.run(&mut environment, &mut found).await.map(|()| withdrawal.failures)
        };
        let failures = with_stored_halt(store, &name, &run, controls, withdraw).await;
        drop(lease);
        conductor.end_withdrawal(&name, environment.header.revision).await?;
        let failures = failures?;
        if failures.is_empty() { Ok(()) } else { Err(Error::Unfinished { failures }) }
    }
}

impl Change<'_> {
    /// Runs work of this change that is not a step. The caller must pass what it returns to `take_in`.
    pub(super) async fn withdrawing_during<T>(
        &self,
        lease: &Lease,
        controls: &Controls<'_>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, Checks)> {
        let (name, work) = (&self.environment.name, Box::pin(lease.tenure.clone().during(work)));
        let (done, withdrawn) =
            self.conductor.withdrawing_during(name, lease, controls, work).await?;
        Ok((done?, withdrawn))
    }

    /// Reads what a withdrawal of these instances has stored beside this change.
    pub(super) async fn take_in(&mut self, withdrawn: &Checks) -> Result<()> {
        if !withdrawn.is_empty() {
            let Environment { model, header, .. } =
                self.conductor.environment(&self.environment.name).await?;
            let own = &mut self.environment;
            (own.model, own.header.revision, own.header.changed_at) =
                (model, header.revision, header.changed_at);
        }
        Ok(())
    }

    /// For a change that holds its environment and has not begun. Returns once the supervisor needs the
    /// environment for a withdrawal, and the caller must then drop the change.
    pub async fn until_in_the_way(&self) -> Error {
        let requests = async || {
            let taken = notes::take_withdrawals(self.conductor.store(), &self.environment.name);
            taken.await.unwrap_or_default()
        };
        // An earlier change may have left one, and the supervisor asks again in each round.
        requests().await;
        loop {
            tokio::time::sleep(LOOKS).await;
            // The plan already deals with those that were failing when it was made.
            let new = &requests().await - &self.plan.observed().unhealthy;
            if let Some(it) = new.iter().find_map(|id| self.environment.model.instances.get(id)) {
                return Error::Refused(format!(
                    "nothing was changed: {} has failed since this was planned. Run the command again",
                    it.placement.name
                ).into());
            }
        }
    }
}

impl Conductor {
    /// Asks whichever process runs the change to withdraw the order's instances.
    pub(crate) async fn ask_to_withdraw(&self, name: &str, order: &Order) -> Result<()> {
        notes::ask_to_withdraw(self.store(), name, &failed(order).into_keys().collect()).await
    }

    /// Takes an environment in which a user's change is unfinished. A note outlasts the lease at both
    /// ends, so that a user's command which finds the environment locked knows that it can ask for it.
    pub(crate) async fn stage_withdrawal(
        &self,
        name: &str,
        order: &Order,
    ) -> Result<StagedWithdrawal<'_>> {
        let note = put(notes::WITHDRAWING, String::new(), Some(&(order.revision + 1)))?;
        self.store.note(&notes::space(name), vec![note]).await?;
        let staged = self.take_for_withdrawal(name, order).await;
        if staged.is_err() {
            self.end_withdrawal(name, order.revision + 1).await?;
        }
        staged
    }

    async fn end_withdrawal(&self, name: &str, revision: u64) -> Result<()> {
        if notes::get(self.store(), name, notes::WITHDRAWING).await? != Some(revision) {
            return Ok(());
        }
        Ok(self
            .store
            .note(&notes::space(name), vec![Write::DeleteKind(notes::WITHDRAWING)])
            .await?)
    }

    async fn take_for_withdrawal(&self, name: &str, order: &Order) -> Result<StagedWithdrawal<'_>> {
        let lease = self.store.lease(name).await?;
        self.refuse_unknown_kinds(name).await?;
        self.check_store(name).await?;
        let mut environment = self.environment(name).await?;
        if environment.active.is_none() || environment.header.revision != order.revision {
            return Err(Error::Locked { environment: name.into(), holder: "someone else".into() });
        }
        let effects = Effects { gives_way: true, ..self.withdrawal_effects(&environment).await? };
        self.outdate_plans(&mut environment, &lease).await?;
        Ok(StagedWithdrawal { conductor: self, lease, environment, effects, found: failed(order) })
    }

    /// The id under which a withdrawal that holds the environment can be asked to halt.
    pub(super) async fn running_withdrawal(
        &self,
        environment: &Environment,
    ) -> Result<Option<String>> {
        let revision = notes::get(self.store(), &environment.name, notes::WITHDRAWING).await?;
        // A server that has died leaves its note behind.
        Ok(revision.filter(|it| *it >= environment.header.revision).map(run_id))
    }

    /// Runs work that holds an environment and changes none of its instances, such as planning or building an
    /// image. It makes the supervisor's withdrawals meanwhile, and returns the instances that those were for.
    /// If there are any, the stored model has changed.
    pub(super) async fn withdrawing_during<T>(
        &self,
        name: &str,
        lease: &Lease,
        controls: &Controls<'_>,
        work: impl Future<Output = T>,
    ) -> Result<(T, Checks)> {
        let mut withdrawn = Checks::new();
        let look = async || {
            let asked = notes::take_withdrawals(self.store(), name).await.unwrap_or_default();
            let withdrawing = self.withdraw(name, lease, controls, &asked, &mut withdrawn);
            if !asked.is_empty()
                && let Err(error) = Box::pin(withdrawing).await
            {
                let why = error.in_one_line();
                (controls.observer)(Event::Preparing(&format!(
                    "warning: cannot withdraw a failed instance: {why}"
                )));
            }
            Ok(())
        };
        let done = executor::looking_during(work, look).await?;
        Ok((done, withdrawn))
    }

    async fn withdraw(
        &self,
        name: &str,
        lease: &Lease,
        controls: &Controls<'_>,
        asked: &BTreeSet<InstanceId>,
        withdrawn: &mut Checks,
    ) -> Result<()> {
        self.refuse_unknown_kinds(name).await?;
        let mut environment = self.environment(name).await?;
        let effects = self.withdrawal_effects(&environment).await?;
        let model = &environment.model;
        let mut found = executor::confirm(&effects.checker, model, asked).await;
        found.extend(asked.iter().filter_map(|id| {
            let why = model.instances.get(id)?.failure.as_ref()?;
            Some((id.clone(), Check::new(Verdict::Failing, why)))
        }));
        if found.is_empty() || !Withdrawal::would_correct_a_list(model, &effects.target, &found) {
            return Ok(());
        }
        self.check_store(name).await?;
        withdrawn.extend(found);
        self.outdate_plans(&mut environment, lease).await?;
        Withdrawal::new(self.store(), lease, &effects, controls)
            .run(&mut environment, withdrawn)
            .await
    }

    async fn withdrawal_effects(&self, environment: &Environment) -> Result<Effects> {
        let latest =
            environment.latest().ok_or_else(|| Error::Gone(environment.name.clone().into()))?;
        let connections = self.connect(environment, BTreeSet::new(), false).await?;
        let vault = self.vault_for(environment, &latest.target.blueprint, false, false).await?;
        self.effects(environment, &latest.target, &connections.providers, &vault).await
    }

    /// A plan that was made before a withdrawal has the lists as they were.
    async fn outdate_plans(&self, environment: &mut Environment, lease: &Lease) -> Result<()> {
        environment.header.revision += 1;
        environment.header.changed_at = environment.header.revision;
        Ok(self.store.write(lease, vec![environment.write_header()?]).await?)
    }
}

fn run_id(revision: u64) -> String {
    format!("withdrawal {revision}")
}

/// The checks of the instances that an order names. The supervisor has confirmed that each has failed.
fn failed(order: &Order) -> Checks {
    let Intent::Repair(faults) = &order.intent else { return Checks::new() };
    faults
        .failed
        .iter()
        .map(|(id, it)| (id.clone(), Check::new(Verdict::Failing, &it.why)))
        .collect()
}
