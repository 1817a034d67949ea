//! Reads `jobs`. A job that has an image of its own also becomes a role, under the job's name.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::link::find_role;
use super::role::{self, Draft};
use super::{image, implementation, label, policy};
use crate::diagnostic::Span;
use crate::job::Job;
use crate::name::RoleName;
use crate::requirement::Spec;
use crate::yaml::{Entry, Fields, Reader};

const KEYS: &[&str] =
    &["name", "description", "role", "run", "before", "cron", "timezone", "timeout"];
/// The keys that describe a job's own role, besides those of `image::KEYS`.
const OWN_ROLE_KEYS: &[&str] = &[
    "image",
    "imports",
    "version",
    "data",
    "volumes",
    "sites",
    "placement",
    "env",
    "env_file",
    "user",
    "limits",
    "needs",
];

/// A job whose references to roles have not been checked.
pub(super) struct DraftJob<'a> {
    name: &'a str,
    span: Span,
    role_span: Span,
    before: Vec<(&'a str, Span)>,
    job: Job,
}

/// Adds the role of a job with an image to `drafts`.
pub(super) fn read<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    drafts: &mut Vec<Draft<'a>>,
) -> Option<DraftJob<'a>> {
    role::check_name(reader, entry, "job");
    let fields = reader.fields(entry, "a job", &[KEYS, OWN_ROLE_KEYS, image::KEYS].concat());
    label(reader, &fields);
    let run = fields.get("run").and_then(|it| {
        let command = reader.code(it)?;
        if command.trim().is_empty() {
            reader
                .error("empty-hook", it.span(), "`run` is empty".into())
                .with_help("give it a command");
        }
        Some(command.into())
    });
    let listed = fields.get("before").map(|it| reader.items(it)).unwrap_or_default();
    let before: Vec<_> =
        listed.iter().filter_map(|it| Some((reader.text(it)?, it.span()))).collect();
    let timeout = fields.get("timeout").and_then(|it| reader.long_duration(it, false));
    let schedule = policy::schedule(reader, &fields);
    let (role, role_span) = match fields.get("image").filter(|_| fields.get("role").is_none()) {
        Some(image) => add_own_role(reader, entry, image, &fields, drafts)?,
        None => read_role(reader, entry, &fields)?,
    };
    let job = Job {
        role: role.into(),
        run,
        before: before.iter().map(|it| it.0.into()).collect(),
        schedule,
        timeout: timeout.unwrap_or(Job::DEFAULT_TIMEOUT),
    };
    Some(DraftJob { name: entry.key, span: entry.key_span, role_span, before, job })
}

fn read_role<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    fields: &Fields<'a>,
) -> Option<(&'a str, Span)> {
    let role = reader.required(entry, fields, "role", "ROLE")?;
    reader.required(entry, fields, "run", "COMMAND");
    for own in OWN_ROLE_KEYS.iter().chain(image::KEYS).filter_map(|key| fields.get(key)) {
        reader
            .error("bad-job", own.key_span, format!("a job with `role` cannot have `{}`", own.key))
            .with_related(role.key_span, "the job has this role's settings")
            .with_help("remove the key, or give the job an `image` in place of its `role`");
    }
    Some((reader.text(role)?, role.span()))
}

fn add_own_role<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    image: &Entry<'a>,
    fields: &Fields<'a>,
    drafts: &mut Vec<Draft<'a>>,
) -> Option<(&'a str, Span)> {
    if let Some(other) = drafts.iter().find(|it| it.role.slug.as_str() == entry.key) {
        let message = format!("`{}` is both a role and a job with an `image`", entry.key);
        reader
            .error("bad-job", entry.key_span, message)
            .with_related(other.role.span, "the role")
            .with_help("such a job gets a role under its own name, so rename one of them");
        return None;
    }
    let command = ["command", "entrypoint"].iter().find_map(|key| fields.get(key));
    if let Some((run, command)) = fields.get("run").zip(command) {
        reader
            .error(
                "bad-job",
                command.key_span,
                format!("a job with `run` cannot have `{}`", command.key),
            )
            .with_related(run.key_span, "a shell in the image runs this")
            .with_help("remove one of the two keys");
    }
    let settings = fields.without(&["run", "data"]);
    let implementation = implementation::read_for_job(reader, entry, image, &settings);
    let mut draft = role::from_fields(reader, entry, fields.without(&[]), vec![implementation]);
    // The instance only waits for runs, so it has no service to scale or to watch.
    (draft.role.max, draft.role.rollout.watch) = (Some(1), Some(Duration::ZERO));
    drafts.push(draft);
    Some((entry.key, image.span()))
}

pub(super) fn link(
    reader: &mut Reader,
    jobs: Vec<DraftJob>,
    drafts: &[Draft],
) -> BTreeMap<String, (Job, Span)> {
    for DraftJob { name, role_span, before, job, .. } in &jobs {
        before.iter().for_each(|&(role, span)| _ = find_role(reader, drafts, role, span));
        let Some(id) = find_role(reader, drafts, job.role.as_str(), *role_span) else { continue };
        let role = &drafts[id.0].role;
        let (why, help) = if role.is_external() {
            ("is external", "name a role whose instances ancor runs")
        } else if role.min == 0 && !before.is_empty() {
            (
                "may have no instance",
                "raise the role's `min`, or give the job an `image` of its own",
            )
        } else {
            continue;
        };
        let message = format!("`{name}` cannot run in `{}`, which {why}", role.slug);
        reader.error("bad-job", *role_span, message).with_help(help);
    }
    jobs.into_iter().map(|it| (it.name.into(), (it.job, it.span))).collect()
}

/// Refuses a job that must run before a role which has to be ready for that job.
pub(super) fn check_order(reader: &mut Reader, spec: &Spec) {
    let imports = |role: &RoleName| {
        let imports = spec.role(role).into_iter().flat_map(|id| &spec[id].imports);
        Vec::from_iter(imports.filter(|it| !it.weak).map(|it| &spec[it.role].slug))
    };
    for (name, (job, span)) in spec.jobs.iter().filter(|it| !it.1.0.before.is_empty()) {
        // Each entry is a role that the job waits for, and whether that role must be ready.
        let (mut reached, mut next) = (BTreeSet::new(), vec![(&job.role, false)]);
        while let Some((role, must_be_ready)) = next.pop() {
            let exporters = imports(role).into_iter().filter(|it| *it != role).map(|it| (it, true));
            let earlier = spec.jobs.values().filter(|it| it.0.before.contains(role));
            let earlier = earlier.map(|it| (&it.0.role, must_be_ready));
            next.extend(exporters.chain(earlier).filter(|it| reached.insert(*it)));
        }
        let mut others = job.before.iter().filter(|it| **it != job.role);
        if let Some(needed) = others.find(|it| reached.contains(&(*it, true))) {
            let message =
                format!("`{name}` cannot run before `{needed}`, since it needs that role");
            reader.error("bad-job", *span, message).with_help(format!(
                "a job runs once its role's imports are ready. Remove `{needed}` from `before`, run \
                 the job in that role, or make the import weak"
            ));
        }
    }
}
