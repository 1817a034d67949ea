//! Pins each image to its content, so that a plan runs what it showed even if a tag moves.

use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::{ImageReference, Method, Pin};
use ancor_sites::provider::LocalImage;
use ancor_sites::registry;
use futures_util::future::join_all;

use crate::Result;
use crate::runtime::sites;
use crate::state::{Context, Environment};

/// Returns notes for the plan.
pub(super) async fn pin(
    context: &Context,
    environment: &Environment,
    blueprint: &mut Blueprint,
) -> Result<Vec<String>> {
    let mut wanted: BTreeMap<_, Vec<SiteName>> = BTreeMap::new();
    for role in blueprint.roles.values() {
        if let Some(container) = role.build.method.container() {
            wanted.entry(container.image.clone()).or_default().extend(role.sites.iter().cloned());
        }
    }
    let lookups = wanted.iter().map(|(image, sites)| find(context, environment, image, sites));
    let (mut pins, mut notes) = (BTreeMap::new(), Vec::new());
    for (image, found) in wanted.keys().zip(join_all(Vec::from_iter(lookups)).await) {
        let (pin, note) = found?;
        pins.insert(image, pin);
        notes.extend(note);
    }
    for role in blueprint.roles.values_mut().filter(|it| it.build.method.container().is_some()) {
        if let Method::Image(container) = &mut Arc::make_mut(&mut role.build).method {
            container.pin = pins.get(&container.image).cloned();
        }
    }
    Ok(notes)
}

/// The registry decides, unless the image was built on a `docker` site or the registry fails.
async fn find(
    context: &Context,
    environment: &Environment,
    image: &str,
    sites: &[SiteName],
) -> Result<(Pin, Option<String>)> {
    if let Some(digest) = ImageReference::parse(image).and_then(|it| it.digest) {
        return Ok((Pin::Digest(digest), None));
    }
    let is_docker =
        |it: &SiteName| context.config.sites.get(it).is_some_and(|it| it.provider() == "docker");
    let local = match sites.first().filter(|_| sites.iter().all(is_docker)) {
        Some(site) => {
            sites::connect_provider(context, environment, site).await?.local_image(image).await?
        }
        None => None,
    };
    if let Some(LocalImage { id, digest: None }) = local {
        return Ok((Pin::Local(id), None));
    }
    let error = match registry::digest_of(image).await {
        Ok(digest) => {
            let differs = local.is_some_and(|it| it.digest.as_ref() != Some(&digest));
            let note = format!(
                "{image} comes from its registry. To run the other image that Docker has under that name, push it"
            );
            return Ok((Pin::Digest(digest), differs.then_some(note)));
        }
        Err(error) => error,
    };
    let builds = environment.committed.iter().flat_map(|it| it.target.blueprint.roles.values());
    let mut deployed =
        builds.filter_map(|it| it.build.method.container()).filter(|it| it.image == image);
    let deployed = deployed.find_map(|it| it.pin.clone());
    let deployed =
        deployed.filter(|it| matches!(it, Pin::Digest(_)) || sites.iter().all(is_docker));
    match (deployed, local.and_then(|it| it.digest)) {
        (Some(pin), _) => {
            Ok((pin, Some(format!("{image} stays as it is deployed, because {error}"))))
        }
        (_, Some(digest)) => {
            let note = format!("{image} is the copy that Docker has, because {error}");
            Ok((Pin::Digest(digest), Some(note)))
        }
        _ => Err(error.into()),
    }
}
