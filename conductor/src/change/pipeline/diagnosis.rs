//! Decides what a user's change does about the instances that fail their checks.
//!
//! `up`, `commit` and `rollback` repair them. Other changes withdraw them where possible, so that a
//! failed repair cannot block the change. Every change repairs an instance that fails while the
//! change relies on it.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::{Blueprint, RoleBlueprint};
use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::{Failure, Faults, Instance, Observed, Phase, SystemModel};
use ancor_compiler::target::{Purpose, Target};

use super::LiveState;
use crate::reconcile::{cause, role_index_key};
use crate::state::{Health, Verdict};

/// How a change may repair what it finds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Repairs {
    /// True if the user has asked for a repair, whatever the purpose of the change.
    pub are_requested: bool,
    /// For each role and index, the most drastic remedy that this change has tried without success.
    pub tried: BTreeMap<String, Remedy>,
    /// The role and index of each instance that failed while in this change's footprint.
    pub required: BTreeSet<String>,
    /// True if failed instances are only withdrawn, because a stored plan showed no repair.
    pub only_withdraw: bool,
}

impl Repairs {
    /// Returns true if the change fails when it leaves this failed instance down.
    pub fn is_responsible_for(&self, instance: &Instance, purpose: Purpose) -> bool {
        let repairs_all = self.are_requested || repairs_everything(purpose);
        repairs_all && !self.only_withdraw || self.required.contains(&role_index_key(instance))
    }
}

/// Returns true if a change concerns the entire system, and so repairs every failed instance.
pub(crate) fn repairs_everything(purpose: Purpose) -> bool {
    matches!(purpose, Purpose::Spec | Purpose::Rollback)
}

/// Returns true if the instance was last given a configuration that differs from `role`'s.
pub(crate) fn has_new_config(model: &SystemModel, it: &Instance, role: &RoleBlueprint) -> bool {
    it.published.as_ref().is_some_and(|it| model.role_configs[&it.role_config] != role.role_config)
}

pub(super) fn observe(model: &SystemModel, live: &LiveState) -> Observed {
    let unhealthy: BTreeSet<_> = live.unhealthy().map(|it| it.0.clone()).collect();
    // Without a master, all replicas may fail their checks. Only a replica that fails while another
    // passes is broken, and must not be promoted.
    let role_of = |id: &InstanceId| model.instances.get(id).map(|it| &it.placement.role);
    let passing = live.positions.keys().filter(|id| !unhealthy.contains(*id));
    let passing: BTreeSet<_> = passing.map(role_of).collect();
    let mut positions = live.positions.clone();
    positions.retain(|id, _| !unhealthy.contains(id) || !passing.contains(&role_of(id)));
    let unreachable = live.checks.iter().filter(|it| it.1.verdict == Verdict::Unreachable);
    let unreachable = unreachable.map(|it| it.0.clone()).collect();
    Observed {
        unhealthy,
        unreachable,
        positions,
        takes_backups: live.takes_backups,
        ..Observed::default()
    }
}

/// Returns the instances to treat as failed. `target` was lowered as if none had failed.
pub(super) fn diagnose(
    model: &SystemModel,
    live: &LiveState,
    target: &Target,
    repairs: &Repairs,
) -> BTreeMap<InstanceId, Failure> {
    let is_all_healthy = live.unhealthy().next().is_none()
        && model.instances.values().all(|it| it.failure.is_none());
    if is_all_healthy || target.purpose == Purpose::Teardown {
        return BTreeMap::new();
    }
    let model = &*model.renamed(&target.renames);
    let staying = target.all().map(|it| &it.id).collect();
    let roles = model.by_role();
    let is_failing = |it: &&Instance| {
        it.is_in_service() && live.verdict(it).is_some_and(|it| it.health() == Health::Failed)
    };
    let is_down = |members: &[&Instance]| members.iter().all(|it| !it.is_in_service());
    let failing_roles = roles.iter().filter(|(_, it)| it.iter().any(is_failing) || is_down(it));
    let failing_roles = failing_roles.map(|it| *it.0).collect();
    let diagnosis = Diagnosis { model, live, target, repairs, staying, failing_roles };
    roles.iter().flat_map(|(name, members)| diagnosis.role(name, members)).collect()
}

struct Diagnosis<'a> {
    model: &'a SystemModel,
    live: &'a LiveState,
    target: &'a Target,
    repairs: &'a Repairs,
    staying: BTreeSet<&'a InstanceId>,
    failing_roles: BTreeSet<&'a RoleName>,
}

