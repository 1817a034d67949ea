//! The proof for a plan that only corrects lists: it takes nothing out of service but what has failed.

use std::collections::{BTreeMap, HashMap};

use super::Guarantee::{Availability, NoDanglingUse, WellFormed};
use super::Violation;
use super::order::Order;
use crate::name::{InstanceId, RoleName};
use crate::plan::{Action, Operation, Plan, StepId};
use crate::system::{Config, Instance, SystemModel, View};

pub fn verify_relisting(model: &SystemModel, plan: &Plan) -> Result<(), Violation> {
    let order = Order::new(plan)?;
    let (mut views, mut published) = (model.views.clone(), HashMap::<_, StepId>::new());
    for (id, step) in plan.steps.iter().enumerate() {
        let follows = |role: &RoleName, generation: u64| {
            published.get(&(role.clone(), generation)).is_none_or(|&it| order.before(it, id))
        };
        let instance = step.action.instance().and_then(|id| model.instances.get(id));
        let is_allowed = match (&step.action, instance) {
            (Action::Publish { role, generation, delta }, _) => {
                let view = views.entry(role.clone()).or_default();
                let is_next = *generation == view.generation() + 1 && follows(role, generation - 1);
                view.0.insert(*generation, delta.clone());
                published.insert((role.clone(), *generation), id);
                is_next
            }
            (Action::Instance { operation, .. }, Some(it)) => match operation {
                Operation::Configure { config } => {
                    check_lists(model, &views, it, config)?;
                    config.views.iter().all(|(role, generation)| follows(role, *generation))
                }
                Operation::Ready { .. } | Operation::Expose { .. } => it.is_in_service(),
                Operation::Conceal { .. } => it.failure.is_some(),
                _ => false,
            },
            _ => false,
        };
        WellFormed.require(is_allowed, || format!("step {id} does more than correct a list"))?;
    }
    Ok(())
}

fn check_lists(
    model: &SystemModel,
    views: &BTreeMap<RoleName, View>,
    importer: &Instance,
    new: &Config,
) -> Result<(), Violation> {
    let name = &importer.placement.name;
    let reloads = importer.is_in_service() && !model.build_of(importer).restarts_on_change();
    let old = importer.published.as_ref().filter(|it| reloads && it.wiring == new.wiring);
    let Some(old) = old else {
        return WellFormed.require(false, || format!("{name} gets more than a new list"));
    };
    let serves = |id: &InstanceId| model.instances.get(id).is_some_and(Instance::is_in_service);
    for (role, generation) in new.views.iter().filter(|it| old.views.get(it.0) != Some(it.1)) {
        let list =
            |generation| views.get(role).map(|it| it.members_at(generation)).unwrap_or_default();
        let (before, after) = (list(old.views.get(role).copied().unwrap_or(0)), list(*generation));
        NoDanglingUse.require(after.iter().all(serves), || {
            format!("{name} is given a member of `{role}` that is not ready")
        })?;
        let loses_one = before.difference(&after).any(serves);
        Availability.require(!after.is_empty() && !loses_one, || {
            format!("{name} loses a member of `{role}` that is ready")
        })?;
    }
    Ok(())
}
