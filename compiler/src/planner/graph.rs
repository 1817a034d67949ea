//! The graph of imports between roles, and its cycles.

use std::collections::BTreeSet;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    pub importer: usize,
    pub exporter: usize,
    pub weak: bool,
}

pub(super) struct RoleGraph {
    /// For each exporter, the edges from its importers, in the target or in data still in use.
    imports_of: Vec<Vec<Edge>>,
    /// The target's strong imports. They decide the order of starting.
    pub starting: Cycles,
    /// Every strong import. They decide the order of stopping.
    pub stopping: Cycles,
    /// Every import. Within one of these cycles, no role can wait for all of its importers.
    pub any: Cycles,
}

/// The strongly connected components of some of the imports. Most are single roles.
pub(super) struct Cycles {
    pub exporters_first: Vec<Vec<usize>>,
    position: Vec<usize>,
}

impl Cycles {
    fn new<'a>(roles: usize, edges: impl Iterator<Item = &'a Edge>) -> Self {
        let mut graph = DiGraph::<(), ()>::new();
        let nodes: Vec<_> = (0..roles).map(|_| graph.add_node(())).collect();
        graph.extend_with_edges(edges.map(|it| (nodes[it.importer], nodes[it.exporter])));
        // Kosaraju's rather than Tarjan's, because petgraph's Tarjan recurses once per role.
        let exporters_first: Vec<Vec<usize>> = kosaraju_scc(&graph)
            .into_iter()
            .map(|cycle| cycle.into_iter().map(NodeIndex::index).collect())
            .collect();
        let mut position = vec![0; roles];
        for (at, cycle) in exporters_first.iter().enumerate() {
            cycle.iter().for_each(|&role| position[role] = at);
        }
        Self { exporters_first, position }
    }

    /// Returns the roles in the same cycle as `role`.
    pub fn around(&self, role: usize) -> &[usize] {
        &self.exporters_first[self.position[role]]
    }

    pub fn joins(&self, a: usize, b: usize) -> bool {
        self.position[a] == self.position[b]
    }
}

impl RoleGraph {
    pub fn new(roles: usize, wanted: &BTreeSet<Edge>, in_use: &BTreeSet<Edge>) -> Self {
        let mut imports_of = vec![Vec::new(); roles];
        for edge in wanted.union(in_use) {
            imports_of[edge.exporter].push(*edge);
        }
        Self {
            imports_of,
            starting: Cycles::new(roles, wanted.iter().filter(|edge| !edge.weak)),
            stopping: Cycles::new(roles, wanted.union(in_use).filter(|edge| !edge.weak)),
            any: Cycles::new(roles, wanted.union(in_use)),
        }
    }

    pub fn imports_of(&self, role: usize) -> &[Edge] {
        &self.imports_of[role]
    }

    /// Returns every role, grouped by cycle. Within a cycle, strong importers also come first.
    pub fn cycles_importers_first(&self) -> Vec<Vec<usize>> {
        let mut cycles = self.any.exporters_first.clone();
        cycles.reverse();
        for cycle in &mut cycles {
            cycle.sort_by_key(|&role| (std::cmp::Reverse(self.stopping.position[role]), role));
        }
        cycles
    }
}
