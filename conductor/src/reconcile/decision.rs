//! One entry in the supervisor's record.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Topic;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    pub at: Timestamp,
    pub kind: DecisionKind,
    /// An instance, a role, a revision or the environment.
    pub subject: String,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DecisionKind {
    Ready,
    Failed,
    /// To leave something as it is for now.
    Wait,
    Withdraw,
    Reconfigure,
    Restart,
    Replace,
    FailOver,
    /// To undo drift.
    Restore,
    /// To bring an unfinished change of its own to an end.
    Settle,
    Repaired,
    GiveUp,
    /// An order could not be planned.
    Refused,
    #[serde(rename = "brake")]
    CircuitBreaker,
    Release,
    Scale,
    Scaled,
    Rotate,
    Expiring,
    Remove,
    /// A request for an environment is waiting for an approval. This and the next are only notified.
    Requested,
    Denied,
}

impl DecisionKind {
    /// What it is notified as.
    pub fn topic(self) -> Option<Topic> {
        match self {
            Self::Ready => Some(Topic::Ready),
            Self::Failed | Self::GiveUp | Self::Refused => Some(Topic::Failed),
            Self::Repaired => Some(Topic::Repaired),
            Self::Scaled => Some(Topic::Scaled),
            Self::CircuitBreaker => Some(Topic::Braked),
            Self::Expiring => Some(Topic::Expiring),
            Self::Remove => Some(Topic::Expired),
            Self::Requested => Some(Topic::Requested),
            Self::Denied => Some(Topic::Denied),
            _ => None,
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, subject, reason, .. } = self;
        let kind = serde_json::to_value(kind).map_err(|_| fmt::Error)?;
        write!(f, "{} {subject}: {reason}", kind.as_str().unwrap_or_default().replace('_', " "))
    }
}
