//! Connects to the providers and Puppet masters of an environment's sites.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;
use ancor_sites::layout::{Drift, Layout};
use ancor_sites::provider::{Owner, Provider, Providers};

use super::error::ConnectError;
use super::master::{Master, MasterConnection};
use crate::state::environment::Environment;
use crate::state::{Context, secrets};
use crate::{Error, Result};

/// Connects to `wanted`, and to every site where the environment has anything.
pub(crate) async fn connect_providers(
    context: &Context,
    environment: &Environment,
    wanted: BTreeSet<&SiteName>,
) -> Result<Providers> {
    let mut providers = Providers::new();
    for site in with_used_sites(environment, wanted) {
        providers.insert(site.clone(), connect_provider(context, environment, site).await?);
    }
    Ok(providers)
}

pub(crate) async fn connect_provider(
    context: &Context,
    environment: &Environment,
    site: &SiteName,
) -> Result<Arc<dyn Provider>> {
    let declared = context.config.site(site.as_str());
    let is_in_use = environment.model.networks.contains_key(site);
    let known = environment.latest().filter(|_| is_in_use).and_then(|it| it.providers.get(site));
    let is_declared = |known: &String| declared.as_ref().is_ok_and(|it| it.provider() == known);
    if let Some(provider) = known.filter(|it| !is_declared(it)).cloned() {
        let (environment, site) = (environment.name.clone(), site.clone());
        return Err(ConnectError::SiteNotDeclared { environment, site, provider }.into());
    }
    let secret = secrets::ssh_secret(context, environment).map_err(|error| error.to_string());
    let owner = Owner {
        host_keys: &environment.model.host_keys,
        ssh_secret: secret.as_deref().map_err(String::as_str),
        first_home: environment.header.home.as_deref(),
        ..Owner::new(&environment.header.id, &environment.name, &context.home)
    };
    Ok(context.connector.connect(declared?, owner).await?)
}

/// Returns the Puppet master of each site where an instance runs a Puppet agent.
pub(crate) fn connect_masters(
    context: &Context,
    model: &SystemModel,
) -> BTreeMap<SiteName, MasterConnection> {
    let instances = model.instances.values();
    let agents = instances.filter(|it| matches!(model.build_of(it).method, Method::Agent { .. }));
    let sites: BTreeSet<_> = agents.map(|it| &it.placement.site).collect();
    let connect = |site| connect_master(context, site).map(Arc::new).map_err(Arc::new);
    sites.into_iter().map(|site| (site.clone(), connect(site))).collect()
}

pub(crate) fn connect_master(context: &Context, site: &SiteName) -> Result<Master> {
    let settings = context.config.site(site.as_str())?.puppet.as_ref();
    Master::new(settings.ok_or_else(|| ConnectError::MasterNotDeclared { site: site.clone() })?)
}

/// Connects to a site, unless its instances are on another machine that has a site of the same
/// name. A change from here would leave the real instances running and create duplicates.
pub(crate) async fn connect_if_present(
    context: &Context,
    environment: &Environment,
    site: &SiteName,
) -> Result<Arc<dyn Provider>> {
    let provider = connect_provider(context, environment, site).await?;
    let is_here = is_present(environment, site, &*provider).await?;
    if is_here { Ok(provider) } else { Err(not_present_error(environment, site)) }
}

pub(crate) async fn is_present(
    environment: &Environment,
    site: &SiteName,
    provider: &dyn Provider,
) -> Result<bool> {
    match environment.model.networks.get(site).filter(|network| network.settled) {
        Some(network) => Ok(provider.has_network(network.value).await?),
        None => Ok(true),
    }
}

pub(crate) fn not_present_error(environment: &Environment, site: &SiteName) -> Error {
    ConnectError::OnAnotherMachine { environment: environment.name.clone(), site: site.clone() }
        .into()
}

pub(crate) fn with_used_sites<'a>(
    environment: &'a Environment,
    mut sites: BTreeSet<&'a SiteName>,
) -> BTreeSet<&'a SiteName> {
    sites.extend(environment.model.networks.keys());
    sites.extend(environment.model.floating_ips.values().map(|it| &it.site));
    sites
}

pub(crate) async fn drift_at(
    environment: &Environment,
    site: &SiteName,
    provider: &dyn Provider,
) -> Result<Vec<Drift>> {
    Ok(provider.drift(&layout_at(environment, site)).await?)
}

pub(crate) fn layout_at(environment: &Environment, site: &SiteName) -> Layout {
    let nothing = Target::teardown();
    let target = environment.latest().map_or(&nothing, |it| &it.target);
    Layout::of(&environment.model, target, site)
}
