//! The supervisor's withdrawals from an environment that it cannot plan a repair for: one in which a
//! change is running, or in which a user's change is unfinished.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::lower::Intent;

use super::{Change, Conductor};
use crate::executor::{self, Controls};
use crate::health::{Check, Checks, Verdict};
use crate::supervisor::Order;
use crate::{Error, Result, notes};

const LOOKS: Duration = Duration::from_millis(500);

impl Change<'_> {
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
                ));
            }
        }
    }
}

impl Conductor {
    /// Asks whichever process runs the change to withdraw the order's instances.
    pub(super) async fn ask_to_withdraw(&self, name: &str, order: &Order) -> Result<()> {
        notes::ask_to_withdraw(self.store(), name, &failed(order).into_keys().collect()).await
    }

    /// Corrects the lists, and leaves the unfinished change where it is.
    pub(super) async fn withdraw(&self, name: &str, order: &Order) -> Result<()> {
        let lease = self.store.lease(name).await?;
        self.refuse_unknown_kinds(name).await?;
        self.check_store(name).await?;
        let mut environment = self.environment(name).await?;
        let active =
            environment.active.clone().filter(|_| environment.header.revision == order.revision);
        let Some(active) = active else {
            return Err(Error::Locked { environment: name.into(), holder: "someone else".into() });
        };
        let connections = self.connect(&environment, BTreeSet::new(), false).await?;
        let vault = self.vault_for(&environment, &active.target.blueprint, false, false).await?;
        let effects =
            self.effects(&environment, &active.target, &connections.providers, &vault).await?;
        // A plan that was made before this has the lists as they were.
        environment.header.revision += 1;
        environment.header.changed_at = environment.header.revision;
        self.store.write(&lease, vec![environment.write_header()?]).await?;
        let halt = tokio::sync::watch::channel(false).1;
        let controls =
            Controls { parallelism: None, retries: 0, observer: &|_| {}, halt, pilot: None };
        let failures = executor::withdraw(
            self.store(),
            &lease,
            &mut environment,
            &failed(order),
            &effects,
            &controls,
        )
        .await?;
        if failures.is_empty() { Ok(()) } else { Err(Error::Unfinished { failures }) }
    }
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
