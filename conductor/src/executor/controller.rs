//! How a debugger takes over the choice of what happens next.

use std::time::Duration;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Plan, StepId};
use ancor_compiler::system::Instance;
use ancor_compiler::{emit, secret};
use async_trait::async_trait;
use serde_json::Value;

use super::{Effects, Schedule, Status, StepError};
use crate::Result;
use crate::event::StepFailure;
use crate::runtime::configurer::Lifecycle;
use crate::state::environment::{Environment, find_instance};
use crate::state::redactor::Redactor;
use crate::state::trace::Label;

/// # Guarantees
///
/// - It is asked again after each move, once the journal has all that has happened.
/// - Steps with no effect run by themselves.
/// - It cannot start a step that the plan has waiting.
#[async_trait]
pub trait StepController: Sync {
    async fn choose(&self, position: &Position<'_>) -> Move;

    /// Whether the change is to stay as it is, and not be planned again.
    fn has_left(&self) -> bool;
}

#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    Start(Vec<StepId>),
    /// The step begins, and fails with no effect.
    Fail(StepId),
    /// The instance's machine is destroyed, and the model is not told.
    Kill(InstanceId),
    /// These steps begin, and the conductor is gone before it hears how they end.
    Crash {
        steps: Vec<StepId>,
        take_effect: bool,
    },
    /// Until a step ends, or at most so long. With none running, the plan is over.
    Wait(Option<Duration>),
    /// The running steps end, and no other starts.
    Leave,
}

/// A plan in the middle of its run.
pub struct Position<'a> {
    pub environment: &'a Environment,
    pub plan: &'a Plan,
    pub labels: &'a [Label],
    pub schedule: &'a Schedule,
    pub failures: &'a [StepFailure],
    /// Whether nothing has been chosen in this plan yet.
    pub is_first: bool,
    pub(super) effects: &'a Effects,
}

impl Position<'_> {
    pub fn status(&self, id: StepId) -> Status {
        self.schedule.status()[id]
    }

    pub fn running(&self) -> impl Iterator<Item = StepId> {
        (0..self.labels.len()).filter(|&id| self.status(id) == Status::Running)
    }

    /// The steps with an effect that one is directly waiting for.
    pub fn awaited_by(&self, id: StepId) -> Vec<StepId> {
        let (mut awaited, mut next) = (std::collections::BTreeSet::new(), vec![id]);
        while let Some(id) = next.pop() {
            for &earlier in &self.plan.steps[id].after {
                let is_new = self.status(earlier) != Status::Succeeded && awaited.insert(earlier);
                next.extend((is_new && !self.has_effect(earlier)).then_some(earlier));
            }
        }
        awaited.into_iter().filter(|&id| self.has_effect(id)).collect()
    }

    pub fn has_effect(&self, id: StepId) -> bool {
        self.plan.steps[id].action.has_effect()
    }

    /// By name, or as a trace has it.
    pub fn instance(&self, name: &str) -> Result<&Instance> {
        let model = &self.environment.model;
        let in_slot = model.instances.values().find(|it| Label::slot(it) == name);
        in_slot.map_or_else(|| find_instance(model, name), Ok)
    }

    /// What it has been given, with no secrets.
    pub fn data(&self, instance: &Instance) -> Result<Value> {
        let Environment { model, name, .. } = self.environment;
        let data = emit::instance_data(model, name, instance).map(secret::concealed);
        Ok(data.ok_or_else(|| StepError::NoData { instance: instance.placement.name.clone() })?)
    }

    /// The way into it, and what takes the secrets out of its log.
    pub fn connect(&self, instance: &Instance) -> Result<(Lifecycle, &Redactor)> {
        let provider = self.effects.provider(&instance.placement.site)?;
        Ok((Lifecycle::new(&*provider, &self.environment.model, instance), &self.effects.redactor))
    }
}
