//! Which steps it matters to take in one order or the other.
//!
//! Two orders that differ only in steps which nothing links end in the same state and meet the same
//! trouble, so a search takes one of them. It does so with stubborn sets (Antti Valmari, 1989).

use std::collections::{BTreeSet, HashSet};

use ancor_compiler::constraint::Measure;
use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::plan::{Action, Operation, Plan, StepId};
use ancor_compiler::system::{Phase, SystemModel};
use ancor_compiler::target::{Placement, Target};

use super::error::DebuggerError;
use crate::Result;
use crate::executor::Status;

/// Every pair of steps is looked at.
const MOST_STEPS: usize = 5_000;

pub(super) struct Links {
    /// For each step, those that are linked to it and that the plan puts neither before nor after it.
    pub rivals: Vec<Vec<StepId>>,
    /// For each step, a bit for each that must have ended before it.
    earlier: Vec<Vec<u64>>,
    /// Importer and exporter.
    imports: HashSet<(RoleName, RoleName)>,
    /// The same for an observer, and for a master and its replicas.
    ties: HashSet<(RoleName, RoleName)>,
    hooks: Hooks,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hooks {
    /// An importer's may notice anything: even a machine that runs nothing, as a refusal in place of a timeout.
    Real,
    /// They notice only whether a member exists, runs and is ready, and nothing of what they observe.
    Simulated,
    /// The same, in a plan whose guarantees the verifier has proved: an order matters only if it can
    /// decide whether a step fails.
    Proved,
}

/// Where a step, or anything else that can happen once, stands in a search.
pub(super) enum Turn {
    Enabled,
    /// It cannot happen until this has.
    After(usize),
    Never,
}

/// What a step touches.
struct Footprint<'a> {
    action: &'a Action,
    placement: Option<&'a Placement>,
    /// By how much it changes the counts of ready instances, and of instances.
    counts: [i8; 2],
    /// Whether it starts or ends a service, or its writes.
    is_switch: bool,
    /// The constraints that count it.
    constraints: BTreeSet<usize>,
}

impl Links {
    /// `model` has adopted `target`.
    pub fn new(model: &SystemModel, target: &Target, plan: &Plan, hooks: Hooks) -> Result<Self> {
        let count = plan.steps.len();
        if count > MOST_STEPS {
            return Err(DebuggerError::TooManySteps { count, most: MOST_STEPS }.into());
        }
        let mut links = Self {
            rivals: vec![Vec::new(); count],
            earlier: Vec::with_capacity(count),
            imports: imports(model, target),
            ties: ties(target, hooks),
            hooks,
        };
        let ready = model.instances.iter().filter(|it| it.1.phase == Phase::Ready);
        let mut ready = ready.map(|it| it.0).collect();
        let prints =
            plan.steps.iter().map(|it| Footprint::of(model, target, &it.action, &mut ready));
        let prints: Vec<_> = prints.collect();
        for (id, step) in plan.steps.iter().enumerate() {
            let mut bits = vec![0; count.div_ceil(64)];
            for &before in &step.after {
                bits.iter_mut().zip(&links.earlier[before]).for_each(|(own, more)| *own |= more);
                bits[before / 64] |= 1 << (before % 64);
            }
            links.earlier.push(bits);
            for other in 0..id {
                let (a, b) = (&prints[other], &prints[id]);
                if !links.precedes(other, id) && (links.link(a, b) || links.link(b, a)) {
                    links.rivals[id].push(other);
                    links.rivals[other].push(id);
                }
            }
        }
        Ok(links)
    }

    pub fn precedes(&self, a: StepId, b: StepId) -> bool {
        self.earlier[b][a / 64] >> (a % 64) & 1 == 1
    }

    pub fn imports(&self, importer: &RoleName, exporter: &RoleName) -> bool {
        self.imports.contains(&(importer.clone(), exporter.clone()))
    }

    pub fn looks_at(&self, role: &RoleName, other: &RoleName) -> bool {
        self.imports(role, other) || self.ties.contains(&(role.clone(), other.clone()))
    }

    fn link(&self, a: &Footprint, b: &Footprint) -> bool {
        let is_judged = self.hooks != Hooks::Proved;
        let Some(other) = b.placement else {
            return a.action.has_effect()
                && b.action.has_effect()
                && a.action.role() == b.action.role();
        };
        match (a.action, a.placement) {
            (_, Some(own)) => {
                let share_a_count = (own.role == other.role && a.counts[0] * b.counts[0] < 0)
                    || !a.constraints.is_disjoint(&b.constraints);
                own.machine() == other.machine()
                    || super::share_a_resource(own, other)
                    || (own.public_address.is_some() && own.public_address == other.public_address)
                    || (is_judged && share_a_count)
                    || (self.notices(a, b) && self.looks_at(&own.role, &other.role))
            }
            (Action::Firewall { role, .. }, _) if is_judged => {
                (*role == other.role && b.counts[1] != 0)
                    || (b.counts[1] == 0 && self.looks_at(&other.role, role))
            }
            (Action::CreateNetwork { site, .. } | Action::RemoveNetwork { site, .. }, _) => {
                *site == other.site
            }
            _ => false,
        }
    }

