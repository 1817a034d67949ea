//! Tests who receives a secret, when its value is preserved, and the encryption key.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use crate::support::server::Server;
use crate::support::{Home, assert_has, failed, succeeded};

const SPEC: &str = r#"
parameters: { token: { type: string, secret: true } }
goals: { all: { roles: [db, app] } }
roles:
  db:
    exports: { sql: { type: single_port, protocol: udp, secrets: [password] } }
    volumes: { data: { path: /data, size: 1MiB } }
    implementations: { it: { configure: "true" } }
  app:
    imports: { db: sql }
    data: { token: { param: token }, title: first }
    rollout: { watch: 0s }
    implementations: { it: { files: app, configure: 'cat said; ! grep -q wrong said' } }"#;

fn home() -> Home {
    let home = Home::new();
    home.write("spec.yaml", SPEC);
    home.write("app/said.hbs", "the token is {{token}}\n");
    home
}

fn revealed(home: &Home, role: &str) -> Value {
    home.json(&format!("hiera {} --reveal", home.instances(role)[0].name()))
}

/// The value of the only secret of the only channel of `db`.
fn password(home: &Home) -> Value {
    let first = |it: &Value| it.as_object().unwrap().values().next().unwrap().clone();
    first(&first(&revealed(home, "db")["exports"])["secrets"])
}

#[test]
fn hooks_see_only_plain_variables_and_those_that_they_are_passed() {
    let mut home = Home::new();
    for name in ["CLOUD_KEY", "LC_SECRET", "WANTED", "TZ"] {
        home.set(name, "UTC");
    }
    let spec = "
x-hooks: &hooks { configure: env >configure, run: env >run; exec sleep 900, ready: grep -q PATH= run }
roles:
  plain: { is_public: true, exports: { x: { type: single_port, protocol: udp } }, implementations: { it: *hooks } }
  passed: { implementations: { it: { <<: *hooks, pass_env: [WANTED, UNSET] } } }";
    home.up(spec);
    let names_in = |text: String| {
        let names = text.split(['\n', '\0']).filter_map(|it| it.strip_suffix("=UTC"));
        Vec::from_iter(names.collect::<std::collections::BTreeSet<_>>()).join(" ")
    };
    let seen =
        |role| names_in(succeeded(home.exec(&home.instances(role)[0], "cat configure run; env")));
    assert_eq!([seen("plain"), seen("passed")], ["TZ", "TZ WANTED"]);
    assert_eq!(
        names_in(fs::read_to_string(format!("/proc/{}/environ", home.relay())).unwrap()),
        "TZ"
    );

    // Editing `pass_env` to pass another variable replaces no instance.
    assert_eq!(home.up(&spec.replace("UNSET", "CLOUD_KEY"))["changes"], serde_json::json!([]));
    assert_eq!(seen("passed"), "CLOUD_KEY TZ WANTED");
    for (name, cause) in [("ANCOR_TOKEN", "can hold its token"), ("$WANTED", "no `$`")] {
        home.write("spec.yaml", &spec.replace("UNSET", name));
        assert_has(&home.fails("plan spec.yaml"), &[cause]);
    }
}

#[test]
fn a_blank_one_is_refused_and_so_is_one_that_has_been_in_the_clear() {
    let mut home = home();
    home.set("BLANK", "");
    home.write("blank", " \r\n");
    home.write("values", "token: ''");
    for option in
        ["--set token=", "--set-env token=BLANK", "--set-file token=blank", "--values values"]
    {
        assert_has(
            &home.fails(&format!("up spec.yaml --yes {option}")),
            &["the secret `token` is blank"],
        );
    }
    home.write("clear.yaml", &SPEC.replace(", secret: true", ""));
    home.ok("up clear.yaml --yes --set token=known");
    assert_has(&home.fails("up spec.yaml --yes"), &["has been in the clear", "--set-env token="]);
    home.ok("up spec.yaml --yes --set token=unknown");
}

