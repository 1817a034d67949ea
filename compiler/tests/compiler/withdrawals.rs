//! Tests the plans that withdraw failed members from their importers in the middle of a change.

use std::collections::BTreeSet;

use ancor_compiler::lower::Intent;
use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Action, Operation, Plan, Waivers};
use ancor_compiler::planner::{Scope, plan_list_update};
use ancor_compiler::system::{Failure, Faults, Instance};
use ancor_compiler::verify::{Guarantee, prove_list_update};
use proptest::prelude::*;

use crate::oracle::Oracle;
use crate::properties::check;
use crate::specs::history;
use crate::verifying::last;
use crate::world::{World, blueprint};

/// A chain of three roles, in which only `lb` can reload.
const CHAIN: &str = "
x-http: &http { http: { type: single_port, protocol: tcp } }
roles:
  lb: { imports: { app: http }, implementations: { it: { run: lb, reload: hup } } }
  app: { min: 3, exports: *http, imports: { db: http }, implementations: { it: { run: app } } }
  db: { min: 2, exports: *http, implementations: { it: { run: db } } }
";

impl World {
    /// Deploys a spec, and marks the first `db` as failed.
    fn broken(spec: &str) -> Self {
        let mut world = World::deployed(spec);
        world.fail([world.instances("db")[0].id.clone()]);
        world
    }

    fn fail(&mut self, ids: impl IntoIterator<Item = InstanceId>) {
        let failure = |id| (id, Failure { why: "planted".into(), remedy: None });
        let failed = ids.into_iter().map(failure).collect();
        self.model.apply_faults(&Faults { failed, ..Faults::default() });
    }

    fn verdict(&self, plan: &Plan) -> Result<(), Guarantee> {
        let proof = prove_list_update(&self.model, self.previous.as_ref().unwrap(), plan);
        proof.map(drop).map_err(|it| it.guarantee)
    }

    #[track_caller]
    fn next_correction(&self) -> Plan {
        let target = self.previous.as_ref().unwrap();
        let plan = plan_list_update(&self.model, target, &Scope::unrestricted());
        if let Err(violation) = prove_list_update(&self.model, target, &plan) {
            panic!("{violation}\n{}", self.render(target, &plan));
        }
        plan
    }

    /// Runs the first steps of a plan.
    fn run_steps(&mut self, plan: &Plan, count: usize) {
        self.model.mark_restarts(restarted(plan).iter());
        for step in plan.steps.iter().take(count) {
            self.model.begin(&step.action);
            self.model.finish(&step.action);
        }
    }

    /// Runs list updates until none is left. Returns the instances that each plan restarts, as role
    /// and index.
    fn correct_all(&mut self) -> Vec<String> {
        let mut waves = Vec::new();
        for _ in 0..200 {
            let plan = self.next_correction();
            if plan.steps.is_empty() {
                return waves;
            }
            let placements =
                restarted(&plan).into_iter().map(|id| &self.model.instances[&id].placement);
            let wave: Vec<_> = placements.map(|it| format!("{}/{}", it.role, it.index)).collect();
            waves.extend((!wave.is_empty()).then(|| wave.join(" ")));
            self.run_steps(&plan, usize::MAX);
        }
        panic!("the corrections do not end: {waves:?}");
    }

    /// Returns how many members of `role` each importer that is in service lists.
    fn lists_of(&self, role: &str) -> Vec<usize> {
        let importers = self.model.instances.values().filter(|it| it.is_in_service());
        let generations = importers.filter_map(|it| it.applied.as_ref()?.views.get(role));
        generations.map(|&at| self.model.views[role].members_at(at).len()).collect()
    }
}

fn restarted(plan: &Plan) -> Vec<InstanceId> {
    let starts = plan.steps.iter().filter(|it| it.action.kind() == "start");
    starts.filter_map(|it| it.action.instance().cloned()).collect()
}

#[test]
fn importers_with_no_reload_restart_one_at_a_time_and_are_listed_again() {
    let mut world = World::broken(CHAIN);
    assert_eq!(world.correct_all(), ["app/1", "app/2", "app/3"]);
    assert_eq!((world.lists_of("db"), world.lists_of("app")), (vec![1; 3], vec![3]));
}

