//! Tests requested restarts, and the restarts that new variables need.

use std::sync::Arc;

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{Action, Operation, Plan};
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::Variable;
use ancor_compiler::verify::verify;
use proptest::prelude::*;

use crate::properties::{check, interrupt};
use crate::specs::history;
use crate::world::{TIERS, World, blueprint, scale};

fn restart(world: &World, role: &str) -> Intent {
    Intent::Restart(world.instances(role).into_iter().map(|it| it.id).collect())
}

fn stops(plan: &Plan) -> usize {
    plan.steps.iter().filter(|it| it.action.kind() == "stop").count()
}

/// The three tiers, in which `app` can reload and has these variables.
fn tiers_with(env: &str) -> String {
    let app = format!("{{ run: app, reload: hup, data: {{ a: {{ b: 1, c: 1 }} }}, env: {env} }}");
    TIERS.replace("{ run: app }", &app)
}

#[test]
fn a_restart_watches_a_canary_and_takes_one_member_out_at_a_time() {
    let mut world = World::deployed(&tiers_with("{}"));
    let plan = world.apply(restart(&world, "app"));
    let is_watch = |it: &Action| matches!(it, Action::Instance { operation: Operation::Ready { watch }, .. } if !watch.is_zero());
    assert_eq!((stops(&plan), plan.steps.iter().filter(|it| is_watch(&it.action)).count()), (2, 1));
    assert!(plan.downtime.is_empty());
    assert!(matches!(world.plan(restart(&world, "db")), Err(PlanError::Downtime(_))));
}

#[test]
fn new_data_restarts_a_service_only_if_a_variable_reads_it() {
    for (template, edit, new_member) in [
        ("plain", 0, 0),
        ("{{a.c}} {{ancor.index}}", 0, 0),
        ("{{a.b}}", 2, 0),
        ("{{json a}}", 2, 0),
        ("{{#each imports.db}}{{../a.b}}{{/each}}", 2, 2),
        (r#"{{addresses imports.db "sql"}}"#, 0, 2),
        ("{{#with (first imports.db)}}{{sql.secrets.password}}{{/with}}", 0, 0),
    ] {
        let spec = tiers_with(&format!("{{ IT: '{template}' }}"));
        let mut world = World::deployed(&spec);
        assert_eq!(stops(&world.edit(&spec.replace("b: 1", "b: 2"))), edit, "{template}");
        assert_eq!(stops(&world.apply(scale("db", 2))), new_member, "{template}");
    }
}

#[test]
fn new_outputs_restart_a_service_even_if_it_has_reloaded_since() {
    let spec = tiers_with("{ IT: '{{#each imports.db}}{{outputs.url}}{{/each}}' }");
    let mut world = World::deployed(&spec);
    world.blueprint = blueprint(&spec.replace("c: 1", "c: 2"));
    let (target, plan) = world.plan(Intent::Apply).unwrap();
    assert_eq!(stops(&plan), 0);
    // The outputs change while that plan runs.
    let apps = world.model.instances.values_mut().filter(|it| it.placement.role.as_str() == "app");
    apps.for_each(|it| it.is_outdated = true);
    world.model = world.model.after(&target, &plan);
    world.began(target);
    assert_eq!(stops(&world.apply(Intent::Resume)), 2);
}

#[test]
fn the_verifier_refuses_a_reload_in_place_of_a_restart() {
    let spec = tiers_with("{ IT: '{{a.b}}' }");
    let mut world = World::deployed(&spec);
    world.blueprint = blueprint(&spec.replace("c: 1", "c: 2"));
    let (mut target, mut plan) = world.plan(Intent::Apply).unwrap();
    target.restarts.insert(world.instances("app")[0].id.clone());
    assert!(verify(&world.model, &target, &plan).unwrap_err().detail.contains("does not restart"));

    world.blueprint = blueprint(&spec.replace("b: 1", "b: 2"));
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
fn any_variables_and_restarts_amid_crashes_get_safe_plans() {
    let templates = ["", "", "one", "two", "{{json imports}}", "{{imports.r0}}", "{{json this}}"];
    let variables = prop::collection::vec(prop::sample::select(templates.to_vec()), 4);
    let round = (variables, 0..1000usize, prop::collection::vec(0..1000usize, 0..150));
    let strategy = (history(3, 3, 2), prop::collection::vec(round, 3));
    check(80, strategy, &["restarted", "resumed"], |(specs, rounds), meet| {
        let mut world = World::new(&specs[0].text);
        world.waivers.any_downtime = true;
        for (spec, (variables, chosen, choices)) in specs.iter().zip(rounds) {
            world.blueprint = blueprint(&spec.text);
            world.blueprint.constraints.clear();
            for (role, template) in
                world.blueprint.roles.values_mut().zip(variables).filter(|it| !it.1.is_empty())
            {
                let env = [("IT".into(), Variable::Template(template.into()))];
                Arc::make_mut(&mut role.role_config).service.env = env.into_iter().collect();
            }
            for is_restart in [false, true] {
                let roles: Vec<_> = world.blueprint.roles.keys().collect();
                let intent = if is_restart {
                    restart(&world, roles[chosen % roles.len()].as_str())
                } else {
                    Intent::Apply
                };
                let target = interrupt(&mut world, intent, &choices)?;
                target.restarts.iter().for_each(|_| meet("restarted"));
                world
                    .model
                    .instances
                    .values()
                    .filter(|it| it.awaits_restart)
                    .for_each(|_| meet("resumed"));
                world.began(target);
                world.apply(Intent::Resume);
                prop_assert!(world.model.instances.values().all(|it| !it.awaits_restart));
            }
        }
        Ok(())
    });
}
