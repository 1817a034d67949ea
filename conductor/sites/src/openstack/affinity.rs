//! Nova's server groups, which keep servers on different hypervisors. They have no tags, so a group is ours
//! by its name.

use serde_json::{Value, json};

use super::OpenStack;
use super::session::Service::Nova;
use super::session::{items, text};
use crate::cloud::{Fault, Outcome, ensure};
use crate::settings::Strictness;

impl OpenStack {
    /// The id of the group for a role's servers, which it makes if need be.
    pub(super) async fn server_group(&self, role: &str, strictness: Strictness) -> Outcome<String> {
        let policy = match strictness {
            Strictness::Soft => "soft-anti-affinity",
            Strictness::Hard => "anti-affinity",
        };
        let name = format!("{}: {role} {policy}", self.mark());
        let _alone = self.making_server_group.lock().await;
        let find =
            || async { Ok(self.server_groups().await?.into_iter().find(|it| it["name"] == name)) };
        let create = || async {
            let group = json!({ "server_group": { "name": name, "policies": [policy] } });
            let mut made = self
                .session
                .post(Nova, "/os-server-groups", group, "create a server group")
                .await?;
            Ok(made["server_group"].take())
        };
        Ok(text(&ensure(find, create).await?["id"]))
    }

    pub(super) async fn remove_server_groups(&self) -> Outcome<()> {
        let groups = match self.server_groups().await {
            // A cloud may forbid them, and then there are none of ours.
            Err(Fault::Refused(_) | Fault::Missing(_)) if self.options.anti_affinity.is_empty() => {
                Vec::new()
            }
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
                let start = format!("{}: ", self.mark());
                return Ok(all
                    .into_iter()
                    .filter(|it: &Value| text(&it["name"]).starts_with(&start))
                    .collect());
            }
            all.extend(new);
        }
    }
}
