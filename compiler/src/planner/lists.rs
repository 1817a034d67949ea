//! Publishes member lists. A list is published only when an importer is about to receive it.

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::data::Data;
use super::draft::{Attempt, Blocked, Draft};
use super::input::{Key, Kind, PlannerInput};
use super::member_state::{MemberState, Task};
use crate::blueprint::Link;
use crate::name::{InstanceId, hash};
use crate::plan::{Action, StepId};
use crate::system::{Config, Delta, Phase};

/// One generation of a role's member list.
#[derive(Clone, Copy, Default)]
pub(super) struct List {
    pub generation: u64,
    size: usize,
    pub key: Key,
    /// The step after which the list may be given to an importer.
    pub usable: Option<StepId>,
}

/// A role's latest list, and the state needed to update it incrementally.
#[derive(Clone, Default)]
pub(super) struct LatestList {
    pub list: List,
    /// The filter that produced the list, which reflects `seen` entries of `Draft::changed`.
    filter: Option<Filter>,
    seen: usize,
    /// Members that are listed at the start, but neither exist nor are planned.
    vanished: Rc<[InstanceId]>,
}

/// A set of a role's kinds, as one flag per kind.
type Kinds = Rc<[bool]>;

/// Selects the members of a list.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Filter {
    kinds: Kinds,
    /// Whether the list also includes members that are not ready.
    is_cold: bool,
}

/// The lists that joining members get for weak and cyclic imports, so that they need not wait for
/// each other. An early list has the members that are ready at the start. If there are none, the
/// list is *cold* and has the final members instead, which is how a new cycle starts.
#[derive(Default)]
pub(super) struct EarlyLists {
    lists: HashMap<(usize, Kinds), (List, bool)>,
    /// The roles on either side of a strong cyclic import that has a cold list.
    pub start_together: HashSet<usize>,
    /// The importer and the exporter of each such import.
    pub names_cold: HashSet<(usize, usize)>,
}

/// Reads the stored views. Records in `states` each member's data and the lists that include it.
pub(super) fn read_views(input: &PlannerInput, states: &mut [MemberState]) -> Vec<LatestList> {
    let mut latest_lists = vec![LatestList::default(); input.roles.len()];
    let mut keys = HashMap::default();
    for (name, view) in &input.model.views {
        let Some(&role) = input.role_at.get(name) else { continue };
        let (list, mut vanished) = (&mut latest_lists[role].list, BTreeSet::new());
        for (&generation, delta) in &view.0 {
            let added = delta.add.iter().map(|id| (id, true));
            for (id, is_added) in added.chain(delta.remove.iter().map(|id| (id, false))) {
                let member = input.member_at.get(id).copied();
                let key = member.map_or_else(|| hash([id.as_str()]), |it| input.members[it].key);
                list.count(key, is_added);
                match member {
                    Some(member) => states[member].list(generation, is_added),
                    None if is_added => drop(vanished.insert(id.clone())),
                    None => drop(vanished.remove(id)),
                }
            }
            list.generation = generation;
            keys.insert((input.roles[role].name, generation), list.key);
        }
        latest_lists[role].vanished = vanished.into_iter().collect();
    }

    let mut known = HashMap::default();
    for (member, state) in input.members.iter().zip(states) {
        let Some(config) = member.before.and_then(|it| it.configs_in_use().last()) else {
            continue;
        };
        let Config { role_config, views, .. } = config;
        let data = known.entry((role_config, views)).or_insert_with(|| {
            let lists = views.iter().filter_map(|(role, &it)| keys.get(&(role, it)));
            let key = lists.fold(hash([role_config.as_str()]), |sum, it| sum.wrapping_add(*it));
            Data { role_config: role_config.clone(), views: Rc::new(views.clone()), key }
        });
        let data = data.of(member, state);
        let is_outdated = member.before.is_some_and(|it| it.is_outdated && member.stays);
        state.data = Some(Data { key: data.key ^ Key::from(is_outdated), ..data });
    }
    latest_lists
}

impl List {
    fn count(&mut self, member: Key, is_added: bool) {
        (self.size, self.key) = match is_added {
            true => (self.size + 1, self.key.wrapping_add(member)),
            false => (self.size.saturating_sub(1), self.key.wrapping_sub(member)),
        };
    }
}

