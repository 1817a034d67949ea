//! Finds the pairs of steps that conflict, which means that their relative order can matter.
//!
//! Two orders that differ only in steps without a conflict reach the same state and the same
//! problems, so a search tries only one. It does so with stubborn sets (Antti Valmari, 1989).

use std::collections::{BTreeSet, HashSet};

use ancor_compiler::constraint::Measure;
use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::plan::{Action, Operation, Plan, StepId};
use ancor_compiler::system::{Phase, SystemModel};
use ancor_compiler::target::{Placement, Target};

use super::error::DebuggerError;
use crate::Result;
use crate::executor::Status;

/// There is a limit because every pair of steps is compared.
const MAX_STEPS: usize = 5_000;

pub(super) struct Conflicts {
    /// For each step, the conflicting steps that the plan orders neither before nor after it.
    pub races: Vec<Vec<StepId>>,
    /// For each step, a bit set of all the steps that must end before it starts.
    earlier: Vec<Vec<u64>>,
    /// Pairs of an importer and its exporter.
    imports: HashSet<(RoleName, RoleName)>,
    /// Pairs of an observer and an observed role, and of a master and its replicas.
    watches: HashSet<(RoleName, RoleName)>,
    hooks: Hooks,
}

/// What the hooks of a step are assumed to notice about other instances.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hooks {
    /// A real hook can notice anything. Even an idle machine turns a timeout into a refusal.
    Real,
    /// A simulated hook notices only whether an imported member exists, runs and is ready.
    Simulated,
    /// Like `Simulated`, for a verified plan. Order matters only if it can make a step fail.
    Proved,
}

/// Whether a step or a fault can happen next.
pub(super) enum EventState {
    Enabled,
    /// The event cannot happen until this other event has.
    After(usize),
    Never,
}

/// What a step affects.
struct Footprint<'a> {
    action: &'a Action,
    placement: Option<&'a Placement>,
    /// The step's change to the number of ready instances, and to the number of all instances.
    counts: [i8; 2],
    /// Whether the step starts or stops a service, or changes whether the service accepts writes.
    is_switch: bool,
    /// Whether the step changes which credentials its instance may be using.
    changes_credentials: bool,
    /// The indices of the constraints whose counts the step changes.
    constraints: BTreeSet<usize>,
}

impl Conflicts {
    /// `model` must already have adopted `target`.
    pub fn new(model: &SystemModel, target: &Target, plan: &Plan, hooks: Hooks) -> Result<Self> {
        let count = plan.steps.len();
        if count > MAX_STEPS {
            return Err(DebuggerError::TooManySteps { count, limit: MAX_STEPS }.into());
        }
        let mut conflicts = Self {
            races: vec![Vec::new(); count],
            earlier: Vec::with_capacity(count),
            imports: imports(model, target),
            watches: watches(target, hooks),
            hooks,
        };
        let ready = model.instances.iter().filter(|it| it.1.phase == Phase::Ready);
        let mut ready = ready.map(|it| it.0).collect();
        let footprints =
            plan.steps.iter().map(|it| Footprint::of(model, target, &it.action, &mut ready));
        let footprints: Vec<_> = footprints.collect();
        for (id, step) in plan.steps.iter().enumerate() {
            let mut bits = vec![0; count.div_ceil(64)];
            for &before in &step.after {
                let inherited = &conflicts.earlier[before];
                bits.iter_mut().zip(inherited).for_each(|(own, more)| *own |= more);
                bits[before / 64] |= 1 << (before % 64);
            }
            conflicts.earlier.push(bits);
            for other in 0..id {
                let (a, b) = (&footprints[other], &footprints[id]);
                let conflict = || conflicts.is_affected(a, b) || conflicts.is_affected(b, a);
                if !conflicts.precedes(other, id) && conflict() {
                    conflicts.races[id].push(other);
                    conflicts.races[other].push(id);
                }
            }
        }
        Ok(conflicts)
    }

    pub fn precedes(&self, a: StepId, b: StepId) -> bool {
        self.earlier[b][a / 64] >> (a % 64) & 1 == 1
    }

    pub fn imports(&self, importer: &RoleName, exporter: &RoleName) -> bool {
        self.imports.contains(&(importer.clone(), exporter.clone()))
    }

    pub fn depends_on(&self, role: &RoleName, other: &RoleName) -> bool {
        self.imports(role, other) || self.watches.contains(&(role.clone(), other.clone()))
    }

    fn is_affected(&self, a: &Footprint, b: &Footprint) -> bool {
        let checks_guarantees = self.hooks != Hooks::Proved;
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
                    || (checks_guarantees && share_a_count)
                    || (self.notices(a, b) && self.depends_on(&own.role, &other.role))
            }
            (Action::Firewall { role, .. }, _) if checks_guarantees => {
                (*role == other.role && b.counts[1] != 0)
                    || (b.counts[1] == 0 && self.depends_on(&other.role, role))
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
                    || importer.changes_credentials && exporter.changes_credentials
            }
            Hooks::Proved => needs_others(importer.action) && exporter.is_switch,
        }
    }
}

/// Whether a simulated step can fail because another instance is not running.
pub(super) fn needs_others(action: &Action) -> bool {
    use Operation::{CatchUp, Promote, Ready};
    matches!(action, Action::Instance { operation: Ready { .. } | CatchUp | Promote, .. })
}

impl EventState {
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

/// Returns the smallest stubborn set: the events of `enabled` that a search must try next. No other
/// event can conflict with these before one of them has happened.
pub(super) fn stubborn_set(
    enabled: &[usize],
    races: &[Vec<usize>],
    event_state: impl Fn(usize) -> EventState,
) -> Vec<usize> {
    let mut fewest = enabled.to_vec();
    for &first in enabled {
        let (mut seen, mut next, mut found) = (vec![false; races.len()], vec![first], Vec::new());
        while let Some(id) = next.pop().filter(|_| found.len() < fewest.len()) {
            match (std::mem::replace(&mut seen[id], true), event_state(id)) {
                (true, _) | (_, EventState::Never) => {}
                (_, EventState::After(earlier)) => next.push(earlier),
                (_, EventState::Enabled) => {
                    found.push(id);
                    next.extend(&races[id]);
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

/// Returns the imports of every kind, both before and after the change.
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

fn watches(target: &Target, hooks: Hooks) -> HashSet<(RoleName, RoleName)> {
    let pairs = target.blueprint.roles.iter().flat_map(|(name, role)| {
        let observed = role.observes.keys().filter(move |_| hooks == Hooks::Real);
        observed.chain(&role.failover).map(|it| (name.clone(), it.clone()))
    });
    pairs.collect()
}

impl<'a> Footprint<'a> {
    /// `ready` holds the instances that are ready after the preceding steps, and is updated.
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
        let changes_credentials = matches!(
            action,
            Action::Instance { operation: Configure { .. } | Ready { .. } | Stop, .. }
        ) && placement.is_some_and(|it| {
            let wanted = target.blueprint.roles.get(&it.role);
            !target.phases.is_empty() || wanted.is_some_and(|it| it.role_config.tls.is_some())
        });
        Self { action, placement, counts, is_switch, changes_credentials, constraints }
    }
}
