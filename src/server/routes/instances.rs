//! The routes that show and change one instance or role, read logs, and run commands.

use std::io::{self, Cursor};
use std::sync::Arc;

use ancor_compiler::plan::ChangeAction;
use ancor_conductor::query::Node;
use ancor_conductor::runtime::access::{self, Log};
use ancor_conductor::{Error, Result, query};
use axum::extract::Request;
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;
use utoipa::{IntoParams, ToSchema};

use crate::api::{
    Action, ApiResult, Body, Caller, ChangeRequest, Exec, Id, Instance, Json, Output, Path,
    Planned, Problem, Query, Within, require_type,
};
use crate::server::error::ServerError;
use crate::server::runs;
use crate::server::state::{Server, State};
use crate::server::stream::{events, plain_text, received, relay};

/// The size limit of the JSON before a command's input. Linux accepts no longer command line.
const MAX_COMMAND_BYTES: usize = 2 << 20;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OfRole {
    /// A role's slug or id.
    role: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Replace {
    replace: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Tail {
    /// Return only this many lines from the end of the log.
    lines: Option<u32>,
    /// Keep sending as the log grows.
    follow: Option<bool>,
}

/// The parameters that select one instance.
type Target = (Path<Id>, Query<Within>);

/// Returns the instance, and the name or id under which the client asked for it.
async fn find(caller: &Caller, (Path(Id { id }), Query(within)): Target) -> Result<(Node, String)> {
    Ok((caller.instance(within.environment.as_deref(), &id).await?, id))
}

/// Show an instance
#[utoipa::path(get, path = "/v1/instances/{id}", params(Id, Within),
    responses((status = 200, body = Instance)))]
pub async fn show(caller: Caller, target: Target) -> ApiResult<Json<Instance>> {
    let (node, id) = find(&caller, target).await?;
    let read_model = caller.read_model(node.environment()).await?;
    let row = query::instance_row(&caller.context, &read_model, node.id(), &id).await?;
    Ok(Json(Instance::of(row, Some(&read_model))))
}

/// Add an instance to a role, in the background
#[utoipa::path(post, path = "/v1/instances", params(Within),
    request_body = OfRole, responses((status = 200, body = Instance)))]
pub async fn add(
    server: State,
    caller: Caller,
    Query(within): Query<Within>,
    Json(OfRole { role }): Json<OfRole>,
) -> ApiResult<Json<Instance>> {
    let (environment, role) = caller.role(within.environment.as_deref(), &role).await?;
    let planned =
        start(&server, &caller, &environment, Action::AddInstance { role: role.clone() }).await?;
    let changes = planned.report.changes.iter().filter(|it| it.role.as_str() == role);
    let added =
        changes.filter(|it| it.action == ChangeAction::Add).map(|it| &it.instance).next_back();

    // If the added instance is not found, because this change finishes an earlier one or the
    // instance has already been replaced, return the role's last instance.
    let read_model = caller.read_model(&environment).await?;
    let rows = query::list_instances(&caller.context, &read_model, Some(&role)).await?;
    let row = rows.into_iter().max_by_key(|it| Some(&it.facts.name) == added);
    let row = row.ok_or_else(|| Error::from(ServerError::RoleEmptied { role }))?;
    Ok(Json(Instance::of(row, Some(&read_model))))
}

/// Replace an instance, in the background
#[utoipa::path(put, path = "/v1/instances/{id}", params(Id, Within),
    request_body = Replace, responses((status = 200, body = Planned)))]
pub async fn replace(
    server: State,
    caller: Caller,
    target: Target,
    Json(body): Json<Replace>,
) -> ApiResult<Json<Planned>> {
    if !body.replace {
        return Err(Problem::malformed(r#"send {"replace": true}"#));
    }
    let (node, id) = find(&caller, target).await?;
    start(&server, &caller, node.environment(), Action::ReplaceInstance { name: id })
        .await
        .map(Json)
}

/// Remove an instance, in the background
#[utoipa::path(delete, path = "/v1/instances/{id}", params(Id, Within),
    responses((status = 200, body = Planned)))]
pub async fn remove(server: State, caller: Caller, target: Target) -> ApiResult<Json<Planned>> {
    let (node, id) = find(&caller, target).await?;
    start(&server, &caller, node.environment(), Action::RemoveInstance { name: id }).await.map(Json)
}

/// Replace every instance of a role, in the background
#[utoipa::path(post, path = "/v1/instances/{role}/replace_all",
    params(("role" = String, Path, description = "A role's slug or id"), Within),
    responses((status = 200, body = Planned)))]
