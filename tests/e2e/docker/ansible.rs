//! Tests that real Ansible configures instances and can read ancor's inventory.

use serde_json::{Value, json};

use super::home_on_shared_image;
use crate::support::{assert_has, conformance, succeeded};

#[test]
#[ignore = "needs Docker"]
fn the_ansible_configurer_conforms() {
    let home = home_on_shared_image("");
    home.write("a/play.yml", "[{ hosts: a, gather_facts: false, roles: [writer] }]");
    let tasks = "
- copy: { content: '{{ text }}', dest: /var/lib/ancor/work/seen }
- { name: planted, command: test -e /var/lib/ancor/work/mended }";
    home.write("a/roles/writer/tasks/main.yml", tasks);
    home.write("a/play.ancor.yaml", "reload: 'true'");
    conformance::configurer(&home, "{ playbook: a/play.yml }");
}

#[test]
#[ignore = "needs Docker"]
fn a_playbook_for_other_hosts_fails_and_ansible_reads_the_inventory() {
    let home = home_on_shared_image("");
    home.write("play.yml", "[{ hosts: others, tasks: [] }]");
    home.write("spec.yaml", "roles: { my-app: { data: { text: '{{ 6 * 7 }}' }, implementations: { it: { playbook: play.yml } } } }");
    assert_has(&home.fails("up spec.yaml --yes --retries 0"), &["no play ran on this instance"]);

    let it = home.instances("my-app").remove(0);
    let mut write = home.command(&format!("instance exec {} -- sh -c", it.name()));
    write.arg(r#"printf '#!/bin/sh\ncat listed\n' >program; chmod +x program; echo "$0" >listed"#);
    succeeded(write.arg(home.ok("inventory --list")).output().unwrap());
    let ask = "LC_ALL=C.UTF-8 ansible -i program my_app -m debug -a 'msg={{[text,ansible_connection]}}' -e ansible_connection=local";
    assert_has(&succeeded(home.exec(&it, ask)), &[it.name(), r#""{{ 6 * 7 }}""#]);
    let own: Value = home.json(&format!("inventory --host {}", it.name()));
    let container = own["ansible_host"].as_str().unwrap();
    assert_eq!(json!(super::docker(&format!("exec {container} hostname")).trim()), it.0["name"]);
}
