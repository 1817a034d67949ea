//! Proposes to load backups, into a running environment or into one that is deployed again for that.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::Digest;
use ancor_compiler::target::Purpose;
use ancor_sites::files;

use super::StageOptions;
use crate::change::ChangeError;
use crate::change::pipeline::{Proposal, Repairs, base_revision};
use crate::runtime::repository::{self, Backup, Inventory};
use crate::state::record::FILES;
use crate::state::state_file::StateFile;
use crate::state::{Context, Environment, Revision, secrets};
use crate::{Error, Result};

pub(super) async fn propose(
    context: &Context,
    environment: &Environment,
    ids: &[String],
    options: &StageOptions,
) -> Result<Proposal> {
    let inventory =
        repository::inventory(context).await?.limited_to(options.only_environment.as_deref());
    let backups = ids.iter().map(|id| inventory.find(id)).collect::<Result<Vec<_>>>()?;
    let (newest, mut roles) = (
        *backups.iter().max_by_key(|it| it.created_at).ok_or(ChangeError::NoBackups)?,
        BTreeSet::new(),
    );
    if let Some(it) = backups.iter().find(|it| !roles.insert(&it.role)) {
        return Err(ChangeError::SeveralBackups { role: it.role.clone() }.into());
    }
    let mut proposal = match environment.latest() {
        Some(unfinished) if unfinished.target.purpose == Purpose::Restore => {
            Proposal::from_revision(environment, Some(unfinished), Intent::Resume)
        }
        Some(_) => {
            let unfinished =
                |_| ChangeError::RestoreDuringChange { environment: environment.name.clone() };
            let base = base_revision(environment).map_err(unfinished)?;
            Proposal::from_revision(environment, Some(base), Intent::Resume)
        }
        // Another environment must not get this one's parameters, such as the key of a payment service.
        None if newest.environment != environment.name => {
            let (environment, source_environment) =
                (environment.name.clone(), newest.environment.clone());
            return Err(ChangeError::RestoreIntoNothing { environment, source_environment }.into());
        }
        None => {
            let mut proposal = Deployment::in_backups(context, &inventory, newest)
                .await?
                .into_proposal(environment);
            proposal.notes.push(format!(
                "{} is deployed again, from the spec in its backups",
                environment.name
            ));
            proposal
        }
    };
    // A role may have been renamed since its backup.
    let former = environment.latest().map(|it| &it.target.former_names);
    let contents = backups.iter().map(|backup| {
        let mut contents = backup.contents();
        let renamed = former.into_iter().flatten().find(|it| it.1.contains(&backup.role));
        if let Some((now, _)) =
            renamed.filter(|_| !proposal.blueprint.roles.contains_key(&backup.role))
        {
            contents.role = now.clone();
        }
        contents
    });
    proposal.intent = Intent::Restore(contents.collect());
    for Backup { id, environment, role, created_at, .. } in backups {
        proposal
            .notes
            .push(format!("{id} has the data that {role} of {environment} had at {created_at:.0}"));
    }
    Ok(Proposal {
        repairs: Some(Repairs { are_requested: true, ..Repairs::default() }),
        ..proposal
    })
}

/// All that is needed to deploy an environment's system again.
pub(crate) struct Deployment {
    /// The environment for which the secrets are sealed.
    pub environment: String,
    pub revision: Revision,
    pub bundles: BTreeMap<Digest, Bundle>,
    /// The secrets of the channels. A copy of a volume may need their values.
    pub secrets: BTreeMap<String, String>,
}

impl Deployment {
    /// Returns `None` if nothing is deployed.
    pub async fn in_store(context: &Context, environment: &Environment) -> Result<Option<Self>> {
        let Some(mut deployment) = Self::of(environment) else { return Ok(None) };
        for digest in deployment.revision.files() {
            deployment
                .bundles
                .insert(digest.clone(), environment.load_files(context.store(), digest).await?);
        }
        Ok(Some(deployment))
    }

    /// Prefers the latest backup of the store, which has the latest spec and the latest key.
    pub async fn in_backups(
        context: &Context,
        inventory: &Inventory,
        backup: &Backup,
    ) -> Result<Self> {
        let latest = inventory.latest_record().filter(|it| *it != backup.id);
        for record in latest.into_iter().chain([backup.id.as_str()]) {
            let found = match repository::read_state(context, record).await {
                Err(_) if record != backup.id => None,
                state => Self::in_state(context, &state?, backup)?,
            };
            if let Some(found) = found {
                return Ok(found);
            }
        }
        Err(ChangeError::NoSpecInBackups { environment: backup.environment.clone() }.into())
    }

    fn in_state(context: &Context, state: &StateFile, backup: &Backup) -> Result<Option<Self>> {
        let records = state.0.get(&backup.environment).map_or(&[][..], Vec::as_slice);
        let environment = Environment::from_records(&backup.environment, records)?;
        let is_usable = |it: &Environment| {
            it.header.id == backup.environment_id && secrets::open_vault(context, it).is_ok()
        };
        let deployment = environment.filter(is_usable).and_then(|it| Self::of(&it));
        let has_role = |it: &Self| it.revision.target.blueprint.roles.contains_key(&backup.role);
        let Some(mut deployment) = deployment.filter(has_role) else { return Ok(None) };
        let needed: BTreeSet<_> = deployment.revision.files().map(Digest::as_str).collect();
        for record in
            records.iter().filter(|it| it.kind == FILES && needed.contains(it.key.as_str()))
        {
            let bundle = files::from_tar(&record.value)
                .map_err(Error::io("read", "the spec's files in the backup"))?;
            deployment.bundles.insert(record.key.as_str().into(), bundle);
        }
        Ok(Some(deployment))
    }

    fn of(environment: &Environment) -> Option<Self> {
        let revision = environment.committed.as_ref().or(environment.active.as_ref())?.clone();
        // The other secrets are SSH keys, authorities and the older values of a rotation.
        let of_channels =
            environment.secrets.iter().filter(|it| !it.0.starts_with('@') && !it.0.contains('#'));
        let secrets =
            of_channels.map(|(reference, sealed)| (reference.clone(), sealed.clone())).collect();
        Some(Self {
            environment: environment.name.clone(),
            revision,
            bundles: BTreeMap::new(),
            secrets,
        })
    }

    pub fn blueprint_mut(&mut self) -> &mut Blueprint {
        &mut self.revision.target.blueprint
    }

    /// A removed environment keeps the secrets that it has. The caller sets the intent.
    pub fn into_proposal(mut self, environment: &Environment) -> Proposal {
        self.secrets.retain(|reference, _| !environment.secrets.contains_key(reference));
        let proposal = Proposal::from_revision(environment, Some(&self.revision), Intent::Apply);
        Proposal {
            site: self.revision.site,
            bundles: self.bundles,
            secrets: self.secrets,
            ..proposal
        }
    }
}