#[test]
fn a_wave_is_as_large_as_max_unavailable_and_never_takes_the_last_member() {
    for unavailable in ["2", "100%"] {
        let rollout = format!("min: 3, rollout: {{ max_unavailable: {unavailable} }}");
        let waves = World::broken(&CHAIN.replace("min: 3", &rollout)).correct_all();
        assert_eq!(waves, ["app/1 app/2", "app/3"]);
    }
}

#[test]
fn the_importers_of_a_restarting_importer_restart_too_if_they_must() {
    let spec = CHAIN.replace("lb: { ", "lb: { min: 2, ").replace("lb, reload: hup", "lb");
    let mut world = World::broken(&spec.replace("min: 3", "min: 2"));
    assert_eq!(world.correct_all(), ["lb/1 lb/2 app/1", "lb/1 lb/2 app/2", "lb/1", "lb/2"]);
    assert_eq!((world.lists_of("db"), world.lists_of("app")), (vec![1; 2], vec![2; 2]));
}

#[test]
fn an_importer_keeps_its_list_where_a_restart_would_be_downtime_or_break_a_constraint() {
    for spec in [
        CHAIN.replace("min: 3", "min: 1"),
        CHAIN.replace("lb, reload: hup", "lb"),
        format!("{CHAIN}constraints: [ready(app) >= 3]"),
    ] {
        assert_eq!(World::broken(&spec).correct_all(), [""; 0], "{spec}");
    }
    let spare = format!("{CHAIN}constraints: [ready(app) >= 2]");
    assert_eq!(World::broken(&spare).correct_all().len(), 3);
}

#[test]
fn a_cluster_restarts_only_while_all_its_members_serve() {
    let spec = CHAIN
        .replace("min: 3", "min: 3, identity: stable")
        .replace("{ db: http }", "{ db: http, app: http }");
    assert_eq!(World::broken(&spec).correct_all(), ["app/1", "app/2", "app/3"]);
    let mut world = World::broken(&spec);
    world.fail([world.instances("app")[2].id.clone()]);
    assert_eq!(world.correct_all(), [""; 0]);
}

#[test]
fn a_restart_that_is_interrupted_at_any_step_is_finished_before_the_next_begins() {
    for count in 0..World::broken(CHAIN).next_correction().steps.len() {
        let mut world = World::broken(CHAIN);
        world.run_steps(&world.next_correction(), count);
        let is_down = world.model.instances.values().any(Instance::is_left_down_by_withdrawal);
        let waves = world.correct_all();
        assert!(!is_down || waves[0] == "app/1", "after {count} steps: {waves:?}");
        assert_eq!((world.lists_of("db"), world.lists_of("app")), (vec![1; 3], vec![3]));
    }
}

#[test]
fn the_verifier_finds_each_fault_that_is_planted_in_a_restart() {
    let world = World::broken(CHAIN);
    let planted = |plant: &dyn Fn(&mut Plan)| {
        let mut plan = world.next_correction();
        plant(&mut plan);
        world.verdict(&plan)
    };
    assert_eq!(planted(&|_| {}), Ok(()));
    assert_eq!(planted(&|plan| last(plan, "drain").after.clear()), Err(Guarantee::WellFormed));
    assert_eq!(
        planted(&|plan| plan.steps.truncate(plan.steps.len() - 2)),
        Err(Guarantee::WellFormed)
    );
    let keep_listed = |plan: &mut Plan| {
        let Action::Publish { delta, .. } = &mut plan.steps[0].action else { panic!() };
        delta.remove.clear();
    };
    assert_eq!(planted(&keep_listed), Err(Guarantee::NoDanglingUse));
    let drop_another = |plan: &mut Plan| {
        let Action::Publish { delta, .. } = &mut plan.steps[0].action else { panic!() };
        delta.remove.push(world.instances("app")[1].id.clone());
    };
    assert_eq!(planted(&drop_another), Err(Guarantee::Availability));
    let reconfigure = |plan: &mut Plan| {
        let Action::Instance { operation: Operation::Configure { config }, .. } =
            &mut last(plan, "configure").action
        else {
            panic!()
        };
        config.role_config = world.blueprint.roles["db"].role_config.id();
    };
    assert_eq!(planted(&reconfigure), Err(Guarantee::WellFormed));
}

