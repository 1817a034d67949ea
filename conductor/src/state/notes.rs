//! Notes are records about an environment that are written without its lease, such as Puppet
//! reports and requests to halt. They have a space of their own, so they make no plan stale.

use std::collections::{BTreeSet, HashMap};

use ancor_compiler::name::{Digest, InstanceId};
use ancor_compiler::system::SystemModel;
use ancor_store::{Record, Store, Write};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{StateError, decode, health, job_runs, last_backups, put, put_only, record};
use crate::Result;

pub(crate) const PREFIX: &str = "@notes/";
pub(crate) const REPORT: &str = "report";
/// Holds the facts from an instance's last Puppet run.
pub(crate) const FACTS: &str = "facts";
/// Holds an [`AwaitedReport`] for an external member.
pub(crate) const AWAITED_REPORT: &str = "awaited_report";
/// Holds the id of the change or the withdrawal that must halt.
pub(crate) const HALT: &str = "halt";
/// Holds instances to withdraw. The change checks them again, so an outdated request is harmless.
pub(crate) const WITHDRAW: &str = "withdraw";
/// Holds the revision that a withdrawal will create, while the supervisor runs the withdrawal.
pub(crate) const WITHDRAWING: &str = "withdrawing";
/// Holds a version that the agent of every instance is known to have reached.
pub(crate) const AGENT_VERSION: &str = "agent";
/// Holds the time up to which the schedule of a job or of a role's backups has been served.
pub(crate) const SCHEDULE: &str = "schedule";
pub(crate) const SUPERVISION_SETTINGS: &str = "terms";
pub(crate) const SUPERVISOR_RECORD: &str = "diary";
pub(crate) const DECISION: &str = "decision";

/// The last Puppet run that a master has reported for an instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Report {
    /// `changed`, `unchanged` or `failed`.
    pub status: String,
    /// Whether the agent applied a cached catalog, which may contain old data.
    pub cached_catalog: bool,
    pub noop: bool,
    pub received_at: Timestamp,
    /// When the run began, by the node's own clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
}

/// Since when a change has waited for an external member to stop using some members. A change that
/// is resumed continues the same wait.
#[derive(Serialize, Deserialize)]
pub(crate) struct AwaitedReport {
    /// Identifies the members, and the data from which they are removed.
    pub removal: Digest,
    pub since: Timestamp,
}

impl Report {
    /// Parses a Puppet report in YAML or JSON, and returns its certname too.
    pub fn parse(text: &[u8]) -> Result<(String, Self)> {
        #[derive(Deserialize)]
        struct Posted {
            host: String,
            status: String,
            cached_catalog_status: Option<String>,
            noop: Option<bool>,
            time: Option<String>,
        }
        let posted: Posted = match serde_json::from_slice(text) {
            Ok(posted) => posted,
            Err(error) if text.trim_ascii_start().starts_with(b"{") => {
                return Err(StateError::ReportSyntax(error).into());
            }
            Err(_) => serde_saphyr::from_str(&top_level(text)).or(Err(StateError::ReportFields))?,
        };
        if !["changed", "unchanged", "failed"].contains(&posted.status.as_str()) {
            return Err(StateError::ReportStatus.into());
        }
        let report = Self {
            status: posted.status,
            cached_catalog: posted.cached_catalog_status.is_some_and(|it| it != "not_used"),
            noop: posted.noop.unwrap_or(false),
            received_at: Timestamp::now(),
            started_at: posted.time.and_then(|it| it.parse().ok()),
        };
        Ok((posted.host, report))
    }

    /// Whether the run has applied the data that was published at `time`. A run that began earlier
    /// may have had its catalog by then.
    pub(crate) fn confirms(&self, time: Timestamp) -> bool {
        self.status != "failed"
            && !self.cached_catalog
            && !self.noop
            && self.started_at.into_iter().chain([self.received_at]).all(|it| it >= time)
    }
}

