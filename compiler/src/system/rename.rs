//! Renames a role in the model. An instance's data keeps the old name until it is reconfigured.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Key, SystemModel};
use crate::name::RoleName;

type Renames = BTreeMap<RoleName, RoleName>;

impl SystemModel {
    pub fn renamed(&self, renames: &Renames) -> Cow<'_, Self> {
        let mut model = Cow::Borrowed(self);
        if !renames.is_empty() {
            model.to_mut().rename(renames);
        }
        model
    }

    pub(super) fn rename(&mut self, renames: &Renames) -> Vec<Key> {
        let mut touched = Vec::new();
        for (old, new) in renames {
            self.rename_lists(old, new, &mut touched);
            self.rename_in_instances(old, new, &mut touched);
        }
        touched
    }

    fn rename_lists(&mut self, old: &RoleName, new: &RoleName, touched: &mut Vec<Key>) {
        if let Some(view) = self.views.remove(old) {
            for &generation in view.0.keys() {
                touched.extend([old, new].map(|role| Key::Delta(role.clone(), generation)));
            }
            self.views.insert(new.clone(), view);
        }
        for (id, volume) in self.volumes.iter_mut().filter(|(_, it)| it.role == *old) {
            volume.role = new.clone();
            touched.push(Key::Volume(id.clone()));
        }
        if rekey(&mut self.migrated, old, new) {
            touched.extend([old, new].map(|role| Key::Migrated(role.clone())));
        }
        if rekey(&mut self.firewalls, old, new) {
            touched.extend([old, new].map(|role| Key::Firewall(role.clone())));
        }
        for (role, firewall) in &mut self.firewalls {
            for importers in firewall.value.importers.values_mut() {
                if rekey(importers, old, new) {
                    touched.push(Key::Firewall(role.clone()));
                }
            }
        }
    }

    fn rename_in_instances(&mut self, old: &RoleName, new: &RoleName, touched: &mut Vec<Key>) {
        let (mut role_configs, mut builds) = (HashMap::default(), HashMap::default());
        for (id, instance) in &mut self.instances {
            let before = instance.clone();
            let is_member = instance.placement.role == *old;
            if is_member {
                instance.placement.role = new.clone();
            }
            let configs = instance.applied.iter_mut().chain(&mut instance.unconfirmed);
            for config in configs.chain(&mut instance.published) {
                if config.cyclic.remove(old) {
                    config.cyclic.insert(new.clone());
                }
                if !rekey(&mut config.views, old, new) && !is_member {
                    continue;
                }
                let renamed = role_configs.entry(config.role_config.clone()).or_insert_with(|| {
                    let mut role_config = (*self.role_configs[&config.role_config]).clone();
                    rekey(&mut role_config.imports, old, new);
                    let former = role_config.former_names.remove(old).unwrap_or(old.clone());
                    if former != *new {
                        role_config.former_names.insert(new.clone(), former);
                    }
                    let id = role_config.id();
                    self.role_configs.insert(id.clone(), Arc::new(role_config));
                    touched.push(Key::RoleConfig(id.clone()));
                    id
                });
                config.role_config = renamed.clone();
            }
            let build = &mut instance.placement.build;
            if self.builds[build].options.requires.contains_key(old) {
                let renamed = builds.entry(build.clone()).or_insert_with(|| {
                    let mut build = (*self.builds[build]).clone();
                    rekey(&mut build.options.requires, old, new);
                    let id = build.id();
                    self.builds.insert(id.clone(), Arc::new(build));
                    touched.push(Key::Build(id.clone()));
                    id
                });
                *build = renamed.clone();
            }
            if *instance != before {
                touched.push(Key::Instance(id.clone()));
            }
        }
    }
}

/// Moves a map entry to a new key, and returns whether the entry existed.
fn rekey<T>(map: &mut BTreeMap<RoleName, T>, old: &RoleName, new: &RoleName) -> bool {
    map.remove(old).map(|value| map.insert(new.clone(), value)).is_some()
}
