//! The operations on jobs: listing them, running one, stopping a run and reading its output.

use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::job::Job;
use ancor_compiler::name::RoleName;
use ancor_compiler::system::Instance;
use ancor_sites::transport::Output;
use ancor_store::{Lease, Write};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use utoipa::ToSchema;

use crate::query::{ReadModel, load_read_model};
use crate::runtime::configurer::Lifecycle;
use crate::runtime::inspector::with_site_timeout;
use crate::runtime::jobs::{Runner, Start};
use crate::runtime::sites;
use crate::state::job_runs::{JobRun, JobState, JobTrigger};
use crate::state::snapshot::{self, Snapshot};
use crate::state::{Context, Environment, Redactor, kinds, secrets};
use crate::{Error, Result, notify};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobRow {
    pub name: String,
    pub role: RoleName,
    /// The roles whose new instances wait for the job.
    pub before: Vec<RoleName>,
    pub cron: Option<String>,
    pub timezone: Option<String>,
    /// The next time in its schedule. Only a running server starts it then.
    pub next_run_at: Option<Timestamp>,
    /// The kept runs, from old to new.
    pub runs: Vec<JobRun>,
}

#[derive(Debug, thiserror::Error)]
enum JobError {
    #[error(
        "the job `{0}` is still running. Follow that run with `ancor job logs {0} --follow`, or end it \
         with `ancor job stop {0}`"
    )]
    Running(String),
    #[error(r#"arguments cannot follow the command of `{0}`. Write "$@" in its `run` where they belong"#)]
    NoPlaceForArguments(String),
    #[error("the job `{0}` is not running")]
    NotRunning(String),
    #[error("the job `{0}` has not run yet")]
    NeverRun(String),
    #[error(
        "the job `{job}` needs an instance of `{role}` that is in service, and there is none. Scale the \
         role up, or run `ancor environment repair`"
    )]
    NoInstance { job: String, role: RoleName },
    #[error("no job runs during a restore. Finish that with `ancor environment commit`")]
    DuringRestore,
    #[error("an argument cannot contain a null character")]
    NullInArgument,
}

impl From<JobError> for Error {
    fn from(error: JobError) -> Self {
        Self::Refused(error.into())
    }
}

/// The jobs of the last change that finished, since its instances are the ones in service.
pub(crate) fn deployed_jobs(environment: &Environment) -> impl Iterator<Item = (&String, &Job)> {
    environment.revisions().next().into_iter().flat_map(|it| &it.target.blueprint.jobs)
}

/// Lists the jobs as the store knows them, without contacting any instance.
pub async fn stored_rows(context: &Context, read_model: &ReadModel) -> Result<Vec<JobRow>> {
    let environment = read_model.environment();
    let (runs, now) = (context.notes(&environment.name).job_runs().await?, Timestamp::now());
    let row = |(name, job): (&String, &Job)| JobRow {
        name: name.clone(),
        role: job.role.clone(),
        before: job.before.iter().cloned().collect(),
        cron: job.schedule.as_ref().map(|it| it.cron.clone()),
        timezone: job.schedule.as_ref().map(|it| it.timezone.clone()),
        next_run_at: job.schedule.as_ref().and_then(|it| it.next_after(now)),
        runs: runs.iter().filter(|it| it.job == *name).cloned().collect(),
    };
    let mut jobs =
        BTreeMap::from_iter(environment.active.iter().flat_map(|it| &it.target.blueprint.jobs));
    jobs.extend(deployed_jobs(environment));
    Ok(jobs.into_iter().map(row).collect())
}

/// First asks how each run has ended that no process is following.
pub async fn list(context: &Context, environment: &str) -> Result<Vec<JobRow>> {
    for run in context
        .notes(environment)
        .job_runs()
        .await?
        .iter()
        .filter(|it| it.state == JobState::Running)
    {
        let _ = with_site_timeout(async {
            JobHandle::open(context, environment, &run.job).await?.update().await
        })
        .await;
    }
    stored_rows(context, &load_read_model(context, environment).await?).await
}

/// One job of one environment.
pub struct JobHandle<'a> {
    context: &'a Context,
    snapshot: Arc<Snapshot>,
    name: String,
    redactor: Redactor,
}

/// A run that this process has started or taken on, and holds the job's lease for.
pub struct ActiveRun {
    run: JobRun,
    lease: Lease,
}

