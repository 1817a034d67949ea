//! Tests which roles get certificates, and the changes that TLS on a channel causes.

use ancor_compiler::lower::{Intent, LowerError};
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::verify::{Guarantee, verify};
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::failover;
use crate::front_end::check_with;
use crate::oracle::{Oracle, Verdict};
use crate::rotation::{SPEC, authority, sent};
use crate::world::{World, blueprint, checked, data};

fn mutual() -> String {
    SPEC.replace("secrets: [password]", "tls: mutual")
}

fn allowed(data: &Value) -> String {
    data["exports"]["sql"]["allowed_roles"].to_string()
}

#[test]
fn the_exporter_and_its_importers_get_certificates_and_no_other_role_does() {
    let world = World::deployed(&mutual());
    let [app, db, other] = ["app", "db", "other"].map(|it| data(&world, it));
    assert_eq!(db["exports"]["sql"]["tls"], "mutual");
    assert_eq!(db["exports"]["sql"]["allowed_roles"], json!(["app"]));
    assert_eq!(app["imports"]["db"][&world.instances("db")[0].name]["sql"]["tls"], "mutual");
    assert_eq!(app["ancor"]["tls"]["key"], "/var/lib/ancor/tls/key.pem");
    assert_eq!(other["ancor"]["tls"], Value::Null);

    let db = data(&World::deployed(&mutual().replace("mutual", "yes")), "db");
    assert_eq!((&db["exports"]["sql"]["tls"], allowed(&db)), (&json!(true), "null".into()));
}

