//! Reads a role's `repair`, `scale`, `rotate` and `backup`, and the schedule of a job.

use std::time::Duration;

use super::rollout::percentage;
use crate::backup::BackupPolicy;
use crate::diagnostic::Severity;
use crate::policy::{self, Policy, Remedy, Repair, Rotation, Schedule, Tracking, Window};
use crate::requirement::{MAX_INSTANCES, Role};
use crate::yaml::{Entry, Fields, Reader};

const TRACKING_KEYS: [&str; 5] = ["metric", "target", "tolerance", "cooldown", "down_after"];

/// `role` must be complete except for its `policy`.
pub(super) fn read<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>, role: &Role) -> Policy {
    let mut policy = Policy {
        repair: fields.get("repair").map(|it| repair(reader, it)).unwrap_or_default(),
        rotation: fields.get("rotate").and_then(|it| rotation(reader, it, fields, role)),
        ..Policy::default()
    };
    let Some(entry) = fields.get("scale") else { return policy };
    let scale = reader.fields(entry, "`scale`", &[&TRACKING_KEYS[..], &["schedule"]].concat());
    let windows = scale.get("schedule").map(|it| reader.items(it)).unwrap_or_default();
    policy.schedule = windows.iter().filter_map(|it| window(reader, it, role)).collect();
    if scale.get("schedule").is_none() || TRACKING_KEYS.iter().any(|it| scale.get(it).is_some()) {
        policy.tracking = tracking(reader, entry, &scale);
    }
    if policy.tracking.is_some() && fields.get("max").is_none() {
        let message = format!("`{}` can grow without bound", role.slug);
        reader
            .error("unbounded-scale", entry.key_span, message)
            .with_severity(Severity::Warning)
            .with_help("give it a `max`");
    }
    policy
}

fn repair<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Repair {
    let defaults = Repair::default();
    if !entry.node.is_map() || entry.node.parameter().is_some() {
        let is_never = reader.word(entry, "unknown-repair", &[("never", ())]).is_some();
        return if is_never { Repair { actions: Vec::new(), ..defaults } } else { defaults };
    }
    let fields = reader.fields(entry, "`repair`", &["after", "actions", "retries"]);
    let mut count = |key, min| reader.integer(fields.get(key)?, "bad-count", min..=1000);
    let (after, retries) = (count("after", 1), count("retries", 0));
    let actions = fields.get("actions").map(|entry| {
        let words = [
            ("reconfigure", Remedy::Reconfigure),
            ("restart", Remedy::Restart),
            ("replace", Remedy::Replace),
        ];
        let items = reader.items(entry);
        let actions: Vec<_> = items
            .iter()
            .filter_map(|it| reader.word(&Entry { key: "action", ..*it }, "unknown-repair", &words))
            .collect();
        if items.is_empty() {
            reader
                .error("unknown-repair", entry.span(), "`actions` is empty".into())
                .with_help("list at least one action, or write `repair: never`");
        } else if !actions.is_sorted() {
            let message = "the repair `actions` are out of order".into();
            reader
                .error("unknown-repair", entry.span(), message)
                .with_help("keep the order `reconfigure`, `restart`, `replace`");
        }
        actions
    });
    Repair {
        after: after.unwrap_or(defaults.after),
        retries: retries.unwrap_or(defaults.retries),
        actions: actions.unwrap_or(defaults.actions),
    }
}

fn tracking<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    fields: &Fields<'a>,
) -> Option<Tracking> {
    let metric = reader.required(entry, fields, "metric", "cpu").and_then(|it| reader.text(it));
    let is_usage = matches!(metric, Some("cpu" | "memory"));
    let target = reader.required(entry, fields, "target", "60").and_then(|entry| {
        let help = "use a number above zero, with a point for decimals. \
                    `cpu` and `memory` are in percent";
        reader.parsed(entry, "bad-target", help, |text| {
            let digits = text.strip_suffix('%').filter(|_| is_usage).unwrap_or(text).trim_end();
            digits.parse::<f64>().ok().filter(|it| it.is_normal() && *it > 0.0)
        })
    });
    let tolerance = fields.get("tolerance").and_then(|entry| {
        reader.parsed(entry, "bad-target", "use a whole percentage from 1% to 50%", |text| {
            percentage(text, 1..=50)
        })
    });
    let mut duration = |key| reader.long_duration(fields.get(key)?, true);
    let cooldown = duration("cooldown").unwrap_or(Duration::from_secs(300));
    let down_after = duration("down_after").unwrap_or(3 * cooldown);
    Some(Tracking {
        metric: metric?.into(),
        target: target?,
        tolerance: tolerance.unwrap_or(10),
        cooldown,
        down_after,
    })
}

