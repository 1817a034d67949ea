//! The planner: system model + target -> plan. Every operation goes through it.
//!
//! It finds one safe sequence of steps, and then keeps only as much of that order as safety needs.
//!
//! 1. `perimeter` creates networks, and widens firewalls to admit the old system and the new.
//! 2. `search` picks the moves of `join`, `update` and `leave`, and backtracks where they get stuck.
//!    A move gives each step an edge to the steps whose effects it relies on. The `ledger` refuses
//!    a step that would take a count past a bound.
//! 3. `lanes` adds the edges that keep those bounds in every other order.
//! 4. `perimeter` narrows the firewalls and removes networks, `observers` adds its steps, and `thin`
//!    drops implied edges.
//!
//! `relist` is apart from these. It plans only corrections of lists, in the middle of a change.

mod bounds;
mod data;
mod draft;
mod error;
mod graph;
mod handover;
mod input;
mod join;
mod leave;
mod list_update;
mod lists;
mod member_state;
mod network;
mod observers;
mod parallel;
mod reasons;
mod search;
mod secrets;
mod simplify;
mod solve;
mod stable;
mod summary;
mod update;

use bounds::Bounds;
use draft::Draft;
pub use error::{PlanError, Rule};
use input::PlannerInput;
pub use list_update::{Scope, can_withdraw, relist};

use crate::plan::{Plan, Waivers};
use crate::system::SystemModel;
use crate::target::{Purpose, Target};

pub fn plan(model: &SystemModel, target: &Target, waivers: &Waivers) -> Result<Plan, PlanError> {
    let model = model.facing(target);
    let input = PlannerInput::new(&model, target);
    let paused = (0..input.roles.len())
        .filter(|&role| input.pauses_writes(role))
        .map(|role| input.roles[role].name);
    let unwaived: Vec<_> = paused.filter(|role| !waivers.allow_downtime(role)).cloned().collect();
    if !unwaived.is_empty() {
        return Err(PlanError::Failover(unwaived));
    }
    let swapped = input.secret_swaps.iter().copied().filter(|role| !waivers.allow_downtime(role));
    let unwaived: Vec<_> = swapped.cloned().collect();
    if !unwaived.is_empty() {
        return Err(PlanError::SecretSwap(unwaived));
    }
    let plan =
        match plan_with_bounds(&input, Bounds::new(&input, &target.limits.constraints), waivers) {
            // No constraint may make an environment impossible to remove.
            Err(_) if target.purpose == Purpose::Teardown => {
                let mut plan = plan_with_bounds(&input, Bounds::new(&input, &[]), waivers)?;
                plan.notes.push(
                    "no order of removal keeps the constraints, so they are set aside".into(),
                );
                Plan { sets_constraints_aside: true, ..plan }
            }
            plan => plan?,
        };
    if !plan.data_loss.is_empty() && !waivers.data_loss {
        return Err(PlanError::DataLoss(plan.data_loss));
    }
    Ok(plan)
}

fn plan_with_bounds(
    input: &PlannerInput,
    bounds: Bounds,
    waivers: &Waivers,
) -> Result<Plan, PlanError> {
    if let Some(rule) = bounds.broken_by_target(input) {
        return Err(PlanError::Unreachable(rule));
    }
    let mut draft = Draft::new(input, bounds);
    draft.prepare_network();
    draft.publish_early_lists();
    draft.update_public_addresses().map_err(|_| PlanError::NoOrder(Vec::new()))?;
    let mut barriers = Vec::new();
    for group in search::groups(&draft) {
        let first = draft.steps.len();
        solve::order_or_explain(&mut draft, &group, waivers)?;
        let counters = group.counters.iter().map(|&counter| &draft.bounds.counters[counter]);
        barriers.extend(parallel::add_edges(&mut draft.steps, first, counters));
    }
    draft.clean_up_network();
    draft.notify_observers().map_err(|_| PlanError::NoOrder(Vec::new()))?;

    let plan = summary::summarize(&draft);
    Ok(Plan { steps: simplify::simplify(draft.steps, barriers), waivers: waivers.clone(), ..plan })
}
