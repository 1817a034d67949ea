//! Resolves a spec for one environment, with that environment's parameters, site and role library.

use ancor_compiler::arml::Values;
use ancor_compiler::diagnostic::{Diagnostic, Severity, suggest};
use ancor_compiler::lower::Intent;
use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::Spec;
use ancor_compiler::resolve::{ResolveContext, Resolved};
use ancor_sites::settings::Site;

use super::values::{deployed_source, hidden_defaults, kept_values, seal_values};
use super::{StageOptions, images, unchanged_files};
use crate::change::ChangeError;
use crate::change::pipeline::{Proposal, is_same_system};
use crate::source::{CheckedFile, Library, ParameterValues, SpecFile};
use crate::state::{Context, Environment, SpecSource};
use crate::{Error, Result};

#[derive(Clone)]
pub struct Edit<'a> {
    pub file: &'a SpecFile,
    /// Parameter values, which are added to the values that the environment keeps.
    pub values: ParameterValues,
    /// The site for a new environment.
    pub site: Option<&'a str>,
    /// Accept a spec of another system.
    pub replace_spec: bool,
    /// Use this binary's role library, and not the one that the environment has kept.
    pub update_library: bool,
}

impl<'a> Edit<'a> {
    pub fn of(file: &'a SpecFile) -> Self {
        let values = ParameterValues::new();
        Self { file, values, site: None, replace_spec: false, update_library: false }
    }
}

pub(super) async fn propose_edit(
    context: &Context,
    environment: &Environment,
    edit: Edit<'_>,
    options: &StageOptions,
) -> Result<Proposal> {
    let (spec_source, kept) = (deployed_source(environment), kept_values(environment));
    let mut values = Values { kept, given: edit.values, allow_missing: false };
    let mut file = edit.file.check(&values)?;
    if !file.spec.unsealed().is_empty() {
        seal_values(context, environment, file.spec.unsealed(), &mut values, options).await?;
        file = edit.file.check(&values)?;
    }
    check_sites(context, &file.spec)?;

    // Prefer the committed revision, because a failed change's choices are not in service.
    let live = environment.committed.as_ref().or(environment.active.as_ref());
    let mut resolving =
        ResolveContext { live: live.map(|it| &it.target.blueprint), ..ResolveContext::stateless() };
    let sites = |are: fn(&Site) -> bool| {
        context.config.sites.values().filter(|it| are(it)).map(|it| it.name.clone()).collect()
    };
    resolving.script_only_sites = sites(|it| !it.runs_puppet());
    resolving.non_cloud_sites = sites(|it| !it.is_cloud());
    resolving.debian_only_sites = sites(Site::has_only_debian);
    resolving.puppet_master_sites = sites(|it| it.puppet.is_some());
    resolving.default_site = own_site(context, environment, &file.spec, &resolving, edit.site)?;

    let kept = spec_source.and_then(|it| it.library.as_ref());
    let kept = match kept.filter(|it| !edit.update_library && **it != context.library.0.digest()) {
        Some(digest) => Some(Library(environment.load_files(context.store(), digest).await?)),
        None => None,
    };
    let mut notes =
        spec_source.map(|it| hidden_defaults(it, &file.spec, &values)).unwrap_or_default();
    let mut resolved = resolve_spec(context, &file, &resolving, kept.as_ref(), &mut notes)?;
    notes.extend(images::pin(context, environment, &mut resolved.blueprint).await?);
    if let Some(deployed) = resolving.live {
        unchanged_files::keep_unchanged_content(context, environment, deployed, &mut resolved)
            .await?;
    }
    if !edit.replace_spec && !is_same_system(environment, &resolved.blueprint) {
        return Err(ChangeError::DifferentSystem { environment: environment.name.clone() }.into());
    }

    let library = kept.as_ref().unwrap_or(&context.library);
    let digest = file.uses_library(&resolved).then(|| library.0.digest());
    resolved.bundles.extend(digest.clone().map(|digest| (digest, library.0.clone())));
    let (source, values) = (file.spec.source(), file.spec.values().clone());
    let (name, text) = (source.name().into(), source.text().into());
    // External hosts alone must not decide where later roles run.
    let has_site = edit.site.is_some()
        || environment.latest().is_some_and(|it| it.site.is_some())
        || !resolved.blueprint.sites().is_empty();
    file.diagnostics.retain(|it| it.severity == Severity::Warning);
    Ok(Proposal {
        site: has_site.then_some(resolving.default_site),
        blueprint: resolved.blueprint,
        spec_source: Some(SpecSource { name, text, values, library: digest }),
        bundles: resolved.bundles,
        warnings: file.diagnostics,
        notes,
        ..Proposal::from_revision(environment, None, Intent::Apply)
    })
}

