//! A dead member is withdrawn from its importers' lists whatever else is running, even if the
//! importers must restart.
//!
//! Each test blocks some other work until the lists are correct.

use std::cell::Cell;
use std::time::Duration;

use ancor_conductor::change::{self, Edit, Request, StageOptions, StagedWithdrawal};
use ancor_conductor::event::Event;
use ancor_conductor::executor::{Controls, Move, Position, StepController};
use ancor_conductor::reconcile::DecisionKind::{Failed, Withdraw};
use ancor_conductor::state::Context;
use ancor_conductor::supervisor::{StagedWork, Supervisor};
use ancor_conductor::{Error, Result};
use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::watch;

use crate::cloud::Death;
use crate::supervised::Supervised;
use crate::{NAME, Operator, REPLICATED, spec};

/// A chain of three roles whose importers can reload, and an unrelated role, `job`.
const RELOADING: &str = "
x-http: &http { http: { type: single_port, protocol: tcp } }
roles:
  lb:
    data: { motto: one }
    imports: { app: http }
    implementations: { it: { run: lb, reload: hup } }
  app:
    min: 3
    exports: *http
    imports: { db: http }
    implementations: { it: { run: app, reload: hup } }
  db:
    min: 3
    exports: *http
    implementations: { it: { run: db } }
  job:
    implementations: { it: { run: job } }
";

fn restarting() -> String {
    RELOADING.replace("app, reload: hup", "app")
}

fn both() -> [String; 2] {
    [RELOADING.into(), restarting()]
}

/// Waits until `holds` is true. The clock is simulated, so the deadline does not depend on the
/// machine's speed.
async fn until(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..200 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("it never happens that {what}");
}

impl Supervised {
    async fn of(text: &str) -> Self {
        let it = Self { operator: Operator::with(text).await, now: Timestamp::now().into() };
        it.rounds(2).await;
        it
    }

    /// Sets up an environment in which a user's change has failed.
    async fn unfinished(text: &str) -> Self {
        let it = Self::of(text).await;
        it.state().lasting_faults.push(("create", "job"));
        it.operator.ask(Request::AddInstance { role: "job" }).await.unwrap_err();
        it.state().lasting_faults.clear();
        it
    }

    fn delay(&self, verb: &'static str, name: &str) {
        let mut state = self.state();
        state.delays.push((verb, name.to_owned().leak()));
        state.delayed = 0;
    }

    async fn until_delayed(&self) {
        until("a call is delayed", || self.state().delayed > 0).await;
    }

    /// Whether any serving machine has `member` in one of its member lists.
    fn is_listed(&self, member: &str) -> bool {
        let state = self.state();
        let serving = state.serving();
        serving.iter().any(|it| state.members_of(it).iter().any(|it| it == member))
    }

    /// Kills a member, and returns once the supervisor has withdrawn it from every member list.
    async fn lose(&self, victim: &str) {
        self.state().kill(victim);
        assert!(self.rounds(1).await.contains(&Withdraw));
        until("the dead member is withdrawn", || !self.is_listed(victim)).await;
    }

    /// Runs `change` until it blocks on a delayed call, and then kills a member of `role`. The call
    /// is released once that member has been withdrawn.
    async fn lose_during<T>(&self, role: &str, change: impl Future<Output = T>) -> T {
        let victim = self.operator.machines(role).remove(1);
        let meanwhile = async {
            self.until_delayed().await;
            self.lose(&victim).await;
            self.state().delays.clear();
        };
        let (outcome, ()) = tokio::join!(change, meanwhile);
        self.assert_only_named(&[&victim]);
        outcome
    }

    /// Asserts that no importer ever listed a member that was down, except for the given members.
    #[track_caller]
    fn assert_only_named(&self, victims: &[&str]) {
        let mut dangling = self.state().dangling.clone();
        dangling.retain(|it| !victims.iter().any(|victim| it.ends_with(victim)));
        assert_eq!(dangling, [""; 0]);
    }

