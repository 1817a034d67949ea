//! A slow and simple reference for the verifier, with which it shares no code. It runs a plan in
//! one order or in every order, and checks the guarantees in each state of the model.

use std::collections::{BTreeSet, HashSet};

use ancor_compiler::blueprint::Link;
use ancor_compiler::constraint::{Clause, Measure};
use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::plan::{Action, Operation, Plan, StepId};
use ancor_compiler::system::{Config, Firewall, Instance, Phase, SystemModel};
use ancor_compiler::target::Target;

mod credentials;

pub struct Oracle<'a> {
    start: SystemModel,
    /// The withdrawn instances, which are left out of every state.
    withdrawn: Vec<(InstanceId, Instance)>,
    target: &'a Target,
    plan: &'a Plan,
    /// The (importer, exporter) pairs that a chain of imports links.
    leads: BTreeSet<(RoleName, RoleName)>,
}

#[derive(Clone)]
struct State {
    model: SystemModel,
    steps: Vec<Stand>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stand {
    Waiting,
    Running,
    Done,
}

pub enum Verdict {
    Safe,
    Fault(String),
    TooManyStates,
}

type Judged = Result<(), String>;

fn require(holds: bool, fault: impl FnOnce() -> String) -> Judged {
    if holds { Ok(()) } else { Err(fault()) }
}

impl<'a> Oracle<'a> {
    pub fn new(model: &SystemModel, target: &'a Target, plan: &'a Plan) -> Self {
        let mut start = model.clone();
        start.adopt(target);
        let withdrawn =
            target.withdrawn.iter().filter_map(|it| start.instances.remove_entry(&it.id)).collect();
        let mut leads = BTreeSet::new();
        let mut add = |instance: &Instance, config: &Config| {
            leads.extend(
                config.views.keys().map(|it| (instance.placement.role.clone(), it.clone())),
            );
        };
        start
            .instances
            .values()
            .for_each(|it| it.configs_in_use().for_each(|config| add(it, config)));
        for step in &plan.steps {
            if let Action::Instance { id, operation: Operation::Configure { config } } =
                &step.action
            {
                add(&start.instances[id], config);
            }
        }
        for _ in 0..leads.len() {
            let pairs = leads.iter().flat_map(|a| leads.iter().map(move |b| (a, b)));
            let further =
                pairs.filter(|(a, b)| a.1 == b.0).map(|(a, b)| (a.0.clone(), b.1.clone()));
            leads.extend(further.collect::<Vec<_>>());
        }
        Self { start, withdrawn, target, plan, leads }
    }

    /// Runs the plan, and returns the final model. Each call of `choose` gets the number of
    /// possible moves, and picks a step to start or end, or returns `None` to simulate a crash.
    pub fn run(
        &self,
        mut choose: impl FnMut(usize) -> Option<usize>,
    ) -> Result<SystemModel, String> {
        let mut state = self.first();
        loop {
            let moves = self.moves(&state);
            let Some(chosen) = Some(moves.len()).filter(|it| *it > 0).and_then(&mut choose) else {
                state.model.instances.extend(self.withdrawn.clone());
                if moves.is_empty() {
                    state.model.prune();
                }
                return Ok(state.model);
            };
            state = self.after(&state, moves[chosen], true)?;
        }
    }

    /// Checks every state of the plan. If `lost` is an edge that was removed from a safe plan, only
    /// the states that its removal makes possible are checked.
    pub fn enumerate(&self, lost: Option<(StepId, StepId)>, most: usize) -> Verdict {
        let mut first = self.first();
        if let Some((earlier, later)) = lost {
            let mut needed = BTreeSet::from_iter(&self.plan.steps[later].after);
            for id in (0..later).rev() {
                needed.extend(
                    self.plan.steps[id]
                        .after
                        .iter()
                        .filter(|_| needed.contains(&id))
                        .collect::<Vec<_>>(),
                );
            }
            if needed.contains(&earlier) {
                return Verdict::Safe;
            }
            for &id in needed.into_iter().flat_map(|id| [id, id]) {
                first = self.after(&first, id, false).unwrap();
            }
        }
        let (mut seen, mut states) = (HashSet::new(), vec![first]);
        while let Some(state) = states.pop() {
            for id in self.moves(&state) {
                let mut steps = state.steps.clone();
                steps[id] = if steps[id] == Stand::Waiting { Stand::Running } else { Stand::Done };
                let is_new = seen.insert(steps);
                // Only constraints depend on the path to a state, so without any, one visit is
                // enough.
                if !is_new && self.target.limits.constraints.is_empty() {
                    continue;
                }
                match self.after(&state, id, is_new) {
                    Err(fault) => return Verdict::Fault(fault),
                    Ok(next) if lost.is_some_and(|it| next.steps[it.0] == Stand::Done) => {}
                    Ok(next) => states.extend(is_new.then_some(next)),
                }
            }
            if seen.len() > most {
                return Verdict::TooManyStates;
            }
        }
        Verdict::Safe
    }

