//! Tests plans for stable identities, quorums, migrations and observers.

use std::collections::BTreeSet;

use ancor_compiler::lower::{Intent, LowerError};
use ancor_compiler::plan::{Plan, Reason, Step};
use ancor_compiler::planner::PlanError;
use ancor_compiler::verify::verify;
use insta::assert_snapshot;

use crate::front_end::check;
use crate::world::{TIERS, World, blueprint, data, scale};

const QUORUM: &str = "
constraints: [ready(node) >= majority(node)]
roles:
  node:
    min: 3
    version: 1
    identity: stable
    rollout: { max_unavailable: 100%, max_in_flight: 100% }
    exports: { peer: { type: single_port, protocol: tcp } }
    imports: { node: peer }
    implementations: { it: { run: it, reload: it } }
";

fn kinds(plan: &Plan, kind: &str) -> usize {
    plan.steps.iter().filter(|it| it.action.kind() == kind).count()
}

#[test]
fn stable_members_change_one_at_a_time_regardless_of_reload_and_rollout() {
    for spec in [
        QUORUM.to_owned(),
        QUORUM.replace(", reload: it", ""),
        QUORUM.replace("rollout:", "x-none:"),
    ] {
        let mut world = World::deployed(&spec);
        let identities = |world: &World| {
            Vec::from_iter(
                world.instances("node").into_iter().map(|it| (it.name, it.address, it.ports)),
            )
        };
        let first = identities(&world);
        world.apply(scale("node", 7));
        world.apply(scale("node", 3));
        let plan = world.edit(&spec.replace("version: 1", "version: 2"));
        assert!(plan.downtime.is_empty() && kinds(&plan, "create") == 3);
        assert_eq!(identities(&world), first);
        world.apply(Intent::Teardown);
    }
    let world = World::deployed(&QUORUM.replace("constraints", "x-none"));
    let (target, mut plan) = world.plan(scale("node", 5)).unwrap();
    let creates: Vec<_> =
        (0..plan.steps.len()).filter(|&it| plan.steps[it].action.kind() == "create").collect();
    plan.steps[creates[1]].after = plan.steps[creates[0]].after.clone();
    assert!(verify(&world.model, &target, &plan).unwrap_err().to_string().contains("down at once"));
}

#[test]
fn an_interrupted_stable_replacement_resumes_even_if_the_identity_is_dropped() {
    let (free, mut cuts) = (QUORUM.replace("constraints", "x-none"), 0..);
    for cut in cuts.by_ref() {
        let mut world = World::deployed(&free);
        let upgraded = free.replace("version: 1", "version: 2");
        world.blueprint = blueprint(&upgraded);
        let (target, plan) = world.plan(Intent::Apply).unwrap();
        let Some(done) = plan.steps.get(..cut) else { break };
        world.model.adopt(&target);
        for step in done {
            world.model.begin(&step.action);
            world.model.finish(&step.action);
        }
        world.began(target);
        let (_, rest) = world.plan(Intent::Resume).unwrap();
        let mut starts = rest.steps.iter().filter(|it| it.action.kind() == "start");
        assert!(starts.all(|it| it.reason == Reason::Replace), "after {cut} steps");
        world.edit(&upgraded.replace("identity: stable", ""));
    }
    assert!(cuts.start > 20);
}

#[test]
fn a_majority_is_computed_from_the_target_count() {
    let mut world = World::deployed(&QUORUM.replace("min: 3", "min: 2"));
    world.blueprint =
        blueprint(&QUORUM.replace("min: 3", "min: 2").replace("version: 1", "version: 2"));
    assert!(matches!(world.plan(Intent::Apply), Err(PlanError::Conflict(_))));
    world.apply(scale("node", 3));
}

#[test]
fn a_stable_member_cannot_move() {
    let mut world = World::deployed(&QUORUM.replace("min: 3", "min: 3\n    sites: [a]"));
    world.blueprint = blueprint(&QUORUM.replace("min: 3", "min: 3\n    sites: [b]"));
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::StableMoves { .. })));
}

#[test]
fn a_migration_comes_before_every_other_new_instance_and_follows_a_rename() {
    let spec = TIERS.replace("run: app", "run: app, before_rollout: migrate");
    let mut world = World::new(&spec);
    let (target, mut plan) = world.plan(Intent::Apply).unwrap();
    let step = plan.steps.iter().position(|it| it.action.kind() == "before_rollout").unwrap();
    let (own, earlier) =
        (plan.steps[step].action.instance().cloned(), plan.steps[step].after.clone());
    for other in plan
        .steps
        .iter_mut()
        .filter(|it| it.after.contains(&step) && it.action.instance() != own.as_ref())
    {
        other.after.retain(|&it| it != step);
        other.after.extend(&earlier);
    }
    assert!(
        verify(&world.model, &target, &plan).unwrap_err().to_string().contains("before_rollout")
    );

    assert_eq!(kinds(&world.apply(Intent::Apply), "before_rollout"), 1);
    world.edit(
        &spec
            .replace("  app:\n", "  web:\n    renamed_from: app\n")
            .replace("{ app: http }", "{ web: http }"),
    );
    assert_eq!(kinds(&world.apply(scale("web", 4)), "before_rollout"), 0);
}

