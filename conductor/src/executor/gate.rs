//! Enforces the guarantee "no harm done" at run time. Just before a step begins, its gates check
//! the health of the members that the step relies on.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ancor_compiler::name::InstanceId;
use ancor_compiler::system::{Instance, Phase, SystemModel};
use ancor_compiler::verify::{Effect, Gate};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all};

use super::Effects;
use crate::runtime::checker::TRIES;
use crate::state::health::{Check, Checks, Health, Verdict};

/// The most members of a role that one step checks, unless the role has a quorum. In a larger role,
/// a step checks the replacement and a sample of the others. The sample differs in each round.
const MAX_CHECKED: usize = 8;
/// A prime above any role's size, so that stepping by it visits every member once.
const STRIDE: usize = 1_000_003;

/// The checks for one step, each with the generation of data that its instance had at the time.
pub(super) type CheckResults = BTreeMap<InstanceId, (Check, u64)>;

pub(super) enum Decision {
    Pass,
    /// The members changed while they were being checked.
    CheckAgain,
    /// These members have failed, so the step must not run.
    Block(Checks),
}

pub(super) struct GateChecker<'a> {
    effects: &'a Effects,
    /// The members that were unhealthy at planning time. The plan does not rely on them.
    known_unhealthy: &'a BTreeSet<InstanceId>,

    /// The checks of the current round. Steps that are due at the same time share them.
    begun: HashMap<InstanceId, Shared<BoxFuture<'static, Check>>>,
    round: usize,
}

impl<'a> GateChecker<'a> {
    pub fn new(effects: &'a Effects, known_unhealthy: &'a BTreeSet<InstanceId>) -> Self {
        Self { effects, known_unhealthy, begun: HashMap::new(), round: 0 }
    }

    /// Prevents later steps from reusing the checks that have begun so far.
    pub fn end_round(&mut self) {
        self.round += usize::from(!self.begun.is_empty());
        self.begun.clear();
    }