    fn first(&self) -> State {
        State { model: self.start.clone(), steps: vec![Stand::Waiting; self.plan.steps.len()] }
    }

    fn moves(&self, state: &State) -> Vec<StepId> {
        let is_done = |id: &StepId| state.steps[*id] == Stand::Done;
        let can_move = |id: &StepId| !is_done(id) && self.plan.steps[*id].after.iter().all(is_done);
        (0..state.steps.len()).filter(can_move).collect()
    }

    fn after(&self, state: &State, id: StepId, judges: bool) -> Result<State, String> {
        let (mut next, action) = (state.clone(), &self.plan.steps[id].action);
        if state.steps[id] == Stand::Waiting {
            self.judge_beginning(state, id)?;
            next.model.begin(action);
            next.steps[id] = Stand::Running;
        } else {
            next.model.finish(action);
            next.steps[id] = Stand::Done;
        }
        self.judge_constraints(&state.model, &next.model)?;
        if judges {
            self.judge_counts(&next.model)?;
            next.model.instances.values().try_for_each(|it| self.judge_instance(&next, it))?;
        }
        Ok(next)
    }

    /// Checks that a step can begin while the running steps have not ended.
    fn judge_beginning(&self, state: &State, id: StepId) -> Judged {
        use Action::*;
        let placement = |id| &self.start.instances[id].placement;
        let comes_or_goes = |it: &Operation| matches!(it, Operation::Create | Operation::Destroy);
        for (other, step) in self.plan.steps.iter().enumerate().filter(|it| it.0 != id) {
            let (is_earlier, stand) = (other < id, state.steps[other]);
            let is_in_the_way = match (&step.action, &self.plan.steps[id].action) {
                (Instance { id: a, .. }, Instance { id: b, .. }) => a == b && is_earlier,
                (Publish { role: a, .. }, Publish { role: b, .. })
                | (Firewall { role: a, .. }, Firewall { role: b, .. }) => a == b && is_earlier,
                (
                    CreateNetwork { cidr: a, .. } | RemoveNetwork { cidr: a, .. },
                    CreateNetwork { cidr: b, .. } | RemoveNetwork { cidr: b, .. },
                ) => a == b && is_earlier,
                (
                    Publish { role, generation, .. },
                    Instance { operation: Operation::Configure { config }, .. },
                ) => config.views.get(role) == Some(generation),
                (CreateNetwork { site, .. }, Instance { id, operation: Operation::Create })
                | (Instance { id, .. }, RemoveNetwork { site, .. }) => placement(id).site == *site,
                (Firewall { role, .. }, Instance { id, operation })
                | (Instance { id, operation }, Firewall { role, .. }) => {
                    comes_or_goes(operation)
                        && placement(id).role == *role
                        && stand == Stand::Running
                }
                _ => false,
            };
            require(!is_in_the_way || stand == Stand::Done, || {
                format!("{id} begins before {other} ends")
            })?;
        }
        Ok(())
    }

    fn judge_constraints(&self, before: &SystemModel, after: &SystemModel) -> Judged {
        let constraints =
            self.target.limits.constraints.iter().filter(|_| !self.plan.sets_constraints_aside);
        for (text, clause) in
            constraints.flat_map(|it| it.clauses.iter().map(move |clause| (&it.text, clause)))
        {
            let least = if margin(clause, before) >= 0 { 0 } else { margin(clause, &self.start) };
            require(margin(clause, after) >= least, || format!("constraint {text}"))?;
        }
        Ok(())
    }

    fn judge_counts(&self, model: &SystemModel) -> Judged {
        for role in self.target.blueprint.roles.keys() {
            require(ready(model, role).count() >= self.least(role), || format!("too few {role}"))?;
        }
        for (site, &capacity) in &self.target.limits.capacity {
            let count = |model: &SystemModel| {
                model
                    .instances
                    .values()
                    .filter(|it| it.placement.site == *site && it.phase > Phase::Planned)
                    .count()
            };
            require(count(model) <= count(&self.start).max(capacity as usize), || {
                format!("capacity of {site}")
            })?;
        }
        Ok(())
    }

