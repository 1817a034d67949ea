//! A shared host during placement: what it has, what is on it, and what more it can take.

use crate::lower::site::PoolHost;
use crate::requirement::{HostRules, Size};
use crate::target::Ports;

/// The part of a host that one instance uses.
#[derive(Clone, Debug, Default)]
pub(crate) struct Claim {
    /// As [`crate::requirement::Needs::amounts`] gives them.
    pub amounts: [i64; 3],
    pub ports: Vec<Ports>,
    /// Whether the instance needs the host to itself.
    pub is_whole: bool,
}

#[derive(Clone)]
pub(crate) struct Host<'a> {
    pub facts: &'a PoolHost,
    // These two repeat `facts`. Reading that for every candidate would miss the CPU's cache.
    has: [i64; 3],
    is_drained: bool,
    left: [i64; 3],
    pub ports: Vec<Ports>,
    /// The instances and, from other environments, the volumes on the host.
    tenants: u32,
    is_whole: bool,
}

/// Why a host cannot take an instance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shortage {
    Drained,
    Label,
    HasWholeTenant,
    HasTenants,
    /// The index of the resource, what is needed, and what is left.
    Resource(usize, i64, i64),
    Port(Ports),
}

const UNLIMITED: i64 = i64::MAX / 2;

impl<'a> Host<'a> {
    pub fn new(facts: &'a PoolHost) -> Self {
        let room = &facts.room;
        let (left, ports) = (room.left.amounts(UNLIMITED), room.taken_ports.clone());
        let (has, is_drained) = (facts.has.amounts(UNLIMITED), facts.is_drained);
        Self { facts, has, is_drained, left, ports, tenants: room.others, is_whole: false }
    }

    /// Adds an instance. If it takes over from `old`, the two are never on the host together, so
    /// only the larger of each amount counts.
    pub fn add(&mut self, new: &Claim, old: Option<&Claim>) {
        let amounts = additional(new, old);
        self.left = std::array::from_fn(|nth| self.left[nth] - amounts[nth]);
        self.ports.extend(&new.ports);
        self.tenants += u32::from(old.is_none());
        self.is_whole |= new.is_whole;
    }

    pub fn shortage(
        &self,
        rules: &HostRules,
        new: &Claim,
        old: Option<&Claim>,
    ) -> Option<Shortage> {
        let has_neighbours = self.tenants > u32::from(old.is_some());
        if self.is_drained {
            return Some(Shortage::Drained);
        } else if rules.missing_label(&self.facts.labels).is_some() {
            return Some(Shortage::Label);
        } else if has_neighbours && self.is_whole {
            return Some(Shortage::HasWholeTenant);
        } else if has_neighbours && new.is_whole {
            return Some(Shortage::HasTenants);
        }
        let amounts = additional(new, old);
        if let Some(nth) = (0..3).find(|&nth| amounts[nth] > self.left[nth].max(0)) {
            let freed = new.amounts[nth] - amounts[nth];
            return Some(Shortage::Resource(nth, new.amounts[nth], self.left[nth].max(0) + freed));
        }
        let users = |all: &[Ports], port: Ports| all.iter().filter(|it| it.overlaps(port)).count();
        let freed = old.map_or(&[][..], |it| &it.ports);
        let mut ports = new.ports.iter().copied();
        ports.find(|&it| users(&self.ports, it) > users(freed, it)).map(Shortage::Port)
    }

    /// How full the host is. An instance counts as one percent, so that instances without `needs`
    /// are spread too.
    pub fn load(&self) -> u32 {
        let has = self.has;
        let used = |nth: usize| 1000.0 * (has[nth] - self.left[nth]) as f64 / has[nth] as f64;
        let fullest = (0..3).map(used).fold(0.0, f64::max) as u32;
        fullest + 10 * self.tenants + if self.is_whole { 1 << 30 } else { 0 }
    }

    /// Completes a sentence whose subject is the host.
    pub fn describe(&self, rules: &HostRules, shortage: Shortage) -> String {
        match shortage {
            Shortage::Drained => "is drained".into(),
            Shortage::Label => {
                let label = rules.missing_label(&self.facts.labels);
                label.map(|(key, it)| format!("lacks the label `{key}: {it}`")).unwrap_or_default()
            }
            Shortage::HasWholeTenant => "has an instance that needs the host to itself".into(),
            Shortage::HasTenants => "is not empty, and the instance needs a host to itself".into(),
            Shortage::Resource(0, needed, left) => format!("has {left} of {needed} cores left"),
            Shortage::Resource(nth, needed, left) => {
                let (left, resource) = (left >> 20, if nth == 1 { "memory" } else { "disk" });
                format!("has {left}MiB of {} {resource} left", Size(needed as u64))
            }
            Shortage::Port(port) => format!("has port {port}/{} in use", port.protocol()),
        }
    }
}

fn additional(new: &Claim, old: Option<&Claim>) -> [i64; 3] {
    std::array::from_fn(|nth| (new.amounts[nth] - old.map_or(0, |it| it.amounts[nth])).max(0))
}
