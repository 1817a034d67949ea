//! Draws a role's samples as line charts, in a square of 100 by 100 that the page stretches.

use std::collections::BTreeSet;

use ancor_compiler::policy::Tracking;
use ancor_conductor::state::health::Sample;
use serde_json::{Value, json};

const MAX_METRICS: usize = 12;

/// Returns a chart of the role's instance count, followed by a chart for each metric.
pub fn all(samples: &[Sample], tracking: Option<&Tracking>) -> Vec<Value> {
    let [first, .., last] = samples else { return Vec::new() };
    let length = last.at.duration_since(first.at).as_secs_f64().max(0.001);
    let series = |value: &dyn Fn(&Sample) -> Option<f64>| {
        let x = |it: &Sample| 100.0 * it.at.duration_since(first.at).as_secs_f64() / length;
        Vec::from_iter(samples.iter().filter_map(|it| Some((x(it), value(it)?))))
    };
    let counts = [
        ("instances", series(&|it| Some(it.count as f64))),
        ("healthy", series(&|it| Some(it.healthy as f64))),
    ];
    let mut charts = vec![chart("Instances", counts.into(), true)];

    let mut names =
        Vec::from_iter(BTreeSet::from_iter(samples.iter().flat_map(|it| it.metrics.keys())));
    names.sort_by_key(|name| tracking.is_none_or(|it| it.metric != **name));
    for name in names.into_iter().take(MAX_METRICS) {
        let tracked = tracking.filter(|it| it.metric == *name);
        let target = tracked.map(|it| ("target", series(&|_| Some(it.target))));
        let lines =
            [("average", series(&|it| it.metrics.get(name).copied()))].into_iter().chain(target);
        charts.push(chart(name, lines.collect(), false));
    }
    for chart in &mut charts {
        (chart["from"], chart["to"]) = (json!(first.at), json!(last.at));
    }
    charts
}

/// With `steps`, a line keeps each value until the next sample, as a count does.
fn chart(title: &str, lines: Vec<(&str, Vec<(f64, f64)>)>, steps: bool) -> Value {
    let values = || lines.iter().flat_map(|it| &it.1).map(|it| it.1);
    // Adding 0 turns -0 into 0, which prints without a sign.
    let low = -round_up(-values().fold(0.0, f64::min)) + 0.0;
    let high = Some(round_up(values().fold(0.0, f64::max))).filter(|&it| it > low).unwrap_or(1.0);
    let lines = lines.iter().map(|(name, points)| {
        let path = points.iter().enumerate().map(|(nth, (x, value))| {
            let y = 100.0 * (high - value) / (high - low);
            match nth {
                0 => format!("M{x:.2} {y:.1}"),
                _ if steps => format!("H{x:.2}V{y:.1}"),
                _ => format!("L{x:.2} {y:.1}"),
            }
        });
        let now = points.last().map(|it| short(it.1));
        json!({ "name": name, "path": String::from_iter(path), "now": now })
    });
    let lines: Vec<_> = lines.collect();
    json!({ "title": title, "low": short(low), "high": short(high), "lines": lines })
}

/// Returns the next round number above `value`, so that a line never touches the top.
fn round_up(value: f64) -> f64 {
    let unit = 10_f64.powf(value.log10().floor());
    if value > 0.0 { ((value / unit).floor() + 1.0) * unit } else { 0.0 }
}

fn short(value: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M")];
    let (scale, unit) = units.into_iter().find(|it| value.abs() >= it.0).unwrap_or((1.0, ""));
    let digits = if (value / scale).abs() < 1.0 { 3 } else { 1 };
    format!("{:.digits$}", value / scale).trim_end_matches('0').trim_end_matches('.').to_owned()
        + unit
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_holds_every_value_and_has_round_ends() {
        for (values, ends) in [
            ([0.0, 0.0], ["0", "1"]),
            ([3.0, 4.0], ["0", "5"]),
            ([-2.5, 0.04], ["-3", "0.05"]),
            ([1.0, 2.5e6], ["0", "3M"]),
        ] {
            let view =
                chart("it", vec![("average", vec![(0.0, values[0]), (100.0, values[1])])], false);
            assert_eq!([&view["low"], &view["high"]], ends);
        }
    }
}
