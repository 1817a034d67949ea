//! The model and the tasks of a running plan, and the writes that they are waiting for.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::plan::{Action, Plan, Step, StepId};
use ancor_compiler::system::{Key, SystemModel};
use jiff::Timestamp;

use crate::Result;
use crate::environment::{Environment, TASK, Task, TaskState, put};
use crate::event::StepLabel;
use crate::store::Write;

pub(super) struct Journal<'a> {
    pub environment: &'a mut Environment,
    plan: &'a Plan,
    tasks: Vec<Task>,
    changed_tasks: BTreeSet<StepId>,
    changed_records: BTreeSet<Key>,
}

/// A task for each step, none begun. `model` must have adopted the plan's target.
pub fn tasks(model: &SystemModel, plan: &Plan, now: Timestamp) -> Vec<Task> {
    let task = |(id, step): (StepId, &Step)| {
        let mut arguments = BTreeMap::from([("reason".into(), step.reason.word().into())]);
        let placement =
            step.action.instance().and_then(|id| model.instances.get(id)).map(|it| &it.placement);
        arguments.extend(placement.map(|it| ("instance".into(), it.name.clone())));
        let role = placement.map(|it| &it.role).or(step.action.role());
        arguments.extend(role.map(|role| ("role".into(), role.to_string())));
        if let Action::CreateNetwork { site, .. } | Action::RemoveNetwork { site, .. } =
            &step.action
        {
            arguments.insert("site".into(), site.to_string());
        }
        let (kind, state) = (step.action.kind().into(), TaskState::Pending);
        Task { id, kind, arguments, state, error: None, created_at: now, updated_at: now }
    };
    plan.steps.iter().enumerate().map(task).collect()
}

impl<'a> Journal<'a> {
    pub fn new(environment: &'a mut Environment, plan: &'a Plan) -> Self {
        let tasks = tasks(&environment.model, plan, Timestamp::now());
        let changed_tasks = (0..tasks.len()).collect();
        Self { environment, plan, tasks, changed_tasks, changed_records: BTreeSet::new() }
    }

    pub fn label(&self, id: StepId) -> StepLabel {
        StepLabel {
            id,
            kind: self.plan.steps[id].action.kind(),
            subject: self.tasks[id].subject().into(),
        }
    }

    pub fn begin(&mut self, id: StepId) {
        let changed = self.environment.model.begin(&self.plan.steps[id].action);
        self.record(id, TaskState::InProgress, changed);
    }

    pub fn finish(&mut self, id: StepId) {
        let changed = self.environment.model.finish(&self.plan.steps[id].action);
        self.record(id, TaskState::Completed, changed);
    }

    pub fn fail(&mut self, id: StepId, error: &str) {
        let changed = self.environment.model.fail(&self.plan.steps[id].action, error);
        self.tasks[id].error = Some(error.into());
        self.record(id, TaskState::Error, changed);
    }

    fn record(&mut self, id: StepId, state: TaskState, changed: Option<Key>) {
        (self.tasks[id].state, self.tasks[id].updated_at) = (state, Timestamp::now());
        self.changed_tasks.insert(id);
        self.changed_records.extend(changed);
    }

    /// Everything that has changed since the last batch.
    pub fn take_batch(&mut self) -> Result<Vec<Write>> {
        let records = std::mem::take(&mut self.changed_records);
        let tasks = std::mem::take(&mut self.changed_tasks);
        let task = |id: StepId| put(TASK, format!("{id:010}"), Some(&self.tasks[id]));
        let records = records.iter().map(|key| self.environment.write_record(key));
        records.chain(tasks.into_iter().map(task)).collect()
    }
}
