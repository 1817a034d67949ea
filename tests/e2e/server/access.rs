//! Tests API tokens and their scopes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use ancor_conductor::supervisor::Instruction;
use serde_json::json;

use super::deployed;
use crate::support::server::{Answer, Api, Server};
use crate::support::{Home, assert_has, failed, rig, succeeded};

const SCOPES: [&str; 5] = ["hiera", "read", "plan", "request", "operate"];

/// Every route except health, grouped by the scope that it needs. `*` means that the token must
/// cover all environments.
const ROUTES: [(&str, &[&str]); 8] = [
    ("any", &["GET /v1", "GET /v1/", "GET /v1/openapi.json"]),
    (
        "hiera",
        &[
            "GET /v1/hiera/{certname}",
            "GET /v1/hiera/{certname}/{key}",
            "GET /v1/enc/{certname}",
            "GET /v1/certnames",
            "GET /v1/environments/{slug}/export",
            "GET /v1/environments/{slug}/inventory",
            "POST /v1/webhook/puppet",
        ],
    ),
    (
        "read",
        &[
            "GET /v1/environments",
            "GET /v1/environments/{slug}",
            "GET /v1/environments/{slug}/history",
            "GET /v1/environments/{slug}/drift",
            "GET /v1/environments/{slug}/plan",
            "GET /v1/environments/{slug}/graph",
            "GET /v1/environments/{slug}/secrets",
            "GET /v1/environments/{slug}/status",
            "GET /v1/environments/{slug}/decisions",
            "GET /v1/instances/{id}/checks",
            "GET /v1/roles/{role}/metrics",
            "GET /v1/goals",
            "GET /v1/roles",
            "GET /v1/tasks",
            "GET /v1/volumes",
            "GET /v1/instances",
            "GET /v1/instances/{id}",
            "GET /v1/instances/{id}/logs",
            "GET /v1/events",
            "GET /v1/backups",
            "GET /v1/environments/{slug}/jobs",
            "GET /v1/environments/{slug}/jobs/{name}/logs",
        ],
    ),
    (
        "request*",
        &[
            "GET /v1/templates",
            "GET /v1/templates/{name}",
            "GET /v1/requests",
            "POST /v1/requests",
            "GET /v1/requests/{id}",
            "POST /v1/requests/{id}",
        ],
    ),
    ("read*", &["GET /metrics", "GET /v1/doctor", "GET /v1/hosts"]),
    (
        "plan",
        &[
            "POST /v1/environments/{slug}/plans",
            "POST /v1/environments/{slug}/plan-file",
            "POST /v1/check",
            "POST /v1/compile",
            "POST /v1/diff",
        ],
    ),
    (
        "operate",
        &[
            "POST /v1/environments",
            "PUT /v1/environments/{slug}",
            "DELETE /v1/environments/{slug}",
            "POST /v1/environments/{slug}/plan",
            "POST /v1/environments/{slug}/changes",
            "POST /v1/environments/{slug}/halt",
            "GET /v1/environments/{slug}/resource-drift",
            "GET /v1/environments/{slug}/traces",
            "GET /v1/environments/{slug}/trace",
            "POST /v1/environments/{slug}/supervision",
            "DELETE /v1/environments/{slug}/volumes/{name}",
            "POST /v1/instances",
            "PUT /v1/instances/{id}",
            "DELETE /v1/instances/{id}",
            "POST /v1/instances/{role}/replace_all",
            "POST /v1/instances/{id}/exec",
            "POST /v1/environments/{slug}/jobs/{name}/runs",
            "POST /v1/environments/{slug}/jobs/{name}/stop",
            "POST /v1/environments/{slug}/backups",
            "POST /v1/backups/{id}/verify",
        ],
    ),
    (
        "operate*",
        &[
            "POST /v1/hosts/changes",
            "GET /v1/tokens",
            "POST /v1/tokens",
            "DELETE /v1/tokens/{id}",
            "GET /v1/state",
            "POST /v1/state",
            "POST /v1/state/from-backup",
            "DELETE /v1/backups/{id}",
            "PUT /v1/templates/{name}",
            "DELETE /v1/templates/{name}",
        ],
    ),
];

