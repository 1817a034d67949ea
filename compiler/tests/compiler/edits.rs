//! Tests which instances an edit of the spec changes, and which it leaves alone.

use ancor_compiler::emit;
use ancor_compiler::lower::{Intent, LowerError};
use ancor_compiler::plan::{ChangeAction, Plan};
use ancor_compiler::planner::PlanError;
use serde_json::{Value, json};

use crate::world::{TIERS, World, blueprint, scale};

fn reasons(plan: &Plan) -> Vec<&str> {
    let mut reasons: Vec<_> = plan.changes.iter().map(|change| change.reason.as_str()).collect();
    reasons.dedup();
    reasons
}

fn data(world: &World, id: &ancor_compiler::name::InstanceId) -> Value {
    emit::instance_data(&world.model, "production", &world.model.instances[id]).unwrap()
}

fn sites(world: &World, role: &str) -> String {
    world.instances(role).iter().map(|it| it.site.as_str()).collect()
}

#[test]
fn reordering_the_yaml_changes_nothing() {
    let spec = format!("{TIERS}constraints: [ready(db) >= 1, ready(app)  >= 1]")
        .replace("max: 5", "sites: [a, b]");
    let sorted = serde_yaml::from_str::<Value>(&spec).unwrap().to_string();
    let reordered = sorted
        .replace(r#"["a","b"]"#, r#"["b","a"]"#)
        .replace(r#""ready(db) >= 1","ready(app)  >= 1""#, r#""ready(app) >= 1","ready(db) >= 1""#);
    assert_ne!(sorted, reordered);
    assert_eq!(blueprint(&reordered), blueprint(&spec));
    assert_eq!(World::deployed(&spec).edit(&reordered).steps, []);
}

#[test]
fn a_scaled_count_and_its_instances_survive_an_unrelated_edit() {
    let mut world = World::deployed(TIERS);
    world.apply(scale("app", 4));
    let before = world.instances("app");
    let plan =
        world.edit(&TIERS.replace("run: lb", "data: { log: { level: 2, to: file } }, run: lb"));
    assert_eq!((world.instances("app"), plan.changes.len()), (before, 1));

    let plan = world
        .edit(&TIERS.replace("run: lb", "data: { log: { level: 3, to: file }, k: v }, run: lb"));
    let expected = json!([
        { "role": "lb", "key": "k", "old": null, "new": "v" },
        { "role": "lb", "key": "log.level", "old": 2, "new": 3 },
    ]);
    assert_eq!(json!(plan.data), expected);
}

#[test]
fn roles_with_the_same_hooks_keep_their_own_stateful_setting() {
    let spec = "roles: { a: { version: 1, implementations: { it: { run: x, stateful: true } } },
                         b: { version: 1, implementations: { it: { run: x } } } }";
    let mut world = World::deployed(spec);
    world.waivers.data_loss = true;
    let a = world.instances("a").remove(0).name;
    assert_eq!(world.edit(&spec.replace("version: 1", "version: 2")).data_loss, [a]);
}

#[test]
fn a_renamed_role_keeps_its_instances_and_count_and_a_rollback_restores_its_name() {
    let old = TIERS.replace("run: app", "run: app, reload: hup");
    let new = old
        .replace("{ app: http }", "{ shop: http }")
        .replace("  app:\n", "  shop:\n    renamed_from: app\n");
    let mut world = World::deployed(&old);
    world.apply(scale("app", 3));
    let (before, lb) = (world.instances("app"), world.instances("lb").remove(0).id);
    let had = data(&world, &lb);

    world.blueprint = blueprint(&new);
    let (target, _) = world.plan(Intent::Apply).unwrap();
    world.model.adopt(&target);
    assert_eq!(data(&world, &lb), had, "data keeps the old name until it is configured");
    world.began(target);
    let plan = world.apply(Intent::Resume);
    assert_eq!(reasons(&plan), ["app is renamed to shop", "its role is renamed from app"]);
    assert!(world.instances("shop").iter().map(|it| &it.name).eq(before.iter().map(|it| &it.name)));
    assert_eq!(data(&world, &lb)["imports"], json!({ "shop": had["imports"]["app"] }));
    assert_eq!(data(&world, &before[0].id)["ancor"]["role"], "shop");
    assert_eq!(world.edit(&new).steps, []);

    world.blueprint = blueprint(&old);
    world.apply(Intent::Rollback);
    assert_eq!(world.instances("app"), before);
}

#[test]
fn a_role_cannot_take_over_from_another_if_both_are_deployed() {
    let mut world = World::deployed("roles: { a: , b: }");
    world.blueprint = blueprint("roles: { b: { renamed_from: a } }");
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::RenameClash { .. })));
}

