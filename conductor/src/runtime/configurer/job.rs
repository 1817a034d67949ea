//! Starts and follows a job's run on an instance. `agent/job.sh` is the other side.

use std::time::Duration;

use ancor_compiler::job::Job;
use ancor_sites::transport::{Command, Output, Streams, capture, last_lines, quoted};
use jiff::Timestamp;

use super::error::HookError;
use super::{Lifecycle, container};
use crate::Result;
use crate::state::job_runs::{JobRun, JobState};
use crate::state::removed_logs::KEPT_BYTES;

/// What an instance knows about a run.
pub(crate) struct JobReport {
    pub state: JobState,
    pub status: Option<i32>,
    pub ended_at: Option<Timestamp>,
    /// The end of the output. Its secrets have not been hidden.
    pub output: String,
}

impl JobReport {
    pub fn lost() -> Self {
        Self { state: JobState::Interrupted, status: None, ended_at: None, output: String::new() }
    }

    fn parse(text: &str) -> Self {
        let (head, output) = text.split_once('\n').unwrap_or_default();
        let mut report = Self { output: output.into(), ..Self::lost() };
        match head.split(' ').collect::<Vec<_>>()[..] {
            ["running"] => report.state = JobState::Running,
            [status, ended, how] => {
                report.status = status.parse().ok();
                report.ended_at = ended.parse().ok().and_then(|it| Timestamp::from_second(it).ok());
                report.state = match (how, report.status) {
                    ("timeout", _) => JobState::TimedOut,
                    ("stopped", _) => JobState::Interrupted,
                    (_, Some(0)) => JobState::Succeeded,
                    _ => JobState::Failed,
                };
            }
            _ => {}
        }
        report
    }
}

impl Lifecycle {
    /// Returns once the run has started. The agent must have been upgraded.
    pub(crate) async fn start_job(
        &self,
        job: &Job,
        run: &JobRun,
        arguments: &[String],
    ) -> Result<()> {
        let line = job.command(!arguments.is_empty()).unwrap_or_default();
        let line = match self.build.method.container() {
            Some(_) => container::call(&format!(r#"job {} "$@""#, quoted(&line))),
            None => line,
        };
        let id = identity(run);
        let words = [run.job.as_str(), &id].into_iter().chain(arguments.iter().map(String::as_str));
        let start = self.agent().job("start-job", job.timeout, &line, &Vec::from_iter(words));
        self.job_output(Command { hook: Some("job"), ..start }).await.map(drop)
    }

    /// Copies all that the run prints, from its beginning, and returns when the run has ended.
    pub(crate) async fn follow_job(&self, run: &JobRun, output: Output<'_>) -> Result<()> {
        let (input, errors) = (&mut tokio::io::empty(), &mut tokio::io::sink());
        let follow = self.job_command("follow-job", run);
        Ok(self.transport.run(&follow, Streams { input, output, errors }).await.map(drop)?)
    }

    pub(crate) async fn job_report(&self, run: &JobRun) -> Result<JobReport> {
        let output = self.job_output(self.job_command("report-job", run)).await?;
        Ok(JobReport::parse(&String::from_utf8_lossy(&output)))
    }

    pub(crate) async fn stop_job(&self, run: &JobRun) -> Result<()> {
        self.job_output(self.job_command("stop-job", run)).await.map(drop)
    }

    fn job_command(&self, verb: &str, run: &JobRun) -> Command {
        self.agent().job(
            verb,
            Duration::ZERO,
            "",
            &[&run.job, &identity(run), &KEPT_BYTES.to_string()],
        )
    }

    async fn job_output(&self, command: Command) -> Result<Vec<u8>> {
        match capture(&*self.transport, &command, &[]).await? {
            (0, output) => Ok(output),
            (_, output) => Err(HookError::JobNotReached.with_output(last_lines(&output))),
        }
    }
}

/// A restored store can repeat a run's number, so the time is a part of its identity.
fn identity(run: &JobRun) -> String {
    format!("{}-{}", run.number, run.started_at.as_millisecond())
}
