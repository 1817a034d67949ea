//! The sites of an environment: connecting to them, and what lowering must know of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ancor_compiler::lower::{LowerError, SiteFacts, Sites};
use ancor_compiler::name::SiteName;
use ancor_compiler::plan::Plan;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::SystemModel;
use ancor_sites::provider::{Owner, Provider, Providers};

use super::pipeline::Reliance;
use super::{Conductor, Proposal};
use crate::config::Config;
use crate::environment::{Environment, INSTANCE};
use crate::master::Master;
use crate::{Error, Result};

/// The sites of one change.
#[derive(Clone, Default)]
pub(crate) struct Connections {
    pub providers: Providers,
    /// Those that do not answer, each with why. Only a change that has no step there can go on.
    pub unreachable: BTreeMap<SiteName, String>,
}

impl Connections {
    /// The kind of provider that each has.
    pub fn kinds(&self, config: &Config) -> BTreeMap<SiteName, String> {
        let kind =
            |site: &SiteName| Some((site.clone(), config.sites.get(site)?.provider().into()));
        self.providers.keys().chain(self.unreachable.keys()).filter_map(kind).collect()
    }

    /// A plan with no steps says that all is as it should be, which needs every site.
    pub fn refuse_if_needed(&self, reliance: &Reliance, plan: &Plan) -> Result<()> {
        let mut unreachable = self.unreachable.iter();
        let needed = unreachable.find(|it| plan.steps.is_empty() || reliance.needs_site(it.0));
        needed.map_or(Ok(()), |it| Err(Error::Site(it.1.clone().into())))
    }

    /// Lowering finds nothing to make an instance from at a site that has not answered.
    pub fn blame(&self, error: Error) -> Error {
        match (&error, self.unreachable.values().next()) {
            (
                Error::Lower(
                    LowerError::UnknownRole { .. }
                    | LowerError::BelowMin { .. }
                    | LowerError::AboveMax { .. },
                ),
                _,
            ) => error,
            (Error::Lower(_), Some(why)) => Error::Site(why.clone().into()),
            _ => error,
        }
    }

    /// Sets a site aside, unless the change cannot do without it for certain.
    fn lose(&mut self, environment: &Environment, site: &SiteName, error: Error) -> Result<()> {
        let is_known = environment.latest().is_some_and(|it| it.target.networks.contains_key(site));
        match error {
            Error::Site(why) if is_known && environment.model.networks.contains_key(site) => {
                self.providers.remove(site);
                self.unreachable.insert(site.clone(), why.to_string());
                Ok(())
            }
            error => Err(error),
        }
    }
}

impl Conductor {
    /// Connects to `wanted` and to every site where the environment has anything, and makes sure that each is the
    /// site that the environment was put on.
    pub(super) async fn connect(
        &self,
        environment: &Environment,
        wanted: BTreeSet<&SiteName>,
        force: bool,
    ) -> Result<Connections> {
        let mut connections = Connections::default();
        for site in with_used_sites(environment, wanted) {
            let connecting = async {
                let provider = self.provider(environment, site).await?;
                let is_present = force || is_present(environment, site, &*provider).await?;
                let is_elsewhere =
                    !force && self.is_elsewhere(environment, site, &*provider).await?;
                Ok((provider, is_present, is_elsewhere))
            };
            match connecting.await {
                Ok((_, false, _)) => return Err(not_present(environment, site)),
                Ok((_, _, true)) => {
                    return Err(Error::Site(format!(
                        "nothing of `{}` is at `{site}`. Check that its credentials lead to the project and region that they \
                         did. If all of it is gone for good, remove the environment with --force",
                        environment.name
                    ).into()));
                }
                Ok((provider, ..)) => drop(connections.providers.insert(site.clone(), provider)),
                Err(error) => connections.lose(environment, site, error)?,
            }
        }
        Ok(connections)
    }