impl Draft<'_> {
    pub fn publish_early_lists(&mut self) {
        let input = self.input;
        for (role, it) in input.roles.iter().enumerate() {
            let Some((wanted, _)) =
                it.wanted.as_ref().filter(|it| !it.0.build.method.is_immutable())
            else {
                continue;
            };
            let joining = self.due(role, Task::Start).iter();
            let kinds: BTreeSet<_> = joining.map(|&member| input.members[member].kind).collect();
            for (name, link) in &wanted.role_config.imports {
                let exporter = input.role_at[name];
                let is_cyclic = !link.weak && input.graph.starting.joins(role, exporter);
                for &kind in kinds.iter().filter(|_| link.weak || is_cyclic) {
                    let compatible = compatible_kinds(input, &it.kinds[kind], exporter, link);
                    if self.early_list(exporter, compatible) && is_cyclic {
                        self.early.start_together.extend([role, exporter]);
                        self.early.names_cold.insert((role, exporter));
                    }
                }
            }
        }
    }

    /// Publishes an early list, and returns whether it is cold.
    fn early_list(&mut self, role: usize, compatible: Kinds) -> bool {
        if let Some(&(_, is_cold)) = self.early.lists.get(&(role, compatible.clone())) {
            return is_cold;
        }
        let members = &self.input.members[self.input.roles[role].members()];
        let is_cold =
            !members.iter().any(|it| compatible[it.kind] && it.phase_at_start() == Phase::Ready);
        let kinds = if is_cold {
            self.remaining(role)
        } else {
            self.preferred(role, compatible.clone(), true)
        };
        let list = self.publish(role, Filter { kinds, is_cold });
        self.early.lists.insert((role, compatible), (list, is_cold));
        is_cold
    }

    fn remaining(&self, role: usize) -> Kinds {
        self.input.roles[role].kinds.iter().map(|kind| kind.stays).collect()
    }

    /// Once a role's final list can be used, importers are no longer given its leaving members.
    fn preferred(&self, role: usize, compatible: Kinds, is_wanted: bool) -> Kinds {
        let it = &self.input.roles[role];
        let all_compatible =
            it.kinds.iter().zip(&*compatible).all(|(kind, compatible)| *compatible || !kind.stays);
        let is_complete = self.has_joined(role)
            && self.progress(role).restarting == 0
            && self.unconfirmed(role).is_empty();
        let is_final = is_complete && all_compatible && (is_wanted || !it.staying.is_empty());
        if is_final { self.remaining(role) } else { compatible }
    }

    /// Returns the list that `filter` selects, and publishes it if it differs from the latest list.
    fn publish(&mut self, role: usize, filter: Filter) -> List {
        let input = self.input;
        let LatestList { mut list, filter: last, seen, vanished } =
            self.progress(role).latest.clone();
        let candidates: BTreeSet<_> = match last {
            Some(last) if last == filter && seen == self.changed[role].len() => return list,
            Some(last) if last == filter => self.changed[role][seen..].iter().copied().collect(),
            _ => input.roles[role].members().collect(),
        };
        let (mut delta, mut after) =
            (Delta { add: Vec::new(), remove: vanished.to_vec() }, Vec::new());
        vanished.iter().for_each(|id| list.count(hash([id.as_str()]), false));
        for member in candidates {
            let (it, state) = (&input.members[member], self.state(member));
            let is_up = state.phase == Phase::Ready && !state.is_withdrawn;
            let belongs = filter.kinds[it.kind] && (is_up || filter.is_cold);
            let changes = belongs != state.is_listed(list.generation);
            let awaited = state.awaited.filter(|_| belongs || changes);
            if changes {
                if belongs { &mut delta.add } else { &mut delta.remove }
                    .push(it.placement.id.clone());
                list.count(it.key, belongs);
            }
            if changes || awaited.is_some() {
                after.extend(awaited);
                self.edit_state(member, |state| {
                    state.awaited = None;
                    if changes {
                        state.list(list.generation + 1, belongs);
                    }
                });
            }
        }
        after.extend(list.usable);
        list.usable = if delta == Delta::default() {
            self.await_all(role, after)
        } else {
            list.generation += 1;
            let (role, generation) = (input.roles[role].name.clone(), list.generation);
            Some(self.step(Action::Publish { role, generation, delta }, after))
        };
        let seen = self.changed[role].len();
        let latest = LatestList { list, filter: Some(filter), seen, vanished: [].into() };
        self.update_progress(role, |progress| progress.latest = latest);
        list
    }

    /// Returns the list of `role` to give to `member` now. Blocks if the list would be too short.
    pub fn list_for(
        &mut self,
        member: usize,
        role: usize,
        link: &Link,
        is_wanted: bool,
    ) -> Attempt<List> {
        let (input, it, state) = (self.input, &self.input.members[member], self.state(member));
        let compatible = compatible_kinds(input, &input.roles[it.role].kinds[it.kind], role, link);
        let (is_joining, is_own) = (state.phase != Phase::Ready, role == it.role);
        let does_not_wait = is_joining
            && !state.is_late
            && !it.build.method.is_immutable()
            && (link.weak || input.graph.starting.joins(it.role, role));
        if let Some(list) = self.usable_early(role, compatible.clone()).filter(|_| does_not_wait) {
            return Ok(list);
        }

        let kinds = self.preferred(role, compatible, is_wanted);
        let list = self.publish(role, Filter { kinds, is_cold: false });
        let is_needed = !link.weak && !is_own;
        if is_joining && is_needed && list.size == 0 {
            return Err(Blocked);
        }
        let will_restart = is_own && !is_joining && self.may_restart_for(member, role);
        let restarts =
            self.progress(role).restarting > 0 || (will_restart && self.search.is_relaxed);
        let min_ready = input.roles[role].min_ready;
        let least =
            min_ready.saturating_sub(restarts.into()).max((min_ready > 0 || is_needed).into());
        // The data of a joining member also lists that member itself.
        if list.size + usize::from(is_own && is_joining) < least {
            self.accept_downtime(role)?;
        }
        Ok(list)
    }

    /// Returns an early list, unless one of its members may have gone down since it was published.
    fn usable_early(&self, role: usize, compatible: Kinds) -> Option<List> {
        let (&(list, is_cold), progress) =
            (self.early.lists.get(&(role, compatible))?, self.progress(role));
        (!progress.remaining_drained && (is_cold || !progress.leaving_drained)).then_some(list)
    }
}

/// Returns the kinds of an exporter's members that the importer can use.
fn compatible_kinds(input: &PlannerInput, importer: &Kind, exporter: usize, link: &Link) -> Kinds {
    let exporter = &input.roles[exporter];
    let required = importer.build.options.requires.get(exporter.name);
    let compatible = |kind: &Kind| {
        link.fits(kind.build)
            && required.is_none_or(|words| words.is_subset(&kind.build.options.provides))
            && input.target.limits.connects(importer.site, kind.site)
    };
    exporter.kinds.iter().map(compatible).collect()
}