#[test]
fn an_exporter_allows_a_role_before_it_connects_and_until_it_has_left() {
    let with_other = mutual().replace("other: { ", "other: { imports: { db: sql }, ");
    let mut world =
        World::deployed(&mutual().replace("\n  other: { implementations: { it: *it } }", ""));
    world.blueprint = blueprint(&with_other);
    assert_eq!(sent(&world, Intent::Apply, allowed), [r#"db: ["app","other"]"#, "other: null"]);

    let (target, mut plan) = world.plan(Intent::Apply).unwrap();
    assert!(matches!(
        Oracle::new(&world.model, &target, &plan).enumerate(None, 5000),
        Verdict::Safe
    ));
    let of_db = plan
        .steps
        .iter()
        .rposition(|it| it.action.instance() == Some(&world.instances("db")[0].id));
    plan.steps.iter_mut().for_each(|it| it.after.retain(|&it| Some(it) != of_db));
    assert_eq!(
        verify(&world.model, &target, &plan).unwrap_err().guarantee,
        Guarantee::NoRefusedCredential
    );

    world.apply(Intent::Apply);
    world.blueprint = blueprint(&mutual());
    let all = sent(&world, Intent::Apply, allowed);
    assert_eq!(all.last().unwrap(), r#"db: ["app"]"#);
    assert!(world.apply(Intent::Apply).last_phase.is_some());
}

#[test]
fn a_renamed_importer_is_allowed_under_both_names_for_a_while() {
    let mut world = World::deployed(&mutual());
    world.blueprint = blueprint(&mutual().replace("app: { ", "web: { renamed_from: app, "));
    let mut all = sent(&world, Intent::Apply, allowed);
    all.retain(|it| it.starts_with("db"));
    assert_eq!(all, [r#"db: ["app","web"]"#, r#"db: ["web"]"#]);
    assert!(world.apply(Intent::Apply).downtime.is_empty());
}

#[test]
fn turning_tls_on_and_off_replaces_the_exporter_and_moves_its_importers_over() {
    let pairs = |spec: &str| spec.replace("app: { ", "app: { min: 2, ");
    let mut world = World::deployed(&pairs(&SPEC.replace(", secrets: [password]", "")));
    for spec in [mutual(), SPEC.replace(", secrets: [password]", "")] {
        let (old, apps) = (world.instances("db"), world.instances("app"));
        assert!(world.edit(&pairs(&spec)).downtime.is_empty());
        assert_ne!(world.instances("db")[0].id, old[0].id);
        assert_eq!(world.instances("app")[0].id, apps[0].id);
    }
}

#[test]
fn a_master_that_gains_or_loses_tls_hands_over_its_volume_and_does_not_fail_over() {
    let mut world = World::deployed(failover::SPEC);
    world.waivers.any_downtime = true;
    let volumes = world.instances("master").remove(0).volumes;
    for spec in [&failover::SPEC.replace("secrets:", "tls: mutual, secrets:"), failover::SPEC] {
        assert!(world.edit(spec).downtime.contains("master"));
        assert_eq!(world.instances("master")[0].volumes, volumes);
    }
}

#[test]
fn a_cluster_with_data_cannot_turn_tls_on_or_off_between_its_members() {
    let plain = "
roles:
  db:
    min: 3
    exports: { peer: { type: single_port, protocol: tcp } }
    imports: { db: peer }
    implementations: { it: { run: it, reload: hup, stateful: true } }";
    let secured = plain.replace("tcp", "tcp, tls: true");
    for (from, to) in [(plain, secured.as_str()), (&secured, plain)] {
        let mut world = World::deployed(from);
        world.blueprint = blueprint(to);
        assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::SplitsCluster { .. })));
        world.blueprint = blueprint(&to.replace("stateful: true", "stateful: false"));
        assert!(world.lower(&Intent::Apply).is_ok());
    }
}

#[test]
fn a_renewal_reconfigures_only_its_role_and_restarts_only_what_cannot_reload() {
    let renewed = |implementation: &str| {
        let mut world = World::deployed(&mutual().replacen(
            "{ it: *it }",
            &format!("{{ it: {implementation} }}"),
            1,
        ));
        (world.observed.expiring, world.waivers.any_downtime) = (["app".into()].into(), true);
        let (_, plan) = world.plan(Intent::Resume).unwrap();
        Vec::from_iter(
            plan.changes.iter().map(|it| format!("{} {}: {}", it.role, it.restart, it.reason)),
        )
    };
    assert_eq!(renewed("*it"), ["app false: its certificate is renewed"]);
    assert_eq!(renewed("{ run: it }"), ["app true: its certificate is renewed"]);
    assert_eq!(renewed("{ image: it }"), ["app true: its certificate is renewed"]);
    assert_eq!(renewed("{ image: it, reload: hup }"), ["app false: its certificate is renewed"]);
}

#[test]
fn no_phase_of_a_new_authority_keeps_a_certificate_that_may_have_expired() {
    let world = World::deployed(&mutual());
    let serials = sent(&world, authority(), |data| data["ancor"]["tls"]["serial"].to_string());
    assert!(serials.len() == 6 && serials.iter().all(|it| it.ends_with(": 2")), "{serials:?}");
}

#[test]
fn a_service_that_reads_its_authorities_once_restarts_when_they_change() {
    let spec = mutual().replace("{ <<: *it", "{ <<: *it, env: { A: '{{json ancor.tls.trusted}}' }");
    let mut world = World::deployed(&spec.replace("  db:\n", "  db:\n    min: 2\n"));
    let plan = world.apply(authority());
    assert_eq!(plan.steps.iter().filter(|it| it.action.kind() == "stop").count(), 4);
    assert!(plan.downtime.is_empty());
}

#[test]
fn mistakes_in_tls_and_rotate_every_are_reported() {
    let spec = "
roles:
  a:
    exports:
      x: { type: single_port, protocol: tcp, tls: both }
      y: { type: single_port, protocol: tcp, secrets: { a b: {}, c: { rotate: 1d }, d: { rotate_every: monthly }, e: 1d, f: { rotate_every: 30 } } }";
    assert_snapshot!(check_with(spec, &Default::default()));

    let resolved =
        |spec: &str| resolve(&checked(spec), &Sources::default(), &ResolveContext::stateless());
    let external = "\n  host: { external: { members: [{ certname: a, address: 192.0.2.1 }] }, imports: { db: sql } }";
    let errors = resolved(&(mutual() + external)).unwrap_err();
    assert_eq!(
        errors[0].message,
        "`sql` of `db` has `tls`, but ancor cannot give `host` a certificate"
    );

    let plaintext = mutual().replace("<<: *it,", "<<: *it, no_tls: [sql],");
    let errors = resolved(&plaintext).unwrap_err();
    assert_eq!(errors[0].message, "the implementation of `db` has no TLS on `sql`");

    let periodic = SPEC.replace("[password]", "{ password: { rotate_every: 30d } }");
    assert_eq!(resolved(&periodic).unwrap().advice.len(), 0);
    let advice = resolved(&periodic.replace(", accepts_several_secrets: true", "")).unwrap().advice;
    assert_eq!(
        advice[0].message,
        "`sql` of `db` has `rotate_every`, but the role accepts one value at a time"
    );
}
