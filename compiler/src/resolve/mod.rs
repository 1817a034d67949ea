//! Turns a spec into a blueprint, by choosing each role's implementation and collecting its files.

mod backup;
mod choice;
mod context;
mod defaults;
mod env_file;
mod files;
mod image;
mod immutable;
mod role;
mod secrets;
mod service;
mod stateful;
mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

pub use self::context::ResolveContext;
use self::defaults::Defaults;
use self::files::LoadedFiles;
use self::secrets::ChannelSecrets;
use crate::blueprint::{Blueprint, Build, GoalBlueprint};
use crate::bundle::Bundle;
use crate::diagnostic::{Diagnostic, Span};
use crate::name::{Digest, RoleName};
use crate::puppet;
use crate::requirement::{Implementation, Method, Spec};

pub const ENV_FILE: &str = "env";
pub const MOUNTED: &str = "mounted";

/// The files that a spec can refer to. The caller reads them, since the compiler does no I/O.
#[derive(Debug, Default)]
pub struct Sources {
    /// For each name in [`folders`], the folder's files or the reason why they could not be read.
    pub folders: BTreeMap<String, Result<Bundle, String>>,
    /// The same for each name in [`playbooks`], with the files that belong to that playbook.
    pub playbooks: BTreeMap<String, Result<Bundle, String>>,
    /// The same for each name in [`env_files`], with that file alone, under the name [`ENV_FILE`].
    pub env_files: BTreeMap<String, Result<Bundle, String>>,
    /// The same for each name in [`mounts`], with that file or folder under the name [`MOUNTED`].
    pub mounts: BTreeMap<String, Result<Bundle, String>>,
    pub modules: Bundle,
    /// Whether to assume that a class missing from `modules` exists, for example on a master.
    pub trusts_classes: bool,
}

#[derive(Debug)]
pub struct Resolved {
    pub blueprint: Blueprint,
    /// The bundles that the blueprint's builds refer to.
    pub bundles: BTreeMap<Digest, Bundle>,
    /// The classes that were not found, but are assumed to exist (see `Sources::trusts_classes`).
    pub trusted: BTreeSet<String>,
    /// Advice that depends on the chosen implementations, which the checker does not know.
    pub advice: Vec<Diagnostic>,
}

/// Lists the `playbook` of every implementation.
pub fn playbooks(spec: &Spec) -> BTreeSet<&str> {
    let named = spec.implementations().filter_map(|it| match &it.method {
        Method::Ansible { playbook } => Some(playbook.as_str()),
        _ => None,
    });
    named.collect()
}

/// Lists the `env_file` of every implementation.
pub fn env_files(spec: &Spec) -> BTreeSet<&str> {
    spec.implementations()
        .filter_map(|it| Some(it.settings.env_file.as_ref()?.0.as_str()))
        .collect()
}

/// Lists the files and folders in the `mounts` of every implementation.
pub fn mounts(spec: &Spec) -> BTreeSet<&str> {
    let containers = spec.implementations().filter_map(|it| it.method.container());
    containers.flat_map(|it| it.mounts.values().map(String::as_str)).collect()
}

/// Lists the `files` folder of every implementation, each with a span that names it.
pub fn folders(spec: &Spec) -> BTreeMap<&str, Span> {
    let named = spec.implementations().filter_map(|implementation| match &implementation.method {
        Method::Script { files, .. } => Some((files.as_deref()?, implementation.span)),
        _ => None,
    });
    named.collect()
}

