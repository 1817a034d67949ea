//! Deletes volumes. Only the functions here do so, and a plan never does.

use ancor_compiler::name::VolumeId;
use ancor_compiler::system::{Key, Phase};
use ancor_store::Write;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ChangeError;
use crate::query::{VolumeRow, volume_rows};
use crate::runtime::backups::{back_up_volumes, describe};
use crate::runtime::repository::{Access, Backup, BackupReason, Repository};
use crate::runtime::sites;
use crate::state::environment::check_name;
use crate::state::{Context, Environment, ProtectedAction, kinds};
use crate::{Error, Result};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PurgedVolume {
    #[serde(flatten)]
    pub volume: VolumeRow,
    /// The id of the backup that was taken first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<String>,
}

/// With `backs_up`, a volume that has data is backed up first, if there is a repository.
pub async fn purge_volume(
    context: &Context,
    name: &str,
    volume: &str,
    backs_up: bool,
) -> Result<PurgedVolume> {
    check_name(name)?;
    let lease = context.store.lease(name).await?;
    kinds::refuse_unknown_kinds(context, name).await?;
    let mut environment = context.environment(name).await?;
    let row = volume_rows(&environment).into_iter().find(|it| it.name.as_str() == volume);
    let known = environment.model.volumes.keys().map(VolumeId::as_str);
    let row = row.ok_or_else(|| Error::unknown("volume", volume, known))?;
    environment.refuse_if_protected(ProtectedAction::DeleteVolume)?;
    if let Some(instance) = &row.instance {
        let (volume, instance) = (volume.into(), instance.clone());
        return Err(ChangeError::VolumeInUse { volume, instance }.into());
    }
    let host = environment.model.volumes[&row.name].host;
    let provider = sites::connect_provider(context, &environment, &row.site).await?;
    let mut backup = None;
    if backs_up && context.config.backups.is_some() && environment.model.volumes[&row.name].has_data
    {
        let saved = Box::pin(back_up(context, &environment, &row.name)).await;
        backup = Some(
            saved
                .map_err(|it| ChangeError::NotBackedUpBeforePurge {
                    volume: volume.into(),
                    why: describe(&it),
                })?
                .id,
        );
    }
    provider.remove_volume(&row.name, host).await?;

    environment.model.volumes.remove(volume);
    // Make stored plans stale, since they may use the volume.
    let header = environment.outdate_plans()?;
    let key = Key::Volume(row.name.clone());
    let batch = match environment.is_removed() && environment.model.volumes.is_empty() {
        true => vec![Write::DeleteAll],
        false => vec![header, environment.write_record(&key)?],
    };
    Ok(context.store.write(&lease, batch).await.map(|()| PurgedVolume { volume: row, backup })?)
}

async fn back_up(context: &Context, environment: &Environment, id: &VolumeId) -> Result<Backup> {
    let repository = Repository::open(context, Access::Write, &|_| {}).await?;
    let ids = std::slice::from_ref(id);
    back_up_volumes(context, environment, &repository, ids, BackupReason::Purge).await
}

/// Destroys the instances, volumes and networks of a scratch environment, without running hooks.
pub(crate) async fn destroy_scratch_environment(context: &Context, name: &str) -> Result<()> {
    let environment = context.environment(name).await?;
    let (model, sites) = (&environment.model, context.config.sites.keys().collect());
    let providers = sites::connect_providers(context, &environment, sites).await?;
    let placements = model.instances.values().filter(|it| it.phase > Phase::Planned);
    let existing =
        placements.filter_map(|it| Some((providers.get(&it.placement.site)?, &it.placement)));
    let destroy = async || {
        try_join_all(existing.clone().map(|(provider, it)| provider.destroy_instance(it))).await
    };
    // A site may finish creating an instance after the caller has died, so destroy twice.
    if model.instances.values().any(|it| it.phase == Phase::Creating) {
        destroy().await?;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    destroy().await?;
    for (id, volume) in &model.volumes {
        providers[&volume.site].remove_volume(id, volume.host).await?;
    }
    for (site, network) in &model.networks {
        providers[site].remove_network(network.value).await?;
    }
    Ok(())
}
