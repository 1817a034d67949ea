//! The hosts that `host drain` keeps empty. A mark applies to every environment in the store.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ancor_compiler::name::SiteName;

use super::{Context, put};
use crate::Result;

pub(crate) const SPACE: &str = "@hosts";
const KIND: &str = "drained";

pub(crate) async fn at(context: &Context, site: &SiteName) -> Result<BTreeSet<Ipv4Addr>> {
    let (keys, prefix) = (context.store.keys(SPACE, KIND).await?, format!("{site}/"));
    Ok(keys.iter().filter_map(|it| it.strip_prefix(&prefix)?.parse().ok()).collect())
}

pub(crate) async fn set(
    context: &Context,
    site: &SiteName,
    host: Ipv4Addr,
    is_drained: bool,
) -> Result<()> {
    let since = is_drained.then(jiff::Timestamp::now);
    let write = put(KIND, format!("{site}/{host}"), since.as_ref())?;
    Ok(context.store.write_unleased(SPACE, vec![write]).await?)
}
