//! Reads the supervisor's status and its history. Every list is sorted oldest first.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::status::is_recent;
use crate::reconcile::{self, Decision, SupervisorRecord};
use crate::state::environment::find_instance;
use crate::state::health::{Sample, Span};
use crate::state::notes::DECISION;
use crate::state::{Context, decode, snapshot};
use crate::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Supervision {
    /// Whether a server has checked the environment recently.
    pub watched: bool,
    pub checked_at: Option<Timestamp>,
    pub paused: bool,
    /// Why the circuit breaker has tripped, if it has.
    pub brake: Option<String>,
    pub expires_at: Option<Timestamp>,
}

pub async fn show_supervision(context: &Context, name: &str) -> Result<Supervision> {
    let environment = &snapshot::load(context, name).await?.environment;
    let settings = reconcile::load_settings(context, environment).await?;
    let state = SupervisorRecord::load(context, environment).await?.state;
    Ok(Supervision {
        watched: is_recent(context, state.at),
        checked_at: state.at,
        paused: settings.is_paused,
        brake: state.circuit_breaker_reason().map(String::from),
        expires_at: settings.lifetime.map(|it| it.expires_at),
    })
}

pub async fn list_decisions(context: &Context, name: &str) -> Result<Vec<Decision>> {
    snapshot::load(context, name).await?;
    let records = context.notes(name).read(DECISION).await?;
    let mut numbered = records.iter().map(decode).collect::<Result<Vec<(u64, Decision)>>>()?;
    numbered.sort_by_key(|it| it.0);
    Ok(numbered.into_iter().map(|it| it.1).collect())
}

pub async fn list_checks(context: &Context, name: &str, instance: &str) -> Result<Vec<Span>> {
    let snapshot = snapshot::load(context, name).await?;
    let id = &find_instance(&snapshot.environment.model, instance)?.placement.id;
    Ok(context.notes(name).spans().await?.remove(id).unwrap_or_default())
}

pub async fn list_samples(context: &Context, name: &str, role: &str) -> Result<Vec<Sample>> {
    let snapshot = snapshot::load(context, name).await?;
    let latest = snapshot.environment.latest();
    let roles = latest.iter().flat_map(|it| it.target.blueprint.roles.keys()).map(|it| it.as_str());
    if !roles.clone().any(|it| it == role) {
        return Err(Error::unknown("role", role, roles));
    }
    context.notes(name).role_samples(role).await
}
