//! The image for each `os`, and the servers that were made from another.

use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::lower::{Flavor, ImageNeeds};

use super::{Fault, Fleet, Image, Outcome};
use crate::layout::{Drift, DriftKind, Layout};

/// The systems that a cloud may have an image of with no word in ancor.yaml, newest first.
pub(crate) const DEBIANS: [&str; 2] = ["debian-13", "debian-12"];

impl Fleet {
    /// Newest first.
    pub(super) async fn images_of(&self, os: &str) -> Outcome<Arc<[Image]>> {
        let mut known = self.images.lock().await;
        if let Some(images) = known.get(os) {
            return Ok(images.clone());
        }
        let found = self.cloud.images(self.options.images.get(os).map_or(os, String::as_str)).await;
        let advised = |fault| match fault {
            Fault::Missing(why) => Fault::Missing(format!(
                "{why}. Name the image for `{os}` under the `images` of `{}`",
                self.site.name
            )),
            fault => fault,
        };
        Ok(known.entry(os.into()).or_insert(found.map_err(advised)?.into()).clone())
    }

    /// The newest one that is built for a flavor's processor.
    pub(super) async fn image_for(&self, os: &str, flavor: &Flavor) -> Outcome<Image> {
        let fits = |it: &&Image| {
            it.architecture.as_ref().zip(flavor.architecture.as_ref()).is_none_or(|(a, b)| a == b)
        };
        self.images_of(os).await?.iter().find(fits).cloned().ok_or_else(|| {
            Fault::Refused(format!(
                "`{os}` has no image for the processor of `{}`. Plan again, or name one under the `images` of `{}`",
                flavor.name, self.site.name
            ))
        })
    }

    pub(super) async fn needs_of(&self, os: &str) -> Outcome<ImageNeeds> {
        let images = self.images_of(os).await?;
        Ok(ImageNeeds {
            least: images.first().map(|it| it.least).unwrap_or_default(),
            architectures: images.iter().filter_map(|it| it.architecture.clone()).collect(),
        })
    }

    /// The jump host runs a Debian that the site names an image for, or else the newest that its cloud has.
    pub(super) async fn os_of_jump(&self) -> Outcome<&'static str> {
        let [newest, older] = DEBIANS;
        if let Some(named) = DEBIANS.into_iter().find(|it| self.options.images.contains_key(*it)) {
            return Ok(named);
        }
        match self.images_of(newest).await {
            Err(Fault::Missing(_)) => Ok(older),
            found => found.map(|_| newest),
        }
    }

    /// A name with `*` means every image that it matches, so a newer one of those outdates no server.
    pub(super) async fn find_outdated(&self, layout: &Layout) -> Outcome<Vec<Drift>> {
        let servers = self.cloud.servers(None).await?;
        let by_name: BTreeMap<_, _> =
            servers.iter().filter(|it| it.port.is_some()).map(|it| (&it.name, it)).collect();
        let mut found = Vec::new();
        for it in layout.running() {
            let (placement, os) = (&it.placement, it.build.os());
            let Some(server) = by_name.get(&placement.name) else { continue };
            let images = match self.images_of(os).await {
                Err(Fault::Missing(_)) => continue,
                images => images?,
            };
            let mut say =
                |detail| found.push(layout.drift(DriftKind::Outdated, &placement.name, detail));
            // A profile is given by its name or by its ARN, which ends in the name.
            let profiles =
                [server.profile.as_deref(), self.cloud.profile_of(placement.role.as_str())];
            let [has, wanted] = profiles.map(|it| it.and_then(|it| it.rsplit('/').next()));
            if let Some(id) =
                server.image.as_ref().filter(|id| images.iter().all(|it| it.id != **id))
            {
                say(format!("it runs the image {id}, which is no longer the one for `{os}`"));
            } else if let Some(wanted) = wanted.filter(|it| has != Some(it)) {
                say(format!("it lacks the instance profile {wanted}"));
            }
        }
        Ok(found)
    }
}
