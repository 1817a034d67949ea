//! Summarizes a plan for the user: what happens to each instance, and why.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde_json::Value;

use super::draft::Draft;
use super::input::{Member, PlannerInput, Role};
use super::reasons;
use crate::blueprint::RoleBlueprint;
use crate::name::{Digest, RoleName};
use crate::plan::{
    Action, Change, ChangeAction, DataChange, Opening, OpeningState, Operation, Plan, Reason,
};
use crate::secret::{self, concealed};
use crate::system::{Instance, MonitoredMembers, Phase};
use crate::target::{Placement, Purpose, public_name};
use crate::yaml::duration;

/// Returns a plan with every field filled in except its steps and waivers.
pub(super) fn summarize(draft: &Draft) -> Plan {
    let mut summary =
        Summary { draft, input: draft.input, plan: Plan::default(), reasons: HashMap::default() };
    (0..draft.input.roles.len()).for_each(|role| summary.role(role));
    for it in &draft.input.target.withdrawn {
        summary.note(format!("{} has failed, and is withdrawn until it is repaired", it.name));
    }
    summary.plan.openings = openings(draft.input);
    summary.plan.changes.sort_by_key(|change| change.action);
    summary.plan
}

struct Summary<'a> {
    draft: &'a Draft<'a>,
    input: &'a PlannerInput<'a>,
    plan: Plan,
    /// Caches the reason for reconfiguring the members of a role that start with the same data.
    reasons: HashMap<(&'a Digest, &'a BTreeMap<RoleName, u64>), String>,
}

impl<'a> Summary<'a> {
    fn note(&mut self, note: String) {
        self.plan.notes.push(note);
    }

