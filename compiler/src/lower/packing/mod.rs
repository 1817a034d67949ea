//! Assigns new instances to shared hosts. Instances that exist are never moved to make room.
//!
//! A greedy pass takes about linear time, and places almost any system. Bin packing is NP-hard, so
//! if that pass fails, a search with backtracking follows. It decides every small case.

mod greedy;
mod host;

use std::cmp::Reverse;

use foldhash::HashMap;

pub(super) use self::host::{Claim, Host};
use crate::requirement::HostRules;

/// How many hosts a search may look at, besides one look at every host for every group.
const EFFORT: usize = 2_000_000;

/// A new instance.
pub(super) struct Request<'a> {
    pub claim: Claim,
    pub rules: &'a HostRules,
    /// Identifies the role, together with its replicas. A family's members are kept apart.
    pub family: usize,
    pub zone: Option<&'a String>,
    pub predecessor: Option<Predecessor>,
}

/// The instance that a new one replaces.
pub(super) struct Predecessor {
    pub host: usize,
    pub claim: Claim,
    /// Whether it must leave before the new instance comes to its host, however much room there is.
    pub must_leave_first: bool,
    /// Whether clients know the host's address, so that the new instance should be there too.
    pub is_public: bool,
}

/// New instances that must be on one host. Only a shared volume makes a group of several.
pub(super) struct Group<'a> {
    pub requests: Vec<Request<'a>>,
    /// The only possible host, because it has a volume or a stable member's address.
    pub host: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Choice {
    pub host: usize,
    /// Whether every predecessor on that host leaves first, and not only those that must.
    pub stops_first: bool,
}

#[derive(Clone)]
pub(super) struct Packing<'a> {
    pub hosts: Vec<Host<'a>>,
    /// For each family, how many members it will have on each host.
    pub members: Vec<HashMap<usize, u32>>,
}

/// The group that found no host, and for each host that it could use, what that host lacks.
pub(super) struct NoRoom {
    pub group: usize,
    pub shortages: Vec<(usize, String)>,
}

impl Request<'_> {
    /// The predecessor whose room this instance takes, if it is placed as `choice` says.
    pub fn takes_over(&self, choice: Choice) -> Option<&Claim> {
        let old = self.predecessor.as_ref().filter(|it| it.host == choice.host)?;
        (choice.stops_first || old.must_leave_first).then_some(&old.claim)
    }
}

impl<'a> Packing<'a> {
    /// Returns a choice for each group, and adds the groups to the hosts.
    pub fn place(&mut self, groups: &[Group]) -> Result<Vec<Choice>, NoRoom> {
        let mut order: Vec<_> = (0..groups.len()).collect();
        // The groups with the fewest possible hosts go first.
        order.sort_by_cached_key(|&nth| {
            let Group { requests, host } = &groups[nth];
            let Request { claim, rules, family, predecessor, .. } = &requests[0];
            let keeps_address = predecessor.as_ref().is_some_and(|it| it.is_public);
            let [cpu, memory, disk] = claim.amounts;
            let size = (requests.len(), claim.is_whole, rules.labels.len(), memory, cpu, disk);
            (host.is_none(), !keeps_address, Reverse((size, claim.ports.len())), *family)
        });
        let ordered: Vec<_> = order.iter().map(|&nth| &groups[nth]).collect();
        let start = self.clone();
        let choices = match greedy::place(self, &ordered) {
            Ok(choices) => choices,
            Err(failed) => {
                let no_room = self.explain(order[failed], ordered[failed]);
                let search = |packs| {
                    let mut packing = start.clone();
                    packing.search(&ordered, packs).map(|choices| (packing, choices))
                };
                let found;
                (*self, found) = search(false).or_else(|| search(true)).ok_or(no_room)?;
                found
            }
        };
        let mut numbered: Vec<_> = order.into_iter().zip(choices).collect();
        numbered.sort_unstable();
        Ok(numbered.into_iter().map(|it| it.1).collect())
    }

