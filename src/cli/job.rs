//! `ancor job`: listing and running jobs, and reading their output.

use std::pin::pin;

use ancor_conductor::jobs::JobRow;
use ancor_conductor::state::job_runs::{JobRun, JobState};
use ancor_conductor::{Error, Result};
use clap::Subcommand;
use serde_json::json;
use tokio::io::{self, AsyncWriteExt};

use super::attach::{attached, until_interrupted};
use super::output::{self, cells, rows};
use super::session::{Cli, Status, done};
use crate::api::Path;
use crate::api::operations::jobs::{JobArguments, JobLog, JobPath, ListJobs, StopJob};
use crate::text::{joined, or_dash, time, word};

#[derive(Subcommand)]
pub enum JobCommand {
    /// List jobs, or the kept runs of one job
    List { name: Option<String> },
    /// Run a job now, print its output, and exit with its status. Ctrl-C stops the job
    Run {
        name: String,
        /// More arguments for the job's command
        #[arg(last = true, value_name = "ARG")]
        arguments: Vec<String>,
    },
    /// Print the output of a job's last run
    Logs {
        name: String,
        /// Print this run instead. `job list NAME` shows the numbers
        #[arg(long, value_name = "N")]
        run: Option<u64>,
        /// Keep printing until the run has ended
        #[arg(short, long)]
        follow: bool,
    },
    /// End a job's run, with SIGTERM and later SIGKILL
    Stop { name: String },
}

impl Cli {
    pub async fn job(&self, command: JobCommand) -> Result<Status> {
        match command {
            JobCommand::List { name: None } => {
                let jobs = self.list::<ListJobs>(self.slug()).await?;
                rows(
                    self.json,
                    &jobs,
                    ["NAME", "ROLE", "BEFORE", "CRON", "NEXT", "LAST RUN", "STATE"],
                    |it| {
                        let (last, JobRow { name, role, before, cron, next_run_at, .. }) =
                            (it.runs.last(), it);
                        let (started, state) =
                            (last.map(|it| time(it.started_at)), last.map(|it| word(it.state)));
                        cells![
                            name,
                            role,
                            joined(before),
                            or_dash(cron.as_ref()),
                            or_dash(next_run_at.map(time)),
                            or_dash(started),
                            or_dash(state)
                        ]
                    },
                );
                Ok(0)
            }
            JobCommand::List { name: Some(name) } => {
                let header = ["RUN", "TRIGGER", "INSTANCE", "STARTED", "ENDED", "STATE", "STATUS"];
                rows(self.json, &self.runs_of(&name).await?, header, |it| {
                    let (ended, status) = (or_dash(it.ended_at.map(time)), or_dash(it.status));
                    cells![
                        it.number,
                        word(it.trigger),
                        it.instance,
                        time(it.started_at),
                        ended,
                        word(it.state),
                        status
                    ]
                });
                Ok(0)
            }
            JobCommand::Run { name, arguments } => {
                self.run_job(&name, JobArguments { arguments }).await
            }
            JobCommand::Logs { name, run, follow } => {
                let (path, log) = (self.job_path(&name), JobLog { run, follow: Some(follow) });
                if !self.json {
                    return attached(async |streams| {
                        self.backend.job_logs(&path, &log, streams.output).await.map(|()| 0)
                    })
                    .await;
                }
                let mut text = Vec::new();
                until_interrupted(async {
                    self.backend.job_logs(&path, &log, &mut text).await.map(|()| 0)
                })
                .await?;
                done(
                    true,
                    json!({ "job": name, "log": String::from_utf8_lossy(&text) }),
                    String::new(),
                )
            }
            JobCommand::Stop { name } => {
                let run = self.call::<StopJob>(Path(self.job_path(&name))).await?;
                done(self.json, &run, format!("Asked run {} of {name} to end.", run.number))
            }
        }
    }

    fn job_path(&self, name: &str) -> JobPath {
        JobPath(self.environment.clone(), name.into())
    }

    async fn runs_of(&self, name: &str) -> Result<Vec<JobRun>> {
        let job = self.call::<ListJobs>(self.slug()).await?.into_iter().find(|it| it.name == name);
        let help = "`ancor job list` shows the jobs".into();
        job.map(|it| it.runs).ok_or_else(|| Error::NotFound {
            kind: "job",
            name: name.into(),
            help,
        })
    }

    /// With `--json`, the job's output goes to standard error, and the run to standard output.
    async fn run_job(&self, name: &str, arguments: JobArguments) -> Result<Status> {
        let (mut stdout, mut stderr, path) = (io::stdout(), io::stderr(), self.job_path(name));
        let status = {
            let mut running = pin!(self.backend.run_job(
                &path,
                &arguments,
                if self.json { &mut stderr } else { &mut stdout }
            ));
            tokio::select! {
                status = &mut running => status,
                _ = tokio::signal::ctrl_c() => {
                    output::eprint("Stopping the job. Press Ctrl-C again to leave now.");
                    let stop = self.call::<StopJob>(Path(self.job_path(name)));
                    until_interrupted(async { tokio::join!(running, stop).0 }).await
                }
            }
        };
        let _ = tokio::join!(stdout.flush(), stderr.flush());
        let (status, last) = (status?, self.runs_of(name).await?.pop());
        match last {
            last if self.json => output::json(&last),
            Some(run) if run.state != JobState::Succeeded => {
                output::eprint(format_args!("Run {} of {name} {}.", run.number, run.outcome()))
            }
            _ => {}
        }
        Ok(status)
    }
}
