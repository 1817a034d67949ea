//! Decides which roles each role imports. In Compose, all services of a network reach each other.

use std::collections::BTreeMap;

use super::mentions::Mention;
use super::ports::Exports;
use super::project::Project;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    Strong,
    /// The importer uses the exporter, but cannot wait for it.
    Weak,
    /// Compose allowed the connection, and nothing shows whether it is used.
    Possible,
}

/// One service's links, by the position of the exporter.
pub(super) type Links = BTreeMap<usize, Link>;

pub(super) fn find(project: &Project, mentions: &[Mention], exports: &[Exports]) -> Vec<Links> {
    let services = &project.services;
    let mut all = vec![Links::new(); services.len()];
    for (from, service) in services.iter().enumerate() {
        for (name, &is_required) in &service.depends_on {
            let Some(to) = project.position(name) else { continue };
            all[from].insert(
                to,
                if is_required && services[to].count > 0 { Link::Strong } else { Link::Weak },
            );
        }
    }
    // Services often share one file of variables, so a name alone does not say which must start first.
    let is_passive = |nth: usize| services[nth].server().is_some_and(|it| it.is_passive);
    let named = || mentions.iter().filter(|it| it.is_host && it.from != it.to);
    for &Mention { from, to, .. } in named() {
        let is_mutual = named().any(|it| (it.from, it.to) == (to, from));
        let is_ordered = !is_passive(from) && (is_passive(to) || !is_mutual);
        let can_wait = is_ordered && services[to].count > 0 && !waits_for(&all, to, from);
        all[from].entry(to).or_insert(if can_wait { Link::Strong } else { Link::Weak });
    }
    for (from, service) in services.iter().enumerate() {
        for (to, other) in services.iter().enumerate().filter(|it| it.0 != from) {
            let is_named = mentions.iter().any(|it| (it.from, it.to) == (from, to));
            let is_reachable =
                exports[to].has_ports() && !service.networks.is_disjoint(&other.networks);
            if is_reachable && (is_named || !is_passive(from)) {
                all[from].entry(to).or_insert(Link::Possible);
            }
        }
    }
    all
}

/// Picks the services that become jobs, and turns the links to them into their `before`.
///
/// Each job lists its own role, so that it runs even if no other service waits for it.
pub(super) fn take_jobs(
    project: &Project,
    exports: &[Exports],
    all: &mut [Links],
) -> BTreeMap<usize, Vec<String>> {
    let (services, mut jobs) = (&project.services, BTreeMap::new());
    // A spec needs a role.
    if services.iter().all(|it| it.is_one_shot) {
        return jobs;
    }
    for (nth, service) in services.iter().enumerate() {
        if service.is_one_shot && service.count == 1 && !exports[nth].has_ports() {
            let importers = all.iter_mut().zip(services);
            let waiting = importers
                .filter_map(|(links, it)| (links.remove(&nth)? == Link::Strong).then_some(it));
            jobs.insert(nth, waiting.chain([service]).map(|it| it.role.clone()).collect());
        }
    }
    jobs
}

/// Whether a chain of strong links leads from one service to another.
fn waits_for(all: &[Links], from: usize, to: usize) -> bool {
    let mut reached = vec![from];
    for nth in 0..all.len() {
        let strong = reached
            .get(nth)
            .into_iter()
            .flat_map(|&it| &all[it])
            .filter(|it| *it.1 == Link::Strong);
        let new: Vec<_> = strong.map(|it| *it.0).filter(|it| !reached.contains(it)).collect();
        reached.extend(new);
    }
    reached.contains(&to)
}
