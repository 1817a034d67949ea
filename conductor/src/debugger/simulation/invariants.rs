//! Checks the guarantees in one state. This is independent of the verifier, which proves them for
//! all orders at once and therefore cannot show an order that breaks them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ancor_compiler::blueprint::Link;
use ancor_compiler::constraint::{Clause, Measure};
use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::plan::{Action, Operation, Plan};
use ancor_compiler::system::{Config, Instance, Phase, Refusal, SystemModel};
use ancor_compiler::target::Target;

use super::super::conflicts::Conflicts;
use super::super::share_a_resource;
use crate::state::trace::Label;

pub(super) struct Invariants<'a> {
    start: &'a SystemModel,
    target: &'a Target,
    plan: &'a Plan,
    /// The transitive closure of the imports, as pairs of an importer and an exporter.
    reaches: HashSet<(&'a RoleName, &'a RoleName)>,
    /// The minimum number of ready instances of each role.
    floors: BTreeMap<&'a RoleName, usize>,
    /// The exporters whose secret changes in one step, which the plan's waivers allow.
    swaps: BTreeSet<&'a RoleName>,
    /// The violations that existed before the first step, which the plan did not cause.
    excused: BTreeSet<String>,
}

impl<'a> Invariants<'a> {
    /// `start` must already have adopted `target`.
    pub fn new(
        start: &'a SystemModel,
        target: &'a Target,
        plan: &'a Plan,
        conflicts: &Conflicts,
    ) -> Self {
        let roles: Vec<_> = start.by_role().into_keys().collect();
        let mut reaches = HashSet::new();
        for &from in &roles {
            let mut next = vec![from];
            while let Some(role) = next.pop() {
                let imported = roles.iter().copied().filter(|it| conflicts.imports(role, it));
                next.extend(imported.filter(|&it| reaches.insert((from, it))));
            }
        }
        let floors = roles.iter().map(|&role| (role, floor(start, target, plan, role))).collect();
        let mut swaps = start.secret_swaps(target);
        swaps.retain(|it| plan.waivers.allow_downtime(it));
        let mut invariants =
            Self { start, target, plan, reaches, floors, swaps, excused: BTreeSet::new() };
        let broken = start.instances.values().flat_map(|it| invariants.misuses(start, it, None));
        invariants.excused = broken.collect();
        invariants
    }

    /// Returns how far each clause of each constraint is from being false.
    pub fn margins(&self, model: &SystemModel) -> Vec<i64> {
        self.clauses().map(|it| self.margin(it.1, model)).collect()
    }

    /// Returns the guarantee that a step has broken. `margins` are from before the step.
    pub fn check(&self, model: &SystemModel, action: &Action, margins: &[i64]) -> Option<String> {
        let subject = action.instance().map(|id| &self.start.instances[id].placement);
        let role = subject.map(|it| &it.role).or(action.role()).filter(|_| !action.is_barrier())?;
        for importer in model.instances.values() {
            let is_subject = subject.is_some_and(|it| it.id == importer.placement.id);
            let mut misuses =
                self.misuses(model, importer, (!is_subject).then_some(role)).into_iter();
            if let Some(misuse) = misuses.find(|it| !self.excused.contains(it)) {
                return Some(misuse);
            }
        }
        let floor = self.floors.get(role).copied().unwrap_or(0);
        if ready(model, role) < floor {
            return Some(format!("fewer than {floor} of `{role}` are ready"));
        }
        if let Action::Instance { operation: Operation::Expose { address }, .. } = action {
            let holds =
                |it: &&Instance| it.exposure.as_ref().is_some_and(|it| it.value == *address);
            if model.instances.values().filter(holds).count() > 1 {
                return Some(format!("a public address of `{role}` leads to two instances"));
            }
        }
        let mut clauses = self.clauses().zip(margins);
        let broken = clauses.find(|((_, clause), before)| {
            let least = if **before >= 0 { 0 } else { self.margin(clause, self.start) };
            self.margin(clause, model) < least
        });
        broken.map(|((text, _), _)| format!("the constraint `{text}` is broken"))
    }

