//! Tests what happens to an environment when a newer binary brings a newer role library.

use ancor_compiler::bundle::File;
use ancor_conductor::Error;
use ancor_conductor::change::{Edit, Request};

use crate::cloud::Cloud;
use crate::{Operator, spec};

const SPEC: &str =
    "roles: { a: { implementations: { it: { files: bundled, run: x, ready: x } } } }";

#[tokio::test(start_paused = true)]
async fn a_newer_library_is_adopted_only_on_request_and_a_rollback_returns_to_the_old_one() {
    let mut operator = Operator::on(Cloud::default());
    operator.library.0.insert("scripts/bundled/code", File::new("old"));
    operator.up(SPEC).await.unwrap();
    operator.library.0.insert("scripts/bundled/code", File::new("new"));
    operator.library.0.insert("scripts/added/code", File::new("new"));

    let grown = SPEC.replace("a: {", "a: { min: 2,");
    let plan = operator.up(&grown).await.unwrap();
    assert!(plan.changes.len() == 1 && plan.notes[0].contains("--update-library"), "{plan:?}");
    let Err(Error::Invalid(errors)) = operator.up(&SPEC.replace("bundled", "added")).await else {
        panic!()
    };
    assert!(errors[0].help.as_ref().unwrap().contains("--update-library"));

    let file = spec(&grown);
    let plan = operator
        .ask(Request::Spec(Edit { update_library: true, ..Edit::of(&file) }))
        .await
        .unwrap();
    assert!(plan.changes.len() == 4 && plan.changes[0].reason.ends_with("its files change"));
    assert!(operator.up(&grown).await.unwrap().steps.is_empty());

    assert_eq!(operator.ask(crate::ROLLBACK).await.unwrap().changes.len(), 4);
    assert!(operator.up(&grown).await.unwrap().steps.is_empty());
}
