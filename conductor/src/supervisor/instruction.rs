//! Pauses or resumes the supervisor for an environment, and sets the environment's lifetime.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::query::{self, Supervision};
use crate::state::notes::SUPERVISION_SETTINGS;
use crate::state::{Context, Lifetime, ProtectedAction, snapshot};
use crate::{Error, Result, reconcile};

/// A command for an environment's supervisor. Write a duration like `90m` or `1d12h`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum Instruction {
    Pause,
    Resume,
    /// Remove the environment this long from now.
    Expire {
        after: String,
    },
    Extend {
        by: String,
    },
    NeverExpire,
}

/// Takes no lease, so it does not wait for a running change.
pub async fn instruct(
    context: &Context,
    name: &str,
    instruction: &Instruction,
    now: Timestamp,
) -> Result<Supervision> {
    let environment = &snapshot::load(context, name).await?.environment;
    let mut settings = reconcile::load_settings(context, environment).await?;
    let until = |from: Timestamp, text: &str| {
        environment.refuse_if_protected(ProtectedAction::SetLifetime)?;
        let length = Lifetime::parse_length(text);
        let expires_at = length.and_then(|it| from.checked_add(it).ok());
        let expires_at = expires_at.ok_or_else(|| LifetimeError::Invalid { text: text.into() })?;
        Ok::<_, Error>(Some(Lifetime { set_at: now, expires_at }))
    };
    match instruction {
        Instruction::Pause => settings.is_paused = true,
        Instruction::Resume => settings.is_paused = false,
        Instruction::NeverExpire => settings.lifetime = None,
        Instruction::Expire { after } => settings.lifetime = until(now, after)?,
        Instruction::Extend { by } => {
            let lifetime = settings.lifetime.ok_or(LifetimeError::NotSet { name: name.into() })?;
            settings.lifetime = until(lifetime.expires_at.max(now), by)?
        }
    }
    context.notes(name).set(SUPERVISION_SETTINGS, &settings).await?;
    query::show_supervision(context, name).await
}

#[derive(Debug, thiserror::Error)]
enum LifetimeError {
    #[error("`{text}` is not a lifetime. Write one from 1s to 3650d, like `90m`, `8h` or `1d12h`")]
    Invalid { text: String },
    #[error("`{name}` does not expire. `ancor environment expire` gives it a lifetime")]
    NotSet { name: String },
}

impl From<LifetimeError> for Error {
    fn from(error: LifetimeError) -> Self {
        match error {
            LifetimeError::Invalid { .. } => Error::Malformed(error.into()),
            LifetimeError::NotSet { .. } => Error::Refused(error.into()),
        }
    }
}
