//! Pausing the supervisor, and setting the lifetime of an environment.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::query::{self, Supervision};
use crate::state::Context;
use crate::state::ProtectedAction;
use crate::state::lifetime::Lifetime;
use crate::state::notes::{self, TERMS};
use crate::state::record::put;
use crate::state::snapshot;
use crate::{Error, Result, reconcile};

/// A duration is written like `90m` or `1d12h`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum Instruction {
    Pause,
    Resume,
    /// Remove it this long from now.
    Expire {
        after: String,
    },
    Extend {
        by: String,
    },
    NeverExpire,
}

/// It does not wait for a change that is running.
pub async fn instruct(
    context: &Context,
    name: &str,
    instruction: &Instruction,
    now: Timestamp,
) -> Result<Supervision> {
    let environment = &snapshot::load(context, name).await?.environment;
    let mut supervision = reconcile::load_settings(context, environment).await?;
    let until = |from: Timestamp, text: &str| {
        environment.refuse_if_protected(ProtectedAction::SetLifetime)?;
        let length = Lifetime::parse_length(text);
        let expires_at = length.and_then(|it| from.checked_add(it).ok()).ok_or_else(|| {
            Error::Malformed(format!("`{text}` is not a lifetime. Write one from 1s to 3650d, like `90m`, `8h` or `1d12h`").into())
        })?;
        Ok::<_, Error>(Some(Lifetime { set_at: now, expires_at }))
    };
    match (instruction, supervision.lifetime) {
        (Instruction::Pause, _) => supervision.is_paused = true,
        (Instruction::Resume, _) => supervision.is_paused = false,
        (Instruction::NeverExpire, _) => supervision.lifetime = None,
        (Instruction::Expire { after }, _) => supervision.lifetime = until(now, after)?,
        (Instruction::Extend { by }, Some(it)) => {
            supervision.lifetime = until(it.expires_at.max(now), by)?
        }
        (Instruction::Extend { .. }, None) => {
            return Err(Error::Refused(
                format!("`{name}` does not expire. `ancor environment expire` gives it a lifetime")
                    .into(),
            ));
        }
    }
    context
        .store
        .note(&notes::space(name), vec![put(TERMS, String::new(), Some(&supervision))?])
        .await?;
    query::show_supervision(context, name).await
}
