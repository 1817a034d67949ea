//! Tests the phases in which secrets and authorities are replaced, and guarantee 8.

use std::sync::Arc;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::credentials::Rotation;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{Action, Operation, Plan, Waivers};
use ancor_compiler::planner::PlanError;
use ancor_compiler::policy::Remedy;
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::system::{Failure, Faults, Phase};
use ancor_compiler::target::Target;
use ancor_compiler::verify::{Guarantee, verify};
use ancor_compiler::{emit, secret};
use proptest::prelude::*;
use serde_json::Value;

use crate::oracle::{Oracle, Verdict};
use crate::properties::{check, interrupt, without_each_edge};
use crate::specs::history;
use crate::world::{World, blueprint, data};

pub const SPEC: &str = "
x-it: &it { run: it, reload: hup }
roles:
  app: { imports: { db: sql }, rollout: { canaries: 0 }, implementations: { it: *it } }
  db:
    rollout: { canaries: 0 }
    exports: { sql: { type: single_port, protocol: tcp, secrets: [password] } }
    implementations: { it: { <<: *it, accepts_several_secrets: true } }
  other: { implementations: { it: *it } }";

fn password() -> Intent {
    Intent::RotateSecrets(Rotation {
        secrets: ["db/sql/password".into()].into(),
        ..Rotation::default()
    })
}

pub fn authority() -> Intent {
    Intent::RotateSecrets(Rotation { authority: true, ..Rotation::default() })
}

/// `SPEC`, in which both roles have the parameter `key` with this value.
fn with_parameter(spec: &str, value: &str) -> Blueprint {
    let text = spec.replace("  db:\n", "  db:\n    data: { key: { param: key } }\n");
    let text = text.replace("app: { ", "app: { data: { login: [{ param: key }] }, ");
    let text = format!("parameters: {{ key: {{ type: string, secret: true }} }}{text}");
    let values =
        Values { kept: [("key".into(), secret::marker(value))].into(), ..Values::default() };
    let spec = arml::check(&Source::new("spec.yaml", text), &values).spec.unwrap();
    resolve(&spec, &Sources::default(), &ResolveContext::stateless()).unwrap().blueprint
}

/// For each configure step, the role and what `show` finds in the data that the step sends.
pub fn sent(world: &World, intent: Intent, show: impl Fn(&Value) -> String) -> Vec<String> {
    let ((target, plan), mut model) = (world.plan(intent).unwrap(), world.model.clone());
    model.adopt(&target);
    let mut all = Vec::new();
    for step in &plan.steps {
        model.begin(&step.action);
        if let Action::Instance { id, operation: Operation::Configure { .. } } = &step.action {
            let data = emit::instance_data(&model, "production", &model.instances[id]).unwrap();
            all.push(format!("{}: {}", model.instances[id].placement.role, show(&data)));
        }
        model.finish(&step.action);
    }
    all
}

fn references(value: &Value) -> String {
    secret::references(value).join(" ").replace("db/sql/", "")
}

#[test]
fn exporters_accept_both_then_everyone_switches_and_then_exporters_drop_the_old() {
    let mut world = World::deployed(SPEC);
    let show = |data: &Value| {
        let sql = &data["exports"]["sql"];
        let (own, imported) = (references(&sql["secrets"]), references(&data["imports"]));
        format!("{own}{imported} [{}]", references(&sql["accepted_secrets"]))
    };
    assert_eq!(
        sent(&world, password(), show),
        [
            "db: password [password password#2]",
            "db: password#2 [password password#2]",
            "app: password#2 []",
            "db: password#2 [password#2]",
        ]
    );
    let plan = world.apply(password());
    assert!(plan.downtime.is_empty() && plan.changes.len() == 2);

    // Neither the same spec, nor a rollback, nor a rename undoes the rotation.
    assert_eq!([Intent::Apply, Intent::Rollback].map(|it| world.apply(it).steps.len()), [0, 0]);
    let renamed = SPEC.replace("db:", "pg:").replace("  pg:\n", "  pg:\n    renamed_from: db\n");
    assert!(world.edit(&renamed).last_phase.is_none());
    assert_eq!(references(&data(&world, "app")), "pg/sql/password#2");
}

