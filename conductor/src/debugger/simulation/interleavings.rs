//! Searches all inequivalent orders of one plan, with a given set of faults.

use std::collections::HashSet;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Plan, StepId};
use ancor_compiler::system::{Phase, SystemModel};
use ancor_compiler::target::Target;

use super::super::conflicts::{self, Conflicts, EventState, Hooks};
use super::invariants::Invariants;
use super::operator::Ending;
use super::sites::{SimulatedSites, StepError};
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
pub(super) struct SearchSpace<'a> {
    start: State<'a>,
    target: &'a Target,
    conflicts: Conflicts,
    invariants: Invariants<'a>,
    labels: Vec<Label>,
}

#[derive(Clone)]
pub(super) struct State<'a> {
    core: Core<'a>,
    pub model: SystemModel,
    pub sites: SimulatedSites,
    path: Vec<PathEntry>,
    /// The faults that have happened so far.
    pub injected: Vec<Fault>,
}

#[derive(Clone, Copy)]
struct PathEntry {
    /// A step's id, or the number of steps plus the index of a fault.
    event: usize,
    outcome: Outcome,
    error: Option<StepError>,
}

pub(super) struct Interleavings<'a, 'c> {
    space: &'c SearchSpace<'a>,
    faults: &'c [Fault],
    /// For each event, the events that race with it.
    races: Vec<Vec<usize>>,
    reduces: bool,
    seen: HashSet<Identity>,
    open: Vec<State<'a>>,
    pub states: u64,
}

/// Two states of one plan are equal if they have the same identity.
pub(super) type Identity = (Vec<Status>, Vec<Fault>);

impl<'a> SearchSpace<'a> {
    /// `model` must already have adopted `target`.
    pub fn new(
        model: &'a SystemModel,
        sites: &SimulatedSites,
        target: &'a Target,
        plan: &'a Plan,
        hooks: Hooks,
    ) -> Result<Self> {
        let conflicts = Conflicts::new(model, target, plan, hooks)?;
        let (core, path, injected) = (Core::new(plan, usize::MAX), Vec::new(), Vec::new());
        let start = State { core, model: model.clone(), sites: sites.clone(), path, injected };
        let (invariants, labels) =
            (Invariants::new(model, target, plan, &conflicts), Label::all(model, plan));
        Ok(Self { start, target, conflicts, invariants, labels })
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

    pub fn orders<'c>(&'c self, faults: &'c [Fault], reduces: bool) -> Interleavings<'a, 'c> {
        let (model, plan) = (&self.start.model, self.start.core.plan);
        let mut races = self.conflicts.races.clone();
        for fault in faults {
            let (event, mut own) = (races.len(), Vec::new());
            let victim = if let Fault::Kill(id) = fault { model.instances.get(id) } else { None };
            for (id, step) in plan.steps.iter().enumerate() {
                let Some((subject, victim)) = step.action.instance().zip(victim) else { continue };
                let (subject, victim) = (&model.instances[subject].placement, &victim.placement);
                let is_near = self.conflicts.depends_on(&subject.role, &victim.role)
                    || (subject.role == victim.role && subject.promoted_from.is_some());
                if subject.machine() == victim.machine()
                    || (conflicts::needs_others(&step.action) && is_near)
                {
                    own.push(id);
                    races[id].push(event);
                }
            }
            races.push(own);
        }
        let (seen, open) = (HashSet::new(), vec![self.start.clone()]);
        Interleavings { space: self, faults, races, reduces, seen, open, states: 0 }
    }
}

