//! Outputs: values that instances report to their importers. They are known only at run time, so no
//! plan contains them. A change marks the importers as outdated, and the next plan updates them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Config, Key, SystemModel};
use crate::name::{ChannelName, InstanceId, RoleName};

pub type Outputs = BTreeMap<String, Output>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub value: serde_json::Value,
    /// The channels whose secrets the value contains, each with its owner unless that is the
    /// instance's own role. Only an importer that has all these secrets receives the value.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub secrets: BTreeSet<(Option<RoleName>, ChannelName)>,
}

impl SystemModel {
    /// Weak and cyclic imports carry no outputs, because the importer can start before any exist.
    pub fn has_outputs_of(&self, config: &Config, role: &RoleName) -> bool {
        let link = self.role_configs[&config.role_config].imports.get(role);
        link.is_some_and(|link| !link.weak) && !config.cyclic.contains(role)
    }

    /// Call this before `finish` records the ready check that read the outputs.
    pub fn set_outputs(&mut self, id: &InstanceId, outputs: Outputs) -> Vec<Key> {
        let Some(instance) = self.instances.get_mut(id).filter(|it| it.outputs != outputs) else {
            return Vec::new();
        };
        instance.outputs = outputs;
        let (role, may_be_listed) = (instance.placement.role.clone(), instance.has_served);
        let importers = self.instances.iter().take_while(|_| may_be_listed).filter(|(_, it)| {
            !it.is_outdated
                && it.published.as_ref().is_some_and(|config| self.has_outputs_of(config, &role))
        });
        let importers: Vec<_> = importers.map(|(id, _)| id.clone()).collect();
        for id in &importers {
            self.instances.entry(id.clone()).and_modify(|it| it.is_outdated = true);
        }
        importers.into_iter().chain([id.clone()]).map(Key::Instance).collect()
    }
}
