//! Tests which instances receive secrets and outputs, and when.

use std::collections::BTreeSet;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::Intent;
use ancor_compiler::plan::Step;
use ancor_compiler::planner::PlanError;
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::secret;
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::front_end::check_with;
use crate::world::{World, data};

const SPEC: &str = "
x-it: &it { it: { run: it, reload: hup } }
roles:
  db:
    exports:
      sql: { type: single_port, protocol: tcp, secrets: [password] }
      stats: { type: single_port, protocol: tcp }
    implementations: *it
  app: { imports: { db: sql }, implementations: *it }
  watcher: { imports: { db: stats }, implementations: *it }
  lazy: { imports: { db: { channels: stats, weak: true } }, implementations: *it }";

fn given(name: &str, text: &str) -> Values {
    Values { given: [(name.into(), text.into())].into(), ..Values::default() }
}

fn held(world: &World, role: &str) -> String {
    Vec::from_iter(BTreeSet::from_iter(secret::references(&data(world, role)))).join(" ")
}

#[test]
fn a_channels_secret_goes_to_its_exporter_and_to_the_importers_of_that_channel() {
    let mut world = World::deployed(SPEC);
    let all = ["db", "app", "watcher"].map(|role| held(&world, role));
    assert_eq!(all, ["db/sql/password", "db/sql/password", ""]);
    let plan = world.edit(&SPEC.replace("[password]", "[password, salt]"));
    assert_eq!(Vec::from_iter(plan.changes.iter().map(|it| it.role.as_str())), ["app", "db"]);
}

#[test]
fn a_secret_parameter_is_allowed_only_in_data_and_no_message_shows_its_value() {
    let spec = "
parameters:
  token: { type: string, secret: true, pattern: '[0-9]+' }
  pin: { type: integer, secret: true, default: 1 }
  word: { type: string, secret: true }
roles:
  a:
    version: { param: word }
    data: { forged: { $secret: db/sql/password } }
    exports: { x: { type: single_port, protocol: tcp, secrets: ['a b'] } }";
    assert_snapshot!(check_with(spec, &given("token", "hunter2")));

    let spec = "{ parameters: { p: { type: string, secret: true } }, roles: { a: { data: { d: [{ param: p }] } } } }";
    let spec = arml::check(&Source::new("spec.yaml", spec), &given("p", "hunter2")).spec.unwrap();
    assert_eq!(spec.unsealed()["p"], "hunter2");
    assert!(!format!("{:?} {:?}", spec.values(), spec.roles()).contains("hunter2"));
}

#[test]
fn new_outputs_reconfigure_strong_importers_and_cross_no_weak_import_or_cycle() {
    let cycle = "\n  peer: { exports: { x: { type: single_port, protocol: udp } }, imports: { peer: x }, implementations: *it }";
    let mut world = World::deployed(&format!("{SPEC}{cycle}"));
    for role in ["db", "peer"] {
        world.model.set_outputs(
            &world.instances(role)[0].id,
            [(
                "url".into(),
                ancor_compiler::system::Output { value: json!("here"), secrets: [].into() },
            )]
            .into(),
        );
    }
    let plan = world.apply(Intent::Resume);
    assert_eq!(Vec::from_iter(plan.changes.iter().map(|it| it.role.as_str())), ["app", "watcher"]);
    let seen = |importer, role: &str| {
        data(&world, importer)["imports"][role][&world.instances(role)[0].name]["outputs"].clone()
    };
    assert_eq!(
        [seen("app", "db"), seen("lazy", "db"), seen("peer", "peer")],
        [json!({ "url": "here" }), Value::Null, Value::Null]
    );
}

