//! Verifies a plan that only updates member lists. Such a plan permanently removes only failed
//! members, and restarts an importer only while its role and its own importers can do without it.
//!
//! Barriers divide the plan into stages. A stage either sends lists to importers that reload, or
//! restarts some members. Every order therefore passes through the same model between two stages.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Guarantee::{Availability, Constraints, NoDanglingUse, WellFormed};
use super::Violation;
use super::gates::{Effect, Gate, Gates};
use super::order::Order;
use crate::constraint::{Measure, Sum};
use crate::name::{InstanceId, RoleName};
use crate::plan::{Action, Operation, Plan, StepId};
use crate::system::{Config, Instance, Phase, SystemModel};
use crate::target::Target;

type List = BTreeSet<InstanceId>;

/// Verifies the plan, and returns the gates: the health checks that the proof relies on.
pub fn prove_list_update(
    model: &SystemModel,
    target: &Target,
    plan: &Plan,
) -> Result<Gates, Violation> {
    if plan.steps.is_empty() {
        return Ok(Gates::default());
    }
    let (order, gates) = (Order::new(plan)?, Gates::default());
    let mut proof = Proof { model: model.clone(), target, plan, order, gates };
    let barriers = (0..plan.steps.len()).filter(|&id| plan.steps[id].action.is_barrier());
    let mut start = 0;
    for end in barriers.chain([plan.steps.len()]) {
        proof.check_stage(start..end)?;
        start = end + 1;
    }
    Ok(proof.gates)
}

struct Proof<'a> {
    /// The model at the start of the current stage, plus the lists that the stage publishes.
    model: SystemModel,
    target: &'a Target,
    plan: &'a Plan,
    order: Order<'a>,
    gates: Gates,
}

impl<'a> Proof<'a> {
    fn check_stage(&mut self, stage: Range<StepId>) -> Result<(), Violation> {
        let (steps, mut published) = (&self.plan.steps, BTreeMap::new());
        let mut operations = BTreeMap::<_, Vec<_>>::new();
        for id in stage.clone() {
            let follows = |role: &RoleName, generation: u64| {
                published.get(&(role, generation)).is_none_or(|&it| self.order.before(it, id))
            };
            let is_in_order = match &steps[id].action {
                action @ Action::Publish { role, generation, .. } => {
                    let last = self.model.views.get(role).map_or(0, |it| it.generation());
                    let is_next = *generation == last + 1 && follows(role, last);
                    published.insert((role, *generation), id);
                    self.model.finish(action);
                    is_next
                }
                Action::Instance { id: instance, operation } => {
                    operations.entry(instance).or_default().push((id, operation));
                    let Operation::Configure { config } = operation else { continue };
                    config.views.iter().all(|(role, generation)| follows(role, *generation))
                }
                _ => false,
            };
            WellFormed
                .require(is_in_order, || format!("step {id} does not follow from the lists"))?;
        }
        let is_enclosed = |id| {
            stage.start.checked_sub(1).is_none_or(|barrier| self.order.before(barrier, id))
                && (stage.end == steps.len() || self.order.before(id, stage.end))
        };
        let has_steps = !stage.is_empty() || stage.end == steps.len();
        WellFormed.require(has_steps && stage.clone().all(is_enclosed), || {
            format!("a step between {} and {} can pass a barrier", stage.start, stage.end)
        })?;

        let starts =
            |steps: &[(StepId, &Operation)]| steps.iter().any(|it| *it.1 == Operation::Start);
        let wave: List =
            operations.iter().filter(|it| starts(it.1)).map(|it| (*it.0).clone()).collect();
        for (id, steps) in &operations {
            let gates = self.check_instance(id, steps, &wave, stage.end)?;
            gates.into_iter().for_each(|(step, gate)| self.gates.add(step, gate));
        }
        self.check_outage(&wave)?;
        for step in steps[stage].iter().filter(|it| it.action.instance().is_some()) {
            self.model.begin(&step.action);
            self.model.finish(&step.action);
        }
        Ok(())
    }

