//! Tests the plans that restore a backup, and those that stop an instance to copy its volumes.

use std::collections::BTreeSet;

use ancor_compiler::backup::{Archive, Contents};
use ancor_compiler::lower::Intent;
use ancor_compiler::plan::Plan;
use ancor_compiler::planner::PlanError;
use ancor_compiler::verify::verify;
use proptest::prelude::*;

use crate::properties::{check, without_each_edge};
use crate::world::{World, blueprint};

const SPEC: &str = "
x-db: &db
  exports: { sql: { type: single_port, protocol: tcp } }
  volumes: { data: { path: /data, size: 1GiB } }
  implementations:
    it: { run: db, reload: x, demote: x, position: x, promote: x, backup: x, restore: x }
roles:
  db: { <<: *db, failover: replica, is_public: true }
  replica: { <<: *db, imports: { db: sql } }
  files:
    exports: { nfs: { type: single_port, protocol: tcp } }
    volumes: { data: { path: /data, size: 1GiB } }
    implementations: { it: { run: files } }
  web:
    min: 2
    exports: { http: { type: single_port, protocol: tcp } }
    imports: { db: sql, replica: sql, files: nfs }
    implementations: { it: { run: web, reload: x } }
  lb: { imports: { web: http }, implementations: { it: { run: lb, reload: x } } }
  other: { implementations: { it: { run: other } } }";

fn backup_of(role: &str) -> Contents {
    let volume = (role == "files").then(|| "data".into());
    let archives = vec![Archive { index: 1, volume, snapshot: "snapshot".into() }];
    Contents { id: format!("of-{role}"), role: role.into(), archives, is_partial: false }
}

fn restore(roles: &[&str]) -> Intent {
    Intent::Restore(roles.iter().map(|it| backup_of(it)).collect())
}

fn deployed() -> World {
    let mut world = World::deployed(SPEC);
    world.waivers.any_downtime = true;
    world
}

/// The steps of these kinds, each as its kind and its instance.
fn steps_of(rendered: &str, kinds: &[&str]) -> Vec<String> {
    let words = rendered.lines().map(|it| Vec::from_iter(it.split(' ')));
    words.filter(|it| kinds.contains(&it[1])).map(|it| it[1..3].join(" ")).collect()
}

/// For each step, all the steps that it waits for.
fn ancestors(plan: &Plan) -> Vec<BTreeSet<usize>> {
    let mut all: Vec<BTreeSet<usize>> = Vec::new();
    for step in &plan.steps {
        all.push(step.after.iter().flat_map(|&it| all[it].iter().copied().chain([it])).collect());
    }
    all
}

/// Whether, in every order, the users stop first, the data is saved and loaded, and the users start last.
fn is_in_order(plan: &Plan, rendered: &str) -> bool {
    let rank = |line: &str| {
        let is_user = [" web/", " lb/"].iter().any(|it| line.contains(it));
        match line.split(' ').nth(1).unwrap() {
            "stop" if is_user => Some(0),
            "conceal" => Some(0),
            "backup" => Some(1),
            "restore" => Some(2),
            "expose" => Some(3),
            "start" if is_user || line.contains(" replica/") => Some(3),
            _ => None,
        }
    };
    let ranked =
        Vec::from_iter(rendered.lines().enumerate().filter_map(|it| Some((it.0, rank(it.1)?))));
    let ancestors = ancestors(plan);
    ranked.iter().all(|late| {
        ranked.iter().all(|early| early.1 >= late.1 || ancestors[late.0].contains(&early.0))
    })
}

