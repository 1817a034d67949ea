//! Guarantee 4 on shared hosts: in no order of the plan does a host have too little room, a port
//! with two users, or a neighbour beside an instance that needs the whole host.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::Guarantee::Capacity;
use super::Violation;
use super::closure::{Count, States};
use super::data::held;
use super::order::Interval;
use super::timeline::Timeline;
use crate::requirement::Needs;
use crate::target::{HostRoom, Placement};

/// An instance on a host, and the part of the plan during which it is there.
struct Tenant<'a> {
    placement: &'a Placement,
    needs: Needs,
    stay: Interval,
}

pub(super) fn check(timeline: &Timeline, states: &mut States) -> Result<(), Violation> {
    let Timeline { model, target, .. } = timeline;
    let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
    // A promoted replica's room belongs to the new master.
    let replicas = timeline.lives.iter().filter(|it| it.is_promoted);
    let replicas: BTreeMap<_, _> = replicas.map(|it| (&it.placement.id, it)).collect();
    for life in timeline.lives.iter().filter(|it| it.placement.is_pooled && !it.is_promoted) {
        if model.instances.get(&life.placement.id).is_none_or(|it| !it.is_detached) {
            let replica = life.placement.promoted_from.as_ref().and_then(|id| replicas.get(id));
            let stay = Interval { from: held(replica.unwrap_or(&life)).from, ..held(life) };
            let tenant = Tenant { placement: life.placement, needs: life.build.needs, stay };
            hosts.entry(life.placement.address).or_default().push(tenant);
        }
    }
    for placement in target.withdrawn.iter().filter(|it| it.is_pooled) {
        let needs = target.blueprint.roles[&placement.role].build.needs;
        let stay = Interval { from: None, until: None };
        hosts.entry(placement.address).or_default().push(Tenant { placement, needs, stay });
    }
    for (&host, tenants) in &hosts {
        let mut arriving = tenants.iter().filter(|it| it.stay.from.is_some()).peekable();
        if arriving.peek().is_none() {
            continue;
        }
        let room = target.limits.hosts.get(&host);
        for tenant in arriving {
            check_neighbours(timeline, host, room, tenant, tenants)?;
        }
        room.map_or(Ok(()), |room| check_room(states, host, room, tenants))?;
    }
    Ok(())
}

fn check_neighbours(
    timeline: &Timeline,
    host: Ipv4Addr,
    room: Option<&HostRoom>,
    new: &Tenant,
    tenants: &[Tenant],
) -> Result<(), Violation> {
    let Placement { name, ports, shares_host, .. } = new.placement;
    Capacity.require(room.is_some() || !shares_host, || format!("{host} is not offered"))?;
    if let Some(room) = room {
        Capacity.require(*shares_host || room.others == 0, || {
            format!("{name} needs {host} to itself, and another environment uses that host")
        })?;
        for port in ports.values() {
            Capacity.require(room.taken_ports.iter().all(|it| !it.overlaps(*port)), || {
                format!("{name} needs port {port} on {host}, which is taken")
            })?;
        }
    }
    for other in tenants.iter().filter(|it| it.placement.id != new.placement.id) {
        let theirs = other.placement.ports.values();
        let clashes = !(*shares_host && other.placement.shares_host)
            || ports.values().any(|port| theirs.clone().any(|it| it.overlaps(*port)));
        Capacity.require(!clashes || timeline.order.disjoint(new.stay, other.stay), || {
            format!("{name} and {} cannot be on {host} together", other.placement.name)
        })?;
    }
    Ok(())
}

/// A host that is already over its room must not get further over it.
fn check_room(
    states: &mut States,
    host: Ipv4Addr,
    room: &HostRoom,
    tenants: &[Tenant],
) -> Result<(), Violation> {
    for (nth, resource) in ["cpu", "memory", "disk"].into_iter().enumerate() {
        let mut left = Count { start: room.left.amounts(i64::MAX / 2)[nth], ..Count::default() };
        for Tenant { needs, stay, .. } in tenants {
            let amount = needs.amounts(0)[nth];
            match stay.from {
                Some(create) => *left.changes.entry(create).or_default() -= amount,
                None => left.start -= amount,
            }
            stay.until.into_iter().for_each(|it| *left.changes.entry(it).or_default() += amount);
        }
        left.changes.retain(|_, change| *change != 0);
        left.start = left.start.max(0);
        let detail = || format!("{host} can have too little {resource}");
        Capacity.require(states.never_negative(&left), detail)?;
    }
    Ok(())
}
