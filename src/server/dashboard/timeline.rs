//! The steps of the latest change, with a row for each instance.

use std::collections::HashMap;

use ancor_conductor::query;
use ancor_conductor::state::environment::{Task, TaskState};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::environments::heading;
use super::page::{Page, PageResult};
use crate::api::{Caller, Path, offload};
use crate::text::word;

const MAX_ROWS: usize = 100;
/// Steps of these kinds only order other steps and take no time, so they are not drawn.
const BARRIERS: [&str; 4] = ["await", "confirm", "publish", "withdraw"];

pub async fn show(caller: Caller, Path(slug): Path<String>) -> PageResult {
    let read_model = caller.read_model(&slug).await?;
    let page = offload(&caller.context, async move |context| {
        let mut tasks = query::list_tasks(context, &read_model).await?;
        tasks.retain(|it| !BARRIERS.contains(&it.kind.as_str()));
        let mut data = draw(&tasks, read_model.summary().locked.then(Timestamp::now));
        (data["environment"], data["tab"]) = (heading(context, &read_model).await?, "steps".into());
        Ok(Page::new("steps", format!("Steps of {}", read_model.name()), data))
    });
    Ok(page.await?.live(1))
}

/// `now` is given while the change runs.
fn draw(tasks: &[Task], now: Option<Timestamp>) -> Value {
    let begun = || tasks.iter().filter_map(|it| Some((it.started_at?, it.updated_at)));
    let start = begun().map(|it| it.0).min().unwrap_or_default();
    let end =
        now.filter(|_| begun().next().is_some()).or(begun().map(|it| it.1).max()).unwrap_or(start);
    let seconds = |from: Timestamp, to: Timestamp| to.duration_since(from).as_secs_f64().max(0.0);
    let percent = |from, to| 99.0 * seconds(from, to) / seconds(start, end).max(0.001);

    let (mut rows, mut at) = (Vec::<Vec<&Task>>::new(), HashMap::new());
    for task in tasks {
        let row = *at.entry(task.arguments.get("instance")).or_insert(rows.len());
        rows.resize_with(rows.len().max(row + 1), Vec::new);
        rows[row].push(task);
    }
    let hidden = rows.len().saturating_sub(MAX_ROWS);
    if hidden > 0 {
        rows.sort_by_key(|row| urgency(current_step(row).state));
    }
    let bar = |it: &&Task| {
        let (from, to) =
            (it.started_at?, if it.state == TaskState::InProgress { end } else { it.updated_at });
        let (x, width) =
            (format!("{:.2}", percent(start, from)), format!("{:.2}", percent(from, to).max(0.6)));
        let title = format!("{} {}: {:.1}s", it.kind, it.subject(), seconds(from, to));
        Some(json!({ "x": x, "width": width, "kind": it.kind, "state": it.state, "title": title }))
    };
    let rows = rows.iter().take(MAX_ROWS).map(|row| {
        let task = current_step(row);
        let text = match task.state {
            TaskState::Completed => "done".into(),
            TaskState::Error => format!("{} failed", task.kind),
            TaskState::InProgress => task.kind.clone(),
            TaskState::Pending => format!("next: {}", task.kind),
            state => word(state),
        };
        let is_last_step = ["destroy", "release"].contains(&task.kind.as_str());
        json!({
            "instance": task.arguments.get("instance"), "state": task.state, "text": text,
            "is_gone": is_last_step && task.state == TaskState::Completed,
            "bars": Vec::from_iter(row.iter().filter_map(bar)),
        })
    });
    let failures = tasks.iter().filter(|it| it.state == TaskState::Error).take(MAX_ROWS);
    let failures = failures.map(|it| {
        let instance = it.arguments.get("instance");
        json!({ "kind": it.kind, "subject": it.subject(), "instance": instance, "error": it.error })
    });
    json!({
        "rows": Vec::from_iter(rows), "hidden": hidden, "failures": Vec::from_iter(failures),
        "total": tasks.len(),
        "done": tasks.iter().filter(|it| it.state == TaskState::Completed).count(),
        "seconds": format!("{:.1}", seconds(start, end)), "began": begun().next().map(|_| start),
    })
}

/// Returns the step that gives a row its state: the most urgent unfinished step, or else the last.
fn current_step<'a>(row: &[&'a Task]) -> &'a Task {
    let open =
        row.iter().filter(|it| it.state != TaskState::Completed).min_by_key(|it| urgency(it.state));
    open.unwrap_or(&row[row.len() - 1])
}

fn urgency(state: TaskState) -> u8 {
    match state {
        TaskState::Error => 0,
        TaskState::InProgress => 1,
        TaskState::Pending | TaskState::Suspended => 2,
        TaskState::Completed => 3,
    }
}