fn routes() -> impl Iterator<Item = (&'static str, &'static str)> {
    ROUTES.into_iter().flat_map(|(need, routes)| routes.iter().map(move |route| (need, *route)))
}

/// Sends a valid request that, where possible, would change `production` or reveal something about
/// it.
fn attempt(api: &Api, route: &str, instance: &str) -> Answer {
    let filled = [("slug", "production"), ("id", instance), ("certname", instance)]
        .into_iter()
        .chain([("key", "ancor"), ("name", "quickstart"), ("role", "production:back")])
        .fold(route.to_owned(), |route, (name, value)| {
            route.replace(&format!("{{{name}}}"), value)
        });
    let spec = json!({ "text": rig::SPEC.replace("min: 2", "min: 3") });
    let body = match route {
        "POST /v1/environments/{slug}/plan" => {
            return api.post(&filled[5..], "application/yaml", spec["text"].as_str().unwrap());
        }
        "POST /v1/webhook/puppet" => json!({ "host": instance, "status": "failed" }),
        "POST /v1/environments/{slug}/plan-file" => json!({ "file": "" }),
        "POST /v1/environments/{slug}/plans" => json!({ "apply": { "spec": spec } }),
        "POST /v1/check" | "POST /v1/compile" => json!({ "spec": spec }),
        "POST /v1/diff" => json!({ "old": spec, "new": spec }),
        "POST /v1/environments" => json!({ "slug": "another" }),
        "PUT /v1/environments/{slug}" => json!({ "protected": true }),
        "POST /v1/environments/{slug}/changes" => {
            json!({ "action": { "apply": { "spec": spec } } })
        }
        "POST /v1/environments/{slug}/supervision" => json!(Instruction::Pause),
        "POST /v1/instances" => json!({ "role": "production:back" }),
        "PUT /v1/instances/{id}" => json!({ "replace": true }),
        "POST /v1/instances/{id}/exec" => {
            json!({ "command": ["sh", "-c", "echo >>$HOME/effects"] })
        }
        "PUT /v1/templates/{name}" => json!({ "spec": spec, "terms": { "description": "A pair" } }),
        "POST /v1/requests" => json!({ "template": "quickstart" }),
        "POST /v1/requests/{id}" => json!({ "action": "renew" }),
        "POST /v1/environments/{slug}/backups"
        | "POST /v1/environments/{slug}/jobs/{name}/runs" => json!({}),
        "POST /v1/tokens" => json!({ "name": "more", "scopes": ["operate"] }),
        _ => return api.call(&filled),
    };
    api.send(&filled, body)
}

