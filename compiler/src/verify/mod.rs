//! The verifier: proves that a plan keeps the guarantees in every order that it allows.
//!
//! It shares no logic with the planner: it reads only the steps and their edges. It never
//! enumerates orders. "A is over before B starts, in every order" means that B is reachable from
//! A, and the lowest value of a count is a maximum flow.

mod access;
mod availability;
mod bounds;
mod closure;
mod dangling;
mod imports;
mod order;
mod timeline;

use crate::plan::Plan;
use crate::system::{Phase, SystemModel};
use crate::target::{Purpose, Target};

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{guarantee}: {detail}")]
pub struct Violation {
    pub guarantee: Guarantee,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Guarantee {
    /// Steps are possible where they stand, and end in the target.
    #[error("the plan is malformed")]
    WellFormed,
    #[error("an instance could use a member that is not ready")]
    NoDanglingUse,
    #[error("a role could have too few instances")]
    Availability,
    #[error("access could be wrong")]
    LeastAccess,
    #[error("a site could go over its capacity")]
    Capacity,
    #[error("data could be lost")]
    Data,
    #[error("a constraint could be broken")]
    Constraints,
    /// A condition took too many cases to settle. The plan may be safe.
    #[error("a constraint was not proved")]
    NotProved,
}

impl Guarantee {
    fn require(self, holds: bool, detail: impl FnOnce() -> String) -> Result<(), Violation> {
        if holds { Ok(()) } else { Err(Violation { guarantee: self, detail: detail() }) }
    }
}

pub fn verify(model: &SystemModel, target: &Target, plan: &Plan) -> Result<(), Violation> {
    let model = model.renamed(&target.renames);
    let order = order::Order::new(plan)?;
    let timeline = timeline::Timeline::read(&model, target, plan, &order)?;
    let imports = imports::Imports::new(&timeline);
    let mut states = closure::States::new(&order);
    for (name, role) in &timeline.roles {
        dangling::check(&timeline, &order, &imports, name, role)?;
        availability::check(&timeline, &mut states, &imports, name, role)?;
        access::check(&timeline, &order, &imports, name, role)?;
    }
    access::check_addresses(&timeline, &order)?;
    access::check_networks(&timeline, &order)?;
    bounds::check_capacity(&timeline, &mut states)?;
    check_data(&timeline)?;
    bounds::check_constraints(&timeline, &mut states)
}

/// Guarantee 5: only scaling in, removing everything, or a waiver destroys an instance's data.
fn check_data(timeline: &timeline::Timeline) -> Result<(), Violation> {
    let is_asked_for = matches!(timeline.target.purpose, Purpose::Scale | Purpose::Teardown);
    for life in timeline.lives.iter().filter(|life| life.destroy.is_some()) {
        let before = timeline.model.instances.get(&life.placement.id);
        let role = timeline.target.blueprint.roles.get(&life.placement.role);
        let has_data = (life.build.handling.stateful
            || role.is_some_and(|it| it.build.handling.stateful))
            && before.is_some_and(|it| it.has_served && it.phase != Phase::Destroying);
        let is_safe = !has_data || is_asked_for || timeline.plan.waivers.data_loss;
        Guarantee::Data.require(is_safe, || format!("{} is stateful", life.placement.name))?;
    }
    Ok(())
}
