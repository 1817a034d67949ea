//! A repair on demand: the supervisor's orders, one after another, with no brake and no retries.

use std::time::Duration;

use ancor_compiler::lower::Intent;
use ancor_compiler::system::Faults;
use ancor_store::Lease;
use jiff::Timestamp;

use super::pipeline::{Proposal, scalable};
use super::{Change, Staging, Trigger, stage};
use crate::event::Event;
use crate::executor::Controls;
use crate::reconcile::{
    self as supervisor, ChangeStatus, DecisionKind, Mode, RoundInput, SupervisorIntent,
    SupervisorState,
};
use crate::runtime::inspector::{Inspection, Inspector};
use crate::state::Context;
use crate::state::environment::Run;
use crate::state::health::{Checks, Verdict};
use crate::state::snapshot;
use crate::{Error, Result};

const BETWEEN_CHECKS: Duration = Duration::from_secs(1);
/// Enough for any failure to be confirmed.
pub(crate) const MOST_ROUNDS: usize = 3;

pub(super) struct ManualRepair {
    name: String,
    staging: Staging,
    memory: SupervisorState,
    inspector: Inspector,
    /// What was wrong at the last look.
    ailments: Vec<String>,
    /// Why repairs were refused or given up.
    obstacles: Vec<String>,
}

pub(super) async fn stage_repair<'c>(
    context: &'c Context,
    name: &str,
    staging: &Staging,
    lease: Option<&Lease>,
) -> Result<Change<'c>> {
    let staging = &Staging { no_refresh: false, ..staging.clone() };
    let environment = &snapshot::load(context, name).await?.environment;
    if let Err(refusal) = scalable(environment) {
        if environment.active.is_none() {
            return Err(refusal);
        }
        let proposal = Proposal::interrupting(environment)?;
        let change =
            stage::stage_under(context, name, Trigger::Proposed(proposal.into()), staging, lease)
                .await?;
        // With nothing to repair, only the user can say whether the change is to go on.
        return if change.revision.target.faults.failed.is_empty() {
            Err(refusal)
        } else {
            Ok(change)
        };
    }
    let (memory, inspector, ailments, obstacles) = Default::default();
    let mut manual_repair = ManualRepair {
        name: name.into(),
        staging: staging.clone(),
        memory,
        inspector,
        ailments,
        obstacles,
    };
    let change = match manual_repair.next(context, lease).await? {
        Some(change) => change,
        None if manual_repair.ailments.is_empty() => {
            // Every instance has just passed its check.
            let nothing = Proposal::from_revision(
                environment,
                Some(scalable(environment)?),
                Intent::Repair(Faults::default()),
            );
            let nothing = Proposal { checks: Some(Checks::new()), repairs: None, ..nothing };
            stage::stage_under(context, name, Trigger::Proposed(nothing.into()), staging, lease)
                .await?
        }
        None => return Err(manual_repair.shortfall()),
    };
    Ok(Change { manual_repair: Some(manual_repair), ..change })
}

impl ManualRepair {
    pub async fn run(
        mut self,
        mut change: Change<'_>,
        lease: &Lease,
        controls: &Controls<'_>,
    ) -> Result<()> {
        let (context, run) =
            (change.context, change.environment.run.clone().filter(|_| change.is_accepted));
        loop {
            let outcome = change.run_under(lease, controls).await;
            match &outcome {
                Ok(()) if *controls.halt.borrow() => return Err(self.shortfall()),
                Err(Error::Unfinished { failures })
                    if !failures.is_empty() && !*controls.halt.borrow() =>
                {
                    (controls.observer)(Event::Preparing(&failures[0].to_string()));
                }
                Ok(()) => {}
                Err(_) => return outcome,
            }
            let Some(next) = self.next(context, Some(lease)).await? else {
                return outcome.and_then(|()| {
                    if self.ailments.is_empty() { Ok(()) } else { Err(self.shortfall()) }
                });
            };
            change = next;
            (controls.observer)(Event::Preparing(&format!(
                "Next: {}",
                change.revision.cause.as_deref().unwrap_or_default()
            )));
            if let Some(run) = &run {
                change.accept_under(lease, Run { error: None, ..run.clone() }).await?;
            }
        }
    }

    async fn next<'a>(
        &mut self,
        context: &'a Context,
        lease: Option<&Lease>,
    ) -> Result<Option<Change<'a>>> {
        while let Some(order) = self.order(context).await? {
            let withdraws = matches!(&order.intent, Intent::Repair(it) if it.failed.values().any(|it| it.remedy.is_none()));
            let staged = stage::stage_under(
                context,
                &self.name,
                Trigger::Ordered(&order),
                &self.staging,
                lease,
            )
            .await;
            let decisions = self.memory.give(order, None, Timestamp::now());
            match staged {
                Ok(mut change) => {
                    change.plan.add_notes(decisions.iter().map(ToString::to_string));
                    change.plan.add_notes(
                        withdraws.then(|| "further plans repair what this one withdraws".into()),
                    );
                    return Ok(Some(change));
                }
                Err(error @ (Error::Store(_) | Error::Unreadable(_) | Error::Locked { .. })) => {
                    return Err(error);
                }
                Err(error) => self.obstacles.push(error.in_one_line()),
            }
        }
        Ok(None)
    }

    async fn order(&mut self, context: &Context) -> Result<Option<SupervisorIntent>> {
        let environment = &snapshot::load(context, &self.name).await?.environment;
        let status = if environment.active.is_some() {
            ChangeStatus::Unfinished
        } else {
            ChangeStatus::Idle
        };
        let (mode, settings) =
            (Mode::Demanded { force: self.staging.waivers.force }, &context.config.supervisor);
        for round in 0..MOST_ROUNDS {
            tokio::time::sleep(if round == 0 { Duration::ZERO } else { BETWEEN_CHECKS }).await;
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
            let outcome = supervisor::decide(&mut self.memory, &input);
            let given_up = outcome.decisions.iter().filter(|it| it.kind == DecisionKind::GiveUp);
            self.obstacles.extend(given_up.map(|it| format!("for {}, {}", it.subject, it.reason)));

            let ailments = environment.model.by_role().into_values().flatten().filter_map(|it| {
                let (name, check) = (&it.placement.name, checks.get(&it.placement.id));
                Some(match check.filter(|it| it.verdict != Verdict::Healthy) {
                    Some(check)
                        if check.verdict == Verdict::Unreachable && it.failure.is_none() =>
                    {
                        format!(
                            "{name} does not answer ({}; --force takes it for failed)",
                            check.detail
                        )
                    }
                    Some(check) => format!("{name} has failed ({})", check.detail),
                    None => format!("{name} has failed ({})", it.failure.as_ref()?),
                })
            });
            self.ailments = ailments.collect();
            if outcome.order.is_some() || self.ailments.is_empty() {
                return Ok(outcome.order);
            }
        }
        Ok(None)
    }

    fn shortfall(&self) -> Error {
        let listed = |lines: &[String]| {
            let more = (lines.len() > 5).then(|| format!("and {} more", lines.len() - 5));
            lines
                .iter()
                .take(5)
                .cloned()
                .chain(more)
                .map(|it| format!("\n  {it}"))
                .collect::<String>()
        };
        Error::Site(
            format!(
                "`{}` is not whole:{}{}",
                self.name,
                listed(&self.ailments),
                listed(&self.obstacles)
            )
            .into(),
        )
    }
}
