//! Tests each guarantee, by breaking a correct plan and checking that the verifier refuses it.

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{Action, Plan, Step};
use ancor_compiler::verify::{Guarantee, verify};

use crate::world::{TIERS, World, blueprint, scale};

pub fn check(world: &World, intent: Intent, broken: Guarantee, plant: impl FnOnce(&mut Plan)) {
    let (target, mut plan) = world.plan(intent).unwrap();
    plant(&mut plan);
    assert_eq!(verify(&world.model, &target, &plan).map_err(|it| it.guarantee), Err(broken));
}

pub fn last<'a>(plan: &'a mut Plan, kind: &str) -> &'a mut Step {
    plan.steps.iter_mut().rfind(|step| step.action.kind() == kind).unwrap()
}

fn grown() -> World {
    let mut world = World::deployed(TIERS);
    world.apply(scale("app", 3));
    world
}

#[test]
fn publishing_before_ready_is_a_dangling_use() {
    check(&grown(), scale("app", 4), Guarantee::NoDanglingUse, |plan| {
        last(plan, "publish").after.clear();
    });
}

#[test]
fn draining_before_importers_confirm_is_a_dangling_use() {
    check(&grown(), scale("app", 2), Guarantee::NoDanglingUse, |plan| {
        last(plan, "drain").after.clear();
    });
}

#[test]
fn draining_before_the_replacement_is_ready_breaks_availability() {
    let mut world = World::deployed("roles: { worker: { min: 2, version: 1 } }");
    world.blueprint = blueprint("roles: { worker: { min: 2, version: 2 } }");
    check(&world, Intent::Apply, Guarantee::Availability, |plan| last(plan, "drain").after.clear());
}

#[test]
fn restarting_two_at_once_breaks_availability() {
    let mut world = World::deployed("roles: { worker: { min: 3 } }");
    world.blueprint = blueprint("roles: { worker: { min: 3, data: { a: 1 } } }");
    check(&world, Intent::Apply, Guarantee::Availability, |plan| last(plan, "drain").after.clear());
}

#[test]
fn downtime_without_its_waiver_breaks_availability() {
    let mut world = World::deployed(&TIERS.replace(", reload: hup", ""));
    world.waivers.any_downtime = true;
    check(&world, scale("app", 3), Guarantee::Availability, |plan| {
        plan.waivers.any_downtime = false
    });
}

#[test]
fn closing_a_rule_that_is_in_use_breaks_least_access() {
    check(&grown(), scale("app", 2), Guarantee::LeastAccess, |plan| {
        last(plan, "firewall").after.clear();
    });
}

#[test]
fn leaving_a_rule_open_breaks_least_access() {
    check(&grown(), scale("app", 2), Guarantee::LeastAccess, |plan| {
        last(plan, "firewall").action = Action::Await { role: None };
    });
}

#[test]
fn opening_a_private_channel_breaks_least_access() {
    check(&grown(), scale("app", 4), Guarantee::LeastAccess, |plan| {
        let Action::Firewall { firewall, .. } = &mut last(plan, "firewall").action else {
            panic!()
        };
        firewall.public.insert("sql".into());
    });
}

#[test]
fn a_public_address_with_two_holders_breaks_least_access() {
    let mut world = World::deployed(TIERS);
    world.blueprint = blueprint(&TIERS.replace("run: lb", "run: lb2"));
    check(&world, Intent::Apply, Guarantee::LeastAccess, |plan| {
        let ready = last(plan, "conceal").after.clone();
        last(plan, "expose").after = ready;
    });
}

#[test]
fn a_plan_that_stops_short_of_its_target_is_malformed() {
    check(&grown(), scale("app", 2), Guarantee::WellFormed, |plan| {
        last(plan, "destroy").action = Action::Await { role: None };
    });
}

/// Plans a change, lets `bound` add a restriction, and asserts that the verifier then refuses the
/// plan for breaking the guarantee `broken`.
fn check_against(old: &str, new: &str, bound: impl FnOnce(&mut World), broken: Guarantee) {
    let mut world = World::deployed(old);
    world.blueprint = blueprint(new);
    world.waivers.data_loss = true;
    let (_, mut plan) = world.plan(Intent::Apply).unwrap();
    bound(&mut world);
    plan.waivers.data_loss = false;
    let verdict = verify(&world.model, &world.lower(&Intent::Apply).unwrap(), &plan);
    assert_eq!(verdict.map_err(|it| it.guarantee), Err(broken));
}

const OLD: &str =
    "roles: { a: { min: 3, version: 1, rollout: { canaries: 0, max_in_flight: 3 } }, b: }";

#[test]
fn too_many_at_once_breaks_capacity_or_a_constraint() {
    let new = OLD.replace("version: 1", "version: 2");
    check_against(
        OLD,
        &new,
        |world| world.capacity = [("default".into(), 6)].into(),
        Guarantee::Capacity,
    );
    for constraint in ["instances(a) <= 5", "if ready(a) > 4 then ready(b) >= 2", "ready(b) >= 2"] {
        let bounded = blueprint(&format!("{new}\nconstraints: ['{constraint}']"));
        check_against(OLD, &new, |world| world.blueprint = bounded, Guarantee::Constraints);
    }
}

#[test]
fn destroying_a_stateful_instance_without_its_waiver_breaks_the_guarantee_on_data() {
    check_against(TIERS, &TIERS.replace("run: db", "run: db2"), |_| {}, Guarantee::Data);
}

#[test]
fn a_constraint_that_becomes_true_and_can_then_be_false_again_is_broken() {
    let (old, new) =
        ("roles: { a: { min: 1 }, b: { min: 1 } }", "roles: { a: { min: 3 }, b: { min: 0 } }");
    let mut world = World::deployed(old);
    world.blueprint = blueprint(&format!("{new}\nconstraints: [ready(a) + ready(b) >= 3]"));
    check(&world, Intent::Apply, Guarantee::Constraints, |plan| {
        // The drain waits for only one of the two new instances. The count never falls below its
        // start, but the constraint can hold and then fail again.
        last(plan, "drain").after.truncate(1);
    });
}
