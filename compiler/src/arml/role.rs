//! Reads one role, and makes the checks that do not involve other roles.

use super::{channel, external, implementation, is_plain_name, label, policy, rollout, volume};
use crate::diagnostic::Span;
use crate::name::SiteName;
use crate::requirement::{HostRules, Implementation, MAX_INSTANCES, Role};
use crate::yaml::{Entry, Fields, Reader};

const KEYS: &[&str] = &[
    "name",
    "description",
    "min",
    "max",
    "is_public",
    "version",
    "data",
    "exports",
    "imports",
    "implementations",
    "sites",
    "spread",
    "placement",
    "renamed_from",
    "rollout",
    "external",
    "volumes",
    "failover",
    "repair",
    "scale",
    "rotate",
    "identity",
    "backup",
];

/// A host name has at most 63 characters, and an instance's name adds a dash and eight hex digits.
const MAX_NAME_LEN: usize = 54;

/// A role whose references to other roles are still names. `link` turns them into ids.
pub(super) struct Draft<'a> {
    pub role: Role,
    pub min_span: Span,
    /// False if an error may have hidden some of the role's exports.
    pub exports_known: bool,
    pub imports: Vec<DraftImport<'a>>,
    pub sites: Vec<(&'a str, Span)>,
    pub renamed_span: Span,
    pub certnames: Vec<(String, Span)>,
    pub failover: Option<(&'a str, Span)>,
}

pub(super) struct DraftImport<'a> {
    pub role: &'a str,
    pub span: Span,
    pub channels: Vec<(&'a str, Span)>,
    pub weak: bool,
    pub observes: bool,
}

pub(super) fn read<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Draft<'a> {
    check_name(reader, entry, "role");
    let fields = reader.fields(entry, "a role", KEYS);
    let implementations = implementation::read_all(reader, entry, &fields);
    from_fields(reader, entry, fields, implementations)
}

/// `kind` is `role` or `job`.
pub(super) fn check_name(reader: &mut Reader, entry: &Entry, kind: &str) {
    if !is_plain_name(entry.key) || entry.key.len() > MAX_NAME_LEN {
        let message = format!("`{}` cannot be a {kind}'s name", entry.key);
        reader.error("bad-name", entry.key_span, message).with_help(format!(
            "instances are named after their {kind}: use at most {MAX_NAME_LEN} ASCII letters, \
             digits, `_` and `-`, starting with a letter or digit"
        ));
    }
}

