//! A role's `rollout` settings, which control how its instances are replaced.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub canaries: Share,
    pub max_in_flight: Share,
    pub max_unavailable: Share,
    /// How long each replacement, and each canary of new data, must stay healthy to count as ready.
    /// With `None`, only canaries are watched, for [`Rollout::DEFAULT_WATCH`].
    #[serde(with = "stored_watch")]
    pub watch: Option<Duration>,
    #[serde(default, skip_serializing_if = "OnFailure::is_default")]
    pub on_failure: OnFailure,
}

/// What ancor does with a change when a role's rollout fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    #[default]
    Halt,
    Rollback,
}

/// An unset `watch` is stored as zero, and that cannot change because blueprint digests cover it.
/// So `watch: 0` is stored as one nanosecond, which no real spec sets.
mod stored_watch {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    const OFF: Duration = Duration::from_nanos(1);

    pub fn serialize<S: Serializer>(watch: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
        watch.map_or(Duration::ZERO, |it| it.max(OFF)).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
        Ok(match Duration::deserialize(from)? {
            Duration::ZERO => None,
            OFF => Some(Duration::ZERO),
            watch => Some(watch),
        })
    }
}

/// A number of a role's instances, given as a count or as a percentage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Share {
    Count(u32),
    Percent(u32),
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            canaries: Share::Count(1),
            max_in_flight: Share::Percent(25),
            max_unavailable: Share::Count(0),
            watch: None,
            on_failure: OnFailure::Halt,
        }
    }
}

impl Rollout {
    pub const DEFAULT_WATCH: Duration = Duration::from_secs(5);
}

impl OnFailure {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Share {
    /// Converts the share to a count, rounding up.
    pub fn of(self, instances: usize) -> usize {
        match self {
            Share::Count(count) => count as usize,
            Share::Percent(percent) => (instances * percent as usize).div_ceil(100),
        }
    }
}
