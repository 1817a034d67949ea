//! Rotates secrets and certificates between real processes, which log in over mutual TLS all the time.

use serde_json::{Value, json};

use crate::support::kills::is_killed;
use crate::support::server::Server;
use crate::support::{Home, Instance, assert_has, eventually, succeeded, supervised};

const SPEC: &str = include_str!("spec.yaml");

fn deployed(spec: &str, settings: &str) -> Home {
    let home = Home::new();
    home.write("home/ancor.yaml", settings);
    home.write("spec.yaml", spec);
    home.write("service/app.py", include_str!("service/app.py"));
    home.write("service/store.py", include_str!("service/store.py"));
    home.ok("up spec.yaml --yes --set token=first-token");
    home
}

fn on(home: &Home, instance: &Instance, line: &str) -> String {
    succeeded(home.exec(instance, line))
}

fn on_app(home: &Home, line: &str) -> String {
    on(home, &home.instances("app")[0], line)
}

/// Waits for one more login, and returns the outcome of each that has failed so far.
fn failures(home: &Home) -> Vec<String> {
    let app = home.instances("app").remove(0);
    let before = on(home, &app, "cat results").len();
    eventually(|| on(home, &app, "cat results").len() > before);
    on(home, &app, "cat results").lines().filter(|it| *it != "200").map(String::from).collect()
}

fn row(home: &Home, name: &str) -> Value {
    home.list("secret").into_iter().find(|it| it["name"] == name).unwrap()
}

#[test]
#[ignore = "needs openssl"]
fn no_login_fails_across_rotations_and_kills_and_then_the_old_credentials_are_refused() {
    let home = deployed(SPEC, "");
    let listed = Vec::from_iter(
        home.list("secret").iter().map(|it| format!("{} {}", it["name"], it["holders"])),
    );
    assert_eq!(
        listed.join("\n").replace('"', ""),
        "store.http.password [app,store]\ntoken [app,store]\napp.certificate [app]\n\
         store.certificate [store]\n@ca [app,store]"
    );
    let key = on_app(&home, "cat $ANCOR_TLS_KEY");

    for (line, stride) in [
        ("secret rotate store.http.password", 7),
        ("secret rotate token --set token=second-token", 9),
    ] {
        on_app(&home, "cp $ANCOR_DATA old.json");
        assert_eq!(on_app(&home, "python3 app.py once old.json"), "200 200\n");
        let (mut line, mut kills) = (line, 0);
        while is_killed(&home, line, stride + kills) {
            (line, kills) = ("environment commit", kills + 1);
        }
        assert!(kills > 1, "{kills}");
        assert_eq!(on_app(&home, "python3 app.py once old.json"), "403 403\n");
    }

    // The copy trusts the current authorities, so only its certificate can be what is refused.
    on_app(
        &home,
        r#"cp $ANCOR_TLS_CERT old.pem; sed "s|$ANCOR_TLS_CERT|old.pem|" $ANCOR_DATA >old.json"#,
    );
    assert_eq!(on_app(&home, "python3 app.py once old.json"), "200 200\n");
    assert!(is_killed(&home, "secret rotate --ca", 15));
    assert_eq!(row(&home, "@ca")["is_rotating"], true);
    home.ok("role scale store 3");
    assert!(!on_app(&home, "python3 app.py once old.json").contains("200"));
    assert_eq!(failures(&home), [""; 0]);

    assert_eq!(on_app(&home, "cat $ANCOR_TLS_KEY"), key);
    let names =
        on_app(&home, "openssl x509 -in $ANCOR_TLS_CERT -noout -subject -ext subjectAltName");
    let app = home.instances("app").remove(0);
    assert_has(
        &names,
        &[
            "app\n",
            &format!(
                "DNS:{}, DNS:app, IP Address:{}",
                app.name(),
                app.0["ip_address"].as_str().unwrap()
            ),
        ],
    );
    let shown = home.ok("state export") + &home.ok("secret list") + &home.ok("inventory --reveal");
    assert!(!shown.contains(key.lines().nth(1).unwrap()) && !shown.contains("PRIVATE KEY"));

    // No rollback brings an old value back, not even one that asks for old secrets.
    on_app(&home, "cp $ANCOR_DATA now.json");
    home.up(&SPEC.replace(
        "    imports: { store: http }\n    data: { ",
        "    imports: { store: http }\n    data: { a: 1, ",
    ));
    assert_has(
        &home.ok("environment rollback 1 --restore-secrets"),
        &["because it has been rotated"],
    );
    assert_eq!(on_app(&home, "python3 app.py once now.json"), "200 200 200\n");

    // The ages and the authority survive another key for the store.
    let before = home.list("secret");
    home.write("new.key", &"k".repeat(32));
    home.ok("state rekey --new-key-file new.key");
    assert_eq!((home.list("secret"), home.up(SPEC)["steps"].clone()), (before, json!([])));
    home.ok("secret rotate app.certificate");
    assert_has(
        &home.ok("environment rollback 1 --restore-secrets"),
        &["because it has been rotated"],
    );
    assert_eq!(failures(&home), [""; 0]);
}

