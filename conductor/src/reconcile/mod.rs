//! The supervisor's decision logic: a pure function of its state, the checks and the time.
//!
//! [`decide`] only chooses an [`Intent`]. The intent is then planned, verified and run like a
//! user's, with no waiver except for downtime that has already begun.

pub(crate) mod cause;
mod circuit_breaker;
mod credentials;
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

use crate::config::SupervisorConfig;
use crate::error::first_few;
use crate::state::endpoint::endpoints;
use crate::state::{Check, Checks, Environment, Lifetime, Verdict};
pub use decision::{Decision, DecisionKind};
pub(crate) use records::{SupervisorRecord, load_settings};
pub(crate) use remedy::role_index_key;
pub use state::SupervisorState;
use state::{Backoff, since};

const AWAITING_USER: &str = ". Until you finish or undo the change, the supervisor withdraws \
                             failed instances but does not repair them";

pub struct RoundInput<'a> {
    pub environment: &'a Environment,
    pub status: ChangeStatus,
    pub checks: &'a Checks,
    /// `None` if this round did not ask the sites for drift.
    pub drift: Option<&'a [Drift]>,
    pub mode: Mode,
    pub lifetime: Option<Lifetime>,
    pub settings: &'a SupervisorConfig,
    /// When the round's checks began.
    pub began: Timestamp,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeStatus {
    Idle,
    /// A change is running, or a server is about to resume one.
    Busy,
    /// A change that the supervisor started has failed.
    Unfinished,
    /// A user's change has failed. Only a user may decide whether to finish or undo it.
    AwaitingUser,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Automatic,
    Paused,
    /// A user is waiting for a repair. With `force`, an unreachable instance counts as failed.
    Manual {
        force: bool,
    },
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub decisions: Vec<Decision>,
    pub intent: Option<SupervisorIntent>,
}

/// A change that the supervisor wants to make. It affects the state only once it is passed to
/// [`SupervisorState::record_intent`], because a user's change may take the lease first.
#[derive(Clone, Debug)]
pub struct SupervisorIntent {
    /// The environment's revision at the time of the decision.
    pub revision: u64,
    pub intent: Intent,
    pub decisions: Vec<Decision>,
    pub checks: Checks,
    /// The key of each incident that this intent addresses, and the step that it attempts.
    attempts: Vec<(String, remedy::Next)>,
    backoff_key: Option<String>,
}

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
    let intent = round.choose_intent();
    let intent = intent.map(|it| SupervisorIntent { checks: input.checks.clone(), ..it });
    let decisions = round.decisions;
    (state.at, state.rounds) = (Some(input.now), state.rounds + 1);
    Outcome { decisions, intent }
}

impl ChangeStatus {
    pub fn of(environment: &Environment, is_leased: bool) -> Self {
        match &environment.active {
            _ if is_leased => Self::Busy,
            None => Self::Idle,
            Some(_) if environment.live_run().is_some() => Self::Busy,
            Some(it) if it.is_supervisors() => Self::Unfinished,
            Some(_) => Self::AwaitingUser,
        }
    }
}

impl SupervisorIntent {
    /// Summarizes the decisions for the environment's history.
    pub fn cause(&self) -> String {
        first_few(&self.decisions, 3).join("; ")
    }

    /// Returns a failing check for each instance whose failure the supervisor has confirmed.
    pub(crate) fn failures(&self) -> Checks {
        let Intent::Repair(faults) = &self.intent else { return Checks::new() };
        let check = |why| Check::new(Verdict::Failing, why);
        faults.failed.iter().map(|(id, it)| (id.clone(), check(&it.why))).collect()
    }
}

