//! The plan as people read it: what happens to each instance, and why.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;

use super::cast::{Cast, Member, Role};
use super::draft::Draft;
use crate::blueprint::RoleBlueprint;
use crate::name::{Digest, InstanceId, RoleName};
use crate::plan::{Change, ChangeAction, DataChange, Plan, Reason};
use crate::system::{Config, Instance, Phase};
use crate::target::Purpose;

/// A plan with everything but its steps and waivers.
pub(super) fn of(draft: &Draft) -> Plan {
    let mut account =
        Account { draft, cast: draft.cast, plan: Plan::default(), reasons: HashMap::new() };
    (0..draft.cast.roles.len()).for_each(|role| account.role(role));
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
    fn role(&mut self, at: usize) {
        let (cast, role) = (self.cast, &self.cast.roles[at]);
        let served = cast.members[role.members()]
            .iter()
            .filter(|it| it.before.is_some_and(|it| it.has_served));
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
        let progress = self.draft.progress(at);
        if progress.has_downtime {
            self.plan.downtime.insert(role.name.clone());
        }
        if progress.pace.has_surged {
            self.plan.notes.push(format!(
                "{} goes past its `max_in_flight`, because its old instances cannot leave until more new ones are ready",
                role.name
            ));
        }
    }

    fn data(&mut self, role: &RoleName, key: String, old: Option<&Value>, new: Option<&Value>) {
        match (old, new) {
            _ if old == new => {}
            (Some(Value::Object(old)), Some(Value::Object(new))) => {
                for inner in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                    self.data(role, format!("{key}.{inner}"), old.get(inner), new.get(inner));
                }
            }
            _ => self.plan.data.push(DataChange {
                role: role.clone(),
                key,
                old: old.cloned(),
                new: new.cloned(),
            }),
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
                format!("replaces {}: {}", old.placement.name, self.difference(old, member))
            }
            _ if member.before.is_some() => "an earlier commit left it unfinished".into(),
            _ if had == 0 => format!("{name} is new"),
            _ => format!("{name} grows from {had} to {gets}"),
        };
        self.push(ChangeAction::Add, member, reason);
        if self.draft.track(at).has_changed && wanted.build.restarts_on_change() && gets == 1 {
            let name = &member.placement.name;
            self.plan.notes.push(format!(
                "{name} restarts after it first comes up, to learn of later members"
            ));
        }
    }

    fn difference(&self, old: &Member, new: &Member) -> String {
        let (from, to) = (&old.placement.site, &new.placement.site);
        let has_failed = old.before.is_some_and(|it| it.error.is_some() && !it.has_served);
        let (old, new) = (old.build, new.build);
        if old.version != new.version {
            let [old, new] = [old, new].map(|it| it.version.as_deref().unwrap_or("none"));
            format!("the version changes from {} to {}", old.escape_debug(), new.escape_debug())
        } else if from != to {
            format!("it moves from {from} to {to}")
        } else if old.exports != new.exports {
            let channels: BTreeSet<_> = old.exports.keys().chain(new.exports.keys()).collect();
            let changed =
                channels.into_iter().filter(|it| old.exports.get(*it) != new.exports.get(*it));
            format!(
                "its exports change ({})",
                changed.map(|it| it.as_str()).collect::<Vec<_>>().join(", ")
            )
        } else if old.method != new.method || old.hooks != new.hooks || old.packages != new.packages
        {
            "its implementation changes".into()
        } else if old.content != new.content {
            "its files change".into()
        } else if has_failed {
            "that one failed to come up".into()
        } else {
            "that one is to go".into()
        }
    }

    fn note_endpoint(&mut self, member: &Member, old: &Member) {
        let held = old.before.and_then(|it| it.exposure.as_ref());
        let (Some(from), Some(to)) = (held, member.placement.public_address) else { return };
        let (from, name) = (from.value, &member.placement.name);
        self.plan.notes.push(match from == to {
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
        let member = &self.cast.members[at];
        let config = before.configs_in_use().last();
        let is_rewired =
            config.zip(role.wanted.as_ref()).is_some_and(|(config, it)| config.wiring != it.1);
        if before.phase != Phase::Ready || (!before.unconfirmed.is_empty() && !is_rewired) {
            self.push(
                ChangeAction::Reconfigure,
                member,
                "an earlier commit left it unfinished".into(),
            );
        } else if let Some(config) = config.filter(|_| self.draft.track(at).has_changed) {
            let known = self.reasons.entry((&config.wiring, &config.views));
            let reason =
                known.or_insert_with(|| data_change(self.cast, role, wanted, config)).clone();
            self.push(ChangeAction::Reconfigure, member, reason);
        }
        match (&before.exposure, member.placement.public_address) {
            (Some(held), Some(wanted)) if held.settled && held.value == wanted => {}
            (_, Some(wanted)) => {
                self.push(ChangeAction::Expose, member, format!("it gets {wanted}"))
            }
            (Some(held), None) => {
                self.push(ChangeAction::Conceal, member, format!("it loses {}", held.value))
            }
            (None, None) => {}
        }
    }

    fn leaver(&mut self, role: &Role, at: usize, had: usize) {
        let (member, name) = (&self.cast.members[at], role.name);
        let reason = match member.partner.map(|it| &self.cast.members[it]) {
            _ if member.reason == Reason::Teardown => "the environment is removed".into(),
            Some(successor) => format!("replaced by {}", successor.placement.name),
            None if role.wanted.is_none() => format!("{name} is no longer in the spec"),
            None if member.reason == Reason::Replace || had <= role.staying.len() => {
                "an earlier commit left it behind".into()
            }
            None => format!("{name} shrinks from {had} to {}", role.staying.len()),
        };
        self.push(ChangeAction::Remove, member, reason);

        // Scaling and removing are asked for by name. Anything else can destroy data by accident.
        if member.before.is_some_and(|it| it.has_served && it.phase < Phase::Destroying)
            && !matches!(self.cast.target.purpose, Purpose::Scale | Purpose::Teardown)
            && (member.build.handling.stateful
                || role.wanted.as_ref().is_some_and(|it| it.0.build.handling.stateful))
        {
            self.plan.data_loss.push(member.placement.name.clone());
        }
    }
}

/// How a member's data in the end differs from `config`.
fn data_change(cast: &Cast, role: &Role, wanted: &RoleBlueprint, config: &Config) -> String {
    let (old, new) = (&cast.model.wirings[&config.wiring], &wanted.wiring);
    let mut parts = Vec::new();
    for (name, former) in &old.former_names {
        parts.push(match name == role.name {
            true => format!("its role is renamed from {former}"),
            false => format!("{former} is renamed to {name}"),
        });
    }
    for (name, link) in &new.imports {
        let (Some(had), Some(&generation)) = (old.imports.get(name), config.views.get(name)) else {
            parts.push(format!("now imports {name}"));
            continue;
        };
        if had != link {
            parts.push(format!("its import of {name} changes"));
        }
        let had =
            cast.model.views.get(name).map(|it| it.members_at(generation)).unwrap_or_default();
        let gets: BTreeSet<_> =
            cast.target.instances_of(name).iter().map(|it| it.id.clone()).collect();
        let [gained, lost] =
            [gets.difference(&had), had.difference(&gets)].map(|it| listed(cast, it.collect()));
        parts.extend(gained.map(|members| format!("{name} gains {members}")));
        parts.extend(lost.map(|members| format!("{name} loses {members}")));
    }
    let dropped = old.imports.keys().filter(|name| !new.imports.contains_key(*name));
    parts.extend(dropped.map(|name| format!("no longer imports {name}")));
    let keys = new.data.keys().chain(old.data.keys().filter(|it| !new.data.contains_key(*it)));
    let changed = keys.filter(|key| old.data.get(*key) != new.data.get(*key));
    parts.extend(changed.map(|key| format!("data `{key}` changes")));
    if parts.is_empty() { "members that it imports restart".into() } else { parts.join("; ") }
}

fn listed(cast: &Cast, members: Vec<&InstanceId>) -> Option<String> {
    let name = |id: &InstanceId| {
        cast.member_at.get(id).map_or("a destroyed member", |&it| &cast.members[it].placement.name)
    };
    match members.len() {
        0 => None,
        1..=3 => Some(members.into_iter().map(name).collect::<Vec<_>>().join(", ")),
        count => Some(format!("{count} members")),
    }
}
