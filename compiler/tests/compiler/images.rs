//! Tests the `image` implementation in specs and plans.

use std::sync::Arc;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::Intent;
use ancor_compiler::requirement::{ImageReference, Method, Pin};
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};

use crate::world::World;

fn spec(implementation: &str) -> String {
    let exports = "{ http: { type: single_port, protocol: tcp, container_port: 80 } }";
    format!(
        "roles: {{ web: {{ min: 2, version: '1.4', exports: {exports}, implementations: {{ it: {{ {implementation} }} }} }} }}"
    )
}

#[test]
fn each_mistake_has_its_code() {
    for (implementation, code) in [
        ("image: Shop/Web", "bad-image"),
        ("image: 'web:{{theme}}'", "bad-template"),
        ("image: web, run: x", "mixed-implementation"),
        ("run: x, command: [x]", "mixed-implementation"),
        ("image: web, command: serve --port 80", "wrong-type"),
        ("image: web, mounts: { etc: conf }", "bad-path"),
        ("image: web, mounts: { /etc/x: missing }", "missing-files"),
        ("image: web, extra_hosts: { db: nothing }", "unknown-role"),
        ("image: web, ready: { listens: [sql] }", "unknown-channel"),
        ("image: web, user: --privileged", "bad-name"),
    ] {
        let checked =
            arml::check(&Source::new("spec.yaml", spec(implementation)), &Values::default());
        let found = match &checked.spec {
            Some(spec) => resolve(spec, &Sources::default(), &ResolveContext::stateless())
                .err()
                .unwrap_or_default(),
            None => checked.diagnostics,
        };
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.code)), [code], "{implementation}");
    }
}

#[test]
fn a_short_name_is_completed_as_docker_does() {
    for (text, name, tag) in [
        ("redis", "docker.io/library/redis", "latest"),
        ("shop/web:1.4", "docker.io/shop/web", "1.4"),
        ("localhost:5000/web", "localhost:5000/web", "latest"),
        ("registry.example.org/a/b:c", "registry.example.org/a/b", "c"),
    ] {
        let reference = ImageReference::parse(text).unwrap();
        assert_eq!((&*reference.name(), &*reference.tag), (name, tag));
    }
    assert_eq!(["-x", "a b", "a@sha256:1", ""].map(ImageReference::parse), [const { None }; 4]);
}

#[test]
fn a_tag_that_has_moved_replaces_the_instances_and_the_plan_says_so() {
    let mut world = World::new(&spec("image: 'web:{{ancor.version}}'"));
    let mut pin = |digit: &str| {
        let build = Arc::make_mut(&mut world.blueprint.roles.get_mut("web").unwrap().build);
        let Method::Image(container) = &mut build.method else { panic!() };
        container.pin = Some(Pin::Digest(format!("sha256:{}", digit.repeat(64))));
        world.apply(Intent::Apply)
    };
    pin("a");
    assert!(pin("a").steps.is_empty());
    let reason = &pin("b").changes[0].reason;
    assert!(
        reason.ends_with("the tag web:1.4 has moved from aaaaaaaaaaaa to bbbbbbbbbbbb"),
        "{reason}"
    );
}
