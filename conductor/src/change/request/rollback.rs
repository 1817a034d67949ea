//! Proposes `environment rollback`: an earlier spec, with the current secret parameters.

use std::fmt::Display;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::secret;
use serde_json::Value;

use super::values::copy_secrets;
use crate::Result;
use crate::change::ChangeError;
use crate::change::pipeline::Proposal;
use crate::change::rotated_secrets::is_retired;
use crate::state::{Context, Environment, history};

/// Restores an earlier secret only with `restore_secrets`, because that secret may have leaked. A
/// value that `secret rotate` has replaced is never restored.
pub(super) async fn propose_rollback(
    context: &Context,
    environment: &Environment,
    revision: Option<u64>,
    restore_secrets: bool,
) -> Result<Proposal> {
    let history::Spec { mut blueprint, mut spec_source } =
        history::spec_to_restore(context.store(), environment, revision).await?;
    let mut notes = Vec::new();
    if let Some(spec_source) = &mut spec_source {
        let mut newest = history::newest_secrets(context.store(), &environment.name).await?;
        let secrets = spec_source.values.iter_mut().filter(|it| secret::reference(it.1).is_some());
        for (name, value) in secrets {
            let was_rotated =
                secret::reference(value).is_some_and(|it| is_retired(environment, it));
            let newer = newest.remove(name).filter(|it| it != value);
            if let Some(newer) = newer.filter(|_| was_rotated || !restore_secrets) {
                *value = newer;
                let rest = match was_rotated {
                    true => ", because it has been rotated",
                    false => ". To go back to the earlier one, add --restore-secrets",
                };
                notes.push(format!("the secret `{name}` keeps its latest value{rest}"));
            }
        }
        if !notes.is_empty() {
            copy_secrets(&mut blueprint, spec_source)?;
        }
    }
    for (role, it) in &blueprint.roles {
        if it.role_config.secret_parameters().any(|it| is_retired(environment, it)) {
            return Err(ChangeError::RestoresRotatedSecret { role: role.clone() }.into());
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
