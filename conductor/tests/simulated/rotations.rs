//! Rotates secrets and the authority, with a crash at every moment and other changes in between.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::plan::Plan;
use ancor_conductor::change::{self, Edit, Request, SecretSelection, StageOptions};
use ancor_conductor::debugger::{PlantedDefects, Simulation};
use ancor_conductor::executor::Controls;
use ancor_conductor::reconcile::DecisionKind;
use ancor_conductor::source::{Library, ParameterValues};
use ancor_conductor::stateless::StatelessSpec;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::cloud::Cloud;
use crate::supervised::Supervised;
use crate::{NAME, Operator, ROLLBACK, spec};

const SPEC: &str = "
roles:
  app:
    imports: { db: sql }
    implementations: { it: { run: app, reload: hup } }
  db:
    min: 2
    exports: { sql: { type: single_port, protocol: tcp, tls: mutual, secrets: [password] } }
    implementations: { it: { run: db, reload: hup, accepts_several_secrets: true } }
";

fn everything() -> Request<'static> {
    Request::RotateSecrets(SecretSelection { all: true, ca: true, ..SecretSelection::default() })
}

/// Every password that a `db` accepts, and every authority that it trusts.
fn accepted(operator: &Operator) -> BTreeSet<String> {
    let state = operator.cloud.state();
    let of_db = state.machines.iter().filter(|it| it.name.starts_with("db"));
    let lists = of_db
        .flat_map(|it| &it.using)
        .flat_map(|data| [&data["exports"]["sql"]["accepted_secrets"]["password"], &data["roots"]]);
    lists.filter_map(Value::as_array).flatten().map(Value::to_string).collect()
}

/// Returns `None` if the rotation ends before that moment.
async fn crashed_rotation(start: &Operator, moment: usize) -> Option<Operator> {
    let operator = start.copy();
    let now = operator.cloud.state().moments;
    operator.cloud.state().crash_at = Some(now + moment);
    tokio::select! {
        biased;
        () = operator.cloud.crash.notified() => {}
        outcome = operator.ask(everything()) => return outcome.map(|_| None).unwrap(),
    }
    operator.cloud.state().crash_at = None;
    Some(operator)
}

async fn is_unfinished(operator: &Operator) -> bool {
    operator.context().environment(NAME).await.unwrap().active.is_some()
}

#[tokio::test(start_paused = true)]
async fn the_next_commit_finishes_a_rotation_after_a_crash_at_any_moment() {
    let start = Operator::with(SPEC).await;
    let (old, mut finished) = (accepted(&start), 0);
    for moment in 0.. {
        let Some(operator) = crashed_rotation(&start, moment).await else { break };
        if is_unfinished(&operator).await {
            operator.ask(Request::Commit).await.unwrap();
            let new = accepted(&operator);
            assert!(new.len() == 2 && new.is_disjoint(&old), "at {moment}: {new:?}");
            finished += 1;
        }
        assert_eq!(operator.discrepancies().await, [""; 0], "at {moment}");
    }
    assert!(finished > 100, "{finished}");
}

#[tokio::test(start_paused = true)]
async fn scaling_a_repair_or_a_rollback_can_follow_a_crash_in_any_phase() {
    let start = Operator::with(SPEC).await;
    let (old, mut tried) = (accepted(&start), [0; 6]);
    for (moment, case) in (0..).step_by(3).zip((0..6).cycle()) {
        let Some(operator) = crashed_rotation(&start, moment).await else { break };
        if !is_unfinished(&operator).await {
            continue;
        }
        let request = match case {
            0 => Request::Scale { role: "db", count: Some(3) },
            1 => Request::AddInstance { role: "app" },
            2 => everything(),
            3 => ROLLBACK,
            4 => Request::ReplaceAll { role: "db" },
            _ => {
                let name = operator.machines("db").remove(0);
                operator.cloud.state().kill(&name);
                Request::Repair
            }
        };
        operator.ask(request).await.unwrap_or_else(|error| panic!("at {moment}: {error}"));
        if case == 5 {
            operator.ask(Request::Commit).await.unwrap();
            operator.cloud.state().dangling.clear();
        }
        let new = accepted(&operator);
        let is_right = if case == 3 { new == old } else { new.len() == 2 && new.is_disjoint(&old) };
        assert!(is_right, "at {moment}: {new:?}");
        assert_eq!(operator.discrepancies().await, [""; 0], "at {moment}");
        tried[case] += 1;
    }
    assert!(tried.iter().all(|it| *it > 4), "{tried:?}");
}

#[tokio::test(start_paused = true)]
async fn a_rollback_restores_the_stored_value_after_a_second_change_has_failed_too() {
    for edited in [SPEC.replace(", secrets: [password]", ""), SPEC.replace("sql", "pg")] {
        let operator = Operator::with(SPEC).await;
        let old = accepted(&operator);
        operator.cloud.state().lasting_faults = vec![("configure", "db")];
        operator.ask(everything()).await.unwrap_err();
        let failure = operator.up(&edited).await.unwrap_err().to_string();
        assert!(failure.starts_with("the change is unfinished"), "{failure}");
        operator.cloud.state().lasting_faults.clear();
        operator.ask(ROLLBACK).await.unwrap();
        operator.ask(Request::Scale { role: "db", count: Some(3) }).await.unwrap();
        assert_eq!(accepted(&operator), old);
        assert_eq!(operator.discrepancies().await, [""; 0]);
    }
}

/// Lets each instance run through its own steps without waiting for any other.
fn without_phases(plan: &mut Plan) {
    for at in 0..plan.steps.len() {
        let instance = plan.steps[at].action.instance();
        let before = plan.steps[..at].iter().rposition(|it| it.action.instance() == instance);
        plan.steps[at].after = before.into_iter().collect();
    }
}

