//! Tests what `import compose` makes of Compose's features. The real Compose resolves each file.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::{Home, assert_has};

const APPLICATION: &str = r#"
services:
  front.end:
    image: nginx
    ports: ["80:80", "127.0.0.1:9000:9000", "192.168.1.5:81:8081", "5000-5020:5000-5020/udp"]
    volumes:
      - ./site.conf:/etc/nginx/conf.d/site.conf:ro
      - uploads:/uploads
      - /var/run/docker.sock:/var/run/docker.sock
    networks: [outer]
    cap_add: [NET_ADMIN]
  api:
    image: example.test/api
    command: serve --token s3cr3t-flag --greeting '{{hi}} $$HOME'
    env_file: api.env
    environment:
      DATABASE_URL: postgres://app:p%40ss-word@database/app
      CACHE_HOST: cache
      CACHE_PORT: 6380
      DB_TYPE: db
      ON: "no"
    secrets: [signing-key]
    volumes: ["uploads:/srv/uploads", "./src:/app", "./state:/srv/state"]
    healthcheck: { test: "curl -f localhost:3000/up", start_period: 10m }
    deploy: { replicas: 2, resources: { limits: { cpus: "0.5", memory: 300m } } }
    stop_grace_period: 45s
    depends_on:
      migrate: { condition: service_completed_successfully }
    networks: { outer: { aliases: [backend] }, inner: }
  migrate:
    image: example.test/api
    command: [migrate]
    depends_on: [db]
    networks: [inner]
  db:
    image: postgres:16
    container_name: database
    environment: { POSTGRES_PASSWORD: p%40ss-word, POSTGRES_DB: api }
    volumes: ["./pgdata:/var/lib/postgresql/data"]
    networks: [inner]
  cache:
    image: redis
    command: redis-server --port 6380 --requirepass hunter2-cache
    networks: [inner]
  debug:
    image: example.test/debug
    profiles: [debug]
    networks: [inner]
volumes: { uploads: }
networks: { outer: , inner: }
secrets: { signing-key: { file: key.txt } }
"#;

fn read_yaml(home: &Home, path: &str) -> Value {
    serde_yaml::from_str(&home.read(path)).unwrap()
}

