//! A plan in the making: its steps so far, and where they leave each role and instance.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::graph::{Edge, RoleGraph};
use crate::blueprint::{RoleBlueprint, Wiring};
use crate::name::{Digest, InstanceId, RoleName};
use crate::plan::{Action, Operation, Reason, Step, StepId};
use crate::system::{Config, Delta, Instance, Phase, SystemModel, View};
use crate::target::{Placement, Purpose, Target};

pub(super) struct Draft<'a> {
    pub model: &'a SystemModel,
    pub target: &'a Target,
    pub steps: Vec<Step>,
    pub graph: RoleGraph,
    pub roles: Vec<RoleTrack<'a>>,
    pub role_at: HashMap<&'a RoleName, usize>,
    pub instances: Vec<InstanceTrack<'a>>,
    pub networks_created: Vec<StepId>,
    barriers: HashMap<Vec<StepId>, StepId>,
    pub downtime: BTreeSet<RoleName>,
    /// For a role and two generations, up to two of the members in which they differ.
    pub differences: HashMap<(usize, u64, u64), Vec<InstanceId>>,
}

pub(super) struct RoleTrack<'a> {
    pub name: &'a RoleName,
    /// Absent for a role that the target drops. The digest is its wiring's.
    pub wanted: Option<(&'a RoleBlueprint, Digest)>,
    /// Its instances in the target, old and new.
    pub staying: Vec<usize>,
    pub leaving: Vec<usize>,
    pub view: View,
    /// The latest generation of `view`.
    pub members: BTreeSet<InstanceId>,
    /// After this step, the latest generation may be given to an importer.
    pub usable: Option<StepId>,
    /// After this step, the firewall admits the importers of both models.
    pub opened: Option<StepId>,
    pub closed: Option<StepId>,
}

pub(super) struct InstanceTrack<'a> {
    pub placement: &'a Placement,
    /// Its record at the start, unless nothing of it exists yet.
    pub before: Option<&'a Instance>,
    pub reason: Reason,
    /// An instance's steps run one after another. This is the latest.
    pub last: Option<StepId>,
    /// Its data once its steps so far have run, if that is certain.
    pub config: Option<Config>,
    generation: u64,
    pub reconfigured: bool,
}

/// A generation for each import of a role, and the steps after which all may be used.
#[derive(Default)]
pub(super) struct Inputs {
    pub views: BTreeMap<RoleName, u64>,
    pub after: Vec<StepId>,
}

impl InstanceTrack<'_> {
    pub fn phase(&self) -> Phase {
        self.before.map_or(Phase::Planned, |before| before.phase)
    }
}

impl<'a> Draft<'a> {
    pub fn new(model: &'a SystemModel, target: &'a Target) -> Self {
        let wirings_in_use: BTreeSet<(&RoleName, &Digest)> = model
            .instances
            .values()
            .flat_map(|it| it.configs_in_use().map(|config| (&it.placement.role, &config.wiring)))
            .collect();
        let in_use = || wirings_in_use.iter().map(|&(role, id)| (role, &*model.wirings[id]));
        let wanted = target.blueprint.roles.iter().map(|(name, role)| (name, &*role.wiring));

        let names: BTreeSet<&RoleName> = (target.blueprint.roles.keys())
            .chain(model.instances.values().map(|it| &it.placement.role))
            .chain(model.firewalls.keys())
            .chain(model.views.keys())
            .chain(in_use().flat_map(|(_, wiring)| wiring.imports.keys()))
            .collect();
        let role_at: HashMap<_, _> = names.iter().copied().zip(0..).collect();
        let graph =
            RoleGraph::new(names.len(), &edges(&role_at, wanted), &edges(&role_at, in_use()));

        let mut draft = Self {
            model,
            target,
            steps: Vec::new(),
            graph,
            roles: names.into_iter().map(|name| RoleTrack::new(name, model, target)).collect(),
            role_at,
            instances: Vec::new(),
            networks_created: Vec::new(),
            barriers: HashMap::new(),
            downtime: BTreeSet::new(),
            differences: HashMap::new(),
        };
        let mut existing = model.by_role();
        for role in 0..draft.roles.len() {
            let mut existing = existing.remove(draft.roles[role].name).unwrap_or_default();
            existing.retain(|it| it.phase > Phase::Planned);
            draft.track_instances(role, &existing);
        }
        draft
    }

