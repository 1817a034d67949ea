//! Operations in this process, on the store itself.

use ancor_compiler::bundle::Bundle;
use ancor_conductor::change::{self, Change, Edit, Request, Staging, StoredPlan};
use ancor_conductor::executor::Controls;
use ancor_conductor::query::{
    self, Asker, Classification, EnvironmentDetail, EnvironmentRow, Finding, GoalRow, InstanceRow,
    Node, RoleRow, StatusRow, Subject, Supervision, VolumeRow,
};
use ancor_conductor::reconcile::Decision;
use ancor_conductor::runtime::access;
use ancor_conductor::source::{Assignments, SpecFile};
use ancor_conductor::state::Context;
use ancor_conductor::state::backup;
use ancor_conductor::state::catalogue::{
    Actor, NewRequest, Published, RequestAction, RequestRow, Template, Terms,
};
use ancor_conductor::state::environment::Task;
use ancor_conductor::state::health::{Sample, Span};
use ancor_conductor::state::history::Entry;
use ancor_conductor::state::plan_file::PlanFile;
use ancor_conductor::state::state_file::StateFile;
use ancor_conductor::state::token::{self, Grant, NewToken, Token};
use ancor_conductor::state::trace::{Head, Trace};
use ancor_conductor::supervisor::{self, Instruction};
use ancor_conductor::{Error, Result, catalogue};
use ancor_sites::layout::Drift;
use ancor_sites::transport::Streams;
use async_trait::async_trait;
use serde_json::Value;

use super::{Backend, REQUEST_LOOKS, Staged};
use crate::api::{PictureFormat, Planned};
use crate::arguments::RunOptions;

pub struct Direct(pub Context);

#[async_trait(?Send)]
impl Backend for Direct {
    async fn environments(&self) -> Result<Vec<EnvironmentRow>> {
        query::list_environments(&self.0).await
    }

    async fn environment(&self, name: &str) -> Result<EnvironmentDetail> {
        query::show_environment(&self.0, &query::load_read_model(&self.0, name).await?).await
    }

    async fn goals(&self, name: &str) -> Result<Vec<GoalRow>> {
        Ok(query::load_read_model(&self.0, name).await?.goals())
    }

    async fn roles(&self, name: &str) -> Result<Vec<RoleRow>> {
        Ok(query::load_read_model(&self.0, name).await?.roles())
    }

    async fn instances(&self, name: &str, role: Option<&str>) -> Result<Vec<InstanceRow>> {
        query::list_instances(&self.0, &query::load_read_model(&self.0, name).await?, role).await
    }

    async fn volumes(&self, name: &str) -> Result<Vec<VolumeRow>> {
        Ok(query::load_read_model(&self.0, name).await?.volumes())
    }

    async fn tasks(&self, name: &str) -> Result<Vec<Task>> {
        query::list_tasks(&self.0, &query::load_read_model(&self.0, name).await?).await
    }

    async fn drift(&self, name: &str) -> Result<Vec<Drift>> {
        query::find_drift(&self.0, name).await
    }

    async fn traces(&self, name: &str) -> Result<Vec<Head>> {
        query::list_traces(&self.0, name).await
    }

    async fn trace(&self, name: &str, revision: Option<u64>) -> Result<Trace> {
        query::show_trace(&self.0, name, revision).await
    }

    async fn status(&self, name: &str) -> Result<Vec<StatusRow>> {
        query::status(&self.0, name).await
    }

    async fn decisions(&self, name: &str) -> Result<Vec<Decision>> {
        query::list_decisions(&self.0, name).await
    }

    async fn checks(&self, name: &str, instance: &str) -> Result<Vec<Span>> {
        query::list_checks(&self.0, name, instance).await
    }

    async fn samples(&self, name: &str, role: &str) -> Result<Vec<Sample>> {
        query::list_samples(&self.0, name, role).await
    }

    async fn instruct(&self, name: &str, instruction: &Instruction) -> Result<Supervision> {
        supervisor::instruct(&self.0, name, instruction, jiff::Timestamp::now()).await
    }

    async fn history(&self, name: &str) -> Result<Vec<Entry>> {
        query::list_history(&self.0, name).await
    }

    async fn graph(
        &self,
        name: &str,
        show: Option<Subject>,
        format: PictureFormat,
    ) -> Result<String> {
        format.render(&query::load_read_model(&self.0, name).await?.picture(show)?)
    }

    async fn doctor(&self) -> Result<Vec<Finding>> {
        query::doctor(&self.0).await
    }

    async fn hiera(
        &self,
        name: &str,
        instance: &str,
        key: Option<&str>,
        reveals: bool,
    ) -> Result<Value> {
        let node = query::find_node(&self.0, Some(name), instance, Asker::Person).await?;
        let node = if reveals { query::reveal(&self.0, node)? } else { node };
        key.map_or_else(|| node.data(true), |key| node.value(key))
    }

