//! Tests `env`, `env_file` and the HTTP ready check.

use crate::support::services::pid;
use crate::support::{Home, assert_has, succeeded};

const SPEC: &str = r#"
parameters: { text: { type: string, default: "{{theme}} $(id)" } }
roles:
  db:
    min: 2
    exports: { sql: { type: single_port, protocol: udp, secrets: [password] } }
    implementations: { it: { configure: 'true' } }
  web:
    imports: { db: sql }
    data: { theme: "it's \"dark\"\n$(touch pwned) `x` \\", other: 1 }
    rollout: { watch: 0s }
    implementations:
      it:
        configure: printf %s "$FROM_FILE" >hook
        run: exec /bin/sleep 900
        reload: echo >>reloads
        env_file: web.env
        env:
          THEME: "{{theme}}"
          TEXT: { param: text }
          PORT: 08080
          PATH: /nowhere
          PASSWORD: "{{#with (first imports.db)}}{{sql.secrets.password}}{{/with}}"
"#;

#[test]
fn a_service_restarts_exactly_when_a_variable_may_change() {
    let home = Home::new();
    home.write("web.env", "\u{feff}# Saved on Windows.\r\nexport FROM_FILE=\"a b\"\r\nPORT=1\r\n");
    home.up(SPEC);
    let web = home.instances("web").remove(0);
    let exec = |line: &str| {
        let mut exec = home.command(&format!("instance exec {} -- /bin/sh -c", web.name()));
        succeeded(exec.arg(format!("PATH=/usr/bin:/bin; {line}")).output().unwrap())
    };
    let variable = |name: &str| {
        exec(&format!("grep -z ^{name}= /proc/$ANCOR_PID/environ | cut -z -d= -f2-"))
            .replace('\0', "")
    };
    assert_eq!(variable("THEME"), "it's \"dark\"\n$(touch pwned) `x` \\");
    assert_eq!(["TEXT", "PORT", "FROM_FILE"].map(variable), ["{{theme}} $(id)", "08080", "a b"]);
    assert_eq!(exec("cat hook; ls"), "a bhook\n");
    let data = home.json(&format!(
        "hiera {} exports.sql.secrets.password --reveal",
        home.instances("db")[0].name()
    ));
    assert_eq!(variable("PASSWORD"), data);

    let restarts = |line: &str| {
        let before = exec("echo $ANCOR_PID");
        let plan = home.json(&format!("{line} --allow-downtime"));
        let change =
            plan["changes"].as_array().unwrap().iter().find(|it| it["role"] == "web").unwrap();
        assert_eq!(change["restart"], exec("echo $ANCOR_PID") != before, "{line}");
        change["restart"] == true
    };
    let edit = |from: &str, to: &str| {
        home.write("spec.yaml", &home.read("spec.yaml").replace(from, to));
        restarts("up spec.yaml --yes")
    };
    assert!(!edit("other: 1", "other: 2") && !restarts("instance add db"));
    assert!(edit("dark", "light") && variable("THEME").contains("light"));
    assert!(restarts("up spec.yaml --yes --set text=new") && variable("TEXT") == "new");

    home.write("web.env", "FROM_FILE=private-7731");
    let plan = home.ok("plan spec.yaml --allow-downtime");
    assert!(plan.contains("the variable `FROM_FILE` changes") && !plan.contains("7731"), "{plan}");
    assert!(restarts("commit") && variable("FROM_FILE") == "private-7731");
    assert!(restarts("environment rollback") && variable("FROM_FILE") == "a b");

    assert!(
        edit("PORT: 08080", r#"DB: '{{addresses imports.db "sql"}}'"#)
            && restarts("role scale db 2")
    );
    assert_eq!(
        variable("DB"),
        Vec::from_iter(home.instances("db").iter().map(|it| it.address("sql"))).join(",")
    );
    home.ok("status");
}

#[test]
fn a_variable_follows_the_outputs_that_it_reads() {
    let home = Home::new();
    let spec = r#"
roles:
  db:
    exports: { sql: { type: single_port, protocol: udp } }
    data: { name: one }
    rollout: { watch: 0s }
    implementations: { it: { env: { NAME: "{{name}}" }, configure: 'echo "{\"name\": \"$NAME\"}" >$ANCOR_OUTPUTS' } }
  web:
    imports: { db: sql }
    implementations:
      it: { run: echo $DB >seen; exec sleep 900, reload: 'true', env: { DB: "{{#with (first imports.db)}}{{outputs.name}}{{/with}}" } }"#;
    home.up(spec);
    let web = home.instances("web").remove(0);
    let old = pid(&home, &web);
    home.write("spec.yaml", &spec.replace("name: one", "name: two"));
    home.ok("up spec.yaml --yes --allow-downtime");
    assert!(pid(&home, &web) != old && succeeded(home.exec(&web, "cat seen")) == "two\n");
}

#[test]
fn a_mistake_in_a_variable_fails_the_plan_and_names_its_place() {
    let home = Home::new();
    home.write("spec.yaml", SPEC);
    assert_has(&home.fails("check spec.yaml"), &["cannot use `web.env`", "beside the spec"]);
    home.write("web.env", "A=1\npassword-5512\n");
    let error = home.fails("plan spec.yaml");
    assert!(error.contains("line 2: this line has no `=`") && !error.contains("5512"), "{error}");
    home.write("web.env", "");
    for (value, expected) in [
        ("{{thme}}", "the data has no key `thme`"),
        ("{{addresses imports.db 'http'}}", "no channel `http`"),
        ("{{addresses imports.bd 'sql'}}", "takes an imported role"),
    ] {
        home.write("spec.yaml", &SPEC.replace("THEME: \"{{theme}}", &format!("THEME: \"{value}")));
        assert_has(&home.fails("plan spec.yaml"), &["`web`", "the variable THEME", expected]);
    }
}

#[test]
fn an_http_check_needs_a_good_status_at_its_path() {
    let home = Home::new();
    home.up(r#"
roles:
  web:
    exports: { admin: { type: single_port, protocol: tcp }, http: { type: single_port, protocol: tcp } }
    implementations:
      it:
        configure: touch up
        run: exec python3 -m http.server --bind $ANCOR_IP $ANCOR_PORT_HTTP
        ready: { http: "/up?it's=%20$(touch${IFS}pwned)" }"#);
    assert_eq!(succeeded(home.exec(&home.instances("web")[0], "ls; rm up")), "up\n");
    let output = home.command("status").output().unwrap();
    assert_has(
        &String::from_utf8_lossy(&output.stdout),
        &["GET /up?it's=%20", "has the status 404"],
    );
}
