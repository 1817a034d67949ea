//! The read model of an environment, and the lists that are built from it.

use std::sync::Arc;

use ancor_compiler::emit::Picture;
use ancor_compiler::name::InstanceId;
use ancor_compiler::secret;
use ancor_compiler::system::{Instance, SystemModel};
use ancor_compiler::target::{Placement, Target};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::QueryError;
use super::status::LastKnown;
use super::{
    EnvironmentDetail, EnvironmentRow, GoalRow, InstanceFacts, InstanceRow, RoleRow, VolumeRow,
    supervision, volumes,
};
use crate::state::credentials::Credential;
use crate::state::endpoint::endpoints;
use crate::state::environment::{TASK, Task, TaskState, check_name};
use crate::state::snapshot::{self, Snapshot};
use crate::state::{Context, Endpoint, Environment, Health, Pending, Revision, decode};
use crate::{Error, Result, executor};

/// A snapshot of an environment, with its pending plan taken into account.
pub struct ReadModel {
    snapshot: Arc<Snapshot>,
    locked: bool,
}

/// What a picture shows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Roles,
    Instances,
    Plan,
}

pub async fn load_read_model(context: &Context, name: &str) -> Result<ReadModel> {
    // Read the lease first, so that a reader who sees that a change has ended sees its results.
    let locked = check_name(name).is_ok() && context.store.is_leased(name).await?;
    let snapshot = snapshot::load(context, name).await?;
    // Read the lease again, so that a change that has just begun is not reported as unfinished.
    let locked =
        locked || (snapshot.environment.active.is_some() && context.store.is_leased(name).await?);
    Ok(ReadModel { snapshot, locked })
}

/// Loads the named environment if it exists, or else every readable environment.
pub async fn load_read_models(context: &Context, only: Option<&str>) -> Result<Vec<ReadModel>> {
    let mut views = Vec::new();
    let names = context.environment_names().await?;
    for name in names.iter().filter(|name| only.is_none_or(|it| it == *name)) {
        match load_read_model(context, name).await {
            Err(Error::NotFound { .. }) => {}
            Err(Error::Unreadable(_)) if only.is_none() => {}
            view => views.push(view?),
        }
    }
    Ok(views)
}

pub async fn unreadable_environments(context: &Context) -> Result<Vec<EnvironmentRow>> {
    let found = snapshot::load_all(context).await?;
    let rows = found.unreadable.into_iter().map(|(name, why)| EnvironmentRow {
        slug: name.clone(),
        name,
        state: "unreadable".into(),
        error: Some(why.to_string()),
        ..EnvironmentRow::default()
    });
    Ok(rows.collect())
}

pub async fn show_environment(context: &Context, view: &ReadModel) -> Result<EnvironmentDetail> {
    let spec_source = view.revision().and_then(|it| it.spec_source.as_ref());
    let values = spec_source.into_iter().flat_map(|it| it.values.clone());
    Ok(EnvironmentDetail {
        summary: view.summary(),
        supervision: supervision::show_supervision(context, view.name()).await?,
        goals: view.goals(),
        roles: view.roles(),
        endpoints: view.endpoints(),
        parameters: values.map(|(name, it)| (name, secret::concealed(it))).collect(),
    })
}

/// Returns the instances, sorted by role and index.
pub async fn list_instances(
    context: &Context,
    view: &ReadModel,
    role: Option<&str>,
) -> Result<Vec<InstanceRow>> {
    let mut by_role = view.model().by_role();
    if let Some(role) = role {
        let roles = view.roles();
        by_role.retain(|name, _| name.as_str() == role);
        if by_role.is_empty() && !roles.iter().any(|it| it.slug.as_str() == role) {
            return Err(Error::unknown("role", role, roles.iter().map(|it| it.slug.as_str())));
        }
    }
    let known = LastKnown::load(context, view.name()).await?;
    Ok(by_role.into_values().flatten().map(|it| view.row(it, &known)).collect())
}

/// `name` is the name that the caller used for the instance, and appears only in the error.
pub async fn instance_row(
    context: &Context,
    view: &ReadModel,
    id: &InstanceId,
    name: &str,
) -> Result<InstanceRow> {
    let missing = || Error::not_found("instance", name, "it has just been removed");
    let instance = view.model().instances.get(id).ok_or_else(missing)?;
    let known = LastKnown::load(context, view.name()).await?;
    Ok(view.row(instance, &known))
}

/// Returns the steps of the pending plan, or else of the latest change.
pub async fn list_tasks(context: &Context, view: &ReadModel) -> Result<Vec<Task>> {
    if let Some(pending) = view.pending_plan() {
        return Ok(executor::tasks(view.model(), &pending.plan, pending.planned_at));
    }
    let records = context.store.read(view.name(), &[TASK]).await?;
    let mut tasks = records.iter().map(decode).collect::<Result<Vec<Task>>>()?;
    for task in tasks.iter_mut().filter(|_| !view.locked) {
        if matches!(task.state, TaskState::Pending | TaskState::InProgress) {
            task.state = TaskState::Suspended;
        }
    }
    Ok(tasks)
}

impl ReadModel {
    pub fn name(&self) -> &str {
        &self.environment().name
    }

    pub fn credentials(&self) -> Vec<Credential> {
        self.environment().credentials()
    }

    pub(crate) fn environment(&self) -> &Environment {
        &self.snapshot.environment
    }

    fn model(&self) -> &SystemModel {
        self.snapshot.planned()
    }

    pub fn is_same(&self, other: &ReadModel) -> bool {
        Arc::ptr_eq(&self.snapshot, &other.snapshot) && self.locked == other.locked
    }

    fn revision(&self) -> Option<&Revision> {
        let pending = self.environment().fresh_pending().map(|pending| &pending.revision);
        pending.or(self.environment().latest())
    }