    async fn classify(&self, name: Option<&str>, certname: &str) -> Result<Classification> {
        let node = Node::if_ours(query::find_node(&self.0, name, certname, Asker::Master).await)?;
        node.map_or(Ok(Classification::default()), |node| node.classification())
    }

    async fn inventory(&self, name: &str, reveals: bool) -> Result<Value> {
        query::inventory(&self.0, name, reveals).await
    }

    async fn export(&self, name: &str, prefix: &str, reveals: bool) -> Result<Bundle> {
        query::export(&self.0, name, prefix, reveals).await
    }

    async fn logs(
        &self,
        name: &str,
        instance: &str,
        lines: Option<usize>,
        follow: bool,
        streams: Streams<'_>,
    ) -> Result<i32> {
        let lifecycle = access::reach_log(&self.0, name, instance).await?;
        lifecycle.log(lines, follow, &access::secrets_of(&self.0, name), streams).await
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
        access::reach(&self.0, name, instance).await?.exec(&command, streams).await
    }

    async fn add_environment(&self, name: &str) -> Result<EnvironmentRow> {
        change::add_environment(&self.0, name).await?;
        Ok(query::load_read_model(&self.0, name).await?.summary())
    }

    async fn protect(&self, name: &str, protected: bool) -> Result<EnvironmentRow> {
        change::protect(&self.0, name, protected).await?;
        Ok(query::load_read_model(&self.0, name).await?.summary())
    }

    async fn purge_volume(&self, name: &str, volume: &str) -> Result<VolumeRow> {
        change::purge_volume(&self.0, name, volume).await
    }

    async fn halt(&self, name: &str) -> Result<()> {
        change::halt(&self.0, name).await
    }

    async fn plan(
        &self,
        name: &str,
        edit: Edit<'_>,
        staging: &Staging,
        with_file: bool,
    ) -> Result<Planned> {
        let staging = &Staging { only_plans: true, ..staging.clone() };
        let change = change::stage(&self.0, name, Request::Spec(edit), staging).await?;
        Planned::for_terminal(&change, with_file)?.saving(change, staging).await
    }

    async fn show_plan(&self, name: &str, file: Option<PlanFile>) -> Result<StoredPlan> {
        change::show_plan(&self.0, name, file).await
    }

    async fn stage<'a>(
        &'a self,
        name: &str,
        request: Request<'_>,
        options: &RunOptions,
        _: bool,
    ) -> Result<(Planned, Box<dyn Staged + 'a>)> {
        let change = change::stage(&self.0, name, request, &options.plan.staging()).await?;
        Ok((Planned::for_terminal(&change, false)?, Box::new(change)))
    }

    async fn templates(&self) -> Result<Vec<Template>> {
        catalogue::list_templates(&self.0).await
    }

    async fn template(&self, name: &str) -> Result<Template> {
        catalogue::show_template(&self.0, name).await
    }

    async fn publish(
        &self,
        name: &str,
        file: &SpecFile,
        values: Assignments,
        terms: Terms,
    ) -> Result<Published> {
        catalogue::publish(&self.0, name, file, values, terms).await
    }

    async fn withdraw_template(&self, name: &str) -> Result<Template> {
        catalogue::withdraw_template(&self.0, name).await
    }

    async fn template_requests(&self) -> Result<Vec<RequestRow>> {
        catalogue::list_requests(&self.0, &actor()).await
    }

    async fn template_request(&self, id: &str) -> Result<RequestRow> {
        catalogue::show_request(&self.0, &actor(), id).await
    }

    async fn ask(&self, new: NewRequest) -> Result<RequestRow> {
        catalogue::create_request(&self.0, &actor(), new).await
    }

    async fn act_on_request(&self, id: &str, action: RequestAction) -> Result<RequestRow> {
        catalogue::act_on_request(&self.0, &actor(), id, action).await
    }

    async fn attend(&self, id: &str, controls: &Controls<'_>) -> Result<()> {
        // A server may have been quicker.
        while !controls.is_halted() {
            match catalogue::fulfil(&self.0, id, controls.parallelism).await {
                Err(Error::Locked { .. }) => tokio::time::sleep(REQUEST_LOOKS).await,
                Ok(Some(change)) => return change.run(controls).await,
                outcome => return outcome.map(drop),
            }
        }
        Ok(())
    }

    async fn tokens(&self) -> Result<Vec<Token>> {
        token::list(&self.0).await
    }

    async fn create_token(&self, grant: Grant) -> Result<NewToken> {
        token::create(&self.0, grant).await
    }

    async fn revoke_token(&self, id_or_name: &str) -> Result<Token> {
        token::revoke(&self.0, id_or_name).await
    }

    async fn export_state(&self) -> Result<StateFile> {
        backup::export(&self.0).await
    }

    async fn import_state(&self, file: StateFile, replace: bool) -> Result<()> {
        backup::import(&self.0, file, replace).await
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
