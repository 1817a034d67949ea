//! Tests templates in the dashboard, from publishing one to removing a requested environment.

use serde_json::json;

use super::chromium::Browser;
use super::served;
use crate::server::templates::{self, SPEC};
use crate::support::{assert_has, rig};

const MORE: &str = "parameters:
  loud: { type: boolean, default: true }
  colour: { type: string, choices: [red, green], default: green }
  extras: { type: list, choices: [milk, sugar], default: [milk] }
  password: { type: string, secret: true, pattern: '.{4,}' }";

#[test]
#[ignore = "needs Chromium"]
fn a_requester_gets_a_url_that_answers_through_an_approval_and_reaches_nothing_else() {
    let (home, server) = served();
    home.up(rig::SPEC);
    let operator = Browser::signed_in(&server.api);
    operator.click("Templates");
    operator.click("Publish a template");
    operator.fill("#name", "hello");
    operator.fill("#description", "Answers with a greeting.");
    operator.fill("#text", &SPEC.replace("parameters:", MORE));
    operator.click("Publish");
    operator.sees("a requester could give release any text");
    operator.audit("publish");
    operator.fill("#values", "release=one");
    operator.click("Publish");
    operator.sees("Request it");
    let other = server.api.granted(&["request"], None);
    let ask = json!({ "template": "hello", "values": { "password": "theirs" } });
    let theirs =
        other.send("POST /v1/requests", ask).expect(201)["id"].as_str().unwrap().to_owned();
    home.ok(&format!("template approve {theirs}"));

    let browser = Browser::signed_in(&server.api.granted(&["request"], None));
    browser.sees("quickstart");
    browser.audit("templates");
    browser.press("Requests");
    browser.sees("No requests yet");
    browser.audit("requests-empty");
    browser.press("a template");
    browser.press("hello");
    browser.fill("[name='value.greeting']", "good day");
    browser.fill("[name='value.password']", "abc");
    browser.click("loud");
    browser.click("sugar");
    browser.press("Request it");
    browser.has("[name='value.password'][aria-invalid]");
    browser.audit("template");
    browser.fill("[name='value.password']", "hunter2");
    browser.press("Request it");
    browser.sees("awaits an operator's approval");
    browser.audit("request-waiting");
    browser.eval("window.isSame = true");
    let id = browser.path().replace("/requests/", "");
    assert!(!browser.text().contains("Approve") && home.list("environment").len() == 2);

    operator.click("Environments");
    operator.sees("asks for the deployment");
    operator.audit("overview");
    operator.press(&id);
    operator.sees("good day");
    operator.audit("request-to-approve");
    operator.press("Approve");
    browser.sees("It is ready at http://127.");
    assert_eq!(
        browser.eval("[window.isSame, document.title.split(':')[0]]"),
        json!([true, "ready"])
    );
    browser.audit("request-ready");
    let url = browser.eval("document.querySelector('#notice a').href");
    assert_eq!(templates::served(&url)["greeting"], "good day");
    let values = json!({ "colour": "green", "extras": ["milk", "sugar"], "greeting": "good day", "loud": false, "password": "[secret]", "size": 1 });
    assert_eq!(home.json(&format!("template requests {id}"))["values"], values);

    templates::publish(&home, &SPEC.replace("parameters:", MORE), "--set release=two");
    browser.sees("Version 2 of hello is on offer");
    browser.press("Deploy version 2");
    browser.waits("document.body.innerText.includes('hello, version 2') && document.querySelector('#state.ready')");
    assert_eq!(templates::served(&url)["ancor"]["version"], "two");
    browser.press("Requests");
    browser.sees("Your requests");
    assert!(browser.text().contains(&id) && !browser.text().contains(&theirs));
    browser.audit("requests");

    // The requests come from the dashboard's own pages, so only the token can cause a refusal.
    let before = (home.json("template requests"), home.list("template"), home.list("environment"));
    let status = |method: &str, path: &str, body: &str| {
        let body = if method == "GET" {
            "undefined".into()
        } else {
            format!("new URLSearchParams('{body}')")
        };
        browser.eval(&format!(
            "fetch('{path}', {{ method: '{method}', body: {body} }}).then(it => it.status)"
        ))
    };
    for name in ["production", &theirs, &id] {
        for page in ["", "/steps", "/history", "/spec", "/roles/web"] {
            assert_eq!(status("GET", &format!("/environments/{name}{page}"), ""), 403);
        }
        for form in ["plan", "commit", "control"] {
            assert_eq!(
                status("POST", &format!("/environments/{name}/{form}"), "action=remove"),
                403
            );
        }
    }
    assert_eq!(status("GET", &format!("/requests/{theirs}"), ""), 404);
    assert_eq!(status("POST", &format!("/requests/{theirs}"), "action=remove"), 404);
    assert_eq!(status("POST", &format!("/requests/{id}"), "action=approve"), 403);
    assert_eq!(status("POST", "/templates/hello/withdraw", ""), 403);
    assert_eq!(status("GET", "/publish?name=hello", ""), 403);
    assert_eq!(status("GET", "/v1/environments", ""), 401);
    assert_eq!(
        (home.json("template requests"), home.list("template"), home.list("environment")),
        before
    );
    browser.open("/environments/production");
    assert!(browser.console().iter().all(|it| it.contains("status of 40")));
    browser.audit("forbidden");

    browser.open(url.as_str().unwrap());
    assert_has(&browser.text(), &["data.json"]);
    browser.open(&format!("/requests/{id}"));
    browser.press("Remove it");
    browser.press(&format!("Remove {id}"));
    browser.has("#state.removed");
    assert_eq!(home.list("environment").len(), 2);
}