    fn track_instances(&mut self, role: usize, existing: &[&'a Instance]) {
        let wanted = self.target.instances_of(self.roles[role].name);
        let ids: HashSet<_> = wanted.iter().map(|it| &it.id).collect();
        let leavers: Vec<_> =
            existing.iter().filter(|it| !ids.contains(&it.placement.id)).collect();
        let vacated: HashSet<_> = leavers.iter().map(|it| it.placement.index).collect();
        let has_served = existing.iter().any(|it| it.has_served);

        for placement in wanted {
            let before = self.model.instances.get(&placement.id);
            let before = before.filter(|it| it.phase > Phase::Planned);
            let reason = match before {
                Some(before) if before.has_served => Reason::Change,
                _ if !has_served => Reason::Bootstrap,
                _ if vacated.contains(&placement.index) => Reason::Replace,
                _ => Reason::Join,
            };
            self.roles[role].staying.push(self.instances.len());
            self.instances.push(InstanceTrack::new(placement, before, reason));
        }
        for leaver in leavers {
            let successor = wanted.binary_search_by_key(&leaver.placement.index, |it| it.index);
            let reason = match self.target.purpose {
                Purpose::Teardown => Reason::Teardown,
                _ if successor.is_ok() => Reason::Replace,
                _ => Reason::Retire,
            };
            self.roles[role].leaving.push(self.instances.len());
            self.instances.push(InstanceTrack::new(&leaver.placement, Some(leaver), reason));
        }
    }

    /// Adds a step that belongs to no instance.
    pub fn step(&mut self, action: Action, after: impl IntoIterator<Item = StepId>) -> StepId {
        let reason = match self.target.purpose {
            Purpose::Teardown => Reason::Teardown,
            _ if self.model.instances.is_empty() => Reason::Bootstrap,
            _ => Reason::Change,
        };
        let mut after: Vec<_> = after.into_iter().collect();
        after.sort_unstable();
        after.dedup();
        self.steps.push(Step { action, reason, after });
        self.steps.len() - 1
    }

    /// Adds an instance's next step.
    pub fn operate(&mut self, instance: usize, operation: Operation, after: &[StepId]) -> StepId {
        let InstanceTrack { placement, last, reason, .. } = self.instances[instance];
        let action = Action::Instance { id: placement.id.clone(), operation };
        let step = self.step(action, after.iter().copied().chain(last));
        self.steps[step].reason = reason;
        self.instances[instance].last = Some(step);
        step
    }

    pub fn configure(&mut self, instance: usize, wiring: &Digest, inputs: &Inputs) {
        let track = &mut self.instances[instance];
        track.generation += 1;
        let (wiring, views) = (wiring.clone(), inputs.views.clone());
        let config = Config { generation: track.generation, wiring, views };
        track.config = Some(config.clone());
        self.operate(instance, Operation::Configure { config }, &inputs.after);
    }

    /// One step that stands for all of `after`, so that many can wait for many in linear edges.
    fn barrier(&mut self, action: Action, mut after: Vec<StepId>) -> Option<StepId> {
        after.sort_unstable();
        after.dedup();
        if after.len() < 2 {
            return after.pop();
        }
        if let Some(&same) = self.barriers.get(&after) {
            return Some(same);
        }
        let step = self.step(action, after.clone());
        self.barriers.insert(after, step);
        Some(step)
    }

    /// The latest step of each of a role's instances.
    pub fn last_steps(&self, role: usize) -> impl Iterator<Item = StepId> {
        let RoleTrack { staying, leaving, .. } = &self.roles[role];
        staying.iter().chain(leaving).filter_map(|&instance| self.instances[instance].last)
    }

    /// A step by which a role's latest list is published, and its importers have done all that is
    /// planned for them so far.
    pub fn confirm(&mut self, role: usize) -> Option<StepId> {
        let imports = self.graph.imports_of(role).iter();
        let steps = imports.flat_map(|edge| self.last_steps(edge.importer));
        let after = steps.chain(self.roles[role].usable).collect();
        self.barrier(Action::Confirm { role: self.roles[role].name.clone() }, after)
    }

    /// If `roles` import each other, or their one role imports itself: a step after all of `steps`.
    pub fn together(&mut self, roles: &[usize], steps: Vec<StepId>) -> Option<StepId> {
        let first = roles[0];
        let imports_itself = self.graph.imports_of(first).iter().any(|it| it.importer == first);
        if roles.len() == 1 && !imports_itself {
            return None;
        }
        self.barrier(Action::Await { role: self.roles[first].name.clone() }, steps)
    }

    /// Changes a role's member list once `after` have run. With nothing to change, it still makes
    /// the list's later users wait for them.
    pub fn publish(&mut self, role: usize, delta: Delta, mut after: Vec<StepId>) {
        let track = &mut self.roles[role];
        let name = track.name.clone();
        after.extend(track.usable);
        if delta == Delta::default() {
            self.roles[role].usable = self.barrier(Action::Await { role: name }, after);
            return;
        }
        for id in &delta.remove {
            track.members.remove(id);
        }
        track.members.extend(delta.add.iter().cloned());
        let generation = track.view.generation() + 1;
        track.view.0.insert(generation, delta.clone());
        let step = self.step(Action::Publish { role: name, generation, delta }, after);
        self.roles[role].usable = Some(step);
    }

    /// Adds the latest generation of a role to `inputs`.
    pub fn read_latest(&self, role: usize, inputs: &mut Inputs) {
        let RoleTrack { name, view, usable, opened, .. } = &self.roles[role];
        inputs.views.insert((*name).clone(), view.generation());
        inputs.after.extend(usable.iter().chain(opened));
    }
}

fn edges<'a>(
    role_at: &HashMap<&RoleName, usize>,
    wirings: impl Iterator<Item = (&'a RoleName, &'a Wiring)>,
) -> BTreeSet<Edge> {
    let mut edges = BTreeSet::new();
    for (importer, wiring) in wirings {
        edges.extend(wiring.imports.iter().map(|(exporter, link)| Edge {
            importer: role_at[importer],
            exporter: role_at[exporter],
            weak: link.weak,
        }));
    }
    edges
}

impl<'a> RoleTrack<'a> {
    fn new(name: &'a RoleName, model: &SystemModel, target: &'a Target) -> Self {
        let view = model.views.get(name).cloned().unwrap_or_default();
        Self {
            name,
            wanted: target.blueprint.roles.get(name).map(|role| (role, role.wiring.id())),
            staying: Vec::new(),
            leaving: Vec::new(),
            members: view.members_at(view.generation()),
            view,
            usable: None,
            opened: None,
            closed: None,
        }
    }
}

impl<'a> InstanceTrack<'a> {
    fn new(placement: &'a Placement, before: Option<&'a Instance>, reason: Reason) -> Self {
        let certain = before.filter(|it| it.unconfirmed.is_empty());
        let published = before.and_then(|it| it.published.as_ref());
        Self {
            placement,
            before,
            reason,
            last: None,
            config: certain.and_then(|it| it.applied.clone()),
            generation: published.map_or(0, |config| config.generation),
            reconfigured: false,
        }
    }
}
