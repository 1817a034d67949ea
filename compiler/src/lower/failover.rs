//! Chooses the replica to promote when a master is replaced.

use std::cmp::Reverse;

use super::machine::Slot;
use super::placement::Placer;
use super::{Intent, LowerError};
use crate::blueprint::RoleBlueprint;
use crate::name::{InstanceId, RoleName, SiteName};
use crate::policy::Remedy;
use crate::system::{Instance, Observed, Phase};
use crate::target::Placement;

impl Placer<'_> {
    /// Returns the new master if the role's master must be replaced and a replica can take over.
    /// Also removes from `existing` the instances that may no longer hold the role's index.
    pub(super) fn successor(
        &mut self,
        name: &RoleName,
        role: &RoleBlueprint,
        existing: &mut Vec<&Instance>,
    ) -> Result<Option<Placement>, LowerError> {
        let model = self.baseline.model;
        let is_unfinished =
            |it: &Instance| it.is_being_promoted() && model.promotion_peer(it).is_some();
        // Replacing or removing either instance of a promotion abandons the promotion permanently.
        existing.retain(|it| {
            let mut ids = it.placement.promoted_from.iter().chain([&it.placement.id]);
            let must_leave = |id: &InstanceId| {
                self.is_replaced(id) || *self.intent == Intent::Remove(id.clone())
            };
            !(it.is_being_promoted() && (it.leaving || ids.any(must_leave)))
        });
        if let Some(new) =
            existing.iter().find(|it| is_unfinished(it) && it.phase < Phase::Destroying)
        {
            return self.resume_promotion(name, role, new).map(Some);
        }
        let is_planned_promotion =
            |it: &mut &Instance| it.phase == Phase::Planned && it.placement.promoted_from.is_some();
        let planned: Vec<_> = existing.extract_if(.., is_planned_promotion).collect();
        // Once a promotion has begun, the new master may have writes that the old one lacks.
        if existing.iter().any(|it| !it.is_demoted && it.phase > Phase::Planned) {
            existing.retain(|it| !it.is_demoted);
        }
        let old = existing.iter().filter(|it| it.may_take_writes()).max_by_key(|it| !it.leaving);
        let Some((replicas, &old)) = role.failover.as_ref().zip(old) else { return Ok(None) };
        let is_repaired =
            self.faults.remedy(&old.placement.id).is_some_and(|it| it < Remedy::Replace);
        let planned = planned
            .into_iter()
            .find(|it| *self.intent != Intent::Rollback && !is_repaired && self.can_stay(role, it));
        if self.can_stay(role, old) && planned.is_none() {
            return Ok(None);
        }
        // A replica follows either a master with TLS or one without, so it cannot bridge the two.
        if role.build.exports.keys().any(|it| model.build_of(old).differs_in_tls(&role.build, it)) {
            return Ok(None);
        }

        let here = Some(&old.placement.site).filter(|site| role.sites.contains(*site));
        let chosen = planned.and_then(|it| it.placement.promoted_from.as_ref());
        let replica =
            match (self.best_replica(role, replicas, old, chosen), here.or(role.sites.first())) {
                (Some(replica), _) => replica,
                (None, Some(site)) if old.phase == Phase::Ready => {
                    self.add_temporary_replica(replicas, site)?
                }
                _ => return Ok(None),
            };
        let volumes = old.placement.volumes.values().chain(replica.volumes.values());
        self.reusable.reserved.extend(volumes.map(|it| it.id.clone()));
        let (index, before) = (old.placement.index, Some(&old.placement));
        let slot = Slot { name, role, index, site: &replica.site, zone: None, before };
        let public_address = self.public_address(slot, replica.address)?;
        Ok(Some(Placement {
            id: self.baseline.seed.derive(&format!("{} promoted", replica.id)).0.as_str().into(),
            role: name.clone(),
            index,
            build: role.build.id(),
            public_address,
            promoted_from: Some(replica.id.clone()),
            ..replica
        }))
    }

    /// A promotion that has begun continues whatever the spec says: the new master has no replica
    /// yet, and may have writes that the old one lacks. It has not served, so its build can change.
    fn resume_promotion(
        &mut self,
        name: &RoleName,
        role: &RoleBlueprint,
        new: &Instance,
    ) -> Result<Placement, LowerError> {
        let (it, has) = (&new.placement, self.baseline.model.build_of(new));
        let fits = role.sites.contains(&it.site)
            && (&has.exports, &has.volumes) == (&role.build.exports, &role.build.volumes);
        if !fits || self.counts[name] > 1 {
            return Err(LowerError::Promoting { role: name.clone(), instance: it.name.clone() });
        }
        let slot =
            Slot { name, role, index: it.index, site: &it.site, zone: None, before: Some(it) };
        let public_address = self.public_address(slot, it.address)?;
        Ok(Placement { build: role.build.id(), public_address, ..it.clone() })
    }

    /// Chooses the replica to promote. A master with a new version or implementation needs a new
    /// machine like any other instance, so in that case only the `chosen` replica qualifies.
    fn best_replica(
        &self,
        role: &RoleBlueprint,
        replicas: &RoleName,
        old: &Instance,
        chosen: Option<&InstanceId>,
    ) -> Option<Placement> {
        let (model, wanted) = (self.baseline.model, &self.blueprint.roles[replicas].build);
        let Observed { unhealthy, positions, .. } = self.baseline.observed;
        let is_unchanged = model.build_of(old).is_compatible_with(&role.build);
        let fits = |it: &&Instance| {
            let Placement { id, role: own, site, .. } = &it.placement;
            own == replicas
                && (it.phase, &it.promoted_to) == (Phase::Ready, &None)
                // A failed master is fenced only in favour of a replica that answers.
                && match old.failure {
                    Some(_) => positions.contains_key(id),
                    None => it.error.is_none() && !unhealthy.contains(id),
                }
                && it.unconfirmed.is_empty()
                && role.sites.contains(site)
                && model.build_of(it).is_compatible_with(wanted)
                && !self.is_replaced(id)
                && (chosen == Some(id) || (is_unchanged && !it.leaving))
        };
        let rank = |replica: &&Instance| {
            let it = &replica.placement;
            (
                Reverse(positions.get(&it.id)),
                chosen != Some(&it.id),
                it.site != old.placement.site,
                it.index,
            )
        };
        model.instances.values().filter(fits).min_by_key(rank).map(|it| it.placement.clone())
    }

    fn add_temporary_replica(
        &mut self,
        replicas: &RoleName,
        site: &SiteName,
    ) -> Result<Placement, LowerError> {
        // Choose an index above all that have, or are about to have, an instance or a volume.
        let (model, role) = (self.baseline.model, &self.blueprint.roles[replicas]);
        let instances = model.instances.values().map(|it| (&it.placement.role, it.placement.index));
        let used = instances.chain(model.volumes.values().map(|it| (&it.role, it.index)));
        let highest = used.filter(|it| it.0 == replicas).map(|it| it.1).max().unwrap_or(0);
        let index = highest.max(self.counts[replicas]) + 1;
        let slot = Slot { name: replicas, role, index, site, zone: None, before: None };
        let placement = self.new_placement(slot, &role.build.id())?;
        self.temporary_replicas.push(placement.clone());
        Ok(placement)
    }
}
