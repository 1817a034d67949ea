//! The sites of an environment: connecting to them, and what lowering must know of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;
use ancor_sites::layout::{Drift, Layout};
use ancor_sites::provider::{Owner, Provider, Providers};

use super::master::Master;
use crate::state::Context;
use crate::state::environment::Environment;
use crate::state::secrets;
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
    if let Some(known) =
        known.filter(|it| !declared.as_ref().is_ok_and(|site| site.provider() == *it))
    {
        return Err(Error::Refused(
            format!(
                "the environment `{}` is on the site `{site}`. Declare that in ancor.yaml again, \
             with `provider: {known}`",
                environment.name
            )
            .into(),
        ));
    }
    let secret = secrets::ssh_secret(context, environment).map_err(|error| error.to_string());
    let (host_keys, ssh_secret) =
        (&environment.model.host_keys, secret.as_deref().map_err(String::as_str));
    let owner = Owner {
        host_keys,
        ssh_secret,
        first_home: environment.header.home.as_deref(),
        ..Owner::new(&environment.header.id, &environment.name, &context.home)
    };
    Ok(context.connector.connect(declared?, owner).await?)
}

/// The masters of the sites where a model has instances that one configures.
pub(crate) fn connect_masters(
    context: &Context,
    model: &SystemModel,
) -> BTreeMap<SiteName, Result<Arc<Master>, String>> {
    let agents = model
        .instances
        .values()
        .filter(|it| matches!(model.build_of(it).method, Method::Agent { .. }));
    let sites: BTreeSet<_> = agents.map(|it| &it.placement.site).collect();
    let connect = |site: &SiteName| {
        connect_master(context, site).map(Arc::new).map_err(|error| error.to_string())
    };
    sites.into_iter().map(|site| (site.clone(), connect(site))).collect()
}

pub(crate) fn connect_master(context: &Context, site: &SiteName) -> Result<Master> {
    Master::new(context.config.site(site.as_str())?.puppet.as_ref().ok_or_else(|| {
        Error::Site(format!(
            "a Puppet master configures instances at `{site}`. Declare its `puppet` in ancor.yaml again"
        ).into())
    })?)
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

pub(crate) fn not_present(environment: &Environment, site: &SiteName) -> Error {
    Error::Site(format!(
        "the instances of `{}` at the site `{site}` are not on this machine. Run this where they \
         are. If they are gone for good, remove the environment with --force",
        environment.name
    ).into())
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