    /// Tries the choices depth first. With `packs`, it fills one host after another, which finds
    /// more solutions in a large system but keeps fewer members apart.
    fn search(&mut self, groups: &[&Group], packs: bool) -> Option<Vec<Choice>> {
        struct Level<'a> {
            untried: Vec<Choice>,
            chosen: Choice,
            before: Host<'a>,
        }
        let mut path: Vec<Level> = Vec::new();
        let mut effort = EFFORT + (groups.len() * self.hosts.len()).min(10 * EFFORT);
        while let Some(&group) = groups.get(path.len()) {
            effort = effort.checked_sub(self.hosts.len().max(1))?;
            let mut untried: Vec<_> = self.choices(group, self.possible_hosts(group)).collect();
            untried.sort_by_cached_key(|&it| {
                Reverse(((!packs).then(|| self.rank(group, it)), it.stops_first, it.host))
            });
            let chosen = loop {
                if let Some(choice) = untried.pop() {
                    break choice;
                }
                let level = path.pop()?;
                self.hosts[level.chosen.host] = level.before;
                for request in &groups[path.len()].requests {
                    *self.members[request.family].entry(level.chosen.host).or_default() -= 1;
                }
                untried = level.untried;
            };
            let before = self.hosts[chosen.host].clone();
            self.add(groups[path.len()], chosen);
            path.push(Level { untried, chosen, before });
        }
        Some(path.into_iter().map(|it| it.chosen).collect())
    }

    fn possible_hosts(&self, group: &Group) -> std::ops::Range<usize> {
        group.host.map_or(0..self.hosts.len(), |host| host..host + 1)
    }

    /// The ways in which the group fits on these hosts.
    fn choices(
        &self,
        group: &Group,
        hosts: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Choice> {
        let all =
            hosts.flat_map(|host| [false, true].map(|stops_first| Choice { host, stops_first }));
        all.filter(|&choice| {
            let mut predecessors = group.requests.iter().flat_map(|it| &it.predecessor);
            let differs = predecessors.any(|it| it.host == choice.host && !it.must_leave_first);
            (differs || !choice.stops_first) && self.shortage(group, choice).is_none()
        })
    }

    fn shortage(&self, group: &Group, choice: Choice) -> Option<(usize, host::Shortage)> {
        let mut host = std::borrow::Cow::Borrowed(&self.hosts[choice.host]);
        for (nth, request) in group.requests.iter().enumerate() {
            let old = request.takes_over(choice);
            if let Some(shortage) = host.shortage(request.rules, &request.claim, old) {
                return Some((nth, shortage));
            } else if nth + 1 < group.requests.len() {
                host.to_mut().add(&request.claim, old);
            }
        }
        None
    }

    fn add(&mut self, group: &Group, choice: Choice) {
        for request in &group.requests {
            self.hosts[choice.host].add(&request.claim, request.takes_over(choice));
            *self.members[request.family].entry(choice.host).or_default() += 1;
        }
    }

    fn members_on(&self, request: &Request, host: usize) -> u32 {
        self.members[request.family].get(&host).copied().unwrap_or(0)
    }

    /// Orders the choices from best to worst.
    fn rank(&self, group: &Group, choice: Choice) -> impl Ord + use<> {
        let (request, host) = (&group.requests[0], &self.hosts[choice.host]);
        let moves = request.predecessor.as_ref().is_some_and(|it| it.host != choice.host);
        let loses_address = moves && request.predecessor.as_ref().is_some_and(|it| it.is_public);
        let leaves_zone = request.zone.is_some() && host.facts.zone.as_ref() != request.zone;
        let stops_first = group.requests.iter().any(|it| it.takes_over(choice).is_some());
        let members = self.members_on(request, choice.host);
        (loses_address, leaves_zone, members, stops_first, moves, host.load(), choice)
    }

    fn explain(&self, nth: usize, group: &Group) -> NoRoom {
        let describe = |host| {
            let (request, shortage) = self.shortage(group, Choice { host, stops_first: true })?;
            Some((host, self.hosts[host].describe(group.requests[request].rules, shortage)))
        };
        NoRoom { group: nth, shortages: self.possible_hosts(group).filter_map(describe).collect() }
    }
}
