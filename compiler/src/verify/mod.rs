//! The verifier proves that a plan keeps the guarantees in every order that the plan allows.
//!
//! It uses none of the planner's code, and reads only the steps and their edges. It never
//! enumerates orders: A always ends before B starts if B is reachable from A, and a maximum flow
//! gives the lowest value of a count. `docs/reference/changes.md` numbers the guarantees.

mod access;
mod availability;
mod bounds;
mod closure;
mod credentials;
mod dangling;
mod data;
mod gates;
mod hosts;
mod imports;
mod jobs;
mod list_update;
mod order;
mod restarts;
mod restore;
mod sequence;
mod timeline;

pub use gates::{Effect, Gate, Gates};
pub use list_update::prove_list_update;

use crate::plan::{Plan, Step};
use crate::system::SystemModel;
use crate::target::Target;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{guarantee}: {detail}")]
pub struct Violation {
    pub guarantee: Guarantee,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Guarantee {
    /// Every step is valid in the state that it runs in, and the steps end in the target.
    #[error("the plan is malformed")]
    WellFormed,
    #[error("an instance could use a member that is not ready")]
    NoDanglingUse,
    #[error("a role could have too few instances")]
    Availability,
    #[error("access could be wrong")]
    LeastAccess,
    #[error("a site or a host could go over its capacity")]
    Capacity,
    #[error("data could be lost")]
    Data,
    #[error("a constraint could be broken")]
    Constraints,
    #[error("a credential could be refused")]
    NoRefusedCredential,
    /// A condition needed too many cases to decide. The plan may still be safe.
    #[error("a constraint was not proved")]
    NotProved,
}

impl Guarantee {
    fn require(self, holds: bool, detail: impl FnOnce() -> String) -> Result<(), Violation> {
        if holds { Ok(()) } else { Err(Violation { guarantee: self, detail: detail() }) }
    }
}

pub fn verify(model: &SystemModel, target: &Target, plan: &Plan) -> Result<(), Violation> {
    prove(model, target, plan).map(drop)
}

/// Verifies a plan, and returns the gates: the health checks that the proof relies on.
pub fn prove(model: &SystemModel, target: &Target, plan: &Plan) -> Result<Gates, Violation> {
    if !target.restores.is_empty() {
        return restore::prove_in_stages(model, target, plan, prove);
    }
    let model = model.for_planning(target);
    let order = order::Order::new(plan)?;
    let timeline = timeline::Timeline::read(&model, target, plan, &order)?;
    let imports = imports::Imports::new(&timeline);
    let mut states = closure::States::new(&order);
    for name in timeline.roles.keys() {
        dangling::check(&timeline, &imports, name)?;
        availability::check(&timeline, &mut states, &imports, name)?;
        access::check(&timeline, &imports, name)?;
        sequence::check_one_at_a_time(&timeline, name)?;
        sequence::check_migration(&timeline, name)?;
    }
    credentials::check(&timeline, &imports)?;
    restarts::check(&timeline)?;
    sequence::check_awaited_migrations(&timeline)?;
    jobs::check_jobs(&timeline)?;
    jobs::check_backups(&timeline)?;
    sequence::check_observers(plan)?;
    access::check_addresses(&timeline)?;
    access::check_networks(&timeline)?;
    bounds::check_capacity(&timeline, &mut states)?;
    data::check(&timeline)?;
    hosts::check(&timeline, &mut states)?;
    bounds::check_constraints(&timeline, &mut states)?;
    Ok(gates::of(&timeline))
}

/// The highest value, in any order of the plan, of a count that starts at 0 and that steps change.
pub fn peak(plan: &Plan, change: impl Fn(&Step) -> i64) -> Result<i64, Violation> {
    let order = order::Order::new(plan)?;
    let states = closure::States::new(&order);
    let changes = plan.steps.iter().map(|step| -change(step)).enumerate().filter(|it| it.1 != 0);
    let mut remaining = closure::Count { start: 0, changes: changes.collect() };
    let (mut least, mut most) = (0, -remaining.changes.values().filter(|it| **it < 0).sum::<i64>());
    while least < most {
        remaining.start = least.midpoint(most);
        if states.never_negative(&remaining) {
            most = remaining.start
        } else {
            least = remaining.start + 1
        }
    }
    Ok(most)
}
