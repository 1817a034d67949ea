//! What the supervisor decides: a pure function of what it remembers, what it sees and the time.
//!
//! It only chooses an [`Intent`]. That is lowered, planned, verified and run as a user's would be, with
//! no waiver but for downtime that has already begun.

mod brake;
pub(crate) mod cause;
mod decision;
mod drift;
mod lifetime;
mod memory;
mod records;
mod remedy;
mod repair;
mod rotate;
mod scale;
mod slots;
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
pub use memory::Memory;
pub(crate) use records::{Diary, load_terms};
pub(crate) use remedy::slot_of;

/// All that one round knows.
pub struct Scene<'a> {
    pub environment: &'a Environment,
    pub standing: Standing,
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
pub enum Standing {
    Idle,
    /// A change is running, or a server is about to go on with one.
    Busy,
    /// A change of the supervisor's own has failed.
    Unfinished,
    /// A user's change has failed, and only a user can say whether to finish or undo it.
    Held,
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
    pub order: Option<Order>,
}

/// A change to make. It counts only once [`Memory::give`] has it, since a user may come first.
#[derive(Clone, Debug)]
pub struct Order {
    /// Of the environment that it was decided on.
    pub revision: u64,
    pub intent: Intent,
    pub decisions: Vec<Decision>,
    /// Those of its round.
    pub checks: Checks,
    /// The cases that it is for, and what it tries for each.
    tries: Vec<(String, remedy::Next)>,
    /// What backs off by it.
    pace: Option<String>,
}

/// One round, as its parts share it.
struct Desk<'a> {
    scene: &'a Scene<'a>,
    model: &'a SystemModel,
    target: &'a Target,
    memory: &'a mut Memory,
    decisions: Vec<Decision>,
}

pub fn decide(memory: &mut Memory, scene: &Scene) -> Outcome {
    let Some(latest) = scene.environment.latest() else { return Outcome::default() };
    let (model, target) = (&scene.environment.model, &latest.target);
    memory.follow_clock(scene.now);
    let mut desk = Desk { scene, model, target, memory, decisions: Vec::new() };
    let order = desk.order().map(|it| Order { checks: scene.checks.clone(), ..it });
    let decisions = desk.decisions;
    (memory.at, memory.rounds) = (Some(scene.now), memory.rounds + 1);
    Outcome { decisions, order }
}

impl Standing {
    pub fn of(environment: &Environment, is_leased: bool) -> Self {
        match &environment.active {
            _ if is_leased => Self::Busy,
            None => Self::Idle,
            Some(_) if environment.run.as_ref().is_some_and(|it| it.error.is_none()) => Self::Busy,
            Some(it) if it.cause.is_some() && it.target.purpose != Purpose::Teardown => {
                Self::Unfinished
            }
            Some(_) => Self::Held,
        }
    }
}

impl Order {
    /// For the history.
    pub fn cause(&self) -> String {
        let mut lines: Vec<_> = self.decisions.iter().take(3).map(ToString::to_string).collect();
        lines.extend(
            (self.decisions.len() > 3).then(|| format!("and {} more", self.decisions.len() - 3)),
        );
        lines.join("; ")
    }
}

