//! Tests that ancor deletes nothing because of an empty, transient, late or unknown response from
//! OpenStack.

use serde_json::{Value, json};

use super::openstack::{Project, lab};
use super::proxy::{Proxy, answer, edited};
use super::{PAIR, declare, remove_all};
use crate::support::lab::inside;
use crate::support::{Home, assert_has, eventually};

/// Edits OpenStack's database, to hold a state that the fake drivers pass through too quickly.
fn sql(statement: &str) {
    inside(&lab("container"), &format!("mariadb --no-defaults -h 127.0.0.1 -e \"{statement}\""));
}

/// Asserts what `drift` finds, and that a repair then deletes nothing.
#[track_caller]
fn assert_kept(home: &Home, proxy: &Proxy, drift: &[String]) {
    assert_eq!(home.drift(), drift);
    proxy.requests();
    home.command("environment repair --retries 0").output().unwrap();
    assert_eq!(proxy.requests().into_iter().find(|it| it.starts_with("DELETE")), None);
}

#[test]
#[ignore = "needs Docker"]
fn no_server_is_deleted_for_a_backup_a_reboot_a_short_listing_or_an_unconfirmed_stop() {
    let project = Project::new("answers");
    let mut home = project.home(&project.site());
    let proxy = Proxy::start(&mut home, &lab("address"));
    home.up(&PAIR
        .replace("imports: { back: http }, ", "")
        .replace("is_public: true, ", "min: 0, "));
    let back = home.instances("back").remove(0);
    let (name, volume) = (back.name(), back.0["volumes"]["data"].as_str().unwrap());

    // Simulate a volume that is being backed up, next to a copy restored from an earlier backup.
    let mark = format!(
        "ancor environment production ({}) at cloud",
        home.list("environment")[0]["id"].as_str().unwrap()
    );
    let copy = project
        .client(&[&format!("volume create --size 1 --property 'ancor={mark}' {volume} -f json")]);
    let set_volume = |from, to| {
        sql(&format!(
            "update cinder.volumes set status = '{to}' where display_name = '{volume}' and status = '{from}'"
        ))
    };
    set_volume("in-use", "backing-up");
    assert_kept(&home, &proxy, &[format!("stray {volume}")]);
    set_volume("backing-up", "in-use");
    sql(&format!(
        "delete from cinder.volume_metadata where volume_id = '{}'",
        copy[0]["id"].as_str().unwrap()
    ));

    let unknown = [format!("transient {name}")];
    let set_server =
        |state| sql(&format!("update nova.instances set {state} where display_name = '{name}'"));
    set_server("task_state = 'rebooting'");
    assert_kept(&home, &proxy, &unknown);
    set_server("task_state = null");

    // Nova omits an unavailable cell from listings, and may or may not report a server in that
    // cell.
    for (tells, drift) in [(true, &[][..]), (false, &unknown)] {
        proxy.rewrite(move |request, send| match request.strip_prefix("GET /v2.1/servers/") {
            Some(rest) if rest.starts_with("detail") => answer("200 OK", r#"{"servers": []}"#),
            Some(_) if !tells => answer("403 Forbidden", ""),
            _ => send(),
        });
        assert_kept(&home, &proxy, drift);
    }

    // The port now belongs to an unrelated server, and then to a deleted server that can still be
    // restored.
    for (server, kind) in [
        (json!({ "status": "ACTIVE", "metadata": {} }), "transient"),
        (json!({ "status": "SOFT_DELETED", "metadata": { "ancor": mark } }), "missing"),
    ] {
        proxy.rewrite(move |request, send| match request.strip_prefix("GET /v2.1/servers/") {
            Some(rest) if rest.starts_with("detail") => answer("200 OK", r#"{"servers": []}"#),
            Some(_) => answer("200 OK", &json!({ "server": server }).to_string()),
            _ => send(),
        });
        assert_eq!(home.drift(), [format!("{kind} {name}")]);
    }

    proxy.rewrite(
        |request, send| {
            if request.contains("os-stop") { answer("403 Forbidden", "") } else { send() }
        },
    );
    assert_has(
        &home.fails("instance replace_all back --allow-downtime"),
        &["may still write to its volumes", "--force"],
    );
    assert_eq!(
        proxy.requests().into_iter().find(|it| it.starts_with("DELETE /v2.1/servers")),
        None
    );
    home.ok("commit --force");
    assert!(home.instances("back")[0].name() != name);
    proxy.rewrite(|_, send| send());
}

#[test]
#[ignore = "needs Docker"]
fn the_region_a_hidden_image_and_anti_affinity_are_honoured() {
    let project = Project::new("options");
    let mut site = project.site();
    site["anti_affinity"] = "hard".into();
    let mut home = project.home(&site);
    let proxy = Proxy::start(&mut home, &lab("address"));
    // The proxy puts an unreachable region first in the service catalog.
    proxy.rewrite(|request, send| match request.contains("/auth/tokens") {
        true => edited(send, |body| {
            let mut body: Value = serde_json::from_str(body).unwrap();
            for service in body["token"]["catalog"].as_array_mut().unwrap() {
                let dead = json!({ "interface": "public", "region_id": "Dead", "url": "http://127.0.0.1:1" });
                service["endpoints"].as_array_mut().unwrap().insert(0, dead);
            }
            body.to_string()
        }),
        false => send(),
    });
    let image = project.client(&[
        "image create --file /etc/hostname --min-ram 4096 hidden -f json",
        "image set --hidden hidden",
    ]);
    let spec = format!(
        "roles: {{ a: {{ min: 2, implementations: {{ it: {{ user_data: '#!/bin/sh', os: {} }} }} }} }}",
        image[0]["id"]
    );
    home.write("spec.yaml", &spec);
    let clouds = home.read("clouds.yaml");
    home.write("clouds.yaml", &clouds.replace("region_name", "x-unused"));
    assert_has(
        &home.fails("plan spec.yaml"),
        &["the regions Dead, RegionOne", "Give the site a `region`"],
    );
    home.write(
        "clouds.yaml",
        &clouds
            .replace(r#""region_name":"RegionOne""#, r#""regions":[{"name":"RegionOne"},"Dead"]"#),
    );

    // The lab has only one hypervisor, so hard anti-affinity cannot be satisfied.
    assert_has(&home.fails("up spec.yaml --yes --retries 0 --parallelism 1"), &["did not start"]);
    site["anti_affinity"] = "soft".into();
    declare(&home, &site);
    home.ok("commit");
    assert!(home.instances("a").iter().all(|it| it.0["flavor"] == "m1.medium"));
    let groups = || project.client(&["server group list -f json"])[0].as_array().unwrap().len();
    assert_eq!(groups(), 2);
    remove_all(&home);
    assert_eq!(groups(), 0);
}

/// These tests wait for the provider's full timeout.
mod extended {
    use super::*;

    #[test]
    #[ignore = "needs Docker"]
    fn a_stop_that_is_accepted_and_never_happens_frees_no_volume() {
        let project = Project::new("dead-hypervisor");
        let mut home = project.home(&project.site());
        let proxy = Proxy::start(&mut home, &lab("address"));
        home.up(PAIR);
        proxy.rewrite(|request, send| {
            if request.contains("os-stop") { answer("202 Accepted", "") } else { send() }
        });
        let name = home.instances("back")[0].name().to_owned();
        assert_has(
            &home.fails("instance replace_all back --allow-downtime"),
            &["has not confirmed", "--force"],
        );
        assert!(project.census()["servers"].iter().any(|it| it.starts_with(&name)));
        proxy.rewrite(|_, send| send());
    }

    /// This project has no real guests, so its servers count as running but never answer SSH.
    #[test]
    #[ignore = "needs Docker"]
    fn a_jump_host_that_runs_and_does_not_answer_is_kept() {
        let project = Project::new("silent-jump");
        let mut home = project.home(&project.site());
        let proxy = Proxy::start(&mut home, &lab("address"));
        home.write("spec.yaml", "roles: { a: { implementations: { it: { configure: 'true' } } } }");
        assert_has(&home.fails("up spec.yaml --yes --retries 0"), &["`ssh.from`", "delete it"]);
        assert_eq!(proxy.requests().into_iter().find(|it| it.starts_with("DELETE")), None);
        eventually(|| project.census()["servers"].iter().any(|it| it.starts_with("jump.ancor ")));
    }
}
