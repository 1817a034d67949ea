//! Tests how a change handles instances, volumes and sites that differ from the stored state.

use std::sync::OnceLock;

use ancor_compiler::name::RoleName;
use ancor_conductor::Error;
use ancor_conductor::change::{self, Edit, Request, StageOptions};
use ancor_conductor::config::Config;
use ancor_conductor::event::Event;
use ancor_conductor::state::Context;
use ancor_sites::layout::{Drift, DriftKind};

use crate::cloud::{Cloud, Death};
use crate::{CLUSTER, NAME, Operator, PAIRS, REPLICATED, spec};

impl Operator {
    /// Kills a role's `nth` machine in the given way, and returns the machine's name.
    fn lose(&self, role: &str, nth: usize, death: Death) -> String {
        let name = self.machines(role).remove(nth);
        self.cloud.state().die(&name, death);
        name
    }

    async fn store_plan(&self, text: &str, no_refresh: bool) {
        let (context, file) = (self.context(), spec(text));
        let staging = StageOptions { no_refresh, ..StageOptions::default() };
        let change = change::stage(&context, NAME, Request::Spec(Edit::of(&file)), &staging).await;
        change.unwrap().save().await.unwrap();
    }

    #[track_caller]
    fn assert_all_serve(&self, count: usize) {
        let state = self.cloud.state();
        assert_eq!((state.serving().len(), state.machines.len()), (count, count));
    }
}

