//! Reads an environment's past changes and their traces. Every list is sorted oldest first.

use std::collections::BTreeMap;

use crate::state::trace::{self, Head, Trace};
use crate::state::{Context, history, snapshot};
use crate::{Error, Result};

/// Lists the changes that have finished.
pub async fn list_history(context: &Context, name: &str) -> Result<Vec<history::Entry>> {
    snapshot::load(context, name).await?;
    history::entries(context.store(), name).await
}

pub async fn list_traces(context: &Context, name: &str) -> Result<Vec<Head>> {
    snapshot::load(context, name).await?;
    trace::heads(context.store(), name).await
}

/// Returns the trace of the change that includes `revision`, or by default of the last change.
pub async fn show_trace(context: &Context, name: &str, revision: Option<u64>) -> Result<Trace> {
    let snapshot = snapshot::load(context, name).await?;
    let mut heads = trace::heads(context.store(), name).await?;
    let latest = snapshot.environment.header.revision;
    let wanted = revision.unwrap_or(latest);
    let later = heads.split_off(heads.partition_point(|it| it.revision <= wanted));
    let help = "`ancor debug traces` lists the stored traces";
    let missing = || Error::not_found("trace of revision", &wanted.to_string(), help);
    let head = heads.pop().filter(|_| wanted <= latest).ok_or_else(missing)?;
    let revisions = head.revision..later.first().map_or(u64::MAX, |it| it.revision);
    let (images, steps) = trace::steps(context.store(), name, revisions).await?;
    let mut bundles = BTreeMap::new();
    for digest in head.contents() {
        let bundle = snapshot.environment.load_files(context.store(), digest).await?;
        bundles.insert(digest.clone(), bundle);
    }
    Trace::new(head, images, steps, |digest| bundles.get(digest))
}
