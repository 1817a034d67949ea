//! Checks the responses to generated requests against the OpenAPI document.

use crate::server::hiera::EXTERNAL;
use crate::support::server::Server;
use crate::support::{Home, assert_has, provided, succeeded};

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,\
                      response_schema_conformance,ignored_auth";

/// Parameter values that name existing objects, so that requests do not all end in a 404.
const KNOWN: &str = r#"
[parameters]
"path.slug" = "production"
"path.certname" = "web01.dc1"
"path.id" = "web01.dc1"
"path.role" = "db"
"path.name" = "quickstart"
"query.environment" = "production"
"#;

/// These routes are excluded: the event stream never ends, and the token routes would revoke the
/// token in use.
const APART: &str = "^/v1/(events|tokens/)";

#[test]
#[ignore = "needs Schemathesis"]
fn with_names_that_exist_it_finds_no_server_error_and_no_answer_that_is_not_described() {
    let subject = Subject::new();
    // These routes can remove the environment that the other routes need, so they run last.
    let removers = r"^/v1/environments/\{slug\}(/changes)?$";
    subject.run(KNOWN, ["--exclude-path-regex", &format!("{APART}|{removers}")]);
    assert_eq!(subject.server.api.get("/v1/hiera/web01.dc2/motto?environment=production"), "west");
    subject.run(KNOWN, ["--include-path-regex", removers]);
    assert_has(
        &subject.metrics_without_errors(),
        &[r#"route="/v1/hiera/{certname}",status="200""#],
    );
}

#[test]
#[ignore = "needs Schemathesis"]
fn with_any_names_it_finds_none_either() {
    let subject = Subject::new();
    subject.run("", ["--exclude-path-regex", APART]);
    subject.run("", ["--include-path-regex", "^/v1/tokens/"]);
    assert_has(&subject.metrics_without_errors(), &[r#"status="404""#]);
}

struct Subject {
    server: Server,
    home: Home,
}

impl Subject {
    fn new() -> Self {
        let home = Home::new();
        // The spec has only external roles, so a generated request cannot run a command anywhere.
        home.up(EXTERNAL);
        home.ok("template publish quickstart spec.yaml --description External");
        for template in home.list("template").iter().filter(|it| it["published_at"].is_null()) {
            home.ok(&format!("template withdraw {}", template["name"].as_str().unwrap()));
        }
        let mut command = home.command("serve --listen 127.0.0.1:0");
        command.env("DOCKER_HOST", format!("unix://{}", home.path("no-engine").display()));
        Self { server: Server::run(command), home }
    }

    fn run(&self, config: &str, selection: [&str; 2]) {
        let api = &self.server.api;
        let header = format!("Authorization: Bearer {}", api.token.as_ref().unwrap());
        self.home.write("schemathesis.toml", config);
        // This limits only the random requests to each route. The `coverage` phase is not affected.
        let rounds = if provided::is_extended() { "50" } else { "10" };
        let mut run = self.home.program(&provided::python_tool("schemathesis", "schemathesis"));
        run.args(["run", &format!("{}/v1/openapi.json", api.url), "--header", &header])
            .args(["--checks", CHECKS, "--phases", "examples,coverage,fuzzing", "--seed", "1"])
            .args(["--max-examples", rounds, "--suppress-health-check", "all", "--no-color"])
            .args(selection)
            .env("NO_PROXY", "127.0.0.1");
        let said = succeeded(run.output().unwrap());
        println!("{said}");
        assert!(said.contains(" passed") && !said.contains("Authentication failed"));
    }

    fn metrics_without_errors(&self) -> String {
        let reader = self.home.ok("token create reader --scope read");
        let metrics = self.server.api.with(Some(reader.trim())).call("GET /metrics").text;
        assert!(!metrics.contains(r#"status="5"#), "{metrics}");
        assert!(!self.server.log().contains("panicked"));
        metrics
    }
}
