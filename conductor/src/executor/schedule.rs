//! Decides which steps may run, as a pure function of the outcomes so far.

use std::collections::BTreeSet;
use std::sync::Arc;

use ancor_compiler::plan::{Plan, StepId};

/// # Guarantees
///
/// - A step starts only after all its predecessors have succeeded, so a failure stops exactly the
///   steps that depend on the failed step.
/// - `next` lets at most `parallelism` steps with an effect run at once, in the plan's order.
#[derive(Clone, Debug)]
pub struct Schedule {
    status: Vec<Status>,
    successors: Arc<[Vec<StepId>]>,
    has_effect: Arc<[bool]>,
    /// The steps that have an effect, but that do not count as running.
    exempt: Arc<BTreeSet<StepId>>,
    /// The steps that may start. Steps without an effect sort first, since they need no slot.
    enabled: BTreeSet<(bool, StepId)>,
    parallelism: usize,
    running: usize,
    halted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// The step waits for this many predecessors. At zero it is enabled.
    Waiting(usize),
    Running,
    Succeeded,
    Failed,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("step {0} is out of turn")]
pub struct OutOfTurn(pub StepId);

impl From<OutOfTurn> for crate::Error {
    fn from(error: OutOfTurn) -> Self {
        Self::Refused(error.into())
    }
}

impl Schedule {
    pub fn new(plan: &Plan, parallelism: usize) -> Self {
        let mut successors = vec![Vec::new(); plan.steps.len()];
        let mut enabled = BTreeSet::new();
        for (id, step) in plan.steps.iter().enumerate() {
            step.after.iter().for_each(|&earlier| successors[earlier].push(id));
            if step.after.is_empty() {
                enabled.insert((step.action.has_effect(), id));
            }
        }
        Self {
            status: plan.steps.iter().map(|step| Status::Waiting(step.after.len())).collect(),
            successors: successors.into(),
            has_effect: plan.steps.iter().map(|step| step.action.has_effect()).collect(),
            exempt: Arc::default(),
            enabled,
            parallelism: parallelism.max(1),
            running: 0,
            halted: false,
        }
    }

    /// Lets the chosen steps run without using up the parallelism. Call this before any step starts.
    pub fn exempt(&mut self, is_chosen: impl Fn(StepId) -> bool) {
        self.exempt = Arc::new((0..self.status.len()).filter(|&id| is_chosen(id)).collect());
    }

    fn slots(&self, id: StepId) -> usize {
        usize::from(self.has_effect[id] && !self.exempt.contains(&id))
    }

    pub fn next(&self) -> Option<StepId> {
        let &(has_effect, id) = self.enabled.first()?;
        let is_full = has_effect && self.running >= self.parallelism;
        (!self.halted && !is_full).then_some(id)
    }

    pub fn enabled(&self) -> impl Iterator<Item = StepId> {
        self.enabled.iter().map(|it| it.1)
    }

    pub fn start(&mut self, id: StepId) -> Result<(), OutOfTurn> {
        let has_effect = *self.has_effect.get(id).ok_or(OutOfTurn(id))?;
        if !self.enabled.remove(&(has_effect, id)) {
            return Err(OutOfTurn(id));
        }
        self.running += self.slots(id);
        self.status[id] = Status::Running;
        Ok(())
    }

    /// Makes a running step enabled again. Its effect must not have begun.
    pub fn undo_start(&mut self, id: StepId) {
        self.running -= self.slots(id);
        self.status[id] = Status::Waiting(0);
        self.enabled.insert((self.has_effect[id], id));
    }

    /// Prevents an enabled step from ever starting, and with it every step that depends on it.
    pub fn skip(&mut self, id: StepId) {
        self.enabled.remove(&(self.has_effect[id], id));
        self.status[id] = Status::Waiting(1);
    }

    pub fn finish(&mut self, id: StepId, succeeded: bool) -> Result<(), OutOfTurn> {
        if self.status.get(id) != Some(&Status::Running) {
            return Err(OutOfTurn(id));
        }
        self.running -= self.slots(id);
        self.status[id] = if succeeded { Status::Succeeded } else { Status::Failed };
        for &next in self.successors[id].iter().filter(|_| succeeded) {
            if let Status::Waiting(count) = &mut self.status[next] {
                *count -= 1;
                if *count == 0 {
                    self.enabled.insert((self.has_effect[next], next));
                }
            }
        }
        Ok(())
    }

    /// Prevents any further step from starting.
    pub fn halt(&mut self) {
        self.halted = true;
    }

    pub fn parallelism(&self) -> usize {
        self.parallelism
    }

    pub fn is_halted(&self) -> bool {
        self.halted
    }

    pub fn is_done(&self) -> bool {
        self.status.iter().all(|status| *status == Status::Succeeded)
    }

    pub fn status(&self) -> &[Status] {
        &self.status
    }
}

#[cfg(test)]
mod tests {
    use ancor_compiler::plan::{Action, Operation, Reason, Step};

    use super::*;

    fn schedule(edges: &[&[StepId]], parallelism: usize) -> Schedule {
        let action = Action::Instance { id: "it".into(), operation: Operation::Start };
        let step = |after: &&[StepId]| Step {
            action: action.clone(),
            reason: Reason::Join,
            after: after.to_vec(),
        };
        let plan = Plan { steps: edges.iter().map(step).collect(), ..Plan::default() };
        Schedule::new(&plan, parallelism)
    }

    fn started(schedule: &mut Schedule) -> Vec<StepId> {
        std::iter::from_fn(|| schedule.next().inspect(|&id| schedule.start(id).unwrap())).collect()
    }

    #[test]
    fn independent_steps_run_together_up_to_the_limit() {
        let mut schedule = schedule(&[&[], &[], &[], &[0, 1]], 2);
        assert_eq!(started(&mut schedule), [0, 1]);
        schedule.finish(1, true).unwrap();
        assert_eq!(started(&mut schedule), [2]);
        schedule.finish(0, true).unwrap();
        assert_eq!(started(&mut schedule), [3]);
    }

    #[test]
    fn a_failure_stops_only_what_depends_on_it() {
        let mut schedule = schedule(&[&[], &[], &[0], &[1]], 9);
        assert_eq!(started(&mut schedule), [0, 1]);
        schedule.finish(0, false).unwrap();
        schedule.finish(1, true).unwrap();
        assert_eq!(started(&mut schedule), [3]);
        assert_eq!(schedule.finish(2, true), Err(OutOfTurn(2)));
    }

    #[test]
    fn nothing_starts_after_a_halt() {
        let mut schedule = schedule(&[&[], &[0]], 9);
        assert_eq!(started(&mut schedule), [0]);
        schedule.halt();
        schedule.finish(0, true).unwrap();
        assert!(started(&mut schedule).is_empty());
    }
}
