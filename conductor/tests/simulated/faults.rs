//! Tests changes during which calls to the provider or to an instance fail.

use ancor_conductor::change::Request;
use ancor_conductor::{Error, query};

use crate::cloud::Cloud;
use crate::{NAME, Operator, SPEC};

#[tokio::test(start_paused = true)]
async fn a_create_that_fails_once_is_planned_around_and_leaves_no_orphan() {
    for role in ["lb", "app", "db"] {
        let operator = Operator::on(Cloud::default());
        operator.cloud.state().faults = vec![("create", role)];
        let planned = operator.up(SPEC).await.unwrap();
        assert_eq!(operator.discrepancies().await, [""; 0]);
        let machines = operator.machines("");
        assert_eq!(planned.changes.iter().filter(|it| !machines.contains(&it.instance)).count(), 1);
        assert_eq!(query::list_history(&operator.context(), NAME).await.unwrap()[0].added, 4);

        operator.cloud.state().faults = vec![("create", role)];
        operator.ask(Request::ReplaceAll { role }).await.unwrap();
        assert_eq!(operator.discrepancies().await, [""; 0]);
        assert!(operator.machines(role).iter().all(|it| !machines.contains(it)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_gets_a_second_try_then_another_takes_its_place_and_then_the_commit_fails() {
    for (failures, is_same, succeeds) in [(1, true, true), (2, false, true), (9, false, false)] {
        let operator = Operator::on(Cloud::default());
        operator.cloud.state().faults = vec![("start", "db"); failures];
        let outcome = operator.up(SPEC).await;
        assert_eq!(operator.machines("db").len(), 1);
        match outcome {
            Ok(plan) => {
                assert_eq!(
                    plan.changes.iter().any(|it| it.instance == operator.machines("db")[0]),
                    is_same
                );
                assert!(succeeds && operator.discrepancies().await.is_empty());
            }
            Err(error) => {
                assert!(!succeeds && matches!(error, Error::Unfinished { .. }));
                assert_eq!(operator.cloud.state().faults.len(), failures - 3);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_canary_that_fails_its_check_gets_no_second_try() {
    let operator = Operator::deployed().await;
    let old = operator.machines("app");
    operator.cloud.state().faults = vec![("ready", "app")];
    operator.up(&SPEC.replace("run: app", "run: app2")).await.unwrap_err();
    assert_eq!(operator.machines("app").len(), 3);
    operator.ask(crate::ROLLBACK).await.unwrap();
    assert_eq!((operator.machines("app"), operator.discrepancies().await), (old, vec![]));
}

#[tokio::test(start_paused = true)]
async fn force_removes_an_instance_that_answers_nothing_and_still_updates_its_importers() {
    let mut operator = Operator::deployed().await;
    let lost: &'static str = operator.machines("app").remove(0).leak();
    let verbs = ["drain", "stop", "firewall", "upload", "configure", "start", "ready"];
    operator.cloud.state().faults = verbs.repeat(9).into_iter().map(|verb| (verb, lost)).collect();
    let Err(Error::Unfinished { failures }) =
        operator.ask(Request::ReplaceInstance { name: lost }).await
    else {
        panic!()
    };
    assert!(failures[0].message.contains("--force"), "{failures:?}");

    operator.waivers.force = true;
    operator.up(&SPEC.replace("run: lb", "run: lb2")).await.unwrap();
    assert!(!operator.machines("app").iter().any(|it| it == lost));
    assert_eq!(operator.discrepancies().await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn reverting_an_edit_that_failed_returns_to_the_implementation_that_serves() {
    let spec =
        SPEC.replace("{ it: { run: db } }", "{ it: { run: db }, other: { run: x, provides: y } }");
    let operator = Operator::on(Cloud::default());
    operator.up(&spec).await.unwrap();
    let before = operator.machines("");
    operator.cloud.state().faults = vec![("ready", "db")];
    operator.up(&spec.replace("run: app", "run: app, requires: { db: y }")).await.unwrap_err();
    operator.up(&spec).await.unwrap();
    assert_eq!(operator.machines(""), before);
}
