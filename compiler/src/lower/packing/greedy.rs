//! Gives each group its best host, without looking at every host for every group.
//!
//! The hosts are kept sorted by load. The members of a role walk through that order together, so
//! the role looks at each host once, and usually at only as many hosts as it has members.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use foldhash::HashMap;

use super::{Choice, Group, Packing, Request};

/// A host's load and its index.
type Key = (u32, usize);
/// The labels and the zone that a request asks for.
type Selector<'a> = (&'a BTreeMap<String, String>, Option<&'a String>);

#[derive(Default)]
struct Orders<'a> {
    /// For each selector, the hosts that match it. Loads are updated only between walks.
    by_selector: HashMap<Selector<'a>, usize>,
    sorted: Vec<BTreeSet<Key>>,
    /// For each host, its load as it is sorted, and the orders that it is in.
    entries: Vec<(u32, Vec<usize>)>,
}

/// How far the requests of one role have come in one order.
#[derive(Default)]
struct Walk {
    last: Option<Key>,
    /// The hosts up to `last` that still had room, by the role's members there and then by load.
    passed: BTreeSet<(u32, Key)>,
}

/// Returns the choices, or else the position of the first group that does not fit.
pub(super) fn place<'a>(
    packing: &mut Packing,
    groups: &[&Group<'a>],
) -> Result<Vec<Choice>, usize> {
    let entries = packing.hosts.iter().map(|it| (it.load(), Vec::new())).collect();
    let (mut orders, mut choices) = (Orders { entries, ..Orders::default() }, Vec::new());
    let are_alike = |a: &&Group, b: &&Group| match (&a.requests[..], &b.requests[..]) {
        ([a], [b]) => {
            (a.family, a.rules, a.claim.amounts) == (b.family, b.rules, b.claim.amounts)
                && (a.claim.is_whole, &a.claim.ports) == (b.claim.is_whole, &b.claim.ports)
        }
        _ => false,
    };
    for run in groups.chunk_by(are_alike) {
        let (first, mut walks) = (choices.len(), HashMap::<usize, Walk>::default());
        for group in run {
            let Request { rules, zone, .. } = &group.requests[0];
            let predecessors = group.requests.iter().flat_map(|it| &it.predecessor);
            let mut hosts: Vec<_> = predecessors.map(|it| it.host).collect();
            match group.host {
                Some(host) => hosts = vec![host],
                None => hosts.extend(zone.map(Some).into_iter().chain([None]).find_map(|zone| {
                    let order = orders.of(packing, (&rules.labels, zone));
                    walks.entry(order).or_default().best(packing, &orders.sorted[order], group)
                })),
            }
            let best =
                packing.choices(group, hosts.into_iter()).min_by_key(|&it| packing.rank(group, it));
            let best = best.ok_or(choices.len())?;
            packing.add(group, best);
            choices.push(best);
        }
        choices[first..].iter().for_each(|it| orders.update(packing, it.host));
    }
    Ok(choices)
}

impl<'a> Orders<'a> {
    fn of(&mut self, packing: &Packing, selector: Selector<'a>) -> usize {
        *self.by_selector.entry(selector).or_insert_with(|| {
            let (labels, zone) = selector;
            let mut sorted = BTreeSet::new();
            for (at, facts) in packing.hosts.iter().map(|it| it.facts).enumerate() {
                let has_labels = labels.iter().all(|(key, it)| facts.labels.get(key) == Some(it));
                if has_labels
                    && !facts.is_drained
                    && zone.is_none_or(|it| facts.zone.as_ref() == Some(it))
                {
                    sorted.insert((self.entries[at].0, at));
                    self.entries[at].1.push(self.sorted.len());
                }
            }
            self.sorted.push(sorted);
            self.sorted.len() - 1
        })
    }

    fn update(&mut self, packing: &Packing, host: usize) {
        let (load, orders) = &mut self.entries[host];
        let old = std::mem::replace(load, packing.hosts[host].load());
        for &order in orders.iter() {
            self.sorted[order].remove(&(old, host));
            self.sorted[order].insert((*load, host));
        }
    }
}

impl Walk {
    /// Finds the host with room that has the fewest members of the role, and then the least load.
    fn best(&mut self, packing: &Packing, order: &BTreeSet<Key>, group: &Group) -> Option<usize> {
        let current = |host: usize| {
            let has_room = packing.shortage(group, Choice { host, stops_first: false }).is_none();
            let members = packing.members_on(&group.requests[0], host);
            has_room.then(|| (members, (packing.hosts[host].load(), host)))
        };
        loop {
            let first = self.passed.first().copied();
            if let Some(outdated) = first.filter(|&it| current(it.1.1) != Some(it)) {
                self.passed.remove(&outdated);
                self.passed.extend(current(outdated.1.1));
                continue;
            }
            let after = self.last.map_or(Bound::Unbounded, Bound::Excluded);
            match (first, order.range((after, Bound::Unbounded)).next()) {
                (Some((0, _)), _) | (_, None) => return first.map(|it| it.1.1),
                (_, Some(&next)) => {
                    self.last = Some(next);
                    self.passed.extend(current(next.1));
                }
            }
        }
    }
}
