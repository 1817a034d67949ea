//! Runs `environment repair`: asks the supervisor's logic for one repair after another, without its
//! circuit breaker and without retries.

use std::time::Duration;

use ancor_compiler::lower::Intent;
use ancor_compiler::system::{Faults, Instance};
use ancor_store::Lease;
use jiff::Timestamp;

use super::pipeline::{Proposal, base_revision};
use super::run::progress;
use super::{Change, ChangeError, StageOptions, Trigger, stage_leased};
use crate::executor::Controls;
use crate::reconcile::{
    self, ChangeStatus, DecisionKind, Mode, RoundInput, SupervisorIntent, SupervisorState,
};
use crate::runtime::inspector::{Inspection, Inspector};
use crate::state::{Checks, Context, Run, Verdict, snapshot};
use crate::{Error, Result};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Enough rounds of checks to confirm any failure.
pub(crate) const MAX_ROUNDS: usize = 3;

#[derive(Default)]
pub(super) struct ManualRepair {
    name: String,
    options: StageOptions,
    state: SupervisorState,
    inspector: Inspector,
    /// Describes each instance that was not healthy in the last round of checks.
    unhealthy: Vec<String>,
    /// Why repairs were refused or given up.
    errors: Vec<String>,
}

pub(super) async fn stage_repair<'c>(
    context: &'c Context,
    name: &str,
    options: &StageOptions,
    lease: Option<&Lease>,
) -> Result<Change<'c>> {
    let options = &StageOptions { no_refresh: false, ..options.clone() };
    let environment = &snapshot::load(context, name).await?.environment;
    let stage = |proposal: Proposal| {
        stage_leased(context, name, Trigger::Proposed(proposal.into()), options, lease)
    };
    let revision = match base_revision(environment) {
        Ok(revision) => revision,
        Err(refusal) if environment.active.is_none() => return Err(refusal),
        Err(refusal) => {
            let change = stage(Proposal::interrupting(environment)?).await?;
            // With nothing to repair, only the user may resume the unfinished change.
            let repairs_nothing = change.revision.target.faults.failed.is_empty();
            return if repairs_nothing { Err(refusal) } else { Ok(change) };
        }
    };
    let mut repair =
        ManualRepair { name: name.into(), options: options.clone(), ..Default::default() };
    let change = match repair.next(context, lease).await? {
        Some(change) => change,
        None if repair.unhealthy.is_empty() => {
            // Every instance has just passed its check.
            let intent = Intent::Repair(Faults::default());
            let nothing = Proposal::from_revision(environment, Some(revision), intent);
            stage(Proposal { checks: Some(Checks::new()), repairs: None, ..nothing }).await?
        }
        None => return Err(repair.into_error()),
    };
    Ok(Change { manual_repair: Some(repair), ..change })
}

impl ManualRepair {
    pub async fn run(
        mut self,
        mut change: Change<'_>,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        let context = change.context;
        let run = change.environment.run.clone().filter(|_| change.is_accepted);
        loop {
            let outcome = change.run_under(lease, controls).await;
            let is_halted = *controls.halt.borrow();
            match &outcome {
                Ok(()) if is_halted => return Err(self.into_error()),
                Ok(()) => {}
                Err(Error::Unfinished { failures }) if !failures.is_empty() && !is_halted => {
                    progress(controls, &failures[0].to_string());
                }
                Err(_) => return outcome,
            }
            let Some(next) = self.next(context, Some(lease)).await? else {
                outcome?;
                return if self.unhealthy.is_empty() { Ok(()) } else { Err(self.into_error()) };
            };
            change = next;
            let cause = change.revision.cause.as_deref().unwrap_or_default();
            progress(controls, &format!("Next: {cause}"));
            if let Some(run) = &run {
                change.accept_leased(lease, Run { error: None, ..run.clone() }).await?;
            }
        }
    }

    async fn next<'a>(
        &mut self,
        context: &'a Context,
        lease: Option<&Lease>,
    ) -> Result<Option<Change<'a>>> {
        while let Some(decided) = self.decide(context).await? {
            let withdraws = matches!(&decided.intent,
                Intent::Repair(faults) if faults.failed.values().any(|it| it.remedy.is_none()));
            let trigger = Trigger::FromSupervisor(&decided);
            let staged = stage_leased(context, &self.name, trigger, &self.options, lease).await;
            let decisions = self.state.record_intent(decided, None, Timestamp::now());
            match staged {
                Ok(mut change) => {
                    change.plan.add_notes(decisions.iter().map(ToString::to_string));
                    let note = "later plans will repair the instances that this plan withdraws";
                    change.plan.add_notes(withdraws.then(|| note.into()));
                    return Ok(Some(change));
                }
                Err(error @ (Error::Store(_) | Error::Unreadable(_) | Error::Locked { .. })) => {
                    return Err(error);
                }
                Err(error) => self.errors.push(error.in_one_line()),
            }
        }
        Ok(None)
    }

    async fn decide(&mut self, context: &Context) -> Result<Option<SupervisorIntent>> {
        let environment = &snapshot::load(context, &self.name).await?.environment;
        let status = match environment.active {
            Some(_) => ChangeStatus::Unfinished,
            None => ChangeStatus::Idle,
        };
        let (mode, settings) =
            (Mode::Manual { force: self.options.waivers.force }, &context.config.supervisor);
        for round in 0..MAX_ROUNDS {
            tokio::time::sleep(if round == 0 { Duration::ZERO } else { CHECK_INTERVAL }).await;
            let Inspection { checks, drift } =
                self.inspector.inspect(context, environment, false, true).await;
            let (now, checks, drift) = (Timestamp::now(), &checks, drift.as_deref());
            let input = RoundInput {
                environment,
                status,
                checks,
                drift,
                mode,
                lifetime: None,
                settings,
                began: now,
                now,
            };
            let outcome = reconcile::decide(&mut self.state, &input);
            let given_up = outcome.decisions.iter().filter(|it| it.kind == DecisionKind::GiveUp);
            self.errors.extend(given_up.map(|it| format!("for {}, {}", it.subject, it.reason)));

            let instances = environment.model.by_role().into_values().flatten();
            self.unhealthy = instances.filter_map(|it| describe_failure(it, checks)).collect();
            if outcome.intent.is_some() || self.unhealthy.is_empty() {
                return Ok(outcome.intent);
            }
        }
        Ok(None)
    }

    fn into_error(self) -> Error {
        let Self { name: environment, unhealthy, errors, .. } = self;
        ChangeError::RepairIncomplete { environment, unhealthy, errors }.into()
    }
}

fn describe_failure(instance: &Instance, checks: &Checks) -> Option<String> {
    let name = &instance.placement.name;
    Some(match checks.get(&instance.placement.id).filter(|it| it.verdict != Verdict::Healthy) {
        Some(check) if check.verdict == Verdict::Unreachable && instance.failure.is_none() => {
            format!("{name} does not answer ({}; --force treats it as failed)", check.detail)
        }
        Some(check) => format!("{name} has failed ({})", check.detail),
        None => format!("{name} has failed ({})", instance.failure.as_ref()?),
    })
}
