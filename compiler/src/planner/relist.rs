//! A plan that takes failed members out of their importers' lists, and leaves all else as it is.
//!
//! It has no target, so it can run in the middle of a change without taking that change any further.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::name::{InstanceId, RoleName};
use crate::plan::{Action, Operation, Plan, Reason, Step, StepId};
use crate::system::{Config, Delta, Instance, SystemModel};
use crate::target::Limits;

type List = BTreeSet<InstanceId>;

/// An importer that names a failed member gets every member of that role which is ready and which it
/// can use. It keeps its list if there is no such member, or if a new list would restart it.
///
/// A public address that has moved to a failed replacement goes back to the member that had it.
pub fn relist(model: &SystemModel, limits: &Limits) -> Plan {
    let mut draft = Relisting { model, plan: Plan::default(), latest: BTreeMap::new() };
    let members = model.by_role();
    let has_failed =
        |id: &InstanceId| model.instances.get(id).is_some_and(|it| it.failure.is_some());
    let mut lists = BTreeMap::new();
    let mut updates = Vec::new();
    for importer in model.instances.values().filter(|it| it.is_in_service()) {
        let (Some(config), build) = (&importer.published, model.build_of(importer)) else {
            continue;
        };
        if build.restarts_on_change() || build.method.is_baked() {
            continue;
        }
        let (mut views, mut after) = (config.views.clone(), Vec::new());
        for (role, link) in &model.wirings[&config.wiring].imports {
            let (Some(view), Some(members)) = (model.views.get(role), members.get(role)) else {
                continue;
            };
            let mut generations = importer.configs_in_use().filter_map(|it| it.views.get(role));
            let names_failed = generations.any(|&at| {
                *lists
                    .entry((role, at))
                    .or_insert_with(|| view.members_at(at).iter().any(has_failed))
            });
            if !names_failed {
                continue;
            }
            let listed = view.members_at(config.views[role]);
            let is_usable = |it: &&&Instance| {
                let mut required = build.handling.requires.get(role).into_iter().flatten();
                it.is_in_service()
                    && (listed.contains(&it.placement.id) || it.unconfirmed.is_empty())
                    && link.channels.iter().all(|channel| it.placement.ports.contains_key(channel))
                    && required.all(|word| model.build_of(it).handling.provides.contains(word))
                    && limits.connects(&importer.placement.site, &it.placement.site)
            };
            let list: List =
                members.iter().filter(is_usable).map(|it| it.placement.id.clone()).collect();
            if !list.is_empty() {
                let (generation, step) = draft.publish(role, list);
                views.insert(role.clone(), generation);
                after.push(step);
            }
        }
        if !after.is_empty() {
            let config = Config { generation: config.generation + 1, views, ..config.clone() };
            updates.push((importer, config, after));
        }
    }
    for (importer, config, after) in updates {
        let configured = draft.operate(importer, Operation::Configure { config }, after);
        draft.operate(importer, Operation::Ready { watch: Duration::ZERO }, vec![configured]);
    }
    members.values().for_each(|it| draft.return_public_addresses(it));
    draft.plan
}

struct Relisting<'a> {
    model: &'a SystemModel,
    plan: Plan,
    /// For each role, the last list that this plan has published, with its generation and its step.
    latest: BTreeMap<&'a RoleName, (List, u64, StepId)>,
}

impl<'a> Relisting<'a> {
    fn publish(&mut self, role: &'a RoleName, list: List) -> (u64, StepId) {
        let view = &self.model.views[role];
        let (before, generation, after) = match self.latest.get(role) {
            Some((latest, generation, step)) if *latest == list => return (*generation, *step),
            Some((latest, generation, step)) => (latest.clone(), generation + 1, vec![*step]),
            None => (view.members_at(view.generation()), view.generation() + 1, Vec::new()),
        };
        let delta = Delta {
            add: list.difference(&before).cloned().collect(),
            remove: before.difference(&list).cloned().collect(),
        };
        let step = self.step(Action::Publish { role: role.clone(), generation, delta }, after);
        self.latest.insert(role, (list, generation, step));
        (generation, step)
    }

    fn return_public_addresses(&mut self, members: &[&Instance]) {
        for failed in members.iter().filter(|it| it.failure.is_some()) {
            let Some(address) = failed.exposure.as_ref().map(|it| it.value) else { continue };
            let had_it = |it: &&&Instance| {
                it.is_in_service()
                    && it.exposure.is_none()
                    && it.placement.public_address == Some(address)
            };
            if let Some(old) = members.iter().find(had_it) {
                let concealed = self.operate(failed, Operation::Conceal { address }, Vec::new());
                self.operate(old, Operation::Expose { address }, vec![concealed]);
            }
        }
    }

    fn operate(&mut self, instance: &Instance, operation: Operation, after: Vec<StepId>) -> StepId {
        self.step(Action::Instance { id: instance.placement.id.clone(), operation }, after)
    }

    fn step(&mut self, action: Action, after: Vec<StepId>) -> StepId {
        self.plan.steps.push(Step { action, reason: Reason::Change, after });
        self.plan.steps.len() - 1
    }
}
