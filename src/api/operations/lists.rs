//! Listing the goals, roles, instances and tasks of environments.

use std::rc::Rc;

use ancor_conductor::Result;
use ancor_conductor::query::{self, GoalRow, InstanceRow, ReadModel, RoleRow};
use axum::http::Uri;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::api::{
    ApiResult, Caller, Instance, List, Operation, Page, Query, Task, Within, offload,
};

pub struct ListGoals;

impl Operation for ListGoals {
    const ROUTE: &str = "GET /v1/goals";
    const ABOUT: &str = "List goals";
    type Input = Query<Within>;
    type Reply = List<GoalRow>;

    async fn run(caller: &Caller, Query(within): Self::Input) -> Result<Vec<GoalRow>> {
        let read_models = caller.read_models(within.environment.as_deref()).await?;
        Ok(read_models.iter().flat_map(ReadModel::goals).collect())
    }
}

pub struct ListRoles;

impl Operation for ListRoles {
    const ROUTE: &str = "GET /v1/roles";
    const ABOUT: &str = "List roles";
    type Input = Query<Within>;
    type Reply = List<RoleRow>;

    async fn run(caller: &Caller, Query(within): Self::Input) -> Result<Vec<RoleRow>> {
        let read_models = caller.read_models(within.environment.as_deref()).await?;
        Ok(read_models.iter().flat_map(ReadModel::roles).collect())
    }
}

pub struct ListTasks;

impl Operation for ListTasks {
    const ROUTE: &str = "GET /v1/tasks";
    const ABOUT: &str =
        "List the steps of each environment's pending plan, or else of its latest change";
    type Input = Query<Within>;
    type Reply = List<Task>;

    async fn run(caller: &Caller, Query(within): Self::Input) -> Result<Vec<Task>> {
        let mut all = Vec::new();
        for read_model in caller.read_models(within.environment.as_deref()).await? {
            let tasks = query::list_tasks(&caller.context, &read_model).await?;
            all.extend(tasks.into_iter().map(|task| Task::of(read_model.name(), task)));
        }
        Ok(all)
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// List only the instances of this role.
    pub role: Option<String>,
    /// Set this to `depends_on` to omit that field, whose size is importers times members.
    pub without: Option<String>,
    /// Ask the instances for their `restarts`, for up to 3 seconds. By default, the count is that
    /// of the supervisor's last check.
    pub refresh: Option<bool>,
}

pub struct ListInstances;

impl Operation for ListInstances {
    const ROUTE: &str = "GET /v1/instances";
    const ABOUT: &str = "List instances, with the pending plan taken into account";
    type Input = (Query<Within>, Query<Filter>);
    type Reply = List<Instance>;

    async fn run(caller: &Caller, (within, Query(filter)): Self::Input) -> Result<Vec<Instance>> {
        let rows = filter.rows(caller, within.0).await?;
        Ok(rows.into_iter().map(|row| filter.show(row)).collect())
    }
}

/// Serves [`ListInstances`], computing the costly `depends_on` only for the requested page.
pub async fn serve_instances(
    caller: Caller,
    Query(within): Query<Within>,
    Query(filter): Query<Filter>,
    _: Query<Page>,
    uri: Uri,
) -> ApiResult {
    offload(&caller, async move |caller| {
        Ok(Page::respond(filter.rows(caller, within).await?, &uri, |row| filter.show(row)))
    })
    .await?
}

type Row = (InstanceRow, Rc<ReadModel>);

impl Filter {
    async fn rows(&self, caller: &Caller, within: Within) -> Result<Vec<Row>> {
        let (environment, role) = match &self.role {
            Some(role) => Some(caller.role(within.environment.as_deref(), role).await?).unzip(),
            None => (within.environment, None),
        };
        let mut all = Vec::new();
        for read_model in caller.read_models(environment.as_deref()).await? {
            let read_model = Rc::new(read_model);
            let mut rows =
                query::list_instances(&caller.context, &read_model, role.as_deref()).await?;
            if self.refresh == Some(true) {
                query::refresh_restarts(&caller.context, &read_model, &mut rows).await;
            }
            all.extend(rows.into_iter().map(|row| (row, read_model.clone())));
        }
        Ok(all)
    }

    fn show(&self, (row, read_model): Row) -> Instance {
        let with_dependencies = self.without.as_deref() != Some("depends_on");
        Instance::of(row, with_dependencies.then_some(&read_model))
    }
}