impl<'a> JobHandle<'a> {
    /// A job that the spec has dropped can be opened for as long as it has runs.
    pub async fn open(context: &'a Context, environment: &str, name: &str) -> Result<Self> {
        let snapshot = snapshot::load(context, environment).await?;
        let known =
            || snapshot.environment.revisions().flat_map(|it| it.target.blueprint.jobs.keys());
        if !known().any(|it| it == name)
            && context.notes(environment).last_job_run(name).await?.is_none()
        {
            return Err(Error::unknown("job", name, known().map(String::as_str)));
        }
        let redactor = secrets::build_redactor(context, &snapshot.environment).await?;
        Ok(Self { context, snapshot, name: name.into(), redactor })
    }

    fn runner(&self) -> Runner<'_> {
        let (store, environment) = (self.context.store(), &self.snapshot.environment.name);
        Runner { store, environment, name: &self.name, redactor: &self.redactor }
    }

    pub async fn start(&self, arguments: &[String]) -> Result<ActiveRun> {
        if arguments.iter().any(|it| it.contains('\0')) {
            return Err(JobError::NullInArgument.into());
        }
        let job = deployed_jobs(&self.snapshot.environment).find(|it| *it.0 == self.name);
        if job.is_some_and(|it| it.1.command(!arguments.is_empty()).is_none()) {
            return Err(JobError::NoPlaceForArguments(self.name.clone()).into());
        }
        let lease =
            self.lease_if_idle().await?.ok_or_else(|| JobError::Running(self.name.clone()))?;
        self.start_leased(lease, JobTrigger::Manual, arguments, Vec::new()).await
    }

    /// Returns the job's lease, unless a run is going on.
    pub(crate) async fn lease_if_idle(&self) -> Result<Option<Lease>> {
        let Some(lease) = self.runner().try_lease().await? else { return Ok(None) };
        let last = self.update_leased().await?;
        Ok(last.is_none_or(|it| it.state != JobState::Running).then_some(lease))
    }

    /// `writes` are stored atomically with the run.
    pub(crate) async fn start_leased(
        &self,
        lease: Lease,
        trigger: JobTrigger,
        arguments: &[String],
        writes: Vec<Write>,
    ) -> Result<ActiveRun> {
        let environment = &self.snapshot.environment;
        kinds::refuse_unknown_kinds(self.context, &environment.name).await?;
        if environment.model.is_restoring() {
            return Err(JobError::DuringRestore.into());
        }
        let (_, job) =
            deployed_jobs(environment).find(|it| *it.0 == self.name).ok_or_else(|| {
                Error::not_found("job", &self.name, "the last change that finished has no such job")
            })?;
        let lifecycle = self.choose_instance(job).await?;
        lease.deadline.check()?;
        let run = self
            .runner()
            .start(&lifecycle, Start { job, trigger, release: None, arguments, writes })
            .await?;
        Ok(ActiveRun { run, lease })
    }

    /// Chooses the first instance in service that answers.
    async fn choose_instance(&self, job: &Job) -> Result<Lifecycle> {
        let mut members =
            self.snapshot.environment.model.by_role().remove(&job.role).unwrap_or_default();
        members.retain(|it| it.is_in_service() && it.failure.is_none());
        members.sort_by_key(|it| it.leaving);
        let mut error =
            JobError::NoInstance { job: self.name.clone(), role: job.role.clone() }.into();
        for instance in members {
            let answering = async {
                let lifecycle = self.connect(instance).await?;
                lifecycle.upgrade_agent().await.map(|()| lifecycle)
            };
            match answering.await {
                Err(cause) => error = cause,
                lifecycle => return lifecycle,
            }
        }
        Err(error)
    }

    /// Copies the run's output until the run has ended, and notifies of a failure.
    pub async fn follow(
        &self,
        ActiveRun { run, lease }: ActiveRun,
        output: Output<'_>,
    ) -> Result<JobRun> {
        let (lifecycle, runner) = (self.instance_of(&run).await?, self.runner());
        if run.state != JobState::Running {
            self.print_stored(&run, output).await?;
        }
        let run =
            lease.deadline.clone().during(runner.follow(run, lifecycle.as_ref(), output)).await?;
        self.notify_of_failure(&run).await.map(|()| run)
    }

    /// Takes on a run whose process has died. Returns `None` if there is no such run.
    pub(crate) async fn adopt(&self) -> Result<Option<ActiveRun>> {
        let Some(lease) = self.runner().try_lease().await? else { return Ok(None) };
        let last = self.runner().notes().last_job_run(&self.name).await?;
        Ok(last.filter(|it| it.state == JobState::Running).map(|run| ActiveRun { run, lease }))
    }

    /// Returns the last run, after asking its instance whether it has ended.
    async fn update(&self) -> Result<Option<JobRun>> {
        match self.runner().notes().last_job_run(&self.name).await? {
            Some(run) if run.state == JobState::Running => match self.runner().try_lease().await? {
                Some(_lease) => self.update_leased().await,
                None => Ok(Some(run)),
            },
            last => Ok(last),
        }
    }

    async fn update_leased(&self) -> Result<Option<JobRun>> {
        match self.runner().notes().last_job_run(&self.name).await? {
            Some(run) if run.state == JobState::Running => {
                let lifecycle = self.instance_of(&run).await?;
                let run = self.runner().update(run, lifecycle.as_ref()).await?;
                self.notify_of_failure(&run).await.map(|()| Some(run))
            }
            last => Ok(last),
        }
    }

    /// Sends SIGTERM to the run, and returns without waiting for its end.
    pub async fn stop(&self) -> Result<JobRun> {
        let run = self.update().await?.filter(|it| it.state == JobState::Running);
        let run = run.ok_or_else(|| JobError::NotRunning(self.name.clone()))?;
        if let Some(lifecycle) = self.instance_of(&run).await? {
            lifecycle.stop_job(&run).await?;
        }
        Ok(run)
    }

    /// Finds a kept run, by default the last.
    pub async fn find_run(&self, number: Option<u64>) -> Result<JobRun> {
        let last = self.update().await?.ok_or_else(|| JobError::NeverRun(self.name.clone()))?;
        let Some(number) = number else { return Ok(last) };
        let mut runs = self.runner().notes().job_runs().await?;
        runs.retain(|it| it.job == self.name);
        let help =
            format!("the kept runs of `{}` are {} to {}", self.name, runs[0].number, last.number);
        runs.into_iter()
            .find(|it| it.number == number)
            .ok_or_else(|| Error::not_found("run", &number.to_string(), help))
    }

    pub async fn print_log(&self, run: &JobRun, follow: bool, output: Output<'_>) -> Result<()> {
        let lifecycle = match run.state {
            JobState::Running => self.instance_of(run).await?,
            _ => None,
        };
        match lifecycle {
            Some(lifecycle) if follow => self.runner().print(run, &lifecycle, output).await,
            Some(lifecycle) => {
                // The last line may end in the middle of a secret.
                let text = lifecycle.job_report(run).await?.output;
                write(output, &self.redactor.text(&text[..text.rfind('\n').map_or(0, |it| it + 1)]))
                    .await
            }
            None => self.print_stored(run, output).await,
        }
    }

    async fn print_stored(&self, run: &JobRun, output: Output<'_>) -> Result<()> {
        write(output, &self.runner().notes().job_log(run).await?.unwrap_or_default()).await
    }

    async fn notify_of_failure(&self, run: &JobRun) -> Result<()> {
        if !run.has_failed() {
            return Ok(());
        }
        let JobRun { job, number, .. } = run;
        let reason = format!(
            "run {number} {}. `ancor job logs {job} --run {number}` shows its output",
            run.outcome()
        );
        notify::failure(
            self.context,
            &self.snapshot.environment.name,
            &format!("the job {job}"),
            reason,
        )
        .await
    }

    /// Returns `None` if the instance no longer exists.
    async fn instance_of(&self, run: &JobRun) -> Result<Option<Lifecycle>> {
        match self.snapshot.environment.model.instances.get(&run.instance_id) {
            Some(instance) => self.connect(instance).await.map(Some),
            None => Ok(None),
        }
    }

    async fn connect(&self, instance: &Instance) -> Result<Lifecycle> {
        let environment = &self.snapshot.environment;
        let provider =
            sites::connect_if_present(self.context, environment, &instance.placement.site).await?;
        Ok(Lifecycle::new(&*provider, &environment.model, instance))
    }
}

async fn write(output: Output<'_>, text: &str) -> Result<()> {
    output
        .write_all(text.as_bytes())
        .await
        .and(output.flush().await)
        .map_err(Error::io("write to", "the output"))
}
