//! Prepares the `docker` site for `image` implementations.
//!
//! Such an instance has two containers. The instance's own holds its address, its firewall and the
//! agent, as for any role. The agent starts the application's container from the role's image, on
//! the same network, through the engine's socket. Nothing from the spec runs beside that socket.

use std::collections::BTreeSet;

use ancor_compiler::requirement::{Container, ImageReference, Pin};
use bollard::models as api;
use bollard::query_parameters::TagImageOptions;

use super::error::{DockerError, failed};
use super::{Docker, client, exec};
use crate::engine::kept_tag;
use crate::error::Result;
use crate::provider::{LocalImage, Progress};

/// Where the instance's own container has the volumes.
pub(super) const VOLUME_FOLDER: &str = "/volumes";
/// On an application's container, the name of the instance's own. `container/main.sh` sets it.
const OWNER_LABEL: &str = "ancor.container-of";

impl Docker {
    pub(super) async fn fetch_images(
        &self,
        containers: BTreeSet<&Container>,
        progress: Progress<'_>,
    ) -> Result<()> {
        for container in containers {
            let (name, kept) = (container.pinned_name(), kept_tag(container));
            if self.inspect_image(&kept).await?.is_some() {
                continue;
            }
            if !matches!(container.pin, Some(Pin::Local(_))) {
                self.pull_if_missing(&name, progress).await?;
            } else if self.inspect_image(&name).await?.is_none() {
                return Err(DockerError::LocalImageGone(container.image.clone()).into());
            }
            let (repo, tag) = kept.split_once(':').map(|(a, b)| (a.into(), b.into())).unzip();
            let tagged = self.engine.tag_image(&name, Some(TagImageOptions { repo, tag })).await;
            tagged.map_err(failed("tag the image"))?;
        }
        Ok(())
    }

    pub(super) async fn find_local_image(&self, image: &str) -> Result<Option<LocalImage>> {
        let Some(found) = self.inspect_image(image).await? else { return Ok(None) };
        let name = ImageReference::parse(image).map(|it| it.name());
        // With containerd's image store, a built image has a digest too, though no registry has it.
        let built_at = found.metadata.and_then(|it| it.last_tag_time);
        let is_built = found.descriptor.is_some() && built_at.is_some() && !image.contains('/');
        let known = found.repo_digests.iter().flatten().filter_map(|it| ImageReference::parse(it));
        let digest =
            known.filter(|it| Some(it.name()) == name && !is_built).find_map(|it| it.digest);
        Ok(found.id.map(|id| LocalImage { id, digest }))
    }

    /// Lets the agent in the container `name` start the application. The engine mounts files only
    /// from its own machine, so the agent's folder is a volume.
    pub(super) fn with_engine(
        &self,
        mut body: api::ContainerCreateBody,
        name: &str,
    ) -> api::ContainerCreateBody {
        let mount = |typ, source: Option<&str>, target: &str| api::Mount {
            typ: Some(typ),
            source: source.map(Into::into),
            target: Some(target.into()),
            ..Default::default()
        };
        body.host_config.get_or_insert_default().mounts.get_or_insert_default().extend([
            mount(api::MountType::BIND, Some(&self.socket), client::SOCKET),
            mount(api::MountType::VOLUME, None, exec::ROOT),
        ]);
        // Debian's client is older than the oldest version of the API that recent engines accept.
        let version = self.engine.client_version();
        let (major, minor) = (version.major_version, version.minor_version).min((1, 44));
        let env =
            [format!("ANCOR_OWN_CONTAINER={name}"), format!("DOCKER_API_VERSION={major}.{minor}")];
        api::ContainerCreateBody { env: Some(env.into()), ..body }
    }

    /// Call this once the instance's own container is gone, so that its agent starts no other.
    pub(super) async fn remove_application(&self, owner: &str) -> Result<()> {
        for container in self.containers("label", &format!("{OWNER_LABEL}={owner}")).await? {
            self.remove_container(&container.id.unwrap_or_default()).await?;
        }
        Ok(())
    }
}
