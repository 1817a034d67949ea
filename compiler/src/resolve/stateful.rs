//! Checks on roles that hold data, which need to know the chosen implementations.

use std::collections::BTreeSet;

use crate::blueprint::Blueprint;
use crate::diagnostic::{Diagnostic, Severity};
use crate::name::RoleName;
use crate::requirement::{Export, Hook, Import, Role, Spec};

pub(super) fn imported<'a>(
    spec: &'a Spec,
    role: &'a Role,
) -> impl Iterator<Item = (&'a Role, &'a Export)> {
    channels(spec, &role.imports).chain(channels(spec, &role.observes))
}

pub(super) fn channels<'a>(
    spec: &'a Spec,
    imports: &'a [Import],
) -> impl Iterator<Item = (&'a Role, &'a Export)> {
    imports.iter().flat_map(move |import| {
        let exporter = &spec[import.role];
        import.channels.iter().map(move |&id| (exporter, &exporter[id]))
    })
}

/// Checks that the master or the replica of each `failover` has the hooks that a failover needs. A
/// class that is only assumed to exist cannot be inspected, so it is assumed to have them.
pub(super) fn check_failovers(
    spec: &Spec,
    blueprint: &Blueprint,
    has_trusted_class: impl Fn(&RoleName) -> bool,
) -> Vec<Diagnostic> {
    let check = |master: &Role| {
        let (replica, span) = master.failover?;
        let both = [&master.slug, &spec[replica].slug];
        let has = |hook: &Hook| {
            both.iter().any(|role| {
                blueprint.roles.get(*role).is_none_or(|it| it.build.hooks.contains_key(hook))
                    || has_trusted_class(role)
            })
        };
        let missing =
            [Hook::Demote, Hook::Position, Hook::Promote].into_iter().find(|it| !has(it))?;
        let message =
            format!("neither `{}` nor `{}` has a `{}` hook", both[0], both[1], missing.key());
        let help = "add it: a failover needs `demote`, `position` and `promote` to lose no writes";
        Some(spec.error("bad-failover", span, message).and_help(help))
    };
    spec.roles().iter().filter_map(check).collect()
}

/// Gives advice about channels that give access to stored data but have no secret.
pub(super) fn advise(spec: &Spec, blueprint: &Blueprint) -> Vec<Diagnostic> {
    let keeps_data = |role: &Role| {
        !role.volumes.is_empty() || blueprint.roles[&role.slug].build.options.stateful
    };
    // A role that exports a channel that it also imports is treated as a replica of its exporter.
    let leads_to_data = |role: &Role, export: &Export| {
        keeps_data(role)
            || imported(spec, role).any(|(from, it)| it.name == export.name && keeps_data(from))
    };
    let (mut advice, mut seen) = (Vec::new(), BTreeSet::new());
    let public = spec.roles().iter().flat_map(|role| {
        let public = role.exports.iter().filter(|it| !role.public_ranges(it).is_empty());
        public.map(move |it| (role, it))
    });
    for (role, export) in public.chain(spec.roles().iter().flat_map(|role| imported(spec, role))) {
        let own = blueprint.roles[&role.slug].role_config.secrets.get(&role.slug);
        if !own.is_some_and(|it| it.contains_key(&export.name))
            && seen.insert((&role.slug, &export.name))
            && leads_to_data(role, export)
        {
            let channel = format!("`{}` of `{}`", export.name, role.slug);
            let message = match role.public_ranges(export).is_empty() {
                true => format!("only the firewall guards {channel}"),
                false => format!("{channel} is public, and has no secret"),
            };
            let help = "if the service takes a password, add `secrets: [password]`";
            let found = spec.error("no-secret", export.span, message).and_help(help);
            advice.push(Diagnostic { severity: Severity::Advice, ..found });
        }
    }
    advice.sort_by_key(Diagnostic::span);
    advice
}