#[test]
fn a_shared_parameter_with_a_new_value_goes_through_the_same_phases() {
    let mut world = World::new(SPEC);
    world.blueprint = with_parameter(SPEC, "old");
    world.apply(Intent::Apply);
    world.blueprint = with_parameter(SPEC, "new");
    let show = |data: &Value| {
        let accepted = references(&data["exports"]["sql"]["accepted_secrets"]["key"]);
        format!("{}{} [{accepted}]", references(&data["key"]), references(&data["login"]))
    };
    let expected = ["db: old [new old]", "db: new [new old]", "app: new []", "db: new [new]"];
    assert_eq!(sent(&world, Intent::Apply, show), expected);
}

/// A world that is about to change `key`, which `other` has too. `more` is the rest of that role.
fn with_third_holder(spec: &str, more: &str) -> World {
    let spec = spec
        .replace("other: { ", &format!("other: {{ data: {{ key: {{ param: key }} }}, {more}, "));
    let mut world = World::new(SPEC);
    world.blueprint = with_parameter(&spec, "old");
    world.apply(Intent::Apply);
    world.blueprint = with_parameter(&spec, "new");
    world
}

#[test]
fn every_role_that_has_a_shared_parameter_switches_in_the_second_phase() {
    for more in ["imports: { db: { channels: sql, observe: true } }", "min: 1"] {
        let mut world = with_third_holder(SPEC, more);
        let show = |data: &Value| references(&data["exports"]["sql"]["accepted_secrets"]["key"]);
        let mut all = sent(&world, Intent::Apply, show);
        all.retain(|it| !it.starts_with("app"));
        all[1..3].sort();
        assert_eq!(all, ["db: new old", "db: new old", "other: ", "db: new"]);

        // The old value stays accepted if the change is interrupted before `other` has switched.
        let (target, plan) = world.plan(Intent::Apply).unwrap();
        let other = world.instances("other")[0].id.clone();
        world.model.adopt(&target);
        for step in &plan.steps[..plan.last_phase.unwrap()] {
            if step.action.instance() != Some(&other) {
                world.model.begin(&step.action);
                world.model.finish(&step.action);
            }
        }
        world.began(target);
        assert_eq!(sent(&world, Intent::Resume, show), ["other: ", "db: new"]);
    }
}

#[test]
fn a_shared_parameter_is_downtime_only_for_the_exporter_that_accepts_one_value() {
    let spec = SPEC.replace("{ db: sql }", "{ db: sql, other: sql }");
    let mut world =
        with_third_holder(&spec, "exports: { sql: { type: single_port, protocol: tcp } }");
    assert_eq!(world.plan(Intent::Apply).err(), Some(PlanError::SecretSwap(vec!["other".into()])));
    world.waivers.downtime.insert("other".into());
    let (target, mut plan) = world.plan(Intent::Apply).unwrap();
    assert_eq!(plan.downtime, ["other".into()].into());

    plan.waivers = Waivers::default();
    let violation = verify(&world.model, &target, &plan).unwrap_err();
    assert_eq!(violation.guarantee, Guarantee::NoRefusedCredential);
}

#[test]
fn a_role_that_imports_itself_can_change_its_mind_about_a_parameters_new_value() {
    let spec = SPEC.replace("    exports:", "    min: 2\n    imports: { db: sql }\n    exports:");
    let mut world = with_third_holder(&spec, "min: 1");
    let (target, plan) = world.plan(Intent::Apply).unwrap();
    world.model.adopt(&target);
    let first = plan.steps.iter().find(|it| it.action.kind() == "configure").unwrap();
    world.model.begin(&first.action);
    world.model.finish(&first.action);
    world.began(target);
    world.blueprint = with_parameter(&spec, "third");
    assert!(world.apply(Intent::Apply).downtime.is_empty());
}

