//! Prints the console's output, as text or as one line of JSON for each command.

use ancor_compiler::plan::StepId;
use ancor_conductor::Result;
use ancor_conductor::executor::{Position, Status};
use ancor_conductor::query::value_at;
use ancor_conductor::state::trace::Label;
use ancor_sites::transport::Streams;
use serde_json::{Value, json};

use super::command::{Breakpoint, HELP, Query};
use crate::cli::output::{self, print, rows};
use crate::text::{counted, joined, or_dash, word};

/// The most enabled steps to list when the console stops. The `steps` command lists them all.
const SHOWN_STEPS: usize = 12;
const LOG_LINES: usize = 40;

#[derive(Clone, Copy)]
pub struct Printer {
    pub json: bool,
}

impl Printer {
    pub fn stopped(self, position: &Position, macrostep: usize, why: &str, first_failure: usize) {
        let failures = &position.failures[first_failure..];
        let enabled: Vec<_> = position.schedule.enabled().collect();
        let running: Vec<_> = position.running().collect();
        if self.json {
            let steps = |ids: &[StepId]| Value::from_iter(ids.iter().map(|&id| step(position, id)));
            let why = Some(why).filter(|it| !it.is_empty());
            return print(json!({
                "macrostep": macrostep, "why": why, "enabled": steps(&enabled),
                "sleeping": steps(&running), "failures": failures,
            }));
        }
        for failure in failures {
            output::eprint(failure);
            output::quote(&failure.output);
        }
        let place = match macrostep {
            0 => "At the start".into(),
            _ => format!("After macrostep {macrostep}"),
        };
        print(format_args!("{place}{}{why}.", if why.is_empty() { "" } else { ": " }));
        let listed = enabled.iter().take(SHOWN_STEPS).map(|it| ("enabled", it));
        for (state, id) in running.iter().map(|it| ("sleeping", it)).chain(listed) {
            print(format_args!("  {state:8} {id:>3}  {}", position.labels[*id]));
        }
        if enabled.len() > SHOWN_STEPS {
            let others = counted(enabled.len() - SHOWN_STEPS, "other");
            print(format_args!("  and {others} that `steps` lists"));
        } else if enabled.is_empty() && running.is_empty() {
            print("  No step can run. `continue` plans again where a commit would, or else ends.");
        } else if macrostep == 0 {
            print("`help` lists the commands.");
        }
    }

    pub fn breakpoints(self, all: &[Option<Breakpoint>]) {
        let set = all.iter().zip(1..).filter_map(|(it, number)| {
            Some(json!({ "number": number, "at": it.as_ref()?.to_string() }))
        });
        self.table("breakpoints", set.collect(), ["number", "at"]);
    }

    pub async fn inspect(self, query: Query, position: &Position<'_>) -> Result<()> {
        match query {
            Query::Help => {
                let lines = HELP.map(|(name, arguments, does)| {
json!({ "command": format!("{name} {arguments}"), "does": does })
});
                self.table("help", lines.into(), ["command", "does"]);
            }
            Query::Steps => {
                let left = (0..position.labels.len()).filter(|&id| {
                    position.has_effect(id) && position.status(id) != Status::Succeeded
                });
                let columns = ["id", "state", "kind", "subject", "instance", "waits_for"];
                self.table("steps", left.map(|id| step(position, id)).collect(), columns);
            }
            Query::Instances => {
                let instances = position.environment.model.by_role().into_values().flatten();
                let instances = instances.map(|it| {
                    let generation = it.published.as_ref().map(|it| it.generation);
                    json!({
                        "subject": Label::slot(it), "name": it.placement.name,
                        "role": it.placement.role, "ip_address": it.placement.address,
                        "stage": it.stage(), "phase": it.phase, "generation": generation,
                        "error": it.error,
                    })
                });
                let columns =
                    ["subject", "name", "ip_address", "stage", "phase", "generation", "error"];
                self.table("instances", instances.collect(), columns);
            }
            Query::Data(name, key) => {
                let data = position.data(position.instance(&name)?)?;
                let value = key.map_or(Ok(&data), |key| value_at(&data, &key))?;
                if self.json { print(json!({ "data": value })) } else { output::json(value) }
            }
            Query::Logs(name) => self.exec(position, &name, None).await?,
            Query::Exec(name, line) => self.exec(position, &name, Some(&line)).await?,
        }
        Ok(())
    }

    /// Runs a shell line on an instance, or without a `line` prints the end of the instance's log.
    async fn exec(self, position: &Position<'_>, name: &str, line: Option<&str>) -> Result<()> {
        let (lifecycle, redactor) = position.connect(position.instance(name)?)?;
        let (mut printed, mut errors) = (Vec::new(), Vec::new());
        let streams =
            Streams { input: &mut tokio::io::empty(), output: &mut printed, errors: &mut errors };
        let status = match line {
            Some(line) => lifecycle.exec(&["sh", "-c", line], None, streams).await?,
            None => lifecycle.log(Some(LOG_LINES), false, redactor, streams).await?,
        };
        let text = String::from_utf8_lossy(&[printed, errors].concat()).into_owned();
        match status {
            _ if self.json => print(json!({ "output": text, "status": status })),
            0 => print(text.trim_end()),
            _ => print(format_args!("{text}(exit status {status})")),
        }
        Ok(())
    }

    fn table<const N: usize>(self, name: &str, items: Vec<Value>, columns: [&str; N]) {
        if self.json {
            return print(json!({ name: items }));
        }
        let cell = |value: &Value| match value {
            Value::String(_) => word(value),
            Value::Array(items) => joined(items),
            other => or_dash(Some(other).filter(|it| !it.is_null())),
        };
        let header = columns.map(|it| it.replace('_', " ").to_uppercase());
        let header = header.each_ref().map(String::as_str);
        rows(false, &items, header, |it| columns.map(|key| cell(&it[key])));
    }
}

fn step(position: &Position, id: StepId) -> Value {
    let state = match position.status(id) {
        Status::Waiting(0) => "enabled",
        Status::Waiting(_) => "waiting",
        Status::Running => "sleeping",
        Status::Succeeded => "done",
        Status::Failed => "failed",
    };
    let Label { kind, subject, instance } = &position.labels[id];
    json!({
        "id": id, "state": state, "kind": kind, "subject": subject, "instance": instance,
        "waits_for": position.awaited_by(id),
    })
}
