//! The bodies of requests for plans and changes, and the events that report a change's progress.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use ancor_compiler::plan::Waivers;
use ancor_conductor::Result;
use ancor_conductor::change::hosts::HostPlan;
use ancor_conductor::change::{self, Change, Edit, Request, SecretSelection, StageOptions};
use ancor_conductor::event::{Event, StepFailure, StepLabel};
use ancor_conductor::plan_report::PlanReport;
use ancor_conductor::state::Context;
use ancor_conductor::state::plan_file::PlanFile;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{Bytes, Findings, PostedSpec, Problem};

/// A spec to deploy, with its options.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    pub spec: PostedSpec,
    /// Values for the spec's parameters. They add to the stored values, and null unsets a value.
    #[serde(default)]
    pub values: BTreeMap<String, Value>,
    /// The site for a new environment.
    pub site: Option<String>,
    /// Accept a spec that shares no goal with the deployed one.
    #[serde(default)]
    pub replace_spec: bool,
    /// Use the server's role library instead of the environment's stored copy.
    #[serde(default)]
    pub update_library: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    /// Deploy a spec. Creates the environment if needed.
    Apply(Apply),
    /// Run the pending plan, or resume an unfinished change.
    Commit {},
    /// Run exactly the plan in a file, or refuse.
    CommitFile {
        file: Bytes,
    },
    /// Set a role's count. Without `count`, the count follows `min` again.
    Scale {
        role: String,
        count: Option<u32>,
    },
    AddInstance {
        role: String,
    },
    RemoveInstance {
        name: String,
    },
    ReplaceInstance {
        name: String,
    },
    ReplaceAll {
        role: String,
    },
    /// Stop and start an instance, once its importers have stopped using it.
    RestartInstance {
        name: String,
    },
    /// Stop and start every instance of a role, in waves.
    RestartRole {
        role: String,
    },
    /// Run Puppet or Ansible on every instance of a role, as a rollout.
    Converge {
        role: String,
    },
    /// Replace secrets or certificates, in phases.
    RotateSecrets {
        /// Names from the environment's list of secrets.
        #[serde(default)]
        names: Vec<String>,
        /// Every secret that ancor has generated for a channel.
        #[serde(default)]
        all: bool,
        /// The certificate authority, and with it every certificate.
        #[serde(default)]
        ca: bool,
        /// The new value of each parameter among `names`.
        #[serde(default)]
        values: BTreeMap<String, Value>,
    },
    /// Restart the instances of these roles, and back up their volumes while they are stopped.
    Backup {
        roles: Vec<String>,
    },
    /// Load these backups. An environment that is gone is deployed again from their spec.
    Restore {
        ids: Vec<String>,
    },
    /// Deploy the spec of an earlier revision. Without `revision`, undo the last change of spec.
    Rollback {
        revision: Option<u64>,
        /// Also restore that revision's secrets. By default, secrets keep their latest values.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        restore_secrets: bool,
    },
    RemoveEnvironment {},
    /// Check every instance, and repair what has failed or drifted.
    Repair {},
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeRequest {
    pub action: Action,
    #[serde(default)]
    pub waivers: Waivers,
    /// Return the plan, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Also return the plan file.
    #[serde(default)]
    pub with_file: bool,
    /// Plan from the stored state, without checking the instances first. Gates still run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_refresh: bool,
    /// The fingerprint from a dry run. The change is refused unless its plan is the same.
    pub fingerprint: Option<String>,
    /// The most steps to run at once. Default: 16, or 64 if every site is `local`.
    #[schema(value_type = Option<usize>, minimum = 1)]
    pub parallelism: Option<NonZeroUsize>,
    /// How many times to plan again when instances fail to come up. Default: 2.
    pub retries: Option<usize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PlanRequest {
    pub apply: Apply,
    #[serde(default)]
    pub waivers: Waivers,
    /// Store the plan as the pending plan. This needs the `operate` scope.
    #[serde(default)]
    pub store: bool,
    /// Also return the plan file.
    #[serde(default)]
    pub with_file: bool,
    /// Plan from the stored state, without checking the instances first. Gates still run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_refresh: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Planned {
    #[serde(flatten)]
    pub report: PlanReport,
    /// The checker's warnings.
    #[serde(flatten)]
    pub findings: Findings,
    /// Send this with a change request to ensure that only this plan runs.
    #[schema(value_type = String)]
    pub fingerprint: Option<String>,
    /// The plan file, for `commit_file` and `ancor environment commit --plan`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<Bytes>,
}

/// One event of a change. The first is `plan`, and the last is `done` or `error`. If the stream
/// ends without either, the server was lost, and another server resumes the change.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Update {
    Plan {
        plan: Box<Planned>,
    },
    /// Takes the place of `plan` in a change to hosts.
    HostPlan {
        plan: Box<HostPlan>,
    },
    /// Slow work before the first step, such as building an image.
    Preparing {
        text: String,
    },
    Began {
        steps: usize,
    },
    Started {
        step: StepLabel,
    },
    Succeeded {
        step: StepLabel,
        seconds: f32,
    },
    Failed {
        failure: StepFailure,
    },
    /// ancor is planning again after these failures. Another `began` follows.
    Replanning {
        failures: Vec<StepFailure>,
        retry: usize,
        retries: usize,
    },
    Done,
    Error {
        problem: Problem,
    },
}

impl ChangeRequest {
    pub fn of(action: Action) -> Self {
        let (waivers, dry_run, with_file, no_refresh, fingerprint, parallelism, retries) =
            Default::default();
        Self { action, waivers, dry_run, with_file, no_refresh, fingerprint, parallelism, retries }
    }
}

