//! Operations in this process, on the store itself.

use ancor_compiler::bundle::Bundle;
use ancor_conductor::change::{Change, Edit, Request, Staging, StoredPlan};
use ancor_conductor::executor::Controls;
use ancor_conductor::query::{
    Asker, Classification, EnvironmentDetail, EnvironmentRow, Finding, GoalRow, InstanceRow, Node,
    RoleRow, StatusRow, Subject, Supervision, VolumeRow,
};
use ancor_conductor::reconcile::Decision;
use ancor_conductor::source::{Assignments, SpecFile};
use ancor_conductor::state::catalogue::{
    Actor, NewRequest, Published, RequestAction, RequestRow, Template, Terms,
};
use ancor_conductor::state::context::Conductor;
use ancor_conductor::state::environment::Task;
use ancor_conductor::state::health::{Sample, Span};
use ancor_conductor::state::history::Entry;
use ancor_conductor::state::plan_file::PlanFile;
use ancor_conductor::state::state_file::StateFile;
use ancor_conductor::state::token::{Grant, NewToken, Token};
use ancor_conductor::state::trace::{Head, Trace};
use ancor_conductor::supervisor::Instruction;
use ancor_conductor::{Error, Result};
use ancor_sites::layout::Drift;
use ancor_sites::transport::Streams;
use async_trait::async_trait;
use serde_json::Value;

use super::{Backend, REQUEST_LOOKS, Staged};
use crate::api::{PictureFormat, Planned};
use crate::arguments::RunOptions;

pub struct Direct(pub Conductor);

#[async_trait(?Send)]
impl Backend for Direct {
    async fn environments(&self) -> Result<Vec<EnvironmentRow>> {
        self.0.environments().await
    }

    async fn environment(&self, name: &str) -> Result<EnvironmentDetail> {
        self.0.detail(&self.0.outlook(name).await?).await
    }

    async fn goals(&self, name: &str) -> Result<Vec<GoalRow>> {
        Ok(self.0.outlook(name).await?.goals())
    }

    async fn roles(&self, name: &str) -> Result<Vec<RoleRow>> {
        Ok(self.0.outlook(name).await?.roles())
    }

    async fn instances(&self, name: &str, role: Option<&str>) -> Result<Vec<InstanceRow>> {
        self.0.instances(&self.0.outlook(name).await?, role).await
    }

    async fn volumes(&self, name: &str) -> Result<Vec<VolumeRow>> {
        Ok(self.0.outlook(name).await?.volumes())
    }

    async fn tasks(&self, name: &str) -> Result<Vec<Task>> {
        self.0.tasks(&self.0.outlook(name).await?).await
    }

    async fn drift(&self, name: &str) -> Result<Vec<Drift>> {
        self.0.drift(name).await
    }

    async fn traces(&self, name: &str) -> Result<Vec<Head>> {
        self.0.traces(name).await
    }

    async fn trace(&self, name: &str, revision: Option<u64>) -> Result<Trace> {
        self.0.trace(name, revision).await
    }

    async fn status(&self, name: &str) -> Result<Vec<StatusRow>> {
        self.0.status(name).await
    }

    async fn decisions(&self, name: &str) -> Result<Vec<Decision>> {
        self.0.decisions(name).await
    }

    async fn checks(&self, name: &str, instance: &str) -> Result<Vec<Span>> {
        self.0.checks(name, instance).await
    }

    async fn samples(&self, name: &str, role: &str) -> Result<Vec<Sample>> {
        self.0.samples(name, role).await
    }

    async fn instruct(&self, name: &str, instruction: &Instruction) -> Result<Supervision> {
        self.0.instruct(name, instruction, jiff::Timestamp::now()).await
    }

    async fn history(&self, name: &str) -> Result<Vec<Entry>> {
        self.0.history(name).await
    }

    async fn graph(
        &self,
        name: &str,
        show: Option<Subject>,
        format: PictureFormat,
    ) -> Result<String> {
        format.render(&self.0.outlook(name).await?.picture(show)?)
    }

    async fn doctor(&self) -> Result<Vec<Finding>> {
        self.0.doctor().await
    }

    async fn hiera(
        &self,
        name: &str,
        instance: &str,
        key: Option<&str>,
        reveals: bool,
    ) -> Result<Value> {
        let node = self.0.node(Some(name), instance, Asker::Person).await?;
        let node = if reveals { self.0.reveal(node)? } else { node };
        key.map_or_else(|| node.data(true), |key| node.value(key))
    }

    async fn classify(&self, name: Option<&str>, certname: &str) -> Result<Classification> {
        let node = Node::if_ours(self.0.node(name, certname, Asker::Master).await)?;
        node.map_or(Ok(Classification::default()), |node| node.classification())
    }

    async fn inventory(&self, name: &str, reveals: bool) -> Result<Value> {
        self.0.inventory(name, reveals).await
    }

