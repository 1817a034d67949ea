//! From a spec to a blueprint: chooses each role's implementation and gathers its files.

mod choice;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::blueprint::{Blueprint, Build, GoalBlueprint, Handling, Link, RoleBlueprint, Wiring};
use crate::bundle::Bundle;
use crate::diagnostic::{Diagnostic, Span, suggest};
use crate::name::{Digest, SiteName};
use crate::requirement::{Implementation, Method, Role, Settings, Spec};
use crate::{arml, emit, puppet};

/// The files that a spec can refer to, read by the caller.
#[derive(Debug, Default)]
pub struct Sources {
    /// For each name in [`folders`]: its files, or why they could not be read.
    pub folders: BTreeMap<String, Result<Bundle, String>>,
    /// Every Puppet module.
    pub modules: Bundle,
    /// Whether a class that is not among them is taken on trust, as when a master holds it.
    pub trusts_classes: bool,
}

/// Where a spec is to run.
#[derive(Clone, Debug)]
pub struct Setting<'a> {
    /// For the roles that name no `sites`.
    pub default_site: SiteName,
    /// The sites that run scripts but not Puppet.
    pub script_sites: BTreeSet<SiteName>,
    /// What runs there now. Its roles keep their implementations while those fit.
    pub live: Option<&'a Blueprint>,
}

impl Setting<'_> {
    /// For commands that have no site.
    pub fn stateless() -> Self {
        Self { default_site: "default".into(), script_sites: BTreeSet::new(), live: None }
    }

    fn sites_of(&self, role: &Role) -> BTreeSet<SiteName> {
        if role.sites.is_empty() { [self.default_site.clone()].into() } else { role.sites.clone() }
    }

    /// One of a role's sites that cannot run an implementation.
    fn obstacle(&self, role: &Role, implementation: &Implementation) -> Option<SiteName> {
        let is_puppet = matches!(implementation.method, Method::Puppet { .. });
        self.sites_of(role).into_iter().find(|site| is_puppet && self.script_sites.contains(site))
    }

    /// Whether the spec could use Puppet here.
    pub fn may_use_puppet(&self, spec: &Spec) -> bool {
        spec.roles().iter().any(|role| {
            let mut runnable =
                role.implementations.iter().filter(|it| self.obstacle(role, it).is_none());
            runnable.any(|it| matches!(it.method, Method::Puppet { .. }))
        })
    }

    /// Whether every role can get an implementation, whatever the defaults of classes add.
    pub fn can_run(&self, spec: &Spec) -> bool {
        choice::choose(spec, self, &|it| it.settings.clone()).is_ok()
    }
}

#[derive(Debug)]
pub struct Resolved {
    pub blueprint: Blueprint,
    /// The bundles that the blueprint's builds name.
    pub bundles: BTreeMap<Digest, Bundle>,
    /// The classes that were taken on trust.
    pub trusted: BTreeSet<String>,
}

/// The `files` of every implementation, each with a place that names it.
pub fn folders(spec: &Spec) -> BTreeMap<&str, Span> {
    let implementations = spec.roles().iter().flat_map(|role| &role.implementations);
    let named = implementations.filter_map(|implementation| match &implementation.method {
        Method::Script { files } => Some((files.as_deref()?, implementation.span)),
        Method::Puppet { .. } => None,
    });
    named.collect()
}

pub fn resolve(
    spec: &Spec,
    sources: &Sources,
    setting: &Setting,
) -> Result<Resolved, Vec<Diagnostic>> {
    let all = spec.roles().iter().flat_map(|role| &role.implementations);
    let required = all.flat_map(|it| it.settings.requires.values()).flat_map(|(words, _)| words);
    let required: BTreeSet<_> = required.cloned().collect();
    // A class that is missing or broken is reported only if it is chosen.
    let settings = |it: &Implementation| {
        let Method::Puppet { class } = &it.method else { return it.settings.clone() };
        let mut defaults = class_defaults(&sources.modules, class).unwrap_or_default();
        // Their spans are in another file.
        defaults.requires.values_mut().for_each(|(_, span)| *span = it.span);
        let is_trusted =
            sources.trusts_classes && puppet::manifest_of(&sources.modules, class).is_none();
        if is_trusted && it.settings.provides.is_empty() {
            defaults.provides = required.clone();
        }
        it.settings.clone().over(defaults)
    };
    let chosen = choice::choose(spec, setting, &settings)?;
    let mut resolver = Resolver {
        spec,
        sources,
        errors: Vec::new(),
        bundles: BTreeMap::new(),
        folders: HashMap::new(),
        classes: HashMap::new(),
        modules: None,
        trusted: BTreeSet::new(),
    };
    for (name, span) in folders(spec) {
        resolver.add_folder(name, span);
    }
    let constraints = spec.constraints.iter().map(|(it, _)| it.clone()).collect();
    let mut blueprint = Blueprint { constraints, ..Blueprint::default() };
    for (role, implementation) in spec.roles().iter().zip(chosen) {
        if let Some(resolved) =
            resolver.role(role, implementation, settings(implementation).provides, setting)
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
    if !resolver.errors.is_empty() {
        return Err(resolver.errors);
    }
    Ok(Resolved { blueprint, bundles: resolver.bundles, trusted: resolver.trusted })
}

fn class_defaults(modules: &Bundle, class: &str) -> Result<Settings, Vec<Diagnostic>> {
    let path = puppet::manifest_of(modules, class).map(|it| puppet::defaults_path(&it));
    match path.as_ref().and_then(|path| Some((path, modules.get(path)?))) {
        Some((path, file)) => arml::class_defaults(path, &file.bytes),
        None => Ok(Settings::default()),
    }
}

/// What an implementation's files contribute to its build.
#[derive(Clone, Default)]
struct Material {
    files: Option<Digest>,
    content: Option<Digest>,
    defaults: Settings,
}

struct Resolver<'a> {
    spec: &'a Spec,
    sources: &'a Sources,
    errors: Vec<Diagnostic>,
    bundles: BTreeMap<Digest, Bundle>,
    folders: HashMap<&'a str, Material>,
    classes: HashMap<&'a str, Option<Material>>,
    modules: Option<Digest>,
    trusted: BTreeSet<String>,
}

