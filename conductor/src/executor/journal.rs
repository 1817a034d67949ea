//! Tracks the model, tasks and trace of a running plan, and collects their changes for the store.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::plan::{Action, Operation, Plan, Step, StepId};
use ancor_compiler::system::{Key, SystemModel};
use ancor_store::Write;
use jiff::Timestamp;
use tracing::{Span, info_span};

use super::core::{Core, Found};
use crate::Result;
use crate::event::StepLabel;
use crate::state::environment::{Environment, TASK, Task, TaskState};
use crate::state::record::put;
use crate::state::trace::Log;

pub(super) struct Journal<'a> {
    pub environment: &'a mut Environment,
    pub core: Core<'a>,
    pub log: Log,
    tasks: Vec<Task>,
    changed_tasks: BTreeSet<StepId>,
    changed_records: BTreeSet<Key>,
    /// True for a withdrawal's plan, which must not overwrite the tasks and trace of the change.
    pub stores_only_model: bool,
}

/// Returns a pending task for each step. `model` must have adopted the plan's target.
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
        if let Action::Instance { operation: Operation::Job { name, .. }, .. } = &step.action {
            arguments.insert("job".into(), name.clone());
        }
        let (kind, state) = (step.action.kind().into(), TaskState::Pending);
        let (error, started_at) = (None, None);
        Task { id, kind, arguments, state, error, created_at: now, started_at, updated_at: now }
    };
    plan.steps.iter().enumerate().map(task).collect()
}

impl<'a> Journal<'a> {
    pub fn new(environment: &'a mut Environment, core: Core<'a>, log: Log) -> Self {
        let tasks = tasks(&environment.model, core.plan, Timestamp::now());
        let changed_tasks = (0..tasks.len()).collect();

        let (changed_records, stores_only_model) = (BTreeSet::new(), false);
        Self { environment, core, log, tasks, changed_tasks, changed_records, stores_only_model }
    }

    pub fn label(&self, id: StepId) -> StepLabel {
        let task = &self.tasks[id];
        StepLabel { id, kind: task.kind.clone(), subject: task.subject().into() }
    }

    pub fn span(&self, id: StepId) -> Span {
        let task = &self.tasks[id];
        info_span!("step", id, kind = task.kind, subject = task.subject())
    }

    pub fn begin(&mut self, id: StepId) -> Result<()> {
        let changed = self.core.begin(&mut self.environment.model, id)?;
        self.record(id, TaskState::InProgress, changed);
        self.tasks[id].started_at = Some(self.tasks[id].updated_at);
        Ok(())
    }

    pub fn end(&mut self, id: StepId, outcome: Result<Found, &str>) -> Result<()> {
        self.tasks[id].error = outcome.as_ref().err().map(|it| it.to_string());
        let has_failed = outcome.is_err() && !self.core.may_fail(id);
        let changed = self.core.end(&mut self.environment.model, id, outcome)?;
        self.record(id, if has_failed { TaskState::Error } else { TaskState::Completed }, changed);
        Ok(())
    }

    fn record(&mut self, id: StepId, state: TaskState, changed: impl IntoIterator<Item = Key>) {
        (self.tasks[id].state, self.tasks[id].updated_at) = (state, Timestamp::now());
        self.changed_tasks.insert(id);
        self.changed_records.extend(changed);
    }

    pub fn amend(&mut self, amend: impl FnOnce(&mut SystemModel) -> Vec<Key>) {
        self.changed_records.extend(amend(&mut self.environment.model));
    }

    /// Returns the writes for everything that has changed since the last call.
    pub fn take_batch(&mut self) -> Result<Vec<Write>> {
        let records = std::mem::take(&mut self.changed_records);
        let tasks = std::mem::take(&mut self.changed_tasks);
        let task = |id: StepId| put(TASK, format!("{id:010}"), Some(&self.tasks[id]));
        let records = records.iter().map(|key| self.environment.write_record(key));
        if self.stores_only_model {
            return records.collect();
        }
        records.chain(tasks.into_iter().map(task)).chain(self.log.take_write()).collect()
    }
}
