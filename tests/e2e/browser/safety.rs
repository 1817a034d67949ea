//! Tests that the dashboard escapes users' text, refuses forms from other web sites, and enforces
//! its content security policy.

use serde_json::json;

use super::chromium::Browser;
use super::served;
use crate::server::templates::{SPEC, publish};
use crate::support::assert_has;

/// If unescaped, this markup would break out of any attribute, text area or title. The audit
/// reports any `<planted>` element that it finds.
const MARKUP: &str = "\"'></textarea></title><planted>`<planted>`{{x}}";

#[test]
#[ignore = "needs Chromium"]
fn markup_shows_as_text_everywhere() {
    let (home, server) = served();
    let text = json!(MARKUP);
    let named = format!("  web:\n    name: {text}\n    description: {text}");
    let spec = SPEC.replace("What it answers", &text.to_string()).replace("  web:", &named);
    let spec = spec.replace("parameters:", &format!("parameters:\n  pick: {{ type: string, choices: [{text}], default: {text} }}\n  key: {{ type: string, secret: true }}"));
    let spec = spec.replace("data: {", "data: { key: { param: key },")
        + &format!("goals: {{ a: {{ name: {text}, description: {text}, roles: [web] }} }}");
    publish(&home, &spec, "--set key=hunter2hunter2");
    let publication = json!({ "spec": { "text": spec }, "values": { "release": MARKUP }, "terms": { "description": MARKUP } });
    server.api.send("PUT /v1/templates/hello", publication).expect(200);
    let token = server
        .api
        .send("POST /v1/tokens", json!({ "name": MARKUP, "scopes": ["operate"] }))
        .expect(201);
    let browser = Browser::signed_in(&server.api.with(token["token"].as_str()));
    let shows_it = |name: &str| {
        browser.audit(&format!("markup-{name}"));
        assert_has(
            browser.eval("document.querySelector('main').textContent").as_str().unwrap(),
            &["</title><planted>"],
        );
        assert!(
            !browser
                .eval("document.documentElement.outerHTML")
                .as_str()
                .unwrap()
                .contains("hunter2"),
            "{name}"
        );
    };

    browser.open("/templates/hello");
    browser.fill("#label", MARKUP);
    browser.fill("[name='value.greeting']", MARKUP);
    browser.fill("#lifetime", MARKUP);
    browser.click("Request it");
    browser.sees("is not a lifetime");
    shows_it("form");
    browser.fill("#lifetime", "1h");
    browser.click("Request it");
    browser.sees("It is ready");
    shows_it("request");
    let id = browser.path().replace("/requests/", "");
    let instance =
        home.json(&format!("-e {id} instance list"))[0]["name"].as_str().unwrap().to_owned();
    let own = |page: &str| format!("/environments/{id}{page}");
    let pages = ["/", "/templates", "/requests", "/publish?name=hello"].map(String::from);
    let pages = pages
        .into_iter()
        .chain(["", "/roles/web", &format!("/instances/{instance}"), "/spec"].map(own));
    for (nth, path) in pages.enumerate() {
        browser.open(&path);
        shows_it(&nth.to_string());
    }
    assert_eq!(browser.eval("document.getElementById('text').value"), json!(spec));
    browser.fill("#values", &format!("greeting=new {MARKUP}"));
    browser.click("Review the plan");
    browser.sees("1 to reconfigure");
    shows_it("plan");
    browser.click("Back to the spec");
    browser.fill("#text", &format!("{text}: 1"));
    browser.has("#diagnostics .error");
    shows_it("diagnostic");
    browser.open(&own(&format!("/instances/{instance}")));
    assert_has(
        browser.eval("document.querySelector('#log pre').textContent").as_str().unwrap(),
        &["<planted>", "[secret]"],
    );

    // Show that the audit is able to fail.
    browser.eval(
        "document.body.append(document.createElement('planted'), document.createElement('input'))",
    );
    assert_eq!(browser.flaws().as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs Chromium"]
fn another_site_changes_nothing_and_the_policy_lets_no_other_code_run() {
    let (home, server) = served();
    let base = &server.api.url;
    let form = format!(
        "<link rel=icon href=data:,><form method=post action={base}/environments><button name=name value=forged>Send</button></form>"
    );
    home.write("site/index.html", &format!("{form}<iframe src={base}></iframe>"));
    let site =
        |address: &str| format!("exec python3 -m http.server --bind {address} $ANCOR_PORT_HTTP");
    let role = |address| {
        let exports = json!({ "http": { "type": "single_port", "protocol": "tcp" } });
        json!({ "exports": exports, "implementations": { "it": { "files": "site", "run": site(address), "ready": format!("python3 -c \"import socket; socket.create_connection(('{address}', $ANCOR_PORT_HTTP))\"") } } })
    };
    // The `near` site differs from the dashboard only in its port, so the browser sends the session
    // cookie with that site's form.
    home.up(
        &json!({ "roles": { "far": role("$ANCOR_IP"), "near": role("127.0.0.1") } }).to_string()
    );
    let near = format!("127.0.0.1:{}", home.instances("near")[0].0["exports"]["http"]["port"]);
    let browser = Browser::signed_in(&server.api);
    for address in [home.instances("far")[0].address("http"), near] {
        browser.open(&format!("http://{address}/"));
        assert_has(&browser.console().concat(), &["frame-ancestors"]);
        browser.eval(&format!("fetch('{base}/environments', {{ method: 'POST', mode: 'no-cors', credentials: 'include', body: 'name=forged' }}).then(() => 0, () => 0)"));
        browser.click("Send");
        browser.sees("did not come from the dashboard's own pages");
    }
    assert_eq!(home.list("environment").len(), 1);

    browser.open("/");
    browser.console();
    let is_refused = |code: &str| {
        browser.eval(&format!("(async () => {{ {code} }})().then(() => false, () => true)"))
    };
    assert_eq!(is_refused("document.body.innerHTML = '<b>'"), true);
    assert_eq!(
        is_refused("document.body.appendChild(document.createElement('script')).text = '1'"),
        true
    );
    assert_eq!(
        is_refused(&format!(
            "await fetch('http://{}/', {{ mode: 'no-cors' }})",
            home.instances("far")[0].address("http")
        )),
        true
    );
    assert_eq!(browser.eval("(document.body.setAttribute('style', 'display: none'), getComputedStyle(document.body).display)"), "block");
    assert_has(&browser.console().concat(), &["connect-src", "style-src"]);
    assert_eq!(browser.eval("document.cookie"), "");

    // Control: the same form is accepted from the dashboard's own page.
    browser.fill("#name", "forged");
    browser.click("New environment");
    browser.sees("Review the plan");
    assert_eq!(home.list("environment").len(), 2);
}