    /// Connects to `wanted`, and to every site where the environment has anything.
    pub(super) async fn providers(
        &self,
        environment: &Environment,
        wanted: BTreeSet<&SiteName>,
    ) -> Result<Providers> {
        let mut providers = Providers::new();
        for site in with_used_sites(environment, wanted) {
            providers.insert(site.clone(), self.provider(environment, site).await?);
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
            ).into()));
        }
        let secret = self.ssh_secret(environment).map_err(|error| error.to_string());
        let (host_keys, ssh_secret) =
            (&environment.model.host_keys, secret.as_deref().map_err(String::as_str));
        let owner = Owner {
            host_keys,
            ssh_secret,
            first_home: environment.header.home.as_deref(),
            ..Owner::new(&environment.header.id, &environment.name, &self.home)
        };
        Ok(self.connector.connect(declared?, owner).await?)
    }

    /// The masters of the sites where a model has instances that one configures.
    pub(super) fn masters(
        &self,
        model: &SystemModel,
    ) -> BTreeMap<SiteName, Result<Arc<Master>, String>> {
        let agents = model
            .instances
            .values()
            .filter(|it| matches!(model.build_of(it).method, Method::Agent { .. }));
        let sites: BTreeSet<_> = agents.map(|it| &it.placement.site).collect();
        let connect =
            |site: &SiteName| self.master(site).map(Arc::new).map_err(|error| error.to_string());
        sites.into_iter().map(|site| (site.clone(), connect(site))).collect()
    }

    pub(super) fn master(&self, site: &SiteName) -> Result<Master> {
        Master::new(self.config.site(site.as_str())?.puppet.as_ref().ok_or_else(|| {
            Error::Site(format!(
                "a Puppet master configures instances at `{site}`. Declare its `puppet` in ancor.yaml again"
            ).into())
        })?)
    }

    pub(super) async fn facts(
        &self,
        environment: &Environment,
        connections: &mut Connections,
        proposal: &Proposal,
    ) -> Result<Sites> {
        let mut sites = Sites::new();
        // A removal places nothing, and the network that a site names may be gone.
        let needs_none = proposal.blueprint.roles.is_empty() && proposal.waivers.force;
        for (site, provider) in connections.providers.clone() {
            match provider.facts().await {
                Ok(mut facts) => {
                    facts.reaches = self.config.site(site.as_str())?.reaches.clone();
                    facts.capacity = self.room(&environment.name, &site).await?;
                    let roles =
                        proposal.blueprint.roles.values().filter(|it| it.sites.contains(&site));
                    for os in roles.map(|it| it.build.os()).collect::<BTreeSet<_>>() {
                        facts
                            .images
                            .extend(provider.image_needs(os).await.map(|it| (os.into(), it)));
                    }
                    sites.insert(site, facts);
                }
                Err(_) if needs_none => return Ok(Sites::new()),
                Err(error) => connections.lose(environment, &site, error.into())?,
            }
        }
        for site in connections.unreachable.keys() {
            let remembered =
                environment.latest().and_then(|it| SiteFacts::remembered(&it.target, site));
            sites.extend(remembered.map(|it| (site.clone(), it)));
        }
        Ok(sites)
    }

    /// A site's capacity, less what the other environments have there or have begun to put there.
    pub(super) async fn room(&self, environment: &str, site: &SiteName) -> Result<Option<u32>> {
        let Some(mut room) = self.config.site(site.as_str())?.capacity else { return Ok(None) };
        let others = self.snapshots_at(&self.store.stamps().await?, None).await?;
        // Of one that cannot be read, every instance may be at this site.
        for (other, _) in others.unreadable.iter().filter(|it| it.0 != environment) {
            room = room.saturating_sub(self.store.keys(other, INSTANCE).await?.len() as u32);
        }
        for other in
            others.readable.iter().map(|it| &it.environment).filter(|it| it.name != environment)
        {
            let instances = other.model.instances.values();
            room = room
                .saturating_sub(instances.filter(|it| it.placement.site == *site).count() as u32);
        }
        Ok(Some(room))
    }
}

/// Refuses a site of the same name on another machine, where a change would leave the real
/// instances running and make others.
pub(super) async fn check_presence(
    environment: &Environment,
    site: &SiteName,
    provider: &dyn Provider,
) -> Result<()> {
    match is_present(environment, site, provider).await? {
        true => Ok(()),
        false => Err(not_present(environment, site)),
    }
}

async fn is_present(
    environment: &Environment,
    site: &SiteName,
    provider: &dyn Provider,
) -> Result<bool> {
    match environment.model.networks.get(site).filter(|network| network.settled) {
        Some(network) => Ok(provider.has_network(network.value).await?),
        None => Ok(true),
    }
}

fn not_present(environment: &Environment, site: &SiteName) -> Error {
    Error::Site(format!(
        "the instances of `{}` at the site `{site}` are not on this machine. Run this where they \
         are. If they are gone for good, remove the environment with --force",
        environment.name
    ).into())
}

fn with_used_sites<'a>(
    environment: &'a Environment,
    mut sites: BTreeSet<&'a SiteName>,
) -> BTreeSet<&'a SiteName> {
    sites.extend(environment.model.networks.keys());
    sites.extend(environment.model.outer.values().map(|it| &it.site));
    sites
}
