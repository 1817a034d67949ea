//! Tests notifications sent to aiosmtpd and to a webhook that verifies them with the Standard
//! Webhooks library.

use std::fs::File;
use std::process::Child;

use serde_json::{Value, json};

use crate::server::templates;
use crate::support::server::{Server, write_certificates};
use crate::support::supervised::await_decision;
use crate::support::{CHECKOUT, Home, assert_has, eventually, provided, rig, succeeded};

struct Inbox(Child);

impl Drop for Inbox {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
#[ignore = "needs aiosmtpd and standardwebhooks"]
fn they_reach_a_mail_server_and_a_webhook_that_was_down_across_a_restart() {
    let mut home = Home::new();
    write_certificates(&home, "127.0.0.1");
    home.set("SSL_CERT_FILE", home.path("ca.pem").to_str().unwrap());
    let mut inbox = home.program(&provided::python_tool("notify", "python3"));
    inbox
        .arg(format!("{CHECKOUT}/tests/labs/inbox.py"))
        .stdout(File::create(home.path("inbox")).unwrap());
    let _inbox = Inbox(inbox.spawn().unwrap());
    let received = |key: &str| -> Vec<Value> {
        let text = home.read("inbox");
        let lines = text.lines().filter_map(|it| serde_json::from_str::<Value>(it).ok());
        lines.filter(|it| !it[key].is_null()).collect()
    };
    eventually(|| !received("smtp").is_empty());
    let ports = received("smtp").remove(0);
    let (smtp, hook) = (&ports["smtp"], &ports["hook"]);
    home.write(
        "home/ancor.yaml",
        &format!(
            "supervisor: {{ interval: 300ms, timeout: 5m }}
notify:
  - {{ webhook: 'http://127.0.0.1:{hook}/hook/private-path' }}
  - {{ webhook: 'http://127.0.0.1:{hook}/other', environments: [staging] }}
  - email: ops@example.org
    events: [failed, repaired]
    from: ANCOR <ancor@example.org>
    smtp: 127.0.0.1:{smtp}
    tls: starttls
    user: ancor
    password_file: password"
        ),
    );
    assert_has(&home.fails("serve --listen 127.0.0.1:0"), &["SMTP password", "home/password"]);
    home.write("home/password", "two words\n");
    let spec = rig::SPEC
        .replace("configure: rm -f", "configure: rm -f sick")
        .replace("ready: if", "ready: test ! -e sick || { echo '<!channel> é'; exit 1; }; if");
    home.up(&spec.replace(
        "min: 2",
        "min: 2\n    scale: { schedule: [{ cron: '* * * * *', for: 1h, min: 3 }] }",
    ));

    let server = Server::start(&home, "");
    await_decision(&home, "scaled", "back");
    let victim = home.instances("back").remove(0);
    succeeded(home.exec(&victim, "touch sick"));
    eventually(|| received("subject").len() == 2);
    let mails = received("subject");
    assert_eq!(mails[0]["to"], json!(["ops@example.org"]));
    assert_eq!(
        [&mails[0]["subject"], &mails[1]["subject"]],
        ["[ancor] production: failed", "[ancor] production: repaired"]
    );
    assert_has(mails[0]["text"].as_str().unwrap(), &[victim.name(), "<!channel> é"]);
    assert!(
        server.log().contains("cannot notify http://127.0.0.1")
            && !server.log().contains("private-path")
    );
    eventually(|| server.api.call("GET /metrics").text.contains("ancor_notifications_waiting 4"));
    assert!(received("event").is_empty() && !home.ok("state export").contains("private-path"));

    drop(server);
    home.write("open", "");
    let server = Server::start(&home, "");
    eventually(|| received("event").len() == 4);
    home.ok("environment expire 2s");
    eventually(|| received("event").len() == 6 && home.list("environment").is_empty());
    let mut posts = received("event");
    posts.sort_by_key(|it| it["at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    let events: Vec<_> = posts.iter().map(|it| &it["event"]).collect();
    assert_eq!(events, ["ready", "scaled", "failed", "repaired", "expiring", "expired"]);
    assert_has(posts[2]["text"].as_str().unwrap(), &["&lt;!channel&gt; é"]);
    assert_eq!(posts[2]["decisions"][0]["subject"], victim.name());

    templates::publish(&home, templates::SPEC, "--approval");
    let ask = json!({ "template": "hello", "email": "requester@example.org" });
    let asked = server.api.granted(&["request"], None).send("POST /v1/requests", ask).expect(201);
    eventually(|| received("event").iter().any(|it| it["event"] == "requested"));
    home.ok(&format!("template approve {}", asked["id"].as_str().unwrap()));
    eventually(|| received("subject").len() == 3);
    let notice = received("subject").remove(2);
    assert_eq!(notice["to"], json!(["requester@example.org"]));
    assert_has(&notice.to_string(), &[": ready", "http://127."]);
}
