//! Reads a role's `rollout`.

use std::ops::RangeInclusive;

use crate::requirement::{MAX_INSTANCES, OnFailure, Rollout, Share};
use crate::yaml::{Entry, Reader};

const KEYS: &[&str] = &["canaries", "max_in_flight", "max_unavailable", "watch", "on_failure"];

pub(super) fn read<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Rollout {
    let (fields, defaults) = (reader.fields(entry, "`rollout`", KEYS), Rollout::default());
    let watch = fields.get("watch").and_then(|it| reader.duration(it, true));
    let words = [("halt", OnFailure::Halt), ("rollback", OnFailure::Rollback)];
    let on_failure =
        fields.get("on_failure").and_then(|it| reader.word(it, "unknown-on-failure", &words));
    let mut share = |key, min| share(reader, fields.get(key)?, min);
    Rollout {
        canaries: share("canaries", 0).unwrap_or(defaults.canaries),
        max_in_flight: share("max_in_flight", 1).unwrap_or(defaults.max_in_flight),
        max_unavailable: share("max_unavailable", 0).unwrap_or(defaults.max_unavailable),
        watch,
        on_failure: on_failure.unwrap_or_default(),
    }
}

fn share<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>, min: u32) -> Option<Share> {
    if !reader.text(entry)?.trim().ends_with('%') {
        return reader.integer(entry, "bad-count", min..=MAX_INSTANCES).map(Share::Count);
    }
    let help = format!("use a whole percentage from {min}% to 100%, or a count");
    reader.parsed(entry, "bad-count", &help, |text| percentage(text, min..=100)).map(Share::Percent)
}

pub(super) fn percentage(text: &str, range: RangeInclusive<u32>) -> Option<u32> {
    text.strip_suffix('%')?.trim_end().parse().ok().filter(|it| range.contains(it))
}
