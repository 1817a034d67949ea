//! Finds the image for each `os`, and the servers that run an outdated image.

use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::lower::{Flavor, ImageNeeds};

use super::{CloudError, CloudProvider, Fault, Image, Outcome};
use crate::layout::{Drift, DriftKind, Layout};

/// The values of `os` that need no entry under a site's `images`, newest first.
pub(crate) const DEBIAN_RELEASES: [&str; 2] = ["debian-13", "debian-12"];

impl CloudProvider {
    /// Returns the images for an `os`, newest first.
    pub(super) async fn images_of(&self, os: &str) -> Outcome<Arc<[Image]>> {
        let mut known = self.images.lock().await;
        if let Some(images) = known.get(os) {
            return Ok(images.clone());
        }
        let found = self.cloud.images(self.options.images.get(os).map_or(os, String::as_str)).await;
        let with_advice = |fault| match fault {
            Fault::Missing(cause) => {
                let site = self.site.name.clone();
                Fault::Missing(CloudError::NoImage { cause, os: os.into(), site }.into())
            }
            fault => fault,
        };
        Ok(known.entry(os.into()).or_insert(found.map_err(with_advice)?.into()).clone())
    }

    /// Returns the newest image for the flavor's processor architecture.
    pub(super) async fn image_for(&self, os: &str, flavor: &Flavor) -> Outcome<Image> {
        let fits = |it: &&Image| {
            it.architecture.as_ref().zip(flavor.architecture.as_ref()).is_none_or(|(a, b)| a == b)
        };
        self.images_of(os).await?.iter().find(fits).cloned().ok_or_else(|| {
            let (flavor, site) = (flavor.name.clone(), self.site.name.clone());
            CloudError::NoImageForProcessor { os: os.into(), flavor, site }.into()
        })
    }

    pub(super) async fn needs_of(&self, os: &str) -> Outcome<ImageNeeds> {
        let images = self.images_of(os).await?;
        Ok(ImageNeeds {
            least: images.first().map(|it| it.least).unwrap_or_default(),
            architectures: images.iter().filter_map(|it| it.architecture.clone()).collect(),
        })
    }

    /// Returns a Debian release for which the site names an image, or else the cloud's newest.
    pub(super) async fn os_of_jump(&self) -> Outcome<&'static str> {
        let [newest, older] = DEBIAN_RELEASES;
        let is_named = |os: &&str| self.options.images.contains_key(*os);
        if let Some(named) = DEBIAN_RELEASES.into_iter().find(is_named) {
            return Ok(named);
        }
        match self.images_of(newest).await {
            Err(Fault::Missing(_)) => Ok(older),
            found => found.map(|_| newest),
        }
    }

    /// An image name with `*` matches several images, and none of them is outdated.
    pub(super) async fn find_outdated(&self, layout: &Layout) -> Outcome<Vec<Drift>> {
        let servers = self.cloud.servers(None).await?;
        let by_name: BTreeMap<_, _> =
            servers.iter().filter(|it| it.port.is_some()).map(|it| (&it.name, it)).collect();
        let mut found = Vec::new();
        for instance in layout.running() {
            let (placement, os) = (&instance.placement, instance.build.os());
            let Some(server) = by_name.get(&placement.name) else { continue };
            let images = match self.images_of(os).await {
                Err(Fault::Missing(_)) => continue,
                images => images?,
            };
            let mut report =
                |detail| found.push(layout.drift(DriftKind::Outdated, &placement.name, detail));
            // A profile is given by its name or by its ARN, which ends in the name.
            let profiles =
                [server.profile.as_deref(), self.cloud.profile_of(placement.role.as_str())];
            let [has, wanted] = profiles.map(|it| it.and_then(|it| it.rsplit('/').next()));
            let is_outdated = |id: &&String| images.iter().all(|it| it.id != **id);
            if let Some(id) = server.image.as_ref().filter(is_outdated) {
                report(format!("it runs the image {id}, which is no longer the one for `{os}`"));
            } else if let Some(wanted) = wanted.filter(|it| has != Some(it)) {
                report(format!("it lacks the instance profile {wanted}"));
            }
        }
        Ok(found)
    }
}
