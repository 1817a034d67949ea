//! Tests how a folder is shipped to an instance: its symbolic links, file modes, `.hbs` templates
//! and editor backup files.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;

use crate::support::server::Server;
use crate::support::{Home, assert_has, succeeded};

const SPEC: &str = "
parameters: { token: { type: string, secret: true } }
roles:
  app:
    data: { title: Shop, token: { param: token } }
    rollout: { watch: 0s }
    implementations: { it: { files: app, configure: 'true' } }";

fn home() -> Home {
    let home = Home::new();
    home.write("spec.yaml", SPEC);
    home.write("app/lib/main", "main\n");
    home
}

fn on_app(home: &Home, line: &str) -> String {
    succeeded(home.exec(&home.instances("app")[0], line))
}

#[test]
fn links_within_it_stay_links_and_private_files_stay_private() {
    let home = home();
    home.write("outside", "outside\n");
    home.write("app/bin/key", "key");
    home.write("app/plain.conf.hbs", "{{title}}");
    home.write("app/secret.conf.hbs", "{{json this}}");
    let chmod = |mode| {
        fs::set_permissions(home.path("app/bin/key"), fs::Permissions::from_mode(mode)).unwrap()
    };
    chmod(0o640);
    let absolute = home.path("app/lib/main").display().to_string();
    let links = [
        ("bin/relative", "../lib/main", "../lib/main"),
        ("bin/absolute", &absolute, "../lib/main"),
        ("bin/around", "../../app/lib/main", "../lib/main"),
        ("bin/folder", "./../lib/", "../lib"),
        ("bin/loop", "..", ".."),
        ("bin/rendered", "../plain.conf", "../plain.conf"),
    ];
    links.iter().for_each(|it| symlink(it.1, home.path(&format!("app/{}", it.0))).unwrap());
    symlink("../outside", home.path("app/copied")).unwrap();

    // Deploy through a server and a plan file, because each encodes a folder in its own way.
    let server = Server::start(&home, "--no-supervisor");
    succeeded(
        server
            .api
            .command(&home, "plan spec.yaml --set token=one --out change.plan")
            .output()
            .unwrap(),
    );
    home.ok("commit --plan change.plan");
    for (link, _, target) in links {
        assert_eq!(on_app(&home, &format!("readlink {link}")).trim(), target);
    }
    assert_eq!(on_app(&home, "test ! -L copied && cat copied bin/rendered"), "outside\nShop");
    assert_eq!(on_app(&home, "find . -type f ! -perm /077 | sort"), "./bin/key\n./secret.conf\n");

    // Git does not track read permissions, so changing them is not an edit. Changing a link's
    // target is.
    chmod(0o644);
    assert_eq!(home.json("plan spec.yaml")["changes"], json!([]));
    fs::remove_file(home.path("app/bin/relative")).unwrap();
    symlink("key", home.path("app/bin/relative")).unwrap();
    assert_has(&home.ok("plan spec.yaml"), &["its files change"]);
    symlink("/nowhere", home.path("app/broken")).unwrap();
    assert_has(&home.fails("plan spec.yaml"), &["broken", "link to something"]);

    let folders = json!({ "app": { "out": { "link": "a/../../x" } } });
    let refusal =
        server.api.send("POST /v1/check", json!({ "spec": { "text": SPEC, "folders": folders } }));
    assert_has(&refusal.text, &["leads out of the folder"]);
}

#[test]
fn what_an_editor_leaves_replaces_nobody_even_if_it_was_deployed() {
    let home = home();
    let server = Server::start(&home, "--no-supervisor");
    // Deploy as earlier versions did: they shipped editor backup files, and copied each link's
    // target.
    let files = json!({ "lib/main": { "text": "main\n" }, "lib/main~": { "text": "old" }, "alias/main": { "text": "main\n" } });
    let apply = json!({ "spec": { "text": SPEC, "folders": { "app": files } }, "values": { "token": "one" } });
    server.api.begin(json!({ "apply": apply }));
    server.api.await_state("deployed");
    symlink("lib", home.path("app/alias")).unwrap();
    fs::create_dir(home.path("app/empty")).unwrap();
    symlink("empty", home.path("app/to-empty")).unwrap();
    symlink("user@host.1234", home.path("app/.#main")).unwrap();
    for name in [
        ".main.swp",
        ".main.swo",
        "main~",
        "main:Zone.Identifier",
        "#main#",
        "._main",
        ".idea/workspace.xml",
        "main___jb_tmp___",
    ] {
        home.write(&format!("app/lib/{name}"), name);
    }
    for _ in 0..2 {
        assert_eq!(home.json("up spec.yaml --yes")["changes"], json!([]));
    }
    home.write("app/lib/film.swf", "");
    assert_has(&home.ok("up spec.yaml --yes"), &["its files change"]);
    assert_eq!(on_app(&home, "ls -A lib"), "film.swf\nmain\n");
}

#[test]
fn an_applications_own_hbs_files_arrive_as_they_are() {
    let home = home();
    home.write("app/app.conf.hbs", "{{title}}");
    home.write("app/views/layout.hbs", "<title>{{title}}</title>");
    home.ok("up spec.yaml --yes --set token=one");
    assert_eq!(on_app(&home, "cat app.conf views/layout.hbs"), "Shop<title>{{title}}</title>");

    // The first template fails to render, and the second fails to parse.
    for view in ["{{money total}}", "{{#each orders}}"] {
        home.write("app/views/orders.hbs", view);
        assert_has(&home.fails("plan spec.yaml"), &["views/orders.hbs", "templates: []"]);
    }
    home.up(&SPEC.replace("files: app,", "files: app, templates: [./app.conf.hbs],"));
    let listed = on_app(&home, "find . -type f | sort");
    assert_eq!(listed, "./app.conf\n./lib/main\n./views/layout.hbs\n./views/orders.hbs\n");
    home.write("spec.yaml", &SPEC.replace("files: app,", "files: app, templates: [app.conf],"));
    assert_has(&home.fails("plan spec.yaml"), &["has no `.hbs` file there"]);
}
