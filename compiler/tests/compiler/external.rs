//! Tests external roles, whose members exist already, and roles that a Puppet master configures.

use ancor_compiler::lower::{Intent, LowerError};
use ancor_compiler::requirement::Method;
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use insta::assert_snapshot;
use serde_json::json;

use crate::front_end::check;
use crate::world::{World, checked, data, scale};

const MX1: &str = "{ certname: mx1.dc1, address: 192.0.2.25 }";

fn spec(members: &str) -> String {
    format!(
        "roles:
           mail:
             external: {{ members: [{members}] }}
             exports: {{ smtp: {{ type: single_port, protocol: tcp, number: 25 }} }}
             imports: {{ app: http }}
           app:
             exports: {{ http: {{ type: single_port, protocol: tcp }} }}
             imports: {{ mail: smtp }}
             implementations: {{ it: {{ run: app, reload: hup }} }}"
    )
}

fn admitted(world: &World) -> Vec<String> {
    let firewall = &world.model.firewalls["app"].value;
    firewall.sources(&"http".into()).map(|it| it.to_string()).collect()
}

#[test]
fn keys_for_managed_instances_are_errors_in_an_external_role() {
    assert_snapshot!(check(
        "
goals: { all: { roles: [a, b, c] } }
roles:
  a:
    min: 2
    is_public: true
    external:
      members:
        - { certname: One.Example, address: mx.example.org }
        - { certname: twice, address: 192.0.2.1 }
        - { certname: ../up }
    exports: { smtp: { type: single_port, protocol: tcp } }
  b:
    external: { members: [{ certname: twice, address: 192.0.2.2 }] }
    implementations: { it: { run: postfix } }
  c:
    external: {}"
    ));
}

#[test]
fn members_import_and_are_imported_at_their_own_names_and_addresses() {
    let world = World::deployed(&spec(MX1));
    let member = &data(&world, "app")["imports"]["mail"]["mx1.dc1"];
    assert_eq!(
        [&member["ip_address"], &member["smtp"]["port"]],
        [&json!("192.0.2.25"), &json!(25)]
    );
    let own = data(&world, "mail");
    assert_eq!(own["classes"], json!([]));
    assert!(own["imports"]["app"].get(&world.instances("app")[0].name).is_some());
    assert_eq!(admitted(&world), ["192.0.2.25"]);
}

#[test]
fn editing_the_members_reconfigures_importers_and_moves_no_other_member() {
    let mut world = World::deployed(&spec(MX1));
    let (app, first) = (world.instances("app"), world.instances("mail").remove(0));
    world.edit(&spec(&format!("{{ certname: a.dc2, address: 192.0.2.26 }}, {MX1}")));
    assert_eq!((world.instances("mail").remove(0), admitted(&world).len()), (first, 2));

    world.edit(&spec("{ certname: a.dc2, address: 192.0.2.27 }"));
    let members = data(&world, "app")["imports"]["mail"].clone();
    assert_eq!(members.as_object().unwrap().len(), 1);
    assert_eq!(
        [&members["a.dc2"]["ip_address"], &members["a.dc2"]["index"]],
        [&json!("192.0.2.27"), &json!(2)]
    );
    assert_eq!((world.instances("app"), admitted(&world)), (app, vec!["192.0.2.27".into()]));
}

#[test]
fn an_external_role_is_neither_scaled_nor_replaced() {
    let world = World::deployed(&spec(MX1));
    let id = world.instances("mail").remove(0).id;
    for intent in [scale("mail", 2), Intent::Remove(id.clone()), Intent::Replace([id].into())] {
        assert!(matches!(world.lower(&intent), Err(LowerError::External(_))));
    }
}

#[test]
fn a_class_needs_no_local_copy_if_every_site_of_its_role_has_a_puppet_master() {
    let setting =
        ResolveContext { puppet_master_sites: ["a".into()].into(), ..ResolveContext::stateless() };
    let method = |sites: &str| {
        let spec = checked(&format!("roles: {{ web: {{ sites: [{sites}] }} }}"));
        let resolved = resolve(&spec, &Sources::default(), &setting).ok()?;
        Some(resolved.blueprint.roles["web"].build.method.clone())
    };
    assert_eq!(method("a"), Some(Method::Agent { class: "role::web::default".into() }));
    assert_eq!(method("a, b"), None);
}
