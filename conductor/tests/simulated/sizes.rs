//! Tests automatic scaling with synthetic metrics and a simulated clock.

use std::time::Duration;

use ancor_compiler::lower::Intent;
use ancor_conductor::change::Request;
use ancor_conductor::config::SupervisorConfig;
use ancor_conductor::reconcile::{ChangeStatus, Mode, RoundInput, SupervisorState, decide};
use ancor_conductor::state::environment::Environment;
use ancor_conductor::state::health::{Check, Checks, Verdict};
use jiff::Timestamp;

use crate::cloud::Cloud;
use crate::{NAME, Operator, SPEC};

const TRACKING: &str = "{ metric: busy, target: 10 }";

/// Drives the supervisor's scaling decisions, with one round for each simulated minute.
struct Bench {
    operator: Operator,
    environment: Environment,
    memory: SupervisorState,
    now: Timestamp,
    status: ChangeStatus,
    /// The number of members that report no metrics.
    silent: usize,
    /// The time of each scaling decision, and the number of instances that resulted.
    changes: Vec<(Timestamp, usize)>,
}

impl Bench {
    async fn new(scale: &str, now: &str) -> Self {
        let operator = Operator::on(Cloud::default());
        let spec = SPEC.replace("run: app", "run: app, metrics: count");
        operator
            .up(&spec.replace("min: 2", &format!("min: 2\n    max: 12\n    scale: {scale}")))
            .await
            .unwrap();
        let (environment, now) =
            (operator.context().environment(NAME).await.unwrap(), now.parse().unwrap());
        Self {
            operator,
            environment,
            memory: SupervisorState::default(),
            now,
            status: ChangeStatus::Idle,
            silent: 0,
            changes: Vec::new(),
        }
    }

    async fn tracking() -> Self {
        Self::new(TRACKING, "2027-01-04T00:00Z").await
    }

    /// `load` is the total load on the role, not the load per instance.
    async fn run(&mut self, minutes: usize, mut load: impl FnMut() -> f64) {
        let settings =
            &SupervisorConfig { interval: Duration::from_secs(60), ..SupervisorConfig::default() };
        for _ in 0..minutes {
            let (environment, now) = (&self.environment, self.now);
            let mut checks: Checks = environment
                .model
                .instances
                .keys()
                .map(|id| (id.clone(), Check::new(Verdict::Healthy, "")))
                .collect();
            let members = environment.latest().unwrap().target.instances_of(&"app".into());
            let share = load() / members.len() as f64;
            for it in members.iter().skip(self.silent) {
                checks.get_mut(&it.id).unwrap().metrics.insert("busy".into(), share);
            }
            let (status, mode) = (self.status, Mode::Automatic);
            let input = RoundInput {
                environment,
                status,
                checks: &checks,
                drift: None,
                mode,
                lifetime: None,
                settings,
                began: now,
                now,
            };
            if let Some(order) = decide(&mut self.memory, &input).intent {
                let Intent::Scale(_, count) = order.intent else { panic!("{order:?}") };
                self.memory.record_intent(order, None, now);
                self.scale(count).await;
                self.changes.push((now, self.operator.machines("app").len()));
            }
            self.now += settings.interval;
        }
    }

    async fn scale(&mut self, count: Option<u32>) {
        self.operator.ask(Request::Scale { role: "app", count }).await.unwrap();
        self.environment = self.operator.context().environment(NAME).await.unwrap();
    }

    fn counts(&self) -> Vec<usize> {
        self.changes.iter().map(|it| it.1).collect()
    }

    fn times(&self) -> Vec<String> {
        self.changes
            .iter()
            .map(|(at, count)| format!("{} {count}", at.strftime("%dT%H:%M")))
            .collect()
    }
}

/// Seeded noise, distributed evenly around zero.
fn noise(around: f64, spread: f64) -> impl FnMut() -> f64 {
    let mut state = 7u64;
    move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        around * (1.0 + spread * ((state >> 40) as f64 / (1 << 23) as f64 - 1.0))
    }
}

#[tokio::test(start_paused = true)]
async fn a_role_grows_quickly_up_to_its_max_and_shrinks_slowly_to_its_min() {
    let mut it = Bench::tracking().await;
    it.run(30, || 500.0).await;
    it.run(200, || 0.0).await;
    assert_eq!(it.counts(), [4, 8, 12, 9, 7, 6, 5, 4, 3, 2]);
    assert_eq!(
        it.times()[..5],
        ["04T00:02 4", "04T00:08 8", "04T00:14 12", "04T00:44 9", "04T00:59 7"]
    );
}

