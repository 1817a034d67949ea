//! Tests a CI pipeline in which a pull request plans with one token, and its merge commits the plan
//! with another.

use std::process::Output;

use serde_json::{Value, json};

use crate::support::server::{Api, Server};
use crate::support::{Home, assert_has, failed, rig, succeeded};

const SPEC: &str = "
parameters: { motto: { type: string, default: plain } }
roles:
  a: { data: { motto: { param: motto } }, implementations: { it: { files: files } } }
  b: { min: 1, implementations: { it: { configure: 'true' } } }";

struct Pipeline {
    _server: Server,
    home: Home,
    planner: Api,
    merger: Api,
}

impl Pipeline {
    fn new() -> Self {
        let home = Home::new();
        let server = Server::start(&home, "--no-supervisor");
        let [planner, merger] =
            ["plan", "operate"].map(|it| server.api.granted(&[it], Some("production")));
        let this = Self { _server: server, home, planner, merger };
        this.open("first", SPEC, "first", "");
        succeeded(this.merge("first"));
        this
    }

    /// Simulates opening a pull request: writes a plan file for the branch, and deletes the
    /// checkout.
    fn open(&self, branch: &str, spec: &str, file: &str, options: &str) -> Value {
        let before = self.home.ok("state export");
        self.home.write("checkout/spec.yaml", spec);
        self.home.write("checkout/files/text", file);
        let line =
            format!("--json environment plan checkout/spec.yaml --out {branch}.plan {options}");
        let plan = succeeded(self.planner.command(&self.home, &line).output().unwrap());
        std::fs::remove_dir_all(self.home.path("checkout")).unwrap();
        assert_eq!(self.home.ok("state export"), before, "planning wrote something");
        serde_json::from_str(&plan).unwrap()
    }

    fn merge(&self, branch: &str) -> Output {
        let line = format!("--json environment commit --plan {branch}.plan");
        self.merger.command(&self.home, &line).output().unwrap()
    }

    /// Returns the deployed file and `motto` of role `a`, and the number of instances of role `b`.
    fn running(&self) -> (String, Value, usize) {
        let (home, a) = (&self.home, &self.home.instances("a")[0]);
        let motto = home.json(&format!("hiera {} motto", a.name()));
        (succeeded(home.exec(a, "cat text")), motto, home.instances("b").len())
    }
}

#[test]
fn of_two_pull_requests_each_commits_only_its_own_plan_and_the_second_is_refused() {
    let grown = SPEC.replace("min: 1", "min: 2");
    for (first, second) in [("one", "two"), ("two", "one")] {
        let pipeline = Pipeline::new();
        let one = pipeline.open("one", SPEC, "edited", "--set motto=bold");
        let two = pipeline.open("two", &grown, "first", "");
        let (reviewed, expected) = match first {
            "one" => (one, ("edited".into(), json!("bold"), 1)),
            _ => (two, ("first".into(), json!("plain"), 2)),
        };
        let ran: Value = serde_json::from_str(&succeeded(pipeline.merge(first))).unwrap();
        assert_eq!((&ran["steps"], &ran["changes"]), (&reviewed["steps"], &reviewed["changes"]));
        assert_eq!(pipeline.running(), expected);

        let before = pipeline.home.ok("state export");
        assert_has(&failed(pipeline.merge(second)), &["stale", "environment plan"]);
        assert_eq!(pipeline.home.ok("state export"), before);
        pipeline.open("rebased", &grown, "edited", "--set motto=bold");
        succeeded(pipeline.merge("rebased"));
        assert_eq!(pipeline.running(), ("edited".into(), json!("bold"), 2));
    }
}

#[test]
fn a_plan_is_stale_only_when_its_steps_would_differ() {
    let pipeline = Pipeline::new();
    let reviewed = pipeline.open("edit", SPEC, "edited", "");
    pipeline.home.ok("role scale b 3");
    pipeline.home.ok("instance replace_all b");
    let ran: Value = serde_json::from_str(&succeeded(pipeline.merge("edit"))).unwrap();
    assert_eq!((&ran["steps"], &ran["changes"]), (&reviewed["steps"], &reviewed["changes"]));
    assert_eq!(pipeline.running(), ("edited".into(), json!("plain"), 3));

    pipeline.open("again", SPEC, "again", "");
    pipeline.home.ok("instance add a");
    assert_has(&failed(pipeline.merge("again")), &["steps would differ"]);
}

#[test]
fn a_plan_made_in_the_middle_of_a_change_says_so_and_is_stale_after_it() {
    let home = Home::new();
    home.up(rig::SPEC);
    let mut adding = rig::hold(&home, || home.spawn("instance add back"));
    assert_has(
        &home.ok("environment plan spec.yaml --dry-run --out mid.plan"),
        &["a change is running"],
    );
    rig::release(&home);
    assert!(adding.wait().unwrap().success());
    assert_has(&home.fails("environment commit --plan mid.plan"), &["stale"]);
}

#[test]
fn a_plan_token_neither_commits_nor_changes_what_is_pending() {
    let pipeline = Pipeline::new();
    let Pipeline { home, planner, .. } = &pipeline;
    home.write("spec.yaml", SPEC);
    home.write("files/text", "first");
    home.ok("environment plan spec.yaml --set motto=pending");
    pipeline.open("other", SPEC, "other", "");
    for line in
        ["environment plan spec.yaml", "environment commit --plan other.plan", "up spec.yaml --yes"]
    {
        assert_has(&failed(planner.command(home, line).output().unwrap()), &["`operate`"]);
    }
    home.ok("environment commit");
    assert_eq!(pipeline.running(), ("first".into(), json!("pending"), 1));
}
