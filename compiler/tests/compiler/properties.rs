//! Property tests over random specs, edits and crashes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::lower::{Intent, LowerError};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::planner::PlanError;
use ancor_compiler::policy::Remedy;
use ancor_compiler::requirement::Hook;
use ancor_compiler::system::{Failure, Faults, Phase};
use ancor_compiler::target::Target;
use ancor_compiler::verify::{Guarantee, verify};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

use crate::brute::has_an_order;
use crate::oracle::{Oracle, Verdict};
use crate::specs::{Spec, history, plain_history};
use crate::world::{World, blueprint};

/// Runs a property test. The property reports each situation that it meets, and the test fails
/// unless each of `must_meet` occurs, so that it cannot pass without checking anything.
pub fn check<S: Strategy>(
    cases: u32,
    strategy: S,
    must_meet: &[&str],
    property: impl Fn(S::Value, &dyn Fn(&str)) -> TestCaseResult,
) {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |it| it.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(2014),
        failure_persistence: None,
        ..Config::default()
    };
    let met = RefCell::new(BTreeMap::<String, usize>::new());
    let meet = |what: &str| *met.borrow_mut().entry(what.into()).or_default() += 1;
    let outcome = TestRunner::new(config).run(&strategy, |value| property(value, &meet));
    outcome.unwrap_or_else(|error| panic!("{error}"));
    let met = met.into_inner();
    println!("{met:#?}");
    assert!(
        must_meet.iter().all(|what| met.get(*what).is_some_and(|&times| times >= 3)),
        "{met:?}"
    );
}

/// Plans a change, and runs it in the order of `choices` until those run out. Fails unless there is
/// a plan and the run is safe.
pub fn interrupt(
    world: &mut World,
    intent: Intent,
    choices: &[usize],
) -> Result<Target, TestCaseError> {
    let planned = world.plan(intent);
    prop_assert!(planned.is_ok(), "{:?}", planned.err());
    let (target, plan) = planned.unwrap();
    let mut choices = choices.iter();
    let run = Oracle::new(&world.model, &target, &plan).run(|moves| Some(choices.next()? % moves));
    prop_assert!(run.is_ok(), "{run:?}\n{}", world.render(&target, &plan));
    world.model = run.unwrap();
    Ok(target)
}

impl World {
    fn use_spec(&mut self, spec: &Spec) {
        self.blueprint = blueprint(&spec.text);
        self.capacity = spec.capacity.map(|it| ("a".into(), it)).into_iter().collect();
    }

    /// Deploys the first spec, and makes the second spec the next to be applied.
    fn between(specs: &[Spec]) -> Self {
        let mut world = World::deployed(&specs[0].text);
        world.use_spec(&specs[1]);
        world
    }
}

#[test]
fn any_edit_after_any_crash_gets_a_safe_plan_that_reaches_its_target() {
    let round = (prop::collection::vec(0..1000usize, 0..250), any::<bool>(), any::<bool>());
    let strategy = (history(4, 3, 3), prop::collection::vec(round, 4));
    check(
        60,
        strategy,
        &["resumed", "abandoned", "refused", "downtime"],
        |(specs, rounds), meet| {
            let mut world = World::new(&specs[0].text);
            for (spec, (choices, resumes, waives)) in specs.iter().zip(rounds) {
                let was_settled = world.previous == world.committed;
                world.use_spec(spec);
                world.waivers.any_downtime = waives;
                let is_bound = spec.capacity.is_some() || !world.blueprint.constraints.is_empty();
                let (target, plan) = match world.plan(Intent::Apply) {
                    Ok(planned) => planned,
                    Err(refusal) => {
                        prop_assert!(is_bound || !waives, "{refusal}");
                        meet(if matches!(refusal, PlanError::NoOrder(_)) {
                            "gave up"
                        } else {
                            "refused"
                        });
                        continue;
                    }
                };
                if !plan.downtime.is_empty() {
                    meet("downtime");
                }
                let mut choices = choices.into_iter();
                let run = Oracle::new(&world.model, &target, &plan)
                    .run(|moves| Some(choices.next()? % moves));
                prop_assert!(run.is_ok(), "{run:?}\n{}", world.render(&target, &plan));
                world.model = run.unwrap();
                world.began(target);
                meet(if resumes { "resumed" } else { "abandoned" });
                if resumes {
                    // A crash can leave a state from which no order satisfies the constraints and
                    // capacity.
                    match world.plan(Intent::Resume) {
                        Ok(_) => drop(world.apply(Intent::Resume)),
                        Err(_) if is_bound => meet("stranded"),
                        // An instance that an earlier change left down is now up again, so stopping
                        // it is downtime.
                        Err(PlanError::Downtime(_)) if !was_settled => meet("needs a waiver"),
                        Err(refusal) => prop_assert!(false, "cannot resume: {refusal}"),
                    }
                }
            }
            world.waivers.any_downtime = false;
            world.apply(Intent::Teardown);
            prop_assert_eq!(world.model, Default::default());
            Ok(())
        },
    );
}