    /// Describes each unusable member or role in an importer's data. `only` selects one role.
    fn misuses(
        &self,
        model: &SystemModel,
        importer: &Instance,
        only: Option<&RoleName>,
    ) -> Vec<String> {
        let (own, mut found) = (&importer.placement, Vec::new());
        for config in importer.configs_in_use().filter(|_| importer.failure.is_none()) {
            for (role, &generation) in
                config.views.iter().filter(|it| only.is_none_or(|role| role == it.0))
            {
                let link = &model.role_configs[&config.role_config].imports[role];
                let members = model.members_at(role, generation);
                let mut report =
                    |what: String| found.push(format!("{} {what}", Label::slot(importer)));
                if members.is_empty() && !link.weak && *role != own.role {
                    report(format!("has no member of `{role}`"));
                }
                let firewall = model.firewalls.get(role).map(|it| &it.value);
                let admits = |channel| {
                    firewall.is_some_and(|it| it.sources(channel).any(|it| it == own.address))
                };
                if !members.is_empty() && !link.channels.iter().all(admits) {
                    report(format!("uses `{role}`, whose firewall refuses it"));
                }
                for id in members.iter().filter(|it| **it != own.id) {
                    if let Some(state) = self.unusable(model, importer, link, id) {
                        let member = Label::slot(&self.start.instances[id]);
                        report(format!("names {member}, which {state}"));
                    }
                    if let Some(refusal) = self.refusal(model, config, id) {
                        let member = Label::slot(&self.start.instances[id]);
                        report(format!("and {member} disagree about {refusal}"));
                    }
                }
            }
        }
        found
    }

    fn refusal<'m>(
        &self,
        model: &'m SystemModel,
        config: &Config,
        id: &InstanceId,
    ) -> Option<Refusal<'m>> {
        let own =
            Some(&model.role_configs[&config.role_config]).filter(|it| it.has_credentials())?;
        let member = model.instances.get(id).filter(|it| it.failure.is_none())?;
        let role = Some(&member.placement.role).filter(|it| !self.swaps.contains(it))?;
        member
            .configs_in_use()
            .find_map(|it| own.refusal(role, &model.role_configs[&it.role_config]))
    }

    fn unusable(
        &self,
        model: &SystemModel,
        importer: &Instance,
        link: &Link,
        id: &InstanceId,
    ) -> Option<&'static str> {
        let at_start = self.start.instances.get(id).filter(|it| it.failure.is_none())?;
        let Some(member) = model.instances.get(id) else { return Some("is destroyed") };
        let role = &member.placement.role;
        let has_no_uptime = self.floors[role] == 0 && self.target.count_of(role) <= 1;
        let may_be_down = self.reaches.contains(&(role, &importer.placement.role))
            || self.plan.waivers.allow_downtime(role)
            || (has_no_uptime && member.has_served);
        match member.phase {
            Phase::Ready => None,
            _ if may_be_down || (link.weak && at_start.phase != Phase::Ready) => None,
            phase if phase < Phase::Ready => Some("is not ready"),
            _ => Some("has been taken down"),
        }
    }

    fn clauses(&self) -> impl Iterator<Item = (&'a String, &'a Clause)> + use<'a> {
        let plan = self.plan;
        let constraints =
            self.target.limits.constraints.iter().filter(|_| !plan.sets_constraints_aside);
        constraints.flat_map(|it| it.clauses.iter().map(|clause| (&it.text, clause)))
    }

    fn margin(&self, clause: &Clause, model: &SystemModel) -> i64 {
        let is_present = |it: &&Instance| {
            it.phase > Phase::Planned && !self.target.withdrawn.contains(&it.placement)
        };
        let sums = clause.iter().map(|sum| {
            let terms = sum.terms.iter().map(|term| {
                let counted = model.instances.values().filter(is_present).filter(|it| {
                    term.counts(&it.placement)
                        && (term.measure == Measure::Instances || it.phase == Phase::Ready)
                });
                term.weight * counted.count() as i64
            });
            sum.constant + terms.sum::<i64>()
        });
        sums.max().unwrap_or(0)
    }
}

fn ready(model: &SystemModel, role: &RoleName) -> usize {
    let of_role = model.instances.values().filter(|it| it.placement.role == *role);
    of_role.filter(|it| it.phase == Phase::Ready).count()
}

fn floor(start: &SystemModel, target: &Target, plan: &Plan, name: &RoleName) -> usize {
    let role = target.blueprint.roles.get(name).filter(|_| !plan.waivers.allow_downtime(name));
    let Some(role) = role else { return 0 };
    let wanted = target.instances_of(name).len();
    let usual = wanted.min(target.limits.committed.get(name).map_or(0, |&it| it as usize));
    let spared = usual.saturating_sub(role.rollout.max_unavailable.of(wanted)).max(usual.min(1));
    let floor = spared.min(ready(start, name));
    // A member that restarts, or passes on a volume or address, stops before its successor starts.
    let stops_first = plan.steps.iter().any(|step| match &step.action {
        Action::Instance { id, operation: Operation::Stop } => {
            let it = &start.instances[id];
            let hands_over = |next| share_a_resource(&it.placement, next);
            it.placement.role == *name && (!it.leaving || target.instances.iter().any(hands_over))
        }
        _ => false,
    });
    floor - usize::from(stops_first && floor > 1)
}