#[test]
fn a_rollback_keeps_the_latest_value_unless_asked_to_restore() {
    let home = home();
    let shown = || ["token", "title"].map(|key| revealed(&home, "app")[key].clone());
    home.ok("up spec.yaml --yes --set token=leaked");
    home.up(&SPEC.replace("first", "second"));
    home.ok("up spec.yaml --yes --set token=fresh");
    assert_has(&home.ok("environment rollback 1"), &["`token` keeps its latest value"]);
    assert_eq!(shown(), ["fresh", "first"]);

    // A secret parameter also keeps its latest value if the current spec no longer declares it.
    home.up(&SPEC
        .replace("token: { param: token }", "token: none")
        .replace("parameters:", "x-old:"));
    home.ok("environment rollback 2");
    assert_eq!(shown(), ["fresh", "second"]);
    home.ok("environment rollback 1 --restore-secrets");
    assert_eq!(shown(), ["leaked", "first"]);
}

#[test]
fn a_channels_secret_outlasts_a_rename_and_once_replaced_does_not_come_back() {
    let home = home();
    let up = |spec: &str| {
        home.write("spec.yaml", spec);
        home.command("up spec.yaml --yes --allow-downtime --set token=one").output().unwrap()
    };
    succeeded(up(SPEC));
    let (first, renamed) = (password(&home), SPEC.replace("sql", "querying"));
    let second_channel =
        "exports: { admin: { type: single_port, protocol: udp, secrets: [password] },";
    assert_has(
        &failed(up(&renamed.replace("exports: {", second_channel))),
        &["Rename one channel at a time"],
    );
    assert_has(
        &succeeded(up(&renamed)),
        &["`db.querying.password` keeps the value of `db.sql.password`"],
    );
    assert_eq!(password(&home), first);
    home.ok("environment rollback --allow-downtime");
    assert_eq!(password(&home), first);

    assert_has(
        &succeeded(up(&SPEC.replace("[password]", "[next]"))),
        &["`db.sql.next` gets a new value"],
    );
    let next = password(&home);
    assert_has(
        &home.fails("environment rollback --allow-downtime"),
        &["`db.sql.password` back into use", "--restore-secrets"],
    );
    home.ok("environment rollback --restore-secrets --allow-downtime");
    assert_eq!(password(&home), first);
    succeeded(up(&SPEC.replace("[password]", "[next]")));
    assert!(![&first, &next].contains(&&password(&home)));
}

#[test]
fn a_rollback_does_not_revive_a_parameter_that_was_in_the_clear_or_had_another_name() {
    let home = home();
    home.write("clear.yaml", &SPEC.replace(", secret: true", ""));
    home.write(
        "renamed.yaml",
        &SPEC.replace("{ token: { type", "{ key: { type").replace("param: token", "param: key"),
    );
    home.ok("up clear.yaml --yes --set token=leaked");
    for change in ["spec.yaml --set token=fresh", "renamed.yaml --set key=fresher"] {
        home.ok(&format!("up {change} --yes"));
        assert_has(&home.fails("environment rollback"), &["`app.token`", "--restore-secrets"]);
    }
}

#[test]
fn a_replaced_secret_of_a_channel_stays_so_through_a_rename_and_a_removal() {
    let home = home();
    let up = |spec: &str| {
        home.write("spec.yaml", spec);
        home.ok("up spec.yaml --yes --allow-downtime --set token=one")
    };
    up(SPEC);
    let first = password(&home);
    up(&SPEC.replace("[password]", "[next]").replace("sql", "querying"));
    assert_has(
        &home.fails("environment rollback --allow-downtime"),
        &["`db.sql.password` back into use"],
    );
    home.ok("down --yes");
    up(SPEC);
    let third = password(&home);
    assert_ne!(third, first);

    // The volume keeps its password, though its role and its channel are renamed while nothing
    // runs.
    home.ok("down --yes");
    up(&SPEC
        .replace("sql", "q")
        .replace("db", "pg")
        .replace("  pg:\n", "  pg:\n    renamed_from: db\n"));
    assert_eq!(revealed(&home, "pg")["exports"]["q"]["secrets"]["password"], third);
}