    /// Returns the checks that a step must wait for, or `None` if it relies on no member.
    pub fn check(
        &mut self,
        gates: &[Gate],
        model: &SystemModel,
        found: &Checks,
    ) -> Option<BoxFuture<'static, CheckResults>> {
        let (mut counted, mut affected, mut has_known_failure) = (Vec::new(), Vec::new(), false);
        for gate in gates.iter().filter(|it| at_risk(it, model).next().is_some()) {
            counted.extend(self.sample(gate, model));
            if gate.effect != Effect::Destroys {
                affected.extend(at_risk(gate, model).take(MAX_CHECKED));
            }
            has_known_failure |= known_failures(gate, found).next().is_some();
        }
        if counted.is_empty() && !has_known_failure {
            return None;
        }
        let [counted, affected] = [counted, affected].map(|instances| {
            Vec::from_iter(instances.into_iter().map(|it| {
                let (id, generation) = (it.placement.id.clone(), generation(it));
                let begin = || self.effects.checker.check(model, it, TRIES).shared();
                let check = self.begun.entry(id.clone()).or_insert_with(begin).clone();
                check.map(move |check| (id, (check, generation)))
            }))
        });
        let checks = async move {
            let mut results = CheckResults::from_iter(join_all(counted).await);
            // Taking an unhealthy member out of service does no harm, and may repair the role.
            if has_known_failure || results.values().any(|it| it.0.verdict != Verdict::Healthy) {
                results.extend(join_all(affected).await);
            }
            results
        };
        Some(checks.boxed())
    }

    /// `found` holds the members that have already failed in this run. `is_busy` says whether a
    /// step is running on a member, in which case a failed check may be temporary.
    pub fn decide<'m>(
        &self,
        gates: &[Gate],
        model: &'m SystemModel,
        results: &CheckResults,
        found: &Checks,
        is_busy: impl Fn(&InstanceId) -> bool,
    ) -> Decision {
        for gate in gates {
            let health = |id| results.get(id).map(|(check, _)| check.verdict.health());
            let fails = |it: &'m Instance| health(&it.placement.id) == Some(Health::Failed);
            if at_risk(gate, model).all(|it| gate.effect != Effect::Destroys && fails(it)) {
                continue;
            }
            // A result is stale if its member has left service or received new data since.
            let current = results.iter().filter(|(id, (_, checked))| {
                let is_counted = !gate.affects.contains(id) && gate.counts_on.contains(id);
                let member = model.instances.get(*id).filter(|_| is_counted);
                member.is_some_and(|it| it.is_in_service() && generation(it) == *checked)
            });
            let current = current.map(|(id, (check, _))| (id, check));
            let (healthy, unhealthy): (Vec<_>, Vec<_>) =
                current.partition(|(_, check)| check.verdict == Verdict::Healthy);
            let is_last = healthy.is_empty() && gate.effect == Effect::TakesOut;
            let is_needed = |id: &InstanceId| {
                is_last
                    || !self.known_unhealthy.contains(id)
                    || gate.needs_all && !self.effects.force
                    || gate.replacement.as_ref() == Some(id)
            };
            let needed = unhealthy.iter().copied().filter(|it| is_needed(it.0));
            let (busy, idle): (Vec<_>, Vec<_>) = needed.partition(|it| is_busy(it.0));
            let failed = known_failures(gate, found).chain(idle);
            let failed: Checks = failed.map(|(id, check)| (id.clone(), check.clone())).collect();
            if !failed.is_empty() {
                return Decision::Block(failed);
            }
            let has_no_result = healthy.is_empty() && unhealthy.is_empty();
            if !busy.is_empty() || has_no_result && !self.sample(gate, model).is_empty() {
                return Decision::CheckAgain;
            }
        }
        Decision::Pass
    }

    fn sample<'m>(&self, gate: &Gate, model: &'m SystemModel) -> Vec<&'m Instance> {
        let all = &gate.counts_on;
        let others =
            (0..all.len()).map(|nth| &all[(self.round * MAX_CHECKED + nth) * STRIDE % all.len()]);
        let others = others.filter(|id| gate.replacement.as_ref() != Some(id));
        let members = gate.replacement.iter().chain(others).filter(|id| !gate.affects.contains(id));
        let members =
            members.filter_map(|id| model.instances.get(id)).filter(|it| it.is_in_service());
        let most = if gate.needs_all { usize::MAX } else { MAX_CHECKED };
        let is_counted = |it: &&Instance| {
            let id = &it.placement.id;
            gate.needs_all
                || gate.replacement.as_ref() == Some(id)
                || !self.known_unhealthy.contains(id)
        };
        // If all the others were failing, check them, so that the last healthy member stays.
        let counted = Vec::from_iter(members.clone().filter(is_counted).take(most));
        let needs_any = counted.is_empty() && gate.effect == Effect::TakesOut;
        if needs_any { members.take(most).collect() } else { counted }
    }
}

/// Returns the affected members that the step could still harm.
fn at_risk<'m>(gate: &Gate, model: &'m SystemModel) -> impl Iterator<Item = &'m Instance> {
    let affected = gate.affects.iter().filter_map(|id| model.instances.get(id));
    affected.filter(|it| {
        let serves = matches!(it.phase, Phase::Ready | Phase::Draining)
            && it.promoted_to.is_none()
            && !it.is_demoted;
        it.failure.is_none() && (serves || gate.effect == Effect::Destroys)
    })
}

fn known_failures<'f>(
    gate: &Gate,
    found: &'f Checks,
) -> impl Iterator<Item = (&'f InstanceId, &'f Check)> {
    found.iter().filter(|(id, _)| gate.counts_on.contains(id) && !gate.affects.contains(id))
}

fn generation(instance: &Instance) -> u64 {
    instance.published.as_ref().map_or(0, |it| it.generation)
}
