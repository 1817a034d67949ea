//! Listing the changes and traces that an environment has kept.

use std::collections::BTreeMap;

use crate::state::Context;
use crate::state::trace::{self, Head, Trace};
use crate::state::{history, snapshot};
use crate::{Error, Result};

/// The changes that have run to their end, oldest first.
pub async fn list_history(context: &Context, name: &str) -> Result<Vec<history::Entry>> {
    snapshot::load(context, name).await?;
    history::entries(context.store(), name).await
}

/// The changes whose traces are kept, oldest first.
pub async fn list_traces(context: &Context, name: &str) -> Result<Vec<Head>> {
    snapshot::load(context, name).await?;
    trace::heads(context.store(), name).await
}

/// That of the change which a revision is part of, or else of the last.
pub async fn show_trace(context: &Context, name: &str, revision: Option<u64>) -> Result<Trace> {
    let (snapshot, mut heads) =
        (snapshot::load(context, name).await?, list_traces(context, name).await?);
    let latest = snapshot.environment.header.revision;
    let wanted = revision.unwrap_or(latest);
    let later = heads.split_off(heads.partition_point(|it| it.revision <= wanted));
    let head = heads.pop().filter(|_| wanted <= latest).ok_or_else(|| Error::NotFound {
        kind: "trace of revision",
        name: wanted.to_string(),
        help: "`ancor debug traces` lists those that are kept".into(),
    })?;
    let revisions = head.revision..later.first().map_or(u64::MAX, |it| it.revision);
    let (images, steps) = trace::steps(context.store(), name, revisions).await?;
    let mut bundles = BTreeMap::new();
    for digest in head.contents() {
        let bundle = snapshot.environment.load_files(context.store(), digest).await?;
        bundles.insert(digest.clone(), bundle);
    }
    Trace::new(head, images, steps, |digest| bundles.get(digest))
}