impl<'a> Interleavings<'a, '_> {
    /// Returns the next state that is final, or that has a violation.
    pub fn next(&mut self, is_late: &impl Fn() -> bool) -> Option<(State<'a>, Option<String>)> {
        while let Some(mut state) = self.open.pop().filter(|_| !is_late()) {
            let events = self.events(&state);
            let Some((&last, others)) = events.split_last() else { return Some((state, None)) };
            for &event in others {
                let mut other = state.clone();
                match self.advance(&mut other, event) {
                    Some(violation) => return Some((other, Some(violation))),
                    None => self.keep(other),
                }
            }
            match self.advance(&mut state, last) {
                Some(violation) => return Some((state, Some(violation))),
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
            && self.races[id].is_empty()
            && !state.has_crashed()
        {
            return vec![id];
        }
        let kills = plan.steps.len()..self.races.len();
        let event_state = |event| self.event_state(state, event);
        enabled.extend(kills.filter(|&it| matches!(event_state(it), EventState::Enabled)));
        match self.reduces {
            _ if state.has_crashed() => Vec::new(),
            true => conflicts::stubborn_set(&enabled, &self.races, event_state),
            false => enabled,
        }
    }

    fn event_state(&self, state: &State, event: usize) -> EventState {
        let (plan, status) = (state.core.plan, state.core.schedule.status());
        let Some(nth) = event.checked_sub(plan.steps.len()) else {
            return EventState::of_step(plan, status, event);
        };
        match &self.faults[nth] {
            fault if state.injected.contains(fault) => EventState::Never,
            Fault::Step(..) => EventState::Never,
            Fault::Kill(id) if state.sites.has(id) => EventState::Enabled,
            Fault::Kill(id) => {
                let is_planned =
                    state.model.instances.get(id).is_some_and(|it| it.phase < Phase::Created);
                let first = plan.steps.iter().position(|it| it.action.instance() == Some(id));
                first.filter(|_| is_planned).map_or(EventState::Never, EventState::After)
            }
        }
    }

    /// Applies an event, and returns the violation that it causes.
    fn advance(&self, state: &mut State<'a>, event: usize) -> Option<String> {
        let (SearchSpace { invariants, labels, target, .. }, plan) = (self.space, state.core.plan);
        let State { core, model, sites, path, injected } = state;
        let Some(action) = plan.steps.get(event).map(|it| &it.action) else {
            let fault = &self.faults[event - plan.steps.len()];
            if let Fault::Kill(id) = fault {
                sites.kill(&self.space.start.model.instances[id]);
            }
            path.push(PathEntry { event, outcome: Outcome::Killed, error: None });
            injected.push(fault.clone());
            return None;
        };
        let fault = self.faults.iter().find(|it| matches!(it, Fault::Step(id, _) if *id == event));
        let mut outcome = if let Some(&Fault::Step(_, it)) = fault { it } else { Outcome::Done };
        injected.extend(fault.cloned());

        let margins = invariants.margins(model);
        if let Err(error) = core.begin(model, event) {
            return Some(error.to_string());
        }
        // A create that fails may leave its machine behind.
        let takes_effect = match outcome {
            Outcome::Injected => action.kind() == "create",
            other => other != Outcome::Unsent,
        };
        let performed =
            takes_effect.then(|| sites.perform(model, target, action, plan.waivers.force));
        let error = match outcome {
            Outcome::Injected => Some(StepError::Injected),
            Outcome::Done => performed.and_then(Result::err).inspect(|_| outcome = Outcome::Failed),
            _ => None,
        };
        path.push(PathEntry { event, outcome, error });
        let error = error.map(|it| it.to_string());
        if !matches!(outcome, Outcome::Lost | Outcome::Unsent)
            && let Err(error) =
                core.end(model, event, error.as_deref().map_or(Ok(Found::Nothing), Err))
        {
            return Some(error.to_string());
        }
        match error.filter(|_| outcome == Outcome::Failed && sites.deaths.is_empty()) {
            Some(error) => Some(format!("{} fails with no fault: {error}", labels[event])),
            None => invariants.check(model, action, &margins),
        }
    }

    /// Drops the steps that are not needed to reproduce a violation.
    pub fn shorten(&self, mut state: State<'a>, violation: &str) -> State<'a> {
        let steps = self.space.labels.len();
        for at in (0..state.path.len().saturating_sub(1)).rev() {
            let mut events: Vec<_> = state.path.iter().map(|it| it.event).collect();
            let dropped = events.remove(at);
            let is_needed = |&it: &usize| it < steps && self.space.conflicts.precedes(dropped, it);
            if dropped >= steps || events[at..].iter().any(is_needed) {
                continue;
            }
            let mut shorter = self.space.start.clone();
            let found = events.iter().find_map(|&it| self.advance(&mut shorter, it));
            if found.as_deref() == Some(violation) && shorter.path.len() == events.len() {
                state = shorter;
            }
        }
        state
    }

    /// Returns the entries of the `earlier` plans, followed by those that lead to `state`.
    pub fn entries(&self, state: &State, earlier: &[Entry]) -> Vec<Entry> {
        let (SearchSpace { start, labels, .. }, mut entries) = (self.space, earlier.to_vec());
        let plan = earlier.last().map_or(1, |it| it.plan + 1);
        for &PathEntry { event, outcome, error } in &state.path {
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
        let mut injected = self.injected.clone();
        injected.sort_by_key(|it| match it {
            Fault::Step(id, _) => (*id, None),
            Fault::Kill(id) => (0, Some(id.clone())),
        });
        (self.core.schedule.status().into(), injected)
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
