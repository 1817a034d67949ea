//! Tests the requests that the original ANCOR's client makes, and the response fields that it
//! reads.

use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::{Home, eventually, rig};

#[track_caller]
fn assert_fields(list: &Value, fields: &str) {
    let rows = list.as_array().expect("a bare array");
    assert!(!rows.is_empty());
    for row in rows {
        assert!(
            row["id"].is_string() && fields.split(' ').all(|it| row.get(it).is_some()),
            "{row}"
        );
    }
}

#[test]
fn the_original_client_deploys_changes_and_removes_a_system() {
    let home = Home::new();
    let server = Server::start(&home, "--no-auth");
    let api = &server.api;
    assert_eq!(api.token, None);
    for path in ["/v1", "/v1/"] {
        assert_eq!(api.get(path), json!({ "version": env!("CARGO_PKG_VERSION") }));
    }
    api.send("POST /v1/environments", json!({ "slug": "spare" })).expect(201);
    api.post("/v1/environments/production/plan", "text/plain", rig::SPEC).expect(415);
    api.post("/v1/environments/production/plan", "application/yaml", rig::SPEC).expect(202);
    assert_eq!(api.get("/v1/instances")[0]["stage"], "undefined");
    assert_eq!(api.get("/v1/tasks")[0]["state"], "pending");

    let commit = || api.send("PUT /v1/environments/production", json!({ "commit": true }));
    rig::hold(&home, || commit().expect(202));
    assert_eq!(api.get("/v1/environments/production")["locked"], true);
    assert_eq!(commit().expect(409)["code"], "locked");
    rig::release(&home);
    let shown = api.await_state("deployed");
    assert_eq!(api.get(&format!("/v1/environments/{}", shown["id"].as_str().unwrap())), shown);

    assert_fields(&api.get("/v1/environments"), "slug name description locked");
    assert_fields(&api.get("/v1/goals"), "slug name description");
    assert_fields(&shown["roles"], "slug name description min max environment");
    assert_eq!(api.get("/v1/roles"), shown["roles"]);
    assert_fields(&api.get("/v1/tasks"), "type arguments state created_at updated_at");
    assert_fields(&api.get("/v1/instances"), "name stage planned_stage public_ip interfaces role");
    let (front, backs) =
        (&api.get("/v1/instances?role=front")[0], api.get("/v1/instances?role=back"));
    let listed = &home.instances("front")[0].0;
    assert_eq!(front["public_ip"]["ip_address"], listed["public_ip"]);
    assert_eq!(front["interfaces"][0]["ip_address"], listed["ip_address"]);
    assert_fields(&front["depends_on"], "name");
    assert_eq!(
        (front["depends_on"].as_array().unwrap().len(), &backs[0]["public_ip"]),
        (2, &Value::Null)
    );

    let settled = || {
        api.await_state("deployed");
        rig::assert_converged(&home)
    };
    let text = |it: &Value, key| it[key].as_str().unwrap().to_owned();
    let added = api.send("POST /v1/instances", json!({ "role": "back" })).expect(200);
    assert!(settled().contains(&text(&added, "name")));
    assert_eq!(api.get(&format!("/v1/instances/{}", text(&added, "id")))["index"], 3);
    api.call(&format!("DELETE /v1/instances/{}", text(&backs[0], "id"))).expect(200);
    assert_eq!(settled(), [text(&added, "name"), text(&backs[1], "name")].into());
    api.send(&format!("PUT /v1/instances/{}", text(&added, "id")), json!({ "replace": true }))
        .expect(200);
    let before = settled();
    assert!(before.len() == 2 && !before.contains(&text(&added, "name")));
    api.send("POST /v1/instances/back/replace_all", json!({ "role": "back" })).expect(200);
    assert!(settled().is_disjoint(&before));

    api.call("DELETE /v1/environments/spare").expect(200);
    api.call("GET /v1/environments/spare").expect(404);
    api.call("DELETE /v1/environments/production").expect(200);
    eventually(|| api.get("/v1/environments") == json!([]));
}

#[test]
fn a_wrong_spec_comes_back_as_a_problem_with_its_diagnostics() {
    let home = Home::new();
    let server = Server::start(&home, "--no-auth");
    let spec = "roles:\n  a: { mni: 2 }";
    let problem = server.api.post("/v1/environments/x/plan", "application/yaml", spec).expect(422);
    let found = &problem["diagnostics"][0];
    assert_eq!((&found["code"], &found["line"]), (&json!("unknown-key"), &json!(2)));
    assert_eq!(server.api.get("/v1/environments"), json!([]));
    server.api.call("GET /v2").expect(404);
    server.api.call("PATCH /v1/roles").expect(405);
    server.api.post("/v1/environments", "application/json", "{").expect(400);
}

#[test]
fn a_posted_spec_reaches_no_file_of_the_server() {
    let home = Home::new();
    home.write("private/key", "of the server");
    let server = Server::start(&home, "--no-auth");
    let plan = |files: &str, folders| {
        let text =
            format!("roles: {{ a: {{ implementations: {{ it: {{ files: '{files}' }} }} }} }}");
        let body =
            json!({ "apply": { "spec": { "text": text, "folders": folders } }, "with_file": true });
        server.api.send("POST /v1/environments/x/plans", body)
    };
    for files in ["private", "../private", home.path("private").to_str().unwrap()] {
        plan(files, json!({})).expect(422);
    }
    plan("own", json!({ "own": { "../out": { "text": "" } } })).expect(400);
    plan("own", json!({ "own": { "in": { "text": "" } } })).expect(200);
}
