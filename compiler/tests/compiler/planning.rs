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

    let many = PlanError::DataLoss((1..=2000).map(|it| format!("db-{it}")).collect());
    assert!(many.to_string().contains("`db-10` and 1990 more,"));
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
fn in_a_cycle_all_start_before_any_ready_check_and_all_drain_before_any_stops() {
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

/// Begins a change, and runs it up to the role's first step of this kind, which then fails.
pub fn fail_at(world: &mut World, intent: Intent, kind: &str, role: &str) {
    let (target, plan) = world.plan(intent).unwrap();
    world.model.adopt(&target);
    for step in &plan.steps {
        world.model.begin(&step.action);
        let instance = step.action.instance().map(|id| &world.model.instances[id]);
        if step.action.kind() == kind && instance.unwrap().placement.role.as_str() == role {
            world.model.fail(&step.action, "planted");
            return world.began(target);
        }
        world.model.finish(&step.action);
    }
    panic!("the plan has no {kind} of {role}");
}

#[test]
fn shrinking_drops_an_instance_that_failed_its_check_or_else_waits_for_it() {
    let mut world = World::deployed(&TIERS.replace("run: app", "run: app, reload: hup"));
    world.apply(scale("app", 3));
    fail_at(&mut world, scale("db", 2), "ready", "app");
    let apps = world.instances("app");
    let (_, plan) = world.plan(scale("app", 2)).unwrap();
    assert_eq!(plan.changes.last().unwrap().instance, apps[0].name);

    let (_, plan) = world.plan(Intent::Remove(apps[2].id.clone())).unwrap();
    let withdraw = plan.steps.iter().find(|step| step.action.kind() == "withdraw").unwrap();
    let awaited: Vec<_> = withdraw.after.iter().map(|&id| &plan.steps[id].action).collect();
    assert!(awaited.iter().any(|it| it.kind() == "ready" && it.instance() == Some(&apps[0].id)));
}

#[test]
fn a_failed_removal_keeps_scaled_counts_and_the_protection_against_data_loss() {
    let mut world = World::deployed(TIERS);
    world.apply(scale("db", 3));
    let before = world.instances("db");
    fail_at(&mut world, Intent::Teardown, "stop", "lb");
    world.blueprint = blueprint(&TIERS.replace("run: db", "run: db2"));
    assert!(matches!(world.plan(Intent::Apply), Err(PlanError::DataLoss(lost)) if lost.len() == 3));
    world.edit(TIERS);
    assert_eq!(world.instances("db"), before);
}

#[test]
fn a_role_that_is_not_up_yet_has_no_downtime() {
    let cache = "roles:\n  cache: { exports: { x: { type: single_port, protocol: tcp } } }\n";
    let web = "  web: { imports: { cache: { channels: x, weak: true } } }";
    let plan = World::deployed(cache).edit(&(cache.replace("cache: {", "cache: { min: 2,") + web));
    assert!(plan.downtime.is_empty() && plan.notes[0].contains("restarts after it first comes up"));
}