#[test]
fn rotating_is_downtime_if_the_exporter_accepts_one_value() {
    let mut world = World::deployed(&SPEC.replace(", accepts_several_secrets: true", ""));
    assert_eq!(world.plan(password()).err(), Some(PlanError::SecretSwap(vec!["db".into()])));
    world.waivers.downtime.insert("db".into());
    let (target, mut plan) = world.plan(password()).unwrap();
    assert_eq!(plan.downtime, ["db".into()].into());
    assert_eq!(sent(&world, password(), |_| String::new()), ["db: ", "app: "]);

    plan.waivers = Waivers::default();
    let violation = verify(&world.model, &target, &plan).unwrap_err();
    assert_eq!(violation.guarantee, Guarantee::NoRefusedCredential);
}

#[test]
fn only_a_variable_that_reads_what_changes_costs_a_restart() {
    let restarts = |role: &str, variable: &str| {
        let with = format!("{{ <<: *it, env: {{ A: '{variable}' }}");
        let spec = match role {
            "db" => SPEC.replace("{ <<: *it", &with),
            _ => SPEC.replacen("{ it: *it }", &format!("{{ it: {with} }} }}"), 1),
        };
        let mut world = World::deployed(&spec);
        world.waivers.any_downtime = true;
        world.apply(password()).steps.iter().filter(|it| it.action.kind() == "stop").count()
    };
    assert_eq!(restarts("db", "{{exports.sql.port}}"), 0);
    assert_eq!(restarts("db", "{{exports.sql.secrets.password}}"), 1);
    assert_eq!(restarts("db", "{{json exports.sql.accepted_secrets}}"), 2);
    assert_eq!(restarts("app", "{{#with (first imports.db)}}{{sql.secrets.password}}{{/with}}"), 1);
}

#[test]
fn a_member_whose_catalog_restarts_for_a_new_secret_is_never_only_reloaded() {
    let mut world = World::deployed(&SPEC.replace("app: { ", "app: { min: 2, "));
    let (_, reloading) = world.plan(password()).unwrap();
    let app = world.blueprint.roles.get_mut("app").unwrap();
    Arc::make_mut(&mut app.build).options.catalog.restarts_for_secrets = true;
    let (target, plan) = world.plan(password()).unwrap();
    assert_eq!(plan.steps.iter().filter(|it| it.action.kind() == "stop").count(), 2);
    assert!(verify(&world.model, &target, &reloading).is_err());
}

#[test]
fn an_observer_switches_before_the_old_value_is_dropped() {
    let spec =
        SPEC.replace("other: { ", "other: { imports: { db: { channels: sql, observe: true } }, ");
    let mut world = World::deployed(&spec);
    for version in ["password#2", "password#3"] {
        let sent = sent(&world, password(), |data| references(&data["imports"]));
        let switch = sent.iter().position(|it| *it == format!("other: {version}"));
        assert!(switch.is_some_and(|it| it > 0 && it < sent.len() - 1), "{sent:?}");
        world.apply(password());
    }
}

/// Rotations of one secret, a parameter and an authority, between roles of one and of two members.
fn rotations() -> Vec<(World, Target, Plan)> {
    let pairs =
        SPEC.replace("rollout: { canaries: 0 }\n", "rollout: { canaries: 0 }\n    min: 2\n");
    let pairs = pairs.replace("app: { ", "app: { min: 2, ");
    let planned = |world: World, intent| {
        let (target, plan) = world.plan(intent).unwrap();
        (world, target, plan)
    };
    let of_spec = |spec: &str| {
        let mut shared = World::new(spec);
        shared.blueprint = with_parameter(spec, "old");
        shared.apply(Intent::Apply);
        shared.blueprint = with_parameter(spec, "new");
        let mutual = World::deployed(&spec.replace("secrets: [password]", "tls: mutual"));
        [
            planned(World::deployed(spec), password()),
            planned(shared, Intent::Apply),
            planned(mutual, authority()),
        ]
    };
    [SPEC, &pairs].into_iter().flat_map(of_spec).collect()
}

