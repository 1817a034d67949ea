//! Reports the health of each instance, either now or at the supervisor's last check.

use std::collections::{BTreeMap, HashMap};

use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::system::Phase;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::load_read_model;
use crate::Result;
use crate::reconcile::ChangeStatus;
use crate::runtime::inspector::Inspector;
use crate::state::last_backups::LastBackup;
use crate::state::notes::{self, Report};
use crate::state::{Context, Health, Verdict, health};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StatusRow {
    pub name: String,
    pub role: RoleName,
    pub health: Health,
    /// Missing if the instance has not started, or if a change is working on it.
    pub verdict: Option<Verdict>,
    pub detail: String,
    pub metrics: BTreeMap<String, f64>,
    /// How many times the service has exited and been restarted. Null if the instance was not
    /// checked.
    pub restarts: Option<u32>,
    /// The instance's secrets and certificates that are due to be replaced, and what to do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The last good backup of the instance's role. Missing if the role is not backed up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<LastBackup>,
}

/// Runs the ready checks now.
pub async fn status(context: &Context, name: &str) -> Result<Vec<StatusRow>> {
    let view = load_read_model(context, name).await?;
    let environment = view.environment();
    let is_busy = ChangeStatus::of(environment, view.is_locked()) == ChangeStatus::Busy;
    let is_immutable = |it| environment.model.build_of(it).method.is_immutable();
    let with_drift = environment.model.instances.values().any(is_immutable);
    let mut checks =
        Inspector::default().inspect(context, environment, is_busy, with_drift).await.checks;
    let (credentials, now) = (environment.credentials(), Timestamp::now());
    let due =
        Vec::from_iter(credentials.iter().filter_map(|it| Some((&it.holders, it.warning(now)?))));
    let backups = view.last_backups(context).await?;
    let instances = environment.model.by_role().into_values().flatten();
    let rows = instances.filter(|it| !it.placement.site.is_external()).map(|it| {
        let check = checks.remove(&it.placement.id);
        let verdict = check.as_ref().map(|it| it.verdict);
        let (detail, metrics, exits) =
            check.map(|it| (it.detail, it.metrics, it.exits)).unwrap_or_default();
        let detail = match (&it.failure, verdict) {
            (None, _) if it.phase == Phase::Stopped => "a change has stopped it".into(),
            (Some(failure), Some(Verdict::Healthy)) => {
                format!("it passes its check, but has not rejoined since it failed: {failure}")
            }
            (Some(failure), None) => failure.clone(),
            (None, None) if is_busy => "a change is working on it".into(),
            (None, None) => it.error.clone().unwrap_or("it has not started".into()),
            _ => detail,
        };
        let detail = match exits.as_ref().map(|it| &it.reason).filter(|it| !it.is_empty()) {
            Some(reason) if detail.is_empty() => format!("its last run {reason}"),
            _ => detail,
        };
        let (name, role) = (it.placement.name.clone(), it.placement.role.clone());
        let health = Health::of(it, verdict.map(Verdict::health));
        StatusRow {
            warnings: due.iter().filter(|it| it.0.contains(&role)).map(|it| it.1.clone()).collect(),
            backup: backups.get(&role).cloned(),
            name,
            role,
            health,
            verdict,
            detail,
            metrics,
            restarts: exits.map(|it| it.restarts),
        }
    });
    Ok(rows.collect())
}

/// What the Puppet masters and the supervisor have last recorded about each instance.
pub(super) struct LastKnown {
    pub reports: HashMap<InstanceId, Report>,
    /// Empty if the supervisor's last round is too old.
    pub health: HashMap<InstanceId, Health>,
    /// Has the same instances as `health`.
    pub restarts: HashMap<InstanceId, u32>,
}

impl LastKnown {
    pub async fn load(context: &Context, name: &str) -> Result<Self> {
        let notes = context.notes(name);
        let (reports, mut health) = (notes.by_instance(notes::REPORT).await?, HashMap::new());
        let mut restarts = HashMap::new();
        if is_recent(context, notes.get(health::CHECKED).await?) {
            let spans = notes.spans().await?.into_iter();
            health.extend(spans.filter_map(|(id, spans)| Some((id, spans.last()?.health))));
            restarts.extend(health.keys().map(|id| (id.clone(), 0)));
            restarts.extend(notes.restarts().await?);
        }
        Ok(Self { reports, health, restarts })
    }
}

pub(super) fn is_recent(context: &Context, round: Option<Timestamp>) -> bool {
    let age = round.map(|it| Timestamp::now().duration_since(it).unsigned_abs());
    age.is_some_and(|it| it <= context.config.supervisor.stale_after())
}