#[tokio::test(start_paused = true)]
async fn the_simulated_machines_refuse_each_other_if_the_phases_are_not_kept() {
    let operator = Operator::with(SPEC).await;
    let context = operator.context();
    let mut change =
        change::stage(&context, NAME, everything(), &StageOptions::default()).await.unwrap();
    without_phases(change.unverified_plan());
    operator.cloud.state().delays.push(("configure", "db"));
    let controls = Controls::quiet();
    assert!(tokio::time::timeout(Duration::from_secs(60), change.run(&controls)).await.is_err());
    assert_ne!(operator.cloud.state().refused, [""; 0]);
}

#[test]
fn the_debugger_finds_no_refusal_in_any_order_unless_one_is_planted() {
    let (file, library) = (spec(&SPEC.replace("min: 2", "min: 1")), Library::default());
    let spec = StatelessSpec::new(&file, &Default::default(), &library).unwrap();
    let explore = |plan: Option<&dyn Fn(&mut Plan)>| {
        let planted = PlantedDefects { plan, recovery: None };
        let simulation = Simulation { faults: 1, time: Duration::MAX, reduces: true, planted };
        simulation.explore_rotation(&spec).unwrap()
    };
    let clean = explore(None);
    assert!(clean.is_exhaustive && clean.steps == 12, "{:#?}", clean.findings.first());
    let found = explore(Some(&without_phases)).findings;
    assert!(
        found.iter().any(|it| it.summary == "app/1 and db/1 disagree about the secret `password`"),
        "{found:#?}"
    );
}

#[tokio::test(start_paused = true)]
async fn the_supervisor_rotates_a_secret_and_renews_certificates_when_each_is_due() {
    let text = SPEC.replace("[password]", "{ password: { rotate_every: 7d } }");
    let it = Supervised { operator: Operator::with(&text).await, now: Timestamp::now().into() };
    let created = async || {
        let all = it.operator.context().environment(NAME).await.unwrap().credentials();
        Vec::from_iter(all.into_iter().map(|it| (it.name, it.created_at)))
    };
    // The store records the machine's time, so what is replaced stays due by the test's clock.
    let replaced_after = async |days: i64, changes: usize| {
        let (before, mut decisions) = (created().await, Vec::new());
        it.now.set(Timestamp::now() + SignedDuration::from_hours(24 * days));
        for _ in 0..20 {
            decisions.extend(it.rounds(1).await);
            if decisions.iter().filter(|it| **it == DecisionKind::Rotate).count() == changes {
                break;
            }
        }
        Vec::from_iter(created().await.into_iter().filter(|it| !before.contains(it)).map(|it| it.0))
    };
    assert_eq!(replaced_after(6, 1).await, [""; 0]);
    let old = accepted(&it.operator);
    assert_eq!(replaced_after(8, 1).await, ["db.sql.password"]);
    assert_eq!(accepted(&it.operator).intersection(&old).count(), 1, "only the authority stays");
    assert_eq!(replaced_after(16, 2).await, ["app.certificate", "db.certificate"]);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn an_unhealthy_instance_delays_only_its_own_roles_renewal_and_not_until_expiry() {
    let user = "  user:\n    imports: { other: it, db: sql }\n    implementations: { it: { run: it, reload: hup } }";
    let other = "  other:\n    repair: never\n    exports: { it: { type: single_port, protocol: tcp } }\n    implementations: { it: { run: it } }";
    let operator = Operator::with(&format!("{SPEC}{user}\n{other}")).await;
    let it = Supervised { operator, now: Timestamp::now().into() };
    let environment = async || it.operator.context().environment(NAME).await.unwrap();
    let serial = async |role: &str| {
        let latest = environment().await.latest().unwrap().target.blueprint.clone();
        latest.roles[role].role_config.tls.as_ref().unwrap().serial
    };
    // `user` is not repaired, because it depends on a role that has failed too.
    it.hang("other");
    it.hang("user");
    it.rounds(6).await;
    it.pass(SignedDuration::from_hours(24 * 16));
    it.rounds(4).await;
    assert!(serial("app").await > 1);
    assert_eq!(serial("user").await, 1);
    it.pass(SignedDuration::from_hours(24 * 8));
    it.rounds(6).await;
    assert!(serial("user").await > 1);
}

#[tokio::test(start_paused = true)]
async fn a_failed_scaling_does_not_block_the_parameters_rotation_that_it_continues() {
    let text = SPEC
        .replace("    implementations:", "    data: { key: { param: key } }\n    implementations:");
    let file = spec(&format!("parameters: {{ key: {{ type: string, secret: true }} }}{text}"));
    let values = |value: &str| ParameterValues::from([("key".into(), value.into())]);
    let (operator, first) = (Operator::on(Cloud::default()), values("the first value"));
    operator.ask(Request::Spec(Edit { values: first, ..Edit::of(&file) })).await.unwrap();
    let (names, values) = (vec!["key".into()], values("the second value"));
    let rotate = Request::RotateSecrets(SecretSelection { names, values, ..Default::default() });
    let scale = || Request::Scale { role: "app", count: Some(2) };

    operator.cloud.state().lasting_faults = vec![("configure", "app")];
    operator.ask(rotate).await.unwrap_err();
    operator.ask(scale()).await.unwrap_err();
    operator.cloud.state().lasting_faults.clear();
    operator.ask(scale()).await.unwrap();
    assert_eq!(operator.discrepancies().await, [""; 0]);
    let state = operator.cloud.state();
    let mut data = state.machines.iter().flat_map(|it| &it.using);
    assert!(data.all(|it| it["key"] == "the second value"));
}
