//! A role's policies for the supervisor: repair, scaling, rotation and schedules.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use serde::{Deserialize, Serialize};

use crate::name::{InstanceId, hash};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub repair: Repair,
    pub tracking: Option<Tracking>,
    pub schedule: Vec<Window>,
    pub rotation: Option<Rotation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repair {
    /// How many consecutive checks must fail before a repair starts.
    pub after: u32,
    /// The actions in the order in which they are tried. `repair: never` leaves this empty.
    pub actions: Vec<Remedy>,
    /// How many more times the last action is tried.
    pub retries: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    Reconfigure,
    Restart,
    Replace,
}

/// Target tracking, which scales a role to keep the average of a metric near a target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tracking {
    pub metric: String,
    pub target: f64,
    /// How far the average may be from the target without scaling, in percent of the target.
    pub tolerance: u32,
    /// The minimum time between two changes of the count.
    pub cooldown: Duration,
    /// How long the load must stay low before each scale-down.
    pub down_after: Duration,
}

/// A recurring period during which a role has a higher `min`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub cron: String,
    /// The length in elapsed time, which a daylight saving change does not affect.
    pub length: Duration,
    pub min: u32,
    pub timezone: String,
}

/// When a job or a backup runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub cron: String,
    pub timezone: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub every: Duration,
    /// The maximum extra time that is added to an instance's lifetime.
    pub jitter: Duration,
}

impl Policy {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Default for Repair {
    fn default() -> Self {
        let actions = vec![Remedy::Reconfigure, Remedy::Restart, Remedy::Replace];
        Self { after: 3, actions, retries: 3 }
    }
}

impl Remedy {
    pub fn participle(self) -> &'static str {
        match self {
            Remedy::Reconfigure => "reconfigured",
            Remedy::Restart => "restarted",
            Remedy::Replace => "replaced",
        }
    }
}

impl Window {
    pub fn is_open(&self, now: Timestamp) -> bool {
        let earliest = Timestamp::from_second(now.as_second() - self.length.as_secs() as i64);
        let start = earliest.ok().and_then(|it| next_time(&self.cron, &self.timezone, it));
        start.is_some_and(|start| start <= now)
    }
}

impl Schedule {
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        next_time(&self.cron, &self.timezone, Timestamp::from_second(time.as_second()).ok()?)
    }
}

/// If a daylight saving change skips a time, it falls at the end of the gap. If the change repeats
/// a time, it counts only once.
fn next_time(cron: &str, timezone: &str, after: Timestamp) -> Option<Timestamp> {
    let after = after.to_zoned_datetime(time_zone(timezone)?);
    Some(parse_cron(cron).ok()?.find_next_occurrence(&after, false).ok()?.timestamp())
}

impl Rotation {
    /// How long an instance lives. The jitter is a hash of its id, so every server agrees on it.
    pub fn lifetime_of(&self, id: &InstanceId) -> Duration {
        self.every + self.jitter.mul_f64((hash([id.as_str()]) % 1000) as f64 / 1000.0)
    }
}

/// Parses five cron fields, or a name such as `@daily`.
pub(crate) fn parse_cron(text: &str) -> Result<Cron, String> {
    let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
    let parser = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build();
    let cron = parser.parse(text).map_err(|error| error.to_string())?;
    match cron.find_next_occurrence(&Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC), true) {
        Ok(_) => Ok(cron),
        Err(_) => Err("no day matches it".into()),
    }
}

/// Uses the time zone database built into ancor, so that every machine gives the same answer.
pub(crate) fn time_zone(name: &str) -> Option<TimeZone> {
    TimeZoneDatabase::bundled().get(name).ok()
}
