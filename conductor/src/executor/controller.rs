//! The interface through which a debugger chooses what the executor does next.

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
/// - The executor calls `choose` again after each move, once the journal is up to date.
/// - Steps without an effect run automatically.
/// - A controller cannot start a step that still waits for a predecessor.
#[async_trait]
pub trait StepController: Sync {
    async fn choose(&self, position: &Position<'_>) -> Move;

    /// Whether the controller has ended the run, so that the change must not be planned again.
    fn has_left(&self) -> bool;
}

#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    Start(Vec<StepId>),
    /// Begins the step and fails it, without running its effect.
    Fail(StepId),
    /// Destroys the instance's machine without updating the model.
    Kill(InstanceId),
    /// Begins the steps, and ends the run without recording their outcomes, as a crash would.
    Crash {
        steps: Vec<StepId>,
        take_effect: bool,
    },
    /// Waits until a step ends or the time is up. If no step is running, the run ends.
    Wait(Option<Duration>),
    /// Lets the running steps finish, and starts no more.
    Leave,
}

/// The state of a running plan, as a controller sees it.
pub struct Position<'a> {
    pub environment: &'a Environment,
    pub plan: &'a Plan,
    pub labels: &'a [Label],
    pub schedule: &'a Schedule,
    pub failures: &'a [StepFailure],
    /// Whether this is the controller's first choice in this plan.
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

    /// Returns the nearest unfinished predecessors of the step that have an effect.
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

    /// Finds an instance by its name, or by the slot that identifies it in a trace.
    pub fn instance(&self, name: &str) -> Result<&Instance> {
        let model = &self.environment.model;
        let in_slot = model.instances.values().find(|it| Label::slot(it) == name);
        in_slot.map_or_else(|| find_instance(model, name), Ok)
    }

    /// Returns the data last given to the instance, with the secrets hidden.
    pub fn data(&self, instance: &Instance) -> Result<Value> {
        let Environment { model, name, .. } = self.environment;
        let data = emit::instance_data(model, name, instance).map(secret::concealed);
        Ok(data.ok_or_else(|| StepError::NoData { instance: instance.placement.name.clone() })?)
    }

    /// Returns a connection to the instance, and the redactor for its log.
    pub fn connect(&self, instance: &Instance) -> Result<(Lifecycle, &Redactor)> {
        let provider = self.effects.provider(&instance.placement.site)?;
        Ok((Lifecycle::new(&*provider, &self.environment.model, instance), &self.effects.redactor))
    }
}
