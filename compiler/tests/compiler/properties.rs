//! Random specs, edits and crashes.

use std::cell::Cell;

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::Waivers;
use ancor_compiler::verify::verify;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::oracle;
use crate::world::{World, blueprint};

const ROLES: usize = 4;

/// Four roles whose imports may be weak or cyclic. Each varies in what replaces or reconfigures it.
fn spec() -> impl Strategy<Value = String> {
    let import = prop_oneof![6 => Just(None), 2 => Just(Some(false)), 1 => Just(Some(true))];
    let rarely = || prop::bool::weighted(0.2);
    let traits = (rarely(), rarely(), rarely(), rarely(), prop::bool::weighted(0.9));
    let role = (1..=3u32, prop::collection::vec(import, ROLES), traits);
    prop::collection::vec(role, ROLES).prop_map(|roles| {
        let exists = |at: usize| at == 0 || roles[at].2.4;
        let channel = |at: usize| if roles[at].2.3 { "new" } else { "old" };
        let role = |at: usize| {
            let (min, imports, (version, data, is_public, ..)) = &roles[at];
            let imports =
                imports.iter().enumerate().filter(|it| exists(it.0)).filter_map(|(to, weak)| {
                    Some((format!("r{to}"), json!({ "channels": channel(to), "weak": (*weak)? })))
                });
            let body = json!({
                "min": min, "version": version, "is_public": is_public,
                "data": { "role": format!("r{at}"), "varies": data },
                "exports": { channel(at): { "type": "single_port", "protocol": "tcp" } },
                "imports": imports.collect::<Value>(),
                "implementations": { "it": { "run": "x", "reload": at.is_multiple_of(2).then_some("x") } },
            });
            (format!("r{at}"), body)
        };
        json!({ "roles": (0..ROLES).filter(|&at| exists(at)).map(role).collect::<Value>() })
            .to_string()
    })
}

fn runner(cases: u32) -> TestRunner {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |it| it.parse().unwrap());
    let rng_seed = RngSeed::Fixed(2014);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

fn world(spec: &str) -> World {
    let mut world = World::new(spec);
    world.waivers = Waivers { any_downtime: true, ..Waivers::default() };
    world
}

fn choices(most: usize) -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..1000usize, 0..most)
}

#[test]
fn any_edit_after_any_crash_is_verified_safe_and_reaches_its_target() {
    let rounds = prop::collection::vec((spec(), choices(150), any::<bool>()), 1..4);
    let outcome = runner(60).run(&rounds, |rounds| {
        let mut world = world(&rounds[0].0);
        for (spec, choices, resumes) in rounds {
            world.blueprint = blueprint(&spec);
            let (target, plan) = world.plan(Intent::Apply).unwrap();
            let mut choices = choices.into_iter();
            let (model, fault) =
                oracle::run(&world.model, &target, &plan, |moves| Some(choices.next()? % moves));
            prop_assert_eq!(fault, None, "\n{}", world.render(&target, &plan));
            world.model = model;
            world.began(target);
            if resumes {
                world.apply(Intent::Resume);
            }
        }
        world.apply(Intent::Teardown);
        prop_assert_eq!(world.model, Default::default());
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

#[test]
fn the_verifier_rejects_every_missing_edge_that_the_oracle_can_exploit() {
    let exploited = Cell::new(0);
    let outcome = runner(150).run(&(spec(), spec(), any::<usize>()), |(old, new, pick)| {
        let mut world = world(&old);
        world.apply(Intent::Apply);
        world.blueprint = blueprint(&new);
        let (target, mut plan) = world.plan(Intent::Apply).unwrap();
        let edges = plan
            .steps
            .iter()
            .enumerate()
            .flat_map(|(id, it)| (0..it.after.len()).map(move |nth| (id, nth)));
        let edges: Vec<_> = edges.collect();
        let Some(&(step, nth)) = edges.get(pick % edges.len().max(1)) else { return Ok(()) };
        plan.steps[step].after.remove(nth);

        // Running the latest step first makes the most of a missing edge.
        let (_, fault) = oracle::run(&world.model, &target, &plan, |moves| Some(moves - 1));
        if let Some(fault) = fault {
            exploited.set(exploited.get() + 1);
            let verdict = verify(&world.model, &target, &plan);
            prop_assert!(verdict.is_err(), "{fault}\n{}", world.render(&target, &plan));
        }
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    assert!(exploited.get() > 10, "only {} cases were unsafe", exploited.get());
}
