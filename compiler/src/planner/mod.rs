//! The planner computes the steps that take the current system to a target.
//!
//! It first searches for one safe sequence of steps, and then keeps only as much of that order as
//! safety needs, so that other steps can run in parallel. `verify` proves the result separately.
//!
//! 1. `input` matches existing instances with the target's. Each is a *member* of its role, and
//!    either stays or leaves. `graph` finds the import cycles among roles.
//! 2. `network` creates networks, and widens firewalls to admit both the old and the new system.
//! 3. `search` runs a depth-first search over *moves*. A move starts or checks (`join`),
//!    reconfigures (`update`), or drains, stops or destroys (`leave`) some members of one role. It
//!    adds steps to the `draft`, each with edges to the steps that it relies on. A move that would
//!    break a rule is *blocked* and undone. `solve` drives the search, and explains a failure as an
//!    `error`.
//! 4. `parallel` adds the edges that keep the counts within `bounds` in every permitted order.
//! 5. `network` narrows the firewalls and removes networks, and `observers` notifies observers.
//! 6. `summary` and `reasons` describe the plan to the user, and `simplify` drops redundant edges.
//!
//! The moves share these modules:
//!
//! - `member_state` tracks each member's phase and its next task.
//! - `lists` publishes member lists, and `data` combines them with a role's configuration.
//! - `handover` moves volumes to replacements, and promotes replicas.
//! - `stable` changes a role with stable identities one member at a time.
//! - `secrets` gives a new secret, or the name of a new importer, to the exporter first.
//! - `jobs` places the `before` jobs, and the backups that they and migrations wait for.
//!
//! A target that rotates credentials has phases. Each is planned in this way, and `phases` joins them.
//! `restore` does the same for the stages of a restore.
//!
//! `list_update` is a separate, smaller planner that only takes failed members out of member lists.

mod bounds;
mod data;
mod draft;
mod error;
mod graph;
mod handover;
mod input;
mod jobs;
mod join;
mod leave;
mod list_update;
mod lists;
mod member_state;
mod network;
mod observers;
mod parallel;
mod phases;
mod reasons;
mod restore;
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
pub use list_update::{Scope, can_withdraw, plan_list_update};

use crate::constraint::Constraint;
use crate::plan::{Plan, Waivers};
use crate::system::SystemModel;
use crate::target::{Purpose, Target};

pub fn plan(model: &SystemModel, target: &Target, waivers: &Waivers) -> Result<Plan, PlanError> {
    if !target.restores.is_empty() {
        return restore::plan_in_stages(model, target, waivers, |model, target, is_last| {
            plan_phase(model, target, waivers, is_last)
        });
    }
    phases::plan_in_phases(model, target, |model, target, is_last| {
        plan_phase(model, target, waivers, is_last)
    })
}

fn plan_phase(
    model: &SystemModel,
    target: &Target,
    waivers: &Waivers,
    is_last: bool,
) -> Result<Plan, PlanError> {
    let model = model.for_planning(target);
    let input = PlannerInput::new(&model, target);
    let require_waivers = |has_downtime: &dyn Fn(usize) -> bool, error: fn(_) -> PlanError| {
        let roles = (0..input.roles.len()).filter(|&it| has_downtime(it));
        let names = roles.map(|it| input.roles[it].name.clone());
        let unwaived: Vec<_> = names.filter(|it| !waivers.allow_downtime(it)).collect();
        if unwaived.is_empty() { Ok(()) } else { Err(error(unwaived)) }
    };
    require_waivers(&|role| input.pauses_writes(role), PlanError::Failover)?;
    require_waivers(&|role| input.swaps_secret(role), PlanError::SecretSwap)?;
    let is_copied =
        |role: &_| target.instances_of(role).iter().any(|it| target.backups.contains(&it.id));
    let plan = match plan_under(&input, &target.limits.constraints, waivers, is_last) {
        // A constraint must never make an environment impossible to remove.
        Err(_) if target.purpose == Purpose::Teardown => {
            let mut plan = plan_under(&input, &[], waivers, is_last)?;
            plan.notes
                .push("the constraints are ignored, since no removal order keeps them".into());
            Plan { sets_constraints_aside: true, ..plan }
        }
        Err(PlanError::Downtime(roles)) if roles.iter().all(is_copied) => {
            return Err(PlanError::Backup(roles));
        }
        plan => plan?,
    };
    if !plan.data_loss.is_empty() && !waivers.data_loss {
        return Err(PlanError::DataLoss(plan.data_loss));
    }
    Ok(plan)
}

fn plan_under(
    input: &PlannerInput,
    constraints: &[Constraint],
    waivers: &Waivers,
    is_last_phase: bool,
) -> Result<Plan, PlanError> {
    let bounds = Bounds::new(input, constraints);
    if let Some(rule) = bounds.broken_by_target(input) {
        return Err(PlanError::Unreachable(rule));
    }
    let mut draft = Draft::new(input, bounds);
    draft.prepare_network();
    draft.publish_early_lists();
    draft.update_public_addresses().map_err(|_| PlanError::NoOrder(Vec::new()))?;
    draft.back_up_stopped_members().map_err(|_| PlanError::NoOrder(Vec::new()))?;
    let mut barriers = Vec::new();
    for group in search::groups(&draft) {
        let first = draft.steps.len();
        solve::order_or_explain(&mut draft, &group, waivers)?;
        let counters = group.counters.iter().map(|&counter| &draft.bounds.counters[counter]);
        barriers.extend(parallel::add_edges(&mut draft.steps, first, counters));
    }
    draft.run_remaining_jobs().map_err(|_| PlanError::NoOrder(Vec::new()))?;
    draft.clean_up_network();
    // No step may wait for an observer, so no later phase may.
    if is_last_phase {
        draft.notify_observers().map_err(|_| PlanError::NoOrder(Vec::new()))?;
    }

    let plan = summary::summarize(&draft);
    Ok(Plan { steps: simplify::simplify(draft.steps, barriers), waivers: waivers.clone(), ..plan })
}
