//! Rejects import cycles that include an immutable role. Such a role is configured once, by
//! `user_data`, so every instance that it imports must exist before it does.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::blueprint::Blueprint;
use crate::diagnostic::Diagnostic;
use crate::requirement::{Import, Role, Spec};

pub(super) fn check_cycles(spec: &Spec, blueprint: &Blueprint) -> Vec<Diagnostic> {
    let is_immutable = |role: &Role| {
        blueprint.roles.get(&role.slug).is_some_and(|it| it.build.method.is_immutable())
    };
    let mut graph = DiGraph::<(), ()>::new();
    spec.roles().iter().for_each(|_| _ = graph.add_node(()));
    for (at, role) in spec.roles().iter().enumerate() {
        graph.extend_with_edges(role.imports.iter().map(|it| (at as u32, it.role.0 as u32)));
    }
    let mut errors = Vec::new();
    for cycle in kosaraju_scc(&graph) {
        for role in cycle.iter().map(|it| &spec.roles()[it.index()]).filter(|it| is_immutable(it)) {
            let is_cyclic = |it: &&Import| cycle.contains(&NodeIndex::new(it.role.0));
            let Some(import) = role.imports.iter().find(is_cyclic) else { continue };
            let message =
                format!("`{}` has `user_data`, so it cannot be in a cycle of imports", role.slug);
            let help =
                "each replacement would force another, forever; use scripts, Puppet or Ansible";
            errors.push(spec.error("user-data-cycle", import.span, message).and_help(help));
        }
    }
    errors
}
