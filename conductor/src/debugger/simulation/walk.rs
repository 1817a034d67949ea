//! Searches all inequivalent orders of one plan, with a given set of faults.

use std::collections::HashSet;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Plan, StepId};
use ancor_compiler::system::{Phase, SystemModel};
use ancor_compiler::target::Target;

use super::super::links::{self, Hooks, Links, Turn};
use super::judge::Judge;
use super::operator::Ending;
use super::world::{StepError, World};
use crate::Result;
use crate::executor::{Core, Found, Status};
use crate::state::trace::{Entry, Label, Outcome};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fault {
    /// A step, and the outcome that is forced on it.
    Step(StepId, Outcome),
    Kill(InstanceId),
}

/// A plan, and everything that can be computed before it runs.
pub(super) struct Course<'a> {
    start: State<'a>,
    target: &'a Target,
    links: Links,
    judge: Judge<'a>,
    labels: Vec<Label>,
}

#[derive(Clone)]
pub(super) struct State<'a> {
    core: Core<'a>,
    pub model: SystemModel,
    pub world: World,
    path: Vec<Happening>,
    /// The faults that have happened so far.
    pub struck: Vec<Fault>,
}

#[derive(Clone, Copy)]
struct Happening {
    /// A step's id, or the number of steps plus the index of a fault.
    event: usize,
    outcome: Outcome,
    error: Option<StepError>,
}

pub(super) struct Walk<'a, 'c> {
    course: &'c Course<'a>,
    faults: &'c [Fault],
    /// For each event, the events that race with it.
    rivals: Vec<Vec<usize>>,
    reduces: bool,
    seen: HashSet<Identity>,
    open: Vec<State<'a>>,
    pub states: u64,
}

/// Two states of one plan are equal if they have the same identity.
pub(super) type Identity = (Vec<Status>, Vec<Fault>);

impl<'a> Course<'a> {
    /// `model` must already have adopted `target`.
    pub fn new(
        model: &'a SystemModel,
        world: &World,
        target: &'a Target,
        plan: &'a Plan,
        hooks: Hooks,
    ) -> Result<Self> {
        let links = Links::new(model, target, plan, hooks)?;
        let (core, path, struck) = (Core::new(plan, usize::MAX), Vec::new(), Vec::new());
        let start = State { core, model: model.clone(), world: world.clone(), path, struck };
        let (judge, labels) = (Judge::new(model, target, plan, &links), Label::all(model, plan));
        Ok(Self { start, target, links, judge, labels })
    }

    /// Lists every possible fault. External members get none.
    pub fn faults(&self) -> Vec<Fault> {
        let (model, plan) = (&self.start.model, self.start.core.plan);
        let is_ours = |id: &InstanceId| !model.instances[id].placement.site.is_external();
        let steps = plan.steps.iter().enumerate();
        let steps = steps
            .filter(|(_, it)| it.action.has_effect() && it.action.instance().is_none_or(is_ours));
        let of_steps = steps.flat_map(|(id, _)| {
            [Outcome::Injected, Outcome::Unsent, Outcome::Lost].map(|it| Fault::Step(id, it))
        });
        let instances = model.by_role().into_values().flatten().map(|it| &it.placement.id);
        instances.filter(|id| is_ours(id)).cloned().map(Fault::Kill).chain(of_steps).collect()
    }

    /// Describes a fault by its role, so that the same fault on different instances reads the same.
    pub fn cause(&self, fault: &Fault) -> String {
        let role = |id| &self.start.model.instances[id].placement.role;
        match fault {
            Fault::Kill(id) => format!("an instance of `{}` dies", role(id)),
            &Fault::Step(id, Outcome::Injected) => {
                let (action, label) = (&self.start.core.plan.steps[id].action, &self.labels[id]);
                let subject =
                    action.instance().map_or(label.subject.as_str(), |id| role(id).as_str());
                format!("a `{}` step of `{subject}` fails", label.kind)
            }
            Fault::Step(..) => "the conductor crashes".into(),
        }
    }

