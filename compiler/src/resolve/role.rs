//! Builds one role's blueprint from the role and its chosen implementation.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{ResolveContext, Resolver, stateful};
use crate::blueprint::{Build, Link, RoleBlueprint, RoleConfig, RoleOptions};
use crate::code::{CatalogTraits, Code};
use crate::policy::Tracking;
use crate::requirement::{Hook, Implementation, Method, Role};

impl<'a> Resolver<'a> {
    pub(super) fn role_blueprint(
        &mut self,
        role: &Role,
        implementation: &'a Implementation,
        provides: BTreeSet<String>,
        context: &ResolveContext,
    ) -> Option<RoleBlueprint> {
        let (mut method, loaded) = self.load_files(role, implementation, context)?;

        // The implementation's data overrides the role's, which overrides the class's defaults.
        let mut defaults = loaded.defaults;
        defaults.data.extend(role.data.clone());
        // The spec's `env` overrides its `env_file`, which overrides the class's variables.
        if let Some((name, span)) = &implementation.settings.env_file {
            defaults.service.env = self.read_env_file(name, *span).over(defaults.service.env);
        }
        let mut settings = implementation.settings.clone().over(defaults);
        // An external host's class goes in its data, so that a new class replaces no member.
        if let Method::External { class } = &mut method {
            settings.data.extend(class.take().map(|class| ("classes".into(), vec![class].into())));
        }
        let has_master = matches!(method, Method::Agent { .. } | Method::External { .. });
        let puppet_environment = settings.puppet_environment.take().filter(|_| has_master);
        self.check_service(role, &method, &settings, implementation.span);
        let backup_hooks = self.take_backup_hooks(&mut settings, implementation.span);
        let http_check =
            settings.http_check.map(|it| self.http_check(role, it, implementation.span));
        let imports = role.imports.iter().map(|import| {
            let exporter = &self.spec[import.role];
            let channels = import.channels.iter().map(|&id| exporter[id].name.clone()).collect();
            let exports = import.channels.iter().map(|&id| &exporter[id]);
            let tls = exports.filter(|it| it.channel.tls.is_some()).map(|it| it.name.clone());
            (exporter.slug.clone(), Link { channels, weak: import.weak, tls: tls.collect() })
        });
        let requires = settings.requires.into_iter().map(|(role, (words, _))| (role, words));
        let options = RoleOptions {
            backup_hooks,
            files: loaded.files,
            timeouts: settings.timeouts,
            stateful: settings.stateful.unwrap_or(false),
            provides,
            requires: requires.collect(),
            sizes: role.volumes.iter().map(|(key, it)| (key.clone(), it.size)).collect(),
            metrics: settings.hooks.remove(&Hook::Metrics),
            pass_env: settings.pass_env,
            env_file: settings.env_file.and_then(|it| self.add_env_file(it.0)),
            catalog: CatalogTraits::default(),
            accepts_several_secrets: settings.accepts_several_secrets.unwrap_or(false),
            measures_container: method.container().is_some()
                && role
                    .policy
                    .tracking
                    .as_ref()
                    .is_some_and(|it| matches!(&*it.metric, "cpu" | "memory")),
        };
        if let Some(Tracking { metric, .. }) = &role.policy.tracking {
            let problem = match metric.as_str() {
                _ if method.is_immutable() => {
                    Some("ancor cannot read metrics from `user_data` instances")
                }
                "cpu" | "memory" => None,
                _ => {
                    options.metrics.is_none().then_some("this implementation has no `metrics` hook")
                }
            };
            if let Some(problem) = problem {
                let message = format!("`{}` scales by `{metric}`, but {problem}", role.slug);
                let help = "a metric is `cpu`, `memory`, or a key of the JSON object \
                            that `metrics` prints";
                self.error("unknown-metric", implementation.span, message, help);
            }
        }
        let public = role.exports.iter().filter(|_| role.is_public);
        let guarded = public.map(|it| (it.name.clone(), role.public_ranges(it)));
        let guarded = guarded.filter(|it| !it.1.contains(&Default::default()));
        let mut observes: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (exporter, export) in stateful::channels(self.spec, &role.observes) {
            observes.entry(exporter.slug.clone()).or_default().insert(export.name.clone());
        }
        if let Some(import) = role.observes.first().filter(|_| method.is_immutable()) {
            let message = format!(
                "`{}` has `user_data`, so it cannot be reconfigured for an `observe` import",
                role.slug
            );
            let help = "use scripts, Puppet or Ansible";
            self.error("mixed-implementation", import.span, message, help);
        }
        let paths = role.volumes.iter().map(|(key, it)| (key.clone(), it.path.clone()));
        let shared = role.volumes.iter().filter(|it| it.1.is_shared).map(|it| it.0.clone());
        let secrets = self.secrets.given_to(self.spec, role);
        let rotated = role.exports.iter().filter(|it| !it.rotate_every.is_empty());
        Some(RoleBlueprint {
            rotate_every: rotated.map(|it| (it.name.clone(), it.rotate_every.clone())).collect(),
            backup: role.backup.clone().map(|it| it.0),
            label: role.label.clone(),
            min: role.min,
            max: role.max,
            is_public: role.is_public,
            guarded: guarded.collect(),
            is_stable: role.is_stable,
            observes,
            sites: context.sites_of(role),
            spreads: role.spreads,
            placement: role.placement.clone(),
            renamed_from: role.renamed_from.clone(),
            rollout: role.rollout,
            implementation: implementation.slug.clone(),
            hosts: role.hosts.clone(),
            failover: role.failover.map(|(id, _)| self.spec[id].slug.clone()),
            policy: role.policy.clone(),
            role_config: Arc::new(RoleConfig {
                imports: imports.collect(),
                data: settings.data,
                secrets,
                service: settings.service,
                code: Code { puppet_environment, ..Code::default() },
                ..RoleConfig::default()
            }),
            build: self.share_build(Build {
                version: role.version.clone(),
                method,
                hooks: settings.hooks,
                http_check,
                packages: settings.packages,
                exports: role.exports.iter().map(|it| (it.name.clone(), it.channel)).collect(),
                volumes: paths.collect(),
                shared_volumes: shared.collect(),
                os: settings.os,
                needs: settings.needs,
                content: loaded.content,
                options,
            }),
        })
    }

    fn share_build(&mut self, build: Build) -> Arc<Build> {
        let last = self.builds.get(&build.content).filter(|it| ***it == build).cloned();
        last.unwrap_or_else(|| {
            let build = Arc::new(build);
            self.builds.insert(build.content.clone(), build.clone());
            build
        })
    }
}
