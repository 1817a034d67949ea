//! Tests plans that promote a replica to master.

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{ChangeAction, Plan};
use ancor_compiler::planner::PlanError;
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::verify::Guarantee;
use insta::assert_snapshot;

use crate::front_end;
use crate::verifying::{check, last};
use crate::world::{World, blueprint, checked, data, replace};

pub const SPEC: &str = "
x-db: &db
  exports: { sql: { type: single_port, protocol: tcp, secrets: [password] } }
  volumes: { data: { path: /data, size: 1GiB } }
  implementations: { it: { run: db, reload: hup, demote: d, position: p, promote: p } }
roles:
  app:
    imports: { master: sql, replica: sql }
    implementations: { it: { run: app, reload: hup } }
  master: { <<: *db, sites: [a], version: 1, failover: replica }
  replica: { <<: *db, sites: [a], min: 2, imports: { master: sql } }";

fn world() -> World {
    let mut world = World::deployed(SPEC);
    world.waivers.downtime.insert("master".into());
    world
}

#[test]
fn a_replica_that_could_not_take_over_is_an_error() {
    assert_snapshot!(front_end::check(
        "
x-sql: &sql { sql: { type: single_port, protocol: tcp } }
roles:
  a: { failover: nobody }
  b: { failover: b }
  c: { failover: follows_c, min: 2, exports: *sql }
  follows_c: { imports: { c: sql }, exports: *sql }
  d: { failover: follows_c }
  e: { failover: follows_e, exports: *sql }
  follows_e: { imports: { e: sql } }
  f: { failover: follows_f, exports: *sql, volumes: { data: { path: /d, size: 1G } } }
  follows_f: { imports: { f: sql }, exports: *sql }
  g: { failover: aloof }
  aloof: {}"
    ));
    let errors = resolve(
        &checked(&SPEC.replace(", position: p", "")),
        &Sources::default(),
        &ResolveContext::stateless(),
    );
    assert!(errors.unwrap_err()[0].message.contains("`position`"));
}

#[test]
fn the_old_master_stops_writing_first_and_its_volume_is_retained() {
    let mut world = world();
    let (old, replicas) = (world.instances("master").remove(0), world.instances("replica"));
    let (target, plan) = world.plan(replace(&world, "master")).unwrap();
    assert_snapshot!(world.render(&target, &plan));
    world.apply(replace(&world, "master"));

    let new = world.instances("master").remove(0);
    assert_eq!(
        (&new.name, new.address, &new.volumes),
        (&replicas[0].name, replicas[0].address, &replicas[0].volumes)
    );
    assert_eq!(world.instances("replica")[1], replicas[1]);
    for importer in ["app", "replica"] {
        let masters = data(&world, importer)["imports"]["master"].clone();
        assert_eq!(Vec::from_iter(masters.as_object().unwrap().keys()), [&new.name]);
    }
    let aside = world.model.volumes.iter().filter(|it| it.1.is_retained).map(|it| it.0);
    assert_eq!(Vec::from_iter(aside), [&old.volumes["data"].id]);
    assert_eq!(world.model.volumes.len(), 4);
    let secret = |role| data(&world, role)["exports"]["sql"]["secrets"].clone();
    assert_eq!(secret("master"), secret("replica"));
}

#[test]
fn a_failover_needs_a_downtime_waiver_for_its_pause_in_writes() {
    let unwaived = World::deployed(SPEC);
    assert_eq!(
        unwaived.plan(replace(&unwaived, "master")).unwrap_err(),
        PlanError::Failover(vec!["master".into()])
    );
    check(&world(), replace(&world(), "master"), Guarantee::Availability, |plan| {
        plan.waivers = Default::default()
    });
}

#[test]
fn a_new_version_or_site_promotes_a_temporary_replica() {
    let is_fresh = |plan: &Plan| {
        let promoted = plan.changes.iter().find(|it| it.action == ChangeAction::Promote).unwrap();
        plan.changes
            .iter()
            .any(|it| it.action == ChangeAction::Add && it.instance == promoted.instance)
    };
    for edit in [
        SPEC.replace("version: 1", "version: 2"),
        SPEC.replacen("[a]", "[b]", 1),
        SPEC.replace("[a]", "[b]"),
    ] {
        assert!(is_fresh(&world().edit(&edit)));
    }
    let mut world = world();
    let spread = SPEC.replace("sites: [a], min", "sites: [a, b], min");
    world.edit(&spread);
    assert!(!is_fresh(&world.edit(&spread.replace("sites: [a], version", "sites: [b], version"))));
    assert_eq!(world.instances("master")[0].site.as_str(), "b");
}

#[test]
fn once_the_old_master_may_be_demoted_a_rollback_does_not_return_to_it() {
    for (stop, keeps_old) in [("catch_up", true), ("demote", false), ("promote", false)] {
        let mut world = world();
        let old = world.instances("master");
        world.blueprint = blueprint(&SPEC.replace("version: 1", "version: 2"));
        let (target, plan) = world.plan(Intent::Apply).unwrap();
        world.model.adopt(&target);
        for step in &plan.steps {
            world.model.begin(&step.action);
            if step.action.kind() == stop {
                break;
            }
            world.model.finish(&step.action);
        }
        world.began(target);
        world.blueprint = blueprint(SPEC);
        world.apply(Intent::Rollback);
        assert_eq!(world.instances("master") == old, keeps_old, "{stop}");
    }
}

#[test]
fn promoting_before_the_demotion_is_caught() {
    let world = world();
    check(&world, replace(&world, "master"), Guarantee::Data, |plan| {
        let catch_up = plan.steps.iter().position(|it| it.action.kind() == "catch_up").unwrap();
        last(plan, "promote").after = vec![catch_up];
        let demote = plan.steps.iter().position(|it| it.action.kind() == "demote").unwrap();
        last(plan, "drain").after.push(demote);
    });
}
