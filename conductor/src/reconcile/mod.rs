//! What the supervisor decides: a pure function of what it remembers, what it sees and the time.
//!
//! It only chooses an [`Intent`]. That is lowered, planned, verified and run as a user's would be, with
//! no waiver but for downtime that has already begun.

pub(crate) mod cause;
mod circuit_breaker;
mod decision;
mod drift;
mod lifetime;
mod records;
mod remedy;
mod repair;
mod role_index;
mod rotate;
mod scale;
mod state;
mod withdrawal;

use ancor_compiler::lower::Intent;
use ancor_compiler::system::{Faults, Instance, SystemModel};
use ancor_compiler::target::{Purpose, Target};
use ancor_sites::layout::Drift;
use jiff::Timestamp;

use crate::config::Settings;
use crate::state::endpoint::endpoints;
use crate::state::environment::Environment;
use crate::state::health::{Checks, Verdict};
pub use crate::state::lifetime::Lifetime;
pub use decision::{Decision, DecisionKind};
pub(crate) use records::{SupervisorRecord, load_settings};
pub(crate) use remedy::slot_of;
pub use state::SupervisorState;

/// All that one round knows.
pub struct RoundInput<'a> {
    pub environment: &'a Environment,
    pub status: ChangeStatus,
    pub checks: &'a Checks,
    /// If the sites have been asked in this round.
    pub drift: Option<&'a [Drift]>,
    pub mode: Mode,
    pub lifetime: Option<Lifetime>,
    pub settings: &'a Settings,
    /// When its checks began.
    pub began: Timestamp,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeStatus {
    Idle,
    /// A change is running, or a server is about to go on with one.
    Busy,
    /// A change of the supervisor's own has failed.
    Unfinished,
    /// A user's change has failed, and only a user can say whether to finish or undo it.
    AwaitingUser,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Unattended,
    Paused,
    /// A user is waiting for a repair. With `force`, what does not answer has failed.
    Demanded {
        force: bool,
    },
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub decisions: Vec<Decision>,
    pub intent: Option<SupervisorIntent>,
}

/// A change to make. It counts only once [`SupervisorState::give`] has it, since a user may come first.
#[derive(Clone, Debug)]
pub struct SupervisorIntent {
    /// Of the environment that it was decided on.
    pub revision: u64,
    pub intent: Intent,
    pub decisions: Vec<Decision>,
    /// Those of its round.
    pub checks: Checks,
    /// The cases that it is for, and what it tries for each.
    attempts: Vec<(String, remedy::NextStep)>,
    /// What backs off by it.
    backoff_key: Option<String>,
}

/// One round, as its parts share it.
struct RoundContext<'a> {
    input: &'a RoundInput<'a>,
    model: &'a SystemModel,
    target: &'a Target,
    state: &'a mut SupervisorState,
    decisions: Vec<Decision>,
}

pub fn decide(state: &mut SupervisorState, input: &RoundInput) -> Outcome {
    let Some(latest) = input.environment.latest() else { return Outcome::default() };
    let (model, target) = (&input.environment.model, &latest.target);
    state.clamp_future_times(input.now);
    let mut round = RoundContext { input, model, target, state, decisions: Vec::new() };
    let intent =
        round.choose_intent().map(|it| SupervisorIntent { checks: input.checks.clone(), ..it });
    let decisions = round.decisions;
    (state.at, state.rounds) = (Some(input.now), state.rounds + 1);
    Outcome { decisions, intent }
}

impl ChangeStatus {
    pub fn of(environment: &Environment, is_leased: bool) -> Self {
        match &environment.active {
            _ if is_leased => Self::Busy,
            None => Self::Idle,
            Some(_) if environment.run.as_ref().is_some_and(|it| it.error.is_none()) => Self::Busy,
            Some(it) if it.cause.is_some() && it.target.purpose != Purpose::Teardown => {
                Self::Unfinished
            }
            Some(_) => Self::AwaitingUser,
        }
    }
}

impl SupervisorIntent {
    /// For the history.
    pub fn cause(&self) -> String {
        let mut lines: Vec<_> = self.decisions.iter().take(3).map(ToString::to_string).collect();
        lines.extend(
            (self.decisions.len() > 3).then(|| format!("and {} more", self.decisions.len() - 3)),
        );
        lines.join("; ")
    }
}

