//! The planner's input: the roles and instances, and the facts about them that no step changes. The
//! planner identifies a role or a member by its index in `roles` or `members`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::graph::{Edge, RoleGraph};
use crate::blueprint::{Build, RoleBlueprint, RoleConfig};
use crate::constraint::Measure;
use crate::job::Job;
use crate::name::{Digest, InstanceId, RoleName, SiteName, hash};
use crate::plan::Reason;
use crate::requirement::Rollout;
use crate::system::{Instance, Phase, SystemModel};
use crate::target::{Placement, Purpose, Target};

pub(super) struct PlannerInput<'a> {
    pub model: &'a SystemModel,
    pub target: &'a Target,
    pub graph: RoleGraph,
    pub roles: Vec<Role<'a>>,
    pub role_at: HashMap<&'a RoleName, usize>,
    pub members: Vec<Member<'a>>,
    pub member_at: HashMap<&'a InstanceId, usize>,
    /// The leaving member that holds each public address at the start.
    pub public_holders: HashMap<Ipv4Addr, usize>,
    /// For each role, the other roles whose migrations its new members wait for.
    pub awaited_migrations: BTreeMap<&'a RoleName, Vec<&'a RoleName>>,
    pub due_jobs: Vec<(&'a String, &'a Job)>,
    /// The exporters whose secret changes in the same plan as their importers' copy of it.
    pub secret_swaps: BTreeSet<&'a RoleName>,
}

pub(super) struct Role<'a> {
    pub name: &'a RoleName,
    /// The role in the target and the digest of its configuration, or `None` if it is removed.
    pub wanted: Option<(&'a RoleBlueprint, Digest)>,
    /// The members in the target, in the order that they join. Replacements come first.
    pub staying: Range<usize>,
    /// The other members, in the order that they leave. This range directly follows `staying`.
    pub leaving: Range<usize>,
    pub kinds: Vec<Kind<'a>>,
    /// The minimum number of members that must be ready, and listed for each importer. It is 0 only
    /// for a role that has no uptime to lose.
    pub min_ready: usize,
    /// Whether ready members are being replaced.
    pub is_rolling: bool,
    /// True for a stable role that has a ready member now and still has members in the target.
    pub one_at_a_time: bool,
    /// The staying members that have unconfirmed data. It is empty unless some member leaves.
    pub unconfirmed: Vec<usize>,
    /// The configurations that the members may be using at the start.
    pub configs_at_start: BTreeSet<&'a Digest>,
}

/// The properties that decide whether an importer can use a member. A role has only a few kinds.
pub(super) struct Kind<'a> {
    pub build: &'a Build,
    pub site: &'a SiteName,
    pub stays: bool,
}

pub(super) struct Member<'a> {
    pub placement: &'a Placement,
    /// The instance's record at the start, or `None` if it has not been created.
    pub before: Option<&'a Instance>,
    pub build: &'a Build,
    pub role: usize,
    /// An index into the role's `kinds`.
    pub kind: usize,
    pub stays: bool,
    /// Whether the member leaves service, but only stops and is not destroyed.
    pub is_suspended: bool,
    /// Whether the change asks for a restart, or outputs that a variable reads have changed.
    pub must_restart: bool,
    /// Whether the change asks to configure the member again.
    pub must_rerun: bool,
    /// The member that this one replaces, or that replaces this one.
    pub partner: Option<usize>,
    /// The leaving members that hold this member's volumes or host.
    pub holders: Vec<usize>,
    /// These two fields link a new master with the replica that is promoted to become it.
    pub promoted_from: Option<usize>,
    pub promoted_to: Option<usize>,
    /// For that replica and the old master: the new master, which must be ready before they leave.
    pub successor: Option<usize>,
    pub reason: Reason,
    pub key: Key,
}

/// A role's `rollout` settings, as numbers of members.
pub(super) struct RolloutSizes {
    pub canaries: usize,
    pub in_flight: usize,
    pub unavailable: usize,
}

/// A hash. The key of a set is the wrapping sum of its elements' keys, so member lists and whole
/// states can be compared in constant time.
pub(super) type Key = u128;

