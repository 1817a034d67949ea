//! Plans that remove failed members from their importers' lists and change nothing else.
//!
//! Each instance keeps its current code and configuration, so these plans can run in the middle of
//! a change without advancing it. Each plan is a series of stages, separated by barriers.

mod restart;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::name::{InstanceId, RoleName};
use crate::plan::{Action, Operation, Plan, Reason, Step, StepId};
use crate::system::{Config, Delta, Faults, Instance, SystemModel};
use crate::target::Target;

type List = BTreeSet<InstanceId>;
/// For each import whose list has to change, the new list.
type Lists = BTreeMap<RoleName, List>;

/// What a plan may touch.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Instances that get no step, and that no restart may rely on to keep serving.
    pub excluded: BTreeSet<InstanceId>,
    /// Roles whose lists must stay as they are.
    pub fixed_lists: BTreeSet<RoleName>,
    pub allows_restarts: bool,
}

impl Scope {
    pub fn unrestricted() -> Self {
        Self { allows_restarts: true, ..Self::default() }
    }
}

/// Returns the next plan to run. The caller repeats the call until the plan is empty.
///
/// The first plan updates every importer that can reload. Each later plan restarts one wave of the
/// importers that cannot reload, or lists the restarted ones again. An importer gets every ready
/// member that it can use, and keeps its list if there is no such member. A public address that has
/// moved to a failed replacement returns to its previous holder.
pub fn plan_list_update(model: &SystemModel, target: &Target, scope: &Scope) -> Plan {
    let mut draft = Draft::new(model, target, scope);
    draft.return_public_addresses();
    draft.reload_importers();
    if draft.plan.steps.is_empty() && scope.allows_restarts {
        return draft.restart_next_wave();
    }
    draft.plan
}

/// Whether any list could be updated after these faults without causing downtime.
pub fn can_withdraw(model: &SystemModel, target: &Target, faults: &Faults) -> bool {
    let mut model = model.clone();
    model.apply_faults(faults);
    !plan_list_update(&model, target, &Scope::unrestricted()).steps.is_empty()
}

#[derive(Clone)]
struct Draft<'a> {
    /// The model after the steps so far.
    model: Cow<'a, SystemModel>,
    target: &'a Target,
    scope: &'a Scope,
    members: BTreeMap<&'a RoleName, Vec<&'a InstanceId>>,
    plan: Plan,
    /// The barrier that the current stage follows.
    barrier: Option<StepId>,
    /// For each role, the last list that this plan has published, with its generation and its step.
    published: BTreeMap<RoleName, (List, u64, StepId)>,
    /// The members that are about to restart, and must be left out of every list until they have.
    unlisted: List,
    /// The roles with a member that has failed or restarts.
    affected: BTreeSet<RoleName>,
}

/// The lists that have been read from the views, by role and generation.
type ListCache = BTreeMap<(RoleName, u64), List>;

impl<'a> Draft<'a> {
    fn new(model: &'a SystemModel, target: &'a Target, scope: &'a Scope) -> Self {
        let ids = |members: Vec<&'a Instance>| members.iter().map(|it| &it.placement.id).collect();
        let affected = model.instances.values();
        let affected = affected.filter(|it| it.failure.is_some() || it.restarts_for_withdrawal);
        Self {
            model: Cow::Borrowed(model),
            target,
            scope,
            members: model.by_role().into_iter().map(|(role, it)| (role, ids(it))).collect(),
            plan: Plan::default(),
            barrier: None,
            published: BTreeMap::new(),
            unlisted: List::new(),
            affected: affected.map(|it| it.placement.role.clone()).collect(),
        }
    }

    fn members_of(&self, role: &RoleName) -> impl Iterator<Item = &Instance> + Clone {
        self.members.get(role).into_iter().flatten().map(|id| &self.model.instances[*id])
    }

    fn can_touch(&self, it: &Instance) -> bool {
        !self.scope.excluded.contains(&it.placement.id)
            && !self.model.build_of(it).method.is_immutable()
    }

    fn reload_importers(&mut self) {
        let mut cache = ListCache::new();
        let reloads = |it: &&Instance| {
            it.is_in_service() && self.can_touch(it) && !self.model.restarts_for_lists(it)
        };
        let importers = self.model.instances.values().filter(reloads);
        let updates = importers.map(|it| (it.placement.id.clone(), self.new_lists(it, &mut cache)));
        let updates: Vec<_> = updates.filter(|it| !it.1.is_empty()).collect();
        for (id, lists) in updates {
            let (config, after) = self.publish_for(&id, lists);
            let configured = self.step_for(&id, Operation::Configure { config }, after);
            self.step_for(&id, Operation::Ready { watch: Duration::ZERO }, vec![configured]);
        }
    }

