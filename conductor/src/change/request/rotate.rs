//! Proposes `secret rotate`: the same spec and instances, with new credentials.

use ancor_compiler::arml::{self, Values};
use ancor_compiler::credentials::{Rotation, Secrets};
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::Intent;
use ancor_compiler::requirement::Data;

use super::StageOptions;
use super::values::{copy_secrets, seal_values};
use crate::change::ChangeError;
use crate::change::pipeline::{Proposal, base_revision};
use crate::source::ParameterValues;
use crate::state::credentials::{Credential, CredentialKind};
use crate::state::{Context, Environment};
use crate::{Error, Result};

/// The credentials to replace.
#[derive(Clone, Debug, Default)]
pub struct SecretSelection {
    /// Names from `secret list`.
    pub names: Vec<String>,
    /// Every secret that ancor has generated for a channel.
    pub all: bool,
    /// The certificate authority, and with it every certificate.
    pub ca: bool,
    /// The new value of each parameter among `names`.
    pub values: ParameterValues,
}

pub(super) async fn propose(
    context: &Context,
    environment: &Environment,
    selection: SecretSelection,
    options: &StageOptions,
) -> Result<Proposal> {
    let base = base_revision(environment)?;
    let (credentials, mut rotation, mut given) =
        (environment.credentials(), Rotation::default(), Data::new());
    for it in select(environment, &credentials, &selection)? {
        if it.kind == CredentialKind::Parameter {
            let value = selection.values.get(&it.name).filter(|it| !it.is_null());
            let value =
                value.ok_or_else(|| ChangeError::RotationNeedsValue { name: it.name.clone() })?;
            given.insert(it.name.clone(), value.clone());
        // Repeating a rotation that failed finishes it, and does not begin another.
        } else if !it.is_rotating {
            rotation.secrets.extend(it.rotation.secrets.clone());
            rotation.certificates.extend(it.rotation.certificates.clone());
            rotation.authority |= it.rotation.authority;
        }
    }
    if given.is_empty() && !selection.values.is_empty() {
        return Err(ChangeError::RotationTakesNoValue.into());
    }
    let mut proposal =
        Proposal::from_revision(environment, Some(base), Intent::RotateSecrets(rotation));
    let unused = selection.values.keys().filter(|it| !given.contains_key(*it));
    proposal.notes.extend(
        unused.map(|it| {
            format!("the value of `{it}` is not used, since the command does not name it")
        }),
    );
    if !given.is_empty() {
        give_values(context, environment, &mut proposal, given, options).await?;
    }
    Ok(proposal)
}

fn select<'a>(
    environment: &Environment,
    credentials: &'a [Credential],
    selection: &SecretSelection,
) -> Result<Vec<&'a Credential>> {
    let of_kind = |kind| Vec::from_iter(credentials.iter().filter(|it| it.kind == kind));
    let mut chosen = Vec::new();
    for name in &selection.names {
        let own_name = masters_name(environment, name);
        let found =
            credentials.iter().find(|it| it.name == *name || Some(&it.name) == own_name.as_ref());
        let known = credentials.iter().map(|it| it.name.as_str());
        chosen.push(found.ok_or_else(|| Error::unknown("secret", name, known))?);
    }
    if selection.all {
        chosen.extend(of_kind(CredentialKind::Secret));
    }
    if selection.ca {
        chosen.push(of_kind(CredentialKind::Authority).pop().ok_or(ChangeError::NoAuthority)?);
    }
    if chosen.is_empty() { Err(ChangeError::NothingToRotate.into()) } else { Ok(chosen) }
}

/// A replica's secret is its master's, and is listed under the master's name.
fn masters_name(environment: &Environment, name: &str) -> Option<String> {
    let [role, channel, secret] = Vec::from_iter(name.split('.'))[..] else { return None };
    let blueprint = &environment.latest()?.target.blueprint;
    let Secrets { owner, .. } = blueprint.own_secrets(&role.into(), &channel.into())?;
    Some(format!("{owner}.{channel}.{secret}"))
}

async fn give_values(
    context: &Context,
    environment: &Environment,
    proposal: &mut Proposal,
    given: Data,
    options: &StageOptions,
) -> Result<()> {
    let Some(source) = &mut proposal.spec_source else { return Ok(()) };
    let names = Vec::from_iter(given.keys().cloned());
    let mut values = Values { kept: source.values.clone(), given, allow_missing: false };
    let checked = arml::check(&Source::new(&source.name, source.text.as_str()), &values);
    let spec = checked.spec.ok_or(Error::Invalid(checked.diagnostics))?;
    seal_values(context, environment, spec.unsealed(), &mut values, options).await?;
    let deployed =
        environment.committed.iter().flat_map(|it| &it.spec_source).flat_map(|it| &it.values);
    for name in names {
        let others = values.kept.iter().filter(|it| *it.0 != name).chain(deployed.clone());
        if others.map(|it| it.1).any(|it| *it == values.kept[&name]) {
            return Err(ChangeError::RotationKeepsValue { name }.into());
        }
    }
    source.values = values.kept;
    copy_secrets(&mut proposal.blueprint, source)
}
