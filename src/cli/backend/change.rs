//! Planning and running changes. These take files from disk and report progress, so they are not
//! plain operations.

use std::time::{Duration, Instant};

use ancor_conductor::change::{self, Change, Edit, Request, StageOptions};
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::query::EnvironmentRow;
use ancor_conductor::state::catalogue::RequestState;
use ancor_conductor::{Error, Result, catalogue};

use super::Backend;
use super::client::{Client, Events};
use crate::api::operations::environments::ShowEnvironment;
use crate::api::operations::plans::Halt;
use crate::api::operations::requests::{RequestId, ShowRequest};
use crate::api::{Action, Apply, ChangeRequest, Path, PlanRequest, Planned, Slug, Update};
use crate::cli::error::CliError;
use crate::cli::options::RunOptions;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// How long to wait for another server to take a change over. This is two default leases.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(60);

/// A planned change. Running it runs exactly that plan, or fails.
pub enum Staged<'a> {
    Local(Box<Change<'a>>),
    Remote { client: &'a Client, environment: String, state: RemoteState },
}

pub enum RemoteState {
    Waiting(Box<ChangeRequest>),
    Running(Events),
}

impl Backend {
    /// Plans a spec, and stores the plan unless this is a dry run.
    pub async fn plan(
        &self,
        name: &str,
        edit: Edit<'_>,
        options: StageOptions,
        with_file: bool,
    ) -> Result<Planned> {
        let store = !options.dry_run;
        match self {
            Self::Local(caller) => {
                let (request, options) =
                    (Request::Spec(edit), StageOptions { plan_only: true, ..options });
                let change =
                    Box::pin(change::stage(&caller.context, name, request, &options)).await?;
                let planned = Planned::for_terminal(&change, with_file)?;
                if store {
                    Box::pin(change.save()).await?;
                }
                Ok(planned)
            }
            Self::Remote(client) => {
                let (apply, StageOptions { waivers, no_refresh, .. }) = (Apply::of(edit)?, options);
                let request = PlanRequest { apply, waivers, store, with_file, no_refresh };
                client.json(client.post(&["environments", name, "plans"])?.json(&request)).await
            }
        }
    }

    /// Plans a change. Unless `asks` is set, a server may already be running it when this returns.
    pub async fn stage<'a>(
        &'a self,
        name: &str,
        request: Request<'_>,
        run: &RunOptions,
        asks: bool,
    ) -> Result<(Planned, Staged<'a>)> {
        let options = run.plan.stage_options();
        match self {
            Self::Local(caller) => {
                let options = StageOptions { actor: Some(caller.grant.name.clone()), ..options };
                let change =
                    Box::pin(change::stage(&caller.context, name, request, &options)).await?;
                Ok((Planned::for_terminal(&change, false)?, Staged::Local(change.into())))
            }
            Self::Remote(client) => {
                let StageOptions { waivers, dry_run, no_refresh, .. } = options;
                let mut request = ChangeRequest {
                    action: Action::of(request)?,
                    waivers,
                    dry_run: dry_run || asks,
                    with_file: asks && !dry_run,
                    no_refresh,
                    fingerprint: None,
                    parallelism: run.parallelism,
                    retries: Some(run.retries),
                };
                let staged = |state| Staged::Remote { client, environment: name.into(), state };
                if !request.dry_run {
                    let (planned, events) = client.begin(name, &request).await?;
                    return Ok((planned, staged(RemoteState::Running(events))));
                }
                // A server must not hold the lease while the user decides. Committing the plan's
                // file guarantees instead that the reviewed plan is the one that runs.
                let post = client.post(&["environments", name, "changes"])?.json(&request);
                let mut planned: Planned = client.json(post).await?;
                if let Some(file) = planned.file.take() {
                    let action = Action::CommitFile { file };
                    request = ChangeRequest { action, dry_run: false, with_file: false, ..request };
                }
                Ok((planned, staged(RemoteState::Waiting(request.into()))))
            }
        }
    }

    /// Waits until a request's approved action has finished or failed, or until the user halts.
    pub async fn wait_for_request(&self, id: &str, controls: &Controls<'_>) -> Result<()> {
        match self {
            Self::Local(caller) => {
                // A server may hold the lease because it has picked the request up first.
                while !controls.is_halted() {
                    match catalogue::fulfil(&caller.context, id, controls.parallelism).await {
                        Err(Error::Locked { .. }) => tokio::time::sleep(POLL_INTERVAL).await,
                        Ok(Some(change)) => return change.run(controls).await,
                        outcome => return outcome.map(drop),
                    }
                }
                Ok(())
            }
            Self::Remote(client) => {
                notify(controls, &format!("Waiting for {id}. The server continues if you leave."));
                while !controls.is_halted() {
                    let row = client.call::<ShowRequest>(Path(RequestId { id: id.into() })).await?;
                    let is_busy =
                        matches!(row.state, RequestState::Deploying | RequestState::Removing);
                    if !row.is_queued && !is_busy {
                        break;
                    }
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
                Ok(())
            }
        }
    }
}

impl Staged<'_> {
    /// Returns only if the change must give up its lease while it waits for the user to confirm.
    pub async fn wait_for_withdrawal_request(&self) -> Error {
        match self {
            Self::Local(change) => change.wait_for_withdrawal_request().await,
            Self::Remote { .. } => std::future::pending().await,
        }
    }

    pub async fn run(self, controls: &Controls<'_>) -> Result<()> {
        let (client, environment, state) = match self {
            Self::Local(change) => return change.run(controls).await,
            Self::Remote { client, environment, state } => (client, environment, state),
        };
        let mut events = match state {
            RemoteState::Waiting(request) => client.begin(&environment, &request).await?.1,
            RemoteState::Running(events) => events,
        };
        let following = async {
            loop {
                match events.next().await {
                    Ok(Update::Done) => return Ok(()),
                    Ok(Update::Error { problem }) => return Err(problem.into()),
                    Ok(update) => update.as_event().into_iter().for_each(controls.observer),
                    Err(_) => return client.wait_for_takeover(&environment, controls).await,
                }
            }
        };
        let mut halt = controls.halt.clone();
        let halting = async {
            if halt.wait_for(|halt| *halt).await.is_ok()
                && let Err(error) = client.call::<Halt>(Slug::path(&environment)).await
            {
                notify(controls, &format!("Cannot halt the change: {error}"));
            }
            std::future::pending().await
        };
        tokio::select! { outcome = following => outcome, never = halting => never }
    }
}

