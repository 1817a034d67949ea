//! Notes are records about an environment that are written without its lease, such as Puppet
//! reports and requests to halt. They have a space of their own, so they make no plan stale.

use std::collections::{BTreeSet, HashMap};

use ancor_compiler::name::InstanceId;
use ancor_compiler::system::SystemModel;
use ancor_store::{Store, Write};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::StateError;
use super::health;
use super::record::{self, decode, put};
use crate::Result;

pub(crate) const PREFIX: &str = "@notes/";
pub(crate) const REPORT: &str = "report";
pub(crate) const HALT: &str = "halt";
pub(crate) const WITHDRAW: &str = "withdraw";
/// Holds the revision that a withdrawal will create, while the supervisor runs the withdrawal.
pub(crate) const WITHDRAWING: &str = "withdrawing";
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
        };
        Ok((posted.host, report))
    }
}

/// Extracts the top-level keys that ancor reads. The rest of a YAML report can be megabytes of Ruby
/// objects and raw command output.
fn top_level(report: &[u8]) -> String {
    let keys = ["host:", "status:", "cached_catalog_status:", "noop:"];
    let lines = report.split_inclusive(|&byte| byte == b'\n');
    let wanted = lines.filter(|line| keys.iter().any(|key| line.starts_with(key.as_bytes())));
    wanted.map(String::from_utf8_lossy).collect()
}

pub(crate) fn space(environment: &str) -> String {
    format!("{PREFIX}{environment}")
}

pub(crate) async fn reports(
    store: &dyn Store,
    environment: &str,
) -> Result<HashMap<InstanceId, Report>> {
    let records = store.read(&space(environment), &[REPORT]).await?;
    records.iter().map(|record| Ok((record.key.as_str().into(), decode(record)?))).collect()
}

pub(crate) async fn add_report(
    store: &dyn Store,
    environment: &str,
    id: &InstanceId,
    report: &Report,
) -> Result<()> {
    Ok(store
        .write_unleased(&space(environment), vec![put(REPORT, id.to_string(), Some(report))?])
        .await?)
}

/// `run` is the id of a change that a server runs, or of a withdrawal.
pub(crate) async fn request_halt(store: &dyn Store, environment: &str, run: &str) -> Result<()> {
    Ok(store
        .write_unleased(&space(environment), vec![put(HALT, String::new(), Some(&run))?])
        .await?)
}

pub(crate) async fn is_halt_requested(
    store: &dyn Store,
    environment: &str,
    run: &str,
) -> Result<bool> {
    Ok(get::<String>(store, environment, HALT).await?.is_some_and(|id| id == run))
}

/// The running change checks the instances again, so an outdated request is harmless.
pub(crate) async fn ask_to_withdraw(
    store: &dyn Store,
    environment: &str,
    ids: &BTreeSet<InstanceId>,
) -> Result<()> {
    Ok(store
        .write_unleased(&space(environment), vec![put(WITHDRAW, String::new(), Some(ids))?])
        .await?)
}

pub(crate) async fn take_withdrawals(
    store: &dyn Store,
    environment: &str,
) -> Result<BTreeSet<InstanceId>> {
    let Some(ids) = get(store, environment, WITHDRAW).await? else { return Ok(BTreeSet::new()) };
    store.write_unleased(&space(environment), vec![Write::DeleteKind(WITHDRAW)]).await?;
    Ok(ids)
}

/// Reads a kind of note that has only one record.
pub(crate) async fn get<T: Serialize + DeserializeOwned>(
    store: &dyn Store,
    environment: &str,
    kind: &str,
) -> Result<Option<T>> {
    record::get(store, &space(environment), kind, "").await
}

/// Deletes the notes on destroyed instances and finished changes, or all notes if `model` is
/// `None`.
pub(crate) async fn prune(
    store: &dyn Store,
    environment: &str,
    model: Option<&SystemModel>,
) -> Result<()> {
    let space = space(environment);
    if !store.stamps().await?.contains_key(&space) {
        return Ok(());
    }
    let Some(model) = model else {
        return Ok(store.write_unleased(&space, vec![Write::DeleteAll]).await?);
    };
    let mut batch = Vec::from([HALT, WITHDRAW, WITHDRAWING].map(Write::DeleteKind));
    for kind in [REPORT, health::SPANS] {
        let keys = store.keys(&space, kind).await?.into_iter();
        let gone = keys.filter(|id| !model.instances.contains_key(id.as_str()));
        batch.extend(gone.map(|key| Write::Delete { kind, key }));
    }
    Ok(store.write_unleased(&space, batch).await?)
}
