//! The time at which an environment expires.

use std::time::Duration;

use ancor_compiler::yaml::duration;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lifetime {
    pub set_at: Timestamp,
    pub expires_at: Timestamp,
}

impl Lifetime {
    /// Accepts a duration of at least one second, written with a unit.
    pub(crate) fn parse_length(text: &str) -> Option<Duration> {
        duration::parse(text).filter(|it| it.as_secs() >= 1 && text.trim().parse::<f64>().is_err())
    }
}
