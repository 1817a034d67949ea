//! Environments, and the lists of what is in them.

use ancor_conductor::change;
use ancor_conductor::query::{
    self, EnvironmentDetail, EnvironmentRow, GoalRow, ReadModel, RoleRow, Subject, VolumeRow,
};
use ancor_conductor::state::history::Entry;
use ancor_sites::layout::Drift;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::{
    Action, ChangeRequest, EnvironmentEdit, NewEnvironment, PictureFormat, Planned, Problem, Task,
};
use crate::server::access::Caller;
use crate::server::extract::{Json, Page, Path, Query, Within};
use crate::server::{Answer, apart, runs};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Slug {
    /// An environment's name or id.
    #[param(example = "production")]
    pub slug: String,
}

/// List environments
#[utoipa::path(get, path = "/v1/environments", params(Within, Page), responses((status = 200, body = [EnvironmentRow])))]
pub async fn list(caller: Caller, Query(within): Query<Within>, page: Page) -> Answer<Response> {
    let read_models = caller.read_models(within.environment.as_deref()).await?;
    let mut rows: Vec<_> = read_models.iter().map(ReadModel::summary).collect();
    if within.environment.is_none() {
        rows.extend(caller.unreadable_environments().await?);
        rows.sort_by(|a, b| a.slug.cmp(&b.slug));
    }
    Ok(page.of(rows, |it| it))
}

/// Show an environment, with its roles and public endpoints
#[utoipa::path(get, path = "/v1/environments/{slug}", params(Slug), responses((status = 200, body = EnvironmentDetail)))]
pub async fn show(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
) -> Answer<Json<EnvironmentDetail>> {
    Ok(Json(
        query::show_environment(&caller.server.context, &caller.read_model(&slug).await?).await?,
    ))
}

/// Make an empty environment
#[utoipa::path(post, path = "/v1/environments", request_body = NewEnvironment, responses((status = 201, body = EnvironmentRow)))]
pub async fn add(
    caller: Caller,
    Json(NewEnvironment { slug }): Json<NewEnvironment>,
) -> Answer<Response> {
    let name = caller.name(&slug).await?;
    let added = apart(&caller.server, async move |server| {
        change::add_environment(&server.context, &name).await?;
        Ok(query::load_read_model(&server.context, &name).await?.summary())
    });
    let added = added.await?;
    let location = [(header::LOCATION, format!("/v1/environments/{}", added.slug))];
    Ok((StatusCode::CREATED, location, Json(added)).into_response())
}

/// Commit, or set the protection
///
/// A commit runs in the background, and the environment is `locked` until it ends.
#[utoipa::path(put, path = "/v1/environments/{slug}", params(Slug), request_body = EnvironmentEdit,
    responses((status = 202, body = Planned), (status = 200, body = EnvironmentRow)))]
pub async fn edit(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Json(edit): Json<EnvironmentEdit>,
) -> Answer<Response> {
    let name = caller.existing(&slug).await?;
    match (edit.commit, edit.protected) {
        (Some(true), None) => {
            let accepted =
                runs::start(&caller.server, name, ChangeRequest::of(Action::Commit {})).await?;
            Ok((StatusCode::ACCEPTED, Json(accepted.planned)).into_response())
        }
        (None | Some(false), Some(protected)) => {
            let edited = apart(&caller.server, async move |server| {
                change::protect(&server.context, &name, protected).await?;
                Ok(query::load_read_model(&server.context, &name).await?.summary())
            });
            Ok(Json(edited.await?).into_response())
        }
        _ => Err(Problem::malformed(
            r#"send either {"commit": true} or {"protected": true or false}"#,
        )),
    }
}

/// Remove an environment and all that runs in it, in the background
#[utoipa::path(delete, path = "/v1/environments/{slug}", params(Slug), responses((status = 200, body = Planned)))]
pub async fn remove(caller: Caller, Path(Slug { slug }): Path<Slug>) -> Answer<Json<Planned>> {
    let request = ChangeRequest::of(Action::RemoveEnvironment {});
    let runs::Accepted { planned, mut updates } =
        runs::start(&caller.server, caller.existing(&slug).await?, request).await?;
    // One that holds nothing is gone by the time of the answer.
    while planned.report.steps.is_empty() && updates.recv().await.is_some() {}
    Ok(Json(planned))
}

