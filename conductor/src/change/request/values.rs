//! Handles the parameter values that an environment keeps, and seals the secret ones.

use std::sync::Arc;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::requirement::{Data, Env, Spec, Variable};
use ancor_compiler::secret;

use super::StageOptions;
use crate::change::ChangeError;
use crate::state::key_record::{self, KeyRecord};
use crate::state::{Context, Environment, Revision, SpecSource, secrets};
use crate::{Error, Result, random};

/// Returns the source of the latest spec. An unfinished removal has none, so it is skipped.
pub(super) fn deployed_source(environment: &Environment) -> Option<&SpecSource> {
    environment.active.iter().chain(&environment.committed).find_map(|it| it.spec_source.as_ref())
}

pub(crate) fn kept_values(environment: &Environment) -> Data {
    let tombstone = environment.header.tombstone.as_ref().map(|it| &it.values);
    deployed_source(environment).map(|it| &it.values).or(tombstone).cloned().unwrap_or_default()
}

/// Seals each secret that was given as plain text, and moves it to the kept values.
pub(super) async fn seal_values(
    context: &Context,
    environment: &Environment,
    unsealed: &Data,
    values: &mut Values,
    options: &StageOptions,
) -> Result<()> {
    let vault = secrets::vault_to_seal(context, environment).await?;
    let salt = if options.may_not_read_secrets { random::hex(1) } else { String::new() };
    for (name, text) in unsealed {
        let text = text.as_str().unwrap_or_default();
        values.given.remove(name);
        if values.kept.get(name).is_some_and(|it| it == text) {
            return Err(ChangeError::SecretWasVisible { name: name.clone() }.into());
        }
        let kept = values.kept.get(name).and_then(secret::reference);
        if kept.is_some() && options.may_not_read_secrets {
            return Err(ChangeError::SecretNeedsScope { name: name.clone() }.into());
        }
        if !kept.is_some_and(|it| vault.open(it).is_ok_and(|it| it == text)) {
            values.kept.insert(name.clone(), secret::marker(&vault.seal_with(text, &salt)?));
        }
    }
    Ok(())
}

/// Whether a plan file's secrets were sealed before a rekey. The header cannot tell that if the
/// environment had no secrets then, or did not exist.
pub(super) async fn has_replaced_key(
    context: &Context,
    environment: &Environment,
    planned: &Revision,
) -> Result<bool> {
    let sealed = key_record::sealed_texts(planned).map(String::from).collect::<Vec<_>>();
    if sealed.is_empty() || KeyRecord::load(context).await?.is_none() {
        return Ok(false);
    }
    let vault = secrets::vault_to_seal(context, environment).await?;
    Ok(sealed.iter().any(|it| vault.open(it).is_err()))
}

/// Returns a note for each changed default that has no effect, because a kept value overrides it.
pub(super) fn hidden_defaults(deployed: &SpecSource, spec: &Spec, values: &Values) -> Vec<String> {
    let is_kept = |name: &String| !values.given.contains_key(name);
    if deployed.text == spec.source().text() || !spec.values().keys().any(is_kept) {
        return Vec::new();
    }
    let before = arml::parameters(&Source::new(&deployed.name, deployed.text.as_str()));
    let note = |(parameter, _): (arml::Parameter, _)| {
        let (name, default) = (&parameter.name, parameter.default.as_ref()?);
        let kept = spec.values().get(name).filter(|it| is_kept(name) && *it != default)?;
        let is_new =
            !before.iter().any(|it| it.0.name == *name && it.0.default == parameter.default);
        is_new.then(|| {
            format!(
                "the default of `{name}` is now {default}, but it stays {kept}, which it was \
                 given earlier. To use the default, add --unset {name}"
            )
        })
    };
    arml::parameters(spec.source()).into_iter().filter_map(note).collect()
}

/// Copies the secrets of `spec_source` into its blueprint. The spec must be checked again, because
/// the blueprint cannot distinguish two parameters that had the same value.
pub(super) fn copy_secrets(blueprint: &mut Blueprint, spec_source: &SpecSource) -> Result<()> {
    let checked = spec_source.check();
    let spec = checked.spec.ok_or(Error::Invalid(checked.diagnostics))?;
    for role in spec.roles() {
        let Some(resolved) = blueprint.roles.get_mut(&role.slug) else { continue };
        let chosen = role.implementations.iter().filter(|it| it.slug == resolved.implementation);
        let variables = chosen.clone().flat_map(|it| it.settings.service.env.literals());
        let secrets = variables.filter(|it| !secret::references(it.1).is_empty());
        let secrets: Env =
            secrets.map(|(name, it)| (name.clone(), Variable::Literal(it.clone()))).collect();
        let mut data = role.data.clone();
        data.extend(chosen.flat_map(|it| it.settings.data.clone()));
        data.retain(|_, value| !secret::references(value).is_empty());
        let role_config = Arc::make_mut(&mut resolved.role_config);
        role_config.data.extend(data);
        role_config.service.env = secrets.over(role_config.service.env.clone());
        let channels = role_config.secrets.values_mut().flat_map(|it| it.values_mut());
        for (name, shared) in channels.flat_map(|it| &mut it.parameters) {
            if let Some(reference) = spec_source.values.get(name).and_then(secret::reference) {
                *shared = reference.into();
            }
        }
    }
    Ok(())
}
