//! Tests the supervisor's repairs, circuit breaker and lifetimes on a simulated clock.

use ancor_compiler::name::RoleName;
use ancor_compiler::plan::Waivers;
use ancor_conductor::change::{self, Change, Request};
use ancor_conductor::reconcile::DecisionKind::*;
use ancor_conductor::supervisor::Instruction;
use ancor_conductor::{Error, query};
use ancor_sites::layout::{Drift, DriftKind};
use jiff::{SignedDuration, Timestamp};

use crate::cloud::{Cloud, Death};
use crate::supervised::{INTERVAL, Supervised};
use crate::{NAME, Operator, REPLICATED, SPEC};

#[tokio::test(start_paused = true)]
async fn a_member_that_runs_is_withdrawn_only_at_its_third_failed_check() {
    let it = Supervised::with("min: 2").await;
    it.hang("app");
    assert_eq!(it.rounds(2).await, []);
    assert_eq!(it.rounds(1).await, [Failed, Withdraw]);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_has_exited_is_withdrawn_at_its_first_check_and_then_brought_back() {
    let it = Supervised::with("min: 2").await;
    let (machines, victim) = (it.operator.machines(""), it.kill("app"));
    assert_eq!(it.rounds(1).await, [Failed, Withdraw]);
    assert!(!it.state().members_of("lb").contains(&victim));
    assert_eq!(it.rounds(5).await, [Reconfigure, Repaired]);
    assert_eq!(it.operator.machines(""), machines);
    it.assert_converged().await;
    let history = query::list_history(&it.operator.context(), NAME).await.unwrap();
    assert!(
        history[1]
            .cause
            .as_ref()
            .unwrap()
            .starts_with(&format!("withdraw {victim}: the `run` command"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_repair_escalates_no_further_than_needed() {
    let ladder = [Reconfigure, Restart, Replace];
    for (cure, rungs) in [("configure", 1), ("stop", 2), ("nothing", 3)] {
        let it = Supervised::with("min: 2").await;
        let victim = it.first("app");
        it.state().sicken(&victim, Some(cure));
        assert_eq!(
            it.instance_actions(10).await,
            [&[Failed, Withdraw], &ladder[..rungs], &[Repaired]].concat()
        );
        assert_eq!(it.operator.machines("app").contains(&victim), rungs < 3);
        it.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_repair_that_fails_at_any_one_call_publishes_nothing_half_repaired_and_ends_healthy() {
    for keys in ["min: 2", "min: 1"].iter().flat_map(|min| {
        ["reconfigure", "restart", "replace"]
            .map(|it| format!("{min}; repair: {{ after: 1, actions: [{it}] }}"))
    }) {
        let broken = Supervised::with(&keys).await;
        broken.kill("app");
        let first = broken.state().calls + 1;
        let whole = broken.copy();
        whole.rounds(3).await;
        let last = whole.state().calls;
        assert!(last >= first + 3);
        for call in first..=last {
            println!("{keys}, with call {call} failing");
            let it = broken.copy();
            it.state().fail_at = Some(call);
            let kinds = it.rounds(12).await;
            assert!(it.state().fail_at.is_none() && kinds.contains(&Repaired));
            it.assert_converged().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_plan_that_reconfigures_the_importer_too_early_is_caught() {
    let it = Supervised::with("min: 2; repair: { after: 1, actions: [replace] }").await;
    it.kill("app");
    it.rounds(1).await;
    let loosen = |change: &mut Change| {
        let steps = &mut change.unverified_plan().steps;
        let publish = steps.iter().position(|it| it.action.kind() == "publish").unwrap();
        steps[publish].after.clear();
        steps.iter_mut().rfind(|it| it.action.kind() == "configure").unwrap().after = vec![publish];
    };
    it.rounds_with(1, loosen).await;
    assert_eq!(it.state().premature.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_keeps_failing_is_retried_ever_later_and_then_abandoned() {
    for verb in ["create", "upload", "configure", "start", "ready"] {
        let it =
            Supervised::with("min: 2; repair: { after: 1, actions: [replace], retries: 2 }").await;
        let survivor = it.operator.machines("app").remove(1);
        it.kill("app");
        it.state().lasting_faults.push((verb, "app"));
        let (mut tries, mut rest) = (Vec::new(), Vec::new());
        for round in 0..40 {
            for kind in it.instance_actions(1).await {
                if kind == Replace { tries.push(round) } else { rest.push(kind) }
            }
            assert_eq!(it.state().members_of("lb"), [survivor.as_str()], "{verb}");
        }
        assert_eq!((tries, rest), (vec![1, 4, 10], vec![Failed, Withdraw, GiveUp]), "{verb}");
        assert!(it.operator.machines("app").len() <= 2, "{verb} leaks");

        // An abandoned repair blocks no other change, and a user can retry it.
        it.state().lasting_faults.clear();
        it.operator.ask(Request::AddInstance { role: "app" }).await.unwrap();
        it.operator.ask(Request::Repair).await.unwrap();
        assert_eq!(it.rounds(1).await, [Repaired]);
        it.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_database_gets_no_app_server_repaired() {
    let it = Supervised::with("min: 2").await;
    let (apps, db) = (it.operator.machines("app"), it.first("db"));
    it.state().sicken(&db, Some("nothing"));
    assert_eq!(it.instance_actions(12).await, [Failed, Reconfigure, Restart, Replace, Repaired]);
    assert_eq!(it.operator.machines("app"), apps);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn of_its_dependents_only_one_that_still_fails_is_repaired_after_it() {
    let it = Supervised::with("min: 3").await;
    let app = it.first("app");
    it.kill("db");
    it.state().sicken(&app, Some("nothing"));
    it.rounds(20).await;
    let decisions = query::list_decisions(&it.operator.context(), NAME).await.unwrap();
    let failed: Vec<_> =
        decisions.iter().filter(|it| it.kind == Failed).map(|it| it.subject.clone()).collect();
    assert_eq!(failed, [it.first("db"), app]);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn replacements_that_fail_do_not_pile_up() {
    let it = Supervised::with("min: 2").await;
    it.kill("db");
    it.state().lasting_faults.push(("ready", "db"));
    assert!(it.rounds(60).await.contains(&GiveUp));
    assert_eq!(it.operator.machines("db").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_or_skipped_repair_blocks_nothing_else() {
    for policy in ["never", "{ retries: 0 }"] {
        let operator = Operator::on(Cloud::default());
        operator
            .up(&SPEC.replace("is_public: true", &format!("min: 2\n    repair: {policy}")))
            .await
            .unwrap();
        let it = Supervised { operator, now: Timestamp::now().into() };
        let dead = it.kill("lb");
        it.state().lasting_faults.extend([("configure", &*dead.leak()), ("create", "lb")]);
        assert!(it.rounds(12).await.contains(&GiveUp));
        it.kill("app");
        assert_eq!(it.rounds(12).await.last(), Some(&Repaired), "{policy}");
        assert!(it.operator.context().environment(NAME).await.unwrap().active.is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_healthy_importer_that_cannot_be_reconfigured_is_reported_once() {
    let it = Supervised::with("min: 2").await;
    it.state().lasting_faults.push(("reload", "lb"));
    it.kill("app");
    assert_eq!(it.instance_actions(60).await, [Failed, Withdraw, Reconfigure, Failed]);
    it.state().lasting_faults.clear();
    assert_eq!(it.instance_actions(100).await, [Repaired]);
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_dependency_excuses_no_member_whose_peer_is_healthy() {
    let operator = Operator::on(Cloud::default());
    let spec =
        SPEC.replace("{ db: http }", "{ db: http, cache: { channels: [http], weak: true } }");
    operator
        .up(&(spec
            + "  cache: { repair: never, exports: *http, implementations: { it: { run: it } } }"))
        .await
        .unwrap();
    let it = Supervised { operator, now: Timestamp::now().into() };
    it.kill("cache");
    let victim = it.first("app");
    it.state().sicken(&victim, Some("stop"));
    it.kill("lb");
    let kinds = it.rounds(12).await;
    assert_eq!(kinds.iter().filter(|it| **it == Repaired).count(), 2, "{kinds:?}");
}

#[tokio::test(start_paused = true)]
async fn everything_dying_at_once_trips_the_circuit_breaker_and_is_then_repaired_in_place() {
    let it = Supervised::with("min: 5").await;
    let machines = it.operator.machines("");
    machines.iter().for_each(|name| it.state().kill(name));
    assert_eq!(it.rounds(3).await, [CircuitBreaker]);
    let kinds = it.rounds(12).await;
    assert!(kinds[0] == Release && !kinds.contains(&CircuitBreaker), "{kinds:?}");
    assert_eq!(it.operator.machines(""), machines);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn cut_off_from_most_it_touches_nothing_and_afterwards_repairs_a_true_failure() {
    let it = Supervised::with("min: 8").await;
    let calls = it.state().calls;
    it.state().lasting_faults.push(("exec", "app"));
    assert_eq!(it.rounds(100).await, [CircuitBreaker]);
    it.kill("app");
    assert_eq!((it.rounds(10).await, it.state().calls), (vec![], calls));
    it.state().lasting_faults.clear();
    assert_eq!(it.rounds(8).await, [Release, Failed, Withdraw, Reconfigure, Repaired]);
    it.assert_converged().await;
}

/// The control for the previous test: when too few members are silent to trip the circuit breaker,
/// a silent instance is replaced.
#[tokio::test(start_paused = true)]
async fn one_silent_member_is_replaced_but_a_list_is_never_emptied_for_silence() {
    let it = Supervised::with("min: 2").await;
    let (all, machines) = (it.copy(), it.operator.machines(""));
    all.state().lasting_faults.push(("exec", "app"));
    assert_eq!(all.instance_actions(30).await, [Failed, Failed]);
    assert_eq!((all.operator.machines(""), all.state().members_of("lb").len()), (machines, 2));

    let silent = it.first("app");
    it.state().lasting_faults.push(("exec", silent.clone().leak()));
    assert_eq!(it.rounds(5).await, []);
    assert_eq!(it.rounds(4).await, [Failed, Withdraw, Replace, Repaired]);
    assert!(!it.operator.machines("app").contains(&silent));
}

#[tokio::test(start_paused = true)]
async fn after_an_absence_old_checks_count_for_nothing() {
    let it = Supervised::with("min: 2").await;
    it.hang("app");
    it.rounds(2).await;
    it.pass(SignedDuration::from_mins(30));
    assert_eq!(it.rounds(3).await, [CircuitBreaker]);
    assert_eq!(it.rounds(1).await, [Release, Failed, Withdraw]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_and_a_policy_of_never_each_hold_it_back() {
    let paused = Supervised::with("min: 2").await;
    paused.instruct(Instruction::Pause).await.unwrap();
    paused.kill("app");
    assert_eq!(paused.rounds(10).await, []);
    paused.instruct(Instruction::Resume).await.unwrap();
    assert_eq!(paused.rounds(5).await, [Failed, Withdraw, Reconfigure, Repaired]);

    let never = Supervised::with("min: 2; repair: never").await;
    never.kill("app");
    assert_eq!(
        (never.rounds(10).await, never.state().members_of("lb").len()),
        (vec![Failed, GiveUp], 2)
    );
}

#[tokio::test(start_paused = true)]
async fn during_a_users_unfinished_change_it_withdraws_a_dead_member_and_repairs_nothing() {
    let it = Supervised::with("min: 2").await;
    it.state().lasting_faults.push(("create", "db"));
    it.operator.ask(Request::AddInstance { role: "db" }).await.unwrap_err();
    let (survivor, victim) = (it.operator.machines("app").remove(1), it.kill("app"));
    assert!(it.rounds(1).await.contains(&Withdraw));
    assert_eq!(it.state().members_of("lb"), [survivor]);
    it.rounds(10).await;
    assert!(!it.state().works(&victim));

    it.state().lasting_faults.clear();
    it.operator.ask(Request::Commit).await.unwrap();
    it.rounds(10).await;
    assert_eq!(it.operator.machines("db").len(), 2);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_master_is_restarted_first_and_failed_over_only_if_that_cannot_help() {
    let operator = Operator::with(REPLICATED).await;
    let whole = Supervised { operator, now: Timestamp::now().into() };
    whole.rounds(2).await;
    let model = whole.operator.context().environment(NAME).await.unwrap().model;
    let master = &model.by_role()[&RoleName::from("db")][0].placement.name;
    for (death, expected) in [
        (Some(Death::Exits), &[Restart][..]),
        // A crashed service that has no `run` command shows up only as a failing health check.
        (None, &[Restart]),
        (Some(Death::ExitsForGood), &[Restart, FailOver]),
        (Some(Death::Hangs), &[Restart, FailOver]),
        (Some(Death::Vanishes), &[FailOver]),
    ] {
        let it = whole.copy();
        match death {
            Some(death) => it.state().die(master, death),
            None => it.state().sicken(master, Some("stop")),
        }
        let mut kinds = it.rounds(15).await;
        kinds.retain(|it| matches!(it, Reconfigure | Restart | Replace | FailOver));
        assert_eq!((&kinds[..], it.state().serving().len()), (expected, 3), "{death:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn once_the_circuit_breaker_resets_members_that_still_run_are_repaired_in_waves() {
    let it = Supervised::with("min: 8; repair: { actions: [restart] }").await;
    let apps = it.operator.machines("app");
    apps.iter().for_each(|name| it.state().sicken(name, Some("stop")));
    let mut waves = Vec::new();
    for _ in 0..30 {
        it.state().calls_made.clear();
        it.rounds(1).await;
        waves.push(it.state().calls_made.iter().filter(|it| it.0 == "stop").count());
    }
    waves.retain(|it| *it > 0);
    assert!(waves[0] == 2 && waves.iter().all(|it| *it <= 5), "{waves:?}");
    assert_eq!(it.operator.machines("app"), apps);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn one_flapping_check_does_not_keep_the_circuit_breaker_tripped() {
    let it = Supervised::with("min: 8").await;
    let apps = it.operator.machines("app");
    apps[..6].iter().for_each(|name| it.state().kill(name));
    let mut kinds = Vec::new();
    for cure in [Some("nothing"), None].repeat(5) {
        it.state().sicken(&apps[7], cure);
        kinds.extend(it.rounds(1).await);
    }
    assert_eq!(kinds[..2], [CircuitBreaker, Release]);
    assert!(apps[..6].iter().all(|name| it.state().works(name)));
}

#[tokio::test(start_paused = true)]
async fn data_without_a_volume_is_never_replaced_and_one_that_recovers_joins_again() {
    let operator = Operator::on(Cloud::default());
    operator.up(&SPEC.replace("run: db", "run: db, stateful: true")).await.unwrap();
    let it = Supervised { operator, now: Timestamp::now().into() };
    let db = it.first("db");
    it.state().sicken(&db, Some("nothing"));
    let kinds = it.instance_actions(40).await;
    assert!(kinds.ends_with(&[Restart, GiveUp]) && !kinds.contains(&Replace), "{kinds:?}");
    it.state().sicken(&db, None);
    assert!(it.rounds(10).await.contains(&Repaired));
    assert_eq!(it.first("db"), db);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn on_demand_it_climbs_the_ladder_in_one_go_and_says_what_is_left() {
    let mut it = Supervised::with("min: 2; repair: { after: 1 }").await;
    assert!(it.operator.ask(Request::Repair).await.unwrap().steps.is_empty());
    let victim = it.first("app");
    it.state().sicken(&victim, Some("nothing"));
    it.operator.ask(Request::Repair).await.unwrap();
    it.assert_converged().await;

    let silent = it.first("app");
    it.state().lasting_faults.push(("exec", silent.clone().leak()));
    let error = it.operator.ask(Request::Repair).await.unwrap_err().to_string();
    assert!(error.contains(&silent) && error.contains("--force"), "{error}");
    it.operator.waivers = Waivers { force: true, ..Waivers::default() };
    it.operator.ask(Request::Repair).await.unwrap();
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_member_that_fails_its_check_is_the_first_to_leave() {
    let it = Supervised::with("min: 1").await;
    it.operator.ask(Request::Scale { role: "app", count: Some(3) }).await.unwrap();
    let victim = it.first("app");
    it.state().sicken(&victim, Some("nothing"));
    it.now.set(Timestamp::now() - INTERVAL);
    it.rounds(1).await;
    it.operator.ask(Request::Scale { role: "app", count: Some(2) }).await.unwrap();
    assert!(!it.operator.machines("app").contains(&victim));
}

#[tokio::test(start_paused = true)]
async fn a_rotation_whose_replacement_fails_leaves_the_old_instances_serving() {
    let it = Supervised::with("min: 2; rotate: { every: 1m }").await;
    let (old, listed) = (it.operator.machines("app"), it.state().members_of("lb"));
    it.state().lasting_faults.push(("start", "app"));
    let kinds = it.rounds(7).await;
    assert_eq!(kinds, [Rotate, Rotate, Failed, Settle]);
    assert_eq!((it.operator.machines("app"), it.state().members_of("lb")), (old.clone(), listed));
    it.state().lasting_faults.clear();
    it.rounds(3).await;
    assert!(it.operator.machines("app").iter().all(|it| !old.contains(it)));
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn an_environment_is_removed_only_after_a_warning_that_leaves_time_to_extend_it() {
    let it = Supervised::with("min: 2").await;
    let expire = |after: &str| Instruction::Expire { after: after.into() };
    assert!(matches!(it.instruct(expire("soon")).await, Err(Error::Malformed(_))));
    it.instruct(expire("2m")).await.unwrap();
    assert_eq!(it.rounds(11).await, [Expiring]);
    it.instruct(Instruction::Extend { by: "3h".into() }).await.unwrap();
    assert_eq!(it.rounds(10).await, []);

    // The clock jumps past the expiry time. The warning comes late, so the removal is postponed.
    it.pass(SignedDuration::from_hours(24));
    assert_eq!(it.rounds(360).await, [CircuitBreaker, Expiring, Release]);
    let protected = it.copy();
    change::protect(&protected.operator.context(), NAME, true).await.unwrap();
    assert_eq!(
        (protected.rounds(10).await, protected.operator.machines("").len()),
        (vec![Refused], 4)
    );
    assert_eq!(it.rounds(3).await, [Remove]);
    assert_eq!(it.operator.discrepancies().await, [""; 0]);
    assert!(it.operator.context().store().stamps().await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_history_of_checks_is_bounded() {
    let it = Supervised::with("min: 2").await;
    let victim = it.first("app");
    for cure in [Some("nothing"), None].repeat(30) {
        it.state().sicken(&victim, cure);
        assert_eq!(it.rounds(1).await, []);
    }
    assert_eq!(query::list_checks(&it.operator.context(), NAME, &victim).await.unwrap().len(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_set_back_delays_no_repair() {
    let it = Supervised::with("min: 2; repair: { actions: [restart] }").await;
    it.kill("app");
    assert_eq!(it.instance_actions(3).await, [Failed, Withdraw, Restart, Repaired]);
    it.pass(SignedDuration::from_hours(-1));
    it.kill("app");
    assert_eq!(it.instance_actions(8).await, [Failed, Withdraw, Restart, Repaired]);
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_silent_member_is_not_replaced_while_its_cloud_reports_a_passing_state() {
    let it = Supervised::with("min: 2").await;
    let name: &'static str = it.first("app").leak();
    it.state().lasting_faults.push(("exec", name));
    let (site, subject, detail) = ("local".into(), name.into(), "its server is REBOOT".into());
    it.state().drift.push(Drift { site, kind: DriftKind::Transient, subject, detail });
    assert_eq!(it.instance_actions(40).await, [Failed, Withdraw]);
    it.state().drift.clear();
    assert!(it.instance_actions(10).await.contains(&Replace));
}