pub async fn replace_all(
    server: State,
    caller: Caller,
    Path(role): Path<String>,
    Query(within): Query<Within>,
    Body(body): Body,
) -> ApiResult<Json<Planned>> {
    if !body.is_empty() && serde_json::from_slice::<OfRole>(&body).is_err() {
        return Err(Problem::malformed(r#"send no body, or only {"role": ...}"#));
    }
    let (environment, role) = caller.role(within.environment.as_deref(), &role).await?;
    start(&server, &caller, &environment, Action::ReplaceAll { role }).await.map(Json)
}

async fn start(
    server: &Arc<Server>,
    caller: &Caller,
    environment: &str,
    action: Action,
) -> ApiResult<Planned> {
    Ok(runs::start(server, caller, environment.into(), ChangeRequest::of(action)).await?.planned)
}

/// Read what an instance's hooks and service have printed
///
/// The end of a removed instance's log is kept for 7 days. Ask for it by the instance's name.
#[utoipa::path(get, path = "/v1/instances/{id}/logs", params(Id, Within, Tail),
    responses((status = 200, body = String, content_type = "text/plain")))]
pub async fn logs(caller: Caller, target: Target, Query(tail): Query<Tail>) -> ApiResult {
    let log = open_log(&caller, target).await?;
    let (sender, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        let (lines, follow) = (tail.lines.map(|it| it as usize), tail.follow.unwrap_or(false));
        let context = caller.context.clone();
        relay(caller, sender, &mut tokio::io::empty(), async |streams| {
            log.print(&context, lines, follow, streams).await
        })
        .await;
    });
    Ok(plain_text(receiver))
}

async fn open_log(caller: &Caller, (Path(Id { id }), Query(within)): Target) -> Result<Log> {
    let requested = within.environment.as_deref();
    let missing = match caller.instance(requested, &id).await {
        Ok(node) => return access::open_log(&caller.context, node.environment(), &id).await,
        Err(missing @ Error::NotFound { kind: "instance", .. }) => missing,
        Err(error) => return Err(error),
    };
    for read_model in caller.read_models(requested).await? {
        if let Some(log) = access::removed_log(&caller.context, read_model.name(), &id).await? {
            return Ok(log);
        }
    }
    Err(missing)
}

/// Run a command in an instance's working folder
///
/// Whatever follows the JSON object in the body is the command's input, and may be sent while its
/// output is read.
#[utoipa::path(post, path = "/v1/instances/{id}/exec", params(Id, Within), request_body = Exec,
    responses((status = 200, body = Output, content_type = "text/event-stream")))]
pub async fn exec(caller: Caller, target: Target, request: Request) -> ApiResult {
    require_type(request.headers(), &["application/json", "application/octet-stream"])?;
    let (node, id) = find(&caller, target).await?;
    let lifecycle = access::connect(&caller.context, node.environment(), &id).await?;
    let mut body =
        StreamReader::new(request.into_body().into_data_stream().map_err(io::Error::other));
    let (Exec { command, terminal }, rest) = read_command(&mut body).await.map_err(Error::from)?;

    let (sender, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        let command: Vec<_> = command.iter().map(String::as_str).collect();
        let mut input = Cursor::new(rest).chain(body);
        relay(caller, sender, &mut input, async |streams| {
            lifecycle.exec(&command, terminal.as_ref(), streams).await
        })
        .await;
    });
    Ok(events(received(receiver)))
}

/// Returns the command, and any of its input that was read along with it.
async fn read_command(body: &mut (impl AsyncRead + Unpin)) -> Result<(Exec, Vec<u8>), ServerError> {
    let is_valid = |Exec { command, terminal }: &Exec| {
        let mut words = command.iter().chain(terminal.iter().map(|it| &it.kind));
        !command.is_empty() && !words.any(|it| it.contains('\0'))
    };
    let mut head = Vec::new();
    loop {
        head.reserve(head.len().max(4096));
        let has_ended = body.read_buf(&mut head).await? == 0;
        let mut values = serde_json::Deserializer::from_slice(&head).into_iter::<Exec>();
        match values.next() {
            Some(Ok(exec)) if !is_valid(&exec) => return Err(ServerError::InvalidCommand),
            Some(Ok(exec)) => return Ok((exec, head[values.byte_offset()..].into())),
            Some(Err(error)) if !error.is_eof() => return Err(io::Error::from(error).into()),
            _ if has_ended || head.len() > MAX_COMMAND_BYTES => {
                return Err(ServerError::IncompleteCommand);
            }
            _ => {}
        }
    }
}