    /// Falls back to the committed revision, because an unfinished removal has no spec.
    pub(super) fn revision_with_spec(&self) -> Option<&Revision> {
        let mut revisions = self.revision().into_iter().chain(&self.environment().committed);
        revisions.find(|it| it.spec_source.is_some())
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.locked
    }

    pub(super) fn target(&self) -> Option<&Target> {
        self.revision().map(|revision| &revision.target)
    }

    fn pending_plan(&self) -> Option<&Pending> {
        self.environment().fresh_pending().filter(|it| !it.plan.steps.is_empty())
    }

    /// By default, draws the pending plan if there is one, and otherwise the instances.
    pub fn picture(&self, subject: Option<Subject>) -> Result<Picture> {
        let target = self.target().ok_or(QueryError::NothingToDraw)?;
        match (subject, self.pending_plan()) {
            (Some(Subject::Roles), _) => Ok(Picture::of_roles(target)),
            (None | Some(Subject::Plan), Some(pending)) => {
                Ok(Picture::of_plan(self.model(), &pending.plan))
            }
            (Some(Subject::Plan), None) => Err(QueryError::NoPlanToDraw.into()),
            (None | Some(Subject::Instances), _) => Ok(Picture::of_instances(self.model(), target)),
        }
    }

    pub fn summary(&self) -> EnvironmentRow {
        let Environment { name, header, committed, active, run, .. } = self.environment();
        let state = match active {
            Some(_) if self.locked => "changing",
            Some(_) => "unfinished",
            _ if self.pending_plan().is_some() => "planned",
            _ if committed.is_some() => "deployed",
            _ if self.environment().is_removed() => "removed",
            _ => "empty",
        };
        let model = self.model();
        let planned_sites = self.target().into_iter().flat_map(|it| it.networks.keys());
        let used_sites = model.networks.keys().chain(model.volumes.values().map(|it| &it.site));
        EnvironmentRow {
            id: header.id.clone(),
            slug: name.clone(),
            name: name.clone(),
            description: None,
            error: run.as_ref().and_then(|run| run.error.clone()),
            site: self.revision().and_then(|revision| revision.site.clone()),
            sites: planned_sites.chain(used_sites).cloned().collect(),
            state: state.into(),
            locked: self.locked,
            protected: header.protected,
            revision: header.revision,
            instances: model.instances.len(),
            volumes: model.volumes.len(),
        }
    }

    /// Lists only the volumes that exist, and none that are merely planned.
    pub fn volumes(&self) -> Vec<VolumeRow> {
        volumes::volume_rows(self.environment())
    }

    pub fn goals(&self) -> Vec<GoalRow> {
        let goals = self.target().into_iter().flat_map(|target| &target.blueprint.goals);
        let rows = goals.map(|(slug, goal)| GoalRow {
            id: format!("{}:{slug}", self.name()),
            environment: self.name().into(),
            slug: slug.clone(),
            name: goal.label.name.clone().unwrap_or(slug.clone()),
            description: goal.label.description.clone(),
            roles: goal.roles.clone(),
        });
        rows.collect()
    }

    pub fn roles(&self) -> Vec<RoleRow> {
        let Some(target) = self.target() else { return Vec::new() };
        let rows = target.blueprint.roles.iter().map(|(slug, role)| RoleRow {
            id: format!("{}:{slug}", self.name()),
            slug: slug.clone(),
            name: role.label.name.clone().unwrap_or(slug.to_string()),
            description: role.label.description.clone(),
            min: role.min,
            max: role.max,
            count: target.count_of(slug),
            is_public: role.is_public,
            implementation: role.implementation.clone(),
            version: role.build.version.clone(),
            sites: role.sites.clone(),
            imports: role.role_config.imports.keys().cloned().collect(),
            failover: role.failover.clone(),
            environment: self.environment().name.clone(),
        });
        rows.collect()
    }

    /// Returns the members that an instance imports, or will import if it has no data yet.
    pub fn dependencies(&self, id: &InstanceId) -> Vec<&Placement> {
        let model = self.model();
        let Some(instance) = model.instances.get(id) else { return Vec::new() };
        let Some(config) = &instance.published else {
            let Some(target) = self.target() else { return Vec::new() };
            let role = target.blueprint.roles.get(&instance.placement.role);
            let imports = role.into_iter().flat_map(|role| role.role_config.imports.keys());
            return imports.flat_map(|role| target.instances_of(role)).collect();
        };
        let members = config.views.iter().flat_map(|(role, &at)| model.members_at(role, at));
        members.filter_map(|id| Some(&model.instances.get(&id)?.placement)).collect()
    }

    fn row(&self, instance: &Instance, known: &LastKnown) -> InstanceRow {
        let placement = instance.placement.clone();
        let facts = InstanceFacts {
            health: Health::of(instance, known.health.get(&placement.id).copied()),
            restarts: known.restarts.get(&placement.id).copied(),
            report: known.reports.get(&placement.id).cloned(),
            id: placement.id,
            name: placement.name,
            role: placement.role,
            index: placement.index,
            site: placement.site,
            zone: placement.zone,
            flavor: placement.flavor,
            ip_address: placement.address,
            stage: instance.stage(),
            planned_stage: instance.planned_stage(),
            version: self.model().build_of(instance).version.clone(),
            exports: placement.ports,
            volumes: placement.volumes.into_iter().map(|(key, it)| (key, it.id)).collect(),
            error: instance.error.clone(),
            environment: self.name().into(),
        };
        let is_held = !instance.leaving || instance.exposure.is_some();
        let address = placement.public_address.filter(|_| is_held);
        InstanceRow { facts, public_ip: address.and_then(|it| self.model().real_address(it)) }
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        endpoints(self.model())
    }
}