#[test]
fn a_restore_stops_the_users_saves_the_old_data_and_seeds_a_new_replica() {
    let mut world = deployed();
    let (target, plan) = world.plan(restore(&["db"])).unwrap();
    let rendered = world.render(&target, &plan);
    let steps = steps_of(&rendered, &["stop", "backup", "restore", "start"]);
    assert!(
        is_in_order(&plan, &rendered)
            && !rendered.contains("other/")
            && !rendered.contains("files/")
    );
    assert_eq!([&steps[0], steps.last().unwrap()], ["stop lb/1", "start lb/1"]);
    assert_eq!(steps_of(&rendered, &["backup", "restore"]), ["backup db/1", "restore db/1"]);

    assert_eq!(steps_of(&rendered, &["conceal", "expose"]), ["conceal db/1", "expose db/1"]);

    let [master, replica, web] = ["db", "replica", "web"].map(|it| world.instances(it));
    world.apply(restore(&["db"]));
    assert_eq!([world.instances("db"), world.instances("web")], [master, web]);
    assert_ne!(world.instances("replica")[0].volumes["data"].id, replica[0].volumes["data"].id);
}

#[test]
fn a_restore_and_a_copy_of_a_single_instance_need_the_downtime_waiver() {
    let mut world = World::deployed(SPEC);
    let copy = || Intent::Backup(["files".into()].into());
    for intent in [restore(&["db"]), restore(&["files"]), copy()] {
        assert!(matches!(world.plan(intent), Err(PlanError::Backup(_) | PlanError::Restore(_))));
    }
    world.waivers.downtime.insert("files".into());
    assert!(matches!(world.plan(restore(&["files"])), Err(PlanError::Restore(_))));
    let (target, plan) = world.plan(copy()).unwrap();
    let steps = steps_of(&world.render(&target, &plan), &["stop", "backup", "start"]);
    assert_eq!(steps, ["stop files/1", "backup files/1", "start files/1"]);
    assert!(format!("{:?}", plan.steps).contains("Ready { watch: 0ns }"));
}

#[test]
fn the_verifier_refuses_every_restore_whose_order_has_a_gap() {
    for role in ["db", "files"] {
        let world = deployed();
        let (target, plan) = world.plan(restore(&[role])).unwrap();
        let is_safe = |it: &Plan| is_in_order(it, &world.render(&target, it));
        let unsafe_plans = Vec::from_iter(without_each_edge(&plan).filter(|it| !is_safe(&it.1)));
        assert!(is_safe(&plan) && unsafe_plans.len() >= 3);
        for (edge, plan) in unsafe_plans {
            assert!(verify(&world.model, &target, &plan).is_err(), "{role} {edge:?}");
        }
    }
}

#[test]
fn a_backup_that_does_not_fit_is_refused_with_the_remedy() {
    let mut world = deployed();
    let refusal = |world: &World, role| world.lower(&restore(&[role])).unwrap_err().to_string();
    assert!(refusal(&world, "absent").contains("no such role"));
    assert!(refusal(&world, "replica").contains("the replicas of `db`"));
    assert!(refusal(&world, "web").contains("no `restore` hook"));
    world.edit(&SPEC.replace("  files:\n", "  files:\n    min: 2\n"));
    assert!(refusal(&world, "files").contains("`ancor role scale files 1`"));
}

#[test]
fn a_role_without_hooks_is_copied_before_a_migration_only_if_it_asks_for_backups() {
    let job = "\njobs: { migrate: { role: web, run: x, before: [web] } }";
    let (key, copy) = ("    backup: { keep: 1 }\n", vec!["backup files/1"]);
    // Hooks that arrive with the migration come too late for it.
    let hooks = "run: files, backup: x, restore: x";
    for (key, run, expected) in
        [("", "run: files", vec![]), (key, "run: files", copy.clone()), (key, hooks, copy)]
    {
        let (mut world, spec) = (deployed(), SPEC.replace("run: files", run));
        world.observed.takes_backups = true;
        world.blueprint =
            blueprint(&(spec.replace("  files:\n", &format!("  files:\n{key}")) + job));
        let (target, plan) = world.plan(Intent::Apply).unwrap();
        let steps = steps_of(&world.render(&target, &plan), &["backup", "job"]);
        assert_eq!(steps, [expected, vec!["job web/1"]].concat());
    }
}

