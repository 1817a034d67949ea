//! The entries of the supervisor's decision log, which operators read.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Topic;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    pub at: Timestamp,
    pub kind: DecisionKind,
    /// What the decision is about: an instance, a role, a revision or the environment.
    pub subject: String,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DecisionKind {
    Ready,
    Failed,
    /// The supervisor takes no action for now.
    Wait,
    Withdraw,
    Reconfigure,
    Restart,
    Replace,
    FailOver,
    /// The supervisor corrects drift.
    Restore,
    /// The supervisor finishes one of its own changes that had failed.
    Settle,
    Repaired,
    GiveUp,
    /// The change that the supervisor wanted could not be planned.
    Refused,
    #[serde(rename = "brake")]
    CircuitBreaker,
    Release,
    Scale,
    Scaled,
    Rotate,
    Expiring,
    Remove,
    /// A request is waiting for approval. `requested` and `denied` appear only in notifications.
    Requested,
    Denied,
}

impl DecisionKind {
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
