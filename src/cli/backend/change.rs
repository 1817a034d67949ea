//! Planning and running changes. These take files from disk and report progress, so they are not
//! plain operations.

use std::time::{Duration, Instant};

use ancor_conductor::change::{self, Change, Edit, Request, StageOptions};
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::query::EnvironmentRow;
use ancor_conductor::state::catalogue::RequestState;
use ancor_conductor::{Error, Result, catalogue};
use async_trait::async_trait;
use reqwest::Method;

use super::Backend;
use super::client::{Client, Events};
use crate::api::operations::environments::ShowEnvironment;
use crate::api::operations::plans::Halt;
use crate::api::operations::requests::{RequestId, ShowRequest};
use crate::api::{Action, Apply, ChangeRequest, Path, PlanRequest, Planned, Slug, Update};
use crate::cli::options::RunOptions;

const REQUEST_LOOKS: Duration = Duration::from_millis(250);

/// How long a change may be with no server before waiting for it ends: two default leases.
const HANDOVER: Duration = Duration::from_secs(60);

/// A change whose plan has been shown. Exactly that plan runs, or none.
#[async_trait(?Send)]
pub trait Staged {
    /// Returns only if the change has to be dropped while it waits for an answer.
    async fn wait_for_withdrawal_request(&self) -> Error {
        std::future::pending().await
    }

    async fn run(self: Box<Self>, controls: &Controls<'_>) -> Result<()>;
}

impl Backend {
    /// Plans a spec, and stores the plan unless this is a dry run.
    pub async fn plan(
        &self,
        name: &str,
        edit: Edit<'_>,
        staging: &StageOptions,
        with_file: bool,
    ) -> Result<Planned> {
        match self {
            Self::Local(caller) => {
                let staging = &StageOptions { plan_only: true, ..staging.clone() };
                let change =
                    change::stage(&caller.context, name, Request::Spec(edit), staging).await?;
                Planned::for_terminal(&change, with_file)?.saving(change, staging).await
            }
            Self::Remote(client) => {
                let (waivers, store) = (staging.waivers.clone(), !staging.dry_run);
                let request = PlanRequest {
                    apply: Apply::of(edit)?,
                    waivers,
                    store,
                    with_file,
                    no_refresh: staging.no_refresh,
                };
                client
                    .json(
                        client
                            .request(Method::POST, &["environments", name, "plans"])?
                            .json(&request),
                    )
                    .await
            }
        }
    }

    /// Plans a change. Unless the user is to be asked first, a server may have begun it on return.
    pub async fn stage<'a>(
        &'a self,
        name: &str,
        request: Request<'_>,
        options: &RunOptions,
        asks: bool,
    ) -> Result<(Planned, Box<dyn Staged + 'a>)> {
        match self {
            Self::Local(caller) => {
                let change =
                    change::stage(&caller.context, name, request, &options.plan.staging()).await?;
                Ok((Planned::for_terminal(&change, false)?, Box::new(change)))
            }
            Self::Remote(client) => {
                let StageOptions { waivers, dry_run, no_refresh, .. } = options.plan.staging();
                let mut request = ChangeRequest {
                    action: Action::of(request)?,
                    waivers,
                    dry_run: dry_run || asks,
                    with_file: asks && !dry_run,
                    no_refresh,
                    fingerprint: None,
                    parallelism: options.parallelism,
                    retries: Some(options.retries),
                };
                let run = |progress| Box::new(Run { client, environment: name.into(), progress });
                if !request.dry_run {
                    let (planned, events) = client.begin(name, &request).await?;
                    return Ok((planned, run(Progress::Running(events))));
                }
                // No server holds an environment while a user thinks. The file makes sure of the plan instead.
                let mut planned: Planned = client
                    .json(
                        client
                            .request(Method::POST, &["environments", name, "changes"])?
                            .json(&request),
                    )
                    .await?;
                if let Some(file) = planned.file.take() {
                    request = ChangeRequest {
                        action: Action::CommitFile { file },
                        dry_run: false,
                        with_file: false,
                        ..request
                    };
                }
                Ok((planned, run(Progress::Waiting(request))))
            }
        }
    }