impl<'a> Resolver<'a> {
    fn error(&mut self, code: &'static str, span: Span, message: String, help: String) {
        let mut error = Diagnostic::error(self.spec.source(), code, span, message);
        error.with_help(help);
        self.errors.push(error);
    }

    fn keep(&mut self, bundle: &Bundle) -> Digest {
        let digest = bundle.digest();
        self.bundles.insert(digest.clone(), bundle.clone());
        digest
    }

    fn add_folder(&mut self, name: &'a str, span: Span) {
        let bundle = match self.sources.folders.get(name) {
            Some(Ok(bundle)) => bundle,
            unread => {
                let cause = unread.and_then(|it| it.as_ref().err());
                let cause = cause.map_or("it was not read", String::as_str);
                let message = format!("cannot use the folder `{name}`: {cause}");
                let help = "`files` names a folder beside the spec, or in the role library";
                return self.error("missing-files", span, message, help.into());
            }
        };
        if let Err(error) = emit::check_templates(bundle) {
            let help = "a `.hbs` file is a handlebars template; write `\\{{` for a literal `{{`";
            self.error("bad-template", span, format!("in `{name}`, {error}"), help.into());
        }
        let digest = Some(self.keep(bundle));
        let material = Material { files: digest.clone(), content: digest, ..Material::default() };
        self.folders.insert(name, material);
    }

    fn class(&mut self, class: &str, span: Span) -> Option<Material> {
        let modules = &self.sources.modules;
        let content = match puppet::dependencies(modules, class) {
            Ok(files) => Some(files.digest()),
            Err(missing) if self.sources.trusts_classes => {
                self.trusted.insert(missing.class);
                None
            }
            Err(missing) => {
                self.report_missing(modules, missing, span);
                return None;
            }
        };
        let defaults = class_defaults(modules, class);
        let defaults = defaults.map_err(|errors| self.errors.extend(errors)).ok()?;
        if self.modules.is_none() {
            self.modules = Some(self.keep(modules));
        }
        Some(Material { files: self.modules.clone(), content, defaults })
    }

    fn report_missing(&mut self, modules: &Bundle, missing: puppet::Missing, span: Span) {
        let puppet::Missing { class, declared_in } = missing;
        let by = declared_in.map(|path| format!(", which {path} declares")).unwrap_or_default();
        let known = puppet::class_names(modules);
        let others = known.iter().map(String::as_str).filter(|known| *known != class);
        let help = format!(
            "{}\nClasses come from `modules/` beside the spec, the site's `module_path`, and the \
             role library.",
            suggest(&class, others)
        );
        self.error("missing-class", span, format!("there is no Puppet class `{class}`{by}"), help);
    }

    fn role(
        &mut self,
        role: &Role,
        implementation: &'a Implementation,
        provides: BTreeSet<String>,
        setting: &Setting,
    ) -> Option<RoleBlueprint> {
        let material = match &implementation.method {
            Method::Script { files: None } => Material::default(),
            Method::Script { files: Some(name) } => self.folders.get(name.as_str())?.clone(),
            Method::Puppet { class } => {
                if !self.classes.contains_key(class.as_str()) {
                    let material = self.class(class, implementation.span);
                    self.classes.insert(class, material);
                }
                self.classes.get(class.as_str())?.clone()?
            }
        };

        // A class's data is the weakest, then the role's, then the implementation's.
        let mut defaults = material.defaults;
        defaults.data.extend(role.data.clone());
        let Settings { hooks, timeouts, packages, stateful, data, requires, .. } =
            implementation.settings.clone().over(defaults);
        let imports = role.imports.iter().map(|import| {
            let exporter = &self.spec[import.role];
            let channels = import.channels.iter().map(|&id| exporter[id].name.clone()).collect();
            (exporter.slug.clone(), Link { channels, weak: import.weak })
        });
        let handling = Handling {
            files: material.files,
            timeouts,
            stateful: stateful.unwrap_or(false),
            provides,
            requires: requires.into_iter().map(|(role, (words, _))| (role, words)).collect(),
        };
        Some(RoleBlueprint {
            label: role.label.clone(),
            min: role.min,
            max: role.max,
            is_public: role.is_public,
            sites: setting.sites_of(role),
            renamed_from: role.renamed_from.clone(),
            rollout: role.rollout,
            implementation: implementation.slug.clone(),
            wiring: Arc::new(Wiring { imports: imports.collect(), data, ..Wiring::default() }),
            build: Arc::new(Build {
                version: role.version.clone(),
                method: implementation.method.clone(),
                hooks,
                packages,
                exports: role.exports.iter().map(|it| (it.name.clone(), it.channel)).collect(),
                content: material.content,
                handling,
            }),
        })
    }
}
