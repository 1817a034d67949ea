//! Plants secrets, and checks that no command, route, log or file reveals them.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::server::{Api, Server};
use crate::support::{Home, assert_has, help, succeeded};

/// The second value replaces the first, so the first becomes a former secret.
const PLANTED: [&str; 2] = ["pl4nted'\"\\first", "pl4nted-second\nline-of-pl4nted\n"];

/// A spec whose hooks print all their data and variables, and copy a secret into their outputs.
const SPEC: &str = r#"
parameters: { token: { type: string, secret: true, pattern: "(?s)pl.*" } }
x-loud: &loud
  it:
    files: loud
    configure: 'cat $ANCOR_DATA said; env; cp outputs $ANCOR_OUTPUTS; ! test -e $HOME/fail'
    ready: 'cat said; ! test -e $HOME/fail'
goals: { all: { roles: [db, app, watcher] } }
roles:
  db:
    exports:
      sql: { type: single_port, protocol: udp, secrets: [password] }
      stats: { type: single_port, protocol: udp }
    data: { token: none }
    volumes: { data: { path: /data, size: 1MiB } }
    implementations: *loud
  app:
    imports: { db: sql }
    exports: { api: { type: single_port, protocol: udp } }
    data: { token: { param: token } }
    rollout: { watch: 0s }
    implementations: *loud
  watcher: { imports: { db: stats }, data: { token: none }, implementations: *loud }
jobs: { tell: { role: app, run: 'cat $ANCOR_DATA said; env; exit 1' } }"#;

/// The commands that this test skips. `instance exec` and `role exec` only print the output of the
/// user's own command, and `serve` is already running as the server under test.
const NOT_RUN: [&str; 3] = ["instance exec", "role exec", "serve"];

struct Session {
    home: Home,
    server: Server,
    printed: String,
    commands: BTreeSet<String>,
}

#[test]
fn no_command_route_or_readable_file_has_one() {
    let mut it = Session::start();
    let home = &it.home;
    let [db, app, watcher] = ["db", "app", "watcher"].map(|role| home.instances(role).remove(0));
    let data =
        |it| serde_json::from_str::<Value>(&succeeded(home.exec(it, "cat $ANCOR_DATA"))).unwrap();
    let password = data(&db)["exports"]["sql"]["secrets"]["password"].as_str().unwrap().to_owned();
    assert_eq!(data(&app)["imports"]["db"][db.name()]["sql"]["secrets"]["password"], password);
    assert_eq!(data(&app)["token"], PLANTED[0]);
    let leaks = |text: &str| text.contains("pl4nted") || text.contains(&password);
    assert!(!leaks(&data(&watcher).to_string()) && !data(&db).to_string().contains("pl4nted"));
    let log_of_watcher = succeeded(home.exec(&watcher, "cat ../log"));
    assert!(log_of_watcher.contains("PATH=") && !leaks(&log_of_watcher));

    let (db, app, set) = (db.name(), app.name(), "--set-env token=SECOND");
    it.home.write("fail", "");
    it.run_both(&format!(
        "plan spec.yaml {set} --out change.plan; environment show-plan; commit --plan change.plan --retries 0
         status; environment drift; environment show; task list; instance checks {app}; instance logs {app}
         debug traces; debug trace; debug timeline; debug trace --out failed.json"
    ));
    it.call_every_route(app, &it.server.api.granted(&["read", "plan", "request"], None), false);
    fs::remove_file(it.home.path("fail")).unwrap();
    it.run("environment rollback; environment repair");
    it.make_mistakes();
    it.run_both(&format!(
        "check spec.yaml {set}; compile spec.yaml --out compiled {set}; diff spec.yaml spec.yaml {set}
         graph spec.yaml {set}; environment plan spec.yaml {set}; environment commit; up spec.yaml --yes {set}
         environment list; environment history; environment decisions; goal list; role list; role metrics app
         instance list; volume list; doctor; hiera {app}; hiera {app} token; hiera {db}; enc {app}; inventory
         environment export --out exported; state export backup; instance logs {app}; instance logs {db}
         job run tell; job logs tell; job list; job list tell; job stop tell
         backup create; backup list; backup restore none --yes; backup verify none; backup delete none --yes"
    ));
    it.run_the_other_commands(app);
    it.call_every_route(app, &it.server.api.clone(), false);
    assert_has(
        &it.printed,
        &[
            "failed at its configure step",
            "hook ended",
            r#""token": "[secret]""#,
            r#"~ token: "[secret]" -> "[secret]""#,
        ],
    );

    // Controls: these calls do show a secret, and the search does find a secret in a file.
    let (home, api) = (&it.home, &it.server.api);
    for line in [format!("hiera {app} token --reveal"), "inventory --reveal".into()] {
        assert!(leaks(&home.ok(&line)) && leaks(&output_of(api.command(home, &line))));
    }
    assert_eq!(api.get(&format!("/v1/hiera/{app}/token")), PLANTED[1]);
    let with_secrets = |is_searched: &dyn Fn(u32) -> bool| {
        let mut found = Vec::new();
        search(&home.path(""), is_searched, &leaks, &mut found);
        found
    };
    let elsewhere = with_secrets(&|_| true).into_iter().filter(|it| !it.contains("/home/local-"));
    assert_eq!(Vec::from_iter(elsewhere), [""; 0]);
    fs::create_dir(home.path("revealed")).unwrap();
    home.ok("environment export --out revealed --reveal");
    succeeded(api.command(home, "environment export --out exported --reveal").output().unwrap());
    assert_has(
        &with_secrets(&|_| true).concat(),
        &["revealed/", "exported/", "data.json", "/said", "/log"],
    );
    assert_eq!(with_secrets(&|mode| mode & 0o044 != 0), [""; 0]);
    assert_eq!(fs::metadata(home.path("home/state.db")).unwrap().permissions().mode() & 0o077, 0);

    let rotated = it.rotate_everything(db);
    assert_ne!(rotated, password);
    it.call_every_route(app, &it.server.api.clone(), true);
    it.run("host list; host drain none; host undrain none; host reboot --all; import compose none --out none");
    it.run("down --yes --force; environment remove production --yes; volume purge none --yes");
    it.printed += &it.server.log();
    assert_eq!(it.printed.lines().find(|it| leaks(it) || it.contains(&rotated)), None);
    for (words, help) in help::of_every_command("-h") {
        let command = words.join(" ");
        let is_run =
            it.commands.iter().any(|it| format!("{it} ").starts_with(&format!("{command} ")));
        let is_group = help::subcommands(&help).next().is_some();
        assert!(
            is_run || is_group || NOT_RUN.contains(&command.as_str()),
            "run `{command}` in this test"
        );
    }
}