    pub fn walk<'c>(&'c self, faults: &'c [Fault], reduces: bool) -> Walk<'a, 'c> {
        let (model, plan) = (&self.start.model, self.start.core.plan);
        let mut rivals = self.links.rivals.clone();
        for fault in faults {
            let (event, mut own) = (rivals.len(), Vec::new());
            let victim = if let Fault::Kill(id) = fault { model.instances.get(id) } else { None };
            for (id, step) in plan.steps.iter().enumerate() {
                let Some((subject, victim)) = step.action.instance().zip(victim) else { continue };
                let (subject, victim) = (&model.instances[subject].placement, &victim.placement);
                let is_near = self.links.looks_at(&subject.role, &victim.role)
                    || (subject.role == victim.role && subject.promoted_from.is_some());
                if subject.machine() == victim.machine()
                    || (links::looks_out(&step.action) && is_near)
                {
                    own.push(id);
                    rivals[id].push(event);
                }
            }
            rivals.push(own);
        }
        let (seen, open) = (HashSet::new(), vec![self.start.clone()]);
        Walk { course: self, faults, rivals, reduces, seen, open, states: 0 }
    }
}

impl<'a> Walk<'a, '_> {
    /// Returns the next state that is final, or that has a violation.
    pub fn next(&mut self, is_late: &impl Fn() -> bool) -> Option<(State<'a>, Option<String>)> {
        while let Some(mut state) = self.open.pop().filter(|_| !is_late()) {
            let events = self.events(&state);
            let Some((&last, others)) = events.split_last() else { return Some((state, None)) };
            for &event in others {
                let mut other = state.clone();
                match self.advance(&mut other, event) {
                    Some(wrong) => return Some((other, Some(wrong))),
                    None => self.keep(other),
                }
            }
            match self.advance(&mut state, last) {
                Some(wrong) => return Some((state, Some(wrong))),
                None => self.keep(state),
            }
        }
        None
    }

    fn keep(&mut self, state: State<'a>) {
        if self.seen.insert(state.identity()) {
            self.states += 1;
            self.open.push(state);
        }
    }

    fn events(&self, state: &State) -> Vec<usize> {
        let (plan, mut enabled) = (state.core.plan, Vec::from_iter(state.core.schedule.enabled()));
        // The executor runs steps without an effect first, so there is no choice to explore.
        if let Some(&id) = enabled.first().filter(|&&id| !plan.steps[id].action.has_effect())
            && self.rivals[id].is_empty()
            && !state.has_crashed()
        {
            return vec![id];
        }
        let kills = plan.steps.len()..self.rivals.len();
        enabled.extend(kills.filter(|&it| matches!(self.turn(state, it), Turn::Enabled)));
        match self.reduces {
            _ if state.has_crashed() => Vec::new(),
            true => links::to_try(&enabled, &self.rivals, |it| self.turn(state, it)),
            false => enabled,
        }
    }

    fn turn(&self, state: &State, event: usize) -> Turn {
        let (plan, status) = (state.core.plan, state.core.schedule.status());
        let Some(nth) = event.checked_sub(plan.steps.len()) else {
            return Turn::of_step(plan, status, event);
        };
        match &self.faults[nth] {
            fault if state.struck.contains(fault) => Turn::Never,
            Fault::Step(..) => Turn::Never,
            Fault::Kill(id) if state.world.has(id) => Turn::Enabled,
            Fault::Kill(id) => {
                let is_unborn =
                    state.model.instances.get(id).is_some_and(|it| it.phase < Phase::Created);
                let first = plan.steps.iter().position(|it| it.action.instance() == Some(id));
                first.filter(|_| is_unborn).map_or(Turn::Never, Turn::After)
            }
        }
    }

    /// Applies an event, and returns the violation that it causes.
    fn advance(&self, state: &mut State<'a>, event: usize) -> Option<String> {
        let (Course { judge, labels, target, .. }, plan) = (self.course, state.core.plan);
        let State { core, model, world, path, struck } = state;
        let Some(action) = plan.steps.get(event).map(|it| &it.action) else {
            let fault = &self.faults[event - plan.steps.len()];
            if let Fault::Kill(id) = fault {
                world.kill(&self.course.start.model.instances[id]);
            }
            path.push(Happening { event, outcome: Outcome::Killed, error: None });
            struck.push(fault.clone());
            return None;
        };
        let fault = self.faults.iter().find(|it| matches!(it, Fault::Step(id, _) if *id == event));
        let mut outcome = if let Some(&Fault::Step(_, it)) = fault { it } else { Outcome::Done };
        struck.extend(fault.cloned());

        let margins = judge.margins(model);
        if let Err(error) = core.begin(model, event) {
            return Some(error.to_string());
        }
        // A create that fails may leave its machine behind.
        let takes_effect = match outcome {
            Outcome::Injected => action.kind() == "create",
            other => other != Outcome::Unsent,
        };
        let performed =
            takes_effect.then(|| world.perform(model, target, action, plan.waivers.force));
        let error = match outcome {
            Outcome::Injected => Some(StepError::Injected),
            Outcome::Done => performed.and_then(Result::err).inspect(|_| outcome = Outcome::Failed),
            _ => None,
        };
        path.push(Happening { event, outcome, error });
        let error = error.map(|it| it.to_string());
        if !matches!(outcome, Outcome::Lost | Outcome::Unsent)
            && let Err(error) =
                core.end(model, event, error.as_deref().map_or(Ok(Found::Nothing), Err))
        {
            return Some(error.to_string());
        }
        match error.filter(|_| outcome == Outcome::Failed && world.deaths.is_empty()) {
            Some(error) => Some(format!("{} fails with no fault: {error}", labels[event])),
            None => judge.violation(model, action, &margins),
        }
    }

    /// Drops the steps that are not needed to reproduce a violation.
    pub fn shorten(&self, mut state: State<'a>, wrong: &str) -> State<'a> {
        let steps = self.course.labels.len();
        for at in (0..state.path.len().saturating_sub(1)).rev() {
            let mut events: Vec<_> = state.path.iter().map(|it| it.event).collect();
            let dropped = events.remove(at);
            let is_needed = |&it: &usize| it < steps && self.course.links.precedes(dropped, it);
            if dropped >= steps || events[at..].iter().any(is_needed) {
                continue;
            }
            let mut shorter = self.course.start.clone();
            let found = events.iter().find_map(|&it| self.advance(&mut shorter, it));
            if found.as_deref() == Some(wrong) && shorter.path.len() == events.len() {
                state = shorter;
            }
        }
        state
    }

    /// Returns the entries of the `earlier` plans, followed by those that lead to `state`.
    pub fn tell(&self, state: &State, earlier: &[Entry]) -> Vec<Entry> {
        let (Course { start, labels, .. }, mut entries) = (self.course, earlier.to_vec());
        let plan = earlier.last().map_or(1, |it| it.plan + 1);
        for &Happening { event, outcome, error } in &state.path {
            let step = match event.checked_sub(labels.len()).map(|nth| &self.faults[nth]) {
                Some(Fault::Kill(id)) => Label::of_kill(&start.model.instances[id]),
                None if start.core.plan.steps[event].action.has_effect() => labels[event].clone(),
                _ => continue,
            };
            let (macrostep, error) = (entries.len() + 1, error.map(|it| it.to_string()));
            let (began, ended) = (macrostep as f64 - 1.0, macrostep as f64);
            entries.push(Entry { plan, macrostep, step, outcome, error, began, ended });
        }
        entries
    }
}

impl State<'_> {
    pub fn identity(&self) -> Identity {
        let mut struck = self.struck.clone();
        struck.sort_by_key(|it| match it {
            Fault::Step(id, _) => (*id, None),
            Fault::Kill(id) => (0, Some(id.clone())),
        });
        (self.core.schedule.status().into(), struck)
    }

    fn has_crashed(&self) -> bool {
        self.path.last().is_some_and(|it| matches!(it.outcome, Outcome::Lost | Outcome::Unsent))
    }

    pub fn ending(&self) -> Ending {
        let status = self.core.schedule.status();
        let failed = (0..status.len()).filter(|&it| status[it] == Status::Failed);
        match self.core.schedule.is_done() {
            _ if self.has_crashed() => Ending::Crashed,
            true => Ending::Done,
            false => Ending::Failed(failed.collect()),
        }
    }
}