#[test]
fn the_verifier_rejects_a_rotation_with_any_one_edge_removed() {
    for (world, target, plan) in rotations() {
        let shown = world.render(&target, &plan);
        assert!(matches!(
            Oracle::new(&world.model, &target, &plan).enumerate(None, 5000),
            Verdict::Safe
        ));
        for (edge, plan) in without_each_edge(&plan) {
            assert!(verify(&world.model, &target, &plan).is_err(), "less {edge:?}\n{shown}");
            let verdict = Oracle::new(&world.model, &target, &plan).enumerate(Some(edge), 5000);
            assert!(matches!(verdict, Verdict::Fault(_)), "less {edge:?}\n{shown}");
        }
    }
}

/// Removing an edge often leaves an instance's own steps unordered, which is rejected anyway. With
/// those kept in order, guarantee 8 is the only thing that the removal can break.
#[test]
fn it_is_guarantee_8_that_needs_the_edges_between_instances() {
    for (world, target, plan) in rotations() {
        let (shown, mut rejected) = (world.render(&target, &plan), 0);
        for (edge, mut plan) in without_each_edge(&plan) {
            for at in 0..plan.steps.len() {
                let own = plan.steps[at].action.instance();
                let before = plan.steps[..at]
                    .iter()
                    .rposition(|it| own.is_some() && it.action.instance() == own);
                plan.steps[at].after.extend(before);
            }
            let verdict = Oracle::new(&world.model, &target, &plan).enumerate(Some(edge), 20_000);
            match (verdict, verify(&world.model, &target, &plan).map_err(|it| it.guarantee)) {
                (Verdict::Safe, Ok(())) => {}
                (Verdict::Fault(_), Err(Guarantee::NoRefusedCredential)) => rejected += 1,
                (_, proof) => panic!("less {edge:?}: {proof:?}\n{shown}"),
            }
        }
        assert!(rejected >= 2, "{shown}");
    }
}

#[test]
fn rotations_amid_any_edits_crashes_and_failures_get_safe_plans() {
    let round = (0..6usize, 0..1000usize, prop::collection::vec(0..1000usize, 0..150));
    let strategy = (history(3, 2, 2), any::<bool>(), prop::collection::vec(round, 6));
    check(
        60,
        strategy,
        &["2 phases", "1 phases", "repaired", "edited"],
        |(specs, has_tls, rounds), meet| {
            let secured = |nth: usize| {
                let tls = if has_tls { r#""tls":true,"type""# } else { r#""type""# };
                let text =
                    specs[nth].text.replace(r#""secrets":null"#, r#""secrets":["password"]"#);
                let mut blueprint = blueprint(&text.replace(r#""type""#, tls));
                blueprint.constraints.clear();
                for role in blueprint.roles.values_mut() {
                    Arc::make_mut(&mut role.build).options.accepts_several_secrets = true;
                }
                blueprint
            };
            let mut world = World::new(&specs[0].text);
            (world.blueprint, world.waivers.any_downtime) = (secured(0), true);
            world.apply(Intent::Apply);
            for (kind, nth, choices) in rounds {
                let existing = Vec::from_iter(
                    world.model.instances.iter().filter(|it| it.1.phase > Phase::Planned),
                );
                let intent = match kind {
                    0 => {
                        let failure =
                            Failure { why: "planted".into(), remedy: Some(Remedy::Restart) };
                        let failed = [(existing[nth % existing.len()].0.clone(), failure)].into();
                        meet("repaired");
                        Intent::Repair(Faults { failed, ..Faults::default() })
                    }
                    1 => {
                        meet("edited");
                        world.blueprint = secured(nth % specs.len());
                        Intent::Apply
                    }
                    2 => Intent::Rollback,
                    _ => {
                        let references = (0..3).flat_map(|it| {
                            ["old", "new"].map(|channel| format!("r{it}/{channel}/password"))
                        });
                        let secrets =
                            references.enumerate().filter(|it| nth >> it.0 & 1 == 1).map(|it| it.1);
                        Intent::RotateSecrets(Rotation {
                            secrets: secrets.collect(),
                            authority: kind == 3,
                            ..Rotation::default()
                        })
                    }
                };
                let target = interrupt(&mut world, intent, &choices)?;
                meet(&format!("{} phases", target.phases.len()));
                world.began(target);
            }
            world.apply(Intent::Resume);
            Ok(())
        },
    );
}
