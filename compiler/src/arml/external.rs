//! Reads `external` roles, whose members are existing hosts that ancor does not manage.

use std::net::Ipv4Addr;

use foldhash::HashMap;

use super::role::Draft;
use crate::diagnostic::Span;
use crate::name::SiteName;
use crate::requirement::{Hook, Host, Implementation, Method, Settings};
use crate::yaml::{Entry, Fields, Reader};

/// The role keys that make sense only if ancor manages the role's instances.
const MANAGED_ONLY_KEYS: [&str; 12] = [
    "min",
    "max",
    "is_public",
    "sites",
    "spread",
    "rollout",
    "volumes",
    "failover",
    "repair",
    "scale",
    "rotate",
    "identity",
];

/// Converts a role that has already been read into an external role.
pub(super) fn read<'a>(
    reader: &mut Reader<'a>,
    external: &Entry<'a>,
    fields: &Fields<'a>,
    draft: &mut Draft<'a>,
) {
    for forbidden in MANAGED_ONLY_KEYS.iter().filter_map(|key| fields.get(key)) {
        let message = format!("an external role cannot have `{}`", forbidden.key);
        reader
            .error("external-role", forbidden.key_span, message)
            .with_related(external.key_span, "ancor does not manage these hosts")
            .with_help("remove it");
    }
    let role = &mut draft.role;
    for export in role.exports.iter().filter(|export| export.channel.number.is_none()) {
        reader
            .error("external-role", export.span, format!("`{}` has no `number`", export.name))
            .with_related(external.key_span, "ancor cannot pick a port for these hosts")
            .with_help("add `number:` with the port that they listen on");
    }
    let is_implied = fields.get("implementations").is_none_or(|it| it.node.is_null());
    for implementation in &mut role.implementations {
        make_external(reader, implementation, is_implied);
    }

    let fields = reader.fields(external, "`external`", &["members", "report_timeout"]);
    // A host's report is its ready check.
    let timeout = fields.get("report_timeout").and_then(|it| reader.duration(it, true));
    for implementation in &mut role.implementations {
        implementation.settings.timeouts.extend(timeout.map(|it| (Hook::Ready, it)));
    }
    let example = "[{ certname: mx1.example.org, address: 192.0.2.25 }]";
    let members = reader.required(external, &fields, "members", example);
    let items = members.map(|it| reader.items(it)).unwrap_or_default();
    for (host, span) in items.iter().filter_map(|item| member(reader, item)) {
        draft.certnames.push((host.certname.clone(), span));
        role.hosts.push(host);
    }
    role.hosts.sort_by(|a, b| a.certname.cmp(&b.certname));
    role.min = items.len().max(members.is_none().into()) as u32;
    (role.max, role.sites) = (Some(role.min), [SiteName::EXTERNAL.into()].into());
    draft.min_span = external.key_span;
}

/// An external host gets a class only if the spec names one, because its master may not have the
/// implied class `role::ROLE::default`.
fn make_external(reader: &mut Reader, implementation: &mut Implementation, is_implied: bool) {
    let Settings { hooks, timeouts, packages, stateful, .. } = &implementation.settings;
    let class = implementation.method.class();
    if class.is_none()
        || !(hooks.is_empty() && timeouts.is_empty() && packages.is_empty() && stateful.is_none())
    {
        let message = "ancor runs nothing on the members of an external role".into();
        reader.error("external-role", implementation.span, message).with_help(
            "keep only `profile`, `puppet_environment`, `data`, `provides` and `requires`",
        );
    }
    let class = class.filter(|_| !is_implied).map(String::from);
    implementation.method = Method::External { class };
}

fn member<'a>(reader: &mut Reader<'a>, item: &Entry<'a>) -> Option<(Host, Span)> {
    let fields = reader.fields(item, "a member", &["certname", "address"]);
    let known = fields.get("certname").or(fields.get("address"));
    let owner = Entry { key: "member", key_span: known.unwrap_or(item).span(), ..*item };
    let address = reader.required(&owner, &fields, "address", "192.0.2.25").and_then(|entry| {
        let text = reader.text(entry)?;
        let address = text.parse::<Ipv4Addr>().ok().filter(|it| !it.is_unspecified());
        if address.is_none() {
            let message = format!("`{text}` is not a host's IPv4 address");
            reader.error("bad-address", entry.span(), message).with_help(
                "firewalls need an address, such as 192.0.2.25; names are not looked up",
            );
        }
        address
    });
    let entry = reader.required(&owner, &fields, "certname", "mx1.example.org")?;
    let certname = reader.text(entry)?;
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    // A certname, followed by `.json`, becomes a file name in a Hiera hierarchy.
    if certname.len() > 250
        || !certname.starts_with(is_plain)
        || !certname.chars().all(|c| is_plain(c) || "._-".contains(c))
    {
        reader
            .error("bad-name", entry.span(), format!("`{certname}` cannot be a certname"))
            .with_help("use at most 250 lower-case letters, digits, `.`, `_` and `-`");
    }
    Some((Host { certname: certname.into(), address: address? }, entry.span()))
}

/// Certnames must be unique, because a host's data is looked up by its certname.
pub(super) fn check_certnames(reader: &mut Reader, drafts: &[Draft]) {
    let mut seen = HashMap::default();
    for (certname, span) in drafts.iter().flat_map(|draft| &draft.certnames) {
        if let Some(other) = seen.insert(certname, *span) {
            reader
                .error("name-clash", *span, format!("`{certname}` is listed twice"))
                .with_related(other, "also here")
                .with_help("a host can have only one role; give that role the channels of both");
        }
    }
}