    /// Returns the gates of one instance's steps. `wave` is the instances that the stage restarts.
    fn check_instance(
        &self,
        id: &InstanceId,
        steps: &[(StepId, &Operation)],
        wave: &List,
        stage_end: StepId,
    ) -> Result<Vec<(StepId, Gate)>, Violation> {
        use Operation::{Configure, Drain, Expose, Ready, Start, Stop, Unexpose};
        let too_much = || Violation {
            guarantee: WellFormed,
            detail: format!("step {} does more than update a member list", steps[0].0),
        };
        let it = self.model.instances.get(id).ok_or_else(too_much)?;
        let (build, serves) = (self.model.build_of(it), it.is_in_service());
        let is_address = |step: &&(StepId, &Operation)| match step.1 {
            Unexpose { .. } => wave.is_empty() && it.failure.is_some(),
            Expose { .. } => wave.is_empty() && serves,
            _ => false,
        };
        let (ids, operations): (Vec<_>, Vec<_>) =
            steps.iter().filter(|it| !is_address(it)).copied().unzip();
        let is_down = it.is_left_down_by_withdrawal();
        let (new, is_allowed) = match &operations[..] {
            [] => return Ok(Vec::new()),
            [Configure { config }, Ready { .. }] => {
                (config, serves && wave.is_empty() && !self.model.restarts_for_lists(it))
            }
            [Drain, Stop, Configure { config }, Start, Ready { .. }] => {
                (config, serves || is_down && it.phase == Phase::Draining)
            }
            [Stop, Configure { config }, Start, Ready { .. }] => {
                (config, is_down && it.phase != Phase::Draining)
            }
            [Configure { config }, Start, Ready { .. }] => {
                (config, is_down && it.phase == Phase::Stopped)
            }
            _ => return Err(too_much()),
        };
        let is_chain = ids.windows(2).all(|pair| self.order.before(pair[0], pair[1]));
        let old = it.published.as_ref().filter(|old| old.role_config == new.role_config);
        let is_valid = is_allowed && is_chain && !build.method.is_immutable();
        let old = old.filter(|_| is_valid).ok_or_else(too_much)?;
        // An importer that restarts for a list is gated before it goes down, never after.
        let dropped = self.check_lists(it, old, new, wave.contains(id), stage_end)?;
        let dropped = dropped.iter().filter(|_| serves);
        let mut gates: Vec<_> = dropped.map(|members| (ids[0], self.gate(members))).collect();
        let outage = ids.iter().take(if *operations[0] == Drain { 2 } else { 0 });
        gates.extend(outage.map(|&step| (step, self.gate(&[id.clone()].into()))));
        Ok(gates)
    }

    /// Returns the serving members that each of the importer's lists loses.
    fn check_lists(
        &self,
        importer: &Instance,
        old: &Config,
        new: &Config,
        restarts: bool,
        stage_end: StepId,
    ) -> Result<Vec<List>, Violation> {
        let (name, mut dropped) = (&importer.placement.name, Vec::new());
        WellFormed.require(
            new.generation > old.generation && new.views.keys().eq(old.views.keys()),
            || format!("{name} gets more than a new list"),
        )?;
        let restarts_later = |id: &InstanceId| {
            let drain = Action::Instance { id: id.clone(), operation: Operation::Drain };
            self.plan.steps[stage_end..].iter().any(|it| it.action == drain)
        };
        for (role, &generation) in &new.views {
            let is_new = old.views[role] != generation;
            let is_needed =
                restarts && !self.model.role_configs[&new.role_config].imports[role].weak;
            if !is_new && !is_needed {
                continue;
            }
            let before = self.model.members_at(role, old.views[role]);
            let after = self.model.members_at(role, generation);
            let mut others = after.iter().filter(|id| **id != importer.placement.id);
            NoDanglingUse.require(others.all(|id| self.serves(id)), || {
                format!("{name} is given a member of `{role}` that is not ready")
            })?;
            let lost: List =
                before.difference(&after).filter(|id| self.serves(id)).cloned().collect();
            Availability
                .require(!is_new || !after.is_empty() && lost.iter().all(restarts_later), || {
                    format!("{name} loses a member of `{role}` that is ready")
                })?;
            dropped.extend((!lost.is_empty()).then_some(lost));
        }
        Ok(dropped)
    }

