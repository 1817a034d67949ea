//! Tests how a rollout watches its canaries, and what happens when a canary fails.

use tokio::time::{Duration, Instant};

use crate::{NAME, Operator, PAIRS};

/// Returns pairs of a good and a bad spec with four app servers. The bad `motto` reaches the
/// servers by replacement, by reload and by restart, in that order.
fn releases(rollout: &str) -> [(String, String); 3] {
    let four = PAIRS.replacen("min: 2", &format!("min: 4\n    rollout: {{ {rollout} }}"), 1);
    let restarting = four.replace("run: app, reload: hup", "run: app");
    let bad = |text: &str| text.replace("motto: one", "motto: bad");
    [
        (four.clone(), bad(&four).replace("run: app", "run: app2")),
        (four.clone(), bad(&four)),
        (restarting.clone(), bad(&restarting)),
    ]
}

fn serving_apps(operator: &Operator) -> Vec<String> {
    operator.cloud.state().serving().into_iter().filter(|it| it.starts_with("app")).collect()
}

#[tokio::test(start_paused = true)]
async fn a_release_that_dies_soon_after_it_is_ready_gets_no_further_than_its_canary() {
    for (good, bad) in releases("") {
        let operator = Operator::with(&good).await;
        let old = operator.machines("app");
        operator.cloud.state().poison = Some("bad");
        let error = operator.up(&bad).await.unwrap_err();
        let (serving, listed) = (serving_apps(&operator), operator.cloud.state().members_of("lb"));
        assert!(serving.len() >= 3 && serving.iter().all(|it| old.contains(it)), "{error}");
        assert_eq!(listed, serving, "{error}");

        operator.up(&good).await.unwrap();
        assert_eq!(serving_apps(&operator).len(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn on_failure_rollback_undoes_the_rollout_and_still_fails() {
    for (good, bad) in releases("on_failure: rollback") {
        let operator = Operator::with(&good).await;
        let old = serving_apps(&operator);
        operator.cloud.state().poison = Some("bad");
        let error = operator.up(&bad).await.unwrap_err().to_string();
        assert!(error.contains("has been rolled back"), "{error}");
        assert_eq!((serving_apps(&operator), operator.machines("app").len()), (old, 4));
        assert!(operator.context().environment(NAME).await.unwrap().active.is_none());
        assert!(operator.up(&good).await.unwrap().steps.is_empty());
    }
}

/// The clock is simulated, and advances only while all tasks are waiting.
#[tokio::test(start_paused = true)]
async fn by_default_only_a_canary_is_watched_and_a_first_deployment_does_not_wait() {
    let with_ready = |text: &str| text.replace("run: ", "ready: x, run: ");
    for (rollout, seconds) in [("", 5), ("watch: 0s", 0)] {
        for (first, second) in releases(rollout) {
            let began = Instant::now();
            let operator = Operator::with(&with_ready(&first)).await;
            assert!(began.elapsed() < Duration::from_secs(1));
            operator.up(&with_ready(&second)).await.unwrap();
            assert_eq!(began.elapsed().as_secs(), seconds, "{second}");
        }
    }
}