    /// Whether an importer's step can tell that an exporter's has happened.
    fn notices(&self, importer: &Footprint, exporter: &Footprint) -> bool {
        match self.hooks {
            Hooks::Real => true,
            Hooks::Simulated => {
                importer.counts[1] <= 0 && (exporter.is_switch || exporter.counts[0] != 0)
            }
            Hooks::Proved => looks_out(importer.action) && exporter.is_switch,
        }
    }
}

/// Whether a simulated step fails if another instance is not running.
pub(super) fn looks_out(action: &Action) -> bool {
    use Operation::{CatchUp, Promote, Ready};
    matches!(action, Action::Instance { operation: Ready { .. } | CatchUp | Promote, .. })
}

impl Turn {
    pub fn of_step(plan: &Plan, status: &[Status], id: StepId) -> Self {
        let mut awaited =
            plan.steps[id].after.iter().filter(|&&it| status[it] != Status::Succeeded);
        match (status[id], awaited.next()) {
            (Status::Waiting(_), None) => Self::Enabled,
            (Status::Waiting(_), Some(&earlier)) => Self::After(earlier),
            _ => Self::Never,
        }
    }
}

/// The fewest of `enabled` that a search must try next. Nothing else can come to matter to one of
/// them before one of them has happened.
pub(super) fn to_try(
    enabled: &[usize],
    rivals: &[Vec<usize>],
    turn: impl Fn(usize) -> Turn,
) -> Vec<usize> {
    let mut fewest = enabled.to_vec();
    for &first in enabled {
        let (mut seen, mut next, mut found) = (vec![false; rivals.len()], vec![first], Vec::new());
        while let Some(id) = next.pop().filter(|_| found.len() < fewest.len()) {
            match (std::mem::replace(&mut seen[id], true), turn(id)) {
                (true, _) | (_, Turn::Never) => {}
                (_, Turn::After(earlier)) => next.push(earlier),
                (_, Turn::Enabled) => {
                    found.push(id);
                    next.extend(&rivals[id]);
                }
            }
        }
        if found.len() < fewest.len() {
            fewest = found;
        }
        if fewest.len() == 1 {
            break;
        }
    }
    fewest
}

/// Of any kind, before the change or after it.
fn imports(model: &SystemModel, target: &Target) -> HashSet<(RoleName, RoleName)> {
    let mut pairs = HashSet::new();
    for (name, role) in &target.blueprint.roles {
        pairs.extend(role.role_config.imports.keys().map(|it| (name.clone(), it.clone())));
    }
    for instance in model.instances.values() {
        let exporters = instance.configs_in_use().flat_map(|it| it.views.keys());
        pairs.extend(exporters.map(|it| (instance.placement.role.clone(), it.clone())));
    }
    pairs
}

fn ties(target: &Target, hooks: Hooks) -> HashSet<(RoleName, RoleName)> {
    let pairs = target.blueprint.roles.iter().flat_map(|(name, role)| {
        let observed = role.observes.keys().filter(move |_| hooks == Hooks::Real);
        observed.chain(&role.failover).map(|it| (name.clone(), it.clone()))
    });
    pairs.collect()
}

impl<'a> Footprint<'a> {
    /// `ready` has those that the steps so far leave ready.
    fn of(
        model: &'a SystemModel,
        target: &Target,
        action: &'a Action,
        ready: &mut HashSet<&'a InstanceId>,
    ) -> Self {
        use Operation::*;
        let placement = action.instance().map(|id| &model.instances[id].placement);
        let (counts, is_switch) = match action {
            Action::Instance { id, operation } => match operation {
                Create => ([0, 1], false),
                Ready { .. } => ([ready.insert(id).into(), 0], false),
                Drain | Resign => ([-i8::from(ready.remove(id)), 0], false),
                Stop | Fence | Detach => ([-i8::from(ready.remove(id)), 0], true),
                Destroy | Release => ([0, -1], true),
                Start | Promote | Demote => ([0, 0], true),
                _ => ([0, 0], false),
            },
            _ => ([0, 0], false),
        };
        let is_promotion = action.kind() == "promote";
        let constraints = target.limits.constraints.iter().enumerate().filter(|(_, it)| {
            it.clauses.iter().flatten().flat_map(|sum| &sum.terms).any(|term| {
                let is_counted = match term.measure {
                    Measure::Ready => counts[0] != 0,
                    Measure::Instances => counts[1] != 0 || is_promotion,
                };
                is_counted && placement.is_some_and(|it| term.counts(it))
            })
        });
        let constraints = constraints.map(|it| it.0).collect();
        Self { action, placement, counts, is_switch, constraints }
    }
}