    async fn stage_withdrawal<'a>(&self, context: &'a Context) -> Box<StagedWithdrawal<'a>> {
        match Supervisor::new(context, NAME, &Timestamp::now).round().await.unwrap().work {
            Some(StagedWork::Withdrawal(withdrawal)) => withdrawal,
            _ => panic!("nothing is withdrawn"),
        }
    }

    async fn assert_recovers(&self) {
        self.rounds(8).await;
        self.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_does_not_wait_for_an_unfinished_change() {
    for text in both() {
        let it = Supervised::unfinished(&text).await;
        let victim = it.first("db");
        it.lose(&victim).await;
        assert_eq!(it.state().members_of("lb").len(), 3);
        it.assert_only_named(&[&victim]);
        it.operator.ask(Request::Commit).await.unwrap();
        it.assert_recovers().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_old_members_of_a_failed_rollout_restart_with_the_code_that_they_have() {
    let it = Supervised::of(&restarting()).await;
    let (old, victim) = (it.operator.machines("app"), it.first("db"));
    it.state().lasting_faults.push(("ready", "app"));
    it.operator.up(&restarting().replace("run: app", "run: app2")).await.unwrap_err();
    it.state().lasting_faults.clear();
    it.lose(&victim).await;
    let mut listed = it.state().members_of("lb");
    listed.retain(|it| old.contains(it));
    assert_eq!((listed.len(), it.state().members_of("lb").len()), (3, 3));
    it.operator.ask(crate::ROLLBACK).await.unwrap();
    it.assert_recovers().await;
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_does_not_wait_for_a_slow_step_or_for_an_image() {
    for text in both() {
        for (verb, name) in [("start", "job"), ("prepare", "")] {
            let it = Supervised::of(&text).await;
            it.delay(verb, name);
            let change = it.operator.ask(Request::AddInstance { role: "job" });
            it.lose_during("db", change).await.unwrap();
            assert_eq!(it.operator.machines("job").len(), 2);
            it.assert_recovers().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_does_not_wait_for_the_checks_before_a_change() {
    let it = Supervised::of(RELOADING).await;
    let (job, victim) = (it.first("job"), it.first("db"));
    // Planning checks the unhealthy `job` three times, which leaves time for the withdrawal.
    it.state().sicken(&job, Some("stop"));
    it.state().checked.clear();
    let meanwhile = async {
        until("the checks have begun", || it.state().checked.contains(&victim)).await;
        it.lose(&victim).await;
        let environment = it.operator.context().environment(NAME).await.unwrap();
        assert!(environment.active.is_none(), "the change has been planned too soon for this test");
    };
    let (outcome, ()) = tokio::join!(it.operator.up(RELOADING), meanwhile);
    outcome.unwrap();
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_does_not_wait_for_the_checks_after_a_change() {
    for text in both() {
        let it = Supervised::of(&text).await;
        let (cloud, victim) = (&it.operator.cloud, it.first("db"));
        let ill = std::sync::OnceLock::new();
        // The new instance fails its final check, which is then repeated.
        let observer = |event: Event| {
            if let Event::Succeeded(step, _) = event
                && step.kind == "ready"
                && ill.set(step.subject.clone()).is_ok()
            {
                cloud.state().sicken(&step.subject, Some("nothing"));
            }
        };
        let meanwhile = async {
            until("the last step has ended", || ill.get().is_some()).await;
            it.state().calls_made.clear();
            it.lose(&victim).await;
            assert!(it.state().calls_made.iter().all(|it| !it.1.starts_with("job")));
            it.state().sicken(ill.get().unwrap(), None);
        };
        let change = it.operator.ask_observed(Request::AddInstance { role: "job" }, &observer);
        tokio::join!(change, meanwhile).0.unwrap();
        assert!(it.state().calls_made.iter().all(|it| !it.1.starts_with("job")));
        it.assert_only_named(&[&victim]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_member_that_dies_during_a_rollout_is_withdrawn_before_its_turn() {
    let it = Supervised::of(RELOADING).await;
    it.delay("start", "app");
    let text = RELOADING.replace("run: app", "run: app2");
    it.lose_during("app", it.operator.up(&text)).await.unwrap();
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_member_that_a_change_finds_dead_is_withdrawn_before_its_slow_steps() {
    for text in both() {
        for (is_up, verb, name) in
            [(false, "start", "db"), (true, "start", "db"), (false, "prepare", "")]
        {
            let it = Supervised::of(&text).await;
            let victim = it.kill("db");
            it.delay(verb, name);
            let meanwhile = async {
                it.until_delayed().await;
                until("the dead member is withdrawn", || !it.is_listed(&victim)).await;
                it.state().delays.clear();
            };
            let file = spec(&text);
            let request = match is_up {
                true => Request::Spec(Edit::of(&file)),
                false => Request::AddInstance { role: "db" },
            };
            tokio::join!(it.operator.ask(request), meanwhile).0.unwrap();
            it.assert_recovers().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_importer_that_is_being_watched_gets_its_list_and_then_its_whole_watch() {
    let text = RELOADING.replace("    data:", "    rollout: { watch: 10m }\n    data:");
    let (it, began) = (Supervised::of(&text).await, tokio::time::Instant::now());
    let victim = it.first("app");
    let meanwhile = async {
        tokio::time::sleep(Duration::from_mins(5)).await;
        it.lose(&victim).await;
    };
    let text = text.replace("one", "two");
    tokio::join!(it.operator.up(&text), meanwhile).0.unwrap();
    assert!(began.elapsed() > Duration::from_mins(15), "{:?}", began.elapsed());
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_step_on_one_importer_holds_up_only_that_importer() {
    let it = Supervised::of(RELOADING).await;
    let (apps, victim) = (it.operator.machines("app"), it.first("db"));
    it.delay("configure", &apps[0]);
    let meanwhile = async {
        it.until_delayed().await;
        it.state().kill(&victim);
        it.rounds(1).await;
        let is_sent = |app: &String| !it.state().members_of(app).contains(&victim);
        until("the other importers are told", || apps[1..].iter().all(is_sent)).await;
        it.state().delays.clear();
    };
    tokio::join!(it.operator.ask(Request::AddInstance { role: "db" }), meanwhile).0.unwrap();
    it.assert_recovers().await;
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_does_not_wait_for_a_failover_where_that_has_no_step_for_the_importer() {
    let text = REPLICATED.replace(
        "  app:\n",
        "  lb: { imports: { app: http }, implementations: { it: { run: lb, reload: hup } } }
  app:
    min: 2
    exports: { http: { type: single_port, protocol: tcp } }\n",
    );
    // In this spec, the instances keep serving even without a master.
    let text =
        text.replace("    imports: { db: sql }\n    impl", "    imports: { cache: sql }\n    impl");
    let text = text.replace("  db: {", "  cache: {").replace("{ db: sql }", "{ cache: sql }");
    let mut it = Supervised::of(&text).await;
    it.operator.waivers.downtime.insert("cache".into());
    it.delay("promote", "");
    let victim = it.first("app");
    let meanwhile = async {
        it.until_delayed().await;
        it.lose(&victim).await;
        it.state().delays.clear();
    };
    tokio::join!(it.operator.ask(Request::ReplaceAll { role: "cache" }), meanwhile).0.unwrap();
    assert_eq!(it.state().serving().len(), 5);
}

/// A debugger user who answers `continue` only once the condition is true.
struct Absent(watch::Receiver<bool>);

#[async_trait]
impl StepController for Absent {
    async fn choose(&self, position: &Position<'_>) -> Move {
        let next = Vec::from_iter(position.schedule.enabled());
        self.0.clone().wait_for(|it| *it).await.unwrap();
        if next.is_empty() { Move::Wait(None) } else { Move::Start(next) }
    }

    fn has_left(&self) -> bool {
        false
    }
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_does_not_wait_for_a_debugger_that_is_paused() {
    for text in both() {
        let (it, (is_back, back)) = (Supervised::of(&text).await, watch::channel(false));
        let (context, controller) = (it.operator.context(), Absent(back));
        let (file, staging) = (spec(&text.replace("one", "two")), StageOptions::default());
        let change =
            change::stage(&context, NAME, Request::Spec(Edit::of(&file)), &staging).await.unwrap();
        let controls = Controls { controller: Some(&controller), ..Controls::quiet() };
        let victim = it.first("db");
        let meanwhile = async {
            tokio::time::sleep(Duration::from_mins(1)).await;
            it.lose(&victim).await;
            is_back.send_replace(true);
        };
        tokio::join!(change.run(&controls), meanwhile).0.unwrap();
        it.assert_only_named(&[&victim]);
        it.assert_converged().await;
    }
}

/// Blocks the supervisor's restart of the first `app` instance, and runs `meanwhile` while the
/// restart is blocked.
async fn in_an_endless_restart<T>(
    meanwhile: impl AsyncFnOnce(&Supervised) -> T,
) -> (Supervised, T) {
    let it = Supervised::unfinished(&restarting()).await;
    it.delay("ready", &it.first("app"));
    it.kill("db");
    let meanwhile = async {
        it.until_delayed().await;
        meanwhile(&it).await
    };
    let outcome = tokio::join!(it.rounds(1), meanwhile).1;
    (it, outcome)
}

#[tokio::test(start_paused = true)]
async fn a_second_death_does_not_wait_for_the_restarts_that_the_first_has_caused() {
    let (it, _) = in_an_endless_restart(async |it| {
        it.lose(&it.operator.machines("app")[1]).await;
        it.state().delays.clear();
    })
    .await;
    assert!(!it.is_listed(&it.first("db")));
    assert_eq!(it.state().members_of("lb").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_users_command_takes_the_place_of_those_restarts() {
    let (it, outcome) = in_an_endless_restart(async |it| -> Result<()> {
        let (context, staging) = (it.operator.context(), StageOptions::default());
        let change = change::stage(&context, NAME, Request::Commit, &staging).await?;
        it.state().delays.clear();
        change.run(&Controls::quiet()).await
    })
    .await;
    outcome.unwrap();
    it.assert_recovers().await;
}

#[tokio::test(start_paused = true)]
async fn a_restart_that_fails_takes_down_no_other_importer_and_is_reported_and_tried_again() {
    let it = Supervised::unfinished(&restarting()).await;
    it.rounds(1).await;
    it.state().lasting_faults.push(("start", "app"));
    let victim = it.kill("db");
    assert_eq!(it.rounds(20).await, [Failed, Withdraw, Failed]);
    let serving = || it.state().serving().iter().filter(|it| it.starts_with("app")).count();
    assert_eq!((serving(), it.state().members_of("lb").len()), (2, 2));

    it.state().lasting_faults.clear();
    it.rounds(20).await;
    assert_eq!((serving(), it.state().members_of("lb").len()), (3, 3));
    assert!(!it.is_listed(&victim));
    it.assert_only_named(&[&victim]);
}

#[tokio::test(start_paused = true)]
async fn a_withdrawal_that_fails_at_any_one_call_is_finished_later() {
    let broken = Supervised::unfinished(&restarting()).await;
    let (victim, first) = (broken.kill("db"), broken.state().calls + 1);
    let whole = broken.copy();
    whole.rounds(1).await;
    let last = whole.state().calls;
    assert!(last > first + 20);
    for call in first..=last {
        let it = broken.copy();
        it.state().fail_at = Some(call);
        it.rounds(3).await;
        assert!(!it.is_listed(&victim), "with call {call} failing");
        assert_eq!(it.state().members_of("lb").len(), 3, "with call {call} failing");
        it.assert_only_named(&[&victim]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_importer_restarts_in_the_place_of_peers_that_have_died_unseen() {
    for (has_gates, stops) in [(true, false), (false, true)] {
        let it = Supervised::unfinished(&restarting()).await;
        let (apps, context) = (it.operator.machines("app"), it.operator.context());
        it.kill("db");
        let withdrawal = it.stage_withdrawal(&context).await;
        apps[1..].iter().for_each(|name| it.state().die(name, Death::ExitsForGood));
        it.state().checks_always_pass = !has_gates;
        let outcome = withdrawal.run(&Controls::quiet()).await;
        assert!(matches!(outcome, Ok(()) | Err(Error::Unfinished { .. })));
        let stop = ("stop".into(), apps[0].clone());
        assert_eq!(it.state().calls_made.contains(&stop), stops);
    }
}

/// Applies an edit repeatedly while the supervisor runs, and kills the first member of `role` one
/// second later each time.
async fn lose_at_any_time(role: &str, text: &str, edited: &str) {
    let start = Supervised::of(text).await;
    start.state().latency = Duration::from_millis(150);
    let (victim, mut withdrawals) = (start.first(role), 0);
    for second in 0.. {
        let (it, has_ended) = (start.copy(), Cell::new(false));
        let change = async {
            let outcome = it.operator.up(edited).await;
            has_ended.set(true);
            outcome
        };
        let supervise = async {
            tokio::time::sleep(Duration::from_secs(second)).await;
            let is_in_time = !has_ended.get() && it.state().serving().contains(&victim);
            if is_in_time {
                it.state().kill(&victim);
            }
            while is_in_time && !has_ended.get() {
                withdrawals += usize::from(it.rounds(1).await.contains(&Withdraw));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            !has_ended.get() || is_in_time
        };
        let (outcome, goes_on) = tokio::join!(change, supervise);
        if !goes_on {
            break;
        }
        println!("{victim} has died after {second} s: {:?}", outcome.as_ref().err());
        // If the dead member already had the new data, its death counts as a failure of the change.
        if outcome.is_err() {
            it.operator.ask(Request::Commit).await.unwrap();
        }
        it.assert_only_named(&[&victim]);
        // A new instance may have received a member list that was planned before the victim died.
        it.state().premature.retain(|it| *it != victim);
        it.assert_recovers().await;
    }
    assert!(withdrawals > 2, "{withdrawals}");
}

#[tokio::test(start_paused = true)]
async fn a_death_at_any_time_in_an_upgrade_of_restarting_importers_harms_nothing_else() {
    let text = restarting().replace("min: 3", "min: 2");
    for role in ["db", "app"] {
        lose_at_any_time(role, &text, &text.replace("run: app", "run: app2")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_death_at_any_time_in_a_change_that_restarts_the_importers_itself_harms_nothing_else() {
    let text = restarting().replace("min: 3", "min: 2");
    let new_data = text.replace("  app:\n", "  app:\n    data: { a: 1 }\n");
    for edited in [new_data, text.replace("run: db", "run: db2")] {
        lose_at_any_time("db", &text, &edited).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_death_that_cannot_reach_every_importer_does_not_fail_the_change() {
    // The only `lb` can neither reload nor restart, so no `app` can be withdrawn for a restart.
    let stuck = restarting().replace("lb, reload: hup", "lb");
    let with_reader = format!(
        "{stuck}  reader: {{ imports: {{ db: http }}, implementations: {{ it: {{ run: a, reload: b }} }} }}"
    );
    for (text, withdraws) in [(stuck, false), (with_reader, true)] {
        let it = Supervised::of(&text).await;
        it.delay("start", "job");
        let meanwhile = async {
            it.until_delayed().await;
            it.kill("db");
            assert_eq!(it.rounds(1).await.contains(&Withdraw), withdraws);
            tokio::time::sleep(Duration::from_secs(10)).await;
            it.state().delays.clear();
        };
        tokio::join!(it.operator.ask(Request::AddInstance { role: "job" }), meanwhile).0.unwrap();
        it.assert_recovers().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_death_of_a_member_that_a_rollback_removes_does_not_stop_the_rollback() {
    let it = Supervised::of(RELOADING).await;
    let old = it.operator.machines("app");
    it.state().faults.push(("drain", old[1].clone().leak()));
    it.operator.up(&RELOADING.replace("run: app", "run: app2")).await.unwrap_err();
    let bad = it.operator.machines("app").into_iter().find(|it| !old.contains(it)).unwrap();
    it.delay("start", "app");
    let meanwhile = async {
        it.until_delayed().await;
        it.lose(&bad).await;
        it.state().delays.clear();
    };
    tokio::join!(it.operator.ask(crate::ROLLBACK), meanwhile).0.unwrap();
    it.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_watched_importer_whose_reload_fails_is_not_taken_to_have_its_list() {
    let text = RELOADING.replace("    data:", "    rollout: { watch: 10m }\n    data:");
    let it = Supervised::of(&text).await;
    let meanwhile = async {
        tokio::time::sleep(Duration::from_mins(5)).await;
        it.state().faults.push(("reload", "lb"));
        let victim = it.kill("app");
        it.rounds(1).await;
        victim
    };
    let text = text.replace("one", "two");
    let (outcome, victim) = tokio::join!(it.operator.up(&text), meanwhile);
    assert!(outcome.unwrap_err().to_string().contains("unfinished"));
    assert!(!it.is_listed(&victim));
}

#[tokio::test(start_paused = true)]
async fn members_that_all_fail_their_check_stay_listed_beside_one_that_is_being_watched() {
    let text = RELOADING.replace("  app:\n", "  app:\n    rollout: { watch: 10m }\n");
    let it = Supervised::of(&text).await;
    let apps = it.operator.machines("app");
    let meanwhile = async {
        tokio::time::sleep(Duration::from_mins(5)).await;
        apps[1..].iter().for_each(|name| it.state().sicken(name, Some("configure")));
        assert!(!it.rounds(5).await.contains(&Withdraw));
    };
    let text = text.replace("  app:\n", "  app:\n    data: { a: 1 }\n");
    tokio::join!(it.operator.up(&text), meanwhile).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_halt_before_a_restart_gives_the_importer_back_to_its_own_importers() {
    let it = Supervised::unfinished(&restarting()).await;
    let (context, (halt, halted)) = (it.operator.context(), watch::channel(false));
    it.kill("db");
    let withdrawal = it.stage_withdrawal(&context).await;
    it.delay("reload", "lb");
    it.state().calls_made.clear();
    let meanwhile = async {
        it.until_delayed().await;
        halt.send_replace(true);
        tokio::time::sleep(Duration::from_millis(50)).await;
        it.state().delays.clear();
    };
    let controls = Controls { halt: halted, ..Controls::quiet() };
    tokio::join!(withdrawal.run(&controls), meanwhile).0.unwrap();
    assert!(it.state().calls_made.iter().all(|it| it.0 != "stop"));
    assert_eq!(it.state().members_of("lb").len(), 3);
}
