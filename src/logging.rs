//! The log on standard error, which `-v` and `ANCOR_LOG` control.

use ancor_conductor::{Error, Result};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The start of the name of every module in our crates. Only those may log, because a library
/// could log a request with its credentials.
const OWN: &str = "ancor";

#[derive(Debug, thiserror::Error)]
#[error(
    "ANCOR_LOG is `{0}`, which is not a log filter. Set it to a level (off, error, warn, info, \
     debug or trace), or to levels for modules, like `info,ancor_sites=debug`"
)]
struct BadFilter(String);

/// `verbosity` is the number of `-v` options. They take precedence over the level in `ANCOR_LOG`.
pub fn start(verbosity: u8, as_json: bool) -> Result<()> {
    let text = std::env::var("ANCOR_LOG").unwrap_or_default();
    let filter = filter(text.trim(), verbosity).ok_or(Error::Malformed(BadFilter(text).into()))?;
    // Reporting that standard error is closed would itself panic.
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let lines = match as_json {
        true => lines.json().flatten_event(true).with_current_span(false).boxed(),
        false => lines.with_target(verbosity > 0).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    Ok(())
}

fn filter(text: &str, verbosity: u8) -> Option<Targets> {
    let asked = if text.is_empty() { Targets::new() } else { text.parse().ok()? };
    let level = match verbosity {
        0 => asked.default_level().unwrap_or(Level::INFO.into()),
        1 => Level::DEBUG.into(),
        _ => Level::TRACE.into(),
    };
    let is_own = asked.iter().all(|(module, _)| module.starts_with(OWN));
    is_own.then(|| Targets::new().with_target(OWN, level).with_targets(asked))
}