#[test]
fn swapping_a_shared_secret_is_downtime_unless_both_are_accepted_for_a_while() {
    let spec = |accepted: &str, sent: &str| {
        let list = |names: &str| {
            Vec::from_iter(names.split(' ').map(|it| format!("{{ param: {it} }}"))).join(", ")
        };
        let text = format!(
            "parameters: {{ old: {{ type: string, secret: true }}, new: {{ type: string, secret: true }} }}{}",
            SPEC.replace(
                "  db:\n",
                &format!("  db:\n    data: {{ keys: [{}] }}\n", list(accepted))
            )
            .replace("app: { ", &format!("app: {{ data: {{ keys: [{}] }}, ", list(sent)))
        );
        let kept = ["old", "new"].map(|it| (it.into(), secret::marker(it)));
        let values = Values { kept: kept.into(), ..Values::default() };
        let spec = arml::check(&Source::new("spec.yaml", text), &values).spec.unwrap();
        resolve(&spec, &Sources::default(), &ResolveContext::stateless()).unwrap().blueprint
    };
    let mut world = World::new(SPEC);
    world.blueprint = spec("old", "old");
    world.apply(Intent::Apply);
    world.blueprint = spec("new", "new");
    assert_eq!(world.plan(Intent::Apply).err(), Some(PlanError::SecretSwap(vec!["db".into()])));
    world.waivers.downtime.insert("db".into());
    assert_eq!(world.plan(Intent::Apply).unwrap().1.downtime, ["db".into()].into());

    world.waivers.downtime.clear();
    for (accepted, sent) in [("old new", "old"), ("old new", "new"), ("new", "new")] {
        world.blueprint = spec(accepted, sent);
        assert!(world.apply(Intent::Apply).downtime.is_empty());
    }
}

#[test]
fn swapping_a_channels_secret_is_downtime_but_renaming_its_role_is_not() {
    let mut world = World::deployed(SPEC);
    world.blueprint = crate::world::blueprint(&SPEC.replace("[password]", "[token]"));
    assert_eq!(world.plan(Intent::Apply).err(), Some(PlanError::SecretSwap(vec!["db".into()])));

    let renamed = SPEC.replace("db:", "pg:").replace("  pg:\n", "  pg:\n    renamed_from: db\n");
    assert!(world.edit(&renamed).downtime.is_empty());
    for names in ["[password, token]", "[token]"] {
        assert!(world.edit(&renamed.replace("[password]", names)).downtime.is_empty());
    }
}

#[test]
fn an_importer_gets_a_new_secret_only_once_its_exporter_has_it() {
    // Returns the kinds of the `db` steps that the first `configure` of `app` waits for.
    let awaited = |spec: &str, edited: &str| {
        let mut world = World::deployed(spec);
        world.blueprint = crate::world::blueprint(edited);
        world.waivers.downtime.insert("db".into());
        let (target, plan) = world.plan(Intent::Apply).unwrap();
        let is_of = |role: &str, step: &Step| {
            target
                .instances_of(&role.into())
                .iter()
                .any(|it| step.action.instance() == Some(&it.id))
        };
        let is_first = |it: &Step| is_of("app", it) && it.action.kind() == "configure";
        let mut earlier = BTreeSet::from([plan.steps.iter().position(is_first).unwrap()]);
        let mut kinds = Vec::new();
        while let Some(id) = earlier.pop_last() {
            earlier.extend(&plan.steps[id].after);
            kinds.extend(is_of("db", &plan.steps[id]).then(|| plan.steps[id].action.kind()));
        }
        kinds.reverse();
        kinds.join(" ")
    };
    let swapped = |spec: &str| spec.replace("[password]", "[token]");
    assert_eq!(awaited(SPEC, &swapped(SPEC)), "configure");
    assert_eq!(awaited(&SPEC.replace(", secrets: [password]", ""), SPEC), "configure");

    let no_canary = SPEC.replace("app: { ", "app: { rollout: { canaries: 0 }, ");
    assert_eq!(awaited(&no_canary, &swapped(&no_canary)), "configure");
    let no_reload =
        SPEC.replacen("implementations: *it", "implementations: { it: { run: db } }", 1);
    assert_eq!(awaited(&no_reload, &swapped(&no_reload)), "drain stop configure start ready");

    let other_data = SPEC
        .replace("  db:\n", "  db:\n    data: { a: 1 }\n")
        .replace("app: { ", "app: { data: { a: 1 }, ");
    assert_eq!(awaited(SPEC, &other_data), "");
}

#[test]
fn an_implementation_adds_the_secrets_that_its_service_needs() {
    let spec = |channel: &str| {
        SPEC.replacen(
            "implementations: *it",
            &format!("implementations: {{ it: {{ run: db, secrets: {{ {channel}: [token] }} }} }}"),
            1,
        )
    };
    let world = World::deployed(&spec("sql"));
    let all = ["db", "app", "watcher"].map(|role| held(&world, role));
    assert_eq!(all, ["db/sql/password db/sql/token", "db/sql/password db/sql/token", ""]);
    let errors = resolve(
        &crate::world::checked(&spec("sq")),
        &Sources::default(),
        &ResolveContext::stateless(),
    )
    .unwrap_err();
    assert_eq!(errors[0].help.as_deref(), Some("did you mean `sql`?"));
}
