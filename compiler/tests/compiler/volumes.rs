//! Tests volumes, and the order of the steps that pass a volume to a replacement.

use ancor_compiler::lower::{Intent, LowerError};
use ancor_compiler::planner::PlanError;
use ancor_compiler::verify::Guarantee;
use insta::assert_snapshot;

use crate::front_end;
use crate::verifying::{check, last};
use crate::world::{World, blueprint, data, replace, scale};

const SPEC: &str = "
roles:
  app:
    imports: { db: sql }
    implementations: { it: { run: app, reload: hup } }
  db:
    sites: [a]
    exports: { sql: { type: single_port, protocol: tcp } }
    volumes: { data: { path: /data, size: 10GiB } }
    implementations: { it: { run: db, stateful: true } }";

fn volumes(world: &World, role: &str) -> Vec<String> {
    world.instances(role).iter().map(|it| it.volumes["data"].id.to_string()).collect()
}

#[test]
fn mistakes_in_volumes_are_reported() {
    assert_snapshot!(front_end::check(
        "
goals: { all: { roles: [a] } }
roles:
  a:
    volumes:
      Big-One: { path: /a, size: 1.5 tb }
      same: { path: /a/, size: 10 }
      up: { path: /a/../b, size: '1,5GiB' }
      bare: { path: data }"
    ));
}

#[test]
fn a_single_instance_stops_to_hand_over_its_volume_and_stays_listed_until_replaced() {
    let mut world = World::deployed(SPEC);
    let before = volumes(&world, "db");
    assert_eq!(data(&world, "db")["ancor"]["volumes"]["data"]["path"], "/data");
    assert_eq!(
        world.plan(replace(&world, "db")).unwrap_err(),
        PlanError::Handover(vec!["db".into()])
    );
    world.waivers.downtime.insert("db".into());
    let (target, plan) = world.plan(replace(&world, "db")).unwrap();
    assert_snapshot!(world.render(&target, &plan));
    assert_eq!((plan.downtime.len(), plan.data_loss.len()), (1, 0));
    world.apply(replace(&world, "db"));
    assert_eq!(volumes(&world, "db"), before);
}

#[test]
fn several_instances_hand_over_volumes_in_turn_without_downtime_even_at_a_full_site() {
    let spec = SPEC.replace("sites: [a]", "sites: [a]\n    min: 3\n    version: 1");
    let mut world = World::deployed(&spec);
    let before = volumes(&world, "db");
    world.capacity.insert("a".into(), 3);
    assert!(world.edit(&spec.replace("version: 1", "version: 2")).downtime.is_empty());
    assert_eq!(volumes(&world, "db"), before);
}

#[test]
fn creating_a_replacement_before_its_volume_is_freed_is_caught() {
    let mut world = World::deployed(SPEC);
    world.waivers.any_downtime = true;
    check(&world, replace(&world, "db"), Guarantee::Data, |plan| {
        last(plan, "create").after.clear();
        last(plan, "destroy").after.push(2)
    });
}

#[test]
fn volumes_survive_scaling_in_renames_and_removal_of_the_role_or_environment() {
    let mut world = World::deployed(SPEC);
    world.apply(scale("db", 2));
    let before = volumes(&world, "db");
    world.apply(scale("db", 1));
    let renamed =
        SPEC.replace("  db:\n", "  sql:\n    renamed_from: db\n").replace("db: sql", "sql: sql");
    world.waivers.any_downtime = true;
    world.edit(&renamed);
    world.apply(scale("sql", 2));
    assert_eq!(volumes(&world, "sql"), before);

    assert!(world.edit("roles: { app: {} }").notes.iter().any(|it| it.contains("volume purge")));
    world.apply(Intent::Teardown);
    assert_eq!((world.model.instances.len(), world.model.volumes.len()), (0, 2));
    world.edit(
        &renamed
            .replace("sql: sql", "last: sql")
            .replace("  sql:\n    renamed_from: db", "  last:\n    renamed_from: sql"),
    );
    assert_eq!(volumes(&world, "last"), before[..1]);
}

#[test]
fn a_volume_grows_in_place_but_neither_shrinks_nor_moves() {
    let mut world = World::deployed(SPEC);
    assert_eq!(world.edit(&SPEC.replace("10GiB", "20GiB")).steps, []);
    assert_eq!(world.model.volumes.values().next().unwrap().size.to_string(), "20GiB");
    world.blueprint = blueprint(SPEC);
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::Shrinks { .. })));
    assert_eq!(world.apply(Intent::Rollback).steps, []);

    world.blueprint = blueprint(&SPEC.replace("[a]", "[b]").replace("10GiB", "20GiB"));
    for _ in 0..2 {
        assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::DataMoves { .. })));
        let moved = world.blueprint.clone();
        world.blueprint = Default::default();
        world.apply(Intent::Teardown);
        world.blueprint = moved;
    }
}
