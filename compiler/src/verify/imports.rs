//! Regroups the timeline's uses of data by the role that they import.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::order::Interval;
use super::timeline::{Lifecycle, Timeline, Use};
use crate::blueprint::Link;
use crate::name::{ChannelName, Digest, RoleName, SiteName};
use crate::plan::StepId;

pub(super) struct Imports<'a> {
    importers: HashMap<&'a RoleName, Vec<Importer<'a>>>,
    cycle: HashMap<&'a RoleName, usize>,
    observers: HashMap<&'a RoleName, Vec<Observer<'a>>>,
}

type Observer<'a> = (&'a RoleName, &'a BTreeSet<ChannelName>);

/// An instance that imports a role, with the member lists that it may use.
pub(super) struct Importer<'a> {
    pub life: &'a Lifecycle<'a>,
    /// Oldest first, so generations never decrease.
    pub lists: Vec<List<'a>>,
}

/// An interval during which an instance may use one generation of a role's view.
pub(super) struct List<'a> {
    pub generation: u64,
    pub role_config: &'a Digest,
    pub link: &'a Link,
    pub interval: Interval,
    pub ready_after: Option<StepId>,
    pub was_ready: bool,
}

impl<'a> Imports<'a> {
    pub fn new(timeline: &'a Timeline<'a>) -> Self {
        let mut graph = DiGraph::<&RoleName, ()>::new();
        let mut nodes = HashMap::default();
        let mut edges = HashSet::default();
        let mut importers: HashMap<_, Vec<_>> = HashMap::default();
        for life in &timeline.lives {
            let mut lists: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for used in &life.uses {
                for (role, link) in &timeline.role_configs[&used.config.role_config].imports {
                    let generation = used.config.views.get(role).copied().unwrap_or(0);
                    let Use { interval, ready_after, was_ready, .. } = *used;
                    let role_config = &used.config.role_config;
                    let list =
                        List { generation, role_config, link, interval, ready_after, was_ready };
                    lists.entry(role).or_default().push(list);
                }
            }
            for (role, lists) in lists {
                importers.entry(role).or_default().push(Importer { life, lists });
                edges.insert([&life.placement.role, role]);
            }
        }
        for edge in edges {
            let [from, to] = edge.map(|it| *nodes.entry(it).or_insert_with(|| graph.add_node(it)));
            graph.add_edge(from, to, ());
        }
        let mut cycle = HashMap::default();
        for (number, members) in kosaraju_scc(&graph).into_iter().enumerate() {
            cycle.extend(members.into_iter().map(|node| (graph[node], number)));
        }
        let mut observers: HashMap<_, Vec<_>> = HashMap::default();
        for (observer, role) in &timeline.target.blueprint.roles {
            for (observed, channels) in &role.observes {
                observers.entry(observed).or_default().push((observer, channels));
            }
        }
        Self { importers, cycle, observers }
    }

    pub fn observers_of(&self, role: &RoleName) -> &[Observer<'a>] {
        self.observers.get(role).map_or(&[], Vec::as_slice)
    }

    pub fn importers_of(&self, role: &RoleName) -> &[Importer<'a>] {
        self.importers.get(role).map_or(&[], Vec::as_slice)
    }

    /// Whether `role` imports the importer's own role, directly or indirectly.
    pub fn is_cyclic(&self, user: &Importer, role: &RoleName) -> bool {
        self.cycle.get(&user.life.placement.role) == self.cycle.get(role)
    }
}

/// What an importer requires of a member. Most importers share these, so they serve as a cache key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Needs<'a> {
    channels: &'a BTreeSet<ChannelName>,
    tls: &'a BTreeSet<ChannelName>,
    requires: &'a BTreeMap<RoleName, BTreeSet<String>>,
    site: &'a SiteName,
}

impl<'a> Needs<'a> {
    pub fn of(user: &Importer<'a>, link: &'a Link) -> Self {
        let Lifecycle { build, placement, .. } = user.life;
        Self {
            channels: &link.channels,
            tls: &link.tls,
            requires: &build.options.requires,
            site: &placement.site,
        }
    }

    pub fn are_met(self, timeline: &Timeline, member: &Lifecycle) -> bool {
        let placement = member.placement;
        let mut required = self.requires.get(&placement.role).into_iter().flatten();
        let has_tls =
            |channel| member.build.exports.get(channel).is_some_and(|it| it.tls.is_some());
        self.channels
            .iter()
            .all(|it| placement.ports.contains_key(it) && has_tls(it) == self.tls.contains(it))
            && required.all(|word| member.build.options.provides.contains(word))
            && timeline.target.limits.connects(self.site, &placement.site)
    }
}

/// Counts the members that are ready at the start and meet an importer's requirements.
pub(super) struct ReadyAtStart<'a> {
    timeline: &'a Timeline<'a>,
    members: Vec<&'a Lifecycle<'a>>,
    counts: BTreeMap<Needs<'a>, usize>,
}

impl<'a> ReadyAtStart<'a> {
    pub fn new(timeline: &'a Timeline<'a>, name: &RoleName) -> Self {
        let members = timeline.lives_of(name).filter(|it| it.ready_at_start).collect();
        Self { timeline, members, counts: BTreeMap::new() }
    }

    pub fn count_for(&mut self, user: &Importer<'a>, link: &'a Link) -> usize {
        let needs = Needs::of(user, link);
        let count = || self.members.iter().filter(|it| needs.are_met(self.timeline, it)).count();
        *self.counts.entry(needs).or_insert_with(count)
    }
}