#[test]
fn a_migration_comes_before_the_new_instances_of_roles_that_share_its_imports() {
    let spec = |version: u32, worker: &str| {
        let others = format!(
            "  worker: {{ imports: {{ db: sql }}, implementations: {{ it: {{ run: w{version}{worker} }} }} }}\n  \
               other: {{ implementations: {{ it: {{ run: o{version} }} }} }}"
        );
        TIERS.replace("run: app", &format!("run: app{version}, before_rollout: migrate")) + &others
    };
    for worker in ["", ", before_rollout: too"] {
        let mut world = World::deployed(&spec(1, worker));
        world.blueprint = blueprint(&spec(2, worker));
        let (target, mut plan) = world.plan(Intent::Apply).unwrap();
        let step_of = |kind: &str, role: &str| {
            let ids = Vec::from_iter(target.instances_of(&role.into()).iter().map(|it| &it.id));
            let is_it = |it: &Step| {
                it.action.kind() == kind && it.action.instance().is_some_and(|it| ids.contains(&it))
            };
            plan.steps.iter().position(is_it).unwrap()
        };
        let (migration, starts) =
            (step_of("before_rollout", "app"), ["worker", "other"].map(|it| step_of("start", it)));
        let mut later = BTreeSet::from([migration]);
        for (id, step) in plan.steps.iter().enumerate() {
            later.extend(step.after.iter().any(|it| later.contains(it)).then_some(id));
        }
        assert_eq!(starts.map(|it| later.contains(&it)), [true, false]);

        // The verifier must refuse the same plan if a worker does not wait for the migration.
        let workers = &target.instances_of(&"worker".into())[0].id;
        let earlier = plan.steps[migration].after.clone();
        for step in plan.steps.iter_mut().filter(|it| it.action.instance() == Some(workers)) {
            if let Some(nth) = step.after.iter().position(|&it| it == migration) {
                step.after.splice(nth..=nth, earlier.clone());
            }
        }
        let violation = verify(&world.model, &target, &plan).unwrap_err().to_string();
        assert!(violation.contains("before_rollout"), "{violation}");
    }
}

#[test]
fn an_observer_has_every_member_that_exports_its_channels_and_nothing_waits_for_it() {
    let monitor = r#"  monitor: { imports: { "*": { channels: [http], observe: true } }, implementations: { it: { run: it } } }"#;
    let mut world = World::deployed(&format!("{TIERS}{monitor}"));
    let (target, plan) =
        world.plan(Intent::Replace([world.instances("app")[0].id.clone()].into())).unwrap();
    assert!(
        plan.changes.iter().all(|it| it.role.as_str() != "monitor") && kinds(&plan, "observe") == 2
    );
    assert!(target.firewalls["app"].importers["http"].contains_key("monitor"));
    world.apply(scale("app", 3));
    let imports = data(&world, "monitor")["imports"].clone();
    assert_eq!(
        imports
            .as_object()
            .unwrap()
            .values()
            .map(|it| it.as_object().unwrap().len())
            .collect::<Vec<_>>(),
        [3, 1]
    );
    let guarded = "  more: { exports: { http: { type: single_port, protocol: tcp, secrets: [key] } }, implementations: { it: { run: it } } }";
    assert_eq!(world.edit(&format!("{TIERS}{monitor}\n{guarded}")).changes.len(), 1);
    assert!(data(&world, "monitor")["imports"]["more"].to_string().contains("more/http/key"));
    world.edit(TIERS);
}

#[test]
fn mistakes_in_identity_public_observe_and_policies_are_reported() {
    assert_snapshot!(check(
        r#"
constraints: [ready(a) >= majority(*), ready(a) >= majority(z), ready(a) >= majorty(a)]
roles:
  a:
    identity: stabel
    exports:
      x: { type: single_port, protocol: tcp, public: [10.1.2.3/8, "::/0", 10.0.0.0/33] }
    imports: { "*": x }
    repair: { after: 0, actions: [replace, restart] }
    rotate: { every: monthly }
  b:
    imports: { "*": { channels: [metric], observe: true } }
    scale: { metric: cpu, target: "60,5", tolerance: 0.1, schedule: [{ cron: "0 8 * *", for: 1h, min: 2, timezone: CEST }] }
"#
    ));
}