fn notify(controls: &Controls, text: &str) {
    (controls.observer)(Event::Preparing(text));
}

impl Client {
    async fn begin(&self, environment: &str, request: &ChangeRequest) -> Result<(Planned, Events)> {
        let post = self.post(&["environments", environment, "changes"])?;
        let mut events = self.events(post.json(request)).await?;
        match events.next().await? {
            Update::Plan { plan } => Ok((*plan, events)),
            _ => Err(CliError::NoPlanEvent.into()),
        }
    }

    /// Waits for another server to finish a change, after the connection to its server was lost.
    async fn wait_for_takeover(&self, environment: &str, controls: &Controls<'_>) -> Result<()> {
        notify(controls, "Lost the server. Waiting for a server to resume the change.");
        let (mut last_seen, mut last_error) = (Instant::now(), None);
        while last_seen.elapsed() < TAKEOVER_TIMEOUT {
            last_error = None;
            let detail = self.call::<ShowEnvironment>(Slug::path(environment)).await;
            match detail.map(|it| it.summary) {
                Ok(EnvironmentRow { error: Some(reason), .. }) => {
                    return Err(CliError::Unfinished { reason }.into());
                }
                Ok(it) if it.state == "changing" => last_seen = Instant::now(),
                Ok(it) if it.state == "unfinished" => {}
                Ok(_) | Err(Error::NotFound { kind: "environment", .. }) => return Ok(()),
                Err(error) => last_error = Some(Box::new(error)),
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Err(last_error.map_or(CliError::NotResumed, CliError::OutcomeUnknown).into())
    }
}
