//! Operations on a server.

use std::time::{Duration, Instant};

use ancor_compiler::bundle::Bundle;
use ancor_conductor::change::{Edit, Request, Staging, StoredPlan};
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use ancor_conductor::query::{
    Classification, EnvironmentDetail, EnvironmentRow, Finding, GoalRow, InstanceRow, RoleRow,
    StatusRow, Subject, Supervision, VolumeRow,
};
use ancor_conductor::reconcile::Decision;
use ancor_conductor::source::{Assignments, SpecFile};
use ancor_conductor::state::catalogue::{
    NewRequest, Published, RequestAction, RequestRow, RequestState, Template, Terms,
};
use ancor_conductor::state::environment::Task;
use ancor_conductor::state::health::{Sample, Span};
use ancor_conductor::state::history::Entry;
use ancor_conductor::state::plan_file::PlanFile;
use ancor_conductor::state::state_file::StateFile;
use ancor_conductor::state::token::{Grant, NewToken, Token};
use ancor_conductor::state::trace::{Head, Trace};
use ancor_conductor::supervisor::Instruction;
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use ancor_sites::layout::Drift;
use ancor_sites::transport::Streams;
use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use reqwest::{Method, header};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::client::Events;
use super::{Backend, Client, REQUEST_LOOKS, Staged};
use crate::api::{
    self, Action, Apply, Bytes, ChangeRequest, EnvironmentEdit, Exec, Files, NewEnvironment,
    Output, PictureFormat, PlanRequest, Planned, PostedPlan, PostedSpec, Publication, Update,
};
use crate::arguments::RunOptions;

/// How long a change may be with no server before waiting for it ends: two default leases.
const HANDOVER: Duration = Duration::from_secs(60);

#[async_trait(?Send)]
impl Backend for Client {
    async fn environments(&self) -> Result<Vec<EnvironmentRow>> {
        self.json(self.get(&["environments"])?).await
    }

    async fn environment(&self, name: &str) -> Result<EnvironmentDetail> {
        self.json(self.get(&["environments", name])?).await
    }

    async fn goals(&self, name: &str) -> Result<Vec<GoalRow>> {
        self.json(self.get(&["goals"])?.query(&[("environment", name)])).await
    }

    async fn roles(&self, name: &str) -> Result<Vec<RoleRow>> {
        self.json(self.get(&["roles"])?.query(&[("environment", name)])).await
    }

    async fn instances(&self, name: &str, role: Option<&str>) -> Result<Vec<InstanceRow>> {
        let query = [("environment", Some(name)), ("role", role), ("without", Some("depends_on"))];
        let listed: Vec<api::Instance> = self.json(self.get(&["instances"])?.query(&query)).await?;
        Ok(listed.into_iter().map(api::Instance::into_row).collect())
    }

    async fn volumes(&self, name: &str) -> Result<Vec<VolumeRow>> {
        self.json(self.get(&["volumes"])?.query(&[("environment", name)])).await
    }

    async fn tasks(&self, name: &str) -> Result<Vec<Task>> {
        let listed: Vec<api::Task> =
            self.json(self.get(&["tasks"])?.query(&[("environment", name)])).await?;
        Ok(listed.into_iter().map(api::Task::into_task).collect())
    }

    async fn drift(&self, name: &str) -> Result<Vec<Drift>> {
        self.json(self.get(&["environments", name, "drift"])?).await
    }

    async fn traces(&self, name: &str) -> Result<Vec<Head>> {
        self.json(self.get(&["environments", name, "traces"])?).await
    }

    async fn trace(&self, name: &str, revision: Option<u64>) -> Result<Trace> {
        self.json(self.get(&["environments", name, "trace"])?.query(&[("revision", revision)]))
            .await
    }

    async fn status(&self, name: &str) -> Result<Vec<StatusRow>> {
        self.json(self.get(&["environments", name, "status"])?).await
    }

    async fn decisions(&self, name: &str) -> Result<Vec<Decision>> {
        self.json(self.get(&["environments", name, "decisions"])?).await
    }

    async fn checks(&self, name: &str, instance: &str) -> Result<Vec<Span>> {
        self.json(self.get(&["instances", instance, "checks"])?.query(&[("environment", name)]))
            .await
    }

    async fn samples(&self, name: &str, role: &str) -> Result<Vec<Sample>> {
        self.json(self.get(&["roles", role, "metrics"])?.query(&[("environment", name)])).await
    }

    async fn instruct(&self, name: &str, instruction: &Instruction) -> Result<Supervision> {
        self.json(
            self.request(Method::POST, &["environments", name, "supervision"])?.json(instruction),
        )
        .await
    }

