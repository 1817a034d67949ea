//! Builds one role's blueprint from the role and its chosen implementation.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{ResolveContext, Resolver};
use crate::blueprint::{Build, Link, RoleBlueprint, RoleConfig, RoleOptions};
use crate::policy::Tracking;
use crate::requirement::{Hook, Implementation, Method, Role, Settings};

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
        let Settings {
            mut hooks,
            timeouts,
            packages,
            stateful,
            mut data,
            requires,
            os,
            needs,
            pass_env,
            ..
        } = implementation.settings.clone().over(defaults);
        // An external host's class goes in its data, so that changing it does not replace the
        // member.
        if let Method::External { class } = &mut method {
            data.extend(class.take().map(|class| ("classes".into(), vec![class].into())));
        }
        let imports = role.imports.iter().map(|import| {
            let exporter = &self.spec[import.role];
            let channels = import.channels.iter().map(|&id| exporter[id].name.clone()).collect();
            (exporter.slug.clone(), Link { channels, weak: import.weak })
        });
        let options = RoleOptions {
            files: loaded.files,
            timeouts,
            stateful: stateful.unwrap_or(false),
            provides,
            requires: requires.into_iter().map(|(role, (words, _))| (role, words)).collect(),
            sizes: role.volumes.iter().map(|(key, it)| (key.clone(), it.size)).collect(),
            metrics: hooks.remove(&Hook::Metrics),
            pass_env,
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
                self.error("unknown-metric", implementation.span, message, help.into());
            }
        }
        let guarded = role
            .exports
            .iter()
            .filter(|_| role.is_public)
            .map(|it| (it.name.clone(), role.public_ranges(it)));
        let guarded = guarded.filter(|it| !it.1.contains(&Default::default()));
        let mut observes: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for import in &role.observes {
            let exporter = &self.spec[import.role];
            observes
                .entry(exporter.slug.clone())
                .or_default()
                .extend(import.channels.iter().map(|&id| exporter[id].name.clone()));
        }
        if let Some(import) = role.observes.first().filter(|_| method.is_immutable()) {
            let message = format!(
                "`{}` has `user_data`, so it cannot be reconfigured for an `observe` import",
                role.slug
            );
            self.error(
                "mixed-implementation",
                import.span,
                message,
                "use scripts, Puppet or Ansible".into(),
            );
        }
        let secrets = self.secrets.given_to(self.spec, role);
        Some(RoleBlueprint {
            label: role.label.clone(),
            min: role.min,
            max: role.max,
            is_public: role.is_public,
            guarded: guarded.collect(),
            is_stable: role.is_stable,
            observes,
            sites: context.sites_of(role),
            spreads: role.spreads,
            renamed_from: role.renamed_from.clone(),
            rollout: role.rollout,
            implementation: implementation.slug.clone(),
            hosts: role.hosts.clone(),
            failover: role.failover.map(|(id, _)| self.spec[id].slug.clone()),
            policy: role.policy.clone(),
            role_config: Arc::new(RoleConfig {
                imports: imports.collect(),
                data,
                secrets,
                ..RoleConfig::default()
            }),
            build: self.share_build(Build {
                version: role.version.clone(),
                method,
                hooks,
                packages,
                exports: role.exports.iter().map(|it| (it.name.clone(), it.channel)).collect(),
                volumes: role
                    .volumes
                    .iter()
                    .map(|(key, it)| (key.clone(), it.path.clone()))
                    .collect(),
                os,
                needs,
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