    /// A list must change if it includes a member that has failed or is about to restart, or lacks
    /// one that has restarted. An importer that restarts must also drop every member that is down.
    fn new_lists(&self, importer: &Instance, cache: &mut ListCache) -> Lists {
        let Some(config) = &importer.published else { return Lists::new() };
        let restarts = self.model.restarts_for_lists(importer);
        let is_starting = restarts && self.unlisted.contains(&importer.placement.id);
        let mut lists = Lists::new();
        let roles = config.views.keys().filter(|it| is_starting || self.affected.contains(*it));
        for role in roles.filter(|it| !self.scope.fixed_lists.contains(*it)) {
            let is_unlisted = |id: &InstanceId| {
                self.unlisted.contains(id) && !self.model.keeps_listing(importer, role)
            };
            let is_wrong = |id: &InstanceId| {
                let member = self.model.instances.get(id).filter(|_| *id != importer.placement.id);
                is_unlisted(id)
                    || member.is_some_and(|it| it.failure.is_some())
                    || member.is_some_and(|it| is_starting && !it.is_in_service())
            };
            let names_wrong = self.names(importer, role, cache, is_wrong);
            let restarted = self.members_of(role).filter(|it| it.restarts_for_withdrawal);
            let missing: Vec<_> = restarted
                .filter(|it| {
                    let lacks = |at| !self.list_at(role, at, cache).contains(&it.placement.id);
                    generations(importer, role).into_iter().any(lacks)
                })
                .collect();
            let listed = self.list_at(role, config.views[role], cache);
            let is_usable = |it: &&Instance| {
                let id = &it.placement.id;
                it.is_in_service()
                    && !is_unlisted(id)
                    && (listed.contains(id)
                        || it.unconfirmed.is_empty() && self.can_use(importer, it))
            };
            if names_wrong || missing.iter().any(is_usable) {
                let usable = self.members_of(role).filter(is_usable);
                let list: List = usable.map(|it| it.placement.id.clone()).collect();
                lists.extend((!list.is_empty()).then(|| (role.clone(), list)));
            }
        }
        lists
    }

    /// Whether any list of `role` that the importer may be using includes a member that `matches`.
    fn names(
        &self,
        importer: &Instance,
        role: &RoleName,
        cache: &mut ListCache,
        matches: impl Fn(&InstanceId) -> bool,
    ) -> bool {
        let mut generations = generations(importer, role).into_iter();
        generations.any(|at| self.list_at(role, at, cache).iter().any(&matches))
    }

    fn list_at<'k>(&self, role: &RoleName, generation: u64, cache: &'k mut ListCache) -> &'k List {
        let read = || self.model.members_at(role, generation);
        cache.entry((role.clone(), generation)).or_insert_with(read)
    }

    fn can_use(&self, importer: &Instance, member: &Instance) -> bool {
        let (model, role) = (&self.model, &member.placement.role);
        let role_config =
            importer.published.as_ref().map(|it| &model.role_configs[&it.role_config]);
        let mut channels = role_config.into_iter().flat_map(|it| &it.imports[role].channels);
        let mut required =
            model.build_of(importer).options.requires.get(role).into_iter().flatten();
        channels.all(|channel| member.placement.ports.contains_key(channel))
            && required.all(|word| model.build_of(member).options.provides.contains(word))
            && self.target.limits.connects(&importer.placement.site, &member.placement.site)
    }

    /// Returns an importer's next data, and the steps that publish its lists.
    fn publish_for(&mut self, id: &InstanceId, lists: Lists) -> (Config, Vec<StepId>) {
        let published = self.model.instances[id].published.clone();
        let (mut config, mut after) =
            (published.expect("an importer with lists has data"), Vec::new());
        config.generation += 1;
        for (role, list) in lists {
            let (generation, step) = self.publish(&role, list);
            config.views.insert(role, generation);
            after.push(step);
        }
        (config, after)
    }

    fn publish(&mut self, role: &RoleName, list: List) -> (u64, StepId) {
        let (before, generation, after) = match self.published.get(role) {
            Some((latest, generation, step)) if *latest == list => return (*generation, *step),
            Some((latest, generation, step)) => (latest.clone(), generation + 1, vec![*step]),
            None => {
                let view = self.model.views.get(role).cloned().unwrap_or_default();
                (view.members_at(view.generation()), view.generation() + 1, Vec::new())
            }
        };
        let delta = Delta {
            add: list.difference(&before).cloned().collect(),
            remove: before.difference(&list).cloned().collect(),
        };
        let step = self.step(Action::Publish { role: role.clone(), generation, delta }, after);
        self.published.insert(role.clone(), (list, generation, step));
        (generation, step)
    }

    fn return_public_addresses(&mut self) {
        let is_free = |it: &&Instance| !self.scope.excluded.contains(&it.placement.id);
        let failed = self.model.instances.values().filter(|it| it.failure.is_some());
        let moves = failed.filter(is_free).filter_map(|failed| {
            let address = failed.exposure.as_ref()?.value;
            let old = self.members_of(&failed.placement.role).filter(is_free).find(|it| {
                it.is_in_service()
                    && it.exposure.is_none()
                    && it.placement.public_address == Some(address)
            })?;
            Some((address, failed.placement.id.clone(), old.placement.id.clone()))
        });
        for (address, failed, old) in moves.collect::<Vec<_>>() {
            let unexposed = self.step_for(&failed, Operation::Unexpose { address }, Vec::new());
            self.step_for(&old, Operation::Expose { address }, vec![unexposed]);
        }
    }

    /// Makes every later step wait for all steps so far.
    fn end_stage(&mut self) {
        let stage = self.barrier.map_or(0, |it| it + 1)..self.plan.steps.len();
        if !stage.is_empty() {
            self.barrier = Some(self.step(Action::Await { role: None }, stage.collect()));
        }
    }

    fn step_for(&mut self, id: &InstanceId, operation: Operation, after: Vec<StepId>) -> StepId {
        self.step(Action::Instance { id: id.clone(), operation }, after)
    }

    fn step(&mut self, action: Action, mut after: Vec<StepId>) -> StepId {
        let model = self.model.to_mut();
        model.begin(&action);
        model.finish(&action);
        after.extend(self.barrier);
        self.plan.steps.push(Step { action, reason: Reason::Change, after });
        self.plan.steps.len() - 1
    }
}

/// Returns the generations of a role's list that an importer may be using.
fn generations(importer: &Instance, role: &RoleName) -> BTreeSet<u64> {
    let configs = importer.configs_in_use().chain(&importer.published);
    configs.filter_map(|it| it.views.get(role)).copied().collect()
}
