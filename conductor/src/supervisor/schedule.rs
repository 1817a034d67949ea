//! Starts the jobs and the backups whose schedule is due.
//!
//! The store has the time up to which each schedule has been served. All the times that have passed
//! since then count as one, so a schedule that was missed, or that a long run has delayed, runs once.

use std::collections::BTreeMap;
use std::fmt;

use ancor_compiler::name::RoleName;
use ancor_compiler::plan::Waivers;
use ancor_compiler::policy::Schedule;
use ancor_store::Write;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::StagedWork;
use crate::backups::{self, BackupReason};
use crate::change::{self, StageOptions, Trigger};
use crate::jobs::{JobHandle, deployed_jobs};
use crate::runtime::backups::has_hook;
use crate::state::job_runs::{JobState, JobTrigger};
use crate::state::notes::SCHEDULE;
use crate::state::{Context, Environment, decode, put, record};
use crate::{Error, Result, notify, query, reconcile};

/// Work that may take hours. The caller must run no two equal tasks at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScheduledTask {
    /// Starts a job, or follows a run of it that has lost its process.
    Job(String),
    Backup(RoleName),
}

#[derive(Serialize, Deserialize)]
struct Served {
    schedule: Schedule,
    until: Timestamp,
}

/// Returns the tasks that are due. A schedule that is new, or has been edited, counts from `now`.
pub async fn due_tasks(
    context: &Context,
    name: &str,
    now: Timestamp,
) -> Result<Vec<ScheduledTask>> {
    let read_model = query::load_read_model(context, name).await?;
    let (environment, notes) = (read_model.environment(), context.notes(name));
    let (schedules, mut due) = (schedules(environment), Vec::new());
    if environment.revisions().any(|it| !it.target.blueprint.jobs.is_empty())
        && !read_model.is_locked()
    {
        let running =
            notes.job_runs().await?.into_iter().filter(|it| it.state == JobState::Running);
        due.extend(running.map(|it| ScheduledTask::Job(it.job)));
    }
    // A running change may be about to stop the instance that the task would use.
    if schedules.is_empty() || read_model.is_locked() {
        return Ok(due);
    }
    let stored = notes.read(SCHEDULE).await?;
    let mut served = stored
        .iter()
        .map(|it| Ok((it.key.clone(), decode(it)?)))
        .collect::<Result<BTreeMap<_, Served>>>()?;
    let mut batch = Vec::new();
    for (task, schedule) in schedules {
        match served.remove(&task.key()).filter(|it| it.schedule == *schedule) {
            Some(served) if served.is_due(now) && !due.contains(&task) => due.push(task),
            Some(_) => {}
            None => batch.push(task.serve(schedule, now)?),
        }
    }
    batch.extend(served.into_keys().map(|key| Write::Delete { kind: SCHEDULE, key }));
    if !batch.is_empty() {
        notes.write(batch).await?;
    }
    Ok(due)
}

fn schedules(environment: &Environment) -> BTreeMap<ScheduledTask, &Schedule> {
    let is_restoring = environment.model.is_restoring();
    let Some(committed) = environment.committed.as_ref().filter(|_| !is_restoring) else {
        return BTreeMap::new();
    };
    let jobs = deployed_jobs(environment)
        .filter_map(|(name, it)| Some((ScheduledTask::Job(name.clone()), it.schedule.as_ref()?)));
    let roles =
        committed.target.blueprint.roles.iter().filter(|it| committed.target.count_of(it.0) > 0);
    let backups = roles.filter_map(|(name, it)| {
        Some((ScheduledTask::Backup(name.clone()), it.backup.as_ref()?.schedule.as_ref()?))
    });
    jobs.chain(backups).collect()
}

impl fmt::Display for ScheduledTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(name) => write!(f, "the job `{name}`"),
            Self::Backup(role) => write!(f, "the backup of `{role}`"),
        }
    }
}

impl Served {
    fn is_due(&self, now: Timestamp) -> bool {
        self.schedule.next_after(self.until).is_some_and(|it| it <= now)
    }
}