    async fn history(&self, name: &str) -> Result<Vec<Entry>> {
        self.json(self.get(&["environments", name, "history"])?).await
    }

    async fn graph(
        &self,
        name: &str,
        show: Option<Subject>,
        format: PictureFormat,
    ) -> Result<String> {
        let request = self
            .get(&["environments", name, "graph"])?
            .query(&[("show", show)])
            .query(&[("format", format)]);
        Ok(String::from_utf8_lossy(&self.bytes(request).await?).into())
    }

    async fn doctor(&self) -> Result<Vec<Finding>> {
        self.json(self.get(&["doctor"])?).await
    }

    async fn hiera(
        &self,
        name: &str,
        instance: &str,
        key: Option<&str>,
        reveals: bool,
    ) -> Result<Value> {
        let path: Vec<_> = ["hiera", instance].into_iter().chain(key).collect();
        self.json(
            self.get(&path)?
                .query(&[("environment", name), ("planned", "true")])
                .query(&[("reveal", reveals)]),
        )
        .await
    }

    async fn classify(&self, name: Option<&str>, certname: &str) -> Result<Classification> {
        self.json(self.get(&["enc", certname])?.query(&[("environment", name)])).await
    }

    async fn inventory(&self, name: &str, reveals: bool) -> Result<Value> {
        self.json(self.get(&["environments", name, "inventory"])?.query(&[("reveal", reveals)]))
            .await
    }

    async fn export(&self, name: &str, prefix: &str, reveals: bool) -> Result<Bundle> {
        let request = self
            .get(&["environments", name, "export"])?
            .query(&[("prefix", prefix)])
            .query(&[("reveal", reveals)]);
        let exported = Bundle::from(self.json::<Files>(request).await?);
        if let Some((path, _)) = exported.iter().find(|(path, _)| !files::is_inner(path)) {
            return Err(Error::Refused(
                format!("the server sent a file outside the folder: {path}").into(),
            ));
        }
        Ok(exported)
    }

    async fn logs(
        &self,
        name: &str,
        instance: &str,
        lines: Option<usize>,
        follow: bool,
        streams: Streams<'_>,
    ) -> Result<i32> {
        let request = self.get(&["instances", instance, "logs"])?.query(&[("environment", name)]);
        let mut response =
            self.send(request.query(&[("lines", lines)]).query(&[("follow", follow)])).await?;
        while let Some(chunk) = response.chunk().await.map_err(|error| self.lost(&error))? {
            show(streams.output, &chunk).await?;
        }
        Ok(0)
    }

    async fn exec(
        &self,
        name: &str,
        instance: &str,
        command: &[String],
        streams: Streams<'_>,
    ) -> Result<i32> {
        let head = serde_json::json!(Exec { command: command.into() }).to_string();
        let body = stream::iter([Ok(head.into())]).chain(ReaderStream::new(tokio::io::stdin()));
        let request = self
            .request(Method::POST, &["instances", instance, "exec"])?
            .query(&[("environment", name)])
            .header(header::CONTENT_TYPE, "application/octet-stream")
            .body(reqwest::Body::wrap_stream(body));
        let mut events = self.events(request).await?;
        loop {
            match events.next().await? {
                Output::Stdout { bytes } => show(streams.output, &bytes.0).await?,
                Output::Stderr { bytes } => show(streams.errors, &bytes.0).await?,
                Output::Exit { status } => return Ok(status),
                Output::Error { problem } => return Err(problem.into()),
            }
        }
    }

    async fn add_environment(&self, name: &str) -> Result<EnvironmentRow> {
        self.json(
            self.request(Method::POST, &["environments"])?
                .json(&NewEnvironment { slug: name.into() }),
        )
        .await
    }

    async fn protect(&self, name: &str, protected: bool) -> Result<EnvironmentRow> {
        let edit = EnvironmentEdit { commit: None, protected: Some(protected) };
        self.json(self.request(Method::PUT, &["environments", name])?.json(&edit)).await
    }

    async fn purge_volume(&self, name: &str, volume: &str) -> Result<VolumeRow> {
        self.json(self.request(Method::DELETE, &["environments", name, "volumes", volume])?).await
    }

    async fn halt(&self, name: &str) -> Result<()> {
        self.send(self.request(Method::POST, &["environments", name, "halt"])?).await.map(drop)
    }

