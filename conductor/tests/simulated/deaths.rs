//! Tests guarantee 7 by killing each instance in each possible way, before a change and as each of
//! its steps begins or ends.
//!
//! The steps run one at a time, so that each of them begins clearly before or after the death.

use std::collections::BTreeSet;
use std::sync::Mutex;

use ancor_conductor::change::{Edit, Request};
use ancor_conductor::event::{Event, StepLabel};

use crate::cloud::{Cloud, Death};
use crate::{CLUSTER, NAME, Operator, PAIRS, REPLICATED, spec};

const DEATHS: [Death; 4] = [Death::Exits, Death::ExitsForGood, Death::Hangs, Death::Vanishes];

/// One run, in which the `victim`th machine dies at the `moment`th event.
struct Run<'a> {
    cloud: &'a Cloud,
    moment: usize,
    victim: usize,
    death: Death,
    events: usize,
    /// How many machines existed at the chosen event. `None` until that event happens.
    candidates: Option<usize>,
    /// The machines that were serving when the running step began, if it began after the death.
    serving: Option<BTreeSet<String>>,
    touched: BTreeSet<String>,
    wrong: Vec<String>,
    log: Vec<String>,
}

impl Run<'_> {
    fn pass_moment(&mut self) {
        if self.events == self.moment {
            let mut state = self.cloud.state();
            self.candidates = Some(state.machines.len());
            if let Some(name) = state.machines.get(self.victim).map(|it| it.name.clone()) {
                state.die(&name, self.death);
                self.log.push(format!("{name} {:?}", self.death));
            }
        }
        self.events += 1;
    }

    fn observe(&mut self, event: Event) {
        match event {
            Event::Started(step) => {
                self.log.push(format!("{} {}", step.kind, step.subject));
                if ["configure", "start", "promote"].contains(&step.kind.as_str()) {
                    self.touched.insert(step.subject.clone());
                }
                self.serving = self.candidates.map(|_| self.cloud.state().serving());
                self.pass_moment();
            }
            Event::Succeeded(step, _) => {
                self.judge(step);
                self.pass_moment();
            }
            Event::Failed(failure) => {
                self.log.push(failure.to_string());
                self.judge(&failure.step);
            }
            _ => {}
        }
    }

    fn judge(&mut self, step: &StepLabel) {
        let Some(before) = self.serving.take() else { return };
        let mut after = self.cloud.state().serving();
        if step.kind == "drain" {
            after.remove(&step.subject);
        }
        // The prefix `db` matches both the master and its replicas. `node` is a cluster of three,
        // so its quorum is two.
        for (role, least) in [("lb", 1), ("app", 1), ("db", 1), ("node", 2)] {
            let count =
                |all: &BTreeSet<String>| all.iter().filter(|it| it.starts_with(role)).count();
            // A failover runs with a downtime waiver, which allows the master's importers to pause.
            let is_waived = step.kind == "demote" && role == "app";
            if !is_waived && count(&before) >= least && count(&after) < least {
                self.wrong
                    .push(format!("harm: {} {} has taken `{role}` down", step.kind, step.subject));
            }
        }
    }
}

/// Runs the request once for each event, victim and kind of death. Returns the problems found, each
/// with the steps of its run.
async fn die_everywhere<'a>(start: &Operator, request: impl Fn() -> Request<'a>) -> Vec<String> {
    let (mut wrong, mut runs, mut successes) = (Vec::new(), 0, 0);
    'moments: for moment in 0.. {
        'victims: for victim in 0.. {
            for death in DEATHS {
                let operator = Operator { parallelism: 1, ..start.copy() };
                let run = Mutex::new(Run {
                    cloud: &operator.cloud,
                    moment,
                    victim,
                    death,
                    events: 0,
                    candidates: None,
                    serving: None,
                    touched: BTreeSet::new(),
                    wrong: Vec::new(),
                    log: Vec::new(),
                });
                run.lock().unwrap().pass_moment();
                let observer = |event: Event| run.lock().unwrap().observe(event);
                let outcome = operator.ask_observed(request(), &observer).await;
                let mut run = run.into_inner().unwrap();
                match run.candidates {
                    None => break 'moments,
                    Some(count) if victim >= count => break 'victims,
                    Some(_) => runs += 1,
                }
                if outcome.is_ok() {
                    successes += 1;
                    let environment = operator.context().environment(NAME).await.unwrap();
                    let names = environment.model.instances.values().map(|it| &it.placement.name);
                    let touched = names.filter(|it| run.touched.contains(*it));
                    let down = touched.filter(|it| !operator.cloud.state().works(it));
                    run.wrong.extend(down.map(|it| format!("success, with {it} down")));
                }
                wrong
                    .extend(run.wrong.iter().map(|it| format!("{it}, in: {}", run.log.join(", "))));
            }
        }
    }
    println!("{runs} runs, of which {successes} have succeeded in spite of the death");
    assert!(runs > 40 && successes > 0);
    wrong
}

