//! Assigns ports to an instance's channels.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Seed;
use crate::name::ChannelName;
use crate::requirement::{Channel, Protocol};
use crate::target::Ports;

/// This range is above the well-known services and below Linux's ephemeral ports.
pub(crate) const AUTOMATIC_PORTS: Range<u32> = 10_000..32_768;

type Assignment = BTreeMap<ChannelName, Ports>;

/// Whether [`assign`] will succeed for these channels with any seed.
pub(crate) fn fit<'a>(channels: impl Iterator<Item = (&'a ChannelName, &'a Channel)>) -> bool {
    place(channels, &BTreeSet::new(), |_| AUTOMATIC_PORTS.start).is_some()
}

/// Keeps the `inherited` ports if they are free, and picks the others at random.
pub(super) fn assign(
    channels: &BTreeMap<ChannelName, Channel>,
    inherited: Option<&Assignment>,
    busy: &BTreeSet<u16>,
    seed: &Seed,
) -> Option<Assignment> {
    let preferred = |name: &ChannelName| match inherited.and_then(|ports| ports.get(name)) {
        Some(ports) if AUTOMATIC_PORTS.contains(&ports.first().into()) => ports.first().into(),
        _ => {
            AUTOMATIC_PORTS.start + seed.pick(&format!("port {name}"), AUTOMATIC_PORTS.len() as u32)
        }
    };
    // Random picks can leave no gap wide enough for a large range. If so, pack the channels.
    place(channels.iter(), busy, preferred)
        .or_else(|| place(channels.iter(), &BTreeSet::new(), |_| AUTOMATIC_PORTS.start))
}

/// Places the channels with fixed numbers, then the others from widest to narrowest. Each gets the
/// first free ports at or after its preferred port.
fn place<'a>(
    channels: impl Iterator<Item = (&'a ChannelName, &'a Channel)>,
    busy: &BTreeSet<u16>,
    preferred: impl Fn(&ChannelName) -> u32,
) -> Option<Assignment> {
    let mut channels: Vec<_> = channels.collect();
    channels.sort_by_key(|(_, channel)| (channel.number.is_none(), Reverse(channel.width())));
    let mut taken: Vec<(Protocol, Range<u32>)> = Vec::new();
    let mut assignment = Assignment::new();
    for (name, channel) in channels {
        let (protocol, width) = (channel.protocol, channel.width());
        let free_from = |mut first: u32| {
            while first + width <= AUTOMATIC_PORTS.end {
                let overlaps = |it: &Range<u32>| it.start < first + width && first < it.end;
                let clash = taken.iter().find(|it| it.0 == protocol && overlaps(&it.1));
                let in_use = busy.range(first as u16..(first + width) as u16).next_back();
                match clash.map(|it| it.1.end).or(in_use.map(|&port| u32::from(port) + 1)) {
                    Some(beyond) => first = beyond,
                    None => return Some(first),
                }
            }
            None
        };
        let first = match channel.number {
            Some(number) => number.into(),
            None => free_from(preferred(name)).or_else(|| free_from(AUTOMATIC_PORTS.start))?,
        };
        taken.push((protocol, first..first + width));
        let (from_port, to_port) = (first as u16, (first + width - 1) as u16);
        let ports = match channel.size {
            None => Ports::Single { port: from_port, protocol },
            Some(_) => Ports::Range { from_port, to_port, protocol },
        };
        assignment.insert(name.clone(), ports);
    }
    Some(assignment)
}