    async fn plan(
        &self,
        name: &str,
        edit: Edit<'_>,
        staging: &Staging,
        with_file: bool,
    ) -> Result<Planned> {
        let (waivers, store) = (staging.waivers.clone(), !staging.dry_run);
        let request = PlanRequest {
            apply: Apply::of(edit)?,
            waivers,
            store,
            with_file,
            no_refresh: staging.no_refresh,
        };
        self.json(self.request(Method::POST, &["environments", name, "plans"])?.json(&request))
            .await
    }

    async fn show_plan(&self, name: &str, file: Option<PlanFile>) -> Result<StoredPlan> {
        let Some(file) = file else {
            return self.json(self.get(&["environments", name, "plan"])?).await;
        };
        let request = self.request(Method::POST, &["environments", name, "plan-file"])?;
        self.json(request.json(&PostedPlan { file: Bytes(file.to_bytes()?) })).await
    }

    async fn stage<'a>(
        &'a self,
        name: &str,
        request: Request<'_>,
        options: &RunOptions,
        asks: bool,
    ) -> Result<(Planned, Box<dyn Staged + 'a>)> {
        let Staging { waivers, dry_run, no_refresh, .. } = options.plan.staging();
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
        let run = |progress| Box::new(Run { client: self, environment: name.into(), progress });
        if !request.dry_run {
            let (planned, events) = self.begin(name, &request).await?;
            return Ok((planned, run(Progress::Running(events))));
        }
        // No server holds an environment while a user thinks. The file makes sure of the plan instead.
        let mut planned: Planned = self
            .json(self.request(Method::POST, &["environments", name, "changes"])?.json(&request))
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

    async fn templates(&self) -> Result<Vec<Template>> {
        self.json(self.get(&["templates"])?).await
    }

    async fn template(&self, name: &str) -> Result<Template> {
        self.json(self.get(&["templates", name])?).await
    }

    async fn publish(
        &self,
        name: &str,
        file: &SpecFile,
        values: Assignments,
        terms: Terms,
    ) -> Result<Published> {
        let publication = Publication { spec: PostedSpec::of(file)?, values, terms };
        self.json(self.request(Method::PUT, &["templates", name])?.json(&publication)).await
    }

    async fn withdraw_template(&self, name: &str) -> Result<Template> {
        self.json(self.request(Method::DELETE, &["templates", name])?).await
    }

    async fn template_requests(&self) -> Result<Vec<RequestRow>> {
        self.json(self.get(&["requests"])?).await
    }

    async fn template_request(&self, id: &str) -> Result<RequestRow> {
        self.json(self.get(&["requests", id])?).await
    }

    async fn ask(&self, new: NewRequest) -> Result<RequestRow> {
        self.json(self.request(Method::POST, &["requests"])?.json(&new)).await
    }

    async fn act_on_request(&self, id: &str, action: RequestAction) -> Result<RequestRow> {
        self.json(self.request(Method::POST, &["requests", id])?.json(&action)).await
    }

    async fn attend(&self, id: &str, controls: &Controls<'_>) -> Result<()> {
        (controls.observer)(Event::Preparing(&format!(
            "Waiting for {id}. It goes on if you leave."
        )));
        while !controls.is_halted() {
            let it = self.template_request(id).await?;
            if !it.is_queued
                && !matches!(it.state, RequestState::Deploying | RequestState::Removing)
            {
                break;
            }
            tokio::time::sleep(REQUEST_LOOKS).await;
        }
        Ok(())
    }

    async fn tokens(&self) -> Result<Vec<Token>> {
        self.json(self.get(&["tokens"])?).await
    }

    async fn create_token(&self, grant: Grant) -> Result<NewToken> {
        self.json(self.request(Method::POST, &["tokens"])?.json(&grant)).await
    }

    async fn revoke_token(&self, id_or_name: &str) -> Result<Token> {
        self.json(self.request(Method::DELETE, &["tokens", id_or_name])?).await
    }

    async fn export_state(&self) -> Result<StateFile> {
        StateFile::from_bytes(&self.bytes(self.get(&["state"])?).await?)
    }

    async fn import_state(&self, file: StateFile, replace: bool) -> Result<()> {
        let request = self.request(Method::POST, &["state"])?.query(&[("replace", replace)]);
        self.send(
            request.header(header::CONTENT_TYPE, "application/octet-stream").body(file.to_text()),
        )
        .await
        .map(drop)
    }
}

async fn show(output: &mut (dyn tokio::io::AsyncWrite + Send + Unpin), bytes: &[u8]) -> Result<()> {
    output
        .write_all(bytes)
        .await
        .and(output.flush().await)
        .map_err(Error::io("write to", "the output"))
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
                && let Err(error) = client.halt(&environment).await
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
            silence = match self.environment(environment).await.map(|it| it.summary) {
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
