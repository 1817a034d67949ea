//! Refuses to change state that contains a kind of record which this ancor does not know.

use super::environment::{self, TASK};
use super::notes::{self, DECISION, SUPERVISION_SETTINGS, SUPERVISOR_RECORD};
use super::record::FILES;
use super::{
    Context, StateError, catalogue, health, history, job_runs, key_record, last_backups,
    removed_logs, trace,
};
use crate::Result;

pub(crate) const OUTBOX: &str = "@outbox";
/// The server that holds the lease on this space is the supervisor.
pub const LEADERSHIP: &str = "@supervisor";

/// The kinds of record in an environment's space that are not part of its model.
const OTHER_KINDS: &[&str] =
    &[TASK, FILES, history::ENTRY, history::SPEC, trace::HEAD, trace::MARKS];

const CATALOGUE_KINDS: &[&str] = &[catalogue::TEMPLATE, catalogue::REQUEST, FILES];

const NOTE_KINDS: &[&str] = &[
    notes::REPORT,
    notes::AWAITED_REPORT,
    notes::FACTS,
    notes::HALT,
    notes::WITHDRAW,
    notes::WITHDRAWING,
    health::SPANS,
    health::CHECKED,
    health::SAMPLES,
    health::RESTARTS,
    notes::AGENT_VERSION,
    removed_logs::KIND,
    job_runs::RUN,
    job_runs::LOG,
    job_runs::PLANNED_RUN,
    last_backups::KIND,
    last_backups::RENAMES,
    last_backups::AWAITED,
    last_backups::TAKEN_FIRST,
    notes::SCHEDULE,
    SUPERVISION_SETTINGS,
    SUPERVISOR_RECORD,
    DECISION,
];

/// A plan would ignore unknown records, and removing the environment would erase them.
pub(crate) async fn refuse_unknown_kinds(context: &Context, name: &str) -> Result<()> {
    let owner = format!("the environment `{name}`");
    require_known(context, &owner, name, &[environment::KINDS, OTHER_KINDS].concat()).await?;
    require_known(context, &owner, &notes::space(name), NOTE_KINDS).await
}

/// Publishing deletes the files that no template uses, but unknown records might use them.
pub(crate) async fn refuse_unknown_catalogue_kinds(context: &Context) -> Result<()> {
    require_known(context, "the list of templates", catalogue::SPACE, CATALOGUE_KINDS).await
}

pub(super) async fn refuse_unknown_key_kinds(context: &Context) -> Result<()> {
    require_known(context, "the store's key", key_record::SPACE, &[key_record::KIND]).await
}

/// Finds a kind among those of an environment, its notes and the templates.
pub(super) fn listed(kind: &str) -> Option<&'static str> {
    let all = [environment::KINDS, OTHER_KINDS, NOTE_KINDS, CATALOGUE_KINDS];
    all.into_iter().flatten().copied().find(|it| *it == kind)
}

async fn require_known(context: &Context, owner: &str, space: &str, known: &[&str]) -> Result<()> {
    match context.store.kinds(space).await?.into_iter().find(|it| !known.contains(&it.as_str())) {
        Some(kind) => Err(StateError::UnknownKind { owner: owner.into(), kind }.into()),
        None => Ok(()),
    }
}
