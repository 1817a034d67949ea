//! Tests rollouts: canaries, waves, and how many instances are replaced at a time.

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{Action, ChangeAction, Operation, Plan};
use ancor_compiler::target::Target;
use ancor_compiler::verify::{Guarantee, verify};
use insta::assert_snapshot;

use crate::world::{TIERS, World, blueprint};

fn tiers(app: &str, version: u32) -> String {
    TIERS.replace(
        "min: 2\n    max: 5",
        &format!("version: {version}\n    {}", app.replace("; ", "\n    ")),
    )
}

pub fn upgrade(app: &str) -> (World, Target, Plan) {
    let mut world = World::deployed(&tiers(app, 1));
    world.blueprint = blueprint(&tiers(app, 2));
    let (target, plan) = world.plan(Intent::Apply).unwrap();
    (world, target, plan)
}

/// Whether every order of a plan keeps a constraint that the planner was not given.
pub fn keeps(world: &World, target: &Target, plan: &Plan, constraint: &str) -> bool {
    let mut target = target.clone();
    let roles = "roles: { app: , lb: , db: }";
    target.limits.constraints =
        blueprint(&format!("{roles}\nconstraints: ['{constraint}']")).constraints;
    let verdict = verify(&world.model, &target, plan).map_err(|it| it.guarantee);
    assert!(matches!(verdict, Ok(()) | Err(Guarantee::Constraints)), "{verdict:?}");
    verdict.is_ok()
}

/// Returns the kinds of the steps that still run if the step `failed` fails.
fn despite(plan: &Plan, failed: usize) -> Vec<&'static str> {
    let mut stopped = vec![false; plan.steps.len()];
    for (id, step) in plan.steps.iter().enumerate() {
        stopped[id] = id == failed || step.after.iter().any(|&it| stopped[it]);
    }
    plan.steps.iter().zip(stopped).filter(|it| !it.1).map(|it| it.0.action.kind()).collect()
}

#[test]
fn a_canary_goes_first_and_each_old_instance_leaves_once_its_replacement_serves() {
    let (world, target, plan) = upgrade("min: 2");
    assert_snapshot!(world.render(&target, &plan));
}

#[test]
fn a_failed_canary_keeps_every_old_instance_and_stops_the_rollout() {
    let (_, _, plan) = upgrade("min: 8; rollout: { max_in_flight: 100%, max_unavailable: 4 }");
    let check = plan.steps.iter().position(|step| step.action.kind() == "ready").unwrap();
    assert_eq!(despite(&plan, check), ["firewall", "create", "configure", "start"]);
}

#[test]
fn undoing_a_rollout_says_that_the_old_instance_stays() {
    let failures = [("app", "it never became ready"), ("lb", "its rollout is undone")];
    for (role, why) in failures {
        for undo in [Intent::Rollback, Intent::Apply] {
            let mut world = World::deployed(&tiers("min: 1", 1));
            let old = world.instances("app").remove(0);
            world.blueprint = blueprint(&tiers("min: 1", 2));
            crate::planning::fail_at(&mut world, Intent::Apply, "ready", role);
            world.blueprint = blueprint(&tiers("min: 1", 1));
            let removal = world.apply(undo).changes.pop().unwrap();
            assert_eq!(removal.reason, format!("{why}, and {} stays", old.name));
        }
    }
}

#[test]
fn a_failure_in_one_wave_starts_no_later_one_even_with_no_importer() {
    let spec = "roles: { a: { version: 1, min: 9, rollout: { max_in_flight: 2 } } }";
    let plan = World::deployed(spec).edit(&spec.replace("version: 1", "version: 2"));
    let mut checks = (0..plan.steps.len()).filter(|&it| plan.steps[it].action.kind() == "ready");
    let ran = despite(&plan, checks.nth(1).unwrap());
    assert_eq!(ran.iter().filter(|kind| **kind == "create").count(), 3);
}

