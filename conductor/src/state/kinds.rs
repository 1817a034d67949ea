//! Refusing to change state that has a kind of record which this ancor does not know.

use ancor_store::UPGRADE;

use super::context::Context;
use super::environment::{self, TASK};
use super::notes::{self, DECISION, SUPERVISOR_RECORD, TERMS};
use super::record::FILES;
use super::{catalogue, health, history, trace};
use crate::{Error, Result};

/// The kinds in an environment's space that are not part of its model.
const OTHER_KINDS: &[&str] =
    &[TASK, FILES, history::ENTRY, history::SPEC, trace::HEAD, trace::MARKS];

const NOTE_KINDS: &[&str] = &[
    notes::REPORT,
    notes::HALT,
    notes::WITHDRAW,
    notes::WITHDRAWING,
    health::SPANS,
    health::CHECKED,
    health::SAMPLES,
    TERMS,
    SUPERVISOR_RECORD,
    DECISION,
];

/// A plan would take no account of such records, and removing the environment would erase them.
pub(crate) async fn refuse_unknown_kinds(context: &Context, name: &str) -> Result<()> {
    let what = format!("the environment `{name}`");
    refuse_other_kinds(context, &what, name, &[environment::KINDS, OTHER_KINDS].concat()).await?;
    refuse_other_kinds(context, &what, &notes::space(name), NOTE_KINDS).await
}

/// Publishing deletes the files that no template uses, and such records may use them.
pub(crate) async fn refuse_unknown_catalogue_kinds(context: &Context) -> Result<()> {
    let known = [catalogue::TEMPLATE, catalogue::REQUEST, FILES];
    refuse_other_kinds(context, "the list of templates", catalogue::SPACE, &known).await
}

async fn refuse_other_kinds(
    context: &Context,
    what: &str,
    space: &str,
    known: &[&str],
) -> Result<()> {
    match context.store.kinds(space).await?.iter().find(|kind| !known.contains(&kind.as_str())) {
        Some(kind) => Err(Error::Store(format!(
            "{what} is from a newer ancor: it has `{kind}` records, which this ancor does not know. {UPGRADE}"
        ).into())),
        None => Ok(()),
    }
}

pub(crate) const OUTBOX: &str = "@outbox";

/// The space whose lease the one server holds that is the supervisor.
pub const LEADERSHIP: &str = "@supervisor";
