//! Guarantee 2: a role's ready count, and every list of it that an importer is given, stay at or
//! above the lesser of its ready count at the start and its count in the target. A restart lowers
//! that floor by one.

use std::collections::HashMap;

use petgraph::algo::dinics;
use petgraph::graph::DiGraph;

use super::imports::{Imports, ReadyAtStart};
use super::order::Order;
use super::timeline::{RoleLine, Timeline};
use super::{Guarantee::Availability, Violation};
use crate::name::RoleName;
use crate::plan::StepId;

pub(super) fn check<'a>(
    timeline: &'a Timeline<'a>,
    order: &Order,
    imports: &'a Imports<'a>,
    name: &RoleName,
    role: &RoleLine,
) -> Result<(), Violation> {
    let members = || role.lives.iter().map(|&life| &timeline.lives[life]);
    let outages = || members().flat_map(|member| &member.outages);
    let rises: Vec<_> = outages().filter_map(|outage| outage.until).collect();
    let falls: Vec<_> = outages().filter_map(|outage| outage.from).collect();
    let restarts = outages().any(|outage| outage.from.is_some() && outage.until.is_some());
    let wanted = members().filter(|member| member.stays).count();
    let floor = |ready: usize, may_empty: bool| {
        let usual = ready.min(wanted);
        let lowered = usual.saturating_sub(restarts.into());
        if may_empty { lowered } else { lowered.max(usual.min(1)) }
    };

    let mut ready = ReadyAtStart::new(timeline, role);
    let least = floor(ready.total(), timeline.plan.waivers.allow_downtime(name));
    if ready.total() < least + falls.len() {
        let lowest = (ready.total() + covered(order, &rises, &falls)).saturating_sub(falls.len());
        let detail = || format!("`{name}` can fall to {lowest} ready, below {least}");
        Availability.require(lowest >= least, detail)?;
    }

    for user in imports.users_of(name) {
        for list in user.lists.iter().filter(|list| list.stretch.from.is_some()) {
            let unlisted_self =
                user.life.placement.role == *name && !user.life.is_listed(list.generation);
            let size = role.generations.get(&list.generation).map_or(0, |it| it.0);
            let size = size + usize::from(unlisted_self);
            let least = floor(ready.offering(list.link), false).max((!list.link.weak).into());
            Availability.require(size >= least, || {
                format!("{} is given {size} of `{name}`, below {least}", user.life.placement.name)
            })?;
        }
    }
    Ok(())
}

/// How many `falls` can each be paired with a rise of its own that is over before it starts.
///
/// The states of a run are the down-closed sets of the order, so the lowest count is a minimum
/// closure. By max-flow min-cut, it is the count at the start less the falls that stay unpaired.
fn covered(order: &Order, rises: &[StepId], falls: &[StepId]) -> usize {
    let Some(&earliest) = rises.iter().min() else { return 0 };
    let mut network = DiGraph::<(), usize>::new();
    let (source, sink) = (network.add_node(()), network.add_node(()));
    let mut nodes = HashMap::new();
    for &fall in falls {
        let node = network.add_node(());
        nodes.insert(fall, node);
        network.add_edge(source, node, 1);
    }
    // Only the ancestors of a fall, back to the first rise, can carry flow.
    let mut queue = falls.to_vec();
    while let Some(step) = queue.pop() {
        for &earlier in order.predecessors(step).iter().filter(|&&it| it >= earliest) {
            let node = *nodes.entry(earlier).or_insert_with(|| {
                queue.push(earlier);
                network.add_node(())
            });
            network.add_edge(nodes[&step], node, falls.len());
        }
    }
    for &node in rises.iter().filter_map(|rise| nodes.get(rise)) {
        network.add_edge(node, sink, 1);
    }
    dinics(&network, source, sink).0
}
