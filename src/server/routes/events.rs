//! The event stream. It polls the store, so it reports the work of every server and terminal.

use std::collections::BTreeMap;
use std::time::Duration;

use ancor_conductor::Result;
use ancor_conductor::query::{self, EnvironmentRow, ReadModel};
use serde::Serialize;
use tokio::sync::mpsc::{self, Sender};
use utoipa::ToSchema;

use crate::api::{ApiResult, Caller, Problem, Query, Task, Within};
use crate::server::access::revoked;
use crate::server::stream::{events, received};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Serialize, ToSchema)]
#[schema(as = News)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum WatchEvent {
    Task {
        task: Task,
    },
    /// An environment has changed. This event follows the task events that led to it.
    Environment {
        environment: EnvironmentRow,
    },
    Removed {
        slug: String,
    },
    /// The stream ends after this event.
    Error {
        problem: Problem,
    },
}

type Sent = BTreeMap<String, Seen>;

struct Seen {
    read_model: ReadModel,
    tasks: Vec<Task>,
}

/// Watch environments and their tasks
///
/// The stream begins with the current state of each environment and task, so a client can reconnect
/// safely. If a task changes state several times between polls, only the last is sent.
#[utoipa::path(get, path = "/v1/events", params(Within),
    responses((status = 200, body = WatchEvent, content_type = "text/event-stream")))]
pub async fn watch(caller: Caller, Query(within): Query<Within>) -> ApiResult {
    let only = match &within.environment {
        Some(name) => Some(caller.name(name).await?),
        None => None,
    };
    let (sender, receiver) = mpsc::channel(64);
    tokio::spawn(async move {
        let problem = tokio::select! {
            Err(error) = follow(&caller, only.as_deref(), &sender) => error.into(),
            problem = revoked(&caller) => problem,
            () = sender.closed() => return,
        };
        let _ = sender.send(WatchEvent::Error { problem }).await;
    });
    Ok(events(received(receiver)))
}

async fn follow(caller: &Caller, only: Option<&str>, to: &Sender<WatchEvent>) -> Result<()> {
    let mut seen = BTreeMap::new();
    loop {
        let read_models = match only {
            Some(_) => query::load_read_models(&caller.context, only).await?,
            None => caller.read_models(None).await?,
        };
        for update in compare(caller, read_models, &mut seen).await? {
            let _ = to.send(update).await;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Returns an event for each difference from the state that was last sent, and updates that state.
async fn compare(caller: &Caller, now: Vec<ReadModel>, seen: &mut Sent) -> Result<Vec<WatchEvent>> {
    let gone = seen.extract_if(.., |name, _| now.iter().all(|it| it.name() != name));
    let mut updates: Vec<_> = gone.map(|(slug, _)| WatchEvent::Removed { slug }).collect();
    for read_model in now {
        let before = seen.get(read_model.name());
        if before.is_some_and(|before| before.read_model.is_same(&read_model)) {
            continue;
        }
        let tasks = query::list_tasks(&caller.context, &read_model).await?.into_iter();
        let tasks: Vec<_> = tasks.map(|task| Task::of(read_model.name(), task)).collect();
        let known = |at: usize| before.and_then(|before| before.tasks.get(at));
        let changed = tasks.iter().enumerate().filter(|&(at, task)| known(at) != Some(task));
        updates.extend(changed.map(|(_, task)| WatchEvent::Task { task: task.clone() }));
        let environment = read_model.summary();
        if before.is_none_or(|before| before.read_model.summary() != environment) {
            updates.push(WatchEvent::Environment { environment });
        }
        seen.insert(read_model.name().into(), Seen { read_model, tasks });
    }
    Ok(updates)
}
