//! Tests jobs: the mistakes in them, and the place of a `before` job in a plan.

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::Plan;
use ancor_compiler::verify::{Guarantee, verify};
use insta::assert_snapshot;
use proptest::prelude::*;

use crate::front_end::check;
use crate::properties::{self, interrupt, without_each_edge};
use crate::world::{World, blueprint, scale};

/// The worker does not import `web`, so only the job orders the two.
fn spec(web: u32, worker: u32, job_role: &str) -> String {
    format!(
        "
roles:
  db: {{ exports: {{ sql: {{ type: single_port, protocol: tcp }} }}, implementations: {{ it: {{ run: db }} }} }}
  web: {{ min: 2, version: {web}, imports: {{ db: sql }}, implementations: {{ it: {{ run: web }} }} }}
  worker: {{ min: 2, version: {worker}, imports: {{ db: sql }}, implementations: {{ it: {{ run: work }} }} }}
jobs:
  migrate: {{ {job_role}, run: migrate, before: [web, worker] }}"
    )
}

fn in_web(web: u32, worker: u32) -> String {
    spec(web, worker, "role: web")
}

fn count(plan: &Plan, kind: &str) -> usize {
    plan.steps.iter().filter(|it| it.action.kind() == kind).count()
}

/// Whether every step that starts an instance of these roles waits for the plan's only job.
fn waits_for_job(plan: &Plan, rendered: &str, roles: &[&str]) -> bool {
    let mut follows = Vec::new();
    for step in &plan.steps {
        follows.push(step.action.kind() == "job" || step.after.iter().any(|&it| follows[it]));
    }
    let is_start = |line: &str| roles.iter().any(|it| line.contains(&format!(" start {it}/")));
    rendered.lines().zip(follows).all(|(line, follows)| follows || !is_start(line))
}

#[test]
fn mistakes_in_jobs_and_backups_are_reported() {
    assert_snapshot!(check(
        "
goals: { all: { roles: [db, web, idle, outside] } }
roles:
  db:
    exports: { sql: { type: single_port, protocol: tcp } }
    backup: { cron: daily, keep: 0, allow_downtime: sometimes }
  web: { imports: { db: sql, outside: sql } }
  idle: { min: 0 }
  outside:
    exports: { sql: { type: single_port, protocol: tcp, number: 1 } }
    external: { members: [{ certname: outside.example.org, address: 192.0.2.1 }] }
jobs:
  a: { run: x }
  b: { role: wbe, run: '' }
  c: { role: web, run: x, before: [wroker], timezone: Europe/Paris, timeout: 0 }
  d: { role: web, run: x, env: { A: b } }
  e: { role: outside, run: x }
  f: { role: idle, run: x, before: [web] }
  web: { image: x }
  g: { image: x, run: x, command: [y], cron: '61 * * * *' }"
    ));
}

#[test]
fn a_job_cannot_run_before_a_role_that_it_needs() {
    let found = check(&in_web(1, 1).replace("[web, worker]", "[web, db]"));
    assert!(
        found.contains("`migrate` cannot run before `db`, since it needs that role"),
        "{found}"
    );
}

#[test]
fn a_job_runs_once_for_each_version_of_its_role_and_replaces_no_instance() {
    let without_job = in_web(1, 1).split("jobs:").next().unwrap().to_owned();
    let mut world = World::deployed(&without_job);
    let added = world.edit(&in_web(1, 1));
    assert_eq!([count(&added, "job"), count(&added, "start")], [1, 0]);
    assert_eq!(count(&world.apply(scale("web", 3)), "job"), 0);
    assert_eq!(count(&world.edit(&in_web(1, 2)), "job"), 0);
    assert_eq!(count(&world.edit(&in_web(2, 3)), "job"), 1);
    assert_eq!(count(&world.edit(&without_job.replace("version: 1", "version: 3")), "job"), 0);
}

#[test]
fn the_verifier_refuses_every_plan_in_which_a_role_can_start_before_the_job() {
    let own_image = |version| {
        spec(version, version, &format!("image: 'tool:{version}', imports: {{ db: sql }}"))
    };
    for [old, new] in [[in_web(1, 1), in_web(2, 2)], [own_image(1), own_image(2)]] {
        let mut release = World::deployed(&old);
        release.blueprint = blueprint(&new);
        for world in [World::new(&old), release] {
            let (target, plan) = world.plan(Intent::Apply).unwrap();
            let waits =
                |it: &Plan| waits_for_job(it, &world.render(&target, it), &["web", "worker"]);
            assert!(count(&plan, "job") == 1 && waits(&plan));
            let unordered = Vec::from_iter(without_each_edge(&plan).filter(|it| !waits(&it.1)));
            assert!(!unordered.is_empty());
            for (edge, plan) in unordered {
                assert!(verify(&world.model, &target, &plan).is_err(), "{edge:?}");
            }

            let mut twice = plan.clone();
            let mut again = plan.steps.iter().find(|it| it.action.kind() == "job").unwrap().clone();
            again.after = (0..plan.steps.len()).collect();
            twice.steps.push(again);
            let broken = verify(&world.model, &target, &twice).unwrap_err().guarantee;
            assert!([Guarantee::Data, Guarantee::WellFormed].contains(&broken));
        }
    }
}

#[test]
fn after_any_crashes_the_job_is_planned_until_it_has_run_and_never_again() {
    let crashes = prop::collection::vec(prop::collection::vec(0..1000usize, 0..30), 1..4);
    properties::check(100, crashes, &["before the job", "after the job"], |crashes, meet| {
        let mut world = World::deployed(&in_web(1, 1));
        let old = world.model.instances.clone();
        world.blueprint = blueprint(&in_web(2, 2));
        let (mut intent, mut has_run) = (Intent::Apply, false);
        for choices in crashes {
            let target = interrupt(&mut world, intent, &choices)?;
            world.began(target);
            intent = Intent::Resume;
            let (target, plan) = world.plan(Intent::Resume).unwrap();
            if count(&plan, "job") == 0 {
                has_run = true;
                meet("after the job");
                continue;
            }
            meet("before the job");
            prop_assert!(!has_run && count(&plan, "job") == 1);
            prop_assert!(old.keys().all(|id| world.model.instances.contains_key(id)));
            let rendered = world.render(&target, &plan);
            prop_assert_eq!(count(&plan, "start"), 4, "{}", rendered);
            prop_assert!(waits_for_job(&plan, &rendered, &["web", "worker"]));
        }
        world.apply(Intent::Resume);
        Ok(())
    });
}

#[test]
fn arguments_follow_a_command_only_where_the_shell_takes_them_as_arguments() {
    let mut job = blueprint(&in_web(1, 1)).jobs["migrate"].clone();
    let mut command = |run: &str| {
        job.run = Some(run.into());
        assert_eq!(job.command(false).unwrap(), run);
        job.command(true)
    };
    for run in
        ["seed", "a && b\n", "awk '{print $1}'", r"echo \$1 '#' a#b 'é;'", r"find -exec x \;"]
    {
        assert_eq!(command(run), Some(format!(r#"{} "$@""#, run.trim_end())));
    }
    assert_eq!(command("seed # it's $1\n# more\n").unwrap(), r#"seed "$@""#);
    for run in [r#"a "$@"; b"#, r#"echo "it's $2""#, "echo ${1:-x};"] {
        assert_eq!(command(run).unwrap(), run);
    }
    for run in ["a;", "a &", "for x in 1; do a; done", "cat <<END\nx\nEND"] {
        assert_eq!(command(run), None, "{run}");
    }
}
