//! Builds the data that a member is given: its role's configuration, and a member list per import.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::draft::{Attempt, Blocked, Draft};
use super::input::{Key, Member, PlannerInput, Role};
use super::member_state::MemberState;
use crate::name::{Digest, RoleName, hash};
use crate::plan::{Operation, StepId};
use crate::system::{Config, needs_restart};

#[derive(Clone)]
pub(super) struct Data {
    pub role_config: Digest,
    pub views: Rc<BTreeMap<RoleName, u64>>,
    /// Data with the same configuration and members has the same key, whatever its generations.
    pub key: Key,
}

/// Data for members of one kind, and the steps after which it may be used.
pub(super) struct NewData {
    pub data: Data,
    pub after: Vec<StepId>,
}

/// Returns the key of the final data of each role's members.
pub(super) fn final_data(input: &PlannerInput) -> Vec<Key> {
    let list = |role: &Role| {
        input.members[role.staying.clone()].iter().map(|it| it.key).fold(0, Key::wrapping_add)
    };
    let lists: Vec<_> = input.roles.iter().map(list).collect();
    let data = input.roles.iter().map(|role| {
        let (wanted, role_config) = role.wanted.as_ref()?;
        let imports = wanted.role_config.imports.keys().map(|name| lists[input.role_at[name]]);
        Some(imports.fold(hash([role_config.as_str()]), Key::wrapping_add))
    });
    data.map(Option::unwrap_or_default).collect()
}

impl Data {
    /// If a role imports itself, a member's data lists that member even if the view does not.
    pub fn of(&self, member: &Member, state: &MemberState) -> Data {
        let own = self.views.get(&member.placement.role).filter(|&&it| !state.is_listed(it));
        Data { key: self.key.wrapping_add(own.map_or(0, |_| member.key)), ..self.clone() }
    }
}

impl Draft<'_> {
    /// Builds data from a configuration and the current lists, for all members of `member`'s kind.
    pub fn new_data(&mut self, member: usize, role_config: &Digest) -> Attempt<NewData> {
        let (input, it) = (self.input, &self.input.members[member]);
        let is_wanted =
            it.stays && input.roles[it.role].wanted.as_ref().is_some_and(|it| it.1 == *role_config);
        let (mut views, mut after, mut sum) =
            (BTreeMap::new(), Vec::new(), hash([role_config.as_str()]));
        for (name, link) in &input.role_config(it.role, role_config).imports {
            let list = self.list_for(member, input.role_at[name], link, is_wanted)?;
            views.insert(name.clone(), list.generation);
            after.extend(list.usable);
            after.extend(self.role_allowed(it.role, role_config, input.role_at[name])?);
            sum = sum.wrapping_add(list.key);
        }
        let data = Data { role_config: role_config.clone(), views: Rc::new(views), key: sum };
        Ok(NewData { data, after })
    }

    pub fn has_data(&self, member: usize, new_data: &NewData) -> bool {
        let state = self.state(member);
        let key = new_data.data.of(&self.input.members[member], state).key;
        !state.needs_configure() && state.data.as_ref().is_some_and(|data| data.key == key)
    }

    pub fn config_changes(&self, member: usize, new_data: &NewData) -> bool {
        let current = self.state(member).data.as_ref();
        current.is_none_or(|it| it.role_config != new_data.data.role_config)
    }

    /// Whether a ready member must restart to get this data.
    pub fn restarts_for(&self, member: usize, new_data: &NewData) -> bool {
        let (it, state) = (&self.input.members[member], self.state(member));
        let differs = |old: &Data| {
            let [old, new] = [old, &new_data.data]
                .map(|data| (self.input.role_config(it.role, &data.role_config), &*data.views));
            needs_restart(old, new) || it.build.restarts_for_credentials(old.0, new.0)
        };
        it.build.restarts_on_change() && !self.gets_only_code(member, new_data)
            || state.awaits_restart
            || state.data.as_ref().is_some_and(differs)
    }

    /// Whether nothing but the member's Puppet or Ansible code differs. The code's revision then
    /// says whether a service restarts, so the member needs no `reload` hook to keep serving.
    fn gets_only_code(&self, member: usize, new_data: &NewData) -> bool {
        let (it, state) = (&self.input.members[member], self.state(member));
        let Some(old) = state.data.as_ref().filter(|_| !state.is_unconfirmed) else { return false };
        let new = new_data.data.of(it, state);
        let lists = |data: &Data| data.key.wrapping_sub(hash([data.role_config.as_str()]));
        let config = |data: &Data| self.input.role_config(it.role, &data.role_config);
        it.build.method.manages_machine()
            && !it.build.restarts_for_files()
            && lists(old) == lists(&new)
            && config(old).differs_only_in_code(config(&new))
    }

    /// Whether a member may restart when it next gets data, with a new list of `exporter`.
    pub fn may_restart_for(&self, member: usize, exporter: usize) -> bool {
        let (input, it, state) = (self.input, &self.input.members[member], self.state(member));
        let wanted = input.roles[it.role].wanted.as_ref().filter(|_| it.stays);
        let differs = |data: &Data| {
            let current = input.role_config(it.role, &data.role_config);
            let name = input.roles[exporter].name;
            let has_stale_list = |(role, at): (&RoleName, &u64)| {
                current.has_list_in_env(role)
                    && (role == name
                        || *at != self.progress(input.role_at[role]).latest.list.generation)
            };
            data.views.iter().any(has_stale_list)
                || wanted.map(|it| &it.0.role_config).is_some_and(|new| {
                    current.needs_restart_for(new)
                        || it.build.restarts_for_credentials(current, new)
                })
        };
        it.build.restarts_on_change()
            || state.awaits_restart
            || state.data.as_ref().is_some_and(differs)
    }

    pub fn configure(
        &mut self,
        member: usize,
        new_data: &NewData,
        gate: Option<StepId>,
    ) -> Attempt<StepId> {
        let (input, it) = (self.input, &self.input.members[member]);
        let data = new_data.data.of(it, self.state(member));
        let is_final = data.key == self.final_data[it.role];
        if it.build.method.is_immutable() && (self.is_ready(member) || !is_final) {
            return Err(Blocked);
        }
        // A machine refuses older generations, so a new master continues from its replica's.
        let inherited = it.promoted_from.map_or(0, |it| self.state(it).generation);
        let generation = 1 + self.state(member).generation.max(inherited);
        let in_cycle = |name: &&RoleName| input.graph.starting.joins(it.role, input.role_at[name]);
        let cyclic = data.views.keys().filter(in_cycle).cloned().collect();
        let (role_config, views) = (data.role_config.clone(), (*data.views).clone());
        let config = Config { generation, role_config, views, cyclic };
        let mut after = self.firewall_steps(member, &data.role_config);
        after.extend(new_data.after.iter().copied().chain(gate));
        self.edit_state(member, |state| (state.generation, state.data) = (generation, Some(data)));
        self.add_operation(member, Operation::Configure { config }, &after)
    }
}