#[test]
fn any_failures_amid_any_crashes_and_edits_are_repaired_by_safe_plans() {
    let remedy = prop::sample::select(vec![
        None,
        None,
        Some(Remedy::Reconfigure),
        Some(Remedy::Restart),
        Some(Remedy::Replace),
    ]);
    let failures = prop::collection::vec((0..1000usize, remedy), 0..4);
    let round = (failures, prop::collection::vec(0..1000usize, 0..120));
    let strategy = (history(4, 3, 1), prop::collection::vec(round, 4));
    check(60, strategy, &["withdrawn", "replaced", "edited"], |(specs, rounds), meet| {
        let mut world = World::deployed(&specs[0].text);
        world.waivers = Waivers { any_downtime: true, data_loss: true, ..Waivers::default() };
        for (failures, choices) in rounds {
            let ids: Vec<_> = world
                .model
                .instances
                .iter()
                .filter(|it| it.1.phase > Phase::Planned)
                .map(|it| it.0.clone())
                .collect();
            let failure = |(nth, remedy): (usize, _)| {
                Some((
                    ids.get(nth % ids.len().max(1))?.clone(),
                    Failure { why: "planted".into(), remedy },
                ))
            };
            let faults = Faults {
                failed: failures.into_iter().filter_map(failure).collect(),
                ..Faults::default()
            };
            if faults.failed.values().any(|it| it.remedy == Some(Remedy::Replace)) {
                meet("replaced");
            }
            let intent = if faults.is_empty() {
                meet("edited");
                world.use_spec(&specs[1]);
                Intent::Apply
            } else {
                Intent::Repair(faults)
            };
            let (target, plan) = match world.plan(intent) {
                Ok(planned) => planned,
                Err(refusal) => {
                    prop_assert!(
                        !world.capacity.is_empty() || !world.blueprint.constraints.is_empty(),
                        "{refusal}"
                    );
                    continue;
                }
            };
            let mut choices = choices.into_iter();
            let run = Oracle::new(&world.model, &target, &plan)
                .run(|moves| Some(choices.next()? % moves));
            prop_assert!(run.is_ok(), "{run:?}\n{}", world.render(&target, &plan));
            target.withdrawn.iter().for_each(|_| meet("withdrawn"));
            world.model = run.unwrap();
            world.began(target);
        }
        world.apply(Intent::Teardown);
        prop_assert_eq!(world.model, Default::default());
        Ok(())
    });
}

#[test]
fn stable_roles_with_migrations_and_observers_survive_any_edit_and_crash() {
    let strategy = (history(3, 3, 2), prop::collection::vec(0..1000usize, 0..120));
    check(100, strategy, &["detach", "before_rollout", "observe"], |(specs, choices), meet| {
        let mut world = World::new(&specs[0].text);
        world.waivers = Waivers { any_downtime: true, data_loss: true, ..Waivers::default() };
        for spec in &specs {
            world.blueprint = blueprint(&spec.text);
            world.blueprint.constraints.clear();
            let roles = &mut world.blueprint.roles;
            let all: BTreeMap<_, _> = roles
                .iter()
                .map(|(name, it)| (name.clone(), it.build.exports.keys().cloned().collect()))
                .collect();
            for (nth, role) in roles.values_mut().enumerate() {
                (role.is_stable, role.observes) =
                    (true, all.clone().into_iter().filter(|_| nth == 0).collect());
                Arc::make_mut(&mut role.build).hooks.insert(Hook::BeforeRollout, "it".into());
            }
            if matches!(world.lower(&Intent::Apply), Err(LowerError::StableMoves { .. })) {
                continue;
            }
            let planned = world.plan(Intent::Apply);
            prop_assert!(planned.is_ok(), "{:?}", planned.err());
            let (target, plan) = planned.unwrap();
            plan.steps.iter().for_each(|it| meet(it.action.kind()));
            let mut choices = choices.iter();
            let run = Oracle::new(&world.model, &target, &plan)
                .run(|moves| Some(choices.next()? % moves));
            prop_assert!(run.is_ok(), "{run:?}\n{}", world.render(&target, &plan));
            world.model = run.unwrap();
            world.began(target);
            world.apply(Intent::Resume);
        }
        world.apply(Intent::Teardown);
        prop_assert_eq!(world.model, Default::default());
        Ok(())
    });
}

