//! Collects each channel's secrets, from both the export and the implementation, and checks them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::stateful;
use crate::blueprint::Blueprint;
use crate::credentials::Secrets;
use crate::diagnostic::{Diagnostic, Severity, suggest};
use crate::name::{ChannelName, RoleName};
use crate::requirement::{Export, Implementation, Role, Settings, Spec};
use crate::secret;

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
                    all.insert((&role.slug, &export.name), Secrets::new(owner.clone(), names));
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

/// Records on both sides of a channel the secret parameters that both have, if the exporter can
/// accept several values. Parameters with equal values are left out, since data has only values.
pub(super) fn list_shared_parameters(spec: &Spec, blueprint: &mut Blueprint) {
    let mut names: BTreeMap<&str, Vec<&String>> = BTreeMap::new();
    for (name, value) in spec.values() {
        secret::reference(value).into_iter().for_each(|it| names.entry(it).or_default().push(name));
    }
    names.retain(|_, names| names.len() == 1);
    let mut shared = Vec::new();
    for (importer, role) in blueprint.roles.iter().filter(|_| !names.is_empty()) {
        let held: BTreeSet<_> = role.role_config.secret_parameters().collect();
        for (exporter, link) in &role.role_config.imports {
            let theirs = &blueprint.roles[exporter];
            let both = theirs.role_config.secret_parameters().filter(|it| held.contains(it));
            let both = both.filter(|_| theirs.build.options.accepts_several_secrets);
            for (reference, name) in both.filter_map(|it| names.get_key_value(it)) {
                let sides = link.channels.iter().flat_map(|it| [(importer, it), (exporter, it)]);
                shared.extend(sides.map(|(side, channel)| {
                    (side.clone(), exporter.clone(), channel.clone(), name[0], *reference)
                }));
            }
        }
    }
    for (side, exporter, channel, name, reference) in shared {
        let none = Secrets::new(exporter.clone(), BTreeSet::new());
        blueprint.roles.entry(side).and_modify(|role| {
            let channels =
                Arc::make_mut(&mut role.role_config).secrets.entry(exporter).or_default();
            channels
                .entry(channel)
                .or_insert(none)
                .parameters
                .insert(name.clone(), reference.into());
        });
    }
}

/// Warns about each `rotate_every` that would need downtime, which the supervisor never causes.
pub(super) fn advise_on_rotation(spec: &Spec, blueprint: &Blueprint) -> Vec<Diagnostic> {
    let takes_one =
        |role: &&Role| !blueprint.roles[&role.slug].build.options.accepts_several_secrets;
    let warn = |role: &Role, export: &Export| {
        let message = format!(
            "`{}` of `{}` has `rotate_every`, but the role accepts one value at a time",
            export.name, role.slug
        );
        let help = "the supervisor causes no downtime, so it will not rotate this secret. Make the \
                    service honour `accepted_secrets`, and add `accepts_several_secrets: true`";
        let found = spec.error("rotation-is-downtime", export.span, message).and_help(help);
        Diagnostic { severity: Severity::Warning, ..found }
    };
    let exports = spec.roles().iter().filter(takes_one).flat_map(|role| {
        role.exports.iter().filter(|it| !it.rotate_every.is_empty()).map(move |it| (role, it))
    });
    exports.map(|(role, export)| warn(role, export)).collect()
}

/// Checks the channels in `secrets`, `no_login` and `no_tls`, since a typo would leave a service
/// unprotected. A class's defaults are not checked, because they may name a channel that only some
/// roles export.
pub(super) fn check_channels(spec: &Spec, role: &Role, it: &Implementation) -> Vec<Diagnostic> {
    let exports = || role.exports.iter().map(|export| export.name.as_str());
    let with_secrets = it.settings.secrets.keys().map(|name| ("secrets", name.as_str()));
    let with_no_login = it.settings.no_login.iter().map(|name| ("no_login", name.as_str()));
    let with_no_tls = it.settings.no_tls.iter().map(|name| ("no_tls", name.as_str()));
    let unknown = with_secrets
        .chain(with_no_login)
        .chain(with_no_tls)
        .filter(|it| !exports().any(|own| own == it.1));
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
