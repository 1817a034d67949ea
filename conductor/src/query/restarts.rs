//! Asks instances how many times their services have been restarted.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::{InstanceRow, ReadModel};
use crate::runtime::configurer::Lifecycle;
use crate::runtime::sites::connect_if_present;
use crate::state::Context;

const MAX_CONCURRENT: usize = 64;
/// A list must not hang because a site is down.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Updates `restarts` in the row of each instance that answers in time.
pub async fn refresh_restarts(context: &Context, view: &ReadModel, rows: &mut [InstanceRow]) {
    let (environment, mut by_site) = (view.environment(), BTreeMap::<_, Vec<_>>::new());
    let model = &environment.model;
    for row in rows {
        match model.instances.get(&row.facts.id).filter(|it| it.published.is_some()) {
            Some(it) if model.build_of(it).has_kept_service() => {
                by_site.entry(&it.placement.site).or_default().push((it, &mut row.facts.restarts))
            }
            Some(_) => row.facts.restarts = Some(0),
            None => {}
        }
    }
    let sites = by_site.into_iter().map(async |(site, instances)| {
        let Ok(provider) = connect_if_present(context, environment, site).await else { return };
        let ask =
            stream::iter(instances).for_each_concurrent(MAX_CONCURRENT, async |(it, count)| {
                *count = Lifecycle::new(&*provider, model, it).restarts().await.ok().or(*count);
            });
        ask.await
    });
    let _ = tokio::time::timeout(TIMEOUT, join_all(sites)).await;
}