/// List how an environment's sites differ from it
#[utoipa::path(get, path = "/v1/environments/{slug}/drift", params(Slug, Page), responses((status = 200, body = [Drift])))]
pub async fn drift(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    page: Page,
) -> Answer<Response> {
    let name = caller.existing(&slug).await?;
    let found =
        apart(&caller.server, async move |server| query::find_drift(&server.context, &name).await)
            .await?;
    Ok(page.of(found, |it| it))
}

/// List the changes that have run to their end, oldest first
#[utoipa::path(get, path = "/v1/environments/{slug}/history", params(Slug, Page), responses((status = 200, body = [Entry])))]
pub async fn history(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    page: Page,
) -> Answer<Response> {
    Ok(page.of(
        query::list_history(&caller.server.context, &caller.existing(&slug).await?).await?,
        |it| it,
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Drawing {
    format: Option<PictureFormat>,
    /// Default: the pending plan, or else the instances.
    show: Option<Subject>,
}

/// Draw the roles, the instances or the pending plan
#[utoipa::path(get, path = "/v1/environments/{slug}/graph", params(Slug, Drawing),
    responses((status = 200, content((String = "image/svg+xml"), (String = "text/plain")))))]
pub async fn graph(
    caller: Caller,
    Path(Slug { slug }): Path<Slug>,
    Query(drawing): Query<Drawing>,
) -> Answer<Response> {
    let (read_model, format) =
        (caller.read_model(&slug).await?, drawing.format.unwrap_or_default());
    let text =
        apart(&caller.server, async move |_| format.render(&read_model.picture(drawing.show)?))
            .await?;
    let svg =
        matches!(format, PictureFormat::Svg).then_some([(header::CONTENT_TYPE, "image/svg+xml")]);
    Ok((svg, text).into_response())
}

/// List goals
#[utoipa::path(get, path = "/v1/goals", params(Within, Page), responses((status = 200, body = [GoalRow])))]
pub async fn goals(caller: Caller, Query(within): Query<Within>, page: Page) -> Answer<Response> {
    let read_models = caller.read_models(within.environment.as_deref()).await?;
    Ok(page.of(read_models.iter().flat_map(ReadModel::goals).collect(), |it| it))
}

/// List roles
#[utoipa::path(get, path = "/v1/roles", params(Within, Page), responses((status = 200, body = [RoleRow])))]
pub async fn roles(caller: Caller, Query(within): Query<Within>, page: Page) -> Answer<Response> {
    let read_models = caller.read_models(within.environment.as_deref()).await?;
    Ok(page.of(read_models.iter().flat_map(ReadModel::roles).collect(), |it| it))
}

/// List volumes
#[utoipa::path(get, path = "/v1/volumes", params(Within, Page), responses((status = 200, body = [VolumeRow])))]
pub async fn volumes(caller: Caller, Query(within): Query<Within>, page: Page) -> Answer<Response> {
    let read_models = caller.read_models(within.environment.as_deref()).await?;
    Ok(page.of(read_models.iter().flat_map(ReadModel::volumes).collect(), |it| it))
}

/// Delete a volume that no instance has, and its data
#[utoipa::path(delete, path = "/v1/environments/{slug}/volumes/{name}",
    params(("slug" = String, Path, description = "An environment's name or id"), ("name" = String, Path)),
    responses((status = 200, body = VolumeRow)))]
pub async fn purge(
    caller: Caller,
    Path((slug, volume)): Path<(String, String)>,
) -> Answer<Json<VolumeRow>> {
    let name = caller.existing(&slug).await?;
    apart(&caller.server, async move |server| {
        change::purge_volume(&server.context, &name, &volume).await
    })
    .await
    .map(Json)
}

/// List the steps of each environment's pending plan, or else of its latest change
#[utoipa::path(get, path = "/v1/tasks", params(Within, Page), responses((status = 200, body = [Task])))]
pub async fn tasks(caller: Caller, Query(within): Query<Within>, page: Page) -> Answer<Response> {
    let read_models = caller.read_models(within.environment.as_deref()).await?;
    apart(&caller.server, async move |server| {
        let mut all = Vec::new();
        for read_model in &read_models {
            all.extend(
                query::list_tasks(&server.context, read_model)
                    .await?
                    .into_iter()
                    .map(|task| (read_model.name(), task)),
            );
        }
        Ok(page.of(all, |(environment, task)| Task::of(environment, task)))
    })
    .await
}
