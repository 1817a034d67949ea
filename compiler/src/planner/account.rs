//! The plan as people read it: what happens to each instance, and why.

use std::collections::{BTreeMap, HashMap};

use super::draft::{Draft, InstanceTrack, RoleTrack};
use crate::blueprint::Build;
use crate::name::{Digest, InstanceId, RoleName};
use crate::plan::{Change, ChangeAction, Plan, Reason, Waivers};
use crate::system::{Config, Instance, Phase};
use crate::target::Purpose;

pub(super) fn finish(draft: Draft, waivers: &Waivers) -> Plan {
    let names = draft.instances.iter().map(|it| (&it.placement.id, it.placement.name.as_str()));
    let mut account = Account {
        draft: &draft,
        names: names.collect(),
        plan: Plan { waivers: waivers.clone(), ..Plan::default() },
    };
    for role in &draft.roles {
        account.role(role);
    }
    let mut plan = account.plan;
    plan.changes.sort_by_key(|change| change.action);
    Plan { steps: draft.steps, downtime: draft.downtime, ..plan }
}

struct Account<'a> {
    draft: &'a Draft<'a>,
    names: HashMap<&'a InstanceId, &'a str>,
    plan: Plan,
}

impl<'a> Account<'a> {
    fn role(&mut self, role: &'a RoleTrack) {
        let by_index = |instances: &[usize]| -> HashMap<u32, &'a InstanceTrack> {
            let tracks = instances.iter().map(|&instance| &self.draft.instances[instance]);
            tracks.map(|track| (track.placement.index, track)).collect()
        };
        let (staying, leaving) = (by_index(&role.staying), by_index(&role.leaving));
        let stayed = staying.values().filter(|it| it.before.is_some()).count();
        let counts = (stayed + leaving.len(), staying.len());
        let mut reasons = HashMap::new();