impl Role<'_> {
    pub fn members(&self) -> Range<usize> {
        self.staying.start..self.leaving.end
    }
}

impl Member<'_> {
    pub fn phase_at_start(&self) -> Phase {
        self.before.map_or(Phase::Planned, |before| before.phase)
    }

    pub fn has_served(&self) -> bool {
        self.before.is_some_and(|it| it.has_served)
    }

    pub fn has_failed(&self) -> bool {
        self.before.is_some_and(|it| it.failure.is_some())
    }

    /// Whether this is a temporary replica, which is created only to be promoted.
    pub fn is_temporary(&self) -> bool {
        !self.stays && self.before.is_none()
    }

    pub fn counts_at_start(&self, measure: Measure) -> bool {
        match measure {
            Measure::Instances => self.before.is_some(),
            Measure::Ready => self.phase_at_start() == Phase::Ready,
        }
    }
}

impl<'a> PlannerInput<'a> {
    pub fn new(model: &'a SystemModel, target: &'a Target) -> Self {
        let mut used = BTreeSet::new();
        for it in model.instances.values() {
            used.extend(
                it.configs_in_use().map(|config| (&it.placement.role, &config.role_config)),
            );
        }
        let in_use = || used.iter().map(|&(role, id)| (role, &*model.role_configs[id]));
        let wanted = target.blueprint.roles.iter().map(|(name, role)| (name, &*role.role_config));
        let has_members = |name| {
            !target.instances_of(name).is_empty()
                || target.temporary_replicas.iter().any(|it| it.role == *name)
        };
        let wanted = wanted.filter(|(name, _)| has_members(name));

        let names: BTreeSet<&RoleName> = (target.blueprint.roles.keys())
            .chain(model.instances.values().map(|it| &it.placement.role))
            .chain(model.firewalls.keys())
            .chain(in_use().flat_map(|(_, role_config)| role_config.imports.keys()))
            .collect();
        let role_at: HashMap<_, _> = names.iter().copied().zip(0..).collect();
        let graph =
            RoleGraph::new(names.len(), &edges(&role_at, wanted), &edges(&role_at, in_use()));

        let (roles, members, member_at, public_holders) = Default::default();
        let mut input = Self {
            model,
            target,
            graph,
            roles,
            role_at,
            members,
            member_at,
            public_holders,
            awaited_migrations: model.awaited_migrations(target),
            due_jobs: model.due_jobs(target),
            secret_swaps: model.secret_swaps(target),
        };
        let mut existing = model.by_role();
        for name in names {
            let mut existing = existing.remove(name).unwrap_or_default();
            existing.retain(|it| it.phase > Phase::Planned);
            input.add_role(name, &existing);
        }
        input.member_at = input.members.iter().map(|it| &it.placement.id).zip(0..).collect();
        input.link_handovers();
        input
    }

