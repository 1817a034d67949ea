//! The verifier: proves that a plan keeps the guarantees in every order that it allows.
//!
//! It shares no logic with the planner: it reads only the steps and their edges. It never
//! enumerates orders. "A is over before B starts, in every order" means that B is reachable from
//! A, and the lowest value of a count is a maximum flow.

mod access;
mod availability;
mod dangling;
mod imports;
mod order;
mod timeline;

use crate::plan::Plan;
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
    /// Steps are possible where they stand, and end in the target.
    #[error("the plan is malformed")]
    WellFormed,
    #[error("an instance could use a member that is not ready")]
    NoDanglingUse,
    #[error("a role could have too few instances")]
    Availability,
    #[error("access could be wrong")]
    LeastAccess,
}

impl Guarantee {
    fn require(self, holds: bool, detail: impl FnOnce() -> String) -> Result<(), Violation> {
        if holds { Ok(()) } else { Err(Violation { guarantee: self, detail: detail() }) }
    }
}

pub fn verify(model: &SystemModel, target: &Target, plan: &Plan) -> Result<(), Violation> {
    let order = order::Order::new(plan)?;
    let timeline = timeline::Timeline::read(model, target, plan, &order)?;
    let imports = imports::Imports::new(&timeline);
    for (name, role) in &timeline.roles {
        dangling::check(&timeline, &order, &imports, name, role)?;
        availability::check(&timeline, &order, &imports, name, role)?;
        access::check(&timeline, &order, &imports, name, role)?;
    }
    access::check_addresses(&timeline, &order)
}
