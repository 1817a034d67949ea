//! Stores the values that a rotation needs, and forgets the old ones once it has finished.
//!
//! A channel's secret always has its newest value under its plain reference. During a rotation, each
//! value in use is also under the reference with its version, such as `db/sql/password#0`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::credentials::Secrets;
use ancor_compiler::name::{ChannelName, RoleName};
use ancor_compiler::secret;
use ancor_compiler::target::{Purpose, Target};
use ancor_store::Write;
use jiff::Timestamp;

use crate::runtime::authority::{AUTHORITY_LIFETIME, Authority};
use crate::state::credentials::{
    AUTHORITY, Issued, authority_reference, key_of_certificates, key_of_sealed,
};
use crate::state::environment::{ISSUED, SECRET};
use crate::state::secrets::keep_for_redaction;
use crate::state::{Environment, Revision, Vault, put};
use crate::{Result, random};

/// The prefix of the keys that mark a parameter's value as rotated, so that no rollback restores it.
const RETIRED: &str = "@retired:";

/// Gives each version in `revision` a value. Call this before the change becomes the active change,
/// and after `channel_secrets::provide`.
pub(super) fn provide(
    environment: &mut Environment,
    vault: &Vault,
    revision: &Revision,
) -> Result<Vec<Write>> {
    let target = &revision.target;
    let mut values = rotated_values(environment, vault, target)?;
    let authority = target.blueprint.authority();
    if let Some(number) =
        authority.filter(|&it| !environment.secrets.contains_key(&authority_reference(it)))
    {
        values.insert(
            authority_reference(number),
            Authority::generate(vault, number, Timestamp::now())?,
        );
    }
    if target.purpose == Purpose::RotateSecrets {
        let new: BTreeSet<_> = parameter_values(revision).collect();
        let old = environment.revisions().flat_map(parameter_values).filter(|it| !new.contains(it));
        values.extend(old.map(|it| (retirement_of(it), it.into())));
    }
    values.retain(|key, sealed| environment.secrets.get(key) != Some(sealed));
    Arc::make_mut(&mut environment.secrets).extend(values.clone());
    values.into_iter().map(|(key, sealed)| put(SECRET, key, Some(&sealed))).collect()
}

fn rotated_values(
    environment: &Environment,
    vault: &Vault,
    target: &Target,
) -> Result<BTreeMap<String, String>> {
    let mut values = BTreeMap::new();
    for (owner, channel, secrets) in owned_secrets(target) {
        let old_name = target.renames.iter().find(|it| it.1 == owner).map_or(owner, |it| it.0);
        let earlier = environment.active.iter().chain(&environment.committed).flat_map(|it| {
            [owner, old_name].map(|role| it.target.blueprint.own_secrets(role, channel))
        });
        for name in &secrets.names {
            let reference = Secrets::reference(owner, channel, name);
            let versioned = |version: u64| format!("{reference}#{version}");
            let had = earlier.clone().flatten().find(|it| it.names.contains(name));
            let (had, wanted) = (had.map(|it| it.version_of(name)), secrets.version_of(name));
            // A rollback of an unfinished rotation returns to a value that is still stored.
            let mut value = environment.secrets.get(&versioned(wanted)).cloned();
            let newest = environment.secrets.get(&reference);
            if let Some((had, newest)) = had.filter(|&it| it != wanted).zip(newest) {
                let new = value.map_or_else(|| vault.seal(&random::hex(2)), Ok)?;
                let old = environment.secrets.get(&versioned(had)).unwrap_or(newest);
                values.extend([(versioned(had), old.clone()), (versioned(wanted), new.clone())]);
                value = Some(new);
            }
            values.extend(value.map(|it| (reference, it)));
        }
    }
    Ok(values)
}

