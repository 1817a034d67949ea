//! Tests the API's pagination, event stream and metrics.

use serde_json::{Value, json};

use super::deployed;
use crate::support::{assert_has, eventually};

#[test]
fn pages_lead_through_a_whole_list() {
    let (_home, server) = deployed("");
    let (api, mut items) = (&server.api, Vec::new());
    let all = api.get("/v1/tasks").as_array().unwrap().clone();
    let mut next = Some("/v1/tasks?environment=production&limit=4".to_owned());
    while let Some(path) = next {
        let page = api.call(&format!("GET {path}"));
        assert_eq!(page.headers["x-total-count"], all.len().to_string());
        let link = page.headers.get("link").map(|it| it.to_str().unwrap());
        next = link.map(|it| it.split(['<', '>']).nth(1).unwrap().into());
        assert!((1..=4).contains(&page.json.as_array().unwrap().len()));
        items.extend(page.json.as_array().unwrap().clone());
    }
    assert!(all.len() > 8 && items == all);
    assert_eq!(api.get("/v1/roles?offset=9"), json!([]));
    api.call("GET /v1/roles?limit=0").expect(400);
    // The page is checked before the work, so the missing environment is never looked up.
    api.call("GET /v1/environments/none/drift?limit=0").expect(400);
    api.call("GET /v1/instances?environment=none&limit=0").expect(400);
}

#[test]
fn the_stream_shows_a_terminals_change_and_ends_when_its_token_is_revoked() {
    let (home, server) = deployed("");
    let mut events = server.api.granted(&["read"], None).events("/v1/events");
    let mut until_deployed = || -> Vec<Value> {
        let is_deployed = |it: &Value| it["environment"]["state"] == "deployed";
        events.by_ref().take_while(|it| !is_deployed(it)).collect()
    };
    assert_eq!(until_deployed().len(), home.list("task").len());

    let mut adding = crate::support::rig::hold(&home, || home.spawn("instance add back"));
    let is_waiting =
        |it: &Value| it["task"]["type"] == "ready" && it["task"]["state"] == "in_progress";
    assert!(events.any(|it| is_waiting(&it)));
    crate::support::rig::release(&home);
    assert!(adding.wait().unwrap().success());
    assert!(
        events
            .any(|it| it["environment"]["state"] == "deployed"
                && it["environment"]["instances"] == 4)
    );

    home.ok("token revoke read");
    assert_eq!(events.last().unwrap()["problem"]["status"], 401);
}

#[test]
fn metrics_count_instances_changes_and_requests_by_route() {
    let (_home, server) = deployed("");
    let api = &server.api;
    api.begin(json!({ "add_instance": { "role": "back" } }));
    eventually(|| {
        api.call("GET /metrics").text.contains(r#"ancor_changes_total{outcome="done"} 1"#)
    });
    api.call("GET /v1/hiera/some%22name");
    assert_has(
        &api.call("GET /metrics").text,
        &[
            r#"ancor_instances{environment="production",role="back",stage="deploy"} 3"#,
            r#"ancor_environment_state{environment="production",state="deployed"} 1"#,
            r#"ancor_http_requests_total{method="GET",route="/v1/hiera/{certname}",status="404"} 1"#,
        ],
    );
}
