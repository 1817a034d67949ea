//! Reads the `supervisor` section of `ancor.yaml`.

use std::time::Duration;

use ancor_compiler::yaml::{Entry, Reader};

#[derive(Clone, Debug)]
pub struct SupervisorConfig {
    /// The time between rounds of checks.
    pub interval: Duration,
    /// The time limit for one `ready` or `metrics` hook.
    pub timeout: Duration,
    /// The time between checks for drift.
    pub drift: Duration,
    /// The circuit breaker trips if at least this many instances and over `brake_percent` are down.
    pub brake_count: usize,
    pub brake_percent: usize,
    /// How long before an environment expires the warning is sent.
    pub warn_before: Duration,
}

impl Default for SupervisorConfig {
    fn default() -> Self {
        let [interval, timeout, drift, warn_before] = [10, 10, 60, 3600].map(Duration::from_secs);
        Self { interval, timeout, drift, brake_count: 5, brake_percent: 20, warn_before }
    }
}

impl SupervisorConfig {
    /// The age at which the last round of checks is too old to trust.
    pub fn stale_after(&self) -> Duration {
        (6 * self.interval).max(Duration::from_secs(30))
    }
}

pub(super) fn read<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> SupervisorConfig {
    let keys = ["interval", "timeout", "drift", "brake", "warn_before"];
    let fields = reader.fields(entry, "`supervisor`", &keys);
    let mut config = SupervisorConfig::default();
    let durations = [
        ("interval", &mut config.interval),
        ("timeout", &mut config.timeout),
        ("drift", &mut config.drift),
    ];
    for (key, value) in durations {
        let Some(entry) = fields.get(key) else { continue };
        *value = reader.duration(entry, false).unwrap_or(*value);
        if *value < Duration::from_millis(100) {
            let message = format!("`{key}` is under 100ms");
            reader.error("bad-duration", entry.span(), message).with_help("write it like `10s`");
        }
    }
    let warn_before = fields.get("warn_before").and_then(|it| reader.long_duration(it, false));
    config.warn_before = warn_before.unwrap_or(config.warn_before);
    let Some(entry) = fields.get("brake") else { return config };
    let brake = reader.fields(entry, "`brake`", &["at_least", "over"]);
    let count = brake.get("at_least").and_then(|it| reader.integer(it, "bad-count", 1..=1_000_000));
    let percent = brake.get("over").and_then(|entry| {
        let text = reader.text(entry)?;
        let number = text.trim().strip_suffix('%').and_then(|it| it.trim_end().parse().ok());
        let percent = number.filter(|it| *it <= 100);
        if percent.is_none() {
            reader
                .error("bad-count", entry.span(), format!("`over` cannot be {text}"))
                .with_help("use a whole percentage, such as 20%");
        }
        percent
    });
    config.brake_count = count.map_or(config.brake_count, |it| it as usize);
    config.brake_percent = percent.unwrap_or(config.brake_percent);
    config
}
