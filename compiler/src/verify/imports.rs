//! The timeline's uses of data, regrouped by the role that they import.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::order::Stretch;
use super::timeline::{Life, RoleLine, Timeline};
use crate::blueprint::Link;
use crate::name::{ChannelName, RoleName};
use crate::plan::StepId;

pub(super) struct Imports<'a> {
    users: HashMap<&'a RoleName, Vec<User<'a>>>,
    cycle: HashMap<&'a RoleName, usize>,
}

/// One instance's use of one role.
pub(super) struct User<'a> {
    pub life: &'a Life<'a>,
    /// Oldest first, so generations never fall.
    pub lists: Vec<List<'a>>,
}

/// A stretch during which an instance may use one generation of a role's view.
pub(super) struct List<'a> {
    pub generation: u64,
    pub link: &'a Link,
    pub stretch: Stretch,
    pub ready_after: Option<StepId>,
}

impl<'a> Imports<'a> {
    pub fn new(timeline: &'a Timeline<'a>) -> Self {
        let mut graph = DiGraph::<&RoleName, ()>::new();
        let mut nodes = HashMap::new();
        let mut edges = HashSet::new();
        let mut users: HashMap<_, Vec<_>> = HashMap::new();
        for life in &timeline.lives {
            let mut lists: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for used in &life.uses {
                for (role, link) in &timeline.wirings[&used.config.wiring].imports {
                    let generation = used.config.views.get(role).copied().unwrap_or(0);
                    let (stretch, ready_after) = (used.stretch, used.ready_after);
                    lists.entry(role).or_default().push(List {
                        generation,
                        link,
                        stretch,
                        ready_after,
                    });
                }
            }
            for (role, lists) in lists {
                users.entry(role).or_default().push(User { life, lists });
                edges.insert([&life.placement.role, role]);
            }
        }
        for edge in edges {
            let [from, to] = edge.map(|it| *nodes.entry(it).or_insert_with(|| graph.add_node(it)));
            graph.add_edge(from, to, ());
        }
        let mut cycle = HashMap::new();
        for (number, members) in kosaraju_scc(&graph).into_iter().enumerate() {
            cycle.extend(members.into_iter().map(|node| (graph[node], number)));
        }
        Self { users, cycle }
    }

    pub fn users_of(&self, role: &RoleName) -> &[User<'a>] {
        self.users.get(role).map_or(&[], Vec::as_slice)
    }

    /// Whether the imported role leads back to the user's own.
    pub fn is_cyclic(&self, user: &User, role: &RoleName) -> bool {
        self.cycle.get(&user.life.placement.role) == self.cycle.get(role)
    }
}

/// Counts, once for each set of channels, the members that export them and are ready at the start.
pub(super) struct ReadyAtStart<'a> {
    members: Vec<&'a Life<'a>>,
    counts: BTreeMap<&'a BTreeSet<ChannelName>, usize>,
}

impl<'a> ReadyAtStart<'a> {
    pub fn new(timeline: &'a Timeline<'a>, role: &RoleLine) -> Self {
        let members = role.lives.iter().map(|&life| &timeline.lives[life]);
        Self { members: members.filter(|it| it.ready_at_start).collect(), counts: BTreeMap::new() }
    }

    pub fn total(&self) -> usize {
        self.members.len()
    }

    pub fn offering(&mut self, link: &'a Link) -> usize {
        let count = || self.members.iter().filter(|member| offers(member, link)).count();
        *self.counts.entry(&link.channels).or_insert_with(count)
    }
}

pub(super) fn offers(member: &Life, link: &Link) -> bool {
    link.channels.iter().all(|channel| member.placement.ports.contains_key(channel))
}