pub fn without_each_edge(plan: &Plan) -> impl Iterator<Item = ((usize, usize), Plan)> {
    let edges = plan
        .steps
        .iter()
        .enumerate()
        .flat_map(|(id, it)| it.after.iter().map(move |&earlier| (earlier, id)));
    edges.map(|(earlier, later)| {
        let mut plan = plan.clone();
        plan.steps[later].after.retain(|&it| it != earlier);
        ((earlier, later), plan)
    })
}

fn small_plan(world: &World) -> Option<(Target, Plan)> {
    world.plan(Intent::Apply).ok().filter(|(_, plan)| (1..=36).contains(&plan.steps.len()))
}

#[test]
fn the_verifier_agrees_with_enumeration_on_small_plans_with_one_edge_removed() {
    let must_meet = [
        "whole",
        "safe",
        "Constraints",
        "Capacity",
        "Availability",
        "NoDanglingUse",
        "LeastAccess",
    ];
    check(150, history(2, 2, 1), &must_meet, |specs, meet| {
        let world = World::between(&specs);
        let Some((target, plan)) = small_plan(&world) else { return Ok(()) };
        let shown = world.render(&target, &plan);
        match Oracle::new(&world.model, &target, &plan).enumerate(None, 1500) {
            Verdict::Safe => meet("whole"),
            Verdict::Fault(fault) => prop_assert!(false, "{fault}\n{shown}"),
            Verdict::TooManyStates => return Ok(()),
        }
        for (edge, plan) in without_each_edge(&plan) {
            let proof = verify(&world.model, &target, &plan).map_err(|it| it.guarantee);
            match (Oracle::new(&world.model, &target, &plan).enumerate(Some(edge), 3000), proof) {
                (Verdict::TooManyStates, _) => meet("too many states"),
                (_, Err(Guarantee::NotProved)) => meet("not proved"),
                (Verdict::Safe, Ok(())) => meet("safe"),
                (Verdict::Fault(_), Err(broken)) => meet(&format!("{broken:?}")),
                (Verdict::Safe, Err(broken)) => {
                    prop_assert!(false, "safe less {edge:?}: {broken}\n{shown}")
                }
                (Verdict::Fault(fault), Ok(())) => {
                    prop_assert!(false, "less {edge:?}: {fault}\n{shown}")
                }
            }
        }
        Ok(())
    });
}

#[test]
fn where_the_planner_finds_no_order_for_six_instances_neither_does_brute_force() {
    let strategy = prop_oneof![history(2, 3, 1), history(3, 2, 1)];
    check(400, strategy, &["both", "conflict", "downtime"], |specs, meet| {
        let world = World::between(&specs);
        let (target, mut model) = (world.lower(&Intent::Apply).unwrap(), world.model.clone());
        model.adopt(&target);
        if model.instances.len() > 6 {
            return Ok(());
        }
        let Err(refusal) = world.plan(Intent::Apply) else {
            // Check that brute force can also find an order. That is slow, so only small cases are
            // tried.
            if model.instances.len() <= 4 {
                meet(match has_an_order(&world.model, &target) {
                    Some(false) => "only the planner",
                    Some(true) => "both",
                    None => "too many states",
                });
            }
            return Ok(());
        };
        meet(match refusal {
            PlanError::Downtime(_) => "downtime",
            PlanError::Conflict(_) => "conflict",
            PlanError::Unreachable(_) => "unreachable",
            _ => panic!("{refusal}"),
        });
        match has_an_order(&world.model, &target) {
            Some(has_one) => prop_assert!(!has_one, "{refusal}"),
            None => meet("too many states"),
        }
        Ok(())
    });
}

#[test]
fn every_edge_of_a_plan_is_needed() {
    check(300, plain_history(2, 3), &["constraint", "capacity", "too few"], |specs, meet| {
        let world = World::between(&specs);
        let Some((target, plan)) = small_plan(&world) else { return Ok(()) };
        let shown = world.render(&target, &plan);
        for ((earlier, later), plan) in without_each_edge(&plan) {
            // Each wave waits for the previous wave so that a rollout stops at its first failure.
            // Safety does not need those edges, so skip them.
            let [from, to] = [earlier, later].map(|it| plan.steps[it].action.kind());
            if matches!((from, to), ("ready" | "await", "create" | "configure" | "await")) {
                continue;
            }
            match Oracle::new(&world.model, &target, &plan).enumerate(Some((earlier, later)), 3000)
            {
                Verdict::Safe => {
                    prop_assert!(false, "{later} need not wait for {earlier}\n{shown}")
                }
                Verdict::Fault(fault) => {
                    ["constraint", "capacity", "too few"]
                        .into_iter()
                        .filter(|it| fault.starts_with(it))
                        .for_each(meet);
                }
                Verdict::TooManyStates => meet("too many states"),
            }
        }
        Ok(())
    });
}
