//! Records where the store's backups last went, so that a repository which has vanished is not mistaken
//! for one that is yet to be created. The record is not exported, like the `ancor.yaml` that it repeats.

use ancor_store::Lease;

use super::{Context, put_only, record};
use crate::Result;

/// Pruning moves data, and needs the repository to itself. A store therefore does one thing at a time
/// with its repository, under the lease on this space.
pub(crate) const SPACE: &str = "@backups";
const KIND: &str = "repository";

pub(crate) async fn is_at(context: &Context, location: &str) -> Result<bool> {
    let used: Option<String> = record::get(context.store(), SPACE, KIND, "").await?;
    Ok(used.is_some_and(|it| it == location))
}

pub(crate) async fn set(context: &Context, lease: &Lease, location: &str) -> Result<()> {
    Ok(context.store.write(lease, vec![put_only(KIND, &location)?]).await?)
}