    fn add_role(&mut self, name: &'a RoleName, existing: &[&'a Instance]) {
        let (model, target) = (self.model, self.target);
        let wanted = target.blueprint.roles.get(name);
        let is_stable = wanted.is_some_and(|it| it.is_stable);
        let before = |id| model.instances.get(id).filter(|it| it.phase > Phase::Planned);
        let mut remaining: Vec<_> = target.instances_of(name).iter().collect();
        let ids: HashSet<_> = remaining.iter().map(|it| &it.id).collect();
        let mut departing = existing.to_vec();
        departing.retain(|it| !ids.contains(&it.placement.id));

        // If several leaving members share an index, the ready one counts as being replaced.
        departing.sort_by_key(|it| (it.phase == Phase::Ready, it.has_served));
        let old_at_index: HashMap<_, _> =
            departing.iter().map(|it| (it.placement.index, *it)).collect();
        // Replacements of failed members join first, then other replacements, then new members.
        remaining.sort_by_key(|it| {
            old_at_index.get(&it.index).map_or(2, |it| u8::from(it.failure.is_none()))
        });
        let start = self.members.len();
        let new_at_index: HashMap<_, _> =
            remaining.iter().map(|it| it.index).zip(start..).collect();
        departing.sort_by_key(|it| {
            let new = new_at_index.get(&it.placement.index);
            let is_ready = |&at: &usize| {
                before(&remaining[at - start].id).map(|it| it.phase) == Some(Phase::Ready)
            };
            let sign = if is_stable && new.is_none() { -1 } else { 1 };
            (new.is_some(), !new.is_some_and(is_ready), sign * i64::from(it.placement.index))
        });

        let (staying, has_served) =
            (start..start + remaining.len(), existing.iter().any(|it| it.has_served));
        let temporary: Vec<_> =
            target.temporary_replicas.iter().filter(|it| it.role == *name).collect();
        let leaving = staying.end..staying.end + departing.len() + temporary.len();
        let min_ready = self.min_ready(name, existing);
        let one_at_a_time =
            is_stable && !staying.is_empty() && existing.iter().any(|it| it.phase == Phase::Ready);
        let wanted = wanted.map(|role| (role, role.role_config.id()));
        let mut role = Role {
            name,
            wanted,
            staying,
            leaving,
            kinds: Vec::new(),
            min_ready,
            is_rolling: false,
            one_at_a_time,
            unconfirmed: Vec::new(),
            configs_at_start: existing
                .iter()
                .flat_map(|it| it.configs_in_use())
                .map(|it| &it.role_config)
                .collect(),
        };
        let build = role.wanted.as_ref().map(|it| &*it.0.build);
        let members = target.limits.members.get(name).filter(|_| is_stable);
        for (placement, build) in remaining.into_iter().zip(build.into_iter().cycle()) {
            let before = before(&placement.id);
            let reason = match before {
                Some(before) if before.has_served => Reason::Change,
                _ if members.is_some_and(|it| it.contains(&placement.index)) => Reason::Replace,
                _ if !has_served => Reason::Bootstrap,
                _ if old_at_index.get(&placement.index).is_some_and(|it| it.has_served) => {
                    Reason::Replace
                }
                // The other members were bootstrapped with this index in their lists.
                _ if is_stable
                    && !target.limits.committed.contains_key(name)
                    && (model.instances.contains_key(&placement.id)
                        || old_at_index.contains_key(&placement.index)) =>
                {
                    Reason::Bootstrap
                }
                _ => Reason::Join,
            };
            if !departing.is_empty() && before.is_some_and(|it| !it.unconfirmed.is_empty()) {
                role.unconfirmed.push(self.members.len());
            }
            self.add_member(&mut role, placement, before, build, reason);
        }
        for old in departing {
            let new = new_at_index.get(&old.placement.index).copied();
            let reason = match target.purpose {
                Purpose::Teardown => Reason::Teardown,
                _ if target.is_suspended(&old.placement.id) => Reason::Change,
                _ if new.is_some() => Reason::Replace,
                // There is no cluster left to retire from.
                _ if old.placement.is_stable && role.staying.is_empty() => Reason::Teardown,
                _ => Reason::Retire,
            };
            let at = self.members.len();
            // The address of a shared host leads to all its instances, so it is never passed on.
            let exposure = old.exposure.as_ref().filter(|_| !old.placement.shares_host);
            self.public_holders.extend(exposure.map(|it| (it.value, at)));
            let build = model.build_of(old);
            self.add_member(&mut role, &old.placement, Some(old), build, reason);
            if let Some(new) = new.filter(|_| std::ptr::eq(old_at_index[&old.placement.index], old))
            {
                (self.members[at].partner, self.members[new].partner) = (Some(new), Some(at));
                role.is_rolling |= old.phase == Phase::Ready;
            }
        }
        for (placement, build) in temporary.into_iter().zip(build.into_iter().cycle()) {
            self.add_member(&mut role, placement, None, build, Reason::Join);
        }
        self.roles.push(role);
    }

    fn add_member(
        &mut self,
        role: &mut Role<'a>,
        placement: &'a Placement,
        before: Option<&'a Instance>,
        build: &'a Build,
        reason: Reason,
    ) {
        let (site, stays) = (&placement.site, role.staying.contains(&self.members.len()));
        let is_same =
            |it: &Kind| std::ptr::eq(it.build, build) && it.site == site && it.stays == stays;
        let kind = role.kinds.iter().position(is_same).unwrap_or_else(|| {
            role.kinds.push(Kind { build, site, stays });
            role.kinds.len() - 1
        });
        let (role, key) = (self.roles.len(), hash([placement.id.as_str()]));
        let must_restart = self.target.restarts.contains(&placement.id)
            || (stays && before.is_some_and(|it| self.model.has_stale_variables(it)));
        self.members.push(Member {
            is_suspended: self.target.is_suspended(&placement.id),
            must_restart,
            must_rerun: self.target.reruns.contains(&placement.id),
            placement,
            before,
            build,
            role,
            kind,
            stays,
            partner: None,
            holders: Vec::new(),
            promoted_from: None,
            promoted_to: None,
            successor: None,
            reason,
            key,
        });
    }

    fn min_ready(&self, name: &RoleName, existing: &[&Instance]) -> usize {
        let Some(role) = self.target.blueprint.roles.get(name) else { return 0 };
        let ready = existing.iter().filter(|it| it.phase == Phase::Ready).count();
        let wanted = self.target.instances_of(name).len();
        let usual = wanted.min(self.target.limits.committed.get(name).map_or(0, |&it| it as usize));
        // Having no ready member is downtime, regardless of `max_unavailable`.
        ready.min(usual.saturating_sub(role.rollout.max_unavailable.of(wanted)).max(usual.min(1)))
    }

    /// Looks up a current or target configuration of a role by its digest.
    pub fn role_config(&self, role: usize, id: &Digest) -> &'a RoleConfig {
        match &self.roles[role].wanted {
            Some((wanted, digest)) if digest == id => &wanted.role_config,
            _ => &self.model.role_configs[id],
        }
    }

    pub fn swaps_secret(&self, role: usize) -> bool {
        self.secret_swaps.contains(self.roles[role].name)
    }

    /// How long a canary must stay healthy.
    pub fn canary_watch(&self, role: usize) -> Duration {
        let Some((wanted, _)) = &self.roles[role].wanted else { return Duration::ZERO };
        let can_be_checked = !wanted.is_external() && !wanted.build.method.is_immutable();
        // A backup restarts an instance with nothing changed, so there is nothing new to watch.
        let is_backup = self.target.purpose == Purpose::Backup;
        let default =
            if can_be_checked && !is_backup { Rollout::DEFAULT_WATCH } else { Duration::ZERO };
        wanted.rollout.watch.unwrap_or(default)
    }

    /// Whether a staying member is ready at the start with a configuration other than the target's.
    pub fn has_old_config(&self, role: usize) -> bool {
        let Role { wanted, staying, .. } = &self.roles[role];
        let members = self.members[staying.clone()].iter().filter_map(|it| it.before);
        let mut applied =
            members.filter(|it| it.phase == Phase::Ready).filter_map(|it| it.applied.as_ref());
        applied.any(|config| wanted.as_ref().is_some_and(|it| it.1 != config.role_config))
    }

    pub fn sizes(&self, role: usize) -> RolloutSizes {
        let Role { wanted, staying, .. } = &self.roles[role];
        let rollout = wanted.as_ref().map(|it| it.0.rollout).unwrap_or_default();
        let (count, is_stable) = (staying.len(), wanted.as_ref().is_some_and(|it| it.0.is_stable));
        RolloutSizes {
            canaries: rollout.canaries.of(count),
            in_flight: if is_stable { 1 } else { rollout.max_in_flight.of(count) },
            unavailable: if is_stable { 1 } else { rollout.max_unavailable.of(count) },
        }
    }
}

fn edges<'a>(
    role_at: &HashMap<&RoleName, usize>,
    role_configs: impl Iterator<Item = (&'a RoleName, &'a RoleConfig)>,
) -> BTreeSet<Edge> {
    let mut edges = BTreeSet::new();
    for (importer, role_config) in role_configs {
        edges.extend(role_config.imports.iter().map(|(exporter, link)| Edge {
            importer: role_at[importer],
            exporter: role_at[exporter],
            weak: link.weak,
        }));
    }
    edges
}
