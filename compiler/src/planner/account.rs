//! The plan as people read it: what happens to each instance, and why.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde_json::Value;

use super::cast::{Cast, Member, Role};
use super::difference;
use super::draft::Draft;
use crate::blueprint::RoleBlueprint;
use crate::name::{Digest, RoleName};
use crate::plan::{Change, ChangeAction, DataChange, Opening, OpeningState, Plan, Reason};
use crate::secret::{self, concealed};
use crate::system::{Instance, Phase, Sight};
use crate::target::{Placement, Purpose, public_name};

/// A plan with everything but its steps and waivers.
pub(super) fn of(draft: &Draft) -> Plan {
    let mut account =
        Account { draft, cast: draft.cast, plan: Plan::default(), reasons: HashMap::default() };
    (0..draft.cast.roles.len()).for_each(|role| account.role(role));
    for it in &draft.cast.target.withdrawn {
        account.note(format!("{} has failed, and is withdrawn until it is repaired", it.name));
    }
    account.plan.openings = openings(draft.cast);
    account.plan.changes.sort_by_key(|change| change.action);
    account.plan
}

struct Account<'a> {
    draft: &'a Draft<'a>,
    cast: &'a Cast<'a>,
    plan: Plan,
    /// Remembers the answer for a role's members that start from the same data.
    reasons: HashMap<(&'a Digest, &'a BTreeMap<RoleName, u64>), String>,
}

impl<'a> Account<'a> {
    fn note(&mut self, note: String) {
        self.plan.notes.push(note);
    }

