//! Tests templates and requests, through the command line and the API.

use serde_json::{Value, json};

use crate::support::load::get;
use crate::support::server::{Api, Server};
use crate::support::{Home, assert_has, eventually, failed, succeeded, supervised};

/// A web server that serves its own data as JSON. It never becomes ready if `release` is `broken`.
pub const SPEC: &str = r#"
parameters:
  greeting: { type: string, default: hello, pattern: "[^\\n]{1,80}", description: What it answers }
  size: { type: integer, default: 1, min: 1, max: 3 }
  release: { type: string, default: one }
roles:
  web:
    min: { param: size }
    version: { param: release }
    is_public: true
    data: { greeting: { param: greeting } }
    exports: { http: { type: single_port, protocol: tcp } }
    implementations:
      default:
        configure: cp $ANCOR_DATA data.json; cat data.json; ! grep -q '"broken"' data.json
        run: exec python3 -m http.server --bind $ANCOR_IP $ANCOR_PORT_HTTP
        reload: "true"
"#;

pub fn publish(home: &Home, spec: &str, options: &str) -> Value {
    home.write("hello.yaml", spec);
    let fixed = if options.contains("release") { "" } else { "--set release=one" };
    home.json(&format!("template publish hello hello.yaml --description Greets {fixed} {options}"))
}

/// Fetches the instance data that the web server of `SPEC` serves at an endpoint's URL.
pub fn served(url: &Value) -> Value {
    let address = url.as_str().unwrap().split('/').nth(2).unwrap();
    let answer = get(address, "/data.json").unwrap();
    serde_json::from_str(&answer[answer.find('{').unwrap()..]).unwrap()
}

fn ask(api: &Api, mut body: Value) -> String {
    body["template"] = "hello".into();
    api.send("POST /v1/requests", body).expect(201)["id"].as_str().unwrap().into()
}

fn act(api: &Api, id: &str, action: &str) -> crate::support::server::Answer {
    api.send(&format!("POST /v1/requests/{id}"), json!({ "action": action }))
}

#[track_caller]
fn settled(api: &Api, id: &str, state: &str, version: u64) -> Value {
    let mut row = Value::Null;
    eventually(|| {
        row = api.get(&format!("/v1/requests/{id}"));
        row["state"] == state && row["version"] == version && row["is_queued"] == false
    });
    row
}

