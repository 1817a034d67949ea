//! Each guarantee, with a fault planted in a sound plan.

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{Action, Plan, Step};
use ancor_compiler::verify::{Guarantee, verify};

use crate::world::{TIERS, World, blueprint, scale};

fn check(world: &World, intent: Intent, broken: Guarantee, plant: impl FnOnce(&mut Plan)) {
    let (target, mut plan) = world.plan(intent).unwrap();
    plant(&mut plan);
    assert_eq!(verify(&world.model, &target, &plan).map_err(|it| it.guarantee), Err(broken));
}

fn last<'a>(plan: &'a mut Plan, kind: &str) -> &'a mut Step {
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
