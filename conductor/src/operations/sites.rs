//! The sites of an environment: connecting to them, and what lowering must know of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use ancor_compiler::lower::Sites;
use ancor_compiler::name::SiteName;

use super::Conductor;
use crate::environment::Environment;
use crate::provider::{Owner, Provider, Providers};
use crate::{Error, Result};

impl Conductor {
    /// Connects to `wanted`, and to every site where the environment has anything.
    pub(super) async fn providers(
        &self,
        environment: &Environment,
        wanted: BTreeSet<&SiteName>,
    ) -> Result<Providers> {
        let mut providers = Providers::new();
        for site in wanted.into_iter().chain(environment.model.networks.keys()) {
            if !providers.contains_key(site) {
                providers.insert(site.clone(), self.provider(environment, site).await?);
            }
        }
        Ok(providers)
    }

    pub(super) async fn provider(
        &self,
        environment: &Environment,
        site: &SiteName,
    ) -> Result<Arc<dyn Provider>> {
        let declared = self.config.site(site.as_str());
        let is_in_use = environment.model.networks.contains_key(site);
        let known =
            environment.latest().filter(|_| is_in_use).and_then(|it| it.providers.get(site));
        if let Some(known) =
            known.filter(|it| !declared.as_ref().is_ok_and(|site| site.provider() == *it))
        {
            return Err(Error::Refused(format!(
                "the environment `{}` is on the site `{site}`. Declare that in ancor.yaml again, \
                 with `provider: {known}`",
                environment.name
            )));
        }
        let owner = Owner { id: &environment.header.id, name: &environment.name, home: &self.home };
        self.connector.connect(declared?, owner).await
    }

    pub(super) async fn facts(&self, environment: &str, providers: &Providers) -> Result<Sites> {
        let mut sites = Sites::new();
        for (site, provider) in providers {
            let mut facts = provider.facts().await?;
            facts.capacity = self.room(environment, site).await?;
            sites.insert(site.clone(), facts);
        }
        Ok(sites)
    }

    /// A site's capacity, less what the other environments have there or have begun to put there.
    pub(super) async fn room(&self, environment: &str, site: &SiteName) -> Result<Option<u32>> {
        let Some(mut room) = self.config.site(site.as_str())?.capacity else { return Ok(None) };
        for name in self.store.environments().await?.iter().filter(|name| *name != environment) {
            let other = Environment::load(self.store(), name).await?;
            let instances = other.iter().flat_map(|other| other.model.instances.values());
            room = room
                .saturating_sub(instances.filter(|it| it.placement.site == *site).count() as u32);
        }
        Ok(Some(room))
    }
}
