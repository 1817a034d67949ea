//! The planner: system model + target -> plan. Every operation goes through it.
//!
//! It walks through one safe sequence of steps, and gives each step an edge only to the steps whose
//! effects it relies on. What is left unordered runs in parallel. The sequence is:
//!
//! 1. open: create networks, and widen firewalls to admit the old system and the new;
//! 2. join: bring up the new instances, exporters first, and publish the final member lists;
//! 3. reconfigure and leave, importers first: give the instances that stay their final data, then
//!    drain and stop those that nobody names any more;
//! 4. close: destroy them, narrow the firewalls, and remove networks.

mod account;
mod draft;
mod graph;
mod join;
mod leave;
mod perimeter;
mod reconfigure;

use draft::Draft;

use crate::name::RoleName;
use crate::plan::{Plan, Waivers};
use crate::system::SystemModel;
use crate::target::Target;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    #[error(
        "this change restarts the only instance of {roles}, which is downtime. Give it a `reload` \
         hook or a second instance, or accept the downtime with --allow-downtime",
        roles = quoted(.0)
    )]
    Downtime(Vec<RoleName>),
    #[error(
        "this change destroys {instances}, which is `stateful`, and its data with it. Leave its \
         role as it is, or accept the loss with --allow-data-loss",
        instances = quoted(.0)
    )]
    DataLoss(Vec<String>),
    #[error(
        "restarting `{0}` restarts its importers over and over, and theirs in turn. Give one of \
         these roles a `reload` hook"
    )]
    Cascade(RoleName),
}

fn quoted(names: &[impl std::fmt::Display]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

pub fn plan(model: &SystemModel, target: &Target, waivers: &Waivers) -> Result<Plan, PlanError> {
    let mut draft = Draft::new(model, target);
    draft.open();
    draft.join();
    for cycle in draft.graph.cycles_importers_first() {
        for &role in &cycle {
            draft.reconfigure(role, 0)?;
        }
        draft.stop_leavers(&cycle);
    }
    draft.destroy_leavers();
    draft.close();

    let plan = account::finish(draft, waivers);
    if !plan.data_loss.is_empty() && !waivers.data_loss {
        return Err(PlanError::DataLoss(plan.data_loss));
    }
    let refused: Vec<_> =
        plan.downtime.iter().filter(|role| !waivers.allow_downtime(role)).cloned().collect();
    if !refused.is_empty() {
        return Err(PlanError::Downtime(refused));
    }
    Ok(plan)
}
