//! A request for an environment from a template, and the states that the request goes through.

use std::collections::BTreeMap;

use ancor_compiler::name::Digest;
use ancor_compiler::requirement::Data;
use ancor_compiler::secret;
use ancor_compiler::target::Purpose;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::TemplateRecord;
use crate::state::{Endpoint, Environment};

#[derive(Clone, Debug)]
pub struct Actor {
    /// The id of the actor's token, which owns the requests that are made with it.
    pub id: String,
    pub name: String,
    /// An operator sees every request, can approve requests, and needs no approval.
    pub is_operator: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRequest {
    #[schema(example = "quickstart")]
    pub template: String,
    /// A few words on the purpose of the environment.
    #[serde(default)]
    pub label: String,
    #[serde(default)]
    pub values: BTreeMap<String, Value>,
    /// The default and the maximum is the template's lifetime.
    pub lifetime: Option<String>,
    /// Whether to upgrade automatically to each new version of the template.
    #[serde(default)]
    pub follow: bool,
    /// The address to notify when the request is ready, is denied, or is about to expire.
    pub email: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum RequestAction {
    /// Approve the pending action. Only an operator may do this.
    Approve {
        /// The request's `asked`, as you read it. The approval is refused if that has changed
        /// since.
        asked: Option<u64>,
    },
    /// Deny the pending action. Only an operator may do this.
    Deny {
        #[serde(default)]
        reason: String,
    },
    /// Deploy the template's latest version. These values override the current ones. Null unsets.
    Upgrade {
        #[serde(default)]
        values: BTreeMap<String, Value>,
    },
    /// Restart the environment's lifetime.
    Renew {},
    Follow {
        on: bool,
    },
    /// Remove the environment, or cancel a request that is waiting for one.
    Remove {},
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RequestState {
    /// The request is waiting for an approval.
    Waiting,
    Denied,
    Deploying,
    Ready,
    Failed,
    Removing,
    Removed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RequestRow {
    /// The request's id, which is also the name of its environment.
    pub id: String,
    pub template: String,
    pub label: String,
    /// The name of the token that made the request.
    pub requester: String,
    pub created_at: Timestamp,
    pub state: RequestState,
    /// The action that awaits approval: `deployment`, `upgrade` or `renewal`.
    pub awaits: Option<String>,
    /// How many actions have been requested so far.
    pub asked: u64,
    /// Whether an approved action is waiting to begin.
    pub is_queued: bool,
    /// Why the last action was denied, refused or left unfinished.
    pub error: Option<String>,
    /// Whether the request has an environment now.
    pub is_deployed: bool,
    /// The deployed version of the template. It is null before a deployment has begun, and after an
    /// operator has rolled back or edited the environment.
    pub version: Option<u64>,
    /// A later version of the template, if there is one.
    pub offered: Option<u64>,
    /// Whether the request will be upgraded to that version automatically.
    pub is_coming: bool,
    pub follows: bool,
    /// The parameter values, including those that await approval.
    pub values: BTreeMap<String, Value>,
    pub lifetime: String,
    pub expires_at: Option<Timestamp>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RequestRecord {
    pub id: String,
    pub template: String,
    pub label: String,
    pub owner: String,
    pub requester: String,
    pub email: Option<String>,
    pub created_at: Timestamp,
    pub lifetime: String,
    pub follows: bool,
    /// The last values that were approved. Secrets are encrypted.
    pub values: Data,
    /// The environment's id, which tells it apart from a later environment with the same name.
    pub environment: Option<String>,
    pub version: Option<u64>,
    /// The blueprint that `version` produced.
    pub blueprint: Option<Digest>,
    /// The last version to which an automatic upgrade was attempted, successfully or not.
    pub followed: Option<u64>,
    #[serde(rename = "petition")]
    pub pending_action: Option<PendingAction>,
    #[serde(rename = "petitions")]
    pub action_count: u64,
    pub error: Option<String>,
    /// The final state, if the request ended without an environment.
    pub ending: Option<RequestState>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PendingAction {
    #[serde(rename = "errand")]
    pub action: EnvironmentAction,
    pub is_granted: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EnvironmentAction {
    Deploy(Data),
    Renew,
    Remove,
}

impl Actor {
    /// The actor for a user with direct access to the store.
    pub fn operator(name: &str) -> Self {
        Self { id: String::new(), name: name.into(), is_operator: true }
    }

    pub(crate) fn may_see(&self, request: &RequestRecord) -> bool {
        self.is_operator || self.id == request.owner
    }
}

impl RequestState {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Denied | Self::Removed)
    }
}

impl RequestRecord {
    pub fn granted(&self) -> Option<&EnvironmentAction> {
        self.pending_action.as_ref().filter(|it| it.is_granted).map(|it| &it.action)
    }

    /// The approved values, followed by the values of a pending deployment.
    pub fn all_values(&self) -> impl Iterator<Item = &Data> {
        let asked = self.pending_action.iter().filter_map(|it| match &it.action {
            EnvironmentAction::Deploy(values) => Some(values),
            _ => None,
        });
        [&self.values].into_iter().chain(asked)
    }

    pub fn set_pending_action(&mut self, action: EnvironmentAction, is_granted: bool) {
        (self.pending_action, self.error) = (Some(PendingAction { action, is_granted }), None);
        self.action_count += 1;
    }

    /// Whether an operator has rolled the environment back, or has given it another spec.
    pub fn is_changed_by_operator(&self, environment: &Environment) -> bool {
        let is_idle = environment.active.is_none() && self.granted().is_none();
        let blueprints = environment.committed.as_ref().zip(self.blueprint.as_ref());
        is_idle && blueprints.is_some_and(|(it, own)| it.target.blueprint.spec_id() != *own)
    }

    /// Whether an automatic upgrade to the template's latest version is still due.
    pub fn is_upgrade_due(&self, stored: &TemplateRecord) -> bool {
        let latest = stored.template.version;
        self.follows
            && self.pending_action.is_none()
            && self.version.is_some_and(|it| it < latest)
            && self.followed < Some(latest)
    }

    /// `environment` is the request's environment, if it exists, and whether it is locked.
    pub fn state(&self, environment: Option<(&Environment, bool)>) -> RequestState {
        use RequestState::*;
        let Some((environment, is_locked)) = environment else {
            return match (self.ending, &self.pending_action) {
                (Some(ending), _) => ending,
                _ if self.version.is_some() => Removed,
                (_, Some(PendingAction { is_granted: false, .. })) => Waiting,
                (_, Some(PendingAction { action: EnvironmentAction::Remove, .. })) => Removing,
                (_, Some(_)) => Deploying,
                (_, None) => Failed,
            };
        };
        let is_running = is_locked || environment.live_run().is_some();
        match (self.granted(), &environment.active) {
            (Some(EnvironmentAction::Remove), _) => Removing,
            (Some(EnvironmentAction::Deploy(_)), _) => Deploying,
            (_, Some(_)) if !is_running => Failed,
            (_, Some(change)) if change.target.purpose == Purpose::Teardown => Removing,
            (_, Some(change)) if change.cause.is_none() => Deploying,
            _ => Ready,
        }
    }

    /// The caller fills in the fields that come from the environment.
    pub fn row(&self, state: RequestState, stored: Option<&TemplateRecord>) -> RequestRow {
        let pending_action = self.pending_action.as_ref().filter(|_| !state.is_over());
        let awaits = pending_action.filter(|it| !it.is_granted).map(|it| match it.action {
            EnvironmentAction::Renew => "renewal",
            _ if self.version.is_some() => "upgrade",
            _ => "deployment",
        });
        let latest = stored.map(|it| it.template.version).filter(|_| !state.is_over());
        let values = self.all_values().last().cloned().unwrap_or_default().into_iter();
        RequestRow {
            id: self.id.clone(),
            template: self.template.clone(),
            label: self.label.clone(),
            requester: self.requester.clone(),
            created_at: self.created_at,
            state,
            awaits: awaits.map(Into::into),
            is_deployed: false,
            asked: self.action_count,
            is_coming: latest.and(stored).is_some_and(|it| self.is_upgrade_due(it)),
            is_queued: pending_action.is_some_and(|it| it.is_granted),
            error: self.error.clone(),
            version: self.version,
            offered: latest.filter(|&latest| self.version.is_some_and(|it| it < latest)),
            follows: self.follows,
            values: values.map(|(name, it)| (name, secret::concealed(it))).collect(),
            lifetime: self.lifetime.clone(),
            expires_at: None,
            endpoints: Vec::new(),
        }
    }
}
