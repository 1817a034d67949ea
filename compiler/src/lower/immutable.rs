//! Immutable roles. `user_data` configures an instance only once, so new data needs a new instance.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use petgraph::algo::toposort;
use petgraph::graph::DiGraph;

use crate::blueprint::{Blueprint, RoleBlueprint};
use crate::name::{InstanceId, RoleName};
use crate::system::{Config, Instance, SystemModel};
use crate::target::Placement;

/// Orders the roles so that each immutable role comes after every role that it imports.
pub(super) fn dependency_order(blueprint: &Blueprint) -> Vec<(&RoleName, &RoleBlueprint)> {
    let (immutable, mut roles): (Vec<_>, Vec<_>) =
        blueprint.roles.iter().partition(|it| it.1.build.method.is_immutable());
    let mut graph = DiGraph::<_, ()>::new();
    let nodes: HashMap<_, _> = immutable.iter().map(|&it| (it.0, graph.add_node(it))).collect();
    for (name, role) in &immutable {
        for &exporter in role.role_config.imports.keys().filter_map(|it| nodes.get(it)) {
            graph.add_edge(exporter, nodes[name], ());
        }
    }
    // `resolve` has already rejected cycles.
    roles.extend(
        toposort(&graph, None)
            .map_or(immutable, |order| order.into_iter().map(|it| graph[it]).collect()),
    );
    roles
}

/// The immutable instances whose data is out of date. `placed` must hold every imported role.
pub(super) fn outdated<'a>(
    model: &SystemModel,
    role: &RoleBlueprint,
    instances: &[&'a Instance],
    placed: &BTreeMap<&RoleName, Vec<Placement>>,
) -> HashSet<&'a InstanceId> {
    if !role.build.method.is_immutable() {
        return HashSet::default();
    }
    let (wanted_config, mut known) = (role.role_config.id(), HashMap::default());
    let mut is_current = |config: &'a Config| {
        let is_final = |(role, &generation): (&RoleName, &u64)| {
            let listed = model.members_at(role, generation);
            let wanted = placed.get(role).map_or(&[][..], Vec::as_slice);
            listed.len() == wanted.len() && wanted.iter().all(|it| listed.contains(&it.id))
        };
        config.role_config == wanted_config
            && *known.entry(&config.views).or_insert_with(|| config.views.iter().all(is_final))
    };
    let outdated = instances
        .iter()
        .filter(|it| it.is_outdated || it.published.as_ref().is_some_and(|it| !is_current(it)));
    outdated.map(|it| &it.placement.id).collect()
}