    fn role(&mut self, at: usize) {
        let (cast, role) = (self.cast, &self.cast.roles[at]);
        let name = role.name;
        let served = cast.members[role.members()].iter().filter(|it| it.has_served());
        let had = served.map(|it| it.placement.index).collect::<BTreeSet<_>>().len();
        self.reasons.clear();
        let mut members: Vec<_> = role.members().collect();
        members.sort_by_key(|&member| cast.members[member].placement.index);
        for member in members {
            match (&role.wanted, cast.members[member].before) {
                (Some((wanted, _)), before) if cast.members[member].stays => match before {
                    Some(before) if before.has_served => self.stayer(role, wanted, member, before),
                    _ => self.joiner(role, wanted, member, had),
                },
                _ => self.leaver(role, member, had),
            }
        }

        let mut configs =
            cast.members[role.members()].iter().filter_map(|it| it.before?.configs_in_use().last());
        if let Some((wanted, wiring)) = &role.wanted
            && let Some(config) = configs.find(|config| config.wiring != *wiring)
        {
            let (old, new) = (&cast.model.wirings[&config.wiring].data, &wanted.wiring.data);
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                self.data(role.name, key.clone(), old.get(key), new.get(key));
            }
        }
        let is_told = |it: usize| self.draft.track(it).has_changed;
        if role.wanted.as_ref().is_some_and(|it| it.0.is_external()) && role.members().any(is_told)
        {
            self.note(format!(
                "{name} is external: its hosts get the new data at their next lookup, and no step waits for that"
            ));
        }
        let may_tell = |it: usize| {
            is_told(it) && cast.members[it].before.is_some_and(|it| !it.outputs.is_empty())
        };
        if role.staying.clone().any(may_tell) && !cast.graph.imports_of(at).is_empty() {
            self.note(format!(
                "if the outputs of {name} change, its importers are reconfigured afterwards"
            ));
        }
        self.note_migration(at);
        self.note_unseen(role);
        if cast.swaps_secret(at) {
            self.note(format!(
                "{name} and its importers get a new secret one after another, and requests between them fail until both have it"
            ));
        }
        let progress = self.draft.progress(at);
        if progress.has_downtime {
            self.plan.downtime.insert(role.name.clone());
        }
        if progress.pace.has_surged {
            self.note(format!(
                "{name} goes past its `max_in_flight`, because its old instances cannot leave until more new ones are ready"
            ));
        }
    }

    fn note_migration(&mut self, at: usize) {
        let (cast, role) = (self.cast, &self.cast.roles[at]);
        let (Some((wanted, _)), name) = (&role.wanted, role.name) else { return };
        let release = wanted.build.release();
        let leavers = cast.members[role.leaving.clone()].iter().map(|it| it.build);
        let other = leavers.filter(|it| it.release() != release).collect::<Vec<_>>();
        let runner =
            self.draft.progress(at).migration.and_then(|it| self.draft.steps[it].action.instance());
        self.note(match runner {
            Some(id) => {
                let runner = &cast.members[cast.member_at[id]].placement.name;
                let waiting = cast.awaited_migrations.iter().filter(|(other, awaited)| {
                    let members = &cast.members[cast.roles[cast.role_at[*other]].staying.clone()];
awaited.contains(&name) && members.iter().any(|it| !it.has_served())
                });
                let others: String = waiting.map(|it| format!(" or {}", it.0)).collect();
                format!(
                    "{runner} runs `before_rollout` before any new instance of {name}{others} starts"
                )
            }
            None if other.is_empty() => return,
            None if cast.target.purpose == Purpose::Rollback => format!(
                "WARNING: a rollback skips the `before_rollout` of {name}, and nothing undoes what a later version's has done"
            ),
            None if release.is_some() && cast.model.has_migrated(name, &wanted.build) => {
                format!("the `before_rollout` of {name} has run for this version already")
            }
            None => return,
        });
    }

    fn note_unseen(&mut self, role: &Role) {
        if role.wanted.as_ref().is_none_or(|it| it.0.observes.is_empty()) {
            return;
        }
        let (target, role_name, mut unseen) = (self.cast.target, role.name, BTreeSet::new());
        for observer in &self.cast.members[role.staying.clone()] {
            for (name, seen) in Sight::of(target, observer.placement).0 {
                for site in target.blueprint.roles[&name].sites.difference(&seen.sites) {
                    unseen.insert(format!(
                        "{role_name} has no way to {name} at {site}, and does not observe it there"
                    ));
                }
            }
        }
        self.plan.notes.extend(unseen);
    }

    fn data(&mut self, role: &RoleName, key: String, old: Option<&Value>, new: Option<&Value>) {
        match (old, new) {
            _ if old == new => {}
            (Some(Value::Object(old)), Some(Value::Object(new)))
                if !old.contains_key(secret::KEY) && !new.contains_key(secret::KEY) =>
            {
                for inner in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                    self.data(role, format!("{key}.{inner}"), old.get(inner), new.get(inner));
                }
            }
            _ => {
                // A value that becomes a secret, or stops being one, may be the same on both sides.
                let has_secret = |value: &&Value| !secret::references(value).is_empty();
                let marker = [old, new].into_iter().flatten().find(has_secret);
                let hide =
                    |it| concealed(marker.filter(|_| !has_secret(&it)).unwrap_or(it).clone());
                let (old, new) = (old.map(hide), new.map(hide));
                self.plan.data.push(DataChange { role: role.clone(), key, old, new });
            }
        }
    }

    fn push(&mut self, action: ChangeAction, member: &Member, reason: String) {
        self.plan.changes.push(Change {
            action,
            instance: member.placement.name.clone(),
            role: member.placement.role.clone(),
            site: member.placement.site.clone(),
            ip_address: member.placement.address,
            reason,
            restart: action == ChangeAction::Reconfigure && member.build.restarts_on_change(),
        });
    }

    fn joiner(&mut self, role: &Role, wanted: &RoleBlueprint, at: usize, had: usize) {
        let (member, name, gets) = (&self.cast.members[at], role.name, role.staying.len());
        let reason = match member.partner.map(|it| &self.cast.members[it]) {
            Some(old) => {
                self.note_endpoint(member, old);
                self.note_volumes_and_ports(member.placement, old.placement);
                let in_place =
                    old.placement.name == member.placement.name && old.placement.is_stable;
                let whom = if in_place { "its namesake" } else { &old.placement.name };
                format!("replaces {whom}: {}", difference::of_builds(self.cast, old, member))
            }
            _ if member.before.is_some() => "an earlier commit left it unfinished".into(),
            _ if had == 0 => format!("{name} is new"),
            _ => format!("{name} grows from {had} to {gets}"),
        };
        let (action, reason) = match member.origin.map(|it| self.cast.members[it].placement) {
            Some(origin) => (ChangeAction::Promote, format!("from {}, {reason}", origin.role)),
            None => (ChangeAction::Add, reason),
        };
        self.push(action, member, reason);
        let name = &member.placement.name;
        let is_created = member.before.is_none() && member.origin.is_none();
        for id in member.placement.volumes.values().map(|mount| &mount.id) {
            if is_created && self.cast.model.volumes.contains_key(id) {
                self.note(format!("{name} gets the volume {id}, with the data that it has"));
            }
        }
        if self.draft.track(at).has_changed && wanted.build.restarts_on_change() && gets == 1 {
            self.note(format!(
                "{name} restarts after it first comes up, to learn of later members"
            ));
        }
    }

    fn note_volumes_and_ports(&mut self, new: &Placement, old: &Placement) {
        let name = &new.name;
        for (key, mount) in old.volumes.iter().filter(|it| !new.volumes.contains_key(it.0)) {
            let id = &mount.id;
            self.note(format!(
                "{name} starts WITHOUT the data in {id}, since its role has no volume `{key}` now"
            ));
        }
        for (channel, had) in old.ports.iter().filter(|_| new.is_stable) {
            let Some(has) = new.ports.get(channel).filter(|it| *it != had) else { continue };
            self.note(format!(
                "WARNING: the port of {channel} on {name} changes from {had} to {has}. A cluster that remembers the old one must be told by a hook"
            ));
        }
    }

    fn note_endpoint(&mut self, member: &Member, old: &Member) {
        let held = old.before.and_then(|it| it.exposure.as_ref());
        let (Some(from), Some(to)) = (held, member.placement.public_address) else { return };
        let (moves, name) = (from.value == to, &member.placement.name);
        let [from, to] =
            [from.value, to].map(|it| public_name(self.cast.model.real_address(it).unwrap_or(it)));
        self.note(match moves {
            true => {
                format!("{to} moves to {name}, and the connections that are open to it are cut")
            }
            false => format!("the public address changes from {from} to {to}, which is {name}'s"),
        });
        for (channel, old) in &old.placement.ports {
            let new = member.placement.ports.get(channel).filter(|new| *new != old);
            let note =
                |new| format!("at {to}, the public port of {channel} changes from {old} to {new}");
            self.plan.notes.extend(new.map(note));
        }
    }

    fn stayer(&mut self, role: &Role, wanted: &RoleBlueprint, at: usize, before: &'a Instance) {
        use ChangeAction::{Conceal, Expose, Reconfigure};
        let member = &self.cast.members[at];
        let config = before.configs_in_use().last();
        let is_rewired =
            config.zip(role.wanted.as_ref()).is_some_and(|(config, it)| config.wiring != it.1);
        if let Some(failure) = &before.failure {
            self.push(Reconfigure, member, format!("it has failed ({failure})"));
            let restarts = before.phase != Phase::Configuring;
            self.plan.changes.last_mut().into_iter().for_each(|it| it.restart = restarts);
        } else if before.phase != Phase::Ready || (!before.unconfirmed.is_empty() && !is_rewired) {
            self.push(Reconfigure, member, "an earlier commit left it unfinished".into());
        } else if before.is_outdated && !is_rewired {
            self.push(Reconfigure, member, "outputs that it imports have changed".into());
        } else if let Some(config) = config.filter(|_| self.draft.track(at).has_changed) {
            let known = self.reasons.entry((&config.wiring, &config.views));
            let reason = known
                .or_insert_with(|| difference::of_data(self.cast, role, wanted, config))
                .clone();
            self.push(Reconfigure, member, reason);
        }
        match (&before.exposure, member.placement.public_address) {
            (Some(held), Some(wanted)) if held.settled && held.value == wanted => {}
            (_, Some(wanted)) => {
                self.push(Expose, member, format!("it gets {}", public_name(wanted)))
            }
            (Some(held), None) => {
                let address = self.cast.model.real_address(held.value).unwrap_or(held.value);
                self.push(Conceal, member, format!("it loses {}", public_name(address)))
            }
            (None, None) => {}
        }
    }

    fn leaver(&mut self, role: &Role, at: usize, had: usize) {
        let (member, name) = (&self.cast.members[at], role.name);
        if member.is_stand_in() {
            let reason = "a replica to promote, since none that runs will do";
            self.push(ChangeAction::Add, member, reason.into());
        }
        if self.draft.track(at).is_promoted {
            return;
        }
        let is_teardown = self.cast.target.purpose == Purpose::Teardown;
        let heir = member.partner.map(|it| self.cast.members[it].placement);
        let reason = match heir {
            _ if is_teardown => "the environment is removed".into(),
            Some(new) if member.placement.is_stable && new.name == member.placement.name => {
                "replaced in place".into()
            }
            Some(new) => format!("replaced by {}", new.name),
            None if role.wanted.is_none() => format!("{name} is no longer in the spec"),
            None if member.reason == Reason::Replace || had <= role.staying.len() => {
                "an earlier commit left it behind".into()
            }
            None => format!("{name} shrinks from {had} to {}", role.staying.len()),
        };
        self.push(ChangeAction::Remove, member, reason);

        for (key, mount) in &member.placement.volumes {
            let fate = match heir.and_then(|it| it.volumes.get(key)) {
                Some(next) if next.id == mount.id => continue,
                Some(_) => "set aside",
                None => "kept",
            };
            let id = &mount.id;
            self.note(format!("the volume {id} is {fate}, until `ancor volume purge {id}`"));
        }

        let is_demoted = member.before.is_some_and(|it| it.is_demoted);
        // Removing the environment has a question of its own.
        if member.before.is_some_and(|it| it.has_served && it.phase < Phase::Destroying)
            && member.placement.volumes.is_empty()
            && !(is_demoted && heir.is_some_and(|it| it.origin.is_some()))
            && member.successor.is_none()
            && !is_teardown
            && (member.build.handling.stateful
                || role.wanted.as_ref().is_some_and(|it| it.0.build.handling.stateful))
            && !self.cast.target.blueprint.is_replica(name)
        {
            self.plan.data_loss.push(member.placement.name.clone());
        }
    }
}

fn openings(cast: &Cast) -> Vec<Opening> {
    let mut all = Vec::new();
    for role in &cast.roles {
        let (old, new) =
            (cast.model.firewalls.get(role.name), cast.target.firewalls.get(role.name));
        let old: BTreeSet<_> = old.into_iter().flat_map(|it| it.value.openings()).collect();
        let new: BTreeSet<_> = new.into_iter().flat_map(|it| it.openings()).collect();
        for opening @ &(channel, from) in old.union(&new) {
            let (state, members) = match (old.contains(opening), new.contains(opening)) {
                (true, true) => (OpeningState::Stays, role.staying.clone()),
                (false, _) => (OpeningState::Opens, role.staying.clone()),
                (_, false) => (OpeningState::Closes, role.members()),
            };
            let ports =
                cast.members[members].iter().filter_map(|it| it.placement.ports.get(channel));
            let ports: BTreeSet<_> = ports.map(|it| format!("{it}/{}", it.protocol())).collect();
            let (role, ports) = (role.name.clone(), Vec::from_iter(ports));
            all.push(Opening { role, channel: channel.clone(), ports, from, state });
        }
    }
    all
}