pub(super) fn from_fields<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    fields: Fields<'a>,
    implementations: Vec<Implementation>,
) -> Draft<'a> {
    let mut count = |key| {
        let entry = fields.get(key)?;
        Some((reader.integer(entry, "bad-count", 0..=MAX_INSTANCES)?, entry.span()))
    };
    let (min, max) = (count("min"), count("max"));
    match (min, max) {
        (Some((min, min_span)), Some((max, max_span))) if min > max => {
            reader
                .error("min-above-max", min_span, format!("`min` is {min}, above `max`"))
                .with_related(max_span, format!("`max` is {max}"))
                .with_help("lower `min` or raise `max`");
        }
        (None, Some((0, span))) if fields.get("min").is_none() => {
            reader
                .error("min-above-max", span, "`max` is 0, below the default `min` of 1".into())
                .with_help("add `min: 0`, or raise `max`");
        }
        _ => {}
    }

    let exports = match fields.get("exports") {
        Some(exports) => channel::read_all(reader, exports),
        None => (!fields.has_errors()).then(Vec::new),
    };
    let imports = fields.get("imports").and_then(|it| reader.entries(it)).unwrap_or_default();
    let sites = fields.get("sites").map(|it| reader.items(it)).unwrap_or_default();
    let sites: Vec<_> = sites.iter().filter_map(|it| Some((reader.text(it)?, it.span()))).collect();
    for &(_, span) in sites.iter().filter(|(site, _)| *site == SiteName::EXTERNAL) {
        reader
            .error("reserved-name", span, "`external` is not a site".into())
            .with_help("list hosts that exist already under the role's `external: { members: }`");
    }
    let volumes = fields.get("volumes").map(|it| volume::read_all(reader, it));
    let mut has_word = |key, code, word| {
        fields.get(key).and_then(|it| reader.word(it, code, &[(word, ())])).is_some()
    };
    let is_stable = has_word("identity", "bad-identity", "stable");
    let spreads = has_word("spread", "unknown-spread", "zone");
    let (renamed, rollout) = (fields.get("renamed_from"), fields.get("rollout"));
    let mut draft = Draft {
        certnames: Vec::new(),
        failover: fields.get("failover").and_then(|it| Some((reader.text(it)?, it.span()))),
        renamed_span: renamed.map_or(entry.key_span, Entry::span),
        min_span: min.map_or(entry.key_span, |(_, span)| span),
        exports_known: exports.is_some(),
        imports: imports.iter().map(|import| read_import(reader, import)).collect(),
        role: Role {
            slug: entry.key.into(),
            span: entry.key_span,
            label: label(reader, &fields),
            min: min.map_or(1, |(min, _)| min),
            max: max.map(|(max, _)| max),
            is_public: fields.get("is_public").and_then(|it| reader.boolean(it)).unwrap_or(false),
            version: reader.string(&fields, "version"),
            data: implementation::data(reader, &fields),
            exports: exports.unwrap_or_default(),
            imports: Vec::new(),
            observes: Vec::new(),
            is_stable,
            implementations,
            sites: sites.iter().map(|&(site, _)| site.into()).collect(),
            spreads,
            placement: fields
                .get("placement")
                .map(|it| read_placement(reader, it))
                .unwrap_or_default(),
            renamed_from: renamed.and_then(|it| reader.text(it)).map(Into::into),
            rollout: rollout.map(|it| rollout::read(reader, it)).unwrap_or_default(),
            rollout_span: rollout.unwrap_or(entry).key_span,
            hosts: Vec::new(),
            volumes: volumes.unwrap_or_default(),
            failover: None,
            policy: Default::default(),
            backup: fields.get("backup").map(|it| (policy::backup(reader, it), it.key_span)),
        },
        sites,
    };
    let Role { is_public, exports, .. } = &mut draft.role;
    if !*is_public && exports.iter().any(|it| it.public.as_ref().is_some_and(|it| !it.is_empty())) {
        *is_public = true;
        exports.iter_mut().for_each(|it| _ = it.public.get_or_insert_default());
    }
    draft.role.policy = policy::read(reader, &fields, &draft.role);
    if let Some(entry) = fields.get("external") {
        external::read(reader, entry, &fields, &mut draft);
    }
    draft
}

fn read_placement<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> HostRules {
    let fields = reader.fields(entry, "`placement`", &["labels", "alone"]);
    let alone = fields.get("alone").and_then(|it| reader.boolean(it)) == Some(true);
    HostRules { labels: reader.texts_by_key(&fields, "labels"), alone }
}

fn read_import<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> DraftImport<'a> {
    let (listed, weak, observes) = if entry.node.is_map() {
        let fields = reader.fields(entry, "an import", &["channels", "weak", "observe"]);
        let [weak, observes] = ["weak", "observe"]
            .map(|key| fields.get(key).and_then(|it| reader.boolean(it)) == Some(true));
        (reader.required(entry, &fields, "channels", "[CHANNEL]").cloned(), weak, observes)
    } else {
        (Some(entry.clone()), false, false)
    };
    let items = listed.as_ref().map(|listed| reader.items(listed));
    if items.as_ref().is_some_and(Vec::is_empty) {
        let message = format!("the import of `{}` names no channel", entry.key);
        reader
            .error("missing-key", entry.key_span, message)
            .with_help(format!("write `{}: CHANNEL`, or a list of channels", entry.key));
    }
    let named = items.iter().flatten().filter_map(|item| Some((reader.text(item)?, item.span())));
    DraftImport {
        role: entry.key,
        span: entry.key_span,
        channels: named.collect(),
        weak: weak || observes,
        observes,
    }
}
