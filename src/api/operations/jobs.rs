//! Listing jobs, and stopping a run. The routes that stream a run's output belong to the server.

use ancor_conductor::Result;
use ancor_conductor::jobs::{self, JobHandle, JobRow};
use ancor_conductor::state::job_runs::JobRun;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::{Caller, Json, List, Operation, Path, Slug};

pub struct ListJobs;

impl Operation for ListJobs {
    const ROUTE: &str = "GET /v1/environments/{slug}/jobs";
    const ABOUT: &str = "List jobs, with their latest runs";
    type Input = Path<Slug>;
    type Reply = List<JobRow>;

    async fn run(caller: &Caller, Path(Slug { slug }): Self::Input) -> Result<Vec<JobRow>> {
        jobs::list(&caller.context, &caller.existing(&slug).await?).await
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(names("slug", "name"), parameter_in = Path)]
pub struct JobPath(
    /// An environment's name or id
    pub String,
    pub String,
);

impl JobPath {
    pub async fn open<'a>(&self, caller: &'a Caller) -> Result<JobHandle<'a>> {
        JobHandle::open(&caller.context, &caller.existing(&self.0).await?, &self.1).await
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobArguments {
    /// More arguments for the job's command. No shell reads them.
    #[serde(default)]
    pub arguments: Vec<String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct JobLog {
    /// The number of the run. Default: the last.
    pub run: Option<u64>,
    /// Keep sending until the run has ended.
    pub follow: Option<bool>,
}

pub struct StopJob;

impl Operation for StopJob {
    const ROUTE: &str = "POST /v1/environments/{slug}/jobs/{name}/stop";
    const ABOUT: &str = "Send SIGTERM to a job's run";
    type Input = Path<JobPath>;
    type Reply = Json<JobRun>;

    async fn run(caller: &Caller, Path(job): Self::Input) -> Result<JobRun> {
        job.open(caller).await?.stop().await
    }
}