impl Diagnosis<'_> {
    fn role(&self, name: &RoleName, members: &[&Instance]) -> Vec<(InstanceId, Failure)> {
        let blueprint = &self.target.blueprint;
        let has_healthy = members.iter().any(|it| self.is_healthy(it));
        // If every member fails its check, the cause is probably a role that they import.
        let blames_import =
            !has_healthy && cause::of_failed_check(blueprint, &self.failing_roles, name).is_some();
        let mut found = Vec::new();
        let mut wave =
            blueprint.roles.get(name).map_or(0, |it| it.rollout.max_in_flight.of(members.len()));
        for &it in members {
            let Some(why) = self.failure_of(it) else { continue };
            let may_serve = it.is_in_service() && self.live.verdict(it) == Some(Verdict::Failing);
            let role = blueprint.roles.get(name);
            let remedy = match role.filter(|_| self.staying.contains(&it.placement.id)) {
                // Only --force abandons a master, because its last writes are lost with it.
                None if it.failure.is_some() || role.is_some_and(|it| it.failover.is_some()) => {
                    continue;
                }
                None if may_serve && !has_healthy => continue,
                None => None,
                Some(role) if may_serve && !has_healthy => {
                    // New data may fix the role. Otherwise restart one wave while the rest serve.
                    let is_left =
                        blames_import || wave == 0 || has_new_config(self.model, it, role);
                    match self.remedy(it, role).filter(|_| !is_left && self.must_repair(it)) {
                        None => continue,
                        remedy => {
                            wave -= 1;
                            remedy
                        }
                    }
                }
                Some(role) => match self.treatment(it, role, members, has_healthy) {
                    Some(remedy) => remedy,
                    None => continue,
                },
            };
            found.push((it.placement.id.clone(), Failure { why, remedy }));
        }
        found
    }

    /// Decides for a remaining instance. `None` leaves it alone, and `Some(None)` withdraws it.
    fn treatment(
        &self,
        it: &Instance,
        role: &RoleBlueprint,
        members: &[&Instance],
        has_healthy: bool,
    ) -> Option<Option<Remedy>> {
        let (planned, tried) = (self.target.faults.remedy(&it.placement.id), self.tried(it));
        let is_gone = self.live.verdict(it) == Some(Verdict::Gone);
        if planned > tried && (!is_gone || planned == Some(Remedy::Replace)) {
            return None;
        }
        let is_never_repaired = role.policy.repair.actions.is_empty();
        let is_needed = self.must_repair(it)
            || !it.has_served
            || !has_healthy && self.live.verdict(it).is_some()
            || self.is_awaited(it, members)
            || (it.failure.is_none() || self.is_listed(it))
                && self.withdrawal_restarts(&it.placement.role);
        match self.remedy(it, role).filter(|_| is_needed) {
            Some(remedy) => Some(Some(remedy)),
            None if planned.is_some() => Some(None),
            None => (has_healthy && it.failure.is_none() && !is_never_repaired).then_some(None),
        }
    }

    fn failure_of(&self, it: &Instance) -> Option<String> {
        let check = self.live.checks.get(&it.placement.id).filter(|check| match check.verdict {
            Verdict::Gone | Verdict::Stopped => true,
            // The change itself will start an instance that is not in service.
            Verdict::Exited | Verdict::Failing => it.is_in_service(),
            Verdict::Healthy | Verdict::Unreachable => false,
        });
        it.failure.clone().or(check.map(|it| it.detail.clone()))
    }

    /// Returns the mildest untried remedy that can help, is allowed and loses no data.
    fn remedy(&self, it: &Instance, role: &RoleBlueprint) -> Option<Remedy> {
        let (verdict, placement) = (self.live.verdict(it), &it.placement);
        let is_gone = verdict == Some(Verdict::Gone) || role.build.method.is_immutable();
        let holds_data = it.has_served && !self.target.blueprint.is_replica(&placement.role);
        let has_lost_volume =
            placement.volumes.values().any(|it| self.live.lost_volumes.contains(&it.id));
        let actions = &role.policy.repair.actions;
        let helps = |remedy: &Remedy| match remedy {
            Remedy::Reconfigure => {
                let is_better =
                    has_new_config(self.model, it, role) || !actions.contains(&Remedy::Restart);
                is_better && verdict == Some(Verdict::Failing)
            }
            Remedy::Restart => !is_gone && !has_lost_volume,
            Remedy::Replace if role.failover.is_some() => {
                is_gone || self.tried(it) >= Some(Remedy::Restart) && self.can_fail_over(role)
            }
            Remedy::Replace if placement.volumes.is_empty() => {
                !(holds_data && role.build.options.stateful)
            }
            Remedy::Replace => !(holds_data && has_lost_volume),
        };
        actions.iter().copied().filter(helps).find(|&remedy| Some(remedy) > self.tried(it))
    }

    /// A failover must wait for a crashed replica, which may be the one that is furthest ahead.
    fn can_fail_over(&self, role: &RoleBlueprint) -> bool {
        let instances = self.model.instances.values();
        let replicas = instances.filter(|it| Some(&it.placement.role) == role.failover.as_ref());
        let mut verdicts = replicas.filter(|it| it.is_in_service()).map(|it| self.live.verdict(it));
        verdicts.clone().any(|it| matches!(it, Some(Verdict::Healthy | Verdict::Failing)))
            && !verdicts.any(|it| matches!(it, Some(Verdict::Exited | Verdict::Stopped)))
    }

    /// Returns true if a healthy member is leaving, and only `failed` could take its place.
    fn is_awaited(&self, failed: &Instance, members: &[&Instance]) -> bool {
        let others = self.target.instances_of(&failed.placement.role).iter();
        let followed: BTreeSet<_> =
            others.filter(|it| it.id != failed.placement.id).map(|it| it.index).collect();
        let mut leaving = members.iter().filter(|it| !self.staying.contains(&it.placement.id));
        leaving.any(|it| self.is_healthy(it) && !followed.contains(&it.placement.index))
    }

    /// Returns true if the member list of a serving importer still has `member`.
    fn is_listed(&self, member: &Instance) -> bool {
        let (role, id) = (&member.placement.role, &member.placement.id);
        let importers = self.model.instances.values().filter(|it| it.is_in_service());
        let generations: BTreeSet<_> =
            importers.filter_map(|it| it.applied.as_ref()?.views.get(role)).collect();
        generations.into_iter().any(|&at| self.model.members_at(role, at).contains(id))
    }

    /// Returns true if withdrawing a member of `role` would restart or replace an importer.
    fn withdrawal_restarts(&self, role: &RoleName) -> bool {
        let importers = self.target.blueprint.roles.values();
        let mut importers = importers.filter(|it| it.role_config.imports.contains_key(role));
        importers.any(|it| it.restarts_for_lists() || it.build.method.is_immutable())
    }

    fn must_repair(&self, it: &Instance) -> bool {
        !self.repairs.only_withdraw && self.repairs.is_responsible_for(it, self.target.purpose)
    }

    fn tried(&self, it: &Instance) -> Option<Remedy> {
        self.repairs.tried.get(&role_index_key(it)).copied()
    }

    fn is_healthy(&self, it: &Instance) -> bool {
        it.is_in_service() && self.live.verdict(it).is_none_or(|it| it == Verdict::Healthy)
    }
}

