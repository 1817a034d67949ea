//! Draws a trace as SVG, with a row for each instance and a bar for each step.

use std::collections::HashMap;
use std::fmt::Write;

use super::{Entry, Outcome, Trace};

/// The width of a character. The text is monospaced, so its size is known without a font.
const CHARACTER: f64 = 7.3;
const ROW: f64 = 24.0;
const TOP: f64 = 62.0;
const MARGIN: f64 = 12.0;
const SPAN: f64 = 900.0;
const FAULT: &str = "#dc2626";

/// Each colour, its word in the legend, and its kinds of step. The last colour is the default.
const COLOURS: [(&str, &str, &[&str]); 6] = [
    ("#c7d2fe", "create", &["create", "promote"]),
    ("#fde68a", "configure", &["configure", "before_rollout", "observe"]),
    ("#7dd3fc", "start", &["start"]),
    ("#86efac", "ready", &["ready"]),
    ("#fdba74", "leave", &["drain", "stop", "detach", "destroy", "demote", "fence", "release"]),
    ("#d1d5db", "other", &[]),
];

impl Trace {
    pub fn timeline(&self) -> String {
        let mut by_start: Vec<_> = self.steps.iter().collect();
        by_start.sort_by(|a, b| a.began.total_cmp(&b.began));
        let (mut rows, mut names) = (HashMap::new(), Vec::new());
        for name in by_start.iter().map(|it| row_of(it)) {
            rows.entry(name.clone()).or_insert_with(|| {
                names.push(name);
                names.len() - 1
            });
        }
        let longest = names.iter().map(|it| it.chars().count()).max().unwrap_or(0);
        let left = 2.0 * MARGIN + CHARACTER * longest as f64;
        let end = self.steps.iter().map(|it| it.ended).fold(0.001, f64::max);
        let x = |time: f64| left + SPAN * time.clamp(0.0, end) / end;
        let bottom = TOP + ROW * names.len() as f64;

        let mut body = self.heading();
        for (nth, name) in names.iter().enumerate() {
            let (y, name) = (TOP + ROW * nth as f64, escaped(name));
            let fill = if nth % 2 == 0 { "#f3f4f6" } else { "none" };
            let _ = writeln!(
                body,
                r#"<rect y="{y}" width="100%" height="{ROW}" fill="{fill}"/><text x="{MARGIN}" y="{}">{name}</text>"#,
                y + 16.0
            );
        }
        let is_simulated = self.head.provider.is_none();
        let interval = if is_simulated { tick(end).ceil() } else { tick(end) };
        for time in (0..=10).map(|it| f64::from(it) * interval).take_while(|it| *it <= end) {
            let (x, unit) = (x(time), if is_simulated { "" } else { "s" });
            let _ = writeln!(
                body,
                r##"<path d="M{x:.1} {TOP}V{bottom}" stroke="#d1d5db"/><text x="{x:.1}" y="{}" text-anchor="middle" fill="#4b5563">{}{unit}</text>"##,
                bottom + 16.0,
                (time * 1e4).round() / 1e4
            );
        }
        // Faults are drawn last, so that no other bar covers them.
        by_start.sort_by_key(|it| it.outcome != Outcome::Done);
        for entry in by_start {
            let y = TOP + ROW * rows[&row_of(entry)] as f64 + 3.0;
            body += &bar(entry, x(entry.began), x(entry.ended), y);
        }
        let (width, height) = ((left + SPAN + 3.0 * MARGIN).ceil(), bottom + 28.0);
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" fill="#111827">
<rect width="100%" height="100%" fill="#ffffff"/>
{body}</svg>"##
        )
    }

    /// The title and the legend.
    fn heading(&self) -> String {
        let (environment, revision) = (&self.head.environment, self.head.revision);
        let title = self.finding.clone().unwrap_or(format!("{environment}, revision {revision}"));
        let title = escaped(&title.chars().take(120).collect::<String>());
        let mut text = format!(r#"<text x="{MARGIN}" y="22" font-weight="bold">{title}</text>"#);
        let mut x = MARGIN;
        let legend = COLOURS.iter().map(|it| (it.0, it.1)).chain([(FAULT, "failure or fault")]);
        for (fill, word) in legend {
            let _ = writeln!(
                text,
                r#"<rect x="{x:.1}" y="36" width="12" height="12" fill="{fill}"/><text x="{:.1}" y="46">{word}</text>"#,
                x + 16.0
            );
            x += 32.0 + CHARACTER * word.len() as f64;
        }
        text
    }
}

fn row_of(Entry { step, .. }: &Entry) -> String {
    match &step.instance {
        Some(name) => format!("{} {name}", step.subject),
        None if step.kind == "firewall" => format!("firewall of {}", step.subject),
        None => format!("network at {}", step.subject),
    }
}

fn bar(entry: &Entry, from: f64, to: f64, y: f64) -> String {
    let (kind, width) = (entry.step.kind.as_str(), (to - from).max(3.0));
    let colour = COLOURS.iter().find(|it| it.2.contains(&kind)).unwrap_or(&COLOURS[5]).0;
    let (fill, text_colour) =
        if entry.outcome == Outcome::Done { (colour, "#111827") } else { (FAULT, "#ffffff") };
    let fits = CHARACTER * kind.len() as f64 + 6.0 < width;
    format!(
        r##"<g><title>macrostep {}: {}</title><rect x="{from:.1}" y="{y}" width="{width:.1}" height="18" rx="2" fill="{fill}" stroke="#6b7280" stroke-width="0.5"/><text x="{:.1}" y="{}" fill="{text_colour}">{}</text></g>
"##,
        entry.macrostep,
        escaped(&entry.to_string()),
        from + 3.0,
        y + 13.0,
        escaped(if fits { kind } else { "" }),
    )
}

/// Returns a round interval that divides `length` into at most ten parts.
fn tick(length: f64) -> f64 {
    let unit = 10_f64.powf((length / 10.0).log10().floor());
    let mut intervals = [1.0, 2.0, 5.0].into_iter().map(|it| it * unit);
    intervals.find(|it| it * 10.0 >= length).unwrap_or(10.0 * unit)
}

fn escaped(text: &str) -> String {
    let text =
        text.replace(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'), " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