#[test]
fn a_followed_log_hides_a_new_value_and_one_that_was_rolled_back() {
    let home = home();
    home.ok("up spec.yaml --yes --set token=one-4821");
    let (server, name) =
        (Server::start(&home, "--no-supervisor"), home.instances("app")[0].name().to_owned());
    let mut follow = server
        .api
        .granted(&["read"], None)
        .command(&home, &format!("instance logs {name} --follow"));
    let mut follower = follow.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut said = lines
        .map(|it| it.split_once(' ').unwrap().1.to_owned())
        .filter(|it| it.starts_with("the token is"));
    assert_eq!(said.next().unwrap(), "the token is [secret]");
    home.fails("up spec.yaml --yes --set token=wrong-7730 --retries 0");
    assert_eq!(said.next().unwrap(), "the token is [secret]");
    follower.kill().and_then(|()| follower.wait()).unwrap();

    assert_has(&home.ok("environment rollback"), &["the secret at `app.token` goes back"]);
    assert!(!home.ok(&format!("instance logs {name}")).contains("wrong"));
    assert_has(&succeeded(home.exec(&home.instances("app")[0], "cat ../log")), &["wrong-7730"]);
}

#[test]
fn a_token_that_may_only_plan_cannot_test_a_guess() {
    let home = home();
    home.ok("up spec.yaml --yes --set token=right");
    let server = Server::start(&home, "--no-supervisor");
    let plan = |scopes: &[&str], line: &str| {
        let api = server.api.granted(scopes, Some("production"));
        api.command(&home, &format!("--json plan {line} --out change.plan")).output().unwrap()
    };
    let [right, wrong] =
        ["right", "wrong"].map(|it| plan(&["plan"], &format!("spec.yaml --set token={it}")));
    assert!(right == wrong && !right.status.success());

    // A token with only the `plan` scope may set a new secret parameter. The plan then always shows
    // a change, so it does not reveal whether the value equals the stored secret.
    home.write(
        "guess.yaml",
        &SPEC
            .replace("param: token", "param: guess")
            .replace("parameters: { token", "parameters: { guess"),
    );
    let changes = |scopes: &[&str], value: &str| {
        let planned = succeeded(plan(scopes, &format!("guess.yaml --set guess={value}")));
        serde_json::from_str::<Value>(&planned).unwrap()["changes"].as_array().unwrap().len()
    };
    assert_eq!(changes(&["plan", "hiera"], "right"), 0);
    assert_eq!([changes(&["plan"], "wrong"), changes(&["plan"], "right")], [1, 1]);
    home.ok("commit --plan change.plan");
    assert_eq!(revealed(&home, "app")["token"], "right");
    assert_has(&home.ok("up guess.yaml --yes --set guess=right"), &["No instance"]);
}

#[test]
fn a_node_gets_data_only_under_its_name_alone_or_in_a_named_domain() {
    let home = home();
    home.ok("up spec.yaml --yes --set token=one");
    home.write("home/ancor.yaml", "domains: [Example.org.]");
    let (server, name) =
        (Server::start(&home, "--no-supervisor"), home.instances("app")[0].name().to_owned());
    home.ok("environment export --out out");
    let is_exported =
        |certname: &str| home.path(&format!("out/data/nodes/{certname}.json")).exists();
    let domains = [
        ("", true),
        (".example.org", true),
        (".other.example", false),
        (".a.example.org", false),
        (".example.org.other", false),
    ];
    for (domain, is_ours) in domains {
        let certname = format!("{name}{domain}");
        assert_eq!(
            server.api.call(&format!("GET /v1/hiera/{certname}")).status == 200,
            is_ours,
            "{domain}"
        );
        assert_eq!(
            server.api.get(&format!("/v1/enc/{certname}"))["parameters"]["ancor_role"] == "app",
            is_ours
        );
        assert_eq!(is_exported(&certname), is_ours);
    }
    assert!(!home.read("out/hiera.yaml").contains("hostname"));
    home.write("home/ancor.yaml", "{}");
    home.ok("environment export --out out");
    assert!(is_exported(&name) && !is_exported(&format!("{name}.example.org")));
}

