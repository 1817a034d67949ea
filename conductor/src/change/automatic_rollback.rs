//! Undoes a failed rollout of a role that has `rollout.on_failure: rollback`.

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::Waivers;
use ancor_compiler::requirement::OnFailure;
use ancor_compiler::target::Purpose;
use ancor_store::Lease;

use super::pipeline::Proposal;
use super::request::replaced_secret;
use super::run::progress;
use super::stage::{stage_leased, stage_past_withdrawals};
use super::{Change, ChangeError, StageOptions, Trigger};
use crate::event::StepFailure;
use crate::executor::Controls;
use crate::state::Run;
use crate::{Error, Result};

impl Change<'_> {
    /// Returns an error even if the rollback succeeds, because the requested change has failed.
    pub(super) async fn roll_back_if_asked(
        &self,
        outcome: Result<()>,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        let Err(Error::Unfinished { failures }) = &outcome else { return outcome };
        let is_rollout = matches!(self.revision.target.purpose, Purpose::Spec | Purpose::Replace);
        let failure = failures.iter().find(|it| is_rollout && self.asks_for_rollback(it));
        let committed = self.environment.committed.as_ref().filter(|_| !controls.is_halted());
        let Some((failure, committed)) = failure.zip(committed) else { return outcome };

        progress(controls, "The rollout has failed. Rolling it back, as its `on_failure` asks.");
        // Secrets are rolled back too, because a new secret may have caused the failure.
        let Self { context, environment, revision, .. } = self;
        let secret = replaced_secret(&revision.target.blueprint, &committed.target.blueprint);
        if let Some(path) = secret {
            let warning =
                format!("warning: the secret at `{path}` goes back to its earlier value too");
            progress(controls, &warning);
        }
        // The rollback may cause the downtime that the change was allowed, but must lose no data.
        let waivers = Waivers { data_loss: false, ..revision.waivers.clone() };
        let name = &environment.name;
        let options =
            StageOptions { actor: self.revision.actor.clone(), ..StageOptions::default() };
        let stage = || {
            let back = Proposal::from_revision(environment, Some(committed), Intent::Rollback);
            let back = Proposal { waivers: waivers.clone(), ..back };
            stage_leased(context, name, Trigger::Proposed(back.into()), &options, Some(lease))
        };
        let mut back = match stage_past_withdrawals(context, lease, controls, stage).await {
            Ok(back) => back,
            Err(error) => {
                let (why, help) = (error.in_one_line(), "Run `ancor environment rollback`");
                progress(controls, &format!("warning: cannot roll back: {why}. {help}"));
                return outcome;
            }
        };
        if let Some(run) = self.environment.run.clone().filter(|_| self.is_accepted) {
            back.accept_leased(lease, Run { error: None, ..run }).await?;
        }
        back.run_under(lease, controls).await?;
        Err(ChangeError::RolledBack(failure.clone()).into())
    }

    fn asks_for_rollback(&self, failure: &StepFailure) -> bool {
        let instance = self.environment.model.instance_named(&failure.step.subject);
        let role =
            instance.and_then(|it| self.revision.target.blueprint.roles.get(&it.placement.role));
        role.is_some_and(|it| it.rollout.on_failure == OnFailure::Rollback)
    }
}
