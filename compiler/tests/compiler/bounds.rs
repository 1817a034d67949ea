//! Tests that plans stay within constraints and capacity, and that errors name the limit at fault.

use ancor_compiler::lower::Intent;
use ancor_compiler::planner::{PlanError, Rule};
use insta::assert_snapshot;

use crate::front_end::describe;
use crate::rollouts::keeps;
use crate::world::{TIERS, World, blueprint, checked, scale};

fn spec(count: usize, version: u32, unavailable: u32, constraints: &[&str]) -> String {
    let rollout = format!("rollout: {{ max_unavailable: {unavailable}, max_in_flight: 100% }}");
    let app = format!("min: {count}\n    version: {version}\n    {rollout}");
    let constraints: String = constraints.iter().map(|it| format!("  - {it}\n")).collect();
    format!("constraints:\n{constraints}{}", TIERS.replace("min: 2\n    max: 5", &app))
}

fn upgrading(count: usize, unavailable: u32, constraints: &[&str]) -> World {
    let mut world = World::deployed(&spec(count, 1, unavailable, constraints));
    world.blueprint = blueprint(&spec(count, 2, unavailable, constraints));
    world
}

fn constraint(text: &str) -> Rule {
    Rule::Constraint(text.into())
}

#[test]
fn with_capacity_for_one_more_an_upgrade_replaces_one_at_a_time() {
    for count in [1, 4, 150] {
        let bounds = [format!("instances(app) <= {count} + 1"), format!("ready(app) >= {count}")];
        let plan = upgrading(count, 1, &[&bounds[0], &bounds[1]]).apply(Intent::Apply);
        let kinds = plan.steps.iter().map(|step| step.action.kind());
        let counted: Vec<_> =
            kinds.filter(|kind| ["create", "drain", "destroy"].contains(kind)).collect();
        assert_eq!(counted, ["create", "drain", "destroy"].repeat(count));
    }
}

#[test]
fn an_upgrade_that_two_constraints_forbid_is_refused_and_names_both() {
    let bounds = ["instances(app) <= 4", "ready(db) >= 1", "ready(app) >= 4", "instances(*) <= 20"];
    let refusal = upgrading(4, 1, &bounds).plan(Intent::Apply).unwrap_err();
    assert_eq!(refusal, PlanError::Conflict(vec![constraint(bounds[0]), constraint(bounds[2])]));
    let text = spec(4, 2, 1, &bounds);
    assert_snapshot!(describe(&text, &[refusal.diagnostic(&checked(&text)).unwrap()]));
}

#[test]
fn without_capacity_old_instances_stop_first_if_max_unavailable_or_a_waiver_allows() {
    let bound = "instances(app) <= 4";
    let mut world = upgrading(4, 0, &[bound]);
    let availability = Rule::Availability("app".into());
    assert_eq!(
        world.plan(Intent::Apply).unwrap_err(),
        PlanError::Conflict(vec![constraint(bound), availability])
    );
    world.waivers.downtime.insert("app".into());
    assert_eq!(world.apply(Intent::Apply).downtime, ["app".into()].into());

    let world = upgrading(4, 1, &[bound]);
    let (target, plan) = world.plan(Intent::Apply).unwrap();
    assert!(plan.downtime.is_empty() && keeps(&world, &target, &plan, "ready(app) >= 3"));
}

#[test]
fn a_limit_of_two_extra_instances_replaces_two_at_a_time() {
    let world = upgrading(9, 0, &["instances(app) <= 11"]);
    let (target, plan) = world.plan(Intent::Apply).unwrap();
    assert!(!keeps(&world, &target, &plan, "instances(app) <= 10"));
}

#[test]
fn a_conditional_constraint_orders_the_start_and_removal_of_unrelated_roles() {
    for count in [2, 200] {
        let spec = format!(
            "roles: {{ app: {{ min: {count} }}, db: {{ min: 2 }} }}\nconstraints: [if ready(app) > 0 then ready(db) >= 2]"
        );
        let mut world = World::new(&spec);
        let (target, plan) = world.plan(Intent::Apply).unwrap();
        assert!(!keeps(&world, &target, &plan, "if instances(app) > 0 then ready(db) >= 1"));
        assert!(plan.steps.iter().map(|it| it.after.len()).sum::<usize>() < 7 * (count + 2));
        world.apply(Intent::Apply);
        let (target, plan) = world.plan(Intent::Teardown).unwrap();
        assert!(keeps(&world, &target, &plan, "if ready(app) > 0 then ready(db) >= 2"));
    }
}

#[test]
fn a_teardown_ignores_lower_bounds_and_is_never_refused() {
    assert!(
        !World::deployed(&spec(2, 1, 0, &["ready(app) >= 2"]))
            .apply(Intent::Teardown)
            .sets_constraints_aside
    );
    let mut world = World::deployed(TIERS);
    world.edit(&format!("{TIERS}constraints: [ready(lb) == ready(db)]"));
    assert!(world.apply(Intent::Teardown).sets_constraints_aside);
}

#[test]
fn a_count_that_breaks_a_constraint_is_refused_before_any_search() {
    let world = World::deployed(&spec(2, 1, 0, &["instances(app) <= 3"]));
    assert_eq!(
        world.plan(scale("app", 4)).unwrap_err(),
        PlanError::Unreachable(constraint("instances(app) <= 3"))
    );
}

#[test]
fn growth_does_not_take_the_slot_that_a_replacement_needs() {
    for count in [1, 40] {
        let spec = |grows: usize, version: u32| {
            let rolls = format!("{{ min: {count}, version: {version} }}");
            format!(
                "roles: {{ a: {{ min: {grows} }}, b: {rolls}, c: {rolls}, d: {{ min: {grows} }} }}"
            )
        };
        let mut world = World::deployed(&spec(1, 1));
        world.capacity = [("default".into(), 4 * count as u32 + 2)].into();
        world.edit(&spec(count + 1, 2));
    }
}

#[test]
fn a_full_site_is_named_and_one_that_is_over_full_can_still_shrink() {
    let mut world = upgrading(3, 0, &[]);
    world.capacity = [("default".into(), 5)].into();
    let rules = vec![Rule::Capacity("default".into(), 5), Rule::Availability("app".into())];
    assert_eq!(world.plan(Intent::Apply).unwrap_err(), PlanError::Conflict(rules));
    world.capacity = [("default".into(), 2)].into();
    world.edit(&spec(2, 1, 0, &[]));
}

#[test]
fn in_a_large_change_a_dead_end_is_a_conflict_but_the_effort_limit_is_not() {
    let refusal = |constraints: &str| {
        let spec = |version| {
            let roles = (0..14).map(|role| format!("r{role}: {{ min: 3, version: {version} }}, "));
            format!(
                "roles: {{ {} }}\nconstraints: [instances(*) <= 50, {constraints}]",
                roles.collect::<String>()
            )
        };
        let mut world = World::deployed(&spec(1));
        world.blueprint = blueprint(&spec(2));
        world.plan(Intent::Apply).unwrap_err()
    };
    let rules = vec![constraint("instances(r0) <= 3"), Rule::Availability("r0".into())];
    assert_eq!(refusal("instances(r0) <= 3"), PlanError::Conflict(rules));
    let gave_up = refusal("ready(r0) <= 3");
    assert!(
        matches!(&gave_up, PlanError::NoOrder(rules) if rules.contains(&constraint("ready(r0) <= 3")))
    );
}