impl RoundContext<'_> {
    fn choose_intent(&mut self) -> Option<SupervisorIntent> {
        let RoundInput { mode, status, .. } = *self.input;
        if mode == Mode::Paused {
            self.state.forget_checks();
            return None;
        }
        if mode == Mode::Unattended {
            self.update_circuit_breaker();
            self.warn_of_expiry();
        }
        self.state.update_streaks(self.input);
        if status == ChangeStatus::Busy {
            return self.state.circuit_breaker.is_none().then(|| self.withdrawal()).flatten();
        }
        self.report_last_change();
        let correct_drift = self.correct_drift();
        if self.state.circuit_breaker.is_some() {
            // With its jump host gone, a whole site is out of reach until that is made again.
            return correct_drift.filter(|it| {
                status == ChangeStatus::Idle && it.intent == Intent::Repair(Faults::default())
            });
        }
        let repair = self.repair();
        match status {
            _ if mode != Mode::Unattended => repair.or(correct_drift),
            ChangeStatus::Idle => {
                let scale = self.scale();
                self.expire().or(repair).or(correct_drift).or(scale).or_else(|| self.rotate())
            }
            ChangeStatus::Unfinished => self.expire().or(repair),
            _ => self.expire().or_else(|| self.withdrawal()),
        }
    }

    /// Says what has become of the last change.
    fn report_last_change(&mut self) {
        let environment = self.input.environment;
        let unfinished = environment.active.as_ref().map(|active| {
            let why = self.obstacle();
            let revision = format!("revision {}", environment.header.revision);
            let (kind, advice) = match self.input.status {
                ChangeStatus::AwaitingUser => (
                    DecisionKind::Failed,
                    ". Failed instances are only withdrawn until it is finished or undone",
                ),
                _ if active.target.purpose == Purpose::Repair => (DecisionKind::Wait, ""),
                _ => (DecisionKind::Failed, ""),
            };
            self.decision(kind, revision, format!("the change is unfinished: {why}{advice}"))
        });
        self.report_once("unfinished", unfinished);
        if environment.active.is_some() {
            return;
        }
        self.state.backoffs.remove(repair::SETTLE_KEY);
        let blueprint = Some(self.target.blueprint.id());
        if self.state.blueprint != blueprint {
            // A new spec may be the cure for what was given up.
            self.state.incidents.values_mut().for_each(remedy::Incident::reset_attempts);
            (self.state.blueprint, self.state.is_announced) = (blueprint, false);
        }
        let is_all_up = self.input.checks.values().all(|it| it.verdict == Verdict::Healthy)
            && self.target.withdrawn.is_empty();
        if is_all_up
            && self.input.mode == Mode::Unattended
            && !std::mem::replace(&mut self.state.is_announced, true)
        {
            let urls = endpoints(self.model).into_iter().map(|it| format!(", {}", it.url));
            let reason = format!("every instance is healthy{}", urls.collect::<String>());
            self.report(DecisionKind::Ready, &environment.name, reason);
        }
    }

    /// Why the last change is unfinished.
    fn obstacle(&self) -> String {
        let of_step = || {
            let it = self
                .model
                .instances
                .values()
                .find(|it| it.error.is_some() && it.error != it.failure)?;
            Some(format!("{}: {}", it.placement.name, it.error.as_ref()?))
        };
        let of_run = self.input.environment.run.as_ref().and_then(|it| it.error.clone());
        of_run.or_else(of_step).unwrap_or("a step has failed, or it was interrupted".into())
    }

    /// Whether all that is in service has passed its check, or has been given up.
    fn is_all_healthy(&self) -> bool {
        let in_service = |id| {
            self.model
                .instances
                .get(id)
                .is_some_and(|it| it.failure.is_none() && !self.is_given_up(it))
        };
        self.input.checks.iter().all(|(id, it)| it.verdict == Verdict::Healthy || !in_service(id))
    }

    fn verdict(&self, instance: &Instance) -> Option<Verdict> {
        self.input.checks.get(&instance.placement.id).map(|it| it.verdict)
    }

    fn serves(&self, instance: &Instance) -> bool {
        remedy::is_ready(instance) && self.verdict(instance) == Some(Verdict::Healthy)
    }

    fn decision(
        &self,
        kind: DecisionKind,
        subject: impl ToString,
        reason: impl ToString,
    ) -> Decision {
        Decision {
            at: self.input.now,
            kind,
            subject: subject.to_string(),
            reason: reason.to_string(),
        }
    }

    fn report(&mut self, kind: DecisionKind, subject: impl ToString, reason: impl ToString) {
        self.decisions.push(self.decision(kind, subject, reason));
    }

    fn report_once(&mut self, topic: &str, decisions: impl IntoIterator<Item = Decision>) {
        self.decisions.extend(self.state.keep_new(topic, decisions));
    }

    /// An order, unless the last with this `pace` was too recent.
    fn intent_unless_backing_off(
        &self,
        backoff_key: String,
        intent: Intent,
        decisions: Vec<Decision>,
    ) -> Option<SupervisorIntent> {
        self.is_due(&backoff_key).then(|| SupervisorIntent {
            backoff_key: Some(backoff_key),
            ..self.new_intent(intent, decisions)
        })
    }

    fn is_due(&self, backoff_key: &str) -> bool {
        let last = self.state.backoffs.get(backoff_key);
        last.is_none_or(|it| self.input.mode == Mode::Unattended && it.has_elapsed(self.input))
    }

    fn new_intent(&self, intent: Intent, decisions: Vec<Decision>) -> SupervisorIntent {
        let (revision, checks) = (self.input.environment.header.revision, Checks::new());
        SupervisorIntent {
            revision,
            intent,
            decisions,
            checks,
            attempts: Vec::new(),
            backoff_key: None,
        }
    }
}
