//! Updates the lists of importers that have no `reload` hook. Each such importer is withdrawn from
//! its own importers, restarts with the new list, and is listed again by a later plan.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Draft, ListCache};
use crate::constraint::{Measure, Sum};
use crate::name::{InstanceId, RoleName};
use crate::plan::{Operation, Plan};
use crate::system::{Instance, Phase};

/// A chain of restarting roles multiplies the steps. Past this limit, the importer keeps its list.
const MAX_STEPS: usize = 20_000;

impl Draft<'_> {
    /// Finishes interrupted restarts first, then drops failed members, then adds restarted ones.
    pub(super) fn restart_next_wave(self) -> Plan {
        let mut cache = ListCache::new();
        let has_failed = |id: &InstanceId| {
            self.model.instances.get(id).is_some_and(|member| member.failure.is_some())
        };
        let (mut interrupted, mut naming_failed, mut missing_member) =
            (Vec::new(), Vec::new(), Vec::new());
        for it in self.members.keys().flat_map(|role| self.members_of(role)) {
            if !self.model.restarts_for_lists(it) || !self.can_touch(it) {
                continue;
            }
            let lists = self.new_lists(it, &mut cache);
            if it.is_left_down_by_withdrawal() {
                interrupted.push(it);
            } else if !it.is_in_service() || lists.is_empty() {
                continue;
            } else if lists.keys().any(|role| self.names(it, role, &mut cache, has_failed)) {
                naming_failed.push(it);
            } else {
                missing_member.push(it);
            }
        }
        let groups = [&interrupted, &naming_failed, &missing_member].into_iter();
        let mut roles =
            groups.flat_map(|it| it.chunk_by(|a, b| a.placement.role == b.placement.role));
        let plan = roles.find_map(|members| {
            let ids: Vec<_> = members.iter().map(|it| it.placement.id.clone()).collect();
            let mut draft = self.clone();
            draft.restart(&self.first_wave(&ids)).map(|()| draft.plan)
        });
        plan.unwrap_or_default()
    }

    /// Returns `None` if the restart would break a guarantee. The draft must then be discarded.
    fn restart(&mut self, wave: &[InstanceId]) -> Option<()> {
        let role = self.model.instances[wave.first()?].placement.role.clone();
        self.unlisted.extend(wave.iter().cloned());
        self.affected.insert(role.clone());
        self.reload_importers();
        self.end_stage();
        // The importers that still name the wave have to restart to drop it.
        while let users @ [first, ..] = &self.users_of(&role, wave)[..] {
            let role_of = |id: &InstanceId| &self.model.instances[id].placement.role;
            let peers = users.iter().filter(|it| role_of(it) == role_of(first));
            let peers = self.first_wave(&Vec::from_iter(peers.cloned()));
            self.restart(&peers).filter(|()| self.plan.steps.len() < MAX_STEPS)?;
        }
        self.reload_importers();
        self.end_stage();

        // The lists are published first, so that a restart which has begun can always end.
        let mut cache = ListCache::new();
        let lists = wave.iter().map(|id| self.new_lists(&self.model.instances[id], &mut cache));
        let lists: Vec<_> = lists.collect();
        let configs = wave.iter().zip(lists).map(|(id, lists)| self.publish_for(id, lists).0);
        let configs: Vec<_> = configs.collect();
        self.end_stage();
        for (id, config) in wave.iter().zip(configs) {
            let (ready, phase) =
                (Operation::Ready { watch: Duration::ZERO }, self.model.instances[id].phase);
            let leaving = [Operation::Drain, Operation::Stop].into_iter().filter(|it| match it {
                Operation::Drain => matches!(phase, Phase::Ready | Phase::Draining),
                _ => phase != Phase::Stopped,
            });
            let joining = [Operation::Configure { config }, Operation::Start, ready];
            leaving.chain(joining).fold(None, |last, operation| {
                Some(self.step_for(id, operation, Vec::from_iter(last)))
            });
            self.unlisted.remove(id);
        }
        self.model.to_mut().mark_restarts(wave.iter());
        self.end_stage();
        Some(())
    }

    /// Returns the importers in service that must drop a member of `wave` before it goes down.
    fn users_of(&self, role: &RoleName, wave: &[InstanceId]) -> Vec<InstanceId> {
        let mut cache = ListCache::new();
        let is_down_next =
            |id: &InstanceId| wave.contains(id) && self.model.instances[id].is_in_service();
        let users = self.members.keys().flat_map(|it| self.members_of(it)).filter(|it| {
            it.is_in_service()
                && self.names(it, role, &mut cache, is_down_next)
                && !self.model.keeps_listing(it, role)
        });
        users.map(|it| it.placement.id.clone()).collect()
    }

    /// Returns as many of the candidates, all of one role, as can restart together.
    fn first_wave(&self, candidates: &[InstanceId]) -> Vec<InstanceId> {
        let (mut wave, mut cache) = (Vec::new(), ListCache::new());
        for it in candidates.iter().map(|id| &self.model.instances[id]) {
            let can_restart = self.model.restarts_for_lists(it)
                && self.can_touch(it)
                && (!it.is_in_service() || self.can_take_down(it, &wave))
                && self.can_start(it, &mut cache);
            wave.extend(can_restart.then(|| it.placement.id.clone()));
        }
        wave
    }

    /// Whether each import that the instance needs would list only members that are in service.
    fn can_start(&self, it: &Instance, cache: &mut ListCache) -> bool {
        let Some(config) = &it.published else { return false };
        let imports = self.model.role_configs[&config.role_config].imports.iter();
        imports.filter(|(role, _)| config.views.contains_key(*role)).all(|(role, link)| {
            let is_unlisted =
                |id: &InstanceId| self.unlisted.contains(id) && !self.model.keeps_listing(it, role);
            let serves =
                |member: &Instance| member.is_in_service() && !is_unlisted(&member.placement.id);
            let is_down = |id: &InstanceId| {
                *id != it.placement.id && !self.model.instances.get(id).is_some_and(serves)
            };
            let has_another = self.members_of(role).any(|member| {
                serves(member) && member.unconfirmed.is_empty() && self.can_use(it, member)
            });
            // A member that is about to restart must leave even the list of a weak import.
            has_another && !self.scope.fixed_lists.contains(role)
                || !self.names(it, role, cache, is_down)
                || link.weak && !self.names(it, role, cache, is_unlisted)
        })
    }

    /// Whether a member's role keeps enough in service without it and the wave so far.
    fn can_take_down(&self, member: &Instance, wave: &[InstanceId]) -> bool {
        let (role, excluded) = (&member.placement.role, &self.scope.excluded);
        let members = self.members_of(role);
        let is_down = |it: &Instance| {
            let is_busy = excluded.contains(&it.placement.id) && it.failure.is_none();
            it.is_left_down_by_withdrawal() || is_busy && it.has_served && !it.is_in_service()
        };
        let serves = |it: &&Instance| it.is_in_service() && !excluded.contains(&it.placement.id);
        let serving = members.clone().filter(serves);
        let ready = serving.clone().count();
        // Every index counts towards the quorum, so a member may stop only while all of them serve.
        let all_serve = || {
            let expected = self.target.limits.members.get(role).into_iter().flatten().copied();
            let served = members.clone().filter(|it| it.has_served).map(|it| it.placement.index);
            let indexes: BTreeSet<_> = serving.clone().map(|it| it.placement.index).collect();
            expected.chain(served).all(|it| indexes.contains(&it))
        };
        let most = match member.placement.is_stable {
            true => all_serve().into(),
            false => self.wave_size(member, ready),
        };
        wave.len() < most.min(ready.saturating_sub(1))
            && !members.clone().any(is_down)
            && self.keeps_constraints(member)
    }

    /// Returns `max_unavailable` minus the members that are already unavailable, but at least 1.
    fn wave_size(&self, member: &Instance, ready: usize) -> usize {
        let (role, constraints) = (&member.placement.role, &self.target.limits.constraints);
        let mut terms =
            constraints.iter().flat_map(|it| it.clauses.iter().flatten()).flat_map(|it| &it.terms);
        let is_constrained = terms.any(|term| term.role.as_ref().is_none_or(|it| it == role));
        let wanted = self.target.blueprint.roles.get(role).filter(|_| !is_constrained);
        let count = self.target.count_of(role);
        let unavailable = wanted.map_or(0, |it| it.rollout.max_unavailable.of(count));
        unavailable.saturating_sub(count.saturating_sub(ready)).max(1)
    }

    /// A clause that the failure has already broken must not get any worse.
    fn keeps_constraints(&self, member: &Instance) -> bool {
        let value = |sum: &Sum, is_down: bool| {
            let terms = sum.terms.iter().map(|term| {
                let is_counted = |it: &&Instance| match term.measure {
                    Measure::Instances => it.is_counted_in(self.target),
                    Measure::Ready => {
                        it.is_in_service() && !(is_down && it.placement.id == member.placement.id)
                    }
                };
                let instances =
                    self.model.instances.values().filter(|it| term.counts(&it.placement));
                term.weight * instances.filter(is_counted).count() as i64
            });
            sum.constant + terms.sum::<i64>()
        };
        self.target.limits.constraints.iter().flat_map(|it| &it.clauses).all(|clause| {
            let best = |is_down| clause.iter().map(|sum| value(sum, is_down)).max();
            best(true) >= best(false).min(Some(0))
        })
    }
}
