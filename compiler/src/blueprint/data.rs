//! Which roles hold data that can be backed up, and which roles use that data.

use std::collections::BTreeSet;

use super::{Blueprint, Build, Link};
use crate::backup::BackupPolicy;
use crate::name::RoleName;

impl Blueprint {
    /// A replica has only a copy, so its data is backed up under its master's name.
    pub fn can_back_up(&self, name: &RoleName) -> bool {
        self.roles.get(name).is_some_and(|role| {
            let has_volumes = !role.build.volumes.is_empty() && !role.build.method.is_immutable();
            (role.build.options.backup_hooks.is_some() || has_volumes) && !self.is_replica(name)
        })
    }

    /// The roles, and all that they import directly or indirectly through links that are `followed`.
    pub fn with_imports<'a>(
        &'a self,
        roles: impl IntoIterator<Item = &'a RoleName>,
        followed: fn(&Link) -> bool,
    ) -> BTreeSet<&'a RoleName> {
        closure(roles, |role| {
            let imports = self.roles.get(role).into_iter().flat_map(|it| &it.role_config.imports);
            imports.filter(|it| followed(it.1)).map(|it| it.0).collect()
        })
    }

    /// The roles that must not run while `name` is restored: those that import it or share a volume
    /// with it, and those that cannot run without one of these.
    pub fn users_of(&self, name: &RoleName) -> BTreeSet<&RoleName> {
        let shared = &self.roles[name].build.shared_volumes;
        let others = || self.roles.iter().filter(|it| it.0 != name);
        let direct = others().filter(|(_, it)| {
            it.role_config.imports.contains_key(name)
                || !it.build.shared_volumes.is_disjoint(shared)
        });
        closure(direct.map(|it| it.0), |role| {
            let needs_it = |link: Option<&Link>| link.is_some_and(|it| !it.weak);
            others()
                .filter(|it| needs_it(it.1.role_config.imports.get(role)))
                .map(|it| it.0)
                .collect()
        })
    }
}

/// The roles `first`, and all that can be reached from them.
pub(super) fn closure<'a>(
    first: impl IntoIterator<Item = &'a RoleName>,
    neighbours: impl Fn(&RoleName) -> Vec<&'a RoleName>,
) -> BTreeSet<&'a RoleName> {
    let mut reached = BTreeSet::from_iter(first);
    let mut next = Vec::from_iter(reached.iter().copied());
    while let Some(role) = next.pop() {
        next.extend(neighbours(role).into_iter().filter(|it| reached.insert(it)));
    }
    reached
}

impl BackupPolicy {
    /// Whether each scheduled backup would need a waiver that it does not have.
    pub fn is_refused_for_one_instance(&self, build: &Build) -> bool {
        self.schedule.is_some() && !self.allows_downtime && build.options.backup_hooks.is_none()
    }
}