impl Apply {
    pub fn of(edit: Edit) -> Result<Self> {
        let Edit { file, values, site, replace_spec, update_library } = edit;
        let (spec, site) = (PostedSpec::of(file)?, site.map(Into::into));
        Ok(Self { spec, values, site, replace_spec, update_library })
    }
}

impl Action {
    pub fn of(request: Request) -> Result<Self> {
        Ok(match request {
            Request::Spec(edit) => Self::Apply(Apply::of(edit)?),
            Request::Planned(file) => Self::CommitFile { file: Bytes(file.to_bytes()?) },
            Request::Commit | Request::Resume => Self::Commit {},
            Request::Scale { role, count } => Self::Scale { role: role.into(), count },
            Request::AddInstance { role } => Self::AddInstance { role: role.into() },
            Request::RemoveInstance { name } => Self::RemoveInstance { name: name.into() },
            Request::ReplaceInstance { name } => Self::ReplaceInstance { name: name.into() },
            Request::ReplaceAll { role } => Self::ReplaceAll { role: role.into() },
            Request::RestartInstance { name } => Self::RestartInstance { name: name.into() },
            Request::RestartRole { role } => Self::RestartRole { role: role.into() },
            Request::Converge { role } => Self::Converge { role: role.into() },
            Request::RotateSecrets(SecretSelection { names, all, ca, values }) => {
                Self::RotateSecrets { names, all, ca, values }
            }
            Request::Rollback { revision, restore_secrets } => {
                Self::Rollback { revision, restore_secrets }
            }
            Request::Backup { roles } => Self::Backup { roles: roles.into() },
            Request::Restore { ids } => Self::Restore { ids: ids.into() },
            Request::Repair => Self::Repair {},
            Request::RemoveEnvironment => Self::RemoveEnvironment {},
        })
    }

    pub async fn stage<'a>(
        self,
        context: &'a Context,
        environment: &str,
        options: &StageOptions,
    ) -> Result<Change<'a>> {
        let spec_file;
        let request = match self {
            Self::Apply(Apply { spec, values, ref site, replace_spec, update_library }) => {
                spec_file = spec.into_file()?;
                let (file, site) = (&spec_file, site.as_deref());
                Request::Spec(Edit { file, values, site, replace_spec, update_library })
            }
            Self::CommitFile { file } => {
                Request::Planned(PlanFile::from_bytes("this", &file.0)?.into())
            }
            Self::Commit {} => Request::Commit,
            Self::Scale { ref role, count } => Request::Scale { role, count },
            Self::AddInstance { ref role } => Request::AddInstance { role },
            Self::RemoveInstance { ref name } => Request::RemoveInstance { name },
            Self::ReplaceInstance { ref name } => Request::ReplaceInstance { name },
            Self::ReplaceAll { ref role } => Request::ReplaceAll { role },
            Self::RestartInstance { ref name } => Request::RestartInstance { name },
            Self::RestartRole { ref role } => Request::RestartRole { role },
            Self::Converge { ref role } => Request::Converge { role },
            Self::RotateSecrets { names, all, ca, values } => {
                Request::RotateSecrets(SecretSelection { names, all, ca, values })
            }
            Self::Rollback { revision, restore_secrets } => {
                Request::Rollback { revision, restore_secrets }
            }
            Self::Backup { ref roles } => Request::Backup { roles },
            Self::Restore { ref ids } => Request::Restore { ids },
            Self::Repair {} => Request::Repair,
            Self::RemoveEnvironment {} => Request::RemoveEnvironment,
        };
        change::stage(context, environment, request, options).await
    }
}

impl Planned {
    pub fn of(change: &Change, with_file: bool) -> Result<Self> {
        let fingerprint = Some(change.fingerprint().to_string());
        Ok(Self { fingerprint, ..Self::for_terminal(change, with_file)? })
    }

    /// Skips computing the fingerprint, which only the clients of a server use.
    pub fn for_terminal(change: &Change, with_file: bool) -> Result<Self> {
        let file = with_file.then(|| change.to_file().to_bytes().map(Bytes)).transpose()?;
        let findings = Findings::of(change.warnings());
        Ok(Self { report: change.report(), findings, fingerprint: None, file })
    }
}

impl Update {
    pub fn of(event: Event) -> Self {
        match event {
            Event::Preparing(text) => Self::Preparing { text: text.into() },
            Event::Began { steps } => Self::Began { steps },
            Event::Started(step) => Self::Started { step: step.clone() },
            Event::Succeeded(step, took) => {
                Self::Succeeded { step: step.clone(), seconds: took.as_secs_f32() }
            }
            Event::Failed(failure) => Self::Failed { failure: failure.clone() },
            Event::Replanning { failures, retry, retries } => {
                Self::Replanning { failures: failures.into(), retry, retries }
            }
        }
    }

    pub fn as_event(&self) -> Option<Event<'_>> {
        Some(match self {
            Self::Preparing { text } => Event::Preparing(text),
            &Self::Began { steps } => Event::Began { steps },
            Self::Started { step } => Event::Started(step),
            Self::Succeeded { step, seconds } => {
                Event::Succeeded(step, Duration::try_from_secs_f32(*seconds).unwrap_or_default())
            }
            Self::Failed { failure } => Event::Failed(failure),
            Self::Replanning { failures, retry, retries } => {
                Event::Replanning { failures, retry: *retry, retries: *retries }
            }
            Self::Plan { .. } | Self::HostPlan { .. } | Self::Done | Self::Error { .. } => {
                return None;
            }
        })
    }
}