#[test]
fn a_release_that_is_deployed_after_a_restore_migrates_again() {
    let release = |version: u32| {
        let other = format!("{{ version: {version}, implementations: {{ it: {{ before_rollout: x,");
        let spec = SPEC
            .replace("run: web,", "run: web, before_rollout: x,")
            .replace("  web:\n", &format!("  web:\n    version: {version}\n"))
            .replace("other: { implementations: { it: {", &format!("other: {other}"));
        blueprint(&(spec + "\njobs: { migrate: { role: web, run: x, before: [web] } }"))
    };
    let run = |world: &mut World, version, intent: Intent| {
        world.blueprint = release(version);
        let (target, plan) = world.plan(intent.clone()).unwrap();
        let steps = steps_of(&world.render(&target, &plan), &["before_rollout", "job"]);
        world.apply(intent);
        Vec::from_iter(steps.iter().map(|it| it.split('/').next().unwrap())).join(", ")
    };
    let undo = [(1, Intent::Rollback), (1, restore(&["db"])), (1, Intent::Apply)];
    let restore_first = [(2, restore(&["db"])), (2, Intent::Apply), (1, Intent::Rollback)];
    for (changes, expected) in [
        (&undo[..1], ""),
        (&undo[..], "before_rollout web, job web"),
        (&restore_first[..], "before_rollout web, job web"),
    ] {
        let mut world = deployed();
        for version in [1, 2] {
            assert!(run(&mut world, version, Intent::Apply).contains("before_rollout other"));
        }
        for (version, intent) in changes {
            assert_eq!(run(&mut world, *version, intent.clone()), "");
        }
        assert_eq!(run(&mut world, 2, Intent::Apply), expected);
    }
}

#[test]
fn after_any_crashes_a_restore_is_resumed_and_loads_each_backup_once() {
    let roles = prop::sample::select(vec![vec!["db"], vec!["files"], vec!["db", "files"]]);
    let crashes = prop::collection::vec(prop::collection::vec(0..1000usize, 0..60), 1..4);
    check(150, (roles, crashes), &["not loaded", "loaded"], |(roles, crashes), meet| {
        let mut world = deployed();
        let (mut intent, mut done) = (restore(&roles), Vec::new());
        for choices in crashes {
            let (target, plan) = world.plan(intent).unwrap();
            let mut order: Vec<usize> = Vec::new();
            for choice in choices {
                let can_run = |id: &usize| {
                    !order.contains(id) && plan.steps[*id].after.iter().all(|it| order.contains(it))
                };
                let next = Vec::from_iter((0..plan.steps.len()).filter(can_run));
                order.extend(next.get(choice % next.len().max(1)));
            }
            let part = Plan {
                steps: order.iter().map(|&it| plan.steps[it].clone()).collect(),
                ..Plan::default()
            };
            done.extend(steps_of(&world.render(&target, &part), &["backup", "restore"]));
            meet(if done.iter().any(|it| it.starts_with("restore")) {
                "loaded"
            } else {
                "not loaded"
            });
            world.model = world.model.after(&target, &part);
            world.began(target);
            intent = Intent::Resume;
        }
        let (target, plan) = world.plan(Intent::Resume).unwrap();
        done.extend(steps_of(&world.render(&target, &plan), &["backup", "restore"]));
        for role in roles {
            let own = Vec::from_iter(done.iter().filter(|it| it.contains(role)).cloned());
            prop_assert_eq!(own, [format!("backup {role}/1"), format!("restore {role}/1")]);
        }
        world.apply(Intent::Resume);
        Ok(())
    });
}

#[test]
fn a_purged_volume_goes_only_to_its_own_index() {
    let mut backup = Contents { is_partial: true, ..backup_of("files") };
    backup.archives[0].index = 2;
    let refusal = deployed().lower(&Intent::Restore(vec![backup])).unwrap_err().to_string();
    assert!(refusal.contains("`ancor role scale files 2`"), "{refusal}");
}