fn window<'a>(reader: &mut Reader<'a>, item: &Entry<'a>, role: &Role) -> Option<Window> {
    let fields = reader.fields(item, "a schedule", &["cron", "for", "min", "timezone"]);
    reader.required(item, &fields, "cron", r#""0 8 * * MON-FRI""#);
    let schedule = schedule(reader, &fields);
    let length =
        reader.required(item, &fields, "for", "10h").and_then(|it| reader.long_duration(it, false));
    let min = reader.required(item, &fields, "min", "6").and_then(|entry| {
        let min = reader.integer(entry, "bad-count", 1..=MAX_INSTANCES)?;
        if let Some(max) = role.max.filter(|max| min > *max) {
            let message = format!("`min` is {min}, above the role's `max` of {max}");
            reader
                .error("min-above-max", entry.span(), message)
                .with_help("lower `min` or raise `max`");
        }
        Some(min)
    });
    let Schedule { cron, timezone } = schedule?;
    Some(Window { cron, length: length?, min: min?, timezone })
}

/// Reads the keys `cron` and `timezone`.
pub(super) fn schedule<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Option<Schedule> {
    let cron = fields.get("cron").and_then(|entry| {
        let text = reader.text(entry)?.trim();
        if let Err(why) = policy::parse_cron(text) {
            reader
                .error("bad-cron", entry.span(), format!("`{text}` is not a schedule: {why}"))
                .with_help("write minute, hour, day, month and weekday, such as `0 8 * * MON-FRI`");
        }
        Some(text)
    });
    let timezone = fields.get("timezone").and_then(|entry| {
        let name = reader.text(entry)?.trim();
        if policy::time_zone(name).is_none() {
            reader
                .error("unknown-timezone", entry.span(), format!("there is no time zone `{name}`"))
                .with_help("use an IANA name, such as `Europe/Budapest` or `UTC`");
        }
        Some(name)
    });
    if let Some(entry) = fields.get("timezone").filter(|_| fields.get("cron").is_none()) {
        reader
            .error("bad-cron", entry.key_span, "`timezone` has no effect without `cron`".into())
            .with_help("add `cron`, or remove this key");
    }
    Some(Schedule { cron: cron?.into(), timezone: timezone.unwrap_or("UTC").into() })
}

pub(super) fn backup<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> BackupPolicy {
    let fields = reader.fields(entry, "`backup`", &["cron", "timezone", "keep", "allow_downtime"]);
    let allows_downtime = fields.get("allow_downtime").and_then(|it| reader.boolean(it));
    BackupPolicy {
        schedule: schedule(reader, &fields),
        keep: fields.get("keep").and_then(|it| reader.integer(it, "bad-count", 1..=100_000)),
        allows_downtime: allows_downtime == Some(true),
    }
}

fn rotation<'a>(
    reader: &mut Reader<'a>,
    entry: &Entry<'a>,
    role_fields: &Fields<'a>,
    role: &Role,
) -> Option<Rotation> {
    let fields = reader.fields(entry, "`rotate`", &["every", "jitter"]);
    let every = reader
        .required(entry, &fields, "every", "6h")
        .and_then(|it| reader.long_duration(it, false));
    let jitter = fields.get("jitter").and_then(|it| reader.long_duration(it, true));
    let is_stateful = role.implementations.iter().all(|it| it.settings.stateful == Some(true));
    let harm = match role.volumes.is_empty() {
        _ if role_fields.get("failover").is_some() => Some("pauses its writes"),
        false if role.min == 1 => Some("causes downtime"),
        true if is_stateful => Some("loses its data, unless it is a replica"),
        _ => None,
    };
    if let Some(harm) = harm {
        let message = format!("replacing an instance of `{}` {harm}", role.slug);
        reader
            .error("harmful-rotation", entry.key_span, message)
            .with_severity(Severity::Warning)
            .with_help("the supervisor will not do that automatically; remove `rotate`");
    }
    Some(Rotation { every: every?, jitter: jitter.unwrap_or_default() })
}