/// Resolves the spec. `kept` is the environment's role library, if it differs from this binary's.
fn resolve_spec(
    context: &Context,
    file: &CheckedFile,
    resolving: &ResolveContext,
    kept: Option<&Library>,
    notes: &mut Vec<String>,
) -> Result<Resolved> {
    let named =
        file.spec.roles().iter().flat_map(|role| &role.sites).filter(|it| !it.is_external());
    let mut module_path = Vec::new();
    for site in [&resolving.default_site].into_iter().chain(named) {
        for folder in &context.config.site(site.as_str())?.module_path {
            if !module_path.contains(folder) {
                module_path.push(folder.clone());
            }
        }
    }
    let current = file.resolve(resolving, Some(&module_path), &context.library);
    let Some(kept) = kept else { return current };
    let advice = "the environment keeps the role library that it has, and this ancor brings \
                  another. To adopt that, add --update-library";
    match (file.resolve(resolving, Some(&module_path), kept), current) {
        (Err(Error::Invalid(mut errors)), Ok(_)) => {
            errors.iter_mut().for_each(|error| _ = error.with_help(advice));
            Err(Error::Invalid(errors))
        }
        (Ok(kept), Ok(current)) => {
            let mut pairs = kept.blueprint.roles.values().zip(current.blueprint.roles.values());
            let differs =
                pairs.any(|(a, b)| (&a.build, &a.role_config) != (&b.build, &b.role_config));
            notes.extend(differs.then(|| advice.into()));
            Ok(kept)
        }
        (kept, _) => kept,
    }
}

pub(crate) fn check_sites(context: &Context, spec: &Spec) -> Result<()> {
    let unknown = spec.sites().iter().filter(|(site, _)| !context.config.sites.contains_key(*site));
    let errors = unknown.map(|(site, span)| {
        let message = format!("there is no site `{site}`");
        let mut error = Diagnostic::error(spec.source(), "unknown-site", *span, message);
        let help = suggest(site.as_str(), context.config.sites.keys().map(SiteName::as_str));
        error.with_help(format!("sites are declared in ancor.yaml; {help}"));
        error
    });
    let errors: Vec<_> = errors.collect();
    if errors.is_empty() { Ok(()) } else { Err(Error::Invalid(errors)) }
}

fn own_site(
    context: &Context,
    environment: &Environment,
    spec: &Spec,
    resolving: &ResolveContext,
    asked: Option<&str>,
) -> Result<SiteName> {
    let fixed = environment.latest().and_then(|it| it.site.as_ref()).map(SiteName::as_str);
    if let (Some(fixed), Some(asked)) = (fixed, asked)
        && fixed != asked
    {
        let (environment, site, requested) = (environment.name.clone(), fixed.into(), asked.into());
        return Err(ChangeError::SiteIsFixed { environment, site, requested }.into());
    }
    let former = environment.header.tombstone.as_ref().and_then(|it| it.site.as_ref());
    let default = former.or(context.config.default_site.as_ref()).map(SiteName::as_str);
    let fits_local =
        || ResolveContext { default_site: "local".into(), ..resolving.clone() }.can_run(spec);
    let fallback = || if fits_local() { "local" } else { "docker" };
    Ok(fixed.or(asked).or(default).unwrap_or_else(fallback).into())
}
