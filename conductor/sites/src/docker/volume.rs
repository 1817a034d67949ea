//! Reads a volume that no instance uses. The engine gives out files only from a container, so this
//! mounts the volume in one that has an empty image and never starts.

use ancor_compiler::name::VolumeId;
use bollard::models as api;
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, DownloadFromContainerOptions,
};
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;

use super::Docker;
use super::error::{failed, found};
use super::image::REPOSITORY;
use crate::error::{Error, Result, SharedError};
use crate::transport::Output;

const TAG: &str = "empty";
/// A tar archive without entries is two blocks of zeros.
const EMPTY_ARCHIVE: &[u8] = &[0; 1024];

impl Docker {
    pub(super) async fn copy_volume(&self, id: &VolumeId, output: Output<'_>) -> Result<()> {
        let volume = self.volume_name(id);
        let known = found(self.engine.inspect_volume(&volume).await, "find a volume")?;
        known.ok_or_else(|| SharedError::VolumeNotRead(id.clone()))?;
        let name = format!("{volume}-reader");
        self.remove_container(&name).await?;
        let body = api::ContainerCreateBody {
            image: Some(self.empty_image().await?),
            entrypoint: Some(vec!["none".into()]),
            host_config: Some(api::HostConfig {
                binds: Some(vec![format!("{volume}:/volume:ro")]),
                network_mode: Some("none".into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        self.engine
            .create_container(Some(options), body)
            .await
            .map_err(failed("create a container"))?;
        let copy = async {
            let options = DownloadFromContainerOptions { path: "/volume/.".into() };
            let mut archive = self.engine.download_from_container(&name, Some(options));
            while let Some(chunk) = archive.next().await {
                let chunk = chunk.map_err(failed("read the volume"))?;
                output
                    .write_all(&chunk)
                    .await
                    .map_err(Error::io("pass on the files of", &volume))?;
            }
            Ok(())
        };
        let outcome = copy.await;
        self.remove_container(&name).await.and(outcome)
    }

    async fn empty_image(&self) -> Result<String> {
        let image = format!("{REPOSITORY}:{TAG}");
        if found(self.engine.inspect_image(&image).await, "find an image")?.is_none() {
            let (from_src, repo, tag) =
                (Some("-".into()), Some(REPOSITORY.into()), Some(TAG.into()));
            let options = CreateImageOptions { from_src, repo, tag, ..Default::default() };
            let import = self.engine.create_image(
                Some(options),
                Some(bollard::body_full(EMPTY_ARCHIVE.into())),
                None,
            );
            import.try_for_each(async |_| Ok(())).await.map_err(failed("import the image"))?;
        }
        Ok(image)
    }
}
