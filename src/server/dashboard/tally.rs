//! Summarises each instance's condition as a word and colour, and counts and pages instances.

use std::collections::BTreeMap;

use ancor_compiler::system::Stage;
use ancor_conductor::query::InstanceRow;
use ancor_conductor::state::health::Health;
use serde::Serialize;
use serde_json::{Value, json};

use crate::text::word;

/// An instance's condition, which sets its colour. The most urgent variant comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    Failed,
    Starting,
    Leaving,
    Planned,
    /// The instance became ready, but no supervisor has checked it recently.
    Unchecked,
    Healthy,
}

#[derive(Default)]
pub struct Tally(BTreeMap<Tone, usize>);

impl Tone {
    pub fn of(InstanceRow { facts, .. }: &InstanceRow) -> Self {
        match (facts.stage, facts.planned_stage, facts.health) {
            (Stage::Error, ..) | (.., Health::Failed) => Self::Failed,
            (Stage::Undeploy, ..) | (_, Stage::Undeploy, _) => Self::Leaving,
            (Stage::Undefined, ..) => Self::Planned,
            (Stage::Setup | Stage::Configure, ..) => Self::Starting,
            (Stage::Deploy, _, Health::Healthy) => Self::Healthy,
            (Stage::Deploy, ..) => Self::Unchecked,
        }
    }
}

impl Tally {
    pub fn of<'a>(instances: impl IntoIterator<Item = &'a InstanceRow>) -> Self {
        let mut counts = BTreeMap::new();
        instances.into_iter().for_each(|it| *counts.entry(Tone::of(it)).or_default() += 1);
        Self(counts)
    }

    pub fn worst(&self) -> Tone {
        self.0.keys().next().copied().unwrap_or(Tone::Unchecked)
    }

    /// Returns the data for bar.hbs. Each part has a minimum width, so one failure stays visible.
    pub fn view(&self) -> Value {
        let total: usize = self.0.values().sum();
        let share = |count: usize| (count as f64 / total as f64).max(0.04);
        let (whole, mut x) = (self.0.values().map(|&it| share(it)).sum::<f64>(), 0.0);
        let parts = self.0.iter().map(|(tone, &count)| {
            let width = 100.0 * share(count) / whole;
            let start = format!("{x:.1}");
            x += width;
            json!({ "tone": tone, "x": start, "width": format!("{width:.1}") })
        });
        let parts: Vec<_> = parts.collect();
        let counts: Vec<_> =
            self.0.iter().map(|(tone, count)| format!("{count} {}", word(tone))).collect();
        let text = if total == 0 { "no instances".into() } else { counts.join(", ") };
        json!({ "parts": parts, "text": text, "worst": self.worst(), "total": total })
    }
}

pub fn view(instance: &InstanceRow) -> Value {
    let mut value = json!(instance);
    value["tone"] = json!(Tone::of(instance));
    value
}

/// Returns one page of a list, and the data for pager.hbs.
pub fn paged<T>(all: Vec<T>, asked: &str, size: usize) -> (Vec<T>, Value) {
    let pages = all.len().div_ceil(size).max(1);
    let page = asked.parse().unwrap_or(1).clamp(1, pages);
    let (previous, next) = ((page > 1).then(|| page - 1), (page < pages).then(|| page + 1));
    let pager = (pages > 1)
        .then(|| json!({ "page": page, "pages": pages, "previous": previous, "next": next }));
    (all.into_iter().skip((page - 1) * size).take(size).collect(), json!(pager))
}
