//! Tests how a new revision of Puppet or Ansible code, and `role converge`, are rolled out.

use std::collections::BTreeSet;
use std::sync::Arc;

use ancor_compiler::code::Code;
use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{Action, ChangeAction, Operation, Plan};
use ancor_compiler::requirement::{Hook, Method};
use ancor_compiler::verify::verify;
use proptest::prelude::*;

use crate::properties::{check, interrupt};
use crate::specs::history;
use crate::world::{TIERS, World, blueprint};

/// The three tiers, in which Puppet configures `app` and `db`. Neither has a `reload` hook.
fn deployed() -> World {
    World::deployed(&TIERS.replace("run: app", "profile: app").replace("run: db", "profile: db"))
}

fn revise(world: &mut World, role: &str, name: &str, restarts: bool) {
    let code =
        &mut Arc::make_mut(&mut world.blueprint.roles.get_mut(role).unwrap().role_config).code;
    let no_restart_from = (!restarts).then(|| code.revision.clone()).into_iter().collect();
    *code = Code { revision: Some(name.into()), no_restart_from, ..Code::default() };
}

fn count(plan: &Plan, kind: &str) -> usize {
    plan.steps.iter().filter(|it| it.action.kind() == kind).count()
}

fn canaries(plan: &Plan) -> usize {
    let is_watch = |it: &Action| matches!(it, Action::Instance { operation: Operation::Ready { watch }, .. } if !watch.is_zero());
    plan.steps.iter().filter(|it| is_watch(&it.action)).count()
}

#[test]
fn new_code_has_a_canary_and_drains_members_only_if_it_restarts_a_service() {
    let mut world = deployed();
    for (role, name, restarts, drains) in
        [("app", "a", false, 0), ("app", "b", true, 2), ("db", "c", false, 0)]
    {
        revise(&mut world, role, name, restarts);
        let plan = world.apply(Intent::Apply);
        assert_eq!((count(&plan, "drain"), canaries(&plan)), (drains, 1), "{name}");
        assert!(plan.changes.iter().all(|it| it.action == ChangeAction::Reconfigure));
        assert_eq!(plan.changes.iter().filter(|it| it.restart).count(), drains);
    }
    revise(&mut world, "db", "d", true);
    assert!(world.plan(Intent::Apply).unwrap_err().downtime().contains(&"db".into()));
}

#[test]
fn the_verifier_refuses_to_give_a_serving_member_code_that_restarts_it() {
    let mut world = deployed();
    revise(&mut world, "app", "a", false);
    let (_, mut plan) = world.plan(Intent::Apply).unwrap();
    revise(&mut world, "app", "b", true);
    let target = world.lower(&Intent::Apply).unwrap();
    for step in &mut plan.steps {
        if let Action::Instance { operation: Operation::Configure { config }, .. } =
            &mut step.action
        {
            config.role_config = target.blueprint.roles["app"].role_config.id();
        }
    }
    assert!(verify(&world.model, &target, &plan).unwrap_err().detail.contains("without a restart"));
}

#[test]
fn the_verifier_refuses_a_converge_that_skips_a_member() {
    let world = deployed();
    let reruns = world.instances("app").into_iter().map(|it| it.id).collect();
    let (target, plan) =
        world.plan(Intent::Converge { reruns, restarts: BTreeSet::new() }).unwrap();
    assert_eq!((count(&plan, "configure"), count(&plan, "stop"), canaries(&plan)), (2, 0, 1));
    let refusal = verify(&world.model, &target, &Plan::default()).unwrap_err();
    assert!(refusal.detail.contains("is not configured again"), "{refusal}");
}

#[test]
fn any_revisions_and_converges_amid_crashes_get_safe_plans() {
    let round = (
        prop::collection::vec(0..3u8, 4),
        any::<u64>(),
        prop::collection::vec(0..1000usize, 0..150),
    );
    let strategy = (history(3, 3, 2), prop::collection::vec(round, 3));
    check(80, strategy, &["rerun", "resumed"], |(specs, rounds), meet| {
        let mut world = World::new(&specs[0].text);
        world.waivers.any_downtime = true;
        for (nth, (spec, (edits, chosen, choices))) in specs.iter().zip(rounds).enumerate() {
            let mut new = blueprint(&spec.text);
            new.constraints.clear();
            for role in
                new.roles.values_mut().filter(|it| matches!(it.build.method, Method::Script { .. }))
            {
                let build = Arc::make_mut(&mut role.build);
                build.method = Method::Puppet { class: "it".into() };
                build.hooks.remove(&Hook::Run);
            }
            new.keep_code_of(&world.blueprint);
            world.blueprint = new;
            let roles = Vec::from_iter(world.blueprint.roles.keys().cloned());
            for (role, edit) in roles.iter().zip(edits).filter(|it| it.1 > 0) {
                revise(&mut world, role.as_str(), &nth.to_string(), edit == 2);
            }
            for is_converge in [false, true] {
                let role = roles[chosen as usize % roles.len()].as_str();
                let members = if is_converge { world.instances(role) } else { Vec::new() };
                let (reruns, restarts) = (0..)
                    .zip(members)
                    .partition::<Vec<_>, _>(|it| chosen >> (8 + it.0 % 32) & 1 == 0);
                let [reruns, restarts] =
                    [reruns, restarts].map(|it| it.into_iter().map(|it| it.1.id).collect());
                let intent =
                    if is_converge { Intent::Converge { reruns, restarts } } else { Intent::Apply };
                let target = interrupt(&mut world, intent, &choices)?;
                target.reruns.iter().for_each(|_| meet("rerun"));
                world
                    .model
                    .instances
                    .values()
                    .filter(|it| it.awaits_rerun)
                    .for_each(|_| meet("resumed"));
                world.began(target);
                world.apply(Intent::Resume);
                prop_assert!(world.model.instances.values().all(|it| !it.awaits_rerun));
            }
        }
        Ok(())
    });
}