    /// Returns once a request's approved action is done, has failed, or is left to a server.
    pub async fn attend(&self, id: &str, controls: &Controls<'_>) -> Result<()> {
        match self {
            Self::Local(caller) => {
                // A server may have been quicker.
                while !controls.is_halted() {
                    match catalogue::fulfil(&caller.context, id, controls.parallelism).await {
                        Err(Error::Locked { .. }) => tokio::time::sleep(REQUEST_LOOKS).await,
                        Ok(Some(change)) => return change.run(controls).await,
                        outcome => return outcome.map(drop),
                    }
                }
                Ok(())
            }
            Self::Remote(client) => {
                (controls.observer)(Event::Preparing(&format!(
                    "Waiting for {id}. It goes on if you leave."
                )));
                while !controls.is_halted() {
                    let it = client.call::<ShowRequest>(Path(RequestId { id: id.into() })).await?;
                    if !it.is_queued
                        && !matches!(it.state, RequestState::Deploying | RequestState::Removing)
                    {
                        break;
                    }
                    tokio::time::sleep(REQUEST_LOOKS).await;
                }
                Ok(())
            }
        }
    }
}

#[async_trait(?Send)]
impl Staged for Change<'_> {
    async fn wait_for_withdrawal_request(&self) -> Error {
        Change::wait_for_withdrawal_request(self).await
    }

    async fn run(self: Box<Self>, controls: &Controls<'_>) -> Result<()> {
        Change::run(*self, controls).await
    }
}

struct Run<'a> {
    client: &'a Client,
    environment: String,
    progress: Progress,
}

enum Progress {
    Waiting(ChangeRequest),
    Running(Events),
}

#[async_trait(?Send)]
impl Staged for Run<'_> {
    async fn run(self: Box<Self>, controls: &Controls<'_>) -> Result<()> {
        let Self { client, environment, progress } = *self;
        let mut events = match progress {
            Progress::Waiting(request) => client.begin(&environment, &request).await?.1,
            Progress::Running(events) => events,
        };
        let following = async {
            loop {
                match events.next().await {
                    Ok(Update::Done) => return Ok(()),
                    Ok(Update::Error { problem }) => return Err(problem.into()),
                    Ok(update) => update.as_event().into_iter().for_each(controls.observer),
                    Err(_) => return client.outwait(&environment, controls).await,
                }
            }
        };
        let mut halt = controls.halt.clone();
        let halting = async {
            if halt.wait_for(|halt| *halt).await.is_ok()
                && let Err(error) = client.call::<Halt>(Slug::path(&environment)).await
            {
                (controls.observer)(Event::Preparing(&format!("It could not be stopped: {error}")));
            }
            std::future::pending().await
        };
        tokio::select! { outcome = following => outcome, never = halting => never }
    }
}

impl Client {
    async fn begin(&self, environment: &str, request: &ChangeRequest) -> Result<(Planned, Events)> {
        let post = self.request(Method::POST, &["environments", environment, "changes"])?;
        let mut events = self.events(post.json(request)).await?;
        match events.next().await? {
            Update::Plan { plan } => Ok((*plan, events)),
            _ => Err(Error::Refused("the server began a change without its plan".into())),
        }
    }

    /// Waits for a change whose server has gone, which another finishes.
    async fn outwait(&self, environment: &str, controls: &Controls<'_>) -> Result<()> {
        (controls.observer)(Event::Preparing(
            "Lost the server. Waiting for one to go on with the change.",
        ));
        let (mut last_seen, mut silence) = (Instant::now(), None);
        while last_seen.elapsed() < HANDOVER {
            silence = match self
                .call::<ShowEnvironment>(Slug::path(environment))
                .await
                .map(|it| it.summary)
            {
                Ok(EnvironmentRow { error: Some(why), .. }) => {
                    return Err(Error::Refused(format!("the change is unfinished: {why}").into()));
                }
                Ok(it) if it.state == "changing" => {
                    last_seen = Instant::now();
                    None
                }
                Ok(it) if it.state == "unfinished" => None,
                Ok(_) | Err(Error::NotFound { kind: "environment", .. }) => return Ok(()),
                Err(error) => Some(error),
            };
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Err(Error::Refused(match silence {
            None => "no server has gone on with the change. Its log says why".into(),
            Some(error) => format!(
                "the outcome is unknown, since any server of the store goes on with the change. \
                 `ancor environment show` tells it. Asking for that failed: {error}"
            )
            .into(),
        }))
    }
}
