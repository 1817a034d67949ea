//! Decides which roles get certificates, and checks that their instances can have one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::stateful::imported;
use crate::blueprint::Blueprint;
use crate::credentials::Tls;
use crate::diagnostic::Diagnostic;
use crate::name::{ChannelName, RoleName};
use crate::requirement::{Export, Hook, Role, Settings, Spec, TlsMode};

/// Lowering fills in the authority and the serial.
pub(super) fn add_certificates(spec: &Spec, blueprint: &mut Blueprint) -> Vec<Diagnostic> {
    let mut allowed: BTreeMap<(&RoleName, &ChannelName), BTreeSet<RoleName>> = BTreeMap::new();
    for role in spec.roles() {
        for (exporter, export) in imported(spec, role).filter(|it| it.1.channel.tls.is_some()) {
            allowed.entry((&exporter.slug, &export.name)).or_default().insert(role.slug.clone());
        }
    }
    let mut errors = Vec::new();
    for role in spec.roles() {
        let own = role.exports.iter().map(|export| (role, export));
        let first = own.chain(imported(spec, role)).find(|it| it.1.channel.tls.is_some());
        let Some(((exporter, export), resolved)) = first.zip(blueprint.roles.get_mut(&role.slug))
        else {
            continue;
        };
        let build = &resolved.build;
        if resolved.is_external() || build.method.is_immutable() {
            errors.push(no_certificate(spec, role, exporter, export));
            continue;
        }
        let mutual = role.exports.iter().filter(|it| it.channel.tls == Some(TlsMode::Mutual));
        let allowed_roles = mutual.map(|it| {
            (it.name.clone(), allowed.remove(&(&role.slug, &it.name)).unwrap_or_default())
        });
        let is_read_at_start =
            build.method.container().is_some() && !build.hooks.contains_key(&Hook::Reload);
        Arc::make_mut(&mut resolved.role_config).tls = Some(Tls {
            role: role.slug.clone(),
            authority: 0,
            also_trusted: BTreeSet::new(),
            serial: 0,
            allowed_roles: allowed_roles.collect(),
            is_read_at_start,
        });
    }
    errors
}

/// Reports each channel with `tls` on which the service would speak plaintext all the same.
pub(super) fn check_support(spec: &Spec, role: &Role, settings: &Settings) -> Vec<Diagnostic> {
    let is_plaintext =
        |it: &&Export| it.channel.tls.is_some() && settings.no_tls.contains(it.name.as_str());
    let report = |Export { name, span, .. }: &Export| {
        let message = format!("the implementation of `{}` has no TLS on `{name}`", role.slug);
        let help = "remove `tls` from this export, or choose an implementation that supports it";
        spec.error("no-tls", *span, message).and_help(help)
    };
    role.exports.iter().filter(is_plaintext).map(report).collect()
}

fn no_certificate(spec: &Spec, role: &Role, exporter: &Role, export: &Export) -> Diagnostic {
    let (slug, channel) = (&role.slug, &export.name);
    let message = format!(
        "`{channel}` of `{}` has `tls`, but ancor cannot give `{slug}` a certificate",
        exporter.slug
    );
    let help = "a key is made on its instance, and ancor runs nothing on an external member or with \
                `user_data`. Use a channel without `tls`, and give the role its certificate as data";
    spec.error("no-certificate", export.span, message).and_help(help)
}
