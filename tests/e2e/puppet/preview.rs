//! Tests what a plan says about catalogs, and what it does to each role as a result.

use serde_json::{Value, json};

use super::control_repo::{self, SECRETS};
use super::{actions, edit, home_with, versions};
use crate::support::server::Server;
use crate::support::{Home, assert_has, succeeded};

const SPEC: &str = "
goals: { site: { roles: [lb, web, db] } }
roles:
  lb:
    imports: { web: http }
    implementations: { it: { profile: 'role::lb', reload: 'true' } }
  web:
    min: 2
    data: { 'role::web::threads': 4 }
    exports: { http: { type: single_port, protocol: tcp, number: 80 } }
    imports: { db: sql }
    implementations: { it: { profile: 'role::web', reload: 'true' } }
  db:
    exports: { sql: { type: single_port, protocol: tcp, number: 5432, secrets: [password] } }
    implementations: { it: { profile: 'role::db', stateful: true } }";

const FILES: [(&str, &str); 10] = [
    ("environment.conf", "# Saved on Windows.\r\nmodulepath = ow*:modules:$basemodulepath\r\nmanifest = main.pp\r\n"),
    ("main.pp", "$colour = 'red'"),
    ("own/role/README.md", "Roles."),
    ("own/role/manifests/lb.pp", "class role::lb {
      file { '/etc/lb': content => lookup('imports.web').map |$_, $it| { \"${it['ip_address']}\\n\" }.join }
      ~> service { 'lb': restart => 'lb reload' }
    }"),
    ("own/role/manifests/web.pp", "class role::web ($threads) {
      # Serves pages.
      include lookup('more', Array[String], 'unique', [])
      class { 'server': threads => $threads }
      file { '/etc/banner': content => \"${colour} ${facts['rack']}\" }
      file { '/etc/login': content => \"password=${lookup('imports.db').values[0]['sql']['secrets']['password'].unwrap}\\n\" }
    }"),
    ("own/role/manifests/db.pp", "class role::db { cron { 'vacuum': command => 'vacuum', hour => 3 } }"),
    ("own/role/lib/facter/rack.rb", "Facter.add(:rack) { setcode { 'r1' } }"),
    ("own/server/manifests/init.pp", "class server ($threads) {
      contain server::settings
      Class['server::settings'] ~> exec { 'rebuild': command => '/bin/true', refreshonly => true } ~> service { 'server': }
    }
    class server::settings { file { '/etc/server': content => \"threads ${server::threads}\\n\" } }"),
    ("modules/server/manifests/init.pp", "this module is hidden by the one in own/"),
    ("modules/unused/manifests/init.pp", "class unused { notify { 'one': } }"),
];

/// Creates equal environments in `old/` and `new/`.
pub(super) fn checkouts(puppet: &str) -> Home {
    let home = home_with(puppet);
    for folder in ["old", "new"] {
        for (path, text) in FILES.into_iter().chain([("spec.yaml", SPEC)]) {
            home.write(&format!("{folder}/{path}"), text);
        }
    }
    home
}

/// Returns the plan for one edit, which is then undone.
#[track_caller]
fn plan_for(home: &Home, path: &str, old: &str, new: &str) -> Value {
    let path = format!("new/{path}");
    let before = home.read(&path);
    edit(home, &path, old, new);
    let plan = home.json("diff old/spec.yaml new/spec.yaml");
    home.write(&path, &before);
    assert_eq!(plan["data_loss"], json!([]));
    plan
}

#[test]
#[ignore = "needs Puppet"]
fn an_edit_reaches_only_the_roles_whose_catalogs_it_changes() {
    let home = checkouts("puppet");
    let restart = &["reconfigure lb", "restart web"][..];
    for (path, old, new, expected) in [
        ("own/role/manifests/web.pp", "Serves pages", "Serves all pages", &[][..]),
        ("own/role/README.md", "Roles", "Our roles", &[]),
        ("modules/unused/manifests/init.pp", "one", "two", &[]),
        ("main.pp", "red", "blue", &["reconfigure web"]),
        ("own/role/lib/facter/rack.rb", "r1", "r2", &["reconfigure web"]),
        // The database has no `reload` hook, and still keeps serving.
        ("own/role/manifests/db.pp", "hour => 3", "hour => 4", &["reconfigure db"]),
        ("own/server/manifests/init.pp", "threads ${", "workers ${", restart),
        ("spec.yaml", "threads': 4", "threads': 8", restart),
    ] {
        assert_eq!(actions(&plan_for(&home, path, old, new)), expected, "{path}");
    }
}

#[test]
#[ignore = "needs Puppet"]
fn a_restart_is_found_however_the_edit_reaches_the_service() {
    let home = checkouts("puppet");
    let service = "service { 'httpd': name => 'apache2' }";
    let cases = [
        ("by_name", "file { '/a': content => 'X', notify => Service['apache2'] }", true),
        (
            "by_path",
            "file { 'a': path => '/a', content => 'X' } Service['httpd'] { subscribe => File['/a'] }",
            true,
        ),
        (
            "by_copy",
            "file { '/a': content => 'X' } file { '/b': source => '/a' } ~> Service['httpd']",
            true,
        ),
        ("by_command", "exec { 'apply X': command => '/bin/systemctl restart apache2' }", true),
        (
            "by_purge",
            "file { '/d': purge => true, recurse => true } ~> Service['httpd'] file { '/d/X': }",
            true,
        ),
        ("by_upgrade", "package { 'apache2': ensure => 'X' }", true),
        (
            "by_folder",
            "file { '/d': recurse => true, sourceselect => all, source => ['puppet:///modules/by_folder/a', 'puppet:///modules/by_folder/b'] } ~> Service['httpd']",
            true,
        ),
        (
            "idle",
            "exec { 'a': command => '/bin/echo X', refreshonly => true } ~> Service['httpd']",
            false,
        ),
    ];
    let roles = cases.map(|it| {
        format!("{0}: {{ implementations: {{ it: {{ profile: {0}, reload: 'true' }} }} }}", it.0)
    });
    for (folder, value) in [("old", "1"), ("new", "2")] {
        home.write(&format!("{folder}/spec.yaml"), &format!("roles: {{ {} }}", roles.join(", ")));
        home.write(&format!("{folder}/own/by_folder/files/a/one"), "");
        home.write(&format!("{folder}/own/by_folder/files/b/two"), value);
        for (name, code, _) in cases {
            let class = format!("class {name} {{ {service} {} }}", code.replace('X', value));
            home.write(&format!("{folder}/own/{name}/manifests/init.pp"), &class);
        }
    }
    let mut expected =
        cases.map(|it| format!("{} {}", if it.2 { "restart" } else { "reconfigure" }, it.0));
    expected.sort();
    assert_eq!(actions(&home.json("diff old/spec.yaml new/spec.yaml")), expected);
}

#[test]
#[ignore = "needs Puppet"]
fn the_environments_own_classes_are_kept_beside_the_roles() {
    let home = checkouts("puppet");
    for folder in ["old", "new"] {
        home.write(&format!("{folder}/hiera.yaml"), ":version: 5");
        home.write(&format!("{folder}/data/common.yaml"), "classes: [unused]");
        home.write(&format!("{folder}/main.pp"), "$colour = 'red' lookup('classes').include");
    }
    let plan = plan_for(&home, "modules/unused/manifests/init.pp", "one", "two");
    assert_eq!(actions(&plan), ["reconfigure db", "reconfigure lb", "reconfigure web"]);
}

#[test]
#[ignore = "needs Puppet"]
fn a_plan_shows_changed_lines_and_future_addresses_under_both_versions() {
    for puppet in versions() {
        let home = checkouts(&puppet);
        let plan = plan_for(&home, "own/server/manifests/init.pp", "threads ${", "workers ${");
        let content =
            json!({ "old": null, "new": null, "diff": "@@ -1 +1 @@\n-threads 4\n+workers 4\n" });
        assert_eq!(
            plan["catalogs"],
            json!([{
                "role": "web", "resource": "File[/etc/server]", "action": "change",
                "attributes": { "content": content }, "restarts": true,
                "refreshes": ["Exec[rebuild]", "Service[server]"], "declared_at": "own/server/manifests/init.pp:5",
            }])
        );
        assert_has(&plan["notes"].to_string(), &["have changed: own/server/manifests/init.pp"]);

        edit(&home, "new/spec.yaml", "min: 2", "min: 3");
        let text = home.ok("diff old/spec.yaml new/spec.yaml");
        let address = text
            .lines()
            .find(|it| it.contains("+ add"))
            .unwrap()
            .split_whitespace()
            .nth(3)
            .unwrap();
        assert_has(
            &text,
            &["~ File[/etc/lb]", &format!("        +{address}\n"), "This refreshes Service[lb].\n"],
        );
        assert!(!text.contains("Catalog of web"), "{text}");
    }
}

#[test]
#[ignore = "needs Puppet"]
fn a_role_whose_service_restarts_for_a_new_member_is_drained_for_one() {
    let home = checkouts("puppet");
    for folder in ["old", "new"] {
        edit(&home, &format!("{folder}/spec.yaml"), "  lb:\n", "  lb:\n    min: 2\n");
    }
    let grow = || actions(&plan_for(&home, "spec.yaml", "min: 2\n    data", "min: 3\n    data"));
    assert_eq!(grow(), ["add web", "reconfigure lb"]);
    edit(&home, "new/own/role/manifests/lb.pp", "restart => 'lb reload'", "");
    assert_eq!(grow(), ["add web", "restart lb"]);
    // The same holds if the code is already deployed.
    edit(&home, "old/own/role/manifests/lb.pp", "restart => 'lb reload'", "");
    assert_eq!(grow(), ["add web", "restart lb"]);
}

#[test]
#[ignore = "needs Puppet"]
fn a_role_whose_service_restarts_for_a_new_secret_or_certificate_is_drained_for_one() {
    let home = checkouts("puppet");
    home.write(
        "new/spec.yaml",
        "
roles:
  db:
    min: 2
    exports: { x: { type: single_port, protocol: tcp, tls: true, secrets: [password] } }
    implementations: { it: { profile: it, reload: 'true', accepts_several_secrets: true } }",
    );
    let password = "lookup('exports.x.secrets.password').unwrap";
    // In each of three phases, a member has two steps if it reloads, and five if it restarts.
    for (code, steps) in [
        (format!("file {{ '/a': content => {password} }} ~> Service['it']"), 5),
        ("file { '/a': source => lookup('ancor.tls.cert') } ~> Service['it']".into(), 5),
        (
            format!(
                "file {{ '/a': content => lookup('ancor.tls.cert') }} ~> Service['it'] file {{ '/b': content => {password} }}"
            ),
            2,
        ),
    ] {
        home.write(
            "new/own/it/manifests/init.pp",
            &format!("class it {{ service {{ 'it': }} {code} }}"),
        );
        let found = home.json("debug explore new/spec.yaml --rotate --faults 0");
        assert_eq!(found["steps"], 3 * 2 * steps, "{code}");
    }
}

#[test]
#[ignore = "needs Puppet"]
fn a_fact_that_needs_the_machine_is_not_run_here_and_its_edit_counts() {
    let home = checkouts("puppet");
    let touch = format!("touch {}", home.path("ran").display());
    let facts = [
        format!("Facter.add(:a) {{ setcode '{touch}' }}"),
        format!("Facter.add(:b) {{ setcode {{ `{touch}` }} }}"),
        format!("Facter.add(:c) {{ setcode {{ Facter::Core::Execution.execute('{touch}') }} }}"),
        format!(
            "Facter.add(:d) {{ setcode {{ File.write('{}', '') rescue 'one' }} }}",
            home.path("ran").display()
        ),
    ];
    for folder in ["old", "new"] {
        home.write(&format!("{folder}/own/role/lib/facter/local.rb"), &facts.join("\n"));
    }
    let plan = plan_for(&home, "own/role/lib/facter/local.rb", "'one'", "'two'");
    assert_eq!(actions(&plan), ["restart db", "restart lb", "restart web"]);
    assert!(!home.path("ran").exists());
}

#[test]
#[ignore = "needs Puppet"]
fn in_a_large_system_the_last_member_and_a_named_one_are_compiled_too() {
    let home = checkouts("puppet");
    for folder in ["old", "new"] {
        edit(&home, &format!("{folder}/spec.yaml"), "min: 2", "min: 40");
    }
    home.ok("compile old/spec.yaml --out out");
    let model: Value = serde_json::from_str(&home.read("out/model.json")).unwrap();
    let named = model["instances"][20]["name"].as_str().unwrap();
    for code in [
        format!("node '{named}' {{ notify {{ 'special': }} }} node default {{}}"),
        "if $facts['ancor']['index'] == 40 { notify { 'special': } }".into(),
    ] {
        assert_eq!(
            actions(&plan_for(&home, "main.pp", "'red'", &format!("'red' {code}"))),
            ["reconfigure web"]
        );
    }
}

#[test]
fn without_puppet_a_plan_says_so_and_replaces_nothing() {
    let mut home = checkouts("");
    home.set("PATH", "/nonexistent");
    if std::path::Path::new("/opt/puppetlabs/bin/puppet").exists() {
        home.set("ANCOR_PUPPET", "off");
    } else {
        let found = home.json("check new/spec.yaml").to_string();
        assert_has(&found, &["not-checked", "this machine has no Puppet"]);
    }
    let plan = plan_for(&home, "main.pp", "red", "blue");
    assert_eq!(actions(&plan), ["restart db", "restart lb", "restart web"]);
    assert_has(&plan["notes"].to_string(), &["was not checked", "have changed: main.pp"]);
    assert_eq!(actions(&plan_for(&home, "own/role/README.md", "Roles", "Our roles")), [""; 0]);
}

#[test]
fn a_playbook_changes_in_place_and_is_drained_unless_it_leaves_the_service_running() {
    let home = Home::new();
    let role =
        "roles: { a: { min: 2, implementations: { it: { playbook: play.yml, reload: 'true' } } } }";
    for folder in ["old", "new"] {
        home.write(&format!("{folder}/spec.yaml"), role);
        home.write(&format!("{folder}/play.yml"), "[{ hosts: all, tasks: [] }]");
    }
    let plan = |task| actions(&plan_for(&home, "play.yml", "[]", task));
    assert_eq!(plan("[{ command: date }]"), ["reconfigure a"]);
    assert_eq!(plan("[{ service: { name: a, state: restarted } }]"), ["restart a"]);
}

#[test]
#[ignore = "needs Puppet"]
fn no_secret_reaches_a_plan_even_if_a_manifest_encodes_it() {
    let home = home_with("puppet");
    control_repo::check_out(&home);
    control_repo::encrypt_secrets(&home);
    succeeded(home.program("cp").args(["-r", "repo", "old"]).output().unwrap());
    let careless = "file { '/etc/careless': content => \"${backup_key.unwrap} ${base64('encode', $backup_key.unwrap)}\" }
      file { '/etc/backup.key'";
    edit(&home, "repo/site-modules/profile/manifests/db.pp", "file { '/etc/backup.key'", careless);
    let others = home
        .read("repo/data/secrets.eyaml")
        .lines()
        .filter(|it| !it.contains("mail_key"))
        .collect::<Vec<_>>()
        .join("\n");
    let mail = control_repo::encrypted(&home, "mail-7310-secret");
    home.write("repo/data/secrets.eyaml", &format!("{others}\nprofile::web::mail_key: {mail}\n"));
    // A pipeline has no key.
    std::fs::remove_dir_all(home.path("repo/keys")).unwrap();

    let text = home.ok("diff old/library.yaml repo/library.yaml");
    assert_has(
        &text,
        &[
            "~ File[/etc/mail.key]",
            "\"[secret]\" -> \"[secret]\"",
            "+ File[/etc/careless]",
            "+[secret] ",
        ],
    );
    let encoded = "YmFja3VwLTg4MzQtc2VjcmV0";
    assert!(SECRETS.iter().chain(&[encoded, "7310"]).all(|it| !text.contains(it)), "{text}");
}

#[test]
#[ignore = "needs Puppet"]
fn a_server_runs_no_puppet_code_for_a_token_that_may_only_plan() {
    let home = checkouts("puppet");
    let server = Server::start(&home, "");
    let mark = home.path("ran");
    let code = format!("$x = inline_template('<% File.write(\"{}\", \"\") %>')", mark.display());
    let file = |text: &str| json!({ "text": text });
    let modules = json!({ "role/manifests/a/default.pp": file(&format!("class role::a::default {{ {code} }}")) });
    let request = json!({ "spec": { "text": "roles: { a: }", "folders": { "modules": modules } } });
    let check = |scope| {
        server.api.granted(&[scope], None).send("POST /v1/check", request.clone()).expect(200)
    };
    assert_has(&check("plan").to_string(), &["not checked", "`operate` scope"]);
    assert!(!mark.exists());
    check("operate");
    assert!(mark.exists());
}
