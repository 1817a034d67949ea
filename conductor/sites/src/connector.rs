//! Chooses and connects the provider of a site.

use std::sync::Arc;

use async_trait::async_trait;

use crate::error::Result;
use crate::provider::{Owner, Provider};
use crate::settings::{CloudKind, Site, SiteKind};
use crate::{cloud, docker, ec2, local, openstack, pool};

/// Creates the provider for a site. Simulations have their own implementation.
#[async_trait]
pub trait Connector: Send + Sync {
    /// Fails if the site cannot be reached.
    async fn connect(&self, site: &Site, owner: Owner<'_>) -> Result<Arc<dyn Provider>>;
}

/// Creates the real providers that `ancor.yaml` names.
#[derive(Default)]
pub struct ConfiguredProviders {
    /// The command that runs [`crate::relay::serve`] for `local` sites, without its last argument.
    pub relay: Vec<std::ffi::OsString>,
}

#[async_trait]
impl Connector for ConfiguredProviders {
    async fn connect(&self, site: &Site, owner: Owner<'_>) -> Result<Arc<dyn Provider>> {
        Ok(match &site.kind {
            SiteKind::Local => Arc::new(local::Local::new(site, owner, &self.relay)?),
            SiteKind::Docker(options) => {
                Arc::new(docker::Docker::connect(site, options, owner).await?)
            }
            SiteKind::Static(options) => {
                Arc::new(Arc::new(pool::Pool::new(site, options, owner).await))
            }
            SiteKind::Cloud(options) => {
                cloud::check_max_backoff()?;
                let tags = cloud::OwnerTags {
                    id: owner.id.into(),
                    environment: owner.name.into(),
                    site: site.name.clone(),
                    tags: options.tags.clone(),
                };
                let cloud: Box<dyn cloud::Cloud> = match &options.kind {
                    CloudKind::OpenStack(own) => {
                        Box::new(openstack::OpenStack::new(site, options, own, tags)?)
                    }
                    CloudKind::Ec2(own) => Box::new(ec2::Ec2::new(site, options, own, tags)?),
                };
                Arc::new(Arc::new(cloud::CloudProvider::new(cloud, site, options, owner)))
            }
        })
    }
}
