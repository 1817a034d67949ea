//! Proposes `environment rollback`: an earlier spec, with the current secret parameters.

use std::fmt::Display;
use std::sync::Arc;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::requirement::{Env, Variable};
use ancor_compiler::secret;
use serde_json::Value;

use crate::change::ChangeError;
use crate::change::pipeline::Proposal;
use crate::state::{Context, Environment, SpecSource, history};
use crate::{Error, Result};

/// Restores an earlier secret only with `restore_secrets`, because that secret may have leaked.
pub(super) async fn propose_rollback(
    context: &Context,
    environment: &Environment,
    revision: Option<u64>,
    restore_secrets: bool,
) -> Result<Proposal> {
    let history::Spec { mut blueprint, mut spec_source } =
        history::spec_to_restore(context.store(), environment, revision).await?;
    let mut notes = Vec::new();
    if let Some(spec_source) = spec_source.as_mut().filter(|_| !restore_secrets) {
        let mut newest = history::newest_secrets(context.store(), &environment.name).await?;
        let secrets = spec_source.values.iter_mut().filter(|it| secret::reference(it.1).is_some());
        for (name, value) in secrets {
            if let Some(newer) = newest.remove(name).filter(|it| it != value) {
                *value = newer;
                notes.push(format!(
                    "the secret `{name}` keeps its latest value. To go back to the earlier one, \
                     add --restore-secrets"
                ));
            }
        }
        if !notes.is_empty() {
            copy_secrets(&mut blueprint, spec_source)?;
        }
    }
    let committed = environment.committed.as_ref().filter(|_| !restore_secrets);
    if let Some(path) = committed.and_then(|it| replaced_secret(&it.target.blueprint, &blueprint)) {
        return Err(ChangeError::RestoresParameterSecret { path }.into());
    }
    // An unfinished change has not yet replaced its secrets, and a new secret may be why it failed.
    let unfinished = environment.active.as_ref();
    if let Some(path) = unfinished.and_then(|it| replaced_secret(&it.target.blueprint, &blueprint))
    {
        notes.push(format!(
            "the secret at `{path}` goes back to the value that it had before the unfinished change"
        ));
    }
    let proposal = Proposal::from_revision(environment, None, Intent::Rollback);
    Ok(Proposal { blueprint, spec_source, notes, restore_secrets, ..proposal })
}

/// Returns a path in a role's data that has a secret in `latest` and another value in `earlier`. It
/// compares data, because the parameter may have been renamed or may not have been secret.
pub(crate) fn replaced_secret(latest: &Blueprint, earlier: &Blueprint) -> Option<String> {
    fn find(now: &Value, then: &Value) -> Option<String> {
        let below = |key: &dyn Display, now, then| Some(format!(".{key}{}", find(now, then)?));
        match now {
            _ if then.is_null() || now == then => None,
            _ if secret::reference(now).is_some() => Some(String::new()),
            Value::Object(it) => it.iter().find_map(|(key, it)| below(key, it, &then[key])),
            Value::Array(it) => {
                it.iter().enumerate().find_map(|(at, it)| below(&at, it, &then[at]))
            }
            _ => None,
        }
    }
    latest.roles.iter().find_map(|(name, role)| {
        let then = earlier.predecessor_of(name, role)?;
        let mut data = role.role_config.data.iter();
        let in_data = data.find_map(|(key, it)| {
            Some(format!("{name}.{key}{}", find(it, then.role_config.data.get(key)?)?))
        });
        in_data.or_else(|| {
            role.role_config.service.env.literals().find_map(|(key, it)| {
                let (_, old) = then.role_config.service.env.literals().find(|it| it.0 == key)?;
                Some(format!("{name}.env.{key}{}", find(it, old)?))
            })
        })
    })
}

/// Copies the secrets of `spec_source` into its blueprint. The spec must be checked again, because
/// the blueprint cannot distinguish two parameters that had the same value.
fn copy_secrets(blueprint: &mut Blueprint, spec_source: &SpecSource) -> Result<()> {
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
    }
    Ok(())
}