#[test]
fn the_verifier_refuses_a_restart_that_leaves_too_few_instances() {
    let spec = CHAIN.replace("imports: { app: http }, ", "");
    let plan = World::broken(&spec).next_correction();
    let mut lonely = World::broken(&spec);
    lonely.fail(lonely.instances("app")[1..].iter().map(|it| it.id.clone()));
    assert_eq!(lonely.verdict(&plan), Err(Guarantee::Availability));
    let bound = World::broken(&format!("{spec}constraints: [ready(app) >= 3]"));
    assert_eq!(bound.verdict(&plan), Err(Guarantee::Constraints));
}

#[test]
fn any_withdrawal_during_any_change_is_verified_ends_and_lets_the_change_resume() {
    let numbers = |most| prop::collection::vec(0..1000usize, 0..most);
    let strategy = (history(4, 3, 1), numbers(120), numbers(3), prop::option::of(0..40usize));
    let must_meet = ["reloaded", "restarted", "interrupted", "resumed"];
    check(300, strategy, &must_meet, |(specs, choices, victims, interruption), meet| {
        let mut world = World::deployed(&specs[0].text);
        world.waivers = Waivers { any_downtime: true, data_loss: true, ..Waivers::default() };
        world.blueprint = blueprint(&specs[1].text);
        let Ok((target, plan)) = world.plan(Intent::Apply) else { return Ok(()) };
        let mut choices = choices.into_iter();
        let run =
            Oracle::new(&world.model, &target, &plan).run(|moves| Some(choices.next()? % moves));
        world.model = run.unwrap();
        world.began(target);
        let serving = |world: &World| -> BTreeSet<_> {
            let instances = world.model.instances.iter();
            instances.filter(|it| it.1.is_in_service()).map(|it| it.0.clone()).collect()
        };
        let ids = Vec::from_iter(serving(&world));
        world.fail(victims.iter().filter_map(|nth| ids.get(nth % ids.len().max(1)).cloned()));

        let before = serving(&world);
        let first = world.next_correction();
        if !first.steps.is_empty() && restarted(&first).is_empty() {
            meet("reloaded");
        }
        if let Some(count) = interruption.filter(|_| !first.steps.is_empty()) {
            meet("interrupted");
            world.run_steps(&first, count % first.steps.len());
        }
        if interruption.is_none_or(|it| it % 2 == 0) {
            world.correct_all().iter().for_each(|_| meet("restarted"));
            prop_assert_eq!(serving(&world), before);
        }
        match world.plan(Intent::Resume) {
            Ok((target, plan)) => {
                meet("resumed");
                let run = Oracle::new(&world.model, &target, &plan).run(|_| Some(0));
                prop_assert!(run.is_ok(), "{run:?}\n{}", world.render(&target, &plan));
            }
            Err(refusal) => prop_assert!(!world.blueprint.constraints.is_empty(), "{refusal}"),
        }
        Ok(())
    });
}

#[test]
fn an_interrupted_drain_is_repeated_with_its_gates() {
    let mut world = World::broken(&CHAIN.replace("min: 3", "min: 3, identity: stable"));
    let first = world.next_correction();
    world.run_steps(&first, first.steps.iter().position(|it| it.action.kind() == "stop").unwrap());
    let plan = world.next_correction();
    let gates = prove_list_update(&world.model, world.previous.as_ref().unwrap(), &plan).unwrap();
    for kind in ["drain", "stop"] {
        let step = plan.steps.iter().position(|it| it.action.kind() == kind).unwrap();
        assert!(gates.of(step).iter().any(|it| it.needs_all && it.counts_on.len() == 2), "{kind}");
    }
}