    /// Checks the moment at which every instance in the wave is down.
    fn check_outage(&self, wave: &List) -> Result<(), Violation> {
        let down: Vec<_> = wave
            .iter()
            .map(|id| &self.model.instances[id])
            .filter(|it| it.is_in_service())
            .collect();
        let Some(first) = down.first().map(|it| &it.placement) else { return Ok(()) };
        let (role, instances) = (&first.role, self.model.instances.values());
        WellFormed.require(down.iter().all(|it| it.placement.role == *role), || {
            format!("`{role}` restarts together with another role")
        })?;
        for user in instances.clone().filter(|it| it.is_in_service()) {
            let mut generations = user.configs_in_use().filter_map(|it| it.views.get(role));
            let names_one = generations.any(|&at| {
                let list = self.model.members_at(role, at);
                down.iter().any(|it| list.contains(&it.placement.id))
            });
            NoDanglingUse.require(!names_one || self.model.keeps_listing(user, role), || {
                format!("{} names a member of `{role}` that restarts", user.placement.name)
            })?;
        }

        let members = instances.filter(|it| it.placement.role == *role);
        let serving: Vec<_> = members.clone().filter(|it| it.is_in_service()).collect();
        let count = self.target.count_of(role);
        let rollout = self.target.blueprint.roles.get(role).map(|it| it.rollout);
        let unavailable = rollout.map_or(0, |it| it.max_unavailable.of(count));
        let floor = serving.len().min(count.saturating_sub(unavailable));
        let mut least = floor.saturating_sub(1).max(1);
        if first.is_stable {
            let known = self.target.limits.members.get(role).into_iter().flatten().copied();
            let served = members.filter(|it| it.has_served).map(|it| it.placement.index);
            least = least.max(BTreeSet::from_iter(known.chain(served)).len().saturating_sub(1));
        }
        Availability.require(serving.len() - down.len() >= least, || {
            format!("`{role}` can fall below {least} ready")
        })?;
        self.check_constraints(&down)
    }

    /// A clause that a failure has already broken must not get further from its bound.
    fn check_constraints(&self, down: &[&Instance]) -> Result<(), Violation> {
        let value = |sum: &Sum| {
            let weights = self.model.instances.values().flat_map(|it| {
                let terms = sum.terms.iter().filter(move |term| match term.measure {
                    Measure::Instances => it.is_counted_in(self.target),
                    Measure::Ready => it.is_in_service(),
                });
                terms.filter(|term| term.counts(&it.placement)).map(|term| term.weight)
            });
            sum.constant + weights.sum::<i64>()
        };
        // Members can go down in any order, so one whose outage would raise the sum is ignored.
        let loss = |sum: &Sum| -> i64 {
            let weights = down.iter().map(|it| {
                let terms = sum.terms.iter().filter(|term| term.measure == Measure::Ready);
                terms.filter(|term| term.counts(&it.placement)).map(|term| term.weight).sum::<i64>()
            });
            weights.filter(|weight| *weight > 0 || down.len() == 1).sum()
        };
        for constraint in &self.target.limits.constraints {
            let holds = constraint.clauses.iter().all(|clause| {
                let least = clause.iter().map(value).max().unwrap_or(0).min(0);
                clause.is_empty() || clause.iter().any(|sum| value(sum) - loss(sum) >= least)
            });
            Constraints.require(holds, || format!("a restart can break `{}`", constraint.text))?;
        }
        Ok(())
    }

    /// The gate for a step that takes these members of one role out of service.
    fn gate(&self, affected: &List) -> Gate {
        let first = affected.first().map(|id| &self.model.instances[id].placement);
        let serving = self.model.instances.values().filter(|it| it.is_in_service());
        let peers = serving.filter(|it| first.is_some_and(|first| first.role == it.placement.role));
        Gate {
            effect: Effect::TakesOut,
            affects: affected.iter().cloned().collect(),
            counts_on: peers.map(|it| it.placement.id.clone()).collect(),
            replacement: None,
            needs_all: first.is_some_and(|it| it.is_stable),
        }
    }

    fn serves(&self, id: &InstanceId) -> bool {
        self.model.instances.get(id).is_some_and(Instance::is_in_service)
    }
}