#[tokio::test(start_paused = true)]
async fn load_that_dips_at_every_third_check_grows_a_role_and_rare_peaks_do_not() {
    for (pattern, counts) in [([60.0, 60.0, 0.0], &[4, 6][..]), ([60.0, 0.0, 0.0], &[])] {
        let (mut it, mut loads) = (Bench::tracking().await, pattern.into_iter().cycle());
        it.run(120, || loads.next().unwrap()).await;
        assert_eq!(it.counts(), counts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stateful_role_with_no_volume_never_shrinks() {
    let mut it = Bench::tracking().await;
    let stateful = SPEC.replace("run: app", "run: app, metrics: count, stateful: true");
    it.operator
        .up(&stateful.replace("min: 2", &format!("min: 2\n    scale: {TRACKING}")))
        .await
        .unwrap();
    it.scale(Some(4)).await;
    it.run(120, || 0.0).await;
    assert_eq!(it.counts(), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_week_of_noise_at_a_threshold_does_not_flap() {
    // Four instances scale out above a total load of 44, and five scale in at a load of 40.
    for around in [40.0, 44.0] {
        let mut it = Bench::tracking().await;
        it.scale(Some(4)).await;
        it.run(7 * 24 * 60, noise(around, 0.25)).await;
        let counts = it.counts();
        assert!(counts.len() <= 3, "{:?}", it.times());
    }
}

#[tokio::test(start_paused = true)]
async fn without_its_damping_that_noise_does() {
    let mut it = Bench::new(
        "{ metric: busy, target: 10, tolerance: 1%, cooldown: 0s }",
        "2027-01-04T00:00Z",
    )
    .await;
    it.run(6 * 60, noise(40.0, 0.25)).await;
    assert!(it.changes.len() > 20);
}

#[tokio::test(start_paused = true)]
async fn missing_samples_a_spike_and_a_rollouts_surge_change_nothing() {
    let mut it = Bench::tracking().await;
    it.scale(Some(4)).await;
    for silent in [1, 4] {
        it.silent = silent;
        it.run(120, || 1.0).await;
        it.run(120, || 40.0).await;
    }
    it.silent = 0;
    it.run(2, || 400.0).await;
    it.run(1, || 40.0).await;
    it.status = ChangeStatus::Busy;
    it.run(60, || 400.0).await;
    it.run(60, || 0.0).await;
    it.status = ChangeStatus::Idle;
    it.run(14, || 0.0).await;
    assert_eq!(it.counts(), [0; 0]);
    it.run(1, || 0.0).await;
    assert_eq!(it.counts(), [3]);
}

#[tokio::test(start_paused = true)]
async fn schedules_follow_the_wall_clock_across_both_changes_of_daylight_saving() {
    let cases: [(_, _, &[&str]); 4] = [
        ("0 8", "2027-03-27T00:00Z", &["27T07:00 5", "27T09:00 2", "28T06:00 5", "28T08:00 2"]),
        ("0 8", "2027-10-30T00:00Z", &["30T06:00 5", "30T08:00 2", "31T07:00 5", "31T09:00 2"]),
        // Daylight saving skips 02:30 on one day and repeats it on the other.
        ("30 2", "2027-03-27T00:00Z", &["27T01:30 5", "27T03:30 2", "28T01:00 5", "28T03:00 2"]),
        ("30 2", "2027-10-30T00:00Z", &["30T00:30 5", "30T02:30 2", "31T00:30 5", "31T02:30 2"]),
    ];
    for (time, start, expected) in cases {
        let schedule = format!(
            "{{ schedule: [{{ cron: '{time} * * *', for: 2h, min: 5, timezone: Europe/Budapest }}] }}"
        );
        let mut it = Bench::new(&schedule, start).await;
        it.run(36 * 60, || 0.0).await;
        assert_eq!(it.times(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn windows_nest_and_end_in_the_count_that_a_user_has_set() {
    let windows = "{ schedule: [{ cron: '0 1 * * *', for: 3h, min: 4 }, { cron: '0 2 * * *', for: 1h, min: 6 }] }";
    let mut it = Bench::new(windows, "2027-01-04T00:00Z").await;
    it.scale(Some(3)).await;
    it.run(26 * 60 + 30, || 0.0).await;
    it.scale(Some(8)).await;
    it.run(3 * 60, || 0.0).await;
    assert_eq!((it.counts(), it.operator.machines("app").len()), (vec![4, 6, 4, 3, 4, 6], 8));
}
