//! Parses and formats durations such as `30s` and `1h30m`.

use std::time::Duration;

/// Parses a duration from zero to ten years. A number without a unit is in seconds.
pub fn parse(text: &str) -> Option<Duration> {
    let is_digit = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.trim();
    let mut seconds = 0.0;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !is_digit(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(is_digit).unwrap_or(tail.len()));
        let scale = match unit.trim() {
            "" if number == text.trim() => 1.0,
            "ms" => 0.001,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            "d" => 86_400.0,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * scale;
        rest = tail;
    }
    (!text.trim().is_empty() && seconds <= 3650.0 * 86_400.0)
        .then(|| Duration::from_secs_f64(seconds))
}

/// Formats a duration in its two largest units, such as `1d6h`.
pub fn text(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let parts = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "m"),
        (seconds % 60, "s"),
    ];
    let parts = parts.into_iter().skip_while(|it| it.0 == 0).take(2).filter(|it| it.0 > 0);
    match seconds {
        0 => format!("{}ms", duration.as_millis()),
        _ => parts.map(|(count, unit)| format!("{count}{unit}")).collect(),
    }
}