#[test]
fn the_same_value_again_reconfigures_nobody() {
    let home = home();
    home.ok("up spec.yaml --yes --set token=one");
    assert_has(&home.ok("up spec.yaml --yes --set token=one"), &["No instance"]);
    assert_has(&home.ok("up spec.yaml --yes"), &["No instance"]);
    home.write("spec.yaml", &SPEC.replace(", secret: true", ""));
    assert_has(&home.fails("up spec.yaml --yes"), &["the kept value of `token` is [secret]"]);
}

#[test]
fn a_missing_or_wrong_key_is_refused_and_never_made_again() {
    let home = home();
    home.ok("up spec.yaml --yes --set token=one");
    let (key, before) = (home.read("home/secret.key"), home.ok("state export"));
    let name = home.instances("app")[0].name().to_owned();
    let lines = [
        "instance add app",
        "down --yes",
        "-e new up spec.yaml --yes --set token=x",
        &format!("instance logs {name}"),
        &format!("hiera {name} --reveal"),
    ];
    fs::remove_file(home.path("home/secret.key")).unwrap();
    for line in lines {
        assert_has(&home.fails(line), &["their key is not in", "ANCOR_SECRET_KEY"]);
        let wrong = home.command(line).env("ANCOR_SECRET_KEY", "0".repeat(64)).output().unwrap();
        assert_has(&failed(wrong), &["does not open the secrets of `production`"]);
    }
    assert!(!home.path("home/secret.key").exists() && home.ok("state export") == before);
    assert_eq!(home.json(&format!("hiera {name} token")), "[secret]");

    home.write("home/ancor.yaml", "secrets: { key_file: ../key }");
    assert_has(&home.fails("instance add app"), &["cannot read the key"]);
    home.write("key", "short");
    assert_has(&home.fails("instance add app"), &["openssl rand"]);
    home.write("key", &key.replace('\n', "\r\n"));
    home.ok("instance add app");
    fs::remove_file(home.path("key")).unwrap();
    home.ok("down --yes --force");
}

#[test]
fn every_database_of_the_library_gets_a_password_and_no_channel_without_a_login_is_public() {
    let home = Home::new();
    let port = "{ type: single_port, protocol: tcp }";
    let write = |exports: &str, implementation: &str| {
        let role = format!("is_public: true, exports: {{ {exports} }}");
        home.write(
            "spec.yaml",
            &format!("roles: {{ db: {{ {role}, implementations: {{ it: {implementation} }} }} }}"),
        );
    };
    for (channel, implementation) in [
        ("redis", "'role::work_queue::default'"),
        ("redis", "{ playbook: work_queue/redis.yml }"),
        ("querying", "'role::db_master::default'"),
        ("querying", "'role::db_slave::default'"),
        ("querying", "'role::wordpress::db::default'"),
        ("sql", "'role::postgresql::master'"),
        ("sql", "'role::postgresql::replica'"),
        ("http", "'role::prometheus::default'"),
        ("client", "'role::etcd::default'"),
    ] {
        write(&format!("{channel}: {port}"), implementation);
        home.ok("compile spec.yaml --out out");
        let node = fs::read_dir(home.path("out/data/nodes")).unwrap().next().unwrap().unwrap();
        assert_has(&fs::read_to_string(node.path()).unwrap(), &["password", "[secret]"]);
        fs::remove_dir_all(home.path("out")).unwrap();
    }

    let peer = |public: &str| port.replace('}', &format!(", public: {public} }}"));
    for open in [port.into(), peer("[0.0.0.0/0]")] {
        write(&format!("client: {port}, peer: {open}"), "'role::etcd::default'");
        assert_has(
            &home.fails("check spec.yaml"),
            &["`peer` of `db` asks for no password", "public: false"],
        );
    }
    for closed in ["false", "[10.0.0.0/8]"] {
        write(&format!("client: {port}, peer: {}", peer(closed)), "'role::etcd::default'");
        home.ok("check spec.yaml");
    }

    write(&format!("sql: {port}"), "{ run: db, stateful: true }");
    let advice = home.ok("check spec.yaml --format github");
    assert_has(&advice, &["`sql` of `db` is public, and has no secret"]);
    write(&format!("sql: {port}"), "{ run: db, no_login: [sqk] }");
    assert_has(&home.fails("check spec.yaml"), &["`no_login` names `sqk`", "`sql`"]);
}
