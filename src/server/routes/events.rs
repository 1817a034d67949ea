//! The event stream. It polls the store, so it reports the work of every server and terminal.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use ancor_conductor::query::{self, EnvironmentRow, ReadModel};
use axum::response::Response;
use serde::Serialize;
use tokio::sync::mpsc;
use utoipa::ToSchema;

use crate::api::{Answer, Caller, Problem, Query, Task, Within};
use crate::server::access::revoked;
use crate::server::stream::{events, received};

const LOOKS: Duration = Duration::from_millis(200);

#[derive(Serialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum News {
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

struct Seen {
    read_model: ReadModel,
    tasks: Vec<Task>,
}

/// Watch environments and their tasks
///
/// The stream begins with the current state of each environment and task, so a client can reconnect
/// safely. If a task changes state several times between polls, only the last is sent.
#[utoipa::path(get, path = "/v1/events", params(Within), responses((status = 200, body = News, content_type = "text/event-stream")))]
pub async fn watch(caller: Caller, Query(within): Query<Within>) -> Answer<Response> {
    let only = match &within.environment {
        Some(asked) => Some(caller.name(asked).await?),
        None => None,
    };
    let (sender, receiver) = mpsc::channel(64);
    tokio::spawn(async move {
        let problem = tokio::select! {
            Err(problem) = follow(&caller, only.as_deref(), &sender) => problem,
            problem = revoked(&caller) => problem,
            () = sender.closed() => return,
        };
        let _ = sender.send(News::Error { problem }).await;
    });
    Ok(events(received(receiver)))
}

async fn follow(
    caller: &Caller,
    only: Option<&str>,
    sender: &mpsc::Sender<News>,
) -> Answer<Infallible> {
    let mut seen = BTreeMap::new();
    loop {
        for news in look(caller, only, &mut seen).await? {
            let _ = sender.send(news).await;
        }
        tokio::time::sleep(LOOKS).await;
    }
}

async fn look(
    caller: &Caller,
    only: Option<&str>,
    seen: &mut BTreeMap<String, Seen>,
) -> Answer<Vec<News>> {
    let context = &caller.context;
    let read_models = match only {
        Some(_) => query::load_read_models(context, only).await?,
        None => caller.read_models(None).await?,
    };
    let gone = seen.extract_if(.., |name, _| read_models.iter().all(|it| it.name() != name));
    let mut news: Vec<_> = gone.map(|(slug, _)| News::Removed { slug }).collect();
    for read_model in read_models {
        let before = seen.get(read_model.name());
        if before.is_some_and(|before| before.read_model.is_same(&read_model)) {
            continue;
        }
        let tasks = query::list_tasks(context, &read_model).await?.into_iter();
        let tasks: Vec<_> = tasks.map(|task| Task::of(read_model.name(), task)).collect();
        let known = |at: usize| before.and_then(|before| before.tasks.get(at));
        let changed = tasks.iter().enumerate().filter(|&(at, task)| known(at) != Some(task));
        news.extend(changed.map(|(_, task)| News::Task { task: task.clone() }));
        let environment = read_model.summary();
        if before.is_none_or(|before| before.read_model.summary() != environment) {
            news.push(News::Environment { environment });
        }
        seen.insert(read_model.name().into(), Seen { read_model, tasks });
    }
    Ok(news)
}
