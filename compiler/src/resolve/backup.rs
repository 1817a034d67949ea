//! Checks that each role with `backup` can be backed up, and that each job's role can run it.

use super::Resolver;
use crate::backup::BackupHooks;
use crate::blueprint::Blueprint;
use crate::diagnostic::{Diagnostic, Severity, Span};
use crate::requirement::{Hook, Settings, Spec};

impl Resolver<'_> {
    /// These hooks are options of a build, so that adding or editing them replaces no instance.
    pub(super) fn take_backup_hooks(
        &mut self,
        settings: &mut Settings,
        span: Span,
    ) -> Option<BackupHooks> {
        let is_replicated = settings.replicated == Some(true);
        let (has, lacks) = match [Hook::Backup, Hook::Restore].map(|it| settings.hooks.remove(&it))
        {
            [Some(backup), Some(restore)] => {
                return Some(BackupHooks { backup, restore, is_replicated });
            }
            [None, None] => return None,
            [Some(_), None] => ("backup", "restore"),
            [None, Some(_)] => ("restore", "backup"),
        };
        let message = format!("this implementation has a `{has}` hook, but no `{lacks}` hook");
        let help = "`backup` writes into $ANCOR_BACKUP_DIR, and `restore` loads that. Give it both";
        self.error("bad-backup", span, message, help);
        None
    }

    pub(super) fn check_backups_and_jobs(&mut self, blueprint: &Blueprint) {
        let spec = self.spec;
        for role in spec.roles() {
            let (slug, Some((_, span))) = (&role.slug, &role.backup) else { continue };
            let Some(resolved) = blueprint.roles.get(slug) else { continue };
            let is_trusted =
                resolved.build.method.class().is_some_and(|it| self.trusted.contains(it));
            if let Some(master) = blueprint.master_of(slug) {
                let help = format!("move `backup` to `{master}`. ancor takes it from a replica");
                self.error("bad-backup", *span, format!("`{slug}` is a replica"), &help);
            } else if !blueprint.can_back_up(slug) && !is_trusted {
                let help = "give the role `volumes`, or its implementation `backup` and `restore` \
                            hooks. ancor cannot back up an external role, or one with `user_data`";
                self.error("bad-backup", *span, format!("`{slug}` has nothing to back up"), help);
            }
        }
        for (name, (job, span)) in &spec.jobs {
            if blueprint.roles.get(&job.role).is_some_and(|it| it.build.method.is_immutable()) {
                let message =
                    format!("`{name}` cannot run in `{}`, which has `user_data`", job.role);
                self.error("bad-job", *span, message, "ancor never logs in to such an instance");
            }
        }
    }
}

/// Warns of a schedule whose every backup would be refused.
pub(super) fn advise(spec: &Spec, blueprint: &Blueprint) -> Vec<Diagnostic> {
    let warnings = spec.roles().iter().filter_map(|role| {
        let ((policy, span), build) = (role.backup.as_ref()?, &blueprint.roles[&role.slug].build);
        (role.min == 1 && policy.is_refused_for_one_instance(build)).then(|| {
            let message = format!("a backup of `{}` stops its only instance", role.slug);
            let help = "scheduled backups fail until you add `allow_downtime: true` here, or give \
                        the implementation `backup` and `restore` hooks";
            let found = spec.error("backup-downtime", *span, message).and_help(help);
            Diagnostic { severity: Severity::Warning, ..found }
        })
    });
    warnings.collect()
}