/// Returns notes about the unhealthy instances that the plan's list of changes does not show.
pub(super) fn notes(model: &SystemModel, live: &LiveState, target: &Target) -> Vec<String> {
    const MAX_NOTES: usize = 10;
    if live.unhealthy().next().is_none() || target.purpose == Purpose::Repair {
        return Vec::new();
    }
    let staying: BTreeSet<_> = target.all().map(|it| &it.id).collect();
    let notes = live.unhealthy().filter_map(|(id, check)| {
        let it = model.instances.get(id).filter(|it| it.is_in_service())?;
        let (name, why) = (&it.placement.name, &check.detail);
        Some(match (staying.contains(id), target.faults.failed.contains_key(id)) {
            (true, true) => return None,
            _ if check.verdict == Verdict::Unreachable => format!("{name} does not answer ({why})"),
            _ => format!("{name} fails its check ({why})"),
        })
    });
    let mut notes: Vec<_> = notes.collect();
    notes.sort();
    let more = notes.len().saturating_sub(MAX_NOTES);
    notes.truncate(MAX_NOTES);
    notes.extend((more > 0).then(|| format!("{more} more instances are not healthy")));
    notes
}

/// Returns the roles that have no ready instance, and the roles that cannot start without them.
pub(crate) fn roles_down(
    model: &SystemModel,
    blueprint: &Blueprint,
    faults: &Faults,
) -> BTreeSet<RoleName> {
    let serves =
        |it: &&Instance| it.phase == Phase::Ready && !faults.failed.contains_key(&it.placement.id);
    let by_role = model.by_role().into_iter();
    let mut down: BTreeSet<_> =
        by_role.filter(|(_, members)| !members.iter().any(serves)).map(|it| it.0.clone()).collect();
    loop {
        let needs = |role: &RoleBlueprint| {
            role.role_config.imports.iter().any(|(it, link)| !link.weak && down.contains(it))
        };
        let more =
            blueprint.roles.iter().filter(|(name, role)| !down.contains(*name) && needs(role));
        match more.map(|it| it.0.clone()).collect::<Vec<_>>() {
            more if more.is_empty() => return down,
            more => down.extend(more),
        }
    }
}
