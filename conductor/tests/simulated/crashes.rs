//! Crashes the conductor just before and just after every side effect: each call to a provider or
//! an instance, and each write to the store.

use ancor_conductor::change::{Edit, Request};

use crate::cloud::Cloud;
use crate::{NAME, Operator, SPEC, spec};

/// Crashes the request at each crash point in turn, resumes it, and returns the problems found.
async fn crash_everywhere<'a>(
    start: &Operator,
    request: impl Fn() -> Request<'a>,
    counts: [usize; 3],
) -> Vec<String> {
    let revision = async |operator: &Operator| {
        operator.context().environment(NAME).await.map(|it| it.header.revision).ok()
    };
    let mut wrong = Vec::new();
    for moment in 0.. {
        let operator = Operator::on(start.cloud.copy());
        let now = operator.cloud.state().moments;
        operator.cloud.state().crash_at = Some(now + moment);
        tokio::select! {
            biased;
            () = operator.cloud.crash.notified() => {}
            outcome = operator.ask(request()) => {
                outcome.unwrap();
                assert!(moment > 20, "only {moment} moments");
                println!("crashed at each of {moment} moments");
                break;
            }
        }
        operator.cloud.state().crash_at = None;

        // If the command crashed before it recorded anything, the test runs it again.
        let (before, after) = (revision(start).await, revision(&operator).await);
        if after == before {
            operator.ask(request()).await.unwrap();
        } else if after.is_some() {
            operator.ask(Request::Commit).await.unwrap();
            assert!(
                operator
                    .ask(Request::Commit)
                    .await
                    .map_or(counts == [0; 3], |it| it.steps.is_empty())
            );
        }
        let mut found = operator.discrepancies().await;
        if ["lb", "app", "db"].map(|role| operator.machines(role).len()) != counts {
            found.push("other counts".into());
        }
        wrong.extend(found.into_iter().map(|it| format!("at {moment}: {it}")));
    }
    wrong
}

async fn editing(start: &Operator, text: &str, counts: [usize; 3]) -> Vec<String> {
    let file = spec(text);
    crash_everywhere(start, || Request::Spec(Edit::of(&file)), counts).await
}

#[tokio::test(start_paused = true)]
async fn a_deploy_survives_a_crash_at_any_moment() {
    assert_eq!(editing(&Operator::on(Cloud::default()), SPEC, [1, 2, 1]).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn scaling_out_and_in_survives_a_crash_at_any_moment() {
    let operator = Operator::deployed().await;
    // The `app` instances cannot reload, so scaling `db` restarts them.
    let scale = |count| move || Request::Scale { role: "db", count: Some(count) };
    assert_eq!(crash_everywhere(&operator, scale(2), [1, 2, 2]).await, [""; 0]);
    operator.ask(scale(2)()).await.unwrap();
    assert_eq!(crash_everywhere(&operator, scale(1), [1, 2, 1]).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_of_every_role_survives_a_crash_at_any_moment() {
    let upgraded = SPEC.replace("    exports", "    version: 2\n    exports")
        + "constraints: [instances(app) <= 3]";
    assert_eq!(editing(&Operator::deployed().await, &upgraded, [1, 2, 1]).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_rename_with_a_move_to_another_site_survives_a_crash_at_any_moment() {
    let moved = SPEC
        .replace("{ app: http }", "{ app2: http }")
        .replace("  app:\n", "  app2:\n    renamed_from: app\n    sites: [local, docker]\n");
    assert_eq!(editing(&Operator::deployed().await, &moved, [1, 2, 1]).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_removal_survives_a_crash_at_any_moment() {
    let operator = Operator::deployed().await;
    assert_eq!(crash_everywhere(&operator, || Request::RemoveEnvironment, [0; 3]).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_same_crashes_find_a_provider_that_does_not_adopt_what_exists() {
    let operator = Operator::deployed().await;
    operator.cloud.state().forgets_to_adopt = true;
    let wrong =
        crash_everywhere(&operator, || Request::AddInstance { role: "app" }, [1, 3, 1]).await;
    assert!(wrong.iter().any(|it| it.ends_with("a duplicate or an orphan")), "{wrong:?}");
}