    async fn export(&self, name: &str, prefix: &str, reveals: bool) -> Result<Bundle> {
        self.0.export(name, prefix, reveals).await
    }

    async fn logs(
        &self,
        name: &str,
        instance: &str,
        lines: Option<usize>,
        follow: bool,
        streams: Streams<'_>,
    ) -> Result<i32> {
        let lifecycle = self.0.reach_log(name, instance).await?;
        lifecycle.log(lines, follow, &self.0.secrets_of(name), streams).await
    }

    async fn exec(
        &self,
        name: &str,
        instance: &str,
        command: &[String],
        streams: Streams<'_>,
    ) -> Result<i32> {
        let command: Vec<_> = command.iter().map(String::as_str).collect();
        let streams = Streams {
            input: &mut tokio::io::stdin(),
            output: streams.output,
            errors: streams.errors,
        };
        self.0.reach(name, instance).await?.exec(&command, streams).await
    }

    async fn add_environment(&self, name: &str) -> Result<EnvironmentRow> {
        self.0.add_environment(name).await?;
        Ok(self.0.outlook(name).await?.summary())
    }

    async fn protect(&self, name: &str, protected: bool) -> Result<EnvironmentRow> {
        self.0.protect(name, protected).await?;
        Ok(self.0.outlook(name).await?.summary())
    }

    async fn purge_volume(&self, name: &str, volume: &str) -> Result<VolumeRow> {
        self.0.purge_volume(name, volume).await
    }

    async fn halt(&self, name: &str) -> Result<()> {
        self.0.halt(name).await
    }

    async fn plan(
        &self,
        name: &str,
        edit: Edit<'_>,
        staging: &Staging,
        with_file: bool,
    ) -> Result<Planned> {
        let staging = &Staging { only_plans: true, ..staging.clone() };
        let change = self.0.stage(name, Request::Spec(edit), staging).await?;
        Planned::for_terminal(&change, with_file)?.saving(change, staging).await
    }

    async fn show_plan(&self, name: &str, file: Option<PlanFile>) -> Result<StoredPlan> {
        self.0.show_plan(name, file).await
    }

    async fn stage<'a>(
        &'a self,
        name: &str,
        request: Request<'_>,
        options: &RunOptions,
        _: bool,
    ) -> Result<(Planned, Box<dyn Staged + 'a>)> {
        let change = self.0.stage(name, request, &options.plan.staging()).await?;
        Ok((Planned::for_terminal(&change, false)?, Box::new(change)))
    }

    async fn templates(&self) -> Result<Vec<Template>> {
        self.0.templates().await
    }

    async fn template(&self, name: &str) -> Result<Template> {
        self.0.template(name).await
    }

    async fn publish(
        &self,
        name: &str,
        file: &SpecFile,
        values: Assignments,
        terms: Terms,
    ) -> Result<Published> {
        self.0.publish(name, file, values, terms).await
    }

    async fn withdraw_template(&self, name: &str) -> Result<Template> {
        self.0.withdraw_template(name).await
    }

    async fn template_requests(&self) -> Result<Vec<RequestRow>> {
        self.0.requests(&actor()).await
    }

    async fn template_request(&self, id: &str) -> Result<RequestRow> {
        self.0.request(&actor(), id).await
    }

    async fn ask(&self, new: NewRequest) -> Result<RequestRow> {
        self.0.ask(&actor(), new).await
    }

    async fn act_on_request(&self, id: &str, action: RequestAction) -> Result<RequestRow> {
        self.0.act_on_request(&actor(), id, action).await
    }

    async fn attend(&self, id: &str, controls: &Controls<'_>) -> Result<()> {
        // A server may have been quicker.
        while !controls.is_halted() {
            match self.0.fulfil(id, controls.parallelism).await {
                Err(Error::Locked { .. }) => tokio::time::sleep(REQUEST_LOOKS).await,
                Ok(Some(change)) => return change.run(controls).await,
                outcome => return outcome.map(drop),
            }
        }
        Ok(())
    }

    async fn tokens(&self) -> Result<Vec<Token>> {
        self.0.tokens().await
    }

    async fn create_token(&self, grant: Grant) -> Result<NewToken> {
        self.0.create_token(grant).await
    }

    async fn revoke_token(&self, id_or_name: &str) -> Result<Token> {
        self.0.revoke_token(id_or_name).await
    }

    async fn export_state(&self) -> Result<StateFile> {
        self.0.export_state().await
    }

    async fn import_state(&self, file: StateFile, replace: bool) -> Result<()> {
        self.0.import_state(file, replace).await
    }
}

fn actor() -> Actor {
    Actor::operator(&std::env::var("USER").unwrap_or("an operator".into()))
}

#[async_trait(?Send)]
impl Staged for Change<'_> {
    async fn until_in_the_way(&self) -> Error {
        Change::until_in_the_way(self).await
    }

    async fn run(self: Box<Self>, controls: &Controls<'_>) -> Result<()> {
        Change::run(*self, controls).await
    }
}
