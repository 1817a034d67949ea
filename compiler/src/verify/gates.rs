//! Guarantee 7: no step takes a healthy member out of service while the members that the proof
//! relies on are unhealthy.
//!
//! The other guarantees are proved about the model, but this one needs the real instances. The
//! verifier lists the instances that each step relies on, and the executor checks them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::timeline::{Lifecycle, Timeline};
use crate::name::{InstanceId, RoleName};
use crate::plan::{Action, Operation, StepId};

#[derive(Clone, Debug, Default)]
pub struct Gates(BTreeMap<StepId, Vec<Gate>>);

/// A health check of one role, which must pass just before a step begins.
#[derive(Clone, Debug)]
pub struct Gate {
    pub effect: Effect,
    pub affects: Arc<[InstanceId]>,
    /// The proof relies on each of these that is ready in the model when the step begins.
    pub counts_on: Arc<[InstanceId]>,
    /// The member of `counts_on` that replaces the affected member.
    pub replacement: Option<InstanceId>,
    /// Whether the role has a quorum, which it could lose if any other member were down.
    pub needs_all: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The step drains, stops or demotes the members, or removes them from an importer's list.
    TakesOut,
    /// The step gives new data from the spec to a member that keeps serving.
    Reloads,
    /// The step destroys a stopped member that a rollback could otherwise restart.
    Destroys,
}

impl Gates {
    pub fn of(&self, step: StepId) -> &[Gate] {
        self.0.get(&step).map_or(&[], Vec::as_slice)
    }

    /// Adds the gates of a part of the plan that begins at the step `first`.
    pub(super) fn add_all(&mut self, part: Gates, first: StepId) {
        self.0.extend(part.0.into_iter().map(|(step, gates)| (first + step, gates)));
    }

    pub(super) fn add(&mut self, step: StepId, gate: Gate) {
        self.0.entry(step).or_default().push(gate);
    }
}

/// The members of a role that still has instances in the target.
struct Members<'a> {
    counted: Arc<[InstanceId]>,
    staying: Arc<[InstanceId]>,
    by_index: HashMap<u32, &'a InstanceId>,
    needs_all: bool,
    /// The members that serve at any time during the plan.
    serving: HashMap<&'a InstanceId, &'a Lifecycle<'a>>,
}

pub(super) fn of(timeline: &Timeline) -> Gates {
    let mut gates = Gates::default();
    if timeline.model.instances.is_empty() {
        return gates;
    }
    let with_members = |&name| Some((name, Members::of(timeline, name)?));
    let roles: HashMap<_, _> = timeline.roles.keys().filter_map(with_members).collect();
    for (name, members) in &roles {
        gate_reloads(timeline, name, members, &mut gates);
    }
    gate_outages(timeline, &roles, &mut gates);
    gate_lists(timeline, &roles, &mut gates);
    gates
}

impl<'a> Members<'a> {
    fn of(timeline: &'a Timeline, name: &'a RoleName) -> Option<Self> {
        let wanted = timeline.target.blueprint.roles.get(name).filter(|it| !it.is_external())?;
        let lives = || timeline.lives_of(name);
        let staying = || lives().filter(|it| it.stays);
        let by_index: HashMap<_, _> =
            staying().map(|it| (it.placement.index, &it.placement.id)).collect();
        // A role that only shrinks does not rely on leaving members, except for a quorum.
        let only_shrinks = staying().all(|it| it.outages.is_empty()) && !wanted.is_stable;
        let counted = lives().filter(|it| it.stays || !only_shrinks);
        let serving = lives().filter(|it| it.stays || it.ready_at_start);
        (!by_index.is_empty()).then(|| Self {
            counted: counted.map(|it| it.placement.id.clone()).collect(),
            staying: staying().map(|it| it.placement.id.clone()).collect(),
            by_index,
            needs_all: wanted.is_stable,
            serving: serving.map(|it| (&it.placement.id, it)).collect(),
        })
    }

    fn gate(&self, effect: Effect, affected: &[&Lifecycle]) -> Gate {
        let replacement = affected.first().and_then(|it| self.by_index.get(&it.placement.index));
        Gate {
            effect,
            affects: affected.iter().map(|it| it.placement.id.clone()).collect(),
            counts_on: if effect == Effect::Destroys { &self.staying } else { &self.counted }
                .clone(),
            replacement: replacement.copied().cloned(),
            needs_all: self.needs_all && effect == Effect::TakesOut,
        }
    }
}