pub fn resolve(
    spec: &Spec,
    sources: &Sources,
    context: &ResolveContext,
) -> Result<Resolved, Vec<Diagnostic>> {
    let requires = spec.implementations().flat_map(|it| it.settings.requires.values());
    let required: BTreeSet<_> = requires.flat_map(|(words, _)| words).cloned().collect();
    let on_master = spec.roles().iter().filter(|role| context.has_master(role));
    let on_master = on_master.flat_map(|role| &role.implementations);
    let on_master: BTreeSet<_> = on_master.filter_map(|it| it.method.class()).collect();
    let shipped_defaults = defaults::read_all(spec, sources);
    let trusted_classes: BTreeSet<_> = (shipped_defaults.keys().filter_map(|it| it.class()))
        .filter(|class| sources.trusts_classes || on_master.contains(class))
        .filter(|class| puppet::manifest_of(&sources.modules, class).is_none())
        .collect();
    // A missing or broken class is reported later, and only if its implementation is chosen.
    let settings = |it: &Implementation| {
        let Some(Ok(mut defaults)) = shipped_defaults.get(&it.method).cloned() else {
            return it.settings.clone();
        };
        // These spans are in the defaults file, but errors must point into the spec.
        defaults.requires.values_mut().for_each(|(_, span)| *span = it.span);
        // A class that cannot be inspected is assumed to provide whatever any role requires.
        let is_trusted = it.method.class().is_some_and(|class| trusted_classes.contains(class));
        if is_trusted && it.settings.provides.is_empty() {
            defaults.provides = required.clone();
        }
        it.settings.clone().over(defaults)
    };
    let chosen = choice::choose(spec, context, &settings)?;
    let chosen_settings: Vec<_> = chosen.iter().map(|it| settings(it)).collect();
    let mut resolver = Resolver {
        spec,
        sources,
        shipped_defaults: &shipped_defaults,
        secrets: ChannelSecrets::of(spec, &chosen_settings),
        errors: Vec::new(),
        bundles: BTreeMap::new(),
        folders: HashMap::default(),
        loaded: BTreeMap::new(),
        builds: HashMap::default(),
        modules: None,
        trusted: BTreeSet::new(),
    };
    for (name, span) in folders(spec) {
        resolver.add_folder(name, span);
    }
    let mut checked = BTreeSet::new();
    for role in spec.roles() {
        for it in &role.implementations {
            resolver.errors.extend(secrets::check_channels(spec, role, it));
            if let Method::Script { files: Some(name), templates } = &it.method
                && checked.insert((name, templates))
            {
                resolver.check_templates(name, it);
            }
        }
    }
    let constraints = spec.constraints.iter().map(|(it, _)| it.clone()).collect();
    let jobs = spec.jobs.iter().map(|(name, it)| (name.clone(), it.0.clone())).collect();
    let mut blueprint = Blueprint { constraints, jobs, ..Blueprint::default() };
    for ((role, implementation), settings) in spec.roles().iter().zip(chosen).zip(chosen_settings) {
        resolver.errors.extend(secrets::check_public_channels(spec, role, &settings));
        resolver.errors.extend(tls::check_support(spec, role, &settings));
        if let Some(resolved) =
            resolver.role_blueprint(role, implementation, settings.provides, context)
        {
            blueprint.roles.insert(role.slug.clone(), resolved);
        }
    }
    for goal in spec.goals() {
        let roles = goal.roles.iter().map(|&id| spec[id].slug.clone()).collect();
        blueprint
            .goals
            .insert(goal.slug.clone(), GoalBlueprint { label: goal.label.clone(), roles });
    }
    let has_trusted_class = |role: &RoleName| {
        blueprint.roles[role].build.method.class().is_some_and(|it| resolver.trusted.contains(it))
    };
    resolver.errors.extend(stateful::check_failovers(spec, &blueprint, has_trusted_class));
    resolver.check_backups_and_jobs(&blueprint);
    resolver.errors.extend(immutable::check_cycles(spec, &blueprint));
    resolver.errors.extend(tls::add_certificates(spec, &mut blueprint));
    if !resolver.errors.is_empty() {
        return Err(resolver.errors);
    }
    secrets::list_shared_parameters(spec, &mut blueprint);
    context.live.into_iter().for_each(|live| blueprint.keep_code_of(live));
    let mut advice = stateful::advise(spec, &blueprint);
    advice.extend(secrets::advise_on_rotation(spec, &blueprint));
    advice.extend(backup::advise(spec, &blueprint));
    Ok(Resolved { blueprint, bundles: resolver.bundles, trusted: resolver.trusted, advice })
}

struct Resolver<'a> {
    spec: &'a Spec,
    sources: &'a Sources,
    shipped_defaults: &'a Defaults<'a>,
    secrets: ChannelSecrets<'a>,
    errors: Vec<Diagnostic>,
    bundles: BTreeMap<Digest, Bundle>,
    folders: HashMap<&'a str, LoadedFiles>,
    /// The files of each method that has been loaded, or `None` if loading failed.
    loaded: BTreeMap<&'a Method, Option<LoadedFiles>>,
    /// The most recent build for each content digest, so that roles with equal builds share one.
    builds: HashMap<Option<Digest>, Arc<Build>>,
    modules: Option<Digest>,
    trusted: BTreeSet<String>,
}

impl Resolver<'_> {
    fn error(&mut self, code: &'static str, span: Span, message: String, help: &str) {
        self.errors.push(self.spec.error(code, span, message).and_help(help));
    }
}
