//! The data that members are given: a wiring, and a list for each of its imports.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::cast::{Cast, Key, Member, Role};
use super::draft::{Attempt, Blocked, Draft};
use super::track::Track;
use crate::name::{Digest, RoleName, hash};
use crate::plan::{Operation, StepId};
use crate::system::Config;

/// What a member has been given.
#[derive(Clone)]
pub(super) struct Data {
    pub wiring: Digest,
    pub views: Rc<BTreeMap<RoleName, u64>>,
    /// Equal for data with the same wiring and members, whatever their generations.
    pub key: Key,
}

/// Data for members of one kind, and the steps after which it may be used.
pub(super) struct Inputs {
    pub data: Data,
    pub after: Vec<StepId>,
}

/// For each role, the key of the data that its members have in the end.
pub(super) fn final_data(cast: &Cast) -> Vec<Key> {
    let list = |role: &Role| {
        cast.members[role.staying.clone()].iter().map(|it| it.key).fold(0, Key::wrapping_add)
    };
    let lists: Vec<_> = cast.roles.iter().map(list).collect();
    let data = cast.roles.iter().map(|role| {
        let (wanted, wiring) = role.wanted.as_ref()?;
        let imports = wanted.wiring.imports.keys().map(|name| lists[cast.role_at[name]]);
        Some(imports.fold(hash([wiring.as_str()]), Key::wrapping_add))
    });
    data.map(Option::unwrap_or_default).collect()
}

impl Data {
    /// Over a self-import, a member's data lists itself whether or not the view does.
    pub fn of(&self, member: &Member, track: &Track) -> Data {
        let own = self.views.get(&member.placement.role).filter(|&&it| !track.is_listed(it));
        Data { key: self.key.wrapping_add(own.map_or(0, |_| member.key)), ..self.clone() }
    }
}

impl Draft<'_> {
    /// Data with a wiring and the current lists, for `member` and those of its kind.
    pub fn inputs(&mut self, member: usize, wiring: &Digest) -> Attempt<Inputs> {
        let (cast, it) = (self.cast, &self.cast.members[member]);
        let is_wanted =
            it.stays && cast.roles[it.role].wanted.as_ref().is_some_and(|it| it.1 == *wiring);
        let (mut views, mut after, mut sum) =
            (BTreeMap::new(), Vec::new(), hash([wiring.as_str()]));
        for (name, link) in &cast.wiring(it.role, wiring).imports {
            let list = self.list_for(member, cast.role_at[name], link, is_wanted)?;
            views.insert(name.clone(), list.generation);
            after.extend(list.usable);
            sum = sum.wrapping_add(list.key);
        }
        Ok(Inputs { data: Data { wiring: wiring.clone(), views: Rc::new(views), key: sum }, after })
    }

    pub fn has_data(&self, member: usize, inputs: &Inputs) -> bool {
        let track = self.track(member);
        let key = inputs.data.of(&self.cast.members[member], track).key;
        !track.is_in_doubt && track.data.as_ref().is_some_and(|data| data.key == key)
    }

    pub fn is_rewired(&self, member: usize, inputs: &Inputs) -> bool {
        self.track(member).data.as_ref().is_none_or(|data| data.wiring != inputs.data.wiring)
    }

    pub fn configure(
        &mut self,
        member: usize,
        inputs: &Inputs,
        gate: Option<StepId>,
    ) -> Attempt<StepId> {
        let (cast, it) = (self.cast, &self.cast.members[member]);
        let data = inputs.data.of(it, self.track(member));
        let is_final = data.key == self.final_data[it.role];
        if it.build.method.is_baked() && (self.is_ready(member) || !is_final) {
            return Err(Blocked);
        }
        // A machine refuses a generation older than one that it has had.
        let inherited = it.origin.map_or(0, |it| self.track(it).generation);
        let generation = 1 + self.track(member).generation.max(inherited);
        let cyclic =
            data.views.keys().filter(|name| cast.graph.starting.joins(it.role, cast.role_at[name]));
        let (wiring, views, cyclic) =
            (data.wiring.clone(), (*data.views).clone(), cyclic.cloned().collect());
        let config = Config { generation, wiring, views, cyclic };
        let mut after = self.admissions(member, &data.wiring);
        after.extend(inputs.after.iter().copied().chain(gate));
        self.change(member, |track| (track.generation, track.data) = (generation, Some(data)));
        self.operate(member, Operation::Configure { config }, &after)
    }
}
