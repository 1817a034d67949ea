//! Starts a job's runs, and stores how they end.
//!
//! A run is stored before it starts, and only the holder of the job's lease starts one. The run itself
//! does not depend on that process, so the next holder of the lease finds out how it ended.

use ancor_compiler::job::Job;
use ancor_sites::transport::{Output, last_lines};
use ancor_store::{Lease, Store, Write};
use jiff::Timestamp;

use super::configurer::{JobReport, Lifecycle};
use crate::state::job_runs::{JobRun, JobState, JobTrigger};
use crate::state::{Notes, Redactor, await_lease, redactor};
use crate::{Error, Result};

pub(crate) struct Runner<'a> {
    pub store: &'a dyn Store,
    pub environment: &'a str,
    pub name: &'a str,
    pub redactor: &'a Redactor,
}

/// What a new run is started with.
pub(crate) struct Start<'a> {
    pub job: &'a Job,
    pub trigger: JobTrigger,
    pub release: Option<&'a str>,
    pub arguments: &'a [String],
    /// More notes, which are stored atomically with the run.
    pub writes: Vec<Write>,
}

#[derive(Debug, thiserror::Error)]
#[error("the job `{}` {}", .0.job, .0.outcome())]
struct NotSucceeded(JobRun);

impl Runner<'_> {
    /// No environment's name has a `+`, so no two jobs share a space.
    fn space(&self) -> String {
        format!("@job+{}+{}", self.environment, self.name)
    }

    /// Returns `None` if another process is following a run of the job.
    pub async fn try_lease(&self) -> Result<Option<Lease>> {
        match self.store.lease(&self.space()).await.map_err(Error::from) {
            Err(Error::Locked { .. }) => Ok(None),
            lease => lease.map(Some),
        }
    }

    pub fn notes(&self) -> Notes<'_> {
        Notes::new(self.store, self.environment)
    }

    /// The caller must hold the lease, and the job's last run must have ended.
    pub async fn start(&self, lifecycle: &Lifecycle, start: Start<'_>) -> Result<JobRun> {
        let (last, placement) =
            (self.notes().last_job_run(self.name).await?, &lifecycle.instance.placement);
        let run = JobRun {
            job: self.name.into(),
            number: last.map_or(1, |it| it.number + 1),
            trigger: start.trigger,
            release: start.release.map(Into::into),
            instance: placement.name.clone(),
            instance_id: placement.id.clone(),
            state: JobState::Running,
            status: None,
            started_at: Timestamp::now(),
            ended_at: None,
        };
        let mut batch = run.writes(None)?;
        batch.extend(start.release.map(|_| run.as_planned_run(&start.job.role)).transpose()?);
        batch.extend(start.writes);
        self.notes().write(batch).await?;
        match lifecycle.start_job(start.job, &run, start.arguments).await {
            Ok(()) => Ok(run),
            // The instance has answered, so it is certain that nothing runs.
            Err(Error::Hook { what, output }) => {
                let output = format!("{what}: {output}\n");
                self.store_report(run, JobReport { output, ..JobReport::lost() }).await
            }
            Err(error) => Err(error),
        }
    }

    /// Copies a run's output with its secrets hidden, and stores how the run has ended. `lifecycle` is
    /// `None` if its instance no longer exists. If the instance cannot be reached, the run stays running.
    pub async fn follow(
        &self,
        run: JobRun,
        lifecycle: Option<&Lifecycle>,
        output: Output<'_>,
    ) -> Result<JobRun> {
        if let Some(lifecycle) = lifecycle.filter(|_| run.state == JobState::Running) {
            self.print(&run, lifecycle, output).await?;
        }
        self.update(run, lifecycle).await
    }

    pub async fn print(
        &self,
        run: &JobRun,
        lifecycle: &Lifecycle,
        output: Output<'_>,
    ) -> Result<()> {
        let (mut writer, reader) = tokio::io::duplex(1 << 16);
        let following = async move {
            match lifecycle.follow_job(run, &mut writer).await {
                Err(Error::Gone(_)) => Ok(()),
                outcome => outcome,
            }
        };
        tokio::try_join!(following, redactor::copy(self.redactor, reader, output)).map(drop)
    }

    /// Like [`Self::follow`], without waiting for the run.
    pub async fn update(&self, run: JobRun, lifecycle: Option<&Lifecycle>) -> Result<JobRun> {
        if run.state != JobState::Running {
            return Ok(run);
        }
        let report = match lifecycle {
            Some(lifecycle) => lifecycle.job_report(&run).await,
            None => Ok(JobReport::lost()),
        };
        match report {
            Ok(report) if report.state == JobState::Running => Ok(run),
            Err(Error::Gone(_)) => self.store_report(run, JobReport::lost()).await,
            report => self.store_report(run, report?).await,
        }
    }

    async fn store_report(&self, run: JobRun, report: JobReport) -> Result<JobRun> {
        let JobReport { state, status, ended_at, output } = report;
        // The instance's clock counts whole seconds, and may be behind.
        let ended_at = Some(ended_at.unwrap_or_else(Timestamp::now).max(run.started_at));
        let run = JobRun { state, status, ended_at, ..run };
        self.notes().write(run.writes(Some(&self.redactor.text(&output)))?).await?;
        Ok(run)
    }

    /// Runs a `before` job on the first of `members`, unless a run that an unfinished change began has
    /// succeeded for this release. The others are the remaining instances of the job's role.
    pub async fn run_for_release(
        &self,
        job: &Job,
        release: &str,
        members: &[Lifecycle],
    ) -> Result<()> {
        let _lease = await_lease(self.store, &self.space(), |_| {}).await?;
        let sink = &mut tokio::io::sink();
        if let Some(last) = self.notes().last_job_run(self.name).await? {
            let its_instance =
                members.iter().find(|it| it.instance.placement.id == last.instance_id);
            let last = self.follow(last, its_instance, sink).await?;
            if last.state == JobState::Running {
                return self.require_success(last).await;
            }
        }
        let earlier = self.notes().planned_run(self.name, &job.role).await?;
        if earlier.is_some_and(|it| {
            it.state == JobState::Succeeded && it.release.as_deref() == Some(release)
        }) {
            return Ok(());
        }
        members[0].upgrade_agent().await?;
        let start = Start {
            job,
            trigger: JobTrigger::Release,
            release: Some(release),
            arguments: &[],
            writes: Vec::new(),
        };
        let run = self.start(&members[0], start).await?;
        self.require_success(self.follow(run, members.first(), sink).await?).await
    }

    async fn require_success(&self, run: JobRun) -> Result<()> {
        if run.state == JobState::Succeeded {
            return Ok(());
        }
        let output = last_lines(self.notes().job_log(&run).await?.unwrap_or_default().as_bytes());
        Err(Error::Hook { what: NotSucceeded(run).into(), output })
    }
}
