//! The route that drains and reboots hosts.

use ancor_conductor::change::StageOptions;
use ancor_conductor::change::hosts::{self, HostPlan};
use ancor_conductor::event::Event;
use ancor_conductor::executor::Controls;
use axum::http::HeaderMap;
use tokio::sync::{mpsc, oneshot};
use tracing::{info, warn};

use crate::api::operations::hosts::HostRequest;
use crate::api::{ApiResult, Caller, Json, Problem, Update, spawn_offloaded};
use crate::server::runs::stopping;
use crate::server::state::State;
use crate::server::stream::reply_to_change;

/// Drain, undrain or reboot hosts, or show the plan for that
///
/// The change runs in the background, even if the client disconnects. With `Accept:
/// text/event-stream`, the response streams the change's events until it ends.
#[utoipa::path(post, path = "/v1/hosts/changes", request_body = HostRequest,
    responses(
        (status = 202, body = HostPlan),
        (status = 200, description = "A dry run, or the events",
            content((HostPlan = "application/json"), (Update = "text/event-stream")))))]
pub async fn change_hosts(
    server: State,
    caller: Caller,
    headers: HeaderMap,
    Json(request): Json<HostRequest>,
) -> ApiResult {
    let HostRequest { action, waivers, dry_run, parallelism, retries } = request;
    let actor = Some(caller.grant.name.clone());
    let options = StageOptions { waivers, dry_run, actor, ..StageOptions::default() };
    let ((reply, replied), (sender, updates)) = (oneshot::channel(), mpsc::unbounded_channel());
    spawn_offloaded(&server, async move |server| {
        let Some(_running) = server.runs.enter() else {
            return drop(reply.send(Err(stopping())));
        };
        let mut change = match hosts::stage(&server.context, action, &options).await {
            Ok(change) => change,
            Err(error) => return drop(reply.send(Err(error.into()))),
        };
        let _ = reply.send(Ok(std::mem::take(&mut change.plan)));
        if dry_run {
            return;
        }
        let observer = &|event: Event| {
            if let Event::Preparing(text) = event {
                info!("{text}");
            }
            let _ = sender.send(Update::of(event));
        };
        let controls = Controls {
            observer,
            halt: server.runs.halt_on_shutdown(),
            parallelism: parallelism.map(usize::from),
            retries: retries.unwrap_or(Controls::DEFAULT_RETRIES),
            ..Controls::quiet()
        };
        let _ = sender.send(match change.run(&controls).await {
            Ok(()) => Update::Done,
            Err(error) => {
                warn!("the change to hosts has failed: {}", error.in_one_line());
                Update::Error { problem: error.into() }
            }
        });
    });
    let plan = replied.await.map_err(|_| Problem::internal("planning panicked"))??;
    Ok(reply_to_change(&headers, dry_run, plan, |plan| Update::HostPlan { plan }, updates))
}