impl RoundContext<'_> {
    fn choose_intent(&mut self) -> Option<SupervisorIntent> {
        let RoundInput { mode, status, .. } = *self.input;
        if mode == Mode::Paused {
            self.state.forget_checks();
            return None;
        }
        if mode == Mode::Automatic {
            self.update_circuit_breaker();
            self.warn_of_expiry();
        }
        self.state.update_streaks(self.input);
        if status == ChangeStatus::Busy {
            return self.state.circuit_breaker.is_none().then(|| self.withdrawal()).flatten();
        }
        self.report_last_change();
        let drift_repair = self.correct_drift();
        if self.state.circuit_breaker.is_some() {
            // Only a jump host is restored, because its whole site is unreachable without it.
            return drift_repair.filter(|it| {
                status == ChangeStatus::Idle && it.intent == Intent::Repair(Faults::default())
            });
        }
        let repair = self.repair();
        match status {
            _ if mode != Mode::Automatic => repair.or(drift_repair),
            ChangeStatus::Idle => {
                let scale = self.scale();
                let urgent = self.expire().or(repair).or(drift_repair).or(scale);
                urgent.or_else(|| self.replace_credential()).or_else(|| self.rotate())
            }
            ChangeStatus::Unfinished => self.expire().or(repair),
            _ => self.expire().or_else(|| self.withdrawal()),
        }
    }

    /// Reports that the last change is unfinished, or that a new spec has become healthy.
    fn report_last_change(&mut self) {
        let environment = self.input.environment;
        let unfinished = environment.active.as_ref().map(|active| {
            let why = self.why_unfinished();
            let revision = format!("revision {}", environment.header.revision);
            let is_repair = active.target.purpose == Purpose::Repair;
            let (kind, advice) = match self.input.status {
                ChangeStatus::AwaitingUser => (DecisionKind::Failed, AWAITING_USER),
                _ if is_repair => (DecisionKind::Wait, ""),
                _ => (DecisionKind::Failed, ""),
            };
            self.decision(kind, &revision, format!("the change is unfinished: {why}{advice}"))
        });
        self.report_once("unfinished", unfinished);
        if environment.active.is_some() {
            return;
        }
        self.state.backoffs.remove(repair::SETTLE_KEY);
        let blueprint = Some(self.target.blueprint.spec_id());
        if self.state.blueprint != blueprint {
            // A new spec may fix the failures that the supervisor gave up on.
            self.state.incidents.values_mut().for_each(remedy::Incident::reset_attempts);
            (self.state.blueprint, self.state.is_announced) = (blueprint, false);
        }
        let is_all_up = self.input.checks.values().all(|it| it.verdict == Verdict::Healthy)
            && self.target.withdrawn.is_empty();
        if is_all_up
            && self.input.mode == Mode::Automatic
            && !std::mem::replace(&mut self.state.is_announced, true)
        {
            let urls = endpoints(self.model).into_iter().map(|it| format!(", {}", it.url));
            let reason = format!("every instance is healthy{}", urls.collect::<String>());
            self.report(DecisionKind::Ready, &environment.name, reason);
        }
    }

    fn why_unfinished(&self) -> String {
        let of_step = || {
            let mut instances = self.model.instances.values();
            let it = instances.find(|it| it.error.is_some() && it.error != it.failure)?;
            Some(format!("{}: {}", it.placement.name, it.error.as_ref()?))
        };
        let of_run = self.input.environment.run.as_ref().and_then(|it| it.error.clone());
        of_run.or_else(of_step).unwrap_or("a step failed, or the change was interrupted".into())
    }

    fn is_all_healthy(&self) -> bool {
        self.unhealthy().next().is_none()
    }

    /// Leaves out instances that are marked as failed, or that the supervisor has given up on.
    fn unhealthy(&self) -> impl Iterator<Item = &Instance> {
        let unhealthy = self.input.checks.iter().filter(|it| it.1.verdict != Verdict::Healthy);
        let instances = unhealthy.filter_map(|(id, _)| self.model.instances.get(id));
        instances.filter(|it| it.failure.is_none() && !self.is_given_up(it))
    }

    fn verdict(&self, instance: &Instance) -> Option<Verdict> {
        self.input.checks.get(&instance.placement.id).map(|it| it.verdict)
    }

    fn serves(&self, instance: &Instance) -> bool {
        remedy::is_ready(instance) && self.verdict(instance) == Some(Verdict::Healthy)
    }

    fn decision(&self, kind: DecisionKind, subject: &str, reason: impl Into<String>) -> Decision {
        Decision { at: self.input.now, kind, subject: subject.into(), reason: reason.into() }
    }

    fn report(&mut self, kind: DecisionKind, subject: &str, reason: impl Into<String>) {
        self.decisions.push(self.decision(kind, subject, reason));
    }

    fn report_once(&mut self, topic: &str, decisions: impl IntoIterator<Item = Decision>) {
        self.decisions.extend(self.state.keep_new(topic, decisions));
    }

    /// Returns `None` while the last intent with this key is backing off.
    fn intent_if_due(
        &self,
        key: &str,
        intent: Intent,
        decisions: Vec<Decision>,
    ) -> Option<SupervisorIntent> {
        let is_due =
            |it: &Backoff| self.input.mode == Mode::Automatic && it.has_elapsed(self.input);
        self.state.backoffs.get(key).is_none_or(is_due).then(|| SupervisorIntent {
            backoff_key: Some(key.into()),
            ..self.new_intent(intent, decisions)
        })
    }

    fn new_intent(&self, intent: Intent, decisions: Vec<Decision>) -> SupervisorIntent {
        let revision = self.input.environment.header.revision;
        let (checks, attempts, backoff_key) = Default::default();
        SupervisorIntent { revision, intent, decisions, checks, attempts, backoff_key }
    }
}