    fn role(&mut self, at: usize) {
        let (input, role) = (self.input, &self.input.roles[at]);
        let name = role.name;
        let served = input.members[role.members()].iter().filter(|it| it.has_served());
        let had = served.map(|it| it.placement.index).collect::<BTreeSet<_>>().len();
        self.reasons.clear();
        let mut members: Vec<_> = role.members().collect();
        members.sort_by_key(|&member| input.members[member].placement.index);
        for member in members {
            match (&role.wanted, input.members[member].before) {
                (Some((wanted, _)), before) if input.members[member].stays => match before {
                    Some(before) if before.has_served => {
                        self.remaining(role, wanted, member, before)
                    }
                    _ => self.joining(role, wanted, member, had),
                },
                _ if input.members[member].is_suspended => {
                    let reason = "it is out of service while its host reboots";
                    self.push(ChangeAction::Reconfigure, &input.members[member], reason.into())
                }
                _ => self.leaving(role, member, had),
            }
        }

        let mut configs = input.members[role.members()]
            .iter()
            .filter_map(|it| it.before?.configs_in_use().last());
        if let Some((wanted, digest)) = &role.wanted
            && let Some(config) = configs.find(|config| config.role_config != *digest)
        {
            let (old, new) =
                (&input.model.role_configs[&config.role_config].data, &wanted.role_config.data);
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                self.data(role.name, key.clone(), old.get(key), new.get(key));
            }
        }
        let is_reconfigured = |it: usize| self.draft.state(it).has_changed;
        if let Some((wanted, _)) = role.wanted.as_ref().filter(|it| it.0.is_external())
            && role.members().any(is_reconfigured)
        {
            self.note(format!(
                "{name} is external: its hosts get the new data at their next Puppet run. A member \
                 that they use leaves or restarts only after each host has reported that run, \
                 which the change awaits for up to {}",
                duration::text(wanted.build.report_timeout())
            ));
        }
        let may_change_outputs = |it: usize| {
            is_reconfigured(it) && input.members[it].before.is_some_and(|it| !it.outputs.is_empty())
        };
        if role.staying.clone().any(may_change_outputs) && !input.graph.imports_of(at).is_empty() {
            self.note(format!(
                "if the outputs of {name} change, its importers are reconfigured afterwards"
            ));
        }
        self.note_migration(at);
        self.note_jobs(at);
        self.note_unreachable(role);
        if input.swaps_secret(at) {
            self.note(format!(
                "{name} and its importers get a new secret one after another, and requests between \
                 them fail until both have it"
            ));
        }
        let progress = self.draft.progress(at);
        if progress.has_downtime {
            self.plan.downtime.insert(role.name.clone());
        }
        if progress.rollout.has_surged {
            self.note(format!(
                "{name} goes past its `max_in_flight`, because its old instances cannot leave \
                 until more new ones are ready"
            ));
        }
    }

    fn note_migration(&mut self, at: usize) {
        let (input, role) = (self.input, &self.input.roles[at]);
        let (Some((wanted, _)), name) = (&role.wanted, role.name) else { return };
        let release = wanted.build.release();
        let departing = input.members[role.leaving.clone()].iter().map(|it| it.build);
        let other = departing.filter(|it| it.release() != release).collect::<Vec<_>>();
        let runner =
            self.draft.progress(at).migration.and_then(|it| self.draft.steps[it].action.instance());
        self.note(match runner {
            Some(id) => {
                let runner = &input.members[input.member_at[id]].placement.name;
                let waiting = input.awaited_migrations.iter().filter(|(other, awaited)| {
                    let staying = input.roles[input.role_at[*other]].staying.clone();
                    let members = &input.members[staying];
                    awaited.contains(&name) && members.iter().any(|it| !it.has_served())
                });
                let others: String = waiting.map(|it| format!(" or {}", it.0)).collect();
                format!(
                    "{runner} runs `before_rollout` before any new instance of {name}{others} \
                     starts"
                )
            }
            None if other.is_empty() => return,
            None if input.target.purpose == Purpose::Rollback => format!(
                "WARNING: a rollback skips the `before_rollout` of {name}, and does not undo what \
                 that hook did for a later version"
            ),
            None if release.is_some() && input.model.has_migrated(name, &wanted.build) => {
                format!("the `before_rollout` of {name} has run for this version already")
            }
            None => return,
        });
    }

    fn note_jobs(&mut self, at: usize) {
        let (input, role) = (self.input, &self.input.roles[at]);
        let is_replaced = !role.leaving.is_empty() && input.target.purpose == Purpose::Rollback;
        for (name, job) in input.target.blueprint.jobs.iter().filter(|it| it.1.role == *role.name) {
            let step = self.draft.progress(at).jobs.get(name);
            let before = Vec::from_iter(job.before.iter().map(RoleName::as_str)).join(" or ");
            match step.and_then(|&it| self.draft.steps[it].action.instance()) {
                Some(id) => self.note(format!(
                    "{} runs the job {name} before any new instance of {before} starts",
                    input.members[input.member_at[id]].placement.name
                )),
                None if is_replaced && !job.before.is_empty() => self.note(format!(
                    "WARNING: a rollback skips the job {name}, and does not undo what that job did \
                     for a later version"
                )),
                None => {}
            }
        }
    }

    fn note_unreachable(&mut self, role: &Role) {
        if role.wanted.as_ref().is_none_or(|it| it.0.observes.is_empty()) {
            return;
        }
        let (target, role_name, mut unreachable) = (self.input.target, role.name, BTreeSet::new());
        for observer in &self.input.members[role.staying.clone()] {
            for (name, monitored) in MonitoredMembers::of(target, observer.placement).0 {
                for site in target.blueprint.roles[&name].sites.difference(&monitored.sites) {
                    unreachable.insert(format!(
                        "{role_name} cannot reach {name} at {site}, so it does not observe it there"
                    ));
                }
            }
        }
        self.plan.notes.extend(unreachable);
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
                // If only one side is a secret, the other may hold the same value, so hide both.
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
        let stops = || {
            let mut steps = self.draft.steps_of(self.input.member_at[&member.placement.id]);
            steps.any(|it| {
                matches!(
                    self.draft.steps[it].action,
                    Action::Instance { operation: Operation::Stop, .. }
                )
            })
        };
        let is_ready = member.phase_at_start() == Phase::Ready;
        self.plan.changes.push(Change {
            action,
            instance: member.placement.name.clone(),
            role: member.placement.role.clone(),
            site: member.placement.site.clone(),
            ip_address: member.placement.address,
            reason,
            restart: action == ChangeAction::Reconfigure
                && (stops() || member.build.restarts_on_change() && !is_ready),
        });
    }

    fn joining(&mut self, role: &Role, wanted: &RoleBlueprint, at: usize, had: usize) {
        let (member, name, gets) = (&self.input.members[at], role.name, role.staying.len());
        let reason = match member.partner.map(|it| &self.input.members[it]) {
            Some(old) => {
                self.note_endpoint(member, old);
                self.note_volumes_and_ports(member.placement, old.placement);
                let in_place =
                    old.placement.name == member.placement.name && old.placement.is_stable;
                let old_name =
                    if in_place { "the instance of the same name" } else { &old.placement.name };
                let why = reasons::for_replacement(self.input, old, member);
                format!("replaces {old_name}: {why}")
            }
            _ if member.before.is_some() => "an earlier change did not finish setting it up".into(),
            _ if had == 0 => format!("{name} is new"),
            _ => format!("{name} grows from {had} to {gets}"),
        };
        match member.promoted_from.map(|it| &self.input.members[it].placement.role) {
            Some(from) => {
                self.push(ChangeAction::Promote, member, format!("from {from}, {reason}"))
            }
            None => self.push(ChangeAction::Add, member, reason),
        }
        let name = &member.placement.name;
        let is_created = member.before.is_none() && member.promoted_from.is_none();
        for id in member.placement.volumes.values().map(|mount| &mount.id) {
            if is_created && self.input.model.volumes.contains_key(id) {
                self.note(format!("{name} gets the volume {id}, with the data that it has"));
            }
        }
        if self.draft.state(at).has_changed && wanted.restarts_for_lists() && gets == 1 {
            self.note(format!(
                "{name} restarts after it first comes up, to get the members that join later"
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
                "WARNING: the port of {channel} on {name} changes from {had} to {has}. If the \
                 cluster stores the old port, a hook must update it"
            ));
        }
    }

    fn note_endpoint(&mut self, member: &Member, old: &Member) {
        let held = old.before.and_then(|it| it.exposure.as_ref());
        let (Some(from), Some(to)) = (held, member.placement.public_address) else { return };
        let (moves, name) = (from.value == to, &member.placement.name);
        let [from, to] =
            [from.value, to].map(|it| public_name(self.input.model.real_address(it).unwrap_or(it)));
        self.note(match moves {
            true => {
                format!("{to} moves to {name}, and open connections to that address are cut")
            }
            false => {
                format!("the public address changes from {from} to {to}, which belongs to {name}")
            }
        });
        for (channel, old) in &old.placement.ports {
            let new = member.placement.ports.get(channel).filter(|new| *new != old);
            let note =
                |new| format!("at {to}, the public port of {channel} changes from {old} to {new}");
            self.plan.notes.extend(new.map(note));
        }
    }

    fn remaining(&mut self, role: &Role, wanted: &RoleBlueprint, at: usize, before: &'a Instance) {
        use ChangeAction::{Expose, Reconfigure, Unexpose};
        let member = &self.input.members[at];
        let config = before.configs_in_use().last();
        let config_changes =
            config.zip(role.wanted.as_ref()).is_some_and(|(config, it)| config.role_config != it.1);
        if let Some(failure) = &before.failure {
            self.push(Reconfigure, member, format!("it has failed ({failure})"));
            let restarts = before.phase != Phase::Configuring;
            self.plan.changes.last_mut().into_iter().for_each(|it| it.restart = restarts);
        } else if before.phase != Phase::Ready
            || (!before.unconfirmed.is_empty() && !config_changes)
        {
            self.push(Reconfigure, member, "an earlier change did not finish setting it up".into());
        } else if self.input.target.purpose == Purpose::Converge
            && (member.must_rerun || self.input.target.restarts.contains(&member.placement.id))
        {
            self.push(Reconfigure, member, "its code runs again".into());
        } else if self.input.target.backups.contains(&member.placement.id) {
            self.push(Reconfigure, member, "it stops while its volumes are backed up".into());
        } else if self.input.target.restarts.contains(&member.placement.id) {
            self.push(Reconfigure, member, "a restart was requested".into());
        } else if before.is_outdated && !config_changes {
            self.push(Reconfigure, member, "outputs that it imports have changed".into());
        } else if let Some(config) = config.filter(|_| self.draft.state(at).has_changed) {
            let known = self.reasons.entry((&config.role_config, &config.views));
            let reason = known
                .or_insert_with(|| reasons::for_reconfigure(self.input, role, wanted, config))
                .clone();
            self.push(Reconfigure, member, reason);
        }
        match (&before.exposure, member.placement.public_address) {
            (Some(held), Some(wanted)) if held.settled && held.value == wanted => {}
            (_, Some(wanted)) => {
                self.push(Expose, member, format!("it gets {}", public_name(wanted)))
            }
            (Some(held), None) => {
                let address = self.input.model.real_address(held.value).unwrap_or(held.value);
                self.push(Unexpose, member, format!("it loses {}", public_name(address)))
            }
            (None, None) => {}
        }
    }

    fn leaving(&mut self, role: &Role, at: usize, had: usize) {
        let (member, name) = (&self.input.members[at], role.name);
        if member.is_temporary() {
            let reason = "a temporary replica to promote, since no running replica is suitable";
            self.push(ChangeAction::Add, member, reason.into());
        }
        if self.draft.state(at).is_promoted {
            return;
        }
        let is_teardown = self.input.target.purpose == Purpose::Teardown;
        let partner = member.partner.map(|it| &self.input.members[it]);
        let replacement = partner.map(|it| it.placement);
        let reason = match replacement {
            _ if is_teardown => "the environment is removed".into(),
            Some(new) if member.placement.is_stable && new.name == member.placement.name => {
                "replaced in place".into()
            }
            // A rollback or a reverted spec removes a replacement, and keeps the older instance.
            Some(kept) if partner.is_some_and(Member::has_served) && !member.has_served() => {
                format!("it never became ready, and {} stays", kept.name)
            }
            Some(kept) if partner.and_then(|it| it.before).is_some_and(|it| it.leaving) => {
                format!("its rollout is undone, and {} stays", kept.name)
            }
            Some(new) => format!("replaced by {}", new.name),
            None if role.wanted.is_none() => format!("{name} is no longer in the spec"),
            None if member.reason == Reason::Replace || had <= role.staying.len() => {
                "it is left over from a change that did not finish".into()
            }
            None => format!("{name} shrinks from {had} to {}", role.staying.len()),
        };
        self.push(ChangeAction::Remove, member, reason);

        for (key, mount) in &member.placement.volumes {
            let outcome = match replacement.and_then(|it| it.volumes.get(key)) {
                Some(next) if next.id == mount.id => continue,
                Some(_) => "set aside",
                None => "kept",
            };
            let id = &mount.id;
            self.note(format!("the volume {id} is {outcome}, until `ancor volume purge {id}`"));
        }

        let is_demoted = member.before.is_some_and(|it| it.is_demoted);
        // Removing the environment is not reported as data loss, since it has its own confirmation.
        if member.before.is_some_and(|it| it.has_served && it.phase < Phase::Destroying)
            && member.placement.volumes.is_empty()
            && !(is_demoted && replacement.is_some_and(|it| it.promoted_from.is_some()))
            && member.successor.is_none()
            && !is_teardown
            && (member.build.options.stateful
                || role.wanted.as_ref().is_some_and(|it| it.0.build.options.stateful))
            && !self.input.target.blueprint.is_replica(name)
        {
            self.plan.data_loss.push(member.placement.name.clone());
        }
    }
}

fn openings(input: &PlannerInput) -> Vec<Opening> {
    let mut all = Vec::new();
    for role in &input.roles {
        let (old, new) =
            (input.model.firewalls.get(role.name), input.target.firewalls.get(role.name));
        let old: BTreeSet<_> = old.into_iter().flat_map(|it| it.value.openings()).collect();
        let new: BTreeSet<_> = new.into_iter().flat_map(|it| it.openings()).collect();
        for opening @ &(channel, from) in old.union(&new) {
            let (state, members) = match (old.contains(opening), new.contains(opening)) {
                (true, true) => (OpeningState::Stays, role.staying.clone()),
                (false, _) => (OpeningState::Opens, role.staying.clone()),
                (_, false) => (OpeningState::Closes, role.members()),
            };
            let ports =
                input.members[members].iter().filter_map(|it| it.placement.ports.get(channel));
            let ports: BTreeSet<_> = ports.map(|it| format!("{it}/{}", it.protocol())).collect();
            let (role, ports) = (role.name.clone(), Vec::from_iter(ports));
            all.push(Opening { role, channel: channel.clone(), ports, from, state });
        }
    }
    all
}
