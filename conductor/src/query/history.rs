//! Listing the changes and traces that an environment has kept.

use std::collections::BTreeMap;

use crate::state::context::Conductor;
use crate::state::history;
use crate::state::trace::{self, Head, Trace};
use crate::{Error, Result};

impl Conductor {
    /// The changes that have run to their end, oldest first.
    pub async fn history(&self, name: &str) -> Result<Vec<history::Entry>> {
        self.snapshot(name).await?;
        history::entries(self.store(), name).await
    }

    /// The changes whose traces are kept, oldest first.
    pub async fn traces(&self, name: &str) -> Result<Vec<Head>> {
        self.snapshot(name).await?;
        trace::heads(self.store(), name).await
    }

    /// That of the change which a revision is part of, or else of the last.
    pub async fn trace(&self, name: &str, revision: Option<u64>) -> Result<Trace> {
        let (snapshot, mut heads) = (self.snapshot(name).await?, self.traces(name).await?);
        let latest = snapshot.environment.header.revision;
        let wanted = revision.unwrap_or(latest);
        let later = heads.split_off(heads.partition_point(|it| it.revision <= wanted));
        let head = heads.pop().filter(|_| wanted <= latest).ok_or_else(|| Error::NotFound {
            kind: "trace of revision",
            name: wanted.to_string(),
            help: "`ancor debug traces` lists those that are kept".into(),
        })?;
        let revisions = head.revision..later.first().map_or(u64::MAX, |it| it.revision);
        let (images, steps) = trace::steps(self.store(), name, revisions).await?;
        let mut bundles = BTreeMap::new();
        for digest in head.contents() {
            let bundle = snapshot.environment.load_files(self.store(), digest).await?;
            bundles.insert(digest.clone(), bundle);
        }
        Trace::new(head, images, steps, |digest| bundles.get(digest))
    }
}
