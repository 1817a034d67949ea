//! Tracks the releases for which each role's `before_rollout` hook (its migration) has run.

use std::collections::{BTreeMap, BTreeSet};

use super::{Key, SystemModel};
use crate::blueprint::Build;
use crate::name::RoleName;
use crate::target::{Purpose, Target};

const KEPT_RELEASES: usize = 100;

impl SystemModel {
    pub fn has_migrated(&self, role: &RoleName, build: &Build) -> bool {
        let done = self.migrated.get(role);
        build.release().is_none_or(|it| done.is_some_and(|done| done.contains(&it)))
    }

    /// Whether the role's next new instance must run the migration. A rollback never runs one.
    pub fn needs_migration(&self, target: &Target, role: &RoleName) -> bool {
        let wanted =
            target.blueprint.roles.get(role).filter(|_| target.purpose != Purpose::Rollback);
        wanted.is_some_and(|it| !self.has_migrated(role, &it.build))
    }

    /// For each role, the other roles whose migration must finish before its new instances start. A
    /// role waits for another if they share an import, since that import may be the database.
    ///
    /// A role that a migration itself needs cannot wait. Masters and replicas do not wait either.
    pub fn awaited_migrations<'a>(
        &self,
        target: &'a Target,
    ) -> BTreeMap<&'a RoleName, Vec<&'a RoleName>> {
        let roles = &target.blueprint.roles;
        let has_new_instance =
            |role: &RoleName| target.instances_of(role).iter().any(|it| !self.has_served(&it.id));
        let migrates =
            |role: &&RoleName| self.needs_migration(target, role) && has_new_instance(role);
        let migrating: Vec<_> = roles.keys().filter(migrates).collect();
        if migrating.is_empty() {
            return BTreeMap::new();
        }
        let imports = |role: &RoleName| {
            roles.get(role).into_iter().flat_map(|it| it.role_config.imports.keys())
        };
        let (mut needed, mut next) = (BTreeSet::new(), migrating.clone());
        while let Some(role) = next.pop() {
            next.extend(imports(role).filter(|it| *it != role && needed.insert(*it)));
        }
        let can_wait = roles.iter().filter(|(name, role)| {
            !needed.contains(name)
                && !role.is_external()
                && role.failover.is_none()
                && !target.blueprint.is_replica(name)
        });
        let awaited = can_wait.map(|(name, role)| {
            let shares_import = |other: &&RoleName| {
                *other != name && imports(other).any(|it| role.role_config.imports.contains_key(it))
            };
            (name, Vec::from_iter(migrating.iter().copied().filter(shares_import)))
        });
        awaited.filter(|it| !it.1.is_empty()).collect()
    }

    pub(super) fn record_migration(&mut self, role: &RoleName, build: &Build) -> Option<Key> {
        let release = build.release().filter(|_| !self.has_migrated(role, build))?;
        let done = self.migrated.entry(role.clone()).or_default();
        done.push(release);
        done.drain(..done.len().saturating_sub(KEPT_RELEASES));
        Some(Key::Migrated(role.clone()))
    }

    /// Records the migrations that a rollback skips, so that later changes skip them too.
    pub(super) fn adopt_migrations(&mut self, target: &Target) -> Vec<Key> {
        let dropped =
            self.migrated.extract_if(.., |role, _| !target.blueprint.roles.contains_key(role));
        let mut touched: Vec<_> = dropped.map(|it| Key::Migrated(it.0)).collect();
        let is_skipped = |name| target.purpose == Purpose::Rollback && target.count_of(name) > 0;
        for (name, role) in target.blueprint.roles.iter().filter(|it| is_skipped(it.0)) {
            touched.extend(self.record_migration(name, &role.build));
        }
        touched
    }
}