impl ScheduledTask {
    fn key(&self) -> String {
        match self {
            Self::Job(name) => format!("job/{name}"),
            Self::Backup(role) => format!("backup/{role}"),
        }
    }

    fn serve(&self, schedule: &Schedule, until: Timestamp) -> Result<Write> {
        put(SCHEDULE, self.key(), Some(&Served { schedule: schedule.clone(), until }))
    }

    /// Returns the write that marks the schedule as served, if it is still due.
    async fn claim(&self, context: &Context, name: &str, now: Timestamp) -> Result<Option<Write>> {
        let space = crate::state::notes::space(name);
        let served = record::get::<Served>(context.store(), &space, SCHEDULE, &self.key()).await?;
        served.filter(|it| it.is_due(now)).map(|it| self.serve(&it.schedule, now)).transpose()
    }

    /// Returns a change if the task is a backup that stops instances. The caller must run that.
    pub async fn run<'c>(
        &self,
        context: &'c Context,
        name: &str,
        now: Timestamp,
    ) -> Result<Option<StagedWork<'c>>> {
        match self {
            Self::Job(job) => self.run_job(context, name, job, now).await.map(|()| None),
            Self::Backup(role) => self.back_up(context, name, role, now).await,
        }
    }

    /// The claim is made under the job's lease and stored with the run, so no time runs twice.
    async fn run_job(
        &self,
        context: &Context,
        name: &str,
        job: &str,
        now: Timestamp,
    ) -> Result<()> {
        let (handle, sink) = (JobHandle::open(context, name, job).await?, &mut tokio::io::sink());
        if let Some(run) = handle.adopt().await? {
            return handle.follow(run, sink).await.map(drop);
        }
        let Some(lease) = handle.lease_if_idle().await? else { return Ok(()) };
        let Some(claim) = self.claim(context, name, now).await? else { return Ok(()) };
        let error = match handle.start_leased(lease, JobTrigger::Schedule, &[], vec![claim]).await {
            Ok(run) => return handle.follow(run, sink).await.map(drop),
            Err(error) => error,
        };
        let reason = format!("its scheduled run did not start: {}", error.in_one_line());
        notify::failure(context, name, &format!("the job {job}"), reason).await?;
        context.notes(name).write(Vec::from_iter(self.claim(context, name, now).await?)).await?;
        Err(error)
    }

    /// The claim is stored afterwards, so a backup that a crash cuts short is taken again.
    async fn back_up<'c>(
        &self,
        context: &'c Context,
        name: &str,
        role: &RoleName,
        now: Timestamp,
    ) -> Result<Option<StagedWork<'c>>> {
        let Some(claim) = self.claim(context, name, now).await? else { return Ok(None) };
        let environment = context.environment(name).await?;
        let outcome = if has_hook(&environment, role) && context.config.backups.is_some() {
            backups::create(context, name, Some(role.as_str()), BackupReason::Schedule)
                .await
                .map(|_| None)
        } else if reconcile::load_settings(context, &environment).await?.is_paused {
            return Ok(None);
        } else {
            match Box::pin(stage_copy(context, &environment, role)).await {
                Err(Error::Locked { .. }) => return Ok(None),
                Err(error) => backups::record_failure(context, name, role, error.in_one_line())
                    .await
                    .and(Err(error)),
                staged => staged.map(Some),
            }
        };
        context.notes(name).write(vec![claim]).await?;
        outcome
    }
}

async fn stage_copy<'c>(
    context: &'c Context,
    environment: &Environment,
    role: &RoleName,
) -> Result<StagedWork<'c>> {
    let policy = environment
        .committed
        .as_ref()
        .and_then(|it| it.target.blueprint.roles.get(role)?.backup.as_ref());
    let downtime = policy.is_some_and(|it| it.allows_downtime).then(|| role.clone());
    let waivers = Waivers { downtime: downtime.into_iter().collect(), ..Waivers::default() };
    let trigger = Trigger::ScheduledBackup(role);
    let options =
        StageOptions { waivers, actor: Some("supervisor".into()), ..StageOptions::default() };
    Ok(StagedWork::Change(
        change::stage_trigger(context, &environment.name, trigger, &options).await?.into(),
    ))
}
