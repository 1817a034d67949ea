//! Checks a verified plan against its sites and its files before the first step.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{ChangeAction, Plan};
use ancor_compiler::requirement::Method;
use ancor_compiler::system::InFlight;
use ancor_compiler::target::{Placement, Target};
use ancor_compiler::{emit, secret};
use ancor_sites::layout::Layout;

use super::{Connections, Proposal};
use crate::change::ChangeError;
use crate::runtime::sites::layout_at;
use crate::state::{Context, Environment, snapshot};
use crate::{Error, Result};

pub(super) struct Preflight<'a> {
    pub context: &'a Context,
    pub environment: &'a Environment,
    pub connections: &'a Connections,
    pub target: &'a Target,
    pub plan: &'a Plan,
}

impl Preflight<'_> {
    /// Runs every check, and returns notes for the plan.
    pub async fn run(self, proposal: &Proposal) -> Result<Vec<String>> {
        for provider in self.connections.providers.values() {
            provider.check(self.target).await?;
        }
        self.check_quota().await?;
        self.check_templates(&proposal.bundles)?;
        self.check_variables()?;
        self.check_user_data()?;
        let unreachable = self.connections.unreachable.iter().map(|(site, why)| {
            format!("the site `{site}` does not answer, and this change has no step there: {why}")
        });
        let mut notes: Vec<_> = unreachable.collect();
        notes.extend(self.shared_hosts().await?);
        notes.extend(self.unenforced_settings().await);
        if proposal.intent == Intent::Apply && proposal.checks.is_none() {
            notes.extend(self.outdated_roles().await);
        }
        Ok(notes)
    }

    /// Renders each role's new templates once, so that a mistake fails the plan and not a step.
    fn check_templates(&self, bundles: &BTreeMap<Digest, Bundle>) -> Result<()> {
        let Self { environment, target, plan, .. } = *self;
        // The role library is among the bundles too, and may have templates that no role uses.
        let used: HashSet<_> = target.blueprint.files().collect();
        let mut files = used.into_iter().filter_map(|it| bundles.get(it)).flat_map(Bundle::iter);
        if !files.any(|(path, _)| path.ends_with(".hbs")) {
            return Ok(());
        }
        let (model, mut tried) = (environment.model.after(target, plan), HashSet::new());
        for instance in model.instances.values().filter(|it| tried.insert(&it.placement.role)) {
            let build = model.build_of(instance);
            if let Method::Script { files: Some(folder), templates } = &build.method
                && let Some(files) = build.options.files.as_ref().and_then(|it| bundles.get(it))
                && let Some(data) = emit::instance_data(&model, &environment.name, instance)
                && let files = (emit::Folder { files, templates: templates.as_ref() })
                && let Err(cause) = files.check_with(&secret::concealed(data))
            {
                let (role, folder) = (instance.placement.role.clone(), folder.to_string());
                return Err(ChangeError::InvalidTemplate { role, folder, cause }.into());
            }
        }
        Ok(())
    }

    fn check_variables(&self) -> Result<()> {
        let Self { environment, target, plan, .. } = *self;
        if target.blueprint.roles.values().all(|it| it.role_config.service.env.is_empty()) {
            return Ok(());
        }
        let (model, mut tried) = (environment.model.after(target, plan), HashSet::new());
        for it in target.instances.iter().filter(|it| tried.insert(&it.role)) {
            let env = &target.blueprint.roles[&it.role].role_config.service.env;
            if let Some(data) =
                emit::instance_data(&model, &environment.name, &model.instances[&it.id])
                && let Err(cause) = emit::check_env(env, &secret::concealed(data))
            {
                return Err(ChangeError::InvalidVariable { role: it.role.clone(), cause }.into());
            }
        }
        Ok(())
    }

    /// Returns a note for each `user` or limit that a site does not apply as written, for the
    /// instances that the plan starts.
    async fn unenforced_settings(&self) -> BTreeSet<String> {
        let Self { connections, target, plan, .. } = *self;
        let changed: HashSet<_> = plan.changes.iter().map(|it| &it.role).collect();
        let mut notes = BTreeSet::new();
        for it in target.instances.iter().filter(|it| changed.contains(&it.role)) {
            let (service, Placement { role, site, .. }) =
                (&target.blueprint.roles[&it.role].role_config.service, it);
            let has_settings = service.user.is_some() || !service.limits.is_empty();
            let Some(provider) = connections.providers.get(site).filter(|_| has_settings) else {
                continue;
            };
            let caveats = provider
                .service_caveats(it, &target.blueprint.roles[role].build, service)
                .await
                .into_iter();
            notes.extend(caveats.map(|caveat| format!("for `{role}`, the site `{site}` {caveat}")));
        }
        notes
    }

    /// Renders each role's `user_data` once for each site, and checks that it is not too large.
    fn check_user_data(&self) -> Result<()> {
        let Self { environment, connections, target, plan, .. } = *self;
        if !target.blueprint.roles.values().any(|it| it.build.method.is_immutable()) {
            return Ok(());
        }
        let (model, mut tried) = (environment.model.after(target, plan), HashSet::new());
        for instance in model.instances.values() {
            let placement = &instance.placement;
            if tried.insert((&placement.role, &placement.site))
                && let Method::UserData { template } = &model.build_of(instance).method
                && let Some(provider) = connections.providers.get(&placement.site)
                && let Some(data) = emit::instance_data(&model, &environment.name, instance)
            {
                let invalid = |cause: Error| ChangeError::InvalidUserData {
                    role: placement.role.clone(),
                    cause: cause.into(),
                };
                let data = secret::concealed(data);
                let text = emit::render_without_outputs("user_data", template, &data);
                let text = text.map_err(|it| invalid(it.into()))?;
                provider.check_user_data(placement, &text).map_err(|it| invalid(it.into()))?;
            }
        }
        Ok(())
    }

    async fn check_quota(&self) -> Result<()> {
        let Self { context, environment, connections, target, plan } = *self;
        let has_quota = |site| context.config.is_cloud(site) && target.networks.contains_key(site);
        let clouds: Vec<_> = connections.providers.iter().filter(|it| has_quota(it.0)).collect();
        if clouds.is_empty() {
            return Ok(());
        }
        // Build the model at its largest: it has the old and the new instances and firewall rules,
        // and every floating IP counts as allocated.
        let mut model = environment.model.clone();
        model.adopt(target);
        for (role, firewall) in &target.firewalls {
            let known = model.firewalls.entry(role.clone()).or_default();
            *known = InFlight { value: known.value.union(firewall), settled: false };
        }
        for (planned, floating_ip) in &mut model.floating_ips {
            floating_ip.address.get_or_insert(*planned);
        }
        for (site, provider) in clouds {
            provider.check_quota(&Layout::of(&model, target, site), plan).await?;
        }
        Ok(())
    }

    /// Returns a note for each role that keeps instances which its site would now create
    /// differently, for example from a newer image.
    async fn outdated_roles(&self) -> Vec<String> {
        let Self { environment, connections, target, .. } = *self;
        let mut notes = BTreeMap::new();
        // A `local` site has no images, and computing the layout of a large site takes time.
        let kind = |site| environment.latest()?.providers.get(site);
        let has_images = |site| kind(site).is_some_and(|it| it != "local");
        for (site, provider) in connections.providers.iter().filter(|it| has_images(it.0)) {
            let found = provider.outdated(&layout_at(environment, site)).await.unwrap_or_default();
            let found: BTreeMap<_, _> = found.iter().map(|it| (&it.subject, &it.detail)).collect();
            for Placement { id, name, role, .. } in &target.instances {
                if let Some(detail) = found.get(name)
                    && environment.model.instances.contains_key(id)
                {
                    let help =
                        format!("To renew its role, run `ancor instance replace_all {role}`");
                    notes.insert(role, format!("{name} stays, though {detail}. {help}"));
                }
            }
        }
        notes.into_values().collect()
    }

    /// Returns a note for each external member that the plan adds and another environment has.
    async fn shared_hosts(&self) -> Result<Vec<String>> {
        let Self { context, environment, plan, .. } = *self;
        let external = plan.changes.iter().filter(|it| it.site.is_external());
        let added = external.filter(|it| it.action == ChangeAction::Add).map(|it| &it.instance);
        let (added, mut notes) = (Vec::from_iter(added), Vec::new());
        if added.is_empty() {
            return Ok(notes);
        }
        let others = snapshot::load_all(context).await?;
        for other in others.readable.iter().filter(|it| it.environment.name != environment.name) {
            for name in added.iter().filter(|name| other.instance(name).is_some()) {
                notes.push(format!(
                    "{name} is also in `{}`, so a lookup of it that names no environment will fail",
                    other.environment.name
                ));
            }
        }
        Ok(notes)
    }
}
