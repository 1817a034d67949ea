//! Keeps the latest runs of each job, with the end of their output, among the environment's notes.

use ancor_compiler::name::{InstanceId, RoleName};
use ancor_store::Write;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Notes, decode, put, record};
use crate::Result;

/// The key of both kinds is the job's name and the run's number.
pub(crate) const RUN: &str = "job_run";
pub(crate) const LOG: &str = "job_log";
/// Holds the role and the number of the run that a plan has started, until a change finishes. The key is
/// the job's name.
pub(crate) const PLANNED_RUN: &str = "job_planned_run";

const KEPT_RUNS: u64 = 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobRun {
    pub job: String,
    /// Counts the job's runs, from 1.
    pub number: u64,
    pub trigger: JobTrigger,
    /// For a `before` job in a plan, the release that it ran for.
    pub release: Option<String>,
    pub instance: String,
    pub instance_id: InstanceId,
    pub state: JobState,
    /// The exit status. Null while the job runs, and if its end was not seen.
    pub status: Option<i32>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobTrigger {
    Manual,
    Schedule,
    Release,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Succeeded,
    Failed,
    TimedOut,
    /// The run was stopped, or its instance was stopped, rebooted or lost.
    Interrupted,
}

impl JobRun {
    /// Whether the run has ended without succeeding.
    pub fn has_failed(&self) -> bool {
        !matches!(self.state, JobState::Running | JobState::Succeeded)
    }

    /// Completes a sentence whose subject is the run.
    pub fn outcome(&self) -> String {
        match (self.state, self.status) {
            (JobState::Running, _) => "is still running".into(),
            (JobState::Succeeded, _) => "succeeded".into(),
            (JobState::TimedOut, _) => "took longer than its `timeout`".into(),
            (JobState::Failed, Some(status)) => format!("failed with status {status}"),
            (JobState::Failed | JobState::Interrupted, _) => "was interrupted".into(),
        }
    }

    /// The status for `job run` to exit with. It is 0 only if the run has succeeded.
    pub fn exit_status(&self) -> i32 {
        match self.state {
            JobState::Succeeded => 0,
            JobState::TimedOut => 124,
            _ => self.status.filter(|it| *it != 0).unwrap_or(1),
        }
    }

    /// The writes that store the run, with its log once it has ended, and drop the oldest run.
    pub(crate) fn writes(&self, log: Option<&str>) -> Result<Vec<Write>> {
        let (own, oldest) = (key(&self.job, self.number), self.number.saturating_sub(KEPT_RUNS));
        let dropped = [RUN, LOG].map(|kind| Write::Delete { kind, key: key(&self.job, oldest) });
        let stored = [put(RUN, own.clone(), Some(self))?, put(LOG, own, log.as_ref())?];
        Ok(dropped.into_iter().chain(stored).collect())
    }

    pub(crate) fn as_planned_run(&self, role: &RoleName) -> Result<Write> {
        put(PLANNED_RUN, self.job.clone(), Some(&(role, self.number)))
    }
}

fn key(job: &str, number: u64) -> String {
    format!("{job}/{number:012}")
}

impl Notes<'_> {
    /// Returns the kept runs of every job, sorted by job and number.
    pub async fn job_runs(&self) -> Result<Vec<JobRun>> {
        self.read(RUN).await?.iter().map(decode).collect()
    }

    pub async fn last_job_run(&self, job: &str) -> Result<Option<JobRun>> {
        Ok(self.job_runs().await?.into_iter().rfind(|it| it.job == job))
    }

    /// Returns the run that the unfinished change has started for a job of this role.
    pub async fn planned_run(&self, job: &str, role: &RoleName) -> Result<Option<JobRun>> {
        let planned: Option<(RoleName, u64)> =
            record::get(self.store, &self.space, PLANNED_RUN, job).await?;
        let Some((_, number)) = planned.filter(|it| it.0 == *role) else { return Ok(None) };
        record::get(self.store, &self.space, RUN, &key(job, number)).await
    }

    pub async fn job_log(&self, run: &JobRun) -> Result<Option<String>> {
        record::get(self.store, &self.space, LOG, &key(&run.job, run.number)).await
    }
}
