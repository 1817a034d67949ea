//! Connects to the sites that a change uses, and gathers the facts that lowering needs about them.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::lower::{LowerError, MachineSource, SiteFacts, Sites};
use ancor_compiler::name::SiteName;
use ancor_compiler::plan::Plan;
use ancor_sites::provider::Providers;

use super::{Footprint, Proposal};
use crate::change::ChangeError;
use crate::config::Config;
use crate::runtime::sites::{self, is_present, not_present_error, with_used_sites};
use crate::state::environment::INSTANCE;
use crate::state::{Context, Environment, drained_hosts, snapshot};
use crate::{Error, Result};

#[derive(Clone, Default)]
pub(crate) struct Connections {
    pub providers: Providers,
    /// The error of each site that does not answer. The change must have no step at such a site.
    pub unreachable: BTreeMap<SiteName, String>,
}

impl Connections {
    /// Returns the kind of provider that each site has.
    pub fn kinds(&self, config: &Config) -> BTreeMap<SiteName, String> {
        let kind =
            |site: &SiteName| Some((site.clone(), config.sites.get(site)?.provider().into()));
        self.providers.keys().chain(self.unreachable.keys()).filter_map(kind).collect()
    }

    /// Fails if the plan needs an unreachable site. A plan without steps needs every site, because
    /// it claims that the entire system is up to date.
    pub fn refuse_if_needed(&self, footprint: &Footprint, plan: &Plan) -> Result<()> {
        let mut unreachable = self.unreachable.iter();
        let needed = unreachable.find(|it| plan.steps.is_empty() || footprint.needs_site(it.0));
        needed.map_or(Ok(()), |it| Err(unreachable_error(it.1)))
    }

    /// Lowering cannot place an instance at an unreachable site, so this reports the site's error.
    pub fn explain(&self, error: Error) -> Error {
        use LowerError::{AboveMax, BelowMin, UnknownRole};
        match (&error, self.unreachable.values().next()) {
            (Error::Lower(UnknownRole { .. } | BelowMin { .. } | AboveMax { .. }), _) => error,
            (Error::Lower(_), Some(why)) => unreachable_error(why),
            _ => error,
        }
    }

    /// Marks a site as unreachable, or returns the error if the change certainly needs the site.
    fn mark_unreachable(
        &mut self,
        environment: &Environment,
        site: &SiteName,
        error: Error,
    ) -> Result<()> {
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

fn unreachable_error(message: &str) -> Error {
    ChangeError::SiteUnreachable { provider_message: message.into() }.into()
}

/// Connects to `wanted` and to every site that the environment uses. Unless `force` is set, checks
/// that each site still has the environment's resources.
pub(crate) async fn connect(
    context: &Context,
    environment: &Environment,
    wanted: BTreeSet<&SiteName>,
    force: bool,
) -> Result<Connections> {
    let mut connections = Connections::default();
    for site in with_used_sites(environment, wanted) {
        // The credentials may lead to another project. With an `existing` network, the network is
        // still found, but every instance would seem to be gone.
        let declared = context.config.sites.get(site);
        let is_shared = declared.is_some_and(|it| it.is_cloud() && it.existing.is_some());
        let mut instances = environment.model.instances.values();
        let uses_shared =
            is_shared && instances.any(|it| it.placement.site == *site && it.has_served);
        let connecting = async {
            let provider = sites::connect_provider(context, environment, site).await?;
            let is_present = force || is_present(environment, site, &*provider).await?;
            let is_elsewhere = !force && uses_shared && !provider.is_name_in_use(true).await?;
            Ok((provider, is_present, is_elsewhere))
        };
        match connecting.await {
            Ok((_, false, _)) => return Err(not_present_error(environment, site)),
            Ok((_, _, true)) => {
                let (environment, site) = (environment.name.clone(), site.clone());
                return Err(ChangeError::NotAtSite { environment, site }.into());
            }
            Ok((provider, ..)) => drop(connections.providers.insert(site.clone(), provider)),
            Err(error) => connections.mark_unreachable(environment, site, error)?,
        }
    }
    Ok(connections)
}

pub(super) async fn site_facts(
    context: &Context,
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
                facts.reaches = context.config.site(site.as_str())?.reaches.clone();
                facts.capacity = remaining_capacity(context, &environment.name, &site).await?;
                let roles = proposal.blueprint.roles.values().filter(|it| it.sites.contains(&site));
                for os in roles.map(|it| it.build.os()).collect::<BTreeSet<_>>() {
                    facts.images.extend(provider.image_needs(os).await.map(|it| (os.into(), it)));
                }
                if let MachineSource::Pool { hosts, .. } = &mut facts.machine_source {
                    let drained = drained_hosts::at(context, &site).await?;
                    hosts.iter_mut().for_each(|it| it.is_drained = drained.contains(&it.address));
                    if let Some(drain) = &proposal.planned_drain {
                        drain.apply_to(&site, hosts);
                    }
                }
                sites.insert(site, facts);
            }
            Err(_) if needs_none => return Ok(Sites::new()),
            Err(error) => connections.mark_unreachable(environment, &site, error.into())?,
        }
    }
    for site in connections.unreachable.keys() {
        let remembered =
            environment.latest().and_then(|it| SiteFacts::remembered(&it.target, site));
        sites.extend(remembered.map(|it| (site.clone(), it)));
    }
    Ok(sites)
}

/// Returns a site's capacity minus the instances that other environments have or plan there.
pub(crate) async fn remaining_capacity(
    context: &Context,
    environment: &str,
    site: &SiteName,
) -> Result<Option<u32>> {
    let Some(mut capacity) = context.config.site(site.as_str())?.capacity else { return Ok(None) };
    let others = snapshot::load_all(context).await?;
    // Assume that all instances of an unreadable environment are at this site.
    for (other, _) in others.unreadable.iter().filter(|it| it.0 != environment) {
        capacity = capacity.saturating_sub(context.store.keys(other, INSTANCE).await?.len() as u32);
    }
    for other in others.readable.iter().filter(|it| it.environment.name != environment) {
        let at_site =
            other.environment.model.instances.values().filter(|it| it.placement.site == *site);
        capacity = capacity.saturating_sub(at_site.count() as u32);
    }
    Ok(Some(capacity))
}

/// Fails if a new site already has another environment of this name. Call this before planning,
/// which would fail for lack of hosts or addresses and so hide the cause.
pub async fn check_name_is_free(environment: &Environment, providers: &Providers) -> Result<()> {
    for (site, provider) in providers {
        let is_new_site = !environment.model.networks.contains_key(site);
        // Before the first change, the id may come from a plan file that another store has run.
        if is_new_site && provider.is_name_in_use(environment.header.revision == 0).await? {
            let (environment, site) = (environment.name.clone(), site.clone());
            return Err(ChangeError::NameTakenAtSite { environment, site }.into());
        }
    }
    Ok(())
}
