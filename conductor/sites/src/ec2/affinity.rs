//! Placement groups, which keep instances on different racks.

use ancor_compiler::name::Digest;
use serde_json::json;

use super::Ec2;
use crate::cloud::{Backoff, Fault, Outcome};
use crate::settings::Strictness;

impl Ec2 {
    /// Returns the name of a role's placement group, and creates the group if needed.
    pub(super) async fn placement_group(&self, role: &str, level: Strictness) -> Outcome<String> {
        // A spread group holds seven instances per zone. A partition group holds any number, and
        // divides them among seven sets of racks.
        let (strategy, partitions) = match level {
            Strictness::Hard => ("spread", None),
            Strictness::Soft => ("partition", Some(7)),
        };
        let own = Digest::of_parts([&self.owner.id, role, strategy]);
        let name = format!("{}-{:.8}", self.owner.name(role), own.as_str());
        let (mut known, mut backoff) = (self.placement_groups.lock().await, Backoff::new());
        while !known.contains(&name) {
            let group =
                json!({ "GroupName": name, "Strategy": strategy, "PartitionCount": partitions });
            match self.create("CreatePlacementGroup", "placement-group", role, group).await {
                Ok(_) | Err(Fault::Conflict(_)) => drop(known.insert(name.clone())),
                Err(fault) => backoff.after_call(fault, true).await?,
            }
        }
        Ok(name)
    }

    /// A site without `anti_affinity` is skipped, so it needs no permission to list groups.
    pub(super) async fn remove_placement_groups(&self) -> Outcome<()> {
        if self.options.anti_affinity.is_empty() {
            return Ok(());
        }
        self.placement_groups.lock().await.clear();
        for group in self.owned("DescribePlacementGroups", "placementGroupSet", None).await? {
            self.delete("DeletePlacementGroup", json!({ "GroupName": group["groupName"] })).await?;
        }
        Ok(())
    }
}
