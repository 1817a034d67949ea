//! Resolves the names in goals and imports to ids, and makes the checks that involve several roles.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::label;
use super::role::{Draft, DraftImport};
use crate::diagnostic::{Severity, Span, suggest};
use crate::requirement::{ChannelId, Goal, Import, MAX_INSTANCES, Role, RoleId};
use crate::yaml::{Entry, Reader};

pub(super) fn goals<'a>(
    reader: &mut Reader<'a>,
    goals: Option<&Entry<'a>>,
    drafts: &[Draft],
) -> Vec<Goal> {
    let mut linked = Vec::new();
    for entry in goals.and_then(|goals| reader.entries(goals)).unwrap_or_default() {
        let fields = reader.fields(&entry, "a goal", &["name", "description", "roles"]);
        let mut roles = Vec::new();
        for item in fields.get("roles").map(|it| reader.items(it)).unwrap_or_default() {
            let name = reader.text(&item);
            roles.extend(name.and_then(|name| find_role(reader, drafts, name, item.span())));
        }
        roles.sort();
        roles.dedup();
        linked.push(Goal { slug: entry.key.into(), label: label(reader, &fields), roles });
    }
    linked.sort_by(|a, b| a.slug.cmp(&b.slug));
    linked
}

pub(super) fn imports(reader: &mut Reader, drafts: Vec<Draft>) -> Vec<Role> {
    let mut linked = Vec::with_capacity(drafts.len());
    for draft in &drafts {
        let (mut imports, mut observes) = (Vec::new(), Vec::new());
        for import in &draft.imports {
            match (import.role, import.observes) {
                ("*", _) => observes.extend(link_wildcard(reader, &drafts, import)),
                (_, true) => observes.extend(link_import(reader, &drafts, &draft.role, import)),
                (_, false) => imports.extend(link_import(reader, &drafts, &draft.role, import)),
            }
        }
        linked.push((imports, observes));
        check_requires(reader, draft);
    }
    check_total(reader, &drafts);
    drafts
        .into_iter()
        .zip(linked)
        .map(|(draft, (imports, observes))| Role { imports, observes, ..draft.role })
        .collect()
}

/// Expands an import of `"*"` into one import for each role that exports any of the channels.
fn link_wildcard(reader: &mut Reader, drafts: &[Draft], import: &DraftImport) -> Vec<Import> {
    if !import.observes {
        let message = "only an `observe` import can use `*` for every role".into();
        reader
            .error("unknown-role", import.span, message)
            .with_help("write `\"*\": { channels: [...], observe: true }`, or name a role");
    }
    let exports = || drafts.iter().flat_map(|it| &it.role.exports).map(|it| it.name.as_str());
    for &(name, span) in import.channels.iter().filter(|it| exports().all(|name| name != it.0)) {
        reader
            .error("nothing-to-observe", span, format!("no role exports `{name}`"))
            .with_severity(Severity::Warning)
            .with_help(suggest(name, exports().collect::<BTreeSet<_>>()));
    }
    let link = |(id, draft): (usize, &Draft)| {
        let is_named = |name: &str| import.channels.iter().any(|it| it.0 == name);
        let named = draft.role.exports.iter().zip(0..).filter(|it| is_named(it.0.name.as_str()));
        let channels: BTreeSet<_> = named.map(|it| ChannelId(it.1)).collect();
        let import = Import { role: RoleId(id), span: import.span, channels, weak: true };
        (!import.channels.is_empty()).then_some(import)
    };
    drafts.iter().enumerate().filter_map(link).collect()
}

fn link_import(
    reader: &mut Reader,
    drafts: &[Draft],
    importer: &Role,
    import: &DraftImport,
) -> Option<Import> {
    let role = find_role(reader, drafts, import.role, import.span)?;
    let Draft { role: exporter, min_span, exports_known, .. } = &drafts[role.0];
    let slug = &exporter.slug;
    if exporter.min == 0 && importer.min > 0 && !import.weak {
        let message = format!("`{slug}` has no instances, but `{}` needs it", importer.slug);
        reader
            .error("needed-role-empty", *min_span, message)
            .with_related(import.span, "imported here")
            .with_help(format!(
                "{}, or make the import weak: `{{ channels: [...], weak: true }}`",
                if exporter.is_external() { "list a member" } else { "raise `min`" }
            ));
    }
    let find_channel = |&(name, span): &(&str, Span)| {
        let found = exporter.exports.binary_search_by(|export| export.name.as_str().cmp(name));
        if found.is_err() && *exports_known {
            let help = match exporter.exports.as_slice() {
                [] => format!("`{slug}` exports nothing; add `{name}` to its `exports`"),
                exports => reader.suggest(name, exports.iter().map(|export| export.name.as_str())),
            };
            reader
                .error("unknown-channel", span, format!("`{slug}` does not export `{name}`"))
                .with_related(exporter.span, format!("`{slug}` is defined here"))
                .with_help(help);
        }
        found.ok().map(ChannelId)
    };
    let channels = import.channels.iter().filter_map(find_channel).collect();
    Some(Import { role, span: import.span, channels, weak: import.weak })
}

pub(super) fn find_role(
    reader: &mut Reader,
    drafts: &[Draft],
    name: &str,
    span: Span,
) -> Option<RoleId> {
    let found = drafts.binary_search_by(|draft| draft.role.slug.as_str().cmp(name));
    if found.is_err() {
        let help = reader.suggest(name, drafts.iter().map(|draft| draft.role.slug.as_str()));
        reader.error("unknown-role", span, format!("there is no role `{name}`")).with_help(help);
    }
    found.ok().map(RoleId)
}

fn check_total(reader: &mut Reader, drafts: &[Draft]) {
    let total: u64 = drafts.iter().map(|draft| u64::from(draft.role.min)).sum();
    if total > MAX_INSTANCES.into()
        && let Some(largest) = drafts.iter().max_by_key(|draft| draft.role.min)
    {
        reader
            .error("bad-count", largest.min_span, format!("this spec has {total} instances"))
            .with_help(format!("an environment holds at most {MAX_INSTANCES}; lower a `min`"));
    }
}

fn check_requires(reader: &mut Reader, draft: &Draft) {
    let imported = || draft.imports.iter().filter(|it| !it.observes).map(|import| import.role);
    for (name, (_, span)) in draft.role.implementations.iter().flat_map(|it| &it.settings.requires)
    {
        if imported().all(|role| role != name.as_str()) {
            let message = format!("`{}` does not import `{name}`", draft.role.slug);
            let help = suggest(name.as_str(), imported());
            reader
                .error("unknown-role", *span, message)
                .with_help(format!("the keys of `requires` are imported roles; {help}"));
        }
    }
}

pub(super) fn check_renames(reader: &mut Reader, drafts: &[Draft]) {
    let mut renames = HashMap::default();
    for Draft { role, renamed_span, .. } in drafts {
        let Some(old) = &role.renamed_from else { continue };
        let existing = drafts.binary_search_by(|draft| draft.role.slug.cmp(old)).ok();
        let (message, other, label) = match (existing, renames.insert(old, *renamed_span)) {
            (Some(at), _) => {
                (format!("`{old}` is still a role"), drafts[at].role.span, "defined here")
            }
            (_, Some(other)) => (format!("`{old}` is renamed twice"), other, "also here"),
            (None, None) => continue,
        };
        reader
            .error("bad-rename", *renamed_span, message)
            .with_related(other, label)
            .with_help("only one role can be `renamed_from` a name, and no role can still have it");
    }
}