#[test]
fn the_examples_are_offered_from_the_start_until_they_are_withdrawn() {
    let home = Home::new();
    let names = || Vec::from_iter(home.list("template").into_iter().map(|it| it["name"].clone()));
    assert_eq!(
        names(),
        ["blog", "ecommerce", "etcd", "postgresql", "prometheus", "quickstart", "race"]
    );
    assert!(
        home.list("template").iter().all(|it| it["approval"] == true && it["description"] != "")
    );
    assert_has(&home.ok("template show postgresql"), &["release", r#""1", "2""#]);

    let made = home.json("template request quickstart --lifetime 2h");
    let (id, url) = (made["id"].as_str().unwrap(), made["endpoints"][0]["url"].as_str().unwrap());
    assert_has(&get(url.split('/').nth(2).unwrap(), "/").unwrap(), &["Guestbook"]);
    assert_eq!(
        home.json(&format!("environment show {id}"))["supervision"]["expires_at"],
        made["expires_at"]
    );
    home.ok("template withdraw quickstart");
    assert!(!names().contains(&json!("quickstart")));
    assert_has(&home.fails(&format!("template remove {id}")), &["--yes"]);
    assert_eq!(home.json(&format!("template remove {id} --yes"))["state"], "removed");
    assert!(home.list("environment").is_empty());
}

#[test]
fn no_requester_can_set_free_text_or_leave_the_bounds() {
    let home = Home::new();
    home.write("hello.yaml", SPEC);
    let refusal = home.fails("template publish hello hello.yaml --description Greets");
    assert_has(&refusal, &["could give `release` any text", "hello.yaml:5", "--set release=VALUE"]);
    assert_has(
        &home.fails("template publish hello hello.yaml --set release=one"),
        &["--description"],
    );
    assert_eq!(
        publish(&home, SPEC, "--lifetime 8h --limit 1 --approval")["fixed"],
        json!(["release"])
    );
    assert_eq!(publish(&home, SPEC, "")["version"], 1);

    let server = Server::start(&home, "--no-supervisor");
    let api = server.api.granted(&["request"], None);
    for (key, value, part) in [
        ("values", json!({ "size": 4 }), "at most 3"),
        ("values", json!({ "greeting": "a\nb" }), "a match for"),
        ("values", json!({ "greeting": { "$secret": "web/http/password" } }), "must be text"),
        ("values", json!({ "release": "two" }), "not a parameter that you may set"),
        ("values", json!({ "release": null }), "not a parameter that you may set"),
        ("lifetime", json!("9h"), "at most 8h"),
        ("lifetime", json!("never"), "at most 8h"),
        ("lifetime", json!("8"), "is not a lifetime"),
        ("label", json!("\u{1b}[2J"), "printable"),
    ] {
        let problem =
            api.send("POST /v1/requests", json!({ "template": "hello", key: value })).expect(400);
        assert_has(problem["detail"].as_str().unwrap(), &[part]);
        assert!(!problem.to_string().contains("http.server"));
    }
    let id = ask(&api, json!({}));
    assert_has(
        &failed(api.command(&home, "template request hello").output().unwrap()),
        &["its limit"],
    );
    act(&api, &id, "remove").expect(200);
    ask(&api, json!({}));
    assert!(home.list("environment").is_empty());
}

#[test]
fn an_approval_covers_what_was_asked_and_a_request_is_seen_only_by_its_own_token() {
    let home = Home::new();
    publish(&home, SPEC, "--approval");
    let server = Server::start(&home, "--no-supervisor");
    // Both tokens have the same name, so the server must not identify a request's owner by name.
    let [own, other] = [(); 2].map(|()| server.api.granted(&["request"], None));
    let id = ask(&own, json!({ "values": { "greeting": "$(id) %{x}" } }));
    let path = format!("/v1/requests/{id}");
    let upgrade = json!({ "action": "upgrade", "values": { "size": 2 } });
    own.send(&format!("POST {path}"), upgrade.clone()).expect(409);
    act(&own, &id, "approve").expect(403);
    assert_eq!(
        (own.get(&path)["state"].clone(), home.list("environment").len()),
        (json!("waiting"), 0)
    );

    let approval = server.api.command(&home, &format!("template approve {id}")).output().unwrap();
    assert_has(&succeeded(approval), &["ready", "http://127."]);
    let ready = own.get(&path);
    assert_eq!(served(&ready["endpoints"][0]["url"])["greeting"], "$(id) %{x}");
    assert_eq!(other.get("/v1/requests"), json!([]));
    other.call(&format!("GET {path}")).expect(404);
    for action in ["remove", "renew", "upgrade", "approve"] {
        act(&other, &id, action).expect(404);
    }

    assert_eq!(own.send(&format!("POST {path}"), upgrade).expect(200)["awaits"], "upgrade");
    home.ok(&format!("template deny {id} --reason costly"));
    let denied = own.get(&path);
    assert_eq!((&denied["state"], &denied["values"]), (&json!("ready"), &ready["values"]));
    assert_has(denied["error"].as_str().unwrap(), &["costly"]);
    assert_eq!(act(&own, &id, "renew").expect(200)["expires_at"], ready["expires_at"]);
    home.ok(&format!("template approve {id}"));
    assert_ne!(settled(&own, &id, "ready", 1)["expires_at"], ready["expires_at"]);

    let approval = json!({ "action": "approve", "asked": denied["asked"] });
    let extended = home.json(&format!("-e {id} environment extend 1d"))["expires_at"].clone();
    act(&own, &id, "renew").expect(200);
    server.api.send(&format!("POST {path}"), approval).expect(409);
    assert_eq!(home.json(&format!("template approve {id}"))["expires_at"], extended);

    // A form also sends the default values. Withdrawing a template keeps its settings.
    home.ok("template withdraw hello");
    assert_eq!(publish(&home, SPEC, "")["approval"], true);
    own.send(&format!("POST {path}"), json!({ "action": "upgrade", "values": { "size": "1" } }))
        .expect(200);
    settled(&own, &id, "ready", 2);

    // A later environment with the same name does not belong to the request.
    home.ok(&format!("environment remove {id} --yes"));
    home.ok(&format!("-e {id} up hello.yaml --yes"));
    assert_eq!(settled(&own, &id, "removed", 2)["endpoints"], json!([]));
    act(&own, &id, "remove").expect(409);
}

#[test]
fn a_new_version_is_offered_or_rolled_out_and_a_bad_one_reaches_only_one_follower() {
    let home = Home::new();
    publish(&home, SPEC, "");
    let server = Server::start(&home, "--no-supervisor");
    let api = server.api.granted(&["request"], None);
    let [first, second, offered] = [true, true, false]
        .map(|it| ask(&api, json!({ "follow": it, "values": { "greeting": "kept" } })));
    let urls = [&first, &second, &offered]
        .map(|id| settled(&api, id, "ready", 1)["endpoints"][0]["url"].clone());
    let releases = || urls.each_ref().map(|it| served(it)["ancor"]["version"].clone());

    assert_has(
        &publish(&home, SPEC, "--set release=broken")["notes"].to_string(),
        &[&first, &offered],
    );
    assert_has(settled(&api, &first, "failed", 2)["error"].as_str().unwrap(), &["configure"]);
    // By the time that this action finishes, the server has looked for pending work again.
    act(&api, &offered, "renew").expect(200);
    settled(&api, &offered, "ready", 1);
    assert_eq!(settled(&api, &second, "ready", 1)["offered"], 2);
    assert_eq!(releases(), ["one"; 3]);
    home.ok(&format!("-e {first} environment rollback"));
    act(&api, &offered, "renew").expect(200);
    settled(&api, &offered, "ready", 1);
    assert_eq!(settled(&api, &second, "ready", 1)["is_coming"], true);
    let undone = api.get(&format!("/v1/requests/{first}"));
    assert_eq!((&undone["version"], &undone["offered"]), (&Value::Null, &json!(2)));

    publish(&home, SPEC, "--set release=three");
    settled(&api, &first, "ready", 3);
    settled(&api, &second, "ready", 3);
    assert_eq!(releases(), ["three", "three", "one"]);
    succeeded(api.command(&home, &format!("template upgrade {offered}")).output().unwrap());
    assert_eq!(releases(), ["three"; 3]);
    assert!(urls.iter().all(|it| served(it)["greeting"] == "kept"));
}

#[test]
fn requests_outlive_their_server_and_a_backup_with_their_secrets_sealed_and_then_expire() {
    let home = Home::new();
    let spec = SPEC.replace("default: hello,", "secret: true,");
    home.write("files/note", "beside the spec");
    publish(
        &home,
        &spec.replace("        reload:", "        files: files\n        reload:"),
        "--approval",
    );
    let server = Server::start(&home, "--no-supervisor");
    let api = server.api.granted(&["request"], None);
    let id = ask(&api, json!({ "values": { "greeting": "hunter2" }, "lifetime": "1s" }));
    drop(server);
    assert_eq!(
        home.json(&format!("template approve {id} --no-wait"))["values"]["greeting"],
        "[secret]"
    );
    home.ok("state export backup");
    assert!(!home.read("backup").contains("hunter2"));

    let next = Home::new();
    next.ok(&format!("state import {}", home.path("backup").display()));
    assert_has(
        &next.fails("template request hello --set greeting=other"),
        &["their key is not in"],
    );
    next.write("home/secret.key", &home.read("home/secret.key"));
    let server = Server::start(&next, "--no-supervisor");
    let url =
        settled(&server.api.with(api.token.as_deref()), &id, "ready", 1)["endpoints"][0]["url"]
            .clone();
    assert_eq!(served(&url)["greeting"], "hunter2");
    assert_has(
        &get(url.as_str().unwrap().split('/').nth(2).unwrap(), "/note").unwrap(),
        &["beside the spec"],
    );

    supervised::configure(&next, "interval: 300ms");
    let supervisor = Server::start(&next, "");
    settled(&supervisor.api.with(api.token.as_deref()), &id, "removed", 1);
}
