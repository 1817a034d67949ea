use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{ChangeAction, Plan};
use ancor_compiler::planner::PlanError;
use insta::assert_snapshot;

use crate::world::{TIERS, World, blueprint, scale};

fn steps(world: &mut World, intent: Intent) -> String {
    let (target, plan) = world.plan(intent.clone()).unwrap();
    let text = world.render(&target, &plan);
    world.apply(intent);
    text
}

fn changed(plan: &Plan) -> Vec<(ChangeAction, &str)> {
    plan.changes.iter().map(|change| (change.action, change.role.as_str())).collect()
}

#[test]
fn a_deploy_creates_everything_at_once_and_starts_exporters_first() {
    assert_snapshot!(steps(&mut World::new(TIERS), Intent::Apply));
}

#[test]
fn growing_publishes_after_ready_and_shrinking_drains_after_confirm() {
    let mut world = World::deployed(TIERS);
    let (grow, shrink) = (steps(&mut world, scale("app", 3)), steps(&mut world, scale("app", 2)));
    assert_snapshot!(format!("{grow}\n{shrink}"));
}

#[test]
fn scaling_reconfigures_the_importers_and_nobody_else() {
    let plan = World::deployed(TIERS).apply(scale("app", 3));
    assert_eq!(changed(&plan), [(ChangeAction::Add, "app"), (ChangeAction::Reconfigure, "lb")]);
}

#[test]
fn an_importer_without_reload_leaves_and_joins_one_at_a_time() {
    assert_snapshot!(steps(&mut World::deployed(TIERS), scale("db", 2)));
}

#[test]
fn restarting_a_lone_instance_is_downtime_and_needs_its_waiver() {
    let mut world = World::deployed(&TIERS.replace(", reload: hup", ""));
    assert_eq!(world.plan(scale("app", 3)).unwrap_err(), PlanError::Downtime(vec!["lb".into()]));
    world.waivers.downtime.insert("lb".into());
    assert_eq!(world.apply(scale("app", 3)).downtime, ["lb".into()].into());
}

#[test]
fn replacing_a_stateful_instance_needs_its_waiver() {
    let mut world = World::deployed(TIERS);
    world.blueprint = blueprint(&TIERS.replace("run: db", "run: db2"));
    let db = world.instances("db")[0].name.clone();
    assert_eq!(world.plan(Intent::Apply).unwrap_err(), PlanError::DataLoss(vec![db]));
    world.waivers.data_loss = true;
    world.apply(Intent::Apply);
}

#[test]
fn a_new_timeout_or_description_touches_no_instance() {
    let edited = TIERS.replace("run: app", "run: app, description: new, timeouts: { ready: 5s }");
    assert_eq!(World::deployed(TIERS).edit(&edited).steps, []);
}

const CYCLE: &str = "
roles:
  a: { exports: &it { x: { type: single_port, protocol: tcp } }, imports: { b: x } }
  b: { exports: *it, imports: { a: x } }
";

#[test]
fn in_a_cycle_all_start_before_any_is_awaited_and_all_drain_before_any_stops() {
    let mut world = World::new(CYCLE);
    let (up, down) = (steps(&mut world, Intent::Apply), steps(&mut world, Intent::Teardown));
    assert_snapshot!(format!("{up}\n{down}"));
}

#[test]
fn a_weak_import_does_not_hold_up_start() {
    let spec = CYCLE.replace("{ a: x }", "{ a: { channels: x, weak: true } }");
    assert_snapshot!(steps(&mut World::new(&spec), Intent::Apply));
}

#[test]
fn a_long_chain_of_restarting_roles_is_refused_with_advice() {
    let mut spec =
        "roles:\n  r0: { exports: &it { x: { type: single_port, protocol: tcp } } }\n".to_owned();
    for role in 1..20 {
        spec +=
            &format!("  r{role}: {{ min: 2, exports: *it, imports: {{ r{}: x }} }}\n", role - 1);
    }
    let refused = World::deployed(&spec).plan(scale("r0", 2)).unwrap_err();
    assert!(matches!(refused, PlanError::Cascade(_)), "{refused}");
}

#[test]
fn edges_grow_with_instances_and_not_with_their_pairs() {
    let spec =
        TIERS.replace("min: 2\n    max: 5", "min: 300").replace("is_public: true", "min: 100");
    let mut world = World::new(&spec);
    let edges = |plan: Plan| plan.steps.iter().map(|step| step.after.len()).sum::<usize>();
    assert!(edges(world.apply(Intent::Apply)) < 10 * 400);
    assert!(edges(world.edit(&spec.replace("run: app", "run: app2"))) < 20 * 400);
}