#[test]
#[ignore = "needs Compose"]
fn every_service_is_carried_over_or_noted_and_no_password_stays_in_the_spec() {
    let home = Home::new();
    home.write("compose.yaml", APPLICATION);
    home.write("site.conf", "location / { proxy_pass http://backend:3000; }");
    home.write("api.env", "SESSION_SECRET='a \"quoted\" $1'\r\nMODE=010\r\n");
    home.write("key.txt", "line one\nline two\n");
    home.write("src/main.py", "print()");
    let report = home.json("import compose compose.yaml --out out --offline");
    home.ok("check out/spec.yaml");
    let (text, spec) = (home.read("out/spec.yaml"), read_yaml(&home, "out/spec.yaml"));
    let role = |name: &str| &spec["roles"][name];
    let implementation = |name: &str| &role(name)["implementations"]["default"];

    let passwords =
        ["s3cr3t-flag", "p%40ss-word", "a \"quoted\" $1", "line one\nline two\n", "hunter2-cache"];
    let values = read_yaml(&home, "out/secrets.yaml");
    assert_eq!(values.as_object().unwrap().len(), passwords.len(), "{values}");
    for password in passwords {
        assert!(values.as_object().unwrap().values().any(|it| it == password), "{values}");
        assert!(!text.contains(&password[..5]) && !report.to_string().contains(&password[..5]));
    }
    assert_eq!(
        home.path("out/secrets.yaml").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let api = implementation("api");
    assert_eq!(api["env"]["DATABASE_URL"], "postgres://app:{{postgres_password}}@database/app");
    assert_eq!((&api["env"]["ON"], &api["env"]["MODE"]), (&json!("no"), &json!("010")));
    let greeting = api["command"][4].as_str().unwrap().trim_matches(['{', '}']);
    assert_eq!(role("api")["data"][greeting], "{{hi}} $HOME");
    assert_eq!(
        api["mounts"]["/run/secrets/signing-key"],
        json!({ "content": { "param": "signing_key" } })
    );

    let public = |channel: &str| &role("front-end")["exports"][channel]["public"];
    assert_eq!(
        [public("tcp80"), public("tcp9000"), public("udp5000_5020")],
        [&json!(true), &json!(null), &json!(true)]
    );
    assert_eq!(public("tcp8081"), &json!(["192.168.0.0/16"]));
    // Names in a mounted file and in variables are links. Networks rule the others out.
    assert_eq!(role("front-end")["imports"], json!({ "api": ["tcp3000"] }));
    assert_eq!(
        implementation("front-end")["extra_hosts"],
        json!({ "backend": "api", "front.end": "front-end" })
    );
    let imports = &role("api")["imports"];
    assert_eq!([&imports["db"], &imports["migrate"]], [&json!(["tcp5432"]), &Value::Null]);
    assert!(imports["cache"].as_array().unwrap().contains(&json!("tcp6380")));
    assert!(imports["front-end"]["weak"] == true && text.contains("# PRUNE"));
    assert_eq!([&role("db")["imports"], &role("cache")["imports"]], [&Value::Null; 2]);

    let job = &spec["jobs"]["migrate"];
    assert_eq!(
        [&job["command"], &job["before"]],
        [&json!(["migrate"]), &json!(["api", "migrate"])]
    );
    assert_eq!([&job["imports"]["db"], role("migrate")], [&json!(["tcp5432"]), &Value::Null]);
    assert_eq!(api["ready"], json!(["/bin/sh", "-c", "curl -f localhost:3000/up"]));
    assert_eq!(api["timeouts"], json!({ "ready": "13m", "stop": "45s" }));
    assert_eq!(api["limits"], json!({ "memory": "300MiB", "cpu": 0.5 }));
    assert_eq!([&role("api")["min"], &role("debug")["min"]], [2, 0]);
    assert!(role("front-end")["volumes"]["uploads"]["shared"] == true);
    assert_eq!(
        role("db")["volumes"]["pgdata"],
        json!({ "path": "/var/lib/postgresql/data", "size": "10GiB" })
    );
    assert!(
        role("api")["volumes"]["state"]["shared"] == true && api["mounts"]["/app"] == "files/src"
    );
    assert_eq!(home.read("out/files/src/main.py"), "print()");
    assert_has(
        &report.to_string(),
        &["`cap_add`", "docker.sock", "only on 127.0.0.1", "profile (debug)"],
    );

    assert_has(&home.fails("import compose compose.yaml --out out --offline"), &["exists"]);
    assert_eq!(home.read("out/spec.yaml"), text);
}

#[test]
#[ignore = "needs Compose"]
fn a_later_file_overrides_and_a_bad_file_gets_composes_error() {
    let mut home = Home::new();
    home.write(
        "compose.yaml",
        "\u{feff}services:\r\n  a: { image: 'x:${TAG}1', expose: [80] }\r\n",
    );
    home.write("compose.override.yaml", "services: { a: { scale: 3 } }");
    let alone = home.ok("import compose compose.yaml --out alone --offline");
    assert_has(
        &alone,
        &["TAG is not set", "compose.override.yaml was not read", "ancor up alone/spec.yaml\n"],
    );
    home.ok("import compose compose.yaml compose.override.yaml --out both --offline");
    assert_eq!(read_yaml(&home, "both/spec.yaml")["roles"]["a"]["min"], 3);

    home.write("bad.yaml", "services: { a: { image: x, depends_on: [b] } }");
    assert_has(&home.fails("import compose bad.yaml --out bad"), &["Compose refuses", "\"b\""]);
    assert_has(&home.fails("import compose missing.yaml --out bad"), &["missing.yaml"]);
    home.set("PATH", "/nonexistent");
    assert_has(&home.fails("import compose compose.yaml --out bad"), &["Install Docker Compose"]);
    assert!(!home.path("bad").exists());
}

#[test]
#[ignore = "needs Compose"]
fn common_habits_give_a_spec_that_can_start_and_keeps_its_data() {
    let home = Home::new();
    let file = r#"
services:
  db: { image: postgres, env_file: all.env, command: postgres -p 5433 }
  restore: { image: postgres, command: pg_restore -h db -d postgres /x }
  web:
    image: example.test/web
    env_file: all.env
    user: "1000:"
    volumes: ["./config:/home/config", "./new.d:/etc/app"]
    secrets: [token]
    configs: [{ source: start, target: /start, mode: 0755 }]
secrets: { token: { environment: FROM_DOT_ENV } }
configs: { start: { content: "exec sleep 1" } }"#;
    home.write("compose.yaml", file);
    home.write("all.env", "DB_HOST=db\nAPP_URL=http://web:8000\nHEADER=Bearer sesame-opens");
    home.write(".env", "FROM_DOT_ENV=sesame-opens");
    home.write("config/settings.yaml", "");
    home.write("config/state.db", "");
    home.ok("import compose compose.yaml --out out --offline");
    home.ok("compile out/spec.yaml --out compiled --values out/secrets.yaml");
    let roles = &read_yaml(&home, "out/spec.yaml")["roles"];
    assert!(
        roles["web"]["imports"]["db"].is_array() && roles["db"]["imports"]["web"]["weak"] == true
    );
    let ready = |role: &str| &roles[role]["implementations"]["default"]["ready"]["listens"];
    assert_eq!([ready("db"), ready("restore")], [&json!(["tcp5432", "tcp5433"]), &json!([])]);
    assert_eq!(
        Vec::from_iter(roles["web"]["volumes"].as_object().unwrap().keys()),
        ["config", "new_d"]
    );
    assert!(!home.read("out/spec.yaml").contains("sesame"));
    assert_eq!(
        home.path("out/files/start").metadata().unwrap().permissions().mode() & 0o100,
        0o100
    );
}