    fn floor(&self, role: &RoleName) -> usize {
        floor(self.target, role, ready(&self.start, role).count())
    }

    fn least(&self, role: &RoleName) -> usize {
        let is_restart = |(at, step): (usize, &ancor_compiler::plan::Step)| {
            let id = step.action.instance().filter(|_| step.action.kind() == "drain");
            id.is_some_and(|id| {
                self.start.instances[id].placement.role == *role && self.comes_back(id, at)
            })
        };
        let (floor, restarts) =
            (self.floor(role), self.plan.steps.iter().enumerate().any(is_restart));
        if self.plan.waivers.allow_downtime(role) {
            0
        } else {
            floor - usize::from(restarts && floor > 1)
        }
    }

    fn steps_of<'s>(
        &'s self,
        id: &'s InstanceId,
        kind: &'s str,
    ) -> impl Iterator<Item = StepId> + 's {
        let is_it = move |it: &Action| it.instance() == Some(id) && it.kind() == kind;
        (0..self.plan.steps.len()).filter(move |&step| is_it(&self.plan.steps[step].action))
    }

    /// Whether an instance that was ready becomes ready again after the step `drain`, or passes its
    /// address to a replacement that does.
    fn comes_back(&self, id: &InstanceId, drain: StepId) -> bool {
        let was_ready = self.start.instances[id].phase == Phase::Ready
            || self.steps_of(id, "ready").any(|it| it < drain);
        let own = &self.start.instances[id].placement;
        let promoted = self
            .target
            .instances
            .iter()
            .filter(|it| (own.is_pooled || own.is_stable) && it.address == own.address);
        was_ready
            && promoted
                .map(|it| &it.id)
                .chain([id])
                .any(|id| self.steps_of(id, "ready").any(|it| it > drain))
    }

    fn judge_instance(&self, state: &State, importer: &Instance) -> Judged {
        let (model, name) = (&state.model, &importer.placement.name);
        let address = |it: &Instance| it.exposure.as_ref().map(|it| it.value);
        let holders = model
            .instances
            .values()
            .filter(|it| address(it).is_some() && address(it) == address(importer));
        require(holders.count() < 2, || format!("{name} shares its public address"))?;

        for config in importer.configs_in_use() {
            let is_old = self.start.instances[&importer.placement.id]
                .configs_in_use()
                .any(|it| it == config);
            for (role, link) in &model.role_configs[&config.role_config].imports {
                let has_lost_access = importer.leaving && importer.failure.is_some();
                for firewall in
                    self.firewalls(state, role, is_old).into_iter().filter(|_| !has_lost_access)
                {
                    let admits = |channel| {
                        firewall.sources(channel).any(|it| it == importer.placement.address)
                    };
                    require(link.channels.iter().all(admits), || format!("{role} refuses {name}"))?;
                }
                let view = model.views.get(role).cloned().unwrap_or_default();
                let members = view.members_at(config.views[role]);
                let size = members.len()
                    + usize::from(
                        *role == importer.placement.role
                            && !members.contains(&importer.placement.id),
                    );
                let is_cyclic =
                    self.leads.contains(&(role.clone(), importer.placement.role.clone()));
                let is_enough = size >= self.least(role) || link.weak || is_cyclic;
                require(is_old || is_enough, || format!("{name} has {size} of {role}"))?;
                for member in members
                    .iter()
                    .filter(|it| **it != importer.placement.id)
                    .filter_map(|it| self.start.instances.get(it))
                {
                    let is_fine = (is_old || self.suits(importer, link, member))
                        && self.may_name(state, importer, link, member, is_cyclic, is_old);
                    require(is_fine, || format!("{name} names {}", member.placement.name))?;
                    let is_accepted = self.is_accepted(model, importer, config, member, is_old);
                    require(is_accepted, || {
                        format!("{name} is refused by {}", member.placement.name)
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Whether `member`, as it is in `model`, accepts the credentials in an importer's `config`.
    fn is_accepted(
        &self,
        model: &SystemModel,
        importer: &Instance,
        config: &Config,
        member: &Instance,
        is_old: bool,
    ) -> bool {
        let role = &member.placement.role;
        let now = model.instances.get(&member.placement.id).into_iter();
        let mut offers = now.flat_map(|it| it.configs_in_use());
        let is_waived = self.plan.waivers.allow_downtime(role)
            && !self.start.builds.values().all(|it| it.options.accepts_several_secrets);
        is_waived
            || is_old && importer.failure.is_some()
            || offers.all(|offer| {
                let was_offered = member.configs_in_use().any(|it| it == offer);
                let [own, theirs] = [config, offer].map(|it| &*model.role_configs[&it.role_config]);
                was_offered && (is_old || member.failure.is_some())
                    || credentials::agree(own, role, theirs)
            })
    }

    /// Returns the firewalls that a role may have in this state. `is_old` means that the importer
    /// was already using its data at the start, so the initial firewall need not admit it.
    fn firewalls(&self, state: &State, role: &RoleName, is_old: bool) -> Vec<Firewall> {
        let at_start =
            self.start.firewalls.get(role).filter(|it| it.settled).map(|it| it.value.clone());
        let mut possible = Vec::from_iter((!is_old).then(|| at_start.unwrap_or_default()));
        for (step, stand) in self.plan.steps.iter().zip(&state.steps) {
            match (&step.action, stand) {
                (Action::Firewall { role: it, .. }, _) if it != role => {}
                (Action::Firewall { firewall, .. }, Stand::Running) => {
                    possible.push(firewall.clone())
                }
                (Action::Firewall { firewall, .. }, Stand::Done) => {
                    possible = vec![firewall.clone()]
                }
                _ => {}
            }
        }
        possible
    }

    fn suits(&self, importer: &Instance, link: &Link, member: &Instance) -> bool {
        let required = self.start.build_of(importer).options.requires.get(&member.placement.role);
        let exports = &self.start.build_of(member).exports;
        link.channels.iter().all(|it| {
            member.placement.ports.contains_key(it)
                && exports[it].tls.is_some() == link.tls.contains(it)
        }) && required.is_none_or(|it| it.is_subset(&self.start.build_of(member).options.provides))
    }

    fn may_name(
        &self,
        state: &State,
        importer: &Instance,
        link: &Link,
        member: &Instance,
        is_cyclic: bool,
        is_old: bool,
    ) -> bool {
        let (id, role) = (&member.placement.id, &member.placement.role);
        let begun =
            |kind| self.steps_of(id, kind).filter(|&it| state.steps[it] != Stand::Waiting).last();
        let has_been_ready = member.phase == Phase::Ready
            || self.steps_of(id, "ready").any(|it| state.steps[it] == Stand::Done);
        if begun("destroy").is_some() {
            false
        } else if state.model.instances[id].phase == Phase::Ready {
            true
        } else if !has_been_ready {
            let is_cold = !ready(&self.start, role).any(|it| self.suits(importer, link, it));
            is_old || ((link.weak || is_cyclic) && (is_cold || importer.phase != Phase::Ready))
        } else if begun("drain").is_some_and(|drain| self.comes_back(id, drain)) {
            let has_no_uptime = self.floor(role) == 0 && self.target.instances_of(role).len() == 1;
            is_cyclic || has_no_uptime || self.plan.waivers.allow_downtime(role)
        } else {
            is_cyclic && importer.leaving
        }
    }
}

fn ready<'m>(model: &'m SystemModel, role: &'m RoleName) -> impl Iterator<Item = &'m Instance> {
    model
        .instances
        .values()
        .filter(move |it| it.placement.role == *role && it.phase == Phase::Ready)
}

pub fn floor(target: &Target, role: &RoleName, ready_at_start: usize) -> usize {
    let wanted = target.instances_of(role).len();
    match wanted.min(target.limits.committed.get(role).copied().unwrap_or(0) as usize) {
        0 => 0,
        count => {
            let unavailable = target.blueprint.roles[role].rollout.max_unavailable.of(wanted);
            count.saturating_sub(unavailable).max(1).min(ready_at_start)
        }
    }
}

fn margin(clause: &Clause, model: &SystemModel) -> i64 {
    margin_among(clause, model.instances.values().map(|it| (&it.placement, it.phase)))
}

pub fn margin_among<'p>(
    clause: &Clause,
    instances: impl Iterator<Item = (&'p ancor_compiler::target::Placement, Phase)> + Clone,
) -> i64 {
    let sums = clause.iter().map(|sum| {
        let terms = sum.terms.iter().map(|term| {
            let counted = instances.clone().filter(|(it, phase)| {
                term.role.as_ref().is_none_or(|role| *role == it.role)
                    && term.site.as_ref().is_none_or(|site| *site == it.site)
                    && if term.measure == Measure::Ready {
                        *phase == Phase::Ready
                    } else {
                        *phase > Phase::Planned
                    }
            });
            term.weight * counted.count() as i64
        });
        sum.constant + terms.sum::<i64>()
    });
    sums.max().unwrap()
}
