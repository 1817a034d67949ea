//! Finds the routes between sites, and checks that every import has one.

use std::collections::BTreeMap;

use super::{Baseline, InternetAccess, LowerError, SiteFacts, Sites};
use crate::name::SiteName;
use crate::system::Instance;
use crate::target::{Placement, Route, Source, Target};

/// The routes between sites that do not have the same `reach`.
pub(super) fn between(
    sites: &Sites,
    previous: Option<&Target>,
) -> BTreeMap<SiteName, BTreeMap<SiteName, Route>> {
    let mut routes: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for (from, here) in sites {
        for (to, there) in sites.iter().filter(|(_, there)| there.reach != here.reach) {
            let found = match here.is_remembered || there.is_remembered {
                true => previous.and_then(|it| it.limits.routes.get(from)?.get(to).copied()),
                false => route(here, to, there),
            };
            if let Some(route) = found {
                routes.entry(from.clone()).or_default().insert(to.clone(), route);
            }
        }
    }
    routes
}

pub(super) fn route(from: &SiteFacts, name: &SiteName, to: &SiteFacts) -> Option<Route> {
    let is_private = from.reaches.contains(name);
    let source = match from.internet_access {
        InternetAccess::Machine(address) => Source::Nat(address),
        _ if is_private => Source::Own,
        InternetAccess::Closed => return None,
        InternetAccess::Nat(address) => Source::Nat(address),
        InternetAccess::Global => Source::Own,
        InternetAccess::Floating => Source::FloatingIp,
    };
    match to.internet_access {
        _ if is_private => Some(Route { source, to_floating_ip: false }),
        InternetAccess::Global | InternetAccess::Floating => {
            Some(Route { source, to_floating_ip: to.internet_access == InternetAccess::Floating })
        }
        _ => None,
    }
}

pub(super) fn check(baseline: Baseline, target: &Target) -> Result<(), LowerError> {
    let (roles, limits) = (&target.blueprint.roles, &target.limits);
    for Placement { role: importer, site: from, id, .. } in &target.temporary_replicas {
        let master = target.instances.iter().find(|it| it.promoted_from.as_ref() == Some(id));
        let is_old = |it: &&Instance| master.is_some_and(|new| new.role == it.placement.role);
        let mut old =
            baseline.model.instances.values().filter(is_old).filter(|it| it.may_take_writes());
        if let Some(old) = old.find(|it| !limits.connects(from, &it.placement.site)) {
            let Placement { role, site: to, .. } = old.placement.clone();
            let (importer, from) = (importer.clone(), from.clone());
            return Err(LowerError::NoRoute { importer, role, from, to });
        }
    }
    for (importer, wanted) in roles {
        for role in wanted.role_config.imports.keys() {
            let pairs_from = |from| roles[role].sites.iter().map(move |to| (from, to));
            for (from, to) in wanted.sites.iter().flat_map(pairs_from) {
                let route = limits.route(from, to);
                if route.is_some_and(|it| !(it.to_floating_ip && roles[role].is_public)) {
                    continue;
                }
                let (importer, role, from, to) =
                    (importer.clone(), role.clone(), from.clone(), to.clone());
                return Err(match route {
                    Some(_) => LowerError::PublicMember { importer, role, from, to },
                    None => LowerError::NoRoute { importer, role, from, to },
                });
            }
        }
    }
    baseline.committed.map_or(Ok(()), |committed| check_unchanged(committed, target))
}

/// A route that is in use must not change: no step would correct the data and rules that use it.
fn check_unchanged(committed: &Target, target: &Target) -> Result<(), LowerError> {
    let roles = &committed.blueprint.roles;
    for (importer, role) in roles {
        for (from, routes) in
            role.sites.iter().filter_map(|from| committed.limits.routes.get_key_value(from))
        {
            let mut used = role.role_config.imports.keys().flat_map(|it| &roles[it].sites);
            let has_changed = |to: &&SiteName| {
                routes.get(*to).is_some_and(|&before| target.limits.route(from, to) != Some(before))
            };
            if let Some(to) = used.find(has_changed) {
                let (importer, from, to) = (importer.clone(), from.clone(), to.clone());
                return Err(LowerError::RouteChanged { importer, from, to });
            }
        }
    }
    Ok(())
}
