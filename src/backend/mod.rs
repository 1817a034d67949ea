//! Where a command's operations run: in this process, or on a server. Commands cannot tell which,
//! and so print the same.

mod client;
mod direct;
mod remote;

use ancor_compiler::bundle::Bundle;
use ancor_conductor::change::{Edit, Request, Staging, StoredPlan};
use ancor_conductor::executor::Controls;
use ancor_conductor::query::{
    Classification, EnvironmentDetail, EnvironmentRow, Finding, GoalRow, InstanceRow, RoleRow,
    StatusRow, Subject, Supervision, VolumeRow,
};
use ancor_conductor::reconcile::Decision;
use ancor_conductor::source::{Assignments, SpecFile};
use ancor_conductor::state::catalogue::{
    NewRequest, Published, RequestAction, RequestRow, Template, Terms,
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
use ancor_sites::layout::Drift;
use ancor_sites::transport::Streams;
use async_trait::async_trait;
use serde_json::Value;

use crate::api::{PictureFormat, Planned};
use crate::arguments::RunOptions;
pub use client::Client;
pub use direct::Direct;

const REQUEST_LOOKS: std::time::Duration = std::time::Duration::from_millis(250);

/// Each method that takes an environment takes it first.
#[async_trait(?Send)]
pub trait Backend {
    async fn environments(&self) -> Result<Vec<EnvironmentRow>>;
    async fn environment(&self, name: &str) -> Result<EnvironmentDetail>;
    async fn goals(&self, name: &str) -> Result<Vec<GoalRow>>;
    async fn roles(&self, name: &str) -> Result<Vec<RoleRow>>;
    async fn instances(&self, name: &str, role: Option<&str>) -> Result<Vec<InstanceRow>>;
    async fn volumes(&self, name: &str) -> Result<Vec<VolumeRow>>;
    async fn tasks(&self, name: &str) -> Result<Vec<Task>>;
    async fn drift(&self, name: &str) -> Result<Vec<Drift>>;
    async fn history(&self, name: &str) -> Result<Vec<Entry>>;
    async fn graph(
        &self,
        name: &str,
        show: Option<Subject>,
        format: PictureFormat,
    ) -> Result<String>;
    async fn traces(&self, name: &str) -> Result<Vec<Head>>;
    async fn trace(&self, name: &str, revision: Option<u64>) -> Result<Trace>;
    async fn status(&self, name: &str) -> Result<Vec<StatusRow>>;
    async fn decisions(&self, name: &str) -> Result<Vec<Decision>>;
    async fn checks(&self, name: &str, instance: &str) -> Result<Vec<Span>>;
    async fn samples(&self, name: &str, role: &str) -> Result<Vec<Sample>>;
    async fn doctor(&self) -> Result<Vec<Finding>>;

    async fn hiera(
        &self,
        name: &str,
        instance: &str,
        key: Option<&str>,
        reveals: bool,
    ) -> Result<Value>;
    /// With no environment, it looks in all.
    async fn classify(&self, name: Option<&str>, certname: &str) -> Result<Classification>;
    async fn inventory(&self, name: &str, reveals: bool) -> Result<Value>;
    async fn export(&self, name: &str, prefix: &str, reveals: bool) -> Result<Bundle>;

    async fn logs(
        &self,
        name: &str,
        instance: &str,
        lines: Option<usize>,
        follow: bool,
        streams: Streams<'_>,
    ) -> Result<i32>;
    /// Its input is this process's.
    async fn exec(
        &self,
        name: &str,
        instance: &str,
        command: &[String],
        streams: Streams<'_>,
    ) -> Result<i32>;

    async fn add_environment(&self, name: &str) -> Result<EnvironmentRow>;
    async fn protect(&self, name: &str, protected: bool) -> Result<EnvironmentRow>;
    async fn purge_volume(&self, name: &str, volume: &str) -> Result<VolumeRow>;
    async fn instruct(&self, name: &str, instruction: &Instruction) -> Result<Supervision>;
    async fn halt(&self, name: &str) -> Result<()>;
    /// Makes it the pending plan, unless it is a dry run.
    async fn plan(
        &self,
        name: &str,
        edit: Edit<'_>,
        staging: &Staging,
        with_file: bool,
    ) -> Result<Planned>;
    /// Without a file, the pending plan.
    async fn show_plan(&self, name: &str, file: Option<PlanFile>) -> Result<StoredPlan>;
    /// Unless the user is to be asked first, the change may have begun on return.
    async fn stage<'a>(
        &'a self,
        name: &str,
        request: Request<'_>,
        options: &RunOptions,
        asks: bool,
    ) -> Result<(Planned, Box<dyn Staged + 'a>)>;

    async fn templates(&self) -> Result<Vec<Template>>;
    async fn template(&self, name: &str) -> Result<Template>;
    async fn publish(
        &self,
        name: &str,
        file: &SpecFile,
        values: Assignments,
        terms: Terms,
    ) -> Result<Published>;
    async fn withdraw_template(&self, name: &str) -> Result<Template>;
    async fn template_requests(&self) -> Result<Vec<RequestRow>>;
    async fn template_request(&self, id: &str) -> Result<RequestRow>;
    async fn ask(&self, new: NewRequest) -> Result<RequestRow>;
    async fn act_on_request(&self, id: &str, action: RequestAction) -> Result<RequestRow>;
    /// Returns once what a request has been granted is done, has failed, or is left to a server.
    async fn attend(&self, id: &str, controls: &Controls<'_>) -> Result<()>;

    async fn tokens(&self) -> Result<Vec<Token>>;
    async fn create_token(&self, grant: Grant) -> Result<NewToken>;
    async fn revoke_token(&self, id_or_name: &str) -> Result<Token>;
    async fn export_state(&self) -> Result<StateFile>;
    async fn import_state(&self, file: StateFile, replace: bool) -> Result<()>;
}

/// A change whose plan has been shown. Exactly that plan runs, or none.
#[async_trait(?Send)]
pub trait Staged {
    /// Returns only if the change has to be dropped while it waits for an answer.
    async fn until_in_the_way(&self) -> Error {
        std::future::pending().await
    }

    async fn run(self: Box<Self>, controls: &Controls<'_>) -> Result<()>;
}