impl Desk<'_> {
    fn order(&mut self) -> Option<Order> {
        let Scene { mode, standing, .. } = *self.scene;
        if mode == Mode::Paused {
            self.memory.start_afresh();
            return None;
        }
        if mode == Mode::Unattended {
            self.work_brake();
            self.warn_of_expiry();
        }
        self.memory.count(self.scene);
        if standing == Standing::Busy {
            return self.memory.brake.is_none().then(|| self.withdrawal()).flatten();
        }
        self.take_stock();
        let drifted = self.drifted();
        if self.memory.brake.is_some() {
            // With its jump host gone, a whole site is out of reach until that is made again.
            return drifted.filter(|it| {
                standing == Standing::Idle && it.intent == Intent::Repair(Faults::default())
            });
        }
        let repair = self.repair();
        match standing {
            _ if mode != Mode::Unattended => repair.or(drifted),
            Standing::Idle => {
                let scale = self.scale();
                self.expire().or(repair).or(drifted).or(scale).or_else(|| self.rotate())
            }
            Standing::Unfinished => self.expire().or(repair),
            _ => self.expire().or_else(|| self.withdrawal()),
        }
    }

    /// Says what has become of the last change.
    fn take_stock(&mut self) {
        let environment = self.scene.environment;
        let unfinished = environment.active.as_ref().map(|active| {
            let why = self.obstacle();
            let revision = format!("revision {}", environment.header.revision);
            let (kind, advice) = match self.scene.standing {
                Standing::Held => (
                    DecisionKind::Failed,
                    ". Failed instances are only withdrawn until it is finished or undone",
                ),
                _ if active.target.purpose == Purpose::Repair => (DecisionKind::Wait, ""),
                _ => (DecisionKind::Failed, ""),
            };
            self.decision(kind, revision, format!("the change is unfinished: {why}{advice}"))
        });
        self.say_once("unfinished", unfinished);
        if environment.active.is_some() {
            return;
        }
        self.memory.paces.remove(repair::SETTLE);
        let blueprint = Some(self.target.blueprint.id());
        if self.memory.blueprint != blueprint {
            // A new spec may be the cure for what was given up.
            self.memory.cases.values_mut().for_each(remedy::Case::forgive);
            (self.memory.blueprint, self.memory.is_announced) = (blueprint, false);
        }
        let is_whole = self.scene.checks.values().all(|it| it.verdict == Verdict::Healthy)
            && self.target.withdrawn.is_empty();
        if is_whole
            && self.scene.mode == Mode::Unattended
            && !std::mem::replace(&mut self.memory.is_announced, true)
        {
            let urls = endpoints(self.model).into_iter().map(|it| format!(", {}", it.url));
            let reason = format!("every instance is healthy{}", urls.collect::<String>());
            self.say(DecisionKind::Ready, &environment.name, reason);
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
        let of_run = self.scene.environment.run.as_ref().and_then(|it| it.error.clone());
        of_run.or_else(of_step).unwrap_or("a step has failed, or it was interrupted".into())
    }

    /// Whether all that is in service has passed its check, or has been given up.
    fn is_calm(&self) -> bool {
        let in_service = |id| {
            self.model
                .instances
                .get(id)
                .is_some_and(|it| it.failure.is_none() && !self.is_given_up(it))
        };
        self.scene.checks.iter().all(|(id, it)| it.verdict == Verdict::Healthy || !in_service(id))
    }

    fn verdict(&self, instance: &Instance) -> Option<Verdict> {
        self.scene.checks.get(&instance.placement.id).map(|it| it.verdict)
    }

    fn serves(&self, instance: &Instance) -> bool {
        remedy::is_sound(instance) && self.verdict(instance) == Some(Verdict::Healthy)
    }

    fn decision(
        &self,
        kind: DecisionKind,
        subject: impl ToString,
        reason: impl ToString,
    ) -> Decision {
        Decision {
            at: self.scene.now,
            kind,
            subject: subject.to_string(),
            reason: reason.to_string(),
        }
    }

    fn say(&mut self, kind: DecisionKind, subject: impl ToString, reason: impl ToString) {
        self.decisions.push(self.decision(kind, subject, reason));
    }

    fn say_once(&mut self, topic: &str, decisions: impl IntoIterator<Item = Decision>) {
        self.decisions.extend(self.memory.news(topic, decisions));
    }

    /// An order, unless the last with this `pace` was too recent.
    fn paced(&self, pace: String, intent: Intent, decisions: Vec<Decision>) -> Option<Order> {
        self.is_due(&pace).then(|| Order { pace: Some(pace), ..self.order_of(intent, decisions) })
    }

    fn is_due(&self, pace: &str) -> bool {
        let last = self.memory.paces.get(pace);
        last.is_none_or(|it| self.scene.mode == Mode::Unattended && it.is_over(self.scene))
    }

    fn order_of(&self, intent: Intent, decisions: Vec<Decision>) -> Order {
        let (revision, checks) = (self.scene.environment.header.revision, Checks::new());
        Order { revision, intent, decisions, checks, tries: Vec::new(), pace: None }
    }
}
