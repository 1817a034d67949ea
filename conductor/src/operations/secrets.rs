//! Finding the key, and making an environment's secrets.

use std::collections::BTreeSet;
use std::sync::Arc;

use ancor_compiler::blueprint::{Blueprint, Secrets};
use ancor_compiler::secret;
use ancor_compiler::target::Target;

use super::Conductor;
use crate::config::KeySource;
use crate::environment::{Environment, SECRET, put};
use crate::redactor::Redactor;
use crate::store::Write;
use crate::vault::{Key, Vault};
use crate::{Error, Result, catalogue, history, random};

const KEY_FILE: &str = "secret.key";
/// Among an environment's secrets, the one that its cloud instances' SSH keys follow from.
const SSH: &str = "@ssh";

impl Conductor {
    /// With the key if the environment has secrets, and after proving that it is the right one.
    pub(super) fn vault(&self, environment: &Environment) -> Result<Vault> {
        let key = environment.sealed().next().map(|it| self.key_to(&environment.name, it));
        Ok(Vault { key: key.transpose()?, ..locked(environment) })
    }

    /// With the key in any case.
    pub(super) async fn vault_to_seal(&self, environment: &Environment) -> Result<Vault> {
        match self.vault(environment)? {
            vault if vault.key.is_some() => Ok(vault),
            vault => Ok(Vault { key: Some(self.key_to_seal(&environment.name).await?), ..vault }),
        }
    }

    /// For the secret parameters of templates and requests.
    pub(super) async fn catalogue_vault(&self) -> Result<Vault> {
        let key = Some(self.key_to_seal(catalogue::SPACE).await?);
        Ok(Vault { key, environment: catalogue::SPACE.into(), ..Vault::default() })
    }

    /// One is made only for a store that has no secret.
    async fn key_to_seal(&self, needed_by: &str) -> Result<Key> {
        let (environments, catalogue) =
            (self.snapshots_at(&self.store.stamps().await?, None).await?, self.catalogue().await?);
        let samples = environments
            .readable
            .iter()
            .map(|it| (it.environment.name.as_str(), it.environment.sealed().next()));
        let samples = samples.chain([(catalogue::SPACE, catalogue.sealed().next())]);
        let keys = samples.filter_map(|(owner, sealed)| Some(self.key_to(owner, sealed?)));
        let path = self.home.join(KEY_FILE);
        match keys.max_by_key(Result::is_ok) {
            Some(key) => key,
            None if matches!(self.config.key, KeySource::Home) && !path.exists() => {
                environments.refuse_unreadable()?;
                Key::create(&path)
            }
            None => self.key(needed_by),
        }
    }

    fn key_to(&self, owner: &str, sealed: &str) -> Result<Key> {
        let key = self.key(owner)?;
        key.open(owner, sealed).map(|_| key)
    }

    fn key(&self, needed_by: &str) -> Result<Key> {
        let own = self.home.join(KEY_FILE);
        match &self.config.key {
            KeySource::Given(key) => Ok(key.clone()),
            KeySource::File(path) => Key::read(path),
            KeySource::Home if own.exists() => Key::read(&own),
            KeySource::Home => Err(Error::Refused(format!(
                "`{needed_by}` has secrets, and their key is not in {}. Put it there, or name it with \
                 `secrets: {{ key_file: }}` in ancor.yaml or with ANCOR_SECRET_KEY",
                own.display()
            ))),
        }
    }

    /// What a change to a blueprint needs. `force` lets one go on without the key if it only removes.
    pub(super) async fn vault_for(
        &self,
        environment: &Environment,
        blueprint: &Blueprint,
        is_dry: bool,
        force: bool,
    ) -> Result<Vault> {
        let data = blueprint.roles.values().flat_map(|it| it.wiring.data.values());
        let sealed: BTreeSet<_> = data.flat_map(secret::references).collect();
        if sealed.is_empty() && (is_dry || references(blueprint).is_empty()) {
            let may_lack = force && blueprint.roles.is_empty();
            return self
                .vault(environment)
                .or_else(|error| if may_lack { Ok(locked(environment)) } else { Err(error) });
        }
        let vault = self.vault_to_seal(environment).await?;
        sealed.into_iter().try_for_each(|it| vault.open(it).map(drop))?;
        Ok(vault)
    }