/// The first member to reload (the canary) relies on the others, and the others rely on the canary.
fn gate_reloads(timeline: &Timeline, name: &RoleName, members: &Members, gates: &mut Gates) {
    let reloads = timeline.lives_of(name).flat_map(|life| {
        let reconfigured =
            life.uses.windows(2).filter(|it| it[0].config.role_config != it[1].config.role_config);
        reconfigured
            .filter(|it| it[1].was_ready)
            .filter_map(move |it| Some((it[1].interval.from?, life)))
    });
    let mut canary: Option<Arc<[InstanceId]>> = None;
    for (step, life) in BTreeMap::from_iter(reloads) {
        let gate = members.gate(Effect::Reloads, &[life]);
        let counts_on = canary.clone().unwrap_or(gate.counts_on.clone());
        canary.get_or_insert(gate.affects.clone());
        gates.add(step, Gate { counts_on, ..gate });
    }
}

fn gate_outages(timeline: &Timeline, roles: &HashMap<&RoleName, Members>, gates: &mut Gates) {
    let lives: HashMap<_, _> = timeline.lives.iter().map(|it| (&it.placement.id, it)).collect();
    // Delaying a member that hands over its volume or host would only lengthen the downtime.
    let wanted: HashSet<_> =
        timeline.target.instances.iter().flat_map(|it| it.exclusive_resources()).collect();
    for (step, it) in timeline.plan.steps.iter().enumerate() {
        let Action::Instance { id, operation } = &it.action else { continue };
        let Some(&life) = lives.get(id) else { continue };
        // A replica may be destroyed only because its master has the same data.
        if *operation == Operation::Destroy
            && life.ready_at_start
            && !life.is_promoted
            && life.placement.volumes.is_empty()
        {
            let master = timeline.target.blueprint.master_of(&life.placement.role);
            if let Some(master) = master.and_then(|it| roles.get(it)) {
                let gate = master.gate(Effect::Destroys, &[life]);
                gates.add(step, Gate { replacement: None, ..gate });
            }
        }
        let Some(members) = roles.get(&life.placement.role) else { continue };
        match operation {
            Operation::Drain | Operation::Stop => {
                gates.add(step, members.gate(Effect::TakesOut, &[life]))
            }
            Operation::Unexpose { .. } if !life.stays => {
                gates.add(step, members.gate(Effect::TakesOut, &[life]))
            }
            Operation::Destroy
                if life.ready_at_start
                    && !life.placement.exclusive_resources().any(|it| wanted.contains(&it)) =>
            {
                gates.add(step, members.gate(Effect::Destroys, &[life]))
            }
            // The promotion cannot be undone after this, so also gate the replica's leaving here.
            Operation::Demote => {
                let masters = members.staying.iter().map(|id| lives[id]);
                for replica in
                    masters.filter_map(|it| lives.get(it.placement.promoted_from.as_ref()?))
                {
                    let counts_on = [replica.placement.id.clone()].into();
                    let gate = members.gate(Effect::TakesOut, &[life]);
                    gates.add(step, Gate { counts_on, replacement: None, ..gate });
                    if let Some(replicas) = roles.get(&replica.placement.role) {
                        gates.add(step, replicas.gate(Effect::TakesOut, &[replica]));
                    }
                }
            }
            _ => {}
        }
    }
}

/// An importer takes members out of service when it receives a list without them.
fn gate_lists(timeline: &Timeline, roles: &HashMap<&RoleName, Members>, gates: &mut Gates) {
    let mut removals: HashMap<&RoleName, BTreeMap<u64, &[InstanceId]>> = HashMap::default();
    for (role, view) in &timeline.model.views {
        removals.entry(role).or_default().extend(view.0.iter().map(|(at, it)| (*at, &*it.remove)));
    }
    for step in &timeline.plan.steps {
        if let Action::Publish { role, generation, delta } = &step.action {
            removals.entry(role).or_default().insert(*generation, &delta.remove);
        }
    }
    let gate_between = |role: &RoleName, old: u64, new: u64| {
        let members = roles.get(role)?;
        let removed = removals.get(role)?.range(old + 1..=new).flat_map(|it| it.1.iter());
        let lives =
            BTreeSet::from_iter(removed).into_iter().filter_map(|id| members.serving.get(id));
        let dropped: Vec<_> =
            lives.copied().filter(|it| it.is_listed(old) && !it.is_listed(new)).collect();
        (!dropped.is_empty()).then(|| members.gate(Effect::TakesOut, &dropped))
    };
    let mut known = HashMap::default();
    for life in &timeline.lives {
        for pair in life.uses.windows(2) {
            let Some(configure) = pair[1].interval.from else { continue };
            // An importer that restarts for the list is gated before it goes down, never after.
            let mut drains = life.outages.iter().filter_map(|it| it.from);
            let step = match pair[1].was_ready {
                true => Some(configure),
                false => drains.rfind(|&it| it < configure),
            };
            let Some(step) = step else { continue };
            for (role, &old) in &pair[0].config.views {
                let Some(&new) = pair[1].config.views.get(role).filter(|new| **new > old) else {
                    continue;
                };
                let gate =
                    known.entry((role, old, new)).or_insert_with(|| gate_between(role, old, new));
                gate.iter().for_each(|it| gates.add(step, it.clone()));
            }
        }
    }
}