#[test]
fn every_route_refuses_a_missing_wrong_or_under_scoped_token() {
    let (home, server) = deployed("");
    let (api, instance) = (&server.api, home.instances("back").remove(0));
    let document = api.get("/v1/openapi.json");
    let mut described = BTreeSet::from(["GET /v1/".to_owned()]);
    for (path, methods) in document["paths"].as_object().unwrap() {
        let methods = methods.as_object().unwrap().keys();
        described.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    assert!(described.remove("GET /v1/health"));
    assert_eq!(described, routes().map(|(_, route)| route.to_owned()).collect());
    api.with(None).get("/v1/health");

    let (first, revoked) = (api.token.clone().unwrap(), api.granted(&["operate", "read"], None));
    home.ok("token revoke operate+read");
    let forged = format!("{}{}", &first[..first.len() - 8], "0".repeat(8));
    let wrong = [api.with(None), api.with(Some("")), api.with(Some(&forged)), revoked];
    let scoped = SCOPES.map(|scope| (scope, api.granted(&[scope], None)));
    let [own, other] = ["production", "other"].map(|it| api.granted(&["operate"], Some(it)));
    let before = (home.ok("state export"), home.read("effects"));

    for (need, route) in routes() {
        for api in &wrong {
            let answer = attempt(api, route, instance.name());
            assert_eq!(answer.headers["www-authenticate"], "Bearer", "{route}");
            answer.expect(401);
        }
        let suffices = |scope| ["any", scope].contains(&need.trim_end_matches('*'));
        for (scope, api) in scoped.iter().filter(|it| it.0 != "operate" && !suffices(it.0)) {
            assert_eq!(attempt(api, route, instance.name()).status, 403, "{scope}: {route}");
        }
        if need.ends_with('*') {
            attempt(&own, route, instance.name()).expect(403);
        }
        // The token may get an empty answer, but must learn nothing about what exists.
        let answer = attempt(&other, route, instance.name());
        let shown = answer.text.replace(instance.name(), "");
        assert!(answer.status < 500, "{route}: {}", answer.text);
        assert!(!shown.contains("127.") && !shown.contains("front-") || need == "plan", "{route}");
        assert!(!route.contains("{slug}") || answer.status == 403, "{route}");
    }
    assert_eq!((home.ok("state export"), home.read("effects")), before);

    // The same requests succeed with the minimum scopes, which shows that the tokens caused the
    // refusals.
    for (need, route) in routes() {
        let least = if need == "any" { "request" } else { need.trim_end_matches('*') };
        let api = &scoped.iter().find(|it| it.0 == least).unwrap().1;
        let answer = attempt(api, route, home.instances("back")[0].name());
        let needs_more = [
            "halt",
            "POST /v1/state",
            "tokens/{id}",
            "volumes/{name}",
            "requests/{id}",
            "hosts/changes",
            "backups",
            "backups/{id}",
            "verify",
            "from-backup",
            "{name}/logs",
            "{name}/runs",
            "{name}/stop",
        ]
        .iter()
        .any(|it| route.ends_with(it));
        let lacks_a_plan =
            route.ends_with("plan-file") || route == "GET /v1/environments/{slug}/plan";
        let is_protected = route == "DELETE /v1/environments/{slug}";
        assert!(![401, 403].contains(&answer.status), "{route}");
        assert_eq!(
            answer.status < 300,
            !(needs_more || lacks_a_plan || is_protected),
            "{route}: {}",
            answer.text
        );
        crate::support::eventually(|| own.get("/v1/environments/production")["locked"] == false);
    }
    assert_ne!(home.read("effects"), before.1);
    home.ok("environment protect production --off");
}

#[test]
fn a_token_for_one_environment_works_there_and_hears_of_no_other() {
    let (home, server) = deployed("");
    home.ok("environment add staging");
    let api = server.api.granted(&["read", "hiera"], Some("production"));
    assert_eq!(api.get("/v1/environments").as_array().unwrap().len(), 1);
    api.get(&format!("/v1/hiera/{}", home.instances("front")[0].name()));
    let id = home.json("environment show staging")["id"].as_str().unwrap().to_owned();
    for asked in ["staging", &id, "none"] {
        let problem = api.call(&format!("GET /v1/roles?environment={asked}")).expect(403);
        assert_eq!(
            problem["detail"],
            "this token is only for `production`. Use a token for the environment that you named"
        );
    }

    let api = server.api.granted(&["read"], Some("staging"));
    let mut events = api.events("/v1/events");
    assert_eq!(events.next().unwrap()["environment"]["slug"], "staging");
    home.ok("instance add back");
    home.ok("environment remove staging --yes");
    assert!(
        events
            .take_while(|it| it["event"] != "removed")
            .all(|it| !it.to_string().contains("production"))
    );
}

#[test]
fn the_first_token_is_made_once_and_only_hashes_are_kept() {
    let home = Home::new();
    let server = Server::start(&home, "");
    let (first, file) = (server.api.token.clone().unwrap(), home.path("home/first-token"));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(server.log().contains("first-token") && !server.log().contains(&first));

    let create = "-e staging token create ci --scope plan,read";
    let made = succeeded(server.api.command(&home, create).output().unwrap());
    let listed = home.list("token");
    assert_eq!(
        [&listed[1]["name"], &listed[1]["scopes"], &listed[1]["environment"]],
        [&json!("ci"), &json!(["read", "plan"]), &json!("staging")]
    );
    fs::remove_file(&file).unwrap();
    for token in [first.as_str(), made.trim()] {
        let secret = token.rsplit('_').next().unwrap();
        let search = home.program("grep").args(["-rqaF", secret, "home"]).status().unwrap();
        assert_eq!(search.code(), Some(1));
    }

    home.ok("token revoke first");
    assert_has(&failed(server.api.command(&home, "token list").output().unwrap()), &["revoked"]);
    home.ok("token revoke ci");
    drop(server);
    assert_eq!(Server::start(&home, "").api.token, None, "revoking all does not make a new one");
}