    pub(super) fn ssh_secret(&self, environment: &Environment) -> Result<String> {
        let sealed = environment
            .secrets
            .get(SSH)
            .ok_or_else(|| Error::Refused("the environment has no keys for SSH".into()))?;
        self.key(&environment.name)?.open(&environment.name, sealed)
    }

    /// Makes that secret if a blueprint needs it. It is stored when the change begins.
    pub(super) async fn provide_for_ssh(
        &self,
        environment: &mut Environment,
        blueprint: &Blueprint,
    ) -> Result<()> {
        let logged_in = blueprint.roles.values().filter(|it| !it.build.method.is_baked());
        let is_cloud = |site| self.config.sites.get(site).is_some_and(|it| it.is_cloud());
        if !environment.secrets.contains_key(SSH)
            && logged_in.flat_map(|it| &it.sites).any(is_cloud)
        {
            let sealed = self.vault_to_seal(environment).await?.seal(&random::hex(4)?)?;
            Arc::make_mut(&mut environment.secrets).insert(SSH.into(), sealed);
        }
        Ok(())
    }

    /// For logs, which may have the secrets of earlier specs too.
    pub(super) async fn redactor(&self, environment: &Environment) -> Result<Redactor> {
        let past = history::values(self.store(), &environment.name).await?;
        let sealed: BTreeSet<_> =
            past.iter().flat_map(secret::references).chain(environment.sealed()).collect();
        let key = sealed.first().map(|_| self.key(&environment.name)).transpose()?;
        let vault = Vault { key, ..locked(environment) };
        Ok(Redactor::of(&sealed.into_iter().map(|it| vault.open(it)).collect::<Result<Vec<_>>>()?))
    }
}

fn locked(environment: &Environment) -> Vault {
    Vault {
        key: None,
        environment: environment.name.clone(),
        channels: environment.secrets.clone(),
    }
}

fn references(blueprint: &Blueprint) -> BTreeSet<String> {
    let channels = blueprint.roles.values().flat_map(|it| it.wiring.secrets.values()).flatten();
    let of_channel = channels.flat_map(|(channel, it)| {
        it.names.iter().map(|name| Secrets::reference(&it.owner, channel, name))
    });
    of_channel.collect()
}

/// Gives every channel of a target the secrets that it lacks. A renamed role keeps its own.
pub(super) fn mint(
    environment: &mut Environment,
    vault: &mut Vault,
    target: &Target,
) -> Result<Vec<Write>> {
    let renamed = environment.secrets.iter().filter_map(|(reference, sealed)| {
        let (owner, rest) = reference.split_once('/')?;
        Some((format!("{}/{rest}", target.renames.get(owner)?), sealed.clone()))
    });
    let mut new: std::collections::BTreeMap<_, _> = renamed.collect();
    new.extend(environment.secrets.get(SSH).map(|sealed| (SSH.into(), sealed.clone())));
    for reference in references(&target.blueprint) {
        if !environment.secrets.contains_key(&reference) && !new.contains_key(&reference) {
            new.insert(reference, vault.seal(&random::hex(2)?)?);
        }
    }
    let batch = new
        .iter()
        .map(|(reference, sealed)| put(SECRET, reference.clone(), Some(sealed)))
        .collect();
    Arc::make_mut(&mut environment.secrets).extend(new);
    vault.channels = environment.secrets.clone();
    batch
}

/// Forgets what renamed roles had under their old names, so that a later role of such a name gets its own.
pub(super) fn forget_former(environment: &mut Environment, target: &Target) -> Vec<Write> {
    let Environment { secrets, model, .. } = environment;
    let is_former = |owner: &str| {
        target.former_names.values().any(|names| names.contains(owner))
            && !target.blueprint.roles.contains_key(owner)
            && model.volumes.values().all(|it| it.role.as_str() != owner)
    };
    let former = Arc::make_mut(secrets)
        .extract_if(.., |it, _| it.split_once('/').is_some_and(|it| is_former(it.0)));
    former.map(|(key, _)| Write::Delete { kind: SECRET, key }).collect()
}