/// Extracts the top-level keys that ancor reads. The rest of a YAML report can be megabytes of Ruby
/// objects and raw command output.
fn top_level(report: &[u8]) -> String {
    let keys = ["host:", "status:", "cached_catalog_status:", "noop:", "time:"];
    let lines = report.split_inclusive(|&byte| byte == b'\n');
    let wanted = lines.filter(|line| keys.iter().any(|key| line.starts_with(key.as_bytes())));
    wanted.map(String::from_utf8_lossy).collect()
}

pub(crate) fn space(environment: &str) -> String {
    format!("{PREFIX}{environment}")
}

pub(crate) struct Notes<'a> {
    pub(super) store: &'a dyn Store,
    pub(super) space: String,
}

impl<'a> Notes<'a> {
    pub fn new(store: &'a dyn Store, environment: &str) -> Self {
        Self { store, space: space(environment) }
    }

    /// Reads a kind of note that has only one record.
    pub async fn get<T: Serialize + DeserializeOwned>(&self, kind: &str) -> Result<Option<T>> {
        record::get(self.store, &self.space, kind, "").await
    }

    pub async fn set(&self, kind: &'static str, value: &impl Serialize) -> Result<()> {
        self.write(vec![put_only(kind, value)?]).await
    }

    pub async fn read(&self, kind: &str) -> Result<Vec<Record>> {
        Ok(self.store.read(&self.space, &[kind]).await?)
    }

    pub async fn by_instance<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
    ) -> Result<HashMap<InstanceId, T>> {
        let records = self.read(kind).await?;
        records.iter().map(|record| Ok((record.key.as_str().into(), decode(record)?))).collect()
    }

    pub async fn of_instance<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        id: &InstanceId,
    ) -> Result<Option<T>> {
        record::get(self.store, &self.space, kind, id.as_str()).await
    }

    pub async fn facts(&self, ids: BTreeSet<InstanceId>) -> Result<HashMap<InstanceId, Value>> {
        let mut found = HashMap::new();
        for id in ids {
            found.extend(self.of_instance(FACTS, &id).await?.map(|facts| (id, facts)));
        }
        Ok(found)
    }

    pub async fn set_for(
        &self,
        kind: &'static str,
        id: &InstanceId,
        value: &impl Serialize,
    ) -> Result<()> {
        self.write(vec![put(kind, id.to_string(), Some(value))?]).await
    }

    pub async fn write(&self, batch: Vec<Write>) -> Result<()> {
        Ok(self.store.write_unleased(&self.space, batch).await?)
    }

    pub async fn is_halt_requested(&self, run: &str) -> Result<bool> {
        Ok(self.get::<String>(HALT).await?.is_some_and(|id| id == run))
    }

    /// Deletes the notes on destroyed instances and finished changes. Without a model, deletes all
    /// but the renames of roles, since the backups that they describe outlast the environment.
    pub async fn prune(&self, model: Option<&SystemModel>) -> Result<()> {
        if !self.store.stamps().await?.contains_key(&self.space) {
            return Ok(());
        }
        let Some(model) = model else {
            let kept = self.read(last_backups::RENAMES).await?.into_iter().map(Write::Put);
            return self.write([Write::DeleteAll].into_iter().chain(kept).collect()).await;
        };
        let of_changes =
            [HALT, WITHDRAW, WITHDRAWING, job_runs::PLANNED_RUN, last_backups::TAKEN_FIRST];
        let mut batch = Vec::from(of_changes.map(Write::DeleteKind));
        for kind in [REPORT, FACTS, AWAITED_REPORT, health::SPANS, health::RESTARTS] {
            let keys = self.store.keys(&self.space, kind).await?.into_iter();
            let gone = keys.filter(|id| !model.instances.contains_key(id.as_str()));
            batch.extend(gone.map(|key| Write::Delete { kind, key }));
        }
        batch.extend(self.expired_logs().await?);
        self.write(batch).await
    }
}

pub(crate) async fn take_withdrawals(
    store: &dyn Store,
    environment: &str,
) -> Result<BTreeSet<InstanceId>> {
    let notes = Notes::new(store, environment);
    let Some(ids) = notes.get(WITHDRAW).await? else { return Ok(BTreeSet::new()) };
    notes.write(vec![Write::DeleteKind(WITHDRAW)]).await.map(|()| ids)
}
