//! Finds the key for secrets, and records every secret that an environment has had.

use std::collections::BTreeSet;
use std::sync::Arc;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::name::Digest;
use ancor_compiler::secret;
use ancor_store::Write;

use super::environment::SECRET;
use super::key_record::KeyRecord;
use super::{
    Context, Environment, Redactor, StateError, Vault, catalogue, history, keys, put, snapshot,
};
use crate::config::{Key, KeySource};
use crate::{Result, random};

/// The name of the secret from which the SSH keys of cloud instances are derived.
const SSH: &str = "@ssh";
/// The prefix of the secrets that are stored only so that they can be hidden in logs.
const GIVEN: &str = "@given:";

/// If the environment has secrets, the vault has the key, which is verified against one of them.
pub fn open_vault(context: &Context, environment: &Environment) -> Result<Vault> {
    let sample = environment.sealed_texts().next();
    let key = sample.map(|sealed| keys::that_opens(context, &environment.name, sealed));
    Ok(Vault { key: key.transpose()?, ..without_key(environment) })
}

/// Returns a vault that has the key even if the environment has no secrets yet.
pub async fn vault_to_seal(context: &Context, environment: &Environment) -> Result<Vault> {
    match open_vault(context, environment)? {
        vault if vault.key.is_some() => Ok(vault),
        vault => Ok(Vault { key: Some(key_to_seal(context, &environment.name).await?), ..vault }),
    }
}

pub async fn catalogue_vault(context: &Context) -> Result<Vault> {
    let key = Some(match context.catalogue().await?.sealed_texts().next() {
        Some(sealed) => keys::that_opens(context, catalogue::SPACE, sealed)?,
        None => key_to_seal(context, catalogue::SPACE).await?,
    });
    Ok(Vault { key, environment: catalogue::SPACE.into(), ..Vault::default() })
}

/// Returns the store's key. Unless `may_create` it, a missing key is an error even in an empty store.
pub(crate) async fn store_key(context: &Context, owner: &str, may_create: bool) -> Result<Key> {
    if !may_create && keys::all(context).is_empty() {
        return keys::configured(context, owner);
    }
    key_to_seal(context, owner).await
}

/// Creates a key only if the store has no secrets, because a new key could not open them.
async fn key_to_seal(context: &Context, owner: &str) -> Result<Key> {
    if let Some(record) = KeyRecord::load(context).await? {
        return record.key(context);
    }
    let loaded = snapshot::load_all(context).await?;
    let catalogue = context.catalogue().await?;
    let environments = loaded.readable.iter().map(|it| &it.environment);
    let samples = environments.map(|it| (it.name.as_str(), it.sealed_texts().next()));
    let samples = samples.chain([(catalogue::SPACE, catalogue.sealed_texts().next())]);
    let found =
        samples.filter_map(|(owner, sealed)| Some(keys::that_opens(context, owner, sealed?)));
    let path = keys::home_file(context);
    match found.max_by_key(Result::is_ok) {
        Some(key) => key,
        None if matches!(context.config.key, KeySource::Home) && !path.exists() => {
            loaded.refuse_unreadable()?;
            Key::create(&path)
        }
        None => keys::configured(context, owner),
    }
}

/// Returns the vault for a change to `blueprint`. With `force`, a teardown does not need the key.
pub async fn vault_for(
    context: &Context,
    environment: &Environment,
    blueprint: &Blueprint,
    is_dry_run: bool,
    force: bool,
) -> Result<Vault> {
    let sealed: BTreeSet<_> =
        blueprint.roles.values().flat_map(|it| it.role_config.secret_parameters()).collect();
    let has_credentials = blueprint.roles.values().any(|it| it.role_config.has_credentials());
    if sealed.is_empty() && (is_dry_run || !has_credentials) {
        return match open_vault(context, environment) {
            Err(_) if force && blueprint.roles.is_empty() => Ok(without_key(environment)),
            result => result,
        };
    }
    let vault = vault_to_seal(context, environment).await?;
    sealed.into_iter().try_for_each(|it| vault.open(it).map(drop))?;
    Ok(vault)
}

pub fn ssh_secret(context: &Context, environment: &Environment) -> Result<String> {
    let missing = || StateError::NoSshKeys { environment: environment.name.clone() };
    let sealed = environment.secrets.get(SSH).ok_or_else(missing)?;
    keys::that_opens(context, &environment.name, sealed)?.open(&environment.name, sealed)
}

/// Generates the SSH secret if the blueprint needs one. It is stored when the change begins.
pub async fn ensure_ssh_secret(
    context: &Context,
    environment: &mut Environment,
    blueprint: &Blueprint,
) -> Result<()> {
    let over_ssh = blueprint.roles.values().filter(|it| !it.build.method.is_immutable());
    let is_cloud = |site| context.config.is_cloud(site);
    if !environment.secrets.contains_key(SSH) && over_ssh.flat_map(|it| &it.sites).any(is_cloud) {
        let sealed = vault_to_seal(context, environment).await?.seal(&random::hex(4))?;
        Arc::make_mut(&mut environment.secrets).insert(SSH.into(), sealed);
    }
    Ok(())
}

/// Includes the secrets of earlier specs, because logs may still contain them.
pub async fn build_redactor(context: &Context, environment: &Environment) -> Result<Redactor> {
    let past = history::values(context.store(), &environment.name).await?;
    let sealed: BTreeSet<_> =
        past.iter().flat_map(secret::references).chain(environment.sealed_texts()).collect();
    let key =
        sealed.first().map(|it| keys::that_opens(context, &environment.name, it)).transpose()?;
    let vault = Vault { key, ..without_key(environment) };
    Ok(Redactor::of(&sealed.into_iter().map(|it| vault.open(it)).collect::<Result<Vec<_>>>()?))
}

fn without_key(environment: &Environment) -> Vault {
    let channels = environment.secrets.clone();
    Vault { key: None, environment: environment.name.clone(), channels }
}

/// Stores every secret that an instance may receive, so that it stays hidden in logs after its use.
pub fn keep_all_for_redaction(environment: &mut Environment) -> Result<Vec<Write>> {
    let kept: BTreeSet<_> = environment.secrets.values().map(String::as_str).collect();
    let new: BTreeSet<_> =
        environment.sealed_texts().filter(|it| !kept.contains(it)).map(String::from).collect();
    new.into_iter().map(|sealed| keep_for_redaction(environment, sealed)).collect()
}

pub fn keep_for_redaction(environment: &mut Environment, sealed: String) -> Result<Write> {
    let key = format!("{GIVEN}{}", Digest::of_parts([&sealed]));
    let write = put(SECRET, key.clone(), Some(&sealed));
    Arc::make_mut(&mut environment.secrets).insert(key, sealed);
    write
}

pub fn write_ssh_secret(environment: &Environment) -> Result<Option<Write>> {
    environment.secrets.get(SSH).map(|it| put(SECRET, SSH.into(), Some(it))).transpose()
}