#[tokio::test(start_paused = true)]
async fn a_role_that_shrinks_loses_its_dead_member_whichever_that_is() {
    let (scaled, edited) = (Operator::shrinkable(PAIRS).await, Operator::with(PAIRS).await);
    for death in [Death::Exits, Death::Hangs, Death::Vanishes] {
        for nth in 0..2 {
            for is_edit in [false, true] {
                let operator = if is_edit { &edited } else { &scaled }.copy();
                let survivor = operator.machines("app").remove(1 - nth);
                operator.lose("app", nth, death);
                match is_edit {
                    true => operator.up(&PAIRS.replacen("min: 2", "min: 1", 1)).await,
                    false => operator.ask(Request::Scale { role: "app", count: Some(1) }).await,
                }
                .unwrap();
                assert_eq!(operator.machines("app"), [survivor]);
                operator.assert_all_serve(4);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_healthy_member_is_removed_only_once_another_serves() {
    let operator = Operator::shrinkable(PAIRS).await;
    let (name, dead) = (&operator.machines("app").remove(1), operator.lose("app", 0, Death::Exits));
    operator.cloud.state().calls_made.clear();
    operator.ask(Request::RemoveInstance { name }).await.unwrap();
    let calls = operator.cloud.state().calls_made.clone();
    let at = |verb: &str, name: &str| calls.iter().position(|it| it.0 == verb && it.1 == name);
    assert!(at("ready", &dead).unwrap() < at("drain", name).unwrap(), "{calls:?}");
    operator.assert_all_serve(4);
}

#[tokio::test(start_paused = true)]
async fn up_restarts_what_has_exited_and_replaces_only_what_a_restart_does_not_fix() {
    let whole = Operator::with(PAIRS).await;
    for death in [Death::Exits, Death::ExitsForGood, Death::Hangs, Death::Vanishes] {
        for role in ["lb", "app", "db"] {
            let operator = whole.copy();
            let (before, dead) = (operator.machines(""), operator.lose(role, 0, death));
            operator.up(PAIRS).await.unwrap_or_else(|it| panic!("{role} {death:?}: {it}"));
            operator.assert_all_serve(5);
            let gone = before.into_iter().filter(|it| !operator.machines("").contains(it));
            assert_eq!(
                Vec::from_iter(gone),
                Vec::from_iter((death != Death::Exits).then_some(dead))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn up_fails_if_an_instance_stays_down_and_never_replaces_its_data() {
    let text = PAIRS.replace("run: db", "run: db, stateful: true");
    let operator = Operator::with(&text).await;
    let dead = operator.lose("db", 0, Death::ExitsForGood);
    for _ in 0..2 {
        let error = operator.up(&text).await.unwrap_err().to_string();
        assert!(error.contains(&dead), "{error}");
        assert!(operator.machines("db").contains(&dead));
        assert!(!operator.cloud.state().members_of("app").contains(&dead));
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_that_repairs_a_role_is_not_blocked_by_that_roles_checks() {
    for death in [Death::ExitsForGood, Death::Hangs] {
        let operator = Operator::with(PAIRS).await;
        (0..2).for_each(|nth| drop(operator.lose("app", nth, death)));
        operator.up(&PAIRS.replace("run: app", "run: app2")).await.unwrap();
        operator.assert_all_serve(5);
    }
}

#[tokio::test(start_paused = true)]
async fn scaling_checks_only_the_roles_that_it_touches_or_relies_on() {
    let text = format!("{PAIRS}  other: {{ min: 2, implementations: {{ it: {{ run: it }} }} }}");
    let operator = Operator::with(&text).await;
    let dead = operator.lose("other", 0, Death::Exits);
    for (role, count, checked) in
        [("app", 3, "app db lb"), ("app", 2, "app lb"), ("lb", 2, "app lb"), ("db", 3, "app db")]
    {
        operator.cloud.state().checked.clear();
        operator.ask(Request::Scale { role, count: Some(count) }).await.unwrap();
        let names = operator.cloud.state().checked.clone();
        let roles = names.iter().map(|it| it.split('-').next().unwrap());
        let roles = Vec::from_iter(std::collections::BTreeSet::from_iter(roles));
        assert_eq!(roles.join(" "), checked, "{role} to {count}");
    }
    assert!(!operator.cloud.state().works(&dead));
}

#[tokio::test(start_paused = true)]
async fn a_stored_plan_that_a_death_has_outdated_is_refused_and_takes_no_step() {
    let smaller = PAIRS.replacen("min: 2", "min: 1", 1);
    for no_refresh in [false, true] {
        let operator = Operator::with(PAIRS).await;
        let model = operator.context().environment(NAME).await.unwrap().model;
        let kept = &model.by_role()[&RoleName::from("app")][0].placement.name;
        // Without a refresh, planning also misses an instance that died before the plan was made.
        if no_refresh {
            operator.cloud.state().kill(kept);
            operator.cloud.state().checked.clear();
            operator.store_plan(&smaller, true).await;
            assert_eq!(operator.cloud.state().checked, [""; 0]);
        } else {
            operator.store_plan(&smaller, false).await;
            operator.cloud.state().kill(kept);
        }
        let (machines, calls) = (operator.machines(""), operator.cloud.state().calls);
        let error = operator.ask(Request::Commit).await.unwrap_err().to_string();
        assert!(error.contains("stale") && error.contains(kept), "{error}");
        assert_eq!((operator.machines(""), calls), (machines, operator.cloud.state().calls));
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_instance_is_replaced_in_the_middle_of_a_first_deployment_and_of_an_upgrade() {
    for (operator, text) in [
        (Operator::on(Cloud::default()), PAIRS.into()),
        (Operator::with(PAIRS).await, PAIRS.replace("run: app", "run: app2")),
    ] {
        let before = operator.machines("app");
        operator.cloud.state().lasting_faults.push(("ready", "app"));
        operator.up(&text).await.unwrap_err();
        let name = operator.machines("app").into_iter().find(|it| !before.contains(it)).unwrap();
        operator.cloud.state().lasting_faults = vec![("ready", name.clone().leak())];
        operator.ask(Request::ReplaceInstance { name: &name }).await.unwrap();
        assert!(!operator.machines("app").contains(&name));
        assert_eq!(operator.discrepancies().await, [""; 0]);
        assert!(operator.up(&text).await.unwrap().steps.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_replica_is_never_promoted() {
    let mut whole = Operator::with(&REPLICATED.replace("min: 1", "min: 2")).await;
    whole.waivers.downtime.insert("db".into());
    for death in [Death::Exits, Death::Hangs, Death::Vanishes] {
        for nth in 0..2 {
            let operator = whole.copy();
            let healthy = operator.machines("db-replica").remove(1 - nth);
            operator.lose("db-replica", nth, death);
            operator.ask(Request::ReplaceAll { role: "db" }).await.unwrap();
            let mut calls = operator.cloud.state().calls_made.clone();
            calls.retain(|it| it.0 == "promote");
            assert_eq!(calls, [("promote".into(), healthy)], "{death:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cluster_with_a_member_down_repairs_that_one_before_it_stops_another() {
    let operator = Operator::with(CLUSTER).await;
    let dead = operator.lose("node", 2, Death::ExitsForGood);
    operator.cloud.state().calls_made.clear();
    operator.up(&CLUSTER.replace("run: node", "run: node2")).await.unwrap();
    let calls = operator.cloud.state().calls_made.clone();
    let is_back = calls.iter().position(|it| it.0 == "ready" && it.1 == dead).unwrap();
    assert!(calls[..is_back].iter().all(|it| it.0 != "stop" || it.1 == dead), "{calls:?}");
    operator.assert_all_serve(3);
}

#[tokio::test(start_paused = true)]
async fn a_drained_member_of_a_cluster_is_not_stopped_until_one_that_has_died_is_back() {
    let text = CLUSTER.replace("run: node", "run: node, drain: it");
    let whole = Operator::with(&text).await;
    // The change either replans automatically, or halts when the drain fails and is resumed later.
    for is_halted in [false, true] {
        let (operator, pair) = (whole.copy(), OnceLock::new());
        operator.cloud.state().faults.extend(is_halted.then_some(("drain", "node")));
        let observer = |event: Event| match event {
            Event::Started(step) if step.kind == "drain" => drop(pair.get_or_init(|| {
                let dead = operator.machines("node").into_iter().find(|it| *it != step.subject);
                let mut state = operator.cloud.state();
                state.kill(dead.as_ref().unwrap());
                state.calls_made.clear();
                (step.subject.clone(), dead.unwrap())
            })),
            _ => {}
        };
        let outcome = operator.ask_observed(Request::ReplaceAll { role: "node" }, &observer).await;
        assert_eq!(outcome.is_err(), is_halted);
        operator.ask(Request::Commit).await.unwrap();
        let ((drained, dead), calls) =
            (pair.get().unwrap(), operator.cloud.state().calls_made.clone());
        let at = |verb: &str, name: &str| calls.iter().position(|it| it.0 == verb && it.1 == name);
        assert!(at("ready", dead).unwrap() < at("stop", drained).unwrap(), "{calls:?}");
        operator.assert_all_serve(3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_volume_is_replaced_by_an_empty_one_only_with_the_waiver() {
    let text =
        PAIRS.replace("  db:\n", "  db:\n    volumes: { data: { path: /data, size: 1GiB } }\n");
    let mut operator = Operator::with(&text).await;
    let name = &operator.lose("db", 0, Death::Vanishes);
    let model = operator.context().environment(NAME).await.unwrap().model;
    let volume = model.instance_named(name).unwrap().placement.volumes.values().next().unwrap();
    let drift = Drift {
        site: "local".into(),
        kind: DriftKind::Missing,
        subject: volume.id.to_string(),
        detail: String::new(),
    };
    operator.cloud.state().drift.push(drift);

    let machines = operator.machines("db");
    operator.up(&text).await.unwrap_err();
    operator.up(&text.replace("run: db", "run: db2")).await.unwrap_err();
    operator.ask(Request::Repair).await.unwrap_err();
    let error = operator.ask(Request::ReplaceInstance { name }).await.unwrap_err().to_string();
    assert!(error.contains("--allow-data-loss") && error.contains(volume.id.as_str()), "{error}");
    assert_eq!(operator.machines("db"), machines);

    operator.waivers.data_loss = true;
    operator.ask(Request::ReplaceInstance { name }).await.unwrap();
    operator.assert_all_serve(5);
}

#[tokio::test(start_paused = true)]
async fn no_command_destroys_data_without_the_waiver_and_each_shows_its_plan() {
    let text = PAIRS.replace("run: db", "run: db, stateful: true");
    let operator = Operator::shrinkable(&text).await;
    let (machines, name) = (operator.machines(""), &operator.machines("db").remove(0));
    let smaller = spec(&text.replace("  db:\n    min: 2", "  db:\n    max: 1"));
    for request in [
        Request::Scale { role: "db", count: Some(1) },
        Request::Spec(Edit::of(&smaller)),
        Request::ReplaceInstance { name },
        Request::ReplaceAll { role: "db" },
        Request::RemoveInstance { name },
    ] {
        match operator.ask(request).await {
            Err(Error::NeedsWaiver { why, plan }) => {
                let why = why.to_string();
                assert!(why.contains("--allow-data-loss") && !plan.data_loss.is_empty(), "{why}")
            }
            other => panic!("{:?}", other.map(|it| it.changes.len())),
        }
        assert_eq!(operator.machines(""), machines);
    }
}

#[tokio::test(start_paused = true)]
async fn a_site_that_does_not_answer_blocks_only_the_changes_that_need_it() {
    let far = "  far: { sites: [docker], implementations: { it: { run: it } } }";
    let text = format!("{PAIRS}{far}");
    let operator = Operator::with(&text).await;
    operator.cloud.state().unreachable.push("docker");
    operator.ask(Request::Scale { role: "app", count: Some(3) }).await.unwrap();
    operator.up(&text.replace("run: app", "run: app2")).await.unwrap();
    let error = operator.ask(Request::AddInstance { role: "far" }).await.unwrap_err().to_string();
    assert!(error.contains("`docker` does not answer"), "{error}");
    assert_eq!(operator.machines("far").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn of_two_environments_that_have_both_planned_on_a_sites_last_capacity_only_one_gets_it() {
    let (cloud, home) = (Cloud::default(), tempfile::tempdir().unwrap());
    let settings = "sites: { local: { provider: local, capacity: 1 } }";
    std::fs::write(home.path().join("ancor.yaml"), settings).unwrap();
    let config = Config::find(home.path(), None).unwrap();
    let (store, connector) = (Box::new(cloud.clone()), Box::new(cloud));
    let context = Context::new("/".into(), config, Default::default(), store, connector);
    let (file, staging) =
        (spec("roles: { a: { implementations: { it: { run: a } } } }"), StageOptions::default());
    let stage = |name| change::stage(&context, name, Request::Spec(Edit::of(&file)), &staging);
    let (mut first, mut second) = (stage("one").await.unwrap(), stage("two").await.unwrap());
    first.accept(None, 0).await.unwrap();
    let error = second.accept(None, 0).await.unwrap_err().to_string();
    assert!(error.contains("another environment has taken capacity"), "{error}");
}

/// The names of the master and of its one replica.
async fn master_and_replica(operator: &Operator) -> [String; 2] {
    let model = operator.context().environment(NAME).await.unwrap().model;
    ["db", "db_replica"].map(|it| model.by_role()[&RoleName::from(it)][0].placement.name.clone())
}

#[tokio::test(start_paused = true)]
async fn up_fails_over_a_master_that_does_not_restart() {
    let operator = Operator::with(REPLICATED).await;
    let [master, replica] = master_and_replica(&operator).await;
    operator.cloud.state().die(&master, Death::ExitsForGood);
    operator.up(REPLICATED).await.unwrap();
    assert_eq!(master_and_replica(&operator).await[0], replica);
    operator.assert_all_serve(3);
}

#[tokio::test(start_paused = true)]
async fn the_last_replica_of_a_master_that_has_died_is_destroyed_only_with_the_waiver() {
    let text = REPLICATED.replace("  volumes: { data: { path: /data, size: 1GiB } }\n", "");
    let none = text.replace("min: 1", "min: 0");
    let whole = Operator::with(&none).await;
    let scale = |count| Request::Scale { role: "db_replica", count: Some(count) };
    whole.ask(scale(1)).await.unwrap();
    let [master, replica] = master_and_replica(&whole).await;

    // The master dies before the change, or as the replica stops.
    for is_early in [true, false] {
        let operator = whole.copy();
        let die = || operator.cloud.state().die(&master, Death::ExitsForGood);
        is_early.then(die);
        let observer = |event: Event| {
            (!is_early && matches!(event, Event::Succeeded(step, _) if step.kind == "stop"))
                .then(die);
        };
        let error = operator.ask_observed(scale(0), &observer).await.unwrap_err().to_string();
        assert!(operator.machines("db").contains(&replica), "{error}");
        let error = operator.ask(scale(0)).await.unwrap_err().to_string();
        assert!(error.contains("last copy") && error.contains("--allow-data-loss"), "{error}");
    }
    whole.ask(scale(0)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn force_does_not_put_an_empty_replica_in_place_of_a_master_that_is_gone() {
    let mut operator = Operator::with(REPLICATED).await;
    let [name, replica] = &master_and_replica(&operator).await;
    operator.cloud.state().die(name, Death::Vanishes);
    operator.cloud.state().die(replica, Death::Exits);
    (operator.waivers.force, operator.waivers.any_downtime) = (true, true);
    let error = operator.ask(Request::ReplaceInstance { name }).await.unwrap_err().to_string();
    assert!(error.contains("empty master with --allow-data-loss"), "{error}");
}
