//! Tracks the releases for which each role's `before_rollout` hook (its migration) and each `before`
//! job has run.

use std::collections::{BTreeMap, BTreeSet};

use super::{Key, SystemModel};
use crate::blueprint::Build;
use crate::job::Job;
use crate::name::RoleName;
use crate::target::{Purpose, Target};

const KEPT_RELEASES: usize = 100;

/// Precedes an entry that a restore may have undone. It counts only while its release stays deployed.
const RESTORED: &str = "restored:";

impl SystemModel {
    pub fn has_migrated(&self, role: &RoleName, build: &Build) -> bool {
        build.release().is_none_or(|it| self.has_run(role, &it))
    }

    fn has_run(&self, role: &RoleName, entry: &String) -> bool {
        let mut done = self.migrated.get(role).into_iter().flatten();
        done.any(|it| it.strip_prefix(RESTORED).unwrap_or(it) == entry)
    }

    /// Whether the role's next new instance must run the migration. A rollback never runs one.
    pub fn needs_migration(&self, target: &Target, role: &RoleName) -> bool {
        let wanted =
            target.blueprint.roles.get(role).filter(|_| target.purpose != Purpose::Rollback);
        wanted.is_some_and(|it| !self.has_migrated(role, &it.build))
    }

    /// The `before` jobs that have not run for the target's release. A rollback runs none.
    pub fn due_jobs<'a>(&self, target: &'a Target) -> Vec<(&'a String, &'a Job)> {
        let is_due = |(name, job): &(&String, &Job)| {
            !job.before.is_empty()
                && target.purpose != Purpose::Rollback
                && !target.instances_of(&job.role).is_empty()
                && !self.has_run(&job.role, &job_entry(name, &target.blueprint.release_for(job)))
        };
        target.blueprint.jobs.iter().filter(is_due).collect()
    }

    /// The roles with data that a migration or a `before` job of the target could change.
    pub fn roles_at_risk<'a>(&self, target: &'a Target) -> BTreeSet<&'a RoleName> {
        let jobs = self.due_jobs(target).into_iter().map(|it| &it.1.role);
        let mut reached =
            target.blueprint.with_imports(jobs.chain(self.migrating(target)), |_| true);
        reached.retain(|role| {
            let has_served =
                self.instances.values().any(|it| it.placement.role == **role && it.has_served);
            let finds_data = || target.instances_of(role).iter().any(|it| self.has_data(it));
            target.blueprint.can_back_up(role) && (has_served || finds_data())
        });
        reached
    }

    fn migrating<'a>(&self, target: &'a Target) -> Vec<&'a RoleName> {
        let has_new_instance =
            |role: &RoleName| target.instances_of(role).iter().any(|it| !self.has_served(&it.id));
        let roles = target.blueprint.roles.keys();
        roles.filter(|it| self.needs_migration(target, it) && has_new_instance(it)).collect()
    }

    /// For each role, the other roles whose migration must finish before its new instances start. A
    /// role waits for another if they share an import, since that import may be the database.
    ///
    /// A role that a migration itself needs cannot wait. Masters and replicas do not wait either.
    pub fn awaited_migrations<'a>(
        &self,
        target: &'a Target,
    ) -> BTreeMap<&'a RoleName, Vec<&'a RoleName>> {
        let (roles, migrating) = (&target.blueprint.roles, self.migrating(target));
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
        self.record_run(role, build.release()?)
    }

    pub(super) fn record_job(&mut self, role: &RoleName, name: &str, release: &str) -> Option<Key> {
        self.record_run(role, job_entry(name, release))
    }

    fn record_run(&mut self, role: &RoleName, entry: String) -> Option<Key> {
        if self.has_run(role, &entry) {
            return None;
        }
        let done = self.migrated.entry(role.clone()).or_default();
        done.push(entry);
        done.drain(..done.len().saturating_sub(KEPT_RELEASES));
        Some(Key::Migrated(role.clone()))
    }

    /// Records the migrations that a rollback skips, so that later changes skip them too.
    pub(super) fn adopt_migrations(&mut self, target: &Target) -> Vec<Key> {
        let dropped =
            self.migrated.extract_if(.., |role, _| !target.blueprint.roles.contains_key(role));
        let mut touched: Vec<_> = dropped.map(|it| Key::Migrated(it.0)).collect();
        touched.extend(self.forget_undone_migrations(target));
        let is_skipped = |name| target.purpose == Purpose::Rollback && target.count_of(name) > 0;
        for (name, role) in target.blueprint.roles.iter().filter(|it| is_skipped(it.0)) {
            touched.extend(self.record_migration(name, &role.build));
        }
        let jobs = target.blueprint.jobs.iter();
        for (name, job) in jobs.filter(|(_, it)| !it.before.is_empty() && is_skipped(&it.role)) {
            touched.extend(self.record_job(&job.role, name, &target.blueprint.release_for(job)));
        }
        touched
    }

    /// Restored data may lack any migration of the roles that use it, so a release that is deployed later
    /// runs its own again. The deployed release does not, since its migration may be why the user restores.
    fn forget_undone_migrations(&mut self, target: &Target) -> Vec<Key> {
        let (blueprint, mut touched) = (&target.blueprint, Vec::new());
        let restored = target.restores.iter().map(|it| &it.role);
        let users = BTreeSet::from_iter(
            restored.flat_map(|it| blueprint.users_of(it).into_iter().chain([it])),
        );
        for (name, done) in &mut self.migrated {
            let is_doubtful = |entry: &str| users.contains(name) || entry.starts_with(RESTORED);
            if !done.iter().any(|it| is_doubtful(it)) {
                continue;
            }
            let jobs = blueprint.jobs.iter().filter(|it| it.1.role == *name);
            let jobs = jobs.map(|(name, job)| job_entry(name, &blueprint.release_for(job)));
            let deployed = BTreeSet::from_iter(jobs.chain(blueprint.roles[name].build.release()));
            let kept = Vec::from_iter(done.iter().filter_map(|it| {
                let entry = it.strip_prefix(RESTORED).unwrap_or(it);
                match is_doubtful(it) {
                    true => deployed.contains(entry).then(|| format!("{RESTORED}{entry}")),
                    false => Some(it.clone()),
                }
            }));
            if kept != *done {
                *done = kept;
                touched.push(Key::Migrated(name.clone()));
            }
        }
        touched
    }
}

/// A job's entry in its role's list of releases.
fn job_entry(name: &str, release: &str) -> String {
    format!("job:{name}:{release}")
}
