//! Manages Nova's server groups, which keep servers on different hypervisors. Server groups have no
//! tags, so ancor recognizes its own by their names.

use serde_json::{Value, json};

use super::OpenStack;
use super::session::Service::Nova;
use crate::cloud::json::{items, text};
use crate::cloud::{Outcome, ensure};
use crate::settings::Strictness;

impl OpenStack {
    /// Returns the id of a role's server group, and creates the group if needed.
    pub(super) async fn server_group(&self, role: &str, strictness: Strictness) -> Outcome<String> {
        let policy = match strictness {
            Strictness::Soft => "soft-anti-affinity",
            Strictness::Hard => "anti-affinity",
        };
        let name = format!("{}: {role} {policy}", self.owner_marker());
        let _guard = self.server_group_lock.lock().await;
        let find =
            || async { Ok(self.server_groups().await?.into_iter().find(|it| it["name"] == name)) };
        let create = || async {
            let group = json!({ "server_group": { "name": name, "policies": [policy] } });
            let created =
                self.session.post(Nova, "/os-server-groups", group, "create a server group");
            Ok(created.await?["server_group"].take())
        };
        Ok(text(&ensure(find, create).await?["id"]))
    }

    pub(super) async fn remove_server_groups(&self) -> Outcome<()> {
        let groups = match self.server_groups().await {
            // A cloud may forbid server groups, and then ancor has created none.
            Err(fault) if fault.is_final() && self.options.anti_affinity.is_empty() => Vec::new(),
            groups => groups?,
        };
        for group in groups {
            let path = format!("/os-server-groups/{}", text(&group["id"]));
            self.session.delete(Nova, &path, "delete a server group").await?;
        }
        Ok(())
    }

    /// Nova pages this list by an offset, and gives no link to the next page.
    async fn server_groups(&self) -> Outcome<Vec<Value>> {
        let mut all = Vec::new();
        loop {
            let path = format!("/os-server-groups?offset={}", all.len());
            let page = self.session.get(Nova, &path, "list server groups").await?;
            let new = items(&page["server_groups"]).iter().filter(|it| !all.contains(*it));
            let new: Vec<_> = new.cloned().collect();
            if new.is_empty() {
                let start = format!("{}: ", self.owner_marker());
                all.retain(|it: &Value| text(&it["name"]).starts_with(&start));
                return Ok(all);
            }
            all.extend(new);
        }
    }
}
