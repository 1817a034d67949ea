//! Runs the supervisor's rounds for one environment. A round checks the instances, decides what to
//! do, stages the resulting change and stores the results.

use std::collections::BTreeMap;

use ancor_compiler::lower::Intent;
use ancor_compiler::system::SystemModel;
use ancor_store::Write;
use jiff::Timestamp;

use crate::change::{self, Change, StageOptions, StagedWithdrawal, Trigger};
use crate::reconcile::{self, ChangeStatus, Decision, Mode, Outcome, RoundInput, SupervisorRecord};
use crate::runtime::agents;
use crate::runtime::inspector::{Inspection, Inspector, is_checkable};
use crate::state::health::{self, Sample};
use crate::state::{Checks, Context, Verdict, kinds, notes, put, snapshot};
use crate::{Error, Result, notify, query};

/// Limits the size of the single record that holds a round's samples.
const MAX_SAMPLED_ROLES: usize = 200;
const KEPT_SAMPLES: u64 = 720;

pub struct Supervisor<'a> {
    context: &'a Context,
    name: String,
    clock: &'a dyn Fn() -> Timestamp,
    inspector: Inspector,
    drift_checked_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct Round<'a> {
    pub decisions: Vec<Decision>,
    /// The caller must run this. It holds the environment's lease, and rounds may continue.
    pub work: Option<StagedWork<'a>>,
}

pub enum StagedWork<'a> {
    Change(Box<Change<'a>>),
    Withdrawal(Box<StagedWithdrawal<'a>>),
}

impl<'a> Supervisor<'a> {
    /// The caller must ensure that an environment has only one supervisor at a time.
    pub fn new(context: &'a Context, name: &str, clock: &'a dyn Fn() -> Timestamp) -> Self {
        let inspector = Inspector::default();
        Self { context, name: name.into(), clock, inspector, drift_checked_at: None }
    }

    /// Fails with [`Error::NotFound`] once the environment is gone.
    pub async fn round(&mut self) -> Result<Round<'a>> {
        let round = self.run_round().await;
        let is_gone = match snapshot::load(self.context, &self.name).await {
            Ok(snapshot) => snapshot.environment.is_removed(),
            Err(error) => matches!(error, Error::NotFound { .. }),
        };
        if is_gone {
            // A removal that ended during the round has not deleted the round's records.
            kinds::refuse_unknown_kinds(self.context, &self.name).await?;
            self.context.notes(&self.name).prune(None).await?;
        }
        round
    }

    async fn run_round(&mut self) -> Result<Round<'a>> {
        let (context, began) = (self.context, (self.clock)());
        let (settings, notes) = (&context.config.supervisor, context.notes(&self.name));
        let first = query::load_read_model(context, &self.name).await?;
        let before = first.environment();
        if before.latest().is_none() {
            return Ok(Round::default());
        }
        let was_busy = ChangeStatus::of(before, first.is_locked()) == ChangeStatus::Busy;
        let drift_age = self.drift_checked_at.map(|it| began.duration_since(it).unsigned_abs());
        let is_drift_check_due = drift_age.is_none_or(|it| it >= settings.drift);
        let Inspection { mut checks, drift } =
            self.inspector.inspect(context, before, was_busy, is_drift_check_due).await;
        if is_drift_check_due && !was_busy {
            self.drift_checked_at = Some(began);
            let answers =
                |id: &_| checks.get(id).is_none_or(|it| it.verdict != Verdict::Unreachable);
            agents::upgrade_all(context, before, self.inspector.providers(), answers).await?;
        }

        let second = query::load_read_model(context, &self.name).await?;
        let environment = second.environment();
        let mut status = ChangeStatus::of(environment, second.is_locked());
        let (old, new) = (&before.header, &environment.header);
        if was_busy || (&old.id, old.revision) != (&new.id, new.revision) {
            status = ChangeStatus::Busy;
        }
        // Ignore a role that is being removed, whose members may fail for lack of each other.
        let roles = environment.latest().map(|it| &it.target.blueprint.roles);
        let is_removed = |role| roles.is_none_or(|it| !it.contains_key(role));
        checks.retain(|id, _| {
            environment.model.instances.get(id).is_some_and(|it| {
                is_checkable(it, status == ChangeStatus::Busy)
                    && !(status == ChangeStatus::Busy && is_removed(&it.placement.role))
                    && it.published == before.model.instances[id].published
            })
        });

        let supervision = reconcile::load_settings(context, environment).await?;
        let mut record = SupervisorRecord::load(context, environment).await?;
        let mode = if supervision.is_paused { Mode::Paused } else { Mode::Automatic };
        let (lifetime, now) = (supervision.lifetime, (self.clock)());
        let input = RoundInput {
            environment,
            status,
            checks: &checks,
            drift: drift.as_deref(),
            mode,
            lifetime,
            settings,
            began,
            now,
        };
        let Outcome { mut decisions, intent } = reconcile::decide(&mut record.state, &input);
        let mut work = None;
        if let Some(intent) = intent {
            let staged = match (status, &intent.intent) {
                (ChangeStatus::Busy, _) => {
                    // The process that runs the change makes the withdrawal.
                    let failed = Vec::from_iter(intent.failures().into_keys());
                    notes.set(notes::WITHDRAW, &failed).await.map(|()| None)
                }
                (ChangeStatus::AwaitingUser, Intent::Repair(_)) => {
                    let staged = change::stage_withdrawal(context, &self.name, &intent).await;
                    staged.map(|it| Some(StagedWork::Withdrawal(it.into())))
                }
                _ => {
                    let trigger = Trigger::FromSupervisor(&intent);
                    let actor = Some("supervisor".into());
                    let options = StageOptions { actor, ..StageOptions::default() };
                    let staged = change::stage_trigger(context, &self.name, trigger, &options);
                    Box::pin(staged).await.map(|it| Some(StagedWork::Change(it.into())))
                }
            };
            match staged {
                // Another change took the lease first, so the intent does not count as an attempt.
                Err(Error::Locked { .. }) => {}
                Err(error @ (Error::Store(_) | Error::Unreadable(_))) => return Err(error),
                staged => {
                    let refusal = staged.as_ref().err().map(Error::in_one_line);
                    decisions.extend(record.state.record_intent(intent, refusal, (self.clock)()));
                    work = staged.unwrap_or_default();
                    self.drift_checked_at = None;
                }
            }
        }

        tracing::debug!(
            environment = self.name,
            instances_checked = checks.len(),
            decisions = ?Vec::from_iter(decisions.iter().map(Decision::to_string)),
            "supervisor round"
        );
        notify::enqueue(context, &self.name, &decisions, now).await?;
        let mut batch = notes.write_checks(&checks, now).await?;
        batch.push(write_samples(&environment.model, &checks, record.state.rounds, now)?);
        batch.extend(record.write(&decisions)?);
        notes.write(batch).await?;
        Ok(Round { decisions, work })
    }
}

/// The samples form a ring buffer, so this write overwrites the oldest round.
fn write_samples(model: &SystemModel, checks: &Checks, round: u64, at: Timestamp) -> Result<Write> {
    let mut samples = BTreeMap::new();
    for (role, members) in model.by_role().into_iter().take(MAX_SAMPLED_ROLES) {
        let in_service = members.iter().filter(|it| it.failure.is_none());
        let checked: Vec<_> = in_service.filter_map(|it| checks.get(&it.placement.id)).collect();
        let count = members.iter().filter(|it| !it.leaving).count();
        samples.insert(role, Sample::of(&checked, count, at));
    }
    put(health::SAMPLES, (round % KEPT_SAMPLES).to_string(), Some(&samples))
}
