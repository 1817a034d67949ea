//! What users tell the supervisor, and what it has to show.

use ancor_compiler::diagnostic::suggest;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::reconcile::{self, Decision, SupervisorRecord};
use crate::state::Context;
use crate::state::environment::find_instance;
use crate::state::health::{self, Sample, Span};
use crate::state::notes::{self, DECISION};
use crate::state::record::decode;
use crate::state::snapshot;
use crate::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Supervision {
    /// Whether a server has checked it lately.
    pub watched: bool,
    pub checked_at: Option<Timestamp>,
    pub paused: bool,
    /// Why the brake is on.
    pub brake: Option<String>,
    pub expires_at: Option<Timestamp>,
}

pub async fn show_supervision(context: &Context, name: &str) -> Result<Supervision> {
    let environment = &snapshot::load(context, name).await?.environment;
    let (supervision, state) = (
        reconcile::load_settings(context, environment).await?,
        SupervisorRecord::load(context, environment).await?.state,
    );
    let is_recent = |it: Timestamp| {
        Timestamp::now().duration_since(it).unsigned_abs() <= context.config.supervisor.absence()
    };
    Ok(Supervision {
        watched: state.at.is_some_and(is_recent),
        checked_at: state.at,
        paused: supervision.is_paused,
        brake: state.circuit_breaker_reason().map(String::from),
        expires_at: supervision.lifetime.map(|it| it.expires_at),
    })
}

/// Oldest first.
pub async fn list_decisions(context: &Context, name: &str) -> Result<Vec<Decision>> {
    snapshot::load(context, name).await?;
    let records = context.store.read(&notes::space(name), &[DECISION]).await?;
    let mut numbered = records.iter().map(decode).collect::<Result<Vec<(u64, Decision)>>>()?;
    numbered.sort_by_key(|it| it.0);
    Ok(numbered.into_iter().map(|it| it.1).collect())
}

/// Oldest first.
pub async fn list_checks(context: &Context, name: &str, instance: &str) -> Result<Vec<Span>> {
    let snapshot = snapshot::load(context, name).await?;
    let id = &find_instance(&snapshot.environment.model, instance)?.placement.id;
    Ok(health::spans(context.store(), name).await?.remove(id).unwrap_or_default())
}

/// Oldest first.
pub async fn list_samples(context: &Context, name: &str, role: &str) -> Result<Vec<Sample>> {
    let snapshot = snapshot::load(context, name).await?;
    let roles =
        snapshot.environment.latest().into_iter().flat_map(|it| it.target.blueprint.roles.keys());
    let roles: Vec<_> = roles.map(|it| it.as_str()).collect();
    if !roles.contains(&role) {
        return Err(Error::NotFound {
            kind: "role",
            name: role.into(),
            help: suggest(role, roles),
        });
    }
    health::samples(context.store(), name, role).await
}