#[test]
fn max_in_flight_bounds_the_extra_instances_and_a_percentage_rounds_up() {
    for (rollout, extra) in
        [("{}", 3), ("{ max_in_flight: 4 }", 4), ("{ max_in_flight: 100%, canaries: 0 }", 10)]
    {
        let (world, target, plan) = upgrade(&format!("min: 10; rollout: {rollout}"));
        let is_within =
            |extra| keeps(&world, &target, &plan, &format!("instances(app) <= 10 + {extra}"));
        assert!(is_within(extra) && !is_within(extra - 1), "{rollout}");
        assert!(keeps(&world, &target, &plan, "ready(app) >= 10"));
    }
}

#[test]
fn only_replacements_are_watched() {
    let watched = |plan: Plan| {
        let is_watched = |it: &Action| matches!(it, Action::Instance { operation: Operation::Ready { watch }, .. } if watch.as_secs() == 5);
        plan.steps.iter().filter(|step| is_watched(&step.action)).count()
    };
    let app = "min: 3; rollout: { watch: 5s }";
    assert_eq!(watched(World::new(&tiers(app, 1)).apply(Intent::Apply)), 0);
    assert_eq!(watched(upgrade(app).2), 3);
}

#[test]
fn new_data_goes_to_a_canary_first_and_restarts_go_max_unavailable_at_a_time() {
    let spec = tiers("min: 7; rollout: { max_unavailable: 3 }", 1);
    for spec in [spec.replace("run: app", "run: app, reload: hup"), spec] {
        let mut world = World::deployed(&spec);
        world.blueprint = blueprint(&spec.replace("run: app", "data: { k: v }, run: app"));
        let (target, plan) = world.plan(Intent::Apply).unwrap();
        let is_of_app = |it: &Action| it.instance() == Some(&world.instances("app")[0].id);
        let check =
            plan.steps.iter().position(|it| it.action.kind() == "ready" && is_of_app(&it.action));
        let restarts = plan.changes[0].restart;
        let configures =
            despite(&plan, check.unwrap()).into_iter().filter(|kind| *kind == "configure");
        assert_eq!(configures.count(), 1 + usize::from(restarts));
        assert!(keeps(&world, &target, &plan, "ready(app) >= 4"));
        assert_eq!(keeps(&world, &target, &plan, "ready(app) >= 5"), !restarts);
    }
}

#[test]
fn a_renamed_channel_is_switched_to_at_once_and_the_plan_says_that_it_surges() {
    let mut world = World::deployed(&tiers("min: 4", 1));
    let renamed = tiers("min: 4", 1).replace("{ app: http }", "{ app: web }").replace(
        "http: { type: single_port, protocol: tcp }",
        "web: { type: single_port, protocol: tcp }",
    );
    let plan = world.edit(&renamed);
    let lb = &world.instances("lb")[0].id;
    assert_eq!(plan.steps.iter().filter(|it| it.action.instance() == Some(lb)).count(), 2);
    assert!(plan.notes[0].contains("app goes past its `max_in_flight`"), "{:?}", plan.notes);
}

#[test]
fn replacing_a_lone_importer_that_cannot_reload_with_its_exporters_costs_no_downtime() {
    let spec = tiers("min: 12", 1).replace(", reload: hup", "");
    let mut world = World::deployed(&spec);
    world.waivers.any_downtime = true;
    let plan = world.edit(&spec.replace("version: 1", "version: 2").replace("run: lb", "run: lb2"));
    assert!(plan.downtime.is_empty());
    assert!(plan.changes.iter().all(|it| it.action != ChangeAction::Reconfigure));
}

#[test]
fn after_new_data_fails_on_a_canary_no_other_instance_gets_data_until_the_canary_passes() {
    let spec = |value| {
        tiers("min: 3", 1)
            .replace("run: app", &format!("run: app, reload: hup, data: {{ k: {value} }}"))
    };
    let mut world = World::deployed(&spec("good"));
    for value in ["bad", "bad", "worse"] {
        world.blueprint = blueprint(&spec(value));
        let (_, plan) = world.plan(Intent::Apply).unwrap();
        assert_eq!(despite(&plan, 1), ["configure"]);
        assert_eq!(plan.steps[0].action.instance(), Some(&world.instances("app")[0].id));
        crate::planning::fail_at(&mut world, Intent::Apply, "ready", "app");
    }
    let plan = world.edit(&spec("good"));
    assert_eq!((plan.changes.len(), plan.changes[0].reason.as_str()), (1, "data `k` changes"));
}