        for track in role.staying.iter().map(|&instance| &self.draft.instances[instance]) {
            let predecessor = leaving.get(&track.placement.index).and_then(|it| it.before);
            match track.before {
                Some(before) if before.has_served => {
                    self.stayer(role, track, before, &mut reasons);
                }
                _ => self.joiner(role, track, predecessor, counts),
            }
        }
        for track in role.leaving.iter().map(|&instance| &self.draft.instances[instance]) {
            self.leaver(role, track, staying.get(&track.placement.index).copied(), counts);
        }
    }

    fn push(&mut self, action: ChangeAction, track: &InstanceTrack, reason: String, restart: bool) {
        self.plan.changes.push(Change {
            action,
            instance: track.placement.name.clone(),
            role: track.placement.role.clone(),
            site: track.placement.site.clone(),
            ip_address: track.placement.address,
            reason,
            restart,
        });
    }

    fn joiner(
        &mut self,
        role: &RoleTrack,
        track: &InstanceTrack,
        predecessor: Option<&Instance>,
        (had, gets): (usize, usize),
    ) {
        let name = role.name;
        let reason = match (predecessor, &role.wanted) {
            (Some(old), Some((wanted, _))) => {
                self.note_endpoint(track, old);
                let cause = difference(self.draft.model.build_of(old), &wanted.build);
                format!("replaces {}: {cause}", old.placement.name)
            }
            _ if track.before.is_some() => "an earlier commit left it unfinished".into(),
            _ if had == 0 => format!("{name} is new"),
            _ => format!("{name} grows from {had} to {gets}"),
        };
        self.push(ChangeAction::Add, track, reason, false);
        let restarts = role.wanted.as_ref().is_some_and(|it| it.0.build.restarts_on_change());
        if track.reconfigured && restarts && gets == 1 {
            let name = &track.placement.name;
            self.plan.notes.push(format!(
                "{name} restarts after it first comes up, to learn of later members"
            ));
        }
    }

    fn note_endpoint(&mut self, track: &InstanceTrack, old: &Instance) {
        let (Some(from), Some(to)) = (&old.exposure, track.placement.public_address) else {
            return;
        };
        let (from, name) = (from.value, &track.placement.name);
        self.plan.notes.push(match from == to {
            true => format!("{to} moves to {name}, which cuts the connections that are open to it"),
            false => format!("the public address changes from {from} to {to}, which is {name}'s"),
        });
    }

    /// `reasons` remembers the answer for instances that start from the same data.
    fn stayer(
        &mut self,
        role: &RoleTrack,
        track: &InstanceTrack,
        before: &'a Instance,
        reasons: &mut HashMap<(&'a Digest, &'a BTreeMap<RoleName, u64>), String>,
    ) {
        let restarts = role.wanted.as_ref().is_some_and(|it| it.0.build.restarts_on_change());
        if before.phase != Phase::Ready || !before.unconfirmed.is_empty() {
            let reason = "an earlier commit left it unfinished".into();
            self.push(ChangeAction::Reconfigure, track, reason, restarts);
        } else if let Some(config) = before.applied.as_ref().filter(|_| track.reconfigured) {
            let known = reasons.entry((&config.wiring, &config.views));
            let reason = known.or_insert_with(|| self.data_change(role, config)).clone();
            self.push(ChangeAction::Reconfigure, track, reason, restarts);
        }
        match (&before.exposure, track.placement.public_address) {
            (Some(held), Some(wanted)) if held.settled && held.value == wanted => {}
            (_, Some(wanted)) => {
                self.push(ChangeAction::Expose, track, format!("it gets {wanted}"), false);
            }
            (Some(held), None) => {
                self.push(ChangeAction::Conceal, track, format!("it loses {}", held.value), false);
            }
            (None, None) => {}
        }
    }

    fn data_change(&self, role: &RoleTrack, config: &Config) -> String {
        let Some((wanted, _)) = &role.wanted else { return String::new() };
        let (old, new) = (&self.draft.model.wirings[&config.wiring], &wanted.wiring);
        let mut parts = Vec::new();
        for (name, link) in &new.imports {
            let (Some(had), Some(&generation)) = (old.imports.get(name), config.views.get(name))
            else {
                parts.push(format!("now imports {name}"));
                continue;
            };
            if had != link {
                parts.push(format!("its import of {name} changes"));
            }
            let exporter = &self.draft.roles[self.draft.role_at[name]];
            let changed = exporter.view.changed_between(generation, exporter.view.generation());
            let (gained, lost): (Vec<_>, Vec<_>) =
                changed.iter().partition(|id| exporter.members.contains(*id));
            parts.extend(self.listed(&gained).map(|members| format!("{name} gains {members}")));
            parts.extend(self.listed(&lost).map(|members| format!("{name} loses {members}")));
        }
        let dropped = old.imports.keys().filter(|name| !new.imports.contains_key(*name));
        parts.extend(dropped.map(|name| format!("no longer imports {name}")));
        let keys = new.data.keys().chain(old.data.keys().filter(|it| !new.data.contains_key(*it)));
        let changed = keys.filter(|key| old.data.get(*key) != new.data.get(*key));
        parts.extend(changed.map(|key| format!("data `{key}` changes")));
        if parts.is_empty() { "members that it imports restart".into() } else { parts.join("; ") }
    }

    fn listed(&self, members: &[&InstanceId]) -> Option<String> {
        let name = |id: &&InstanceId| self.names.get(id).copied().unwrap_or("a destroyed member");
        match members.len() {
            0 => None,
            1..=3 => Some(members.iter().map(name).collect::<Vec<_>>().join(", ")),
            count => Some(format!("{count} members")),
        }
    }

    fn leaver(
        &mut self,
        role: &RoleTrack,
        track: &InstanceTrack,
        successor: Option<&InstanceTrack>,
        (had, gets): (usize, usize),
    ) {
        let name = role.name;
        let reason = match successor {
            _ if track.reason == Reason::Teardown => "the environment is removed".into(),
            Some(successor) => format!("replaced by {}", successor.placement.name),
            None if role.wanted.is_none() => format!("{name} is no longer in the spec"),
            None => format!("{name} shrinks from {had} to {gets}"),
        };
        self.push(ChangeAction::Remove, track, reason, false);

        // Scaling and removing are asked for by name. Anything else can destroy data by accident.
        if let Some(before) = track.before
            && !matches!(self.draft.target.purpose, Purpose::Scale | Purpose::Teardown)
            && before.has_served
            && before.phase < Phase::Destroying
            && self.draft.model.build_of(before).handling.stateful
        {
            self.plan.data_loss.push(track.placement.name.clone());
        }
    }
}

fn difference(old: &Build, new: &Build) -> &'static str {
    if old.version != new.version {
        "the version changes"
    } else if old.exports != new.exports {
        "its exports change"
    } else if old.method != new.method || old.hooks != new.hooks || old.packages != new.packages {
        "its implementation changes"
    } else if old.content != new.content {
        "its files change"
    } else {
        "that one is to go"
    }
}