#[test]
fn instances_spread_evenly_and_move_only_when_the_sites_change() {
    let spec = |sites: &str| format!("roles: {{ w: {{ sites: [{sites}] }} }}");
    let mut world = World::deployed(&spec("a"));
    world.apply(scale("w", 5));
    let plan = world.edit(&spec("a, b"));
    assert_eq!((sites(&world, "w").as_str(), plan.changes.len()), ("aaabb", 4));
    assert!(plan.changes[0].reason.ends_with("it moves from a to b"));

    for _ in 0..2 {
        world.apply(Intent::Remove(world.instances("w")[3].id.clone()));
    }
    assert_eq!(world.edit(&spec("a, b")).steps, []);
    world.apply(scale("w", 5));
    world.apply(scale("w", 2));
    assert_eq!(sites(&world, "w"), "ab");
    world.edit(&spec("b"));
    assert!(world.model.networks.keys().eq([&"b".into()]));
}

#[test]
fn a_system_can_move_to_an_unconnected_site_only_with_all_its_roles() {
    let at = |site: &str| TIERS.replace("    exports", &format!("    sites: {site}\n    exports"));
    let mut world = World::new(&at("a"));
    for site in ["a", "b"] {
        (world.site(site).reach, world.site(site).shares_network) = (site.into(), false);
        world.site(site).network_bits = 12;
    }
    world.apply(Intent::Apply);
    world.blueprint = blueprint(&at("a").replacen("sites: a", "sites: b", 1));
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::NoRoute { .. })));
    world.waivers.data_loss = true;
    let plan = world.edit(&at("b"));
    assert!(
        plan.downtime.is_empty()
            && plan.changes.iter().all(|it| it.action != ChangeAction::Reconfigure)
    );
}

#[test]
fn an_old_importer_is_never_given_a_member_that_lacks_what_it_requires() {
    let spec = |engine: &str| {
        let app = format!("reload: hup, run: app-{engine}, requires: {{ db: {engine} }}");
        let db = format!("run: {engine}, provides: {engine}");
        TIERS.replace("run: app", &app).replace("run: db, stateful: true", &db)
    };
    let mut world = World::deployed(&spec("mysql"));
    let old = world.instances("app");
    let plan = world.edit(&spec("postgres"));
    let configured = plan.steps.iter().filter(|it| it.action.kind() == "configure");
    assert!(
        configured
            .filter_map(|it| it.action.instance())
            .all(|id| old.iter().all(|it| it.id != *id))
    );
}

#[test]
fn returning_to_any_earlier_name_keeps_a_roles_instances() {
    let spec = |name: &str, more: &str| {
        format!(
            "roles: {{ {name}: {{ {more} implementations: {{ it: {{ configure: x, stateful: true }} }} }} }}"
        )
    };
    let mut world = World::deployed(&spec("a", ""));
    world.apply(scale("a", 3));
    let before = world.instances("a");
    for (name, more) in [
        ("b", "renamed_from: a,"),
        ("b", ""),
        ("c", "renamed_from: b,"),
        ("a", ""),
        ("c", ""),
        ("a", ""),
    ] {
        world.edit(&spec(name, more));
    }
    assert_eq!(world.instances("a"), before);

    // After a rename has finished, it does not affect a new role that has the old name.
    world.edit(&spec("b", "renamed_from: a,"));
    world.edit(&spec("b", "").replace("roles: {", "roles: { a: ,"));
    assert_eq!(
        reasons(&world.edit(&spec("b", "renamed_from: a,"))),
        ["a is no longer in the spec"]
    );
}

#[test]
fn an_edit_that_makes_a_role_stateful_cannot_also_replace_it() {
    let mut world = World::deployed(&TIERS.replace(", stateful: true", ""));
    world.blueprint = blueprint(&TIERS.replace("run: db", "run: db2"));
    assert!(matches!(world.plan(Intent::Apply), Err(PlanError::DataLoss(_))));
}
