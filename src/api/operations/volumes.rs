//! Listing and deleting volumes.

use ancor_conductor::query::{ReadModel, VolumeRow};
use ancor_conductor::{Result, change};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::api::{Caller, Json, List, Operation, Path, Query, Within};

pub struct ListVolumes;

impl Operation for ListVolumes {
    const ROUTE: &str = "GET /v1/volumes";
    const ABOUT: &str = "List volumes";
    type Input = Query<Within>;
    type Reply = List<VolumeRow>;

    async fn run(caller: &Caller, Query(within): Self::Input) -> Result<Vec<VolumeRow>> {
        let read_models = caller.read_models(within.environment.as_deref()).await?;
        Ok(read_models.iter().flat_map(ReadModel::volumes).collect())
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(names("slug", "name"), parameter_in = Path)]
pub struct VolumePath(
    /// An environment's name or id
    pub String,
    pub String,
);

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Purge {
    /// With false, the volume is not backed up first, even if there is a repository for backups.
    pub backup: Option<bool>,
}

pub struct PurgeVolume;

impl Operation for PurgeVolume {
    const ROUTE: &str = "DELETE /v1/environments/{slug}/volumes/{name}";
    const ABOUT: &str = "Delete an unattached volume and its data";
    type Input = (Path<VolumePath>, Query<Purge>);
    type Reply = Json<change::PurgedVolume>;

    async fn run(
        caller: &Caller,
        (Path(VolumePath(slug, name)), Query(purge)): Self::Input,
    ) -> Result<change::PurgedVolume> {
        let (environment, backs_up) = (caller.existing(&slug).await?, purge.backup != Some(false));
        change::purge_volume(&caller.context, &environment, &name, backs_up).await
    }
}
