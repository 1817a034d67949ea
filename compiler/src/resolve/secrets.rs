//! Collects each channel's secrets, from both the export and the implementation, and checks them.

use std::collections::{BTreeMap, BTreeSet};

use super::stateful;
use crate::blueprint::Secrets;
use crate::diagnostic::{Diagnostic, suggest};
use crate::name::{ChannelName, RoleName};
use crate::requirement::{Export, Implementation, Role, Settings, Spec};

/// The secrets of every export that has any, by role and channel name.
pub(super) struct ChannelSecrets<'a>(BTreeMap<(&'a RoleName, &'a ChannelName), Secrets>);

impl<'a> ChannelSecrets<'a> {
    /// `chosen` has the settings of each role's implementation, in the order of the roles.
    pub fn of(spec: &'a Spec, chosen: &[Settings]) -> Self {
        let replicas = spec.roles().iter().filter_map(|it| Some((&spec[it.failover?.0].slug, it)));
        let masters: BTreeMap<_, _> = replicas.collect();
        let mut all = BTreeMap::new();
        for (role, settings) in spec.roles().iter().zip(chosen) {
            // Replicas share their master's secrets, so that importers can log in after a failover.
            let owner = &masters.get(&role.slug).unwrap_or(&role).slug;
            for export in &role.exports {
                let needed = settings.secrets.get(&export.name).into_iter().flatten();
                let names: BTreeSet<_> = export.secrets.iter().chain(needed).cloned().collect();
                if !names.is_empty() {
                    all.insert((&role.slug, &export.name), Secrets { owner: owner.clone(), names });
                }
            }
        }
        Self(all)
    }

    /// The secrets of a role's own channels, and of the channels that it imports.
    pub fn given_to(
        &self,
        spec: &Spec,
        role: &Role,
    ) -> BTreeMap<RoleName, BTreeMap<ChannelName, Secrets>> {
        let own = role.exports.iter().map(|export| (role, export));
        let mut given: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for (exporter, export) in own.chain(stateful::channels(spec, &role.imports)) {
            if let Some(secrets) = self.0.get(&(&exporter.slug, &export.name)) {
                let channels = given.entry(exporter.slug.clone()).or_default();
                channels.insert(export.name.clone(), secrets.clone());
            }
        }
        given
    }
}

/// Checks the channels in `secrets` and `no_login`, since a typo would leave a service unprotected.
/// A class's defaults are not checked, because they may name a channel that only some roles export.
pub(super) fn check_channels(spec: &Spec, role: &Role, it: &Implementation) -> Vec<Diagnostic> {
    let exports = || role.exports.iter().map(|export| export.name.as_str());
    let with_secrets = it.settings.secrets.keys().map(|name| ("secrets", name.as_str()));
    let with_no_login = it.settings.no_login.iter().map(|name| ("no_login", name.as_str()));
    let unknown = with_secrets.chain(with_no_login).filter(|it| !exports().any(|own| own == it.1));
    let report = |(key, name): (&str, &str)| {
        let message = format!("`{key}` names `{name}`, which `{}` does not export", role.slug);
        spec.error("unknown-channel", it.span, message).and_help(suggest(name, exports()))
    };
    unknown.map(report).collect()
}

/// Reports each channel that is open to every address although its service has no login.
pub(super) fn check_public_channels(
    spec: &Spec,
    role: &Role,
    settings: &Settings,
) -> Vec<Diagnostic> {
    let is_open = |it: &&Export| {
        settings.no_login.contains(it.name.as_str())
            && role.public_ranges(it).iter().any(|range| range.prefix_len() == 0)
    };
    let report = |Export { name, span, .. }: &Export| {
        let slug = &role.slug;
        let message =
            format!("`{name}` of `{slug}` asks for no password, and would be open to anyone");
        let help = "give this export `public: false`, or a list of ranges that you trust";
        spec.error("open-channel", *span, message).and_help(help)
    };
    role.exports.iter().filter(is_open).map(report).collect()
}