impl Session {
    fn start() -> Self {
        let mut home = Home::new();
        home.set("ANCOR_LOG", "trace");
        home.write("spec.yaml", SPEC);
        home.write("loud/said.hbs", "{{token}} {{sh token}}\n");
        home.write("loud/outputs.hbs", r#"{"copy": [{{json token}}]}"#);
        // The user has created the home directory as world-readable.
        fs::create_dir(home.path("home")).unwrap();
        for folder in ["", "home"] {
            fs::set_permissions(home.path(folder), fs::Permissions::from_mode(0o755)).unwrap();
        }
        let server = Server::start(&home, "--no-supervisor");
        let mut this = Self { home, server, printed: String::new(), commands: BTreeSet::new() };
        this.run("up spec.yaml --yes --set-env token=FIRST");
        this
    }

    fn run(&mut self, lines: &str) {
        for line in lines.split([';', '\n']).map(str::trim) {
            self.printed += &output_of(self.home.command(line));
            self.commands.insert(line.into());
        }
    }

    /// Runs each command twice: locally with JSON output, and through the server.
    fn run_both(&mut self, lines: &str) {
        for line in lines.split([';', '\n']).map(str::trim) {
            self.printed += &output_of(self.home.command(&format!("--json {line}")));
            self.printed += &output_of(self.server.api.command(&self.home, line));
            self.commands.insert(line.into());
        }
    }

    /// Makes user mistakes in which an error message might quote a secret.
    fn make_mistakes(&mut self) {
        let values = [
            "token: @pl4nted",
            "token: *pl4nted",
            "token: !pl4nted x",
            "token: pl4nted: x",
            "token: { pl4nted }",
            "token:pl4nted",
            "token=pl4nted: x",
            "{ token: pl,pl4nted }",
            "token: pl4nted\ntoken: pl4nted",
            "token: 'pl4nted\n",
            "token: x-pl4nted",
            "token: &pl4nted",
            "token: #pl4nted",
        ];
        let settings = [
            "store: mongodb://ancor:pl4nted@db\nlease: 0",
            "notify: { webhok: 'https://example.org/pl4nted' }",
            "notify: [{ email: [a@example.org], password: pl4nted, user: u }]",
            "secrets: { key: pl4nted }",
            "secrets: pl4nted",
            "store: 'u:pl4nted@db/ancor'",
        ];
        let files = values.map(|it| ("--values", it.as_bytes())).into_iter();
        let files = files.chain(settings.map(|it| ("--config", it.as_bytes())));
        for (option, text) in files.chain([("--values", &b"token: pl4nted\xe9"[..])]) {
            fs::write(self.home.path("mistake"), text).unwrap();
            for format in ["", "--json"] {
                let mut command =
                    self.home.command(&format!("{format} plan spec.yaml {option} mistake"));
                assert!(
                    !command.output().unwrap().status.success(),
                    "{}",
                    String::from_utf8_lossy(text)
                );
                self.printed += &output_of(command);
            }
        }
        self.run(
            "plan spec.yaml --set-file token=mistake; plan spec.yaml --set-file token=pl4nted
             plan spec.yaml --set-env token=pl4nted; plan spec.yaml --set-env tokn=FIRST",
        );
        fs::remove_file(self.home.path("mistake")).unwrap();
    }

    fn run_the_other_commands(&mut self, app: &str) {
        let set = "--set-env token=SECOND";
        self.home.write("script", &format!("steps\ninstances\ndata {app}\nlog {app}\ncontinue"));
        self.run(&format!(
            "version; schema; completions bash; man --out man; init race example; state import backup
             token create ci --scope read; token list; token revoke ci; environment add other; environment halt
             environment protect other; environment protect other --off; environment pause; environment resume
             environment expire 1d; environment extend 1h; environment expire --never
             instance add watcher; role scale watcher 1; instance replace_all watcher
             instance replace none; instance remove none; role logs app; role converge app
             instance restart {app} --allow-downtime; role restart watcher --allow-downtime
             plan spec.yaml --set-env token=FIRST; debug step --script script; debug trace --out trace.json
             debug replay trace.json; debug explore spec.yaml {set}; up spec.yaml --yes {set}
             template publish loud spec.yaml --description Loud {set}; template list; template show loud
             template request loud --label mine --no-wait {set}; template requests; template withdraw loud
             template approve none; template deny none --reason no; template follow none; template renew none
             template upgrade none {set}; template remove none --yes"
        ));
    }

    /// Replaces both secrets and the store's key, and returns the new password.
    fn rotate_everything(&mut self, db: &str) -> String {
        self.home.write("new.key", &"pl4nted-key-".repeat(4));
        self.run_both("secret list; secret rotate token --set-env token=FIRST --allow-downtime");
        self.printed += &self.home.ok("secret rotate --all --allow-downtime");
        self.run(&format!("instance logs {db}; state rekey --new-key-file new.key"));
        assert_has(&self.home.read("home/secret.key"), &["pl4nted-key"]);
        let password = self.home.json(&format!("hiera {db} exports.sql.secrets.password --reveal"));
        password.as_str().unwrap().into()
    }

    /// Calls either the read-only routes or the other routes. Skips the routes that are meant to
    /// return secrets to this kind of token.
    fn call_every_route(&mut self, instance: &str, api: &Api, changes: bool) {
        let (document, may_reveal) =
            (api.get("/v1/openapi.json"), api.token == self.server.api.token);
        for (path, methods) in document["paths"].as_object().unwrap() {
            let parts = path.split('/').map(|part| match part {
                "{slug}" => "production",
                "{role}" => "app",
                "{key}" => "token",
                _ if part.starts_with('{') => instance,
                _ => part,
            });
            let path = Vec::from_iter(parts).join("/");
            let is_lookup = path.starts_with("/v1/hiera/");
            for method in methods.as_object().unwrap().keys().map(|it| it.to_uppercase()) {
                let route = format!("{method} {path}");
                self.printed += &match method.as_str() {
                    "GET" if changes || (is_lookup && may_reveal) => continue,
                    "GET" => api.call(&route).text,
                    _ if may_reveal && !changes => continue,
                    _ => api.send(&route, json!({})).text,
                };
            }
        }
        let stream = api.call(&format!("GET /v1/instances/{instance}/logs")).text;
        assert!(changes || stream.contains("[secret]"), "{stream}");
    }
}

fn output_of(mut command: Command) -> String {
    let output = command.env("FIRST", PLANTED[0]).env("SECOND", PLANTED[1]).output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

/// Finds the files that contain a secret and whose mode satisfies `is_searched`. The modes of
/// parent folders are ignored, because a hook can copy the file elsewhere and an instance's folder
/// on `docker` is world-readable.
fn search(
    path: &Path,
    is_searched: &dyn Fn(u32) -> bool,
    leaks: &dyn Fn(&str) -> bool,
    found: &mut Vec<String>,
) {
    for entry in fs::read_dir(path).unwrap().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() {
            search(&entry.path(), is_searched, leaks, found);
        } else if is_searched(metadata.permissions().mode())
            && leaks(&String::from_utf8_lossy(&fs::read(entry.path()).unwrap_or_default()))
        {
            found.push(entry.path().display().to_string());
        }
    }
}
