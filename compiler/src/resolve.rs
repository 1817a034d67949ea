//! From a spec to a blueprint: chooses each role's implementation and gathers its files.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::blueprint::{Blueprint, Build, GoalBlueprint, Handling, Link, RoleBlueprint, Wiring};
use crate::bundle::Bundle;
use crate::diagnostic::{Diagnostic, Span, suggest};
use crate::name::Digest;
use crate::requirement::{Implementation, Method, Role, Settings, Spec};
use crate::{arml, emit, puppet};

/// The files that a spec can refer to, read by the caller.
#[derive(Debug, Default)]
pub struct Sources {
    /// For each name in [`folders`]: its files, or why they could not be read.
    pub folders: BTreeMap<String, Result<Bundle, String>>,
    /// Every Puppet module. With `None` classes are taken on trust, as when a master holds them.
    pub modules: Option<Bundle>,
}

/// What the site can run.
#[derive(Clone, Copy, Debug)]
pub struct Abilities<'a> {
    pub site: &'a str,
    pub puppet: bool,
}

impl Abilities<'_> {
    /// For commands that have no site.
    pub const ANYWHERE: Self = Self { site: "", puppet: true };
}

#[derive(Debug)]
pub struct Resolved {
    pub blueprint: Blueprint,
    /// The bundles that the blueprint's builds name.
    pub bundles: BTreeMap<Digest, Bundle>,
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

/// The first of a role's implementations that a site can run.
pub fn choose<'r>(role: &'r Role, abilities: Abilities) -> Option<&'r Implementation> {
    let runs =
        |it: &&Implementation| abilities.puppet || matches!(it.method, Method::Script { .. });
    role.implementations.iter().find(runs)
}

pub fn resolve(
    spec: &Spec,
    sources: &Sources,
    abilities: Abilities,
) -> Result<Resolved, Vec<Diagnostic>> {
    let mut resolver = Resolver {
        spec,
        sources,
        errors: Vec::new(),
        bundles: BTreeMap::new(),
        folders: HashMap::new(),
        classes: HashMap::new(),
        modules: None,
    };
    for (name, span) in folders(spec) {
        resolver.add_folder(name, span);
    }
    let mut blueprint = Blueprint::default();
    for role in spec.roles() {
        if let Some(resolved) = resolver.role(role, abilities) {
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
    Ok(Resolved { blueprint, bundles: resolver.bundles })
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
        let Some(modules) = &self.sources.modules else { return Some(Material::default()) };
        let content = match puppet::dependencies(modules, class) {
            Ok(files) => Some(files.digest()),
            Err(missing) => {
                self.report_missing(modules, missing, span);
                return None;
            }
        };
        let path = puppet::defaults_path(&puppet::manifest_of(modules, class)?);
        let defaults = match modules.get(&path) {
            Some(file) => arml::class_defaults(&path, &file.bytes),
            None => Ok(Settings::default()),
        };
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

    fn role(&mut self, role: &'a Role, abilities: Abilities) -> Option<RoleBlueprint> {
        let Some(implementation) = choose(role, abilities) else {
            let message = format!("the site `{}` cannot run `{}`", abilities.site, role.slug);
            let help = "it runs scripts but not Puppet: add an implementation with `run`, or \
                        deploy to a new environment with `--site docker`";
            self.error("no-implementation", role.span, message, help.into());
            return None;
        };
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
        let Settings { hooks, timeouts, packages, stateful, data } =
            implementation.settings.clone().over(defaults);
        let imports = role.imports.iter().map(|import| {
            let exporter = &self.spec[import.role];
            let channels = import.channels.iter().map(|&id| exporter[id].name.clone()).collect();
            (exporter.slug.clone(), Link { channels, weak: import.weak })
        });
        let stateful = stateful.unwrap_or(false);
        Some(RoleBlueprint {
            label: role.label.clone(),
            min: role.min,
            max: role.max,
            is_public: role.is_public,
            implementation: implementation.slug.clone(),
            wiring: Arc::new(Wiring { imports: imports.collect(), data }),
            build: Arc::new(Build {
                version: role.version.clone(),
                method: implementation.method.clone(),
                hooks,
                packages,
                exports: role.exports.iter().map(|it| (it.name.clone(), it.channel)).collect(),
                content: material.content,
                handling: Handling { files: material.files, timeouts, stateful },
            }),
        })
    }
}
