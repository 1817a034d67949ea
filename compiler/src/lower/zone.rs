//! Chooses a zone for each index of a role.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::MachineSource;
use super::placement::Placer;
use crate::blueprint::RoleBlueprint;
use crate::name::{RoleName, SiteName};
use crate::system::{Instance, Phase};

impl Placer<'_> {
    /// An index stays in the zone of its data or its instance. A new index goes to the emptiest
    /// zone if the role is spread, and otherwise to the first. Only adding `spread` rebalances
    /// instances. Unless its data is there, a new instance avoids a zone that is unreachable, or in
    /// which creating its predecessor failed.
    pub(super) fn choose_zones(
        &self,
        name: &RoleName,
        role: &RoleBlueprint,
        holders: &BTreeMap<u32, Option<&Instance>>,
        sites: &[&SiteName],
    ) -> Vec<Option<String>> {
        let mut zones = vec![None; sites.len()];
        let rebalances = role.spreads && self.previous_role(name).is_some_and(|it| !it.spreads);
        for site in &role.sites {
            let (names, unreachable) = (&self.zone_names[site], self.unreachable_zones(name, site));
            let here: Vec<_> =
                holders.iter().enumerate().filter(|(at, _)| sites[*at] == site).collect();
            let most =
                if rebalances { here.len().div_ceil(names.len().max(1)) } else { usize::MAX };
            let (mut counts, mut open) = (HashMap::<String, usize>::default(), Vec::new());
            for (at, (&index, holder)) in here {
                let data =
                    self.reusable.of_index(name, role, index).filter(|it| it.1.site == *site);
                let keeps = |it: &&Instance| match &it.placement.zone {
                    _ if it.placement.site != *site => false,
                    _ if self.failed_to_create(it) => false,
                    Some(zone) if unreachable.contains(zone) && !self.can_stay(role, it) => false,
                    Some(zone) if names.contains(&zone) => {
                        counts.get(zone).is_none_or(|&count| count < most)
                    }
                    _ => (!rebalances || names.is_empty()) && self.can_stay(role, it),
                };
                let kept = holder.filter(keeps).map(|it| &it.placement.zone);
                match data.map(|it| &it.1.zone).or(kept) {
                    Some(zone) => zones[at] = zone.clone(),
                    None => open.push((at, holder.filter(|it| self.failed_to_create(it)))),
                }
                zones[at].iter().for_each(|zone| *counts.entry(zone.clone()).or_default() += 1);
            }
            let is_pool = matches!(self.sites[site].machine_source, MachineSource::Pool { .. });
            for (at, failed) in open.into_iter().filter(|_| role.spreads || !is_pool) {
                // After a failure, start from the next zone, so that every zone is tried.
                let failed = failed.and_then(|it| it.placement.zone.as_ref());
                let first = names.iter().position(|it| Some(*it) == failed).map_or(0, |it| it + 1);
                let emptiest =
                    names.iter().cycle().skip(first).take(names.len()).min_by_key(|zone| {
                        let count = counts.get(**zone).filter(|_| role.spreads);
                        (Some(**zone) == failed, unreachable.contains(*zone), count)
                    });
                zones[at] = emptiest.map(|zone| zone.to_string());
                zones[at].iter().for_each(|zone| *counts.entry(zone.clone()).or_default() += 1);
            }
        }
        zones
    }

    /// Whether an instance is being replaced because its cloud failed to create it, perhaps in a
    /// zone that is down or full. A stable instance cannot change zones, so it never counts.
    fn failed_to_create(&self, it: &Instance) -> bool {
        let boots_late = self.baseline.model.build_of(it).method.is_immutable();
        let is_created = it.phase >= if boots_late { Phase::Started } else { Phase::Created };
        let is_movable = it.placement.flavor.is_some() && !it.placement.is_stable;
        is_movable && it.error.is_some() && !is_created && self.is_replaced(&it.placement.id)
    }

    /// The zones of a site in which the role has instances, and none of them answers.
    fn unreachable_zones(&self, role: &RoleName, site: &SiteName) -> BTreeSet<&String> {
        let unreachable = &self.baseline.observed.unreachable;
        if unreachable.is_empty() {
            return BTreeSet::new();
        }
        let zones = |answers: bool| {
            let placements = self.baseline.model.instances.values().map(|it| &it.placement);
            let own = placements.filter(|it| (&it.role, &it.site) == (role, site));
            let chosen = own.filter(|it| unreachable.contains(&it.id) != answers);
            BTreeSet::from_iter(chosen.filter_map(|it| it.zone.as_ref()))
        };
        &zones(false) - &zones(true)
    }
}
