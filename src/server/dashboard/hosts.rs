//! The page that lists the hosts of `static` sites.

use ancor_conductor::query::list_hosts;
use serde_json::json;

use super::page::{Page, PageResult};
use crate::api::{Caller, offload};

pub async fn list(caller: Caller) -> PageResult {
    let rows = offload(&caller.context, async |context| list_hosts(context).await).await?;
    let hosts = rows.iter().map(|it| json!({ "row": it, "left": it.left.to_string() }));
    Ok(Page::new("hosts", "Hosts", json!({ "hosts": Vec::from_iter(hosts) })))
}