async fn editing(start: &Operator, text: &str) -> Vec<String> {
    let file = spec(text);
    die_everywhere(start, || Request::Spec(Edit::of(&file))).await
}

#[track_caller]
fn assert_none(wrong: Vec<String>) {
    let some = wrong.iter().step_by(wrong.len() / 4 + 1);
    assert!(wrong.is_empty(), "{} faults, such as {:#?}", wrong.len(), Vec::from_iter(some));
}

/// Leaves out the database, which would add many runs but no new case to a change of the app
/// servers.
fn two_tiers() -> String {
    PAIRS.split("  db:\n").next().unwrap().replace("    imports: { db: http }\n", "")
}

fn upgraded(text: &str) -> String {
    text.replace("run: app", "run: app2")
}

#[tokio::test(start_paused = true)]
async fn a_deploy_does_no_harm() {
    assert_none(editing(&Operator::on(Cloud::default()), &two_tiers()).await);
}

#[tokio::test(start_paused = true)]
async fn scaling_out_and_in_does_no_harm() {
    let operator = Operator::shrinkable(PAIRS).await;
    for (role, count) in [("app", 3), ("app", 1), ("db", 1)] {
        assert_none(
            die_everywhere(&operator, || Request::Scale { role, count: Some(count) }).await,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_does_no_harm() {
    assert_none(editing(&Operator::with(&two_tiers()).await, &upgraded(&two_tiers())).await);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_of_a_single_member_and_its_importer_does_no_harm() {
    let single = two_tiers().replace("min: 2", "min: 1");
    let both = upgraded(&single).replace("run: lb", "run: lb2");
    assert_none(editing(&Operator::with(&single).await, &both).await);
}

#[tokio::test(start_paused = true)]
async fn new_data_does_no_harm_by_a_reload_or_by_a_restart() {
    for text in [two_tiers(), two_tiers().replace("run: app, reload: hup", "run: app")] {
        assert_none(editing(&Operator::with(&text).await, &text.replace("one", "two")).await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_relocation_does_no_harm() {
    let moved = two_tiers().replace("min: 2", "min: 2\n    sites: [docker]");
    assert_none(editing(&Operator::with(&two_tiers()).await, &moved).await);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_and_a_shrinking_of_a_cluster_break_no_quorum() {
    let operator = Operator::with(CLUSTER).await;
    assert_none(editing(&operator, &CLUSTER.replace("run: node", "run: node2")).await);
    operator.ask(Request::AddInstance { role: "node" }).await.unwrap();
    assert_none(
        die_everywhere(&operator, || Request::Scale { role: "node", count: Some(3) }).await,
    );
}

#[tokio::test(start_paused = true)]
async fn a_failover_does_no_harm() {
    let mut operator = Operator::with(REPLICATED).await;
    operator.waivers.downtime.insert("db".into());
    assert_none(die_everywhere(&operator, || Request::ReplaceAll { role: "db" }).await);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_of_a_finished_change_does_no_harm() {
    let operator = Operator::with(&two_tiers()).await;
    operator.up(&upgraded(&two_tiers())).await.unwrap();
    assert_none(die_everywhere(&operator, || crate::ROLLBACK).await);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_of_a_change_that_has_failed_half_way_does_no_harm() {
    let operator = Operator::with(&two_tiers()).await;
    let last = operator.machines("app").remove(1);
    operator.cloud.state().faults = vec![("drain", last.leak()); 1];
    operator.up(&upgraded(&two_tiers())).await.unwrap_err();
    assert_none(die_everywhere(&operator, || crate::ROLLBACK).await);
}

#[tokio::test(start_paused = true)]
async fn without_the_checks_the_same_deaths_take_last_members_and_end_in_false_successes() {
    let (tiers, cluster) =
        (Operator::shrinkable(&two_tiers()).await, Operator::with(CLUSTER).await);
    for operator in [&tiers, &cluster] {
        operator.cloud.state().checks_always_pass = true;
    }
    let shrunk = die_everywhere(&tiers, || Request::Scale { role: "app", count: Some(1) }).await;
    let replaced = die_everywhere(&cluster, || Request::ReplaceAll { role: "node" }).await;
    for wrong in [shrunk, replaced] {
        for kind in ["harm", "success"] {
            assert!(wrong.iter().any(|it| it.starts_with(kind)), "no {kind} in {wrong:#?}");
        }
    }
}