/// Records when the credentials of `revision` were issued. `known` are the encrypted texts that the
/// environment had before the change, whose age may be unknown.
pub(super) fn record_issues(
    environment: &mut Environment,
    revision: &Revision,
    known: &BTreeSet<String>,
    certificate_lifetime: Duration,
) -> Result<Vec<Write>> {
    let at = Timestamp::now();
    let lasting =
        |lifetime: Option<Duration>| Issued { at, expires_at: lifetime.map(|it| at + it) };
    let stored = environment.secrets.iter().filter(|it| !known.contains(it.1));
    let mut new: BTreeMap<_, _> = BTreeMap::new();
    for (key, sealed) in stored {
        let lifetime = key.starts_with(AUTHORITY).then_some(AUTHORITY_LIFETIME);
        new.entry(key_of_sealed(sealed)).or_insert(lasting(lifetime));
    }
    let serials = revision.target.role_configs().filter_map(|it| Some(it.tls.as_ref()?.serial));
    new.extend(serials.map(|it| (key_of_certificates(it), lasting(Some(certificate_lifetime)))));
    new.retain(|key, _| !environment.issued.contains_key(key));
    Arc::make_mut(&mut environment.issued).extend(new.clone());
    new.into_iter().map(|(key, issued)| put(ISSUED, key, Some(&issued))).collect()
}

/// Deletes the values that `revision` has replaced. Call this before committing the change.
pub(super) fn forget_old_values(
    environment: &mut Environment,
    revision: &Revision,
) -> Result<Vec<Write>> {
    let target = &revision.target;
    let authority = target.blueprint.authority().map(authority_reference);
    let in_use: BTreeSet<_> = parameter_values(revision).map(retirement_of).collect();
    let is_old =
        |key: &String| key.contains('#') && Some(key) != authority.as_ref() || in_use.contains(key);
    let old = Vec::from_iter(
        Arc::make_mut(&mut environment.secrets).extract_if(.., |key, _| is_old(key)),
    );
    let mut batch = Vec::new();
    for (key, sealed) in old {
        // Logs may still contain an old password, but never an authority's key.
        if !key.starts_with(AUTHORITY) && !environment.secrets.values().any(|it| *it == sealed) {
            batch.push(keep_for_redaction(environment, sealed)?);
        }
        batch.push(Write::Delete { kind: SECRET, key });
    }

    let current = environment
        .secrets
        .iter()
        .filter(|it| !it.0.starts_with('@') || it.0.starts_with(AUTHORITY));
    let mut kept: BTreeSet<_> = current
        .map(|it| it.1.as_str())
        .chain(parameter_values(revision))
        .map(key_of_sealed)
        .collect();
    let serials =
        target.blueprint.roles.values().filter_map(|it| Some(it.role_config.tls.as_ref()?.serial));
    kept.extend(serials.map(key_of_certificates));
    let unused =
        Arc::make_mut(&mut environment.issued).extract_if(.., |key, _| !kept.contains(key));
    batch.extend(unused.map(|(key, _)| Write::Delete { kind: ISSUED, key }));
    Ok(batch)
}

/// Whether a finished `secret rotate` has replaced this value of a parameter.
pub(super) fn is_retired(environment: &Environment, reference: &str) -> bool {
    environment.secrets.contains_key(&retirement_of(reference))
        && environment.committed.iter().flat_map(parameter_values).all(|it| it != reference)
}

fn retirement_of(sealed: &str) -> String {
    format!("{RETIRED}{}", key_of_sealed(sealed))
}

fn parameter_values(revision: &Revision) -> impl Iterator<Item = &str> {
    revision.spec_source.iter().flat_map(|it| it.values.values()).filter_map(secret::reference)
}

/// The secrets of every export, once each, under the role that owns them.
fn owned_secrets(target: &Target) -> impl Iterator<Item = (&RoleName, &ChannelName, &Secrets)> {
    let configs = target.blueprint.roles.values().map(|it| &it.role_config);
    let all =
        configs.flat_map(|it| it.all_secrets()).map(|(_, channel, it)| (&it.owner, channel, it));
    let mut seen = BTreeSet::new();
    all.filter(move |it| seen.insert((it.0, it.1, &it.2.names)))
}