#[test]
#[ignore = "needs openssl"]
fn logins_do_fail_if_the_exporter_does_not_overlap_and_bad_requests_change_nothing() {
    let spec = SPEC
        .replace("accepts_several_secrets: true", "")
        .replace("secrets: [password]", "secrets: [password, token]");
    let home = Home::new();
    home.write(
        "service/app.py",
        include_str!("service/app.py")
            .replace("data['token']", "http['secrets']['token']")
            .as_str(),
    );
    home.write("service/store.py", include_str!("service/store.py"));
    // `app` takes its new data only after a login with the old data has been refused.
    let spec = spec.replace(
        "reload: python3 app.py settle",
        "reload: 'true', configure: '! test -e results || python3 app.py once old.json >>results'",
    );
    home.write("spec.yaml", &spec);
    home.ok("up spec.yaml --yes --set token=first-token");
    for (line, parts) in [
        ("secret rotate store.http.password", &["--allow-downtime", "accepts_several_secrets"][..]),
        ("secret rotate store.http.pasword", &["did you mean `store.http.password`"]),
        ("secret rotate token", &["--set-env token=VARIABLE"]),
        ("secret rotate token --set token=first-token", &["Give another value"]),
        ("secret rotate store.http.password --set password=mine", &["generates the secrets"]),
    ] {
        assert_has(&home.fails(line), parts);
    }
    assert_eq!(home.json("environment history").as_array().unwrap().len(), 1);
    on_app(&home, "cp $ANCOR_DATA old.json");
    home.ok("secret rotate store.http.password --allow-downtime");
    assert!(failures(&home).iter().any(|it| it.contains("403")));
}

#[test]
fn an_importer_has_an_output_with_the_new_secret_before_the_old_is_dropped() {
    let home = Home::new();
    home.write("db/url.hbs", r#"{"url": "db://{{exports.sql.secrets.password}}"}"#);
    home.write(
        "db/accepted.hbs",
        "{{#each exports.sql.accepted_secrets.password}}db://{{this}} {{/each}}",
    );
    home.write("app/url.hbs", "{{#each imports.db}}{{outputs.url}}{{/each}}");
    // At each change, `db` requires that it accepts the URL which `app` has.
    home.up(r#"
roles:
  db:
    rollout: { watch: 0s }
    exports: { sql: { type: single_port, protocol: udp, secrets: [password] } }
    implementations:
      it:
        files: db
        configure: 'cp url $ANCOR_OUTPUTS; ! ls ../../app-*/work/url || grep -f ../../app-*/work/url accepted'
        ready: '! test -e slow || sleep 0.3'
        accepts_several_secrets: true
  app: { imports: { db: sql }, rollout: { watch: 0s }, implementations: { it: { files: app, configure: "true" } } }"#);
    let (db, old) = (home.instances("db").remove(0), on_app(&home, "cat url"));
    on(&home, &db, "touch slow");
    home.ok("secret rotate --all --retries 0");
    let new = on_app(&home, "cat url");
    assert!(new != old && on(&home, &db, "cat accepted").trim() == new);
}

#[test]
#[ignore = "needs openssl"]
fn due_certificates_are_reported_and_then_renewed_by_a_commit_or_by_the_supervisor() {
    // No service verifies these certificates, so that the test does not race with their expiry.
    let home = Home::new();
    home.write("home/ancor.yaml", "secrets: { certificate_lifetime: 1ms }");
    home.up("
roles:
  db:
    rollout: { watch: 0s }
    exports: { sql: { type: single_port, protocol: udp, tls: true } }
    implementations: { it: { run: exec sleep 900, reload: 'true', ready: 'true' } }
  app: { imports: { db: sql }, implementations: { it: { run: exec sleep 900, ready: 'true' } } }");
    let certificate = |role| on(&home, &home.instances(role)[0], "cat $ANCOR_TLS_CERT");
    let (app, db) = (certificate("app"), certificate("db"));
    assert_has(
        &home.ok("status"),
        &["warning: `db.certificate` expired at", "run `ancor environment commit`"],
    );
    let doctor = home.command("doctor").output().unwrap();
    assert_has(&String::from_utf8_lossy(&doctor.stdout), &["db.certificate of production"]);
    assert!(!doctor.status.success());

    // `app` would have to restart, which no waiver allows. That holds nothing else up.
    assert_has(&home.ok("environment commit"), &["the certificates of app are due"]);
    assert!(certificate("app") == app && certificate("db") != db);
    home.ok("environment plan spec.yaml");
    assert_has(&home.ok("environment commit"), &["app are due, and the stored plan does not"]);

    home.write("home/ancor.yaml", "secrets: { certificate_lifetime: 30d }");
    let db = certificate("db");
    supervised::configure(&home, "interval: 200ms");
    let server = Server::start(&home, "");
    supervised::await_decision(&home, "rotate", "db.certificate");
    eventually(|| certificate("db") != db && home.json("environment show")["state"] == "deployed");
    supervised::await_decision(&home, "refused", "");
    drop(server);
    home.ok("environment commit --allow-downtime");
    assert!(certificate("app") != app && !home.ok("status").contains("warning"));
}
