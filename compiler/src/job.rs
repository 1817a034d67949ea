//! Jobs: commands that run once on an instance of a role, by hand, on a schedule or in a release.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::name::RoleName;
use crate::policy::Schedule;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// A job with an `image` of its own has a role of its own, under the job's name.
    pub role: RoleName,
    /// `None` runs the command of the job's own image.
    pub run: Option<String>,
    /// The roles whose new instances wait for the job.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub before: BTreeSet<RoleName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Schedule>,
    pub timeout: Duration,
}

impl Job {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);
}
