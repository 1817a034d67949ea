//! Reviewing a change. The same form is posted twice: to show the plan, and then to commit it.

use std::sync::Arc;

use ancor_compiler::plan::{ChangeAction, Waivers};
use ancor_conductor::plan_report::PlanReport;
use ancor_conductor::query::{self, ReadModel};
use ancor_conductor::{Result, change};
use axum::response::Response;
use serde_json::{Value, json};

use super::editor;
use super::environments::heading;
use super::form::Form;
use super::page::{Page, PageResult, redirect};
use crate::api::{
    Action, Apply, Caller, ChangeRequest, Path, Planned, PostedSpec, Problem, offload,
};
use crate::server::error::ServerError;
use crate::server::runs;
use crate::server::state::{Server, State};

const MAX_ROWS: usize = 300;

/// For each waiver: its form field, the option that errors name for it, and its label.
const WAIVERS: [(&str, &str, &str); 4] = [
    ("downtime", "--allow-downtime", "A role may have nothing ready for a while"),
    ("data_loss", "--allow-data-loss", "A stateful instance may lose its data"),
    ("force", "--force", "Continue if a leaving instance does not answer"),
    ("replace_spec", "--replace-spec", "The spec describes a different system"),
];

pub async fn plan(server: State, caller: Caller, slug: Path<String>, form: Form) -> PageResult {
    review(&server, &caller, &slug.0, form, None).await
}

pub async fn commit(
    server: State,
    caller: Caller,
    Path(slug): Path<String>,
    form: Form,
) -> PageResult<Response> {
    let read_model = caller.read_model(&slug).await?;
    let mut request = request(&server, &read_model, &form).await?;
    request.fingerprint = Some(form.text("fingerprint").into());
    let is_removal = matches!(request.action, Action::RemoveEnvironment {});
    let name = read_model.name();
    match runs::start(&server, &caller, name.into(), request).await {
        // A removed environment's page of steps would soon disappear.
        Ok(_) if is_removal => Ok(redirect("/")),
        Ok(it) if it.planned.report.steps.is_empty() => {
            Ok(redirect(&format!("/environments/{name}")))
        }
        Ok(_) => Ok(redirect(&format!("/environments/{name}/steps"))),
        Err(problem) => Err(review(&server, &caller, &slug, form, Some(problem.detail)).await?),
    }
}

/// Shows the plan. `refusal` is the reason why an attempt to commit it was refused.
async fn review(
    server: &Arc<Server>,
    caller: &Caller,
    slug: &str,
    form: Form,
    refusal: Option<String>,
) -> PageResult {
    let read_model = caller.read_model(slug).await?;
    let request = ChangeRequest { dry_run: true, ..request(server, &read_model, &form).await? };
    let (title, is_spec) = (title(&request.action), matches!(request.action, Action::Apply(_)));
    let is_commit = matches!(request.action, Action::Commit {});
    let (plan, error) = match runs::start(server, caller, read_model.name().into(), request).await {
        Ok(it) => (Some(planned(it.planned)), refusal),
        Err(problem @ Problem { status: 422, .. }) if is_spec => {
            let (detail, found) = (problem.detail.clone(), problem.into_diagnostics());
            let error = match found.is_empty() {
                true => detail,
                false => "there is no plan until you fix the errors below".into(),
            };
            let page = offload(server, async move |server| {
                editor::page(&server.context, &read_model, &form, &found, Some(&error)).await
            });
            return Ok(page.await?);
        }
        // Show the refused plan anyway, without the button that commits it.
        Err(problem) => {
            let mut report = problem.refused_plan().cloned();
            if report.is_none() && is_commit {
                let name = read_model.name().to_owned();
                let stored = offload(server, async move |server| {
                    change::show_plan(&server.context, &name, None).await
                });
                report = stored.await.ok().map(|it| it.report);
            }
            (report.map(|it| view(&it, Vec::new())), Some(problem.detail))
        }
    };
    let is_offered = |it: &&(&str, &str, &str)| {
        form.has(it.0) || error.as_ref().is_some_and(|why| why.contains(it.1))
    };
    let waivers = WAIVERS.iter().filter(is_offered).map(|(name, flag, text)| {
json!({ "name": name, "flag": flag, "text": text, "is_on": form.has(name) })
});
    let is_waiver = |name: &str| WAIVERS.iter().any(|it| it.0 == name);
    let fields = form.0.iter().filter(|(name, _)| name != "fingerprint" && !is_waiver(name));
    let fields = fields.map(|(name, value)| json!({ "name": name, "value": value }));
    let data = json!({
        "environment": heading(&server.context, &read_model).await?, "tab": "", "title": title,
        "plan": plan, "error": error, "is_spec": is_spec, "fields": Vec::from_iter(fields),
        "waivers": Vec::from_iter(waivers), "is_removal": form.text("action") == "remove",
    });
    Ok(Page::new("plan", title, data))
}

async fn request(server: &Server, read_model: &ReadModel, form: &Form) -> Result<ChangeRequest> {
    let (role, name) = (form.text("role").into(), form.text("instance").into());
    let action = match form.text("action") {
        "apply" => Action::Apply(Apply {
            spec: PostedSpec::of(
                &query::edited_spec(&server.context, read_model, form.text("text")).await?,
            )?,
            values: form.assignments("values"),
            site: form.filled("site"),
            replace_spec: form.has("replace_spec"),
            update_library: form.has("update_library"),
        }),
        "commit" => Action::Commit {},
        "scale" => Action::Scale { role, count: form.number("count")? },
        "replace_all" => Action::ReplaceAll { role },
        "replace_instance" => Action::ReplaceInstance { name },
        "restart_instance" => Action::RestartInstance { name },
        "restart_role" => Action::RestartRole { role },
        "remove_instance" => Action::RemoveInstance { name },
        "rollback" => {
            Action::Rollback { revision: form.number("revision")?, restore_secrets: false }
        }
        "rotate_secret" => Action::RotateSecrets {
            names: vec![name],
            all: false,
            ca: false,
            values: Default::default(),
        },
        "repair" => Action::Repair {},
        "remove" => Action::RemoveEnvironment {},
        other => return Err(ServerError::UnknownAction(other.into()).into()),
    };
    let [any_downtime, data_loss, force] =
        ["downtime", "data_loss", "force"].map(|it| form.has(it));
    let waivers = Waivers { any_downtime, data_loss, force, ..Waivers::default() };
    Ok(ChangeRequest { waivers, ..ChangeRequest::of(action) })
}

fn title(action: &Action) -> String {
    match action {
        Action::Apply(_) => "Run the spec".into(),
        Action::Commit {} | Action::CommitFile { .. } => "Commit".into(),
        Action::Scale { role, count: Some(count) } => format!("Scale {role} to {count}"),
        Action::Scale { role, count: None } => format!("Let {role} follow its min"),
        Action::RestartInstance { name } => format!("Restart {name}"),
        Action::RestartRole { role } => format!("Restart {role}"),
        Action::Converge { role } => format!("Converge {role}"),
        Action::RotateSecrets { names, .. } => format!("Rotate {}", names.join(", ")),
        Action::AddInstance { role } => format!("Add to {role}"),
        Action::ReplaceAll { role } => format!("Replace all of {role}"),
        Action::ReplaceInstance { name } => format!("Replace {name}"),
        Action::RemoveInstance { name } => format!("Remove {name}"),
        Action::Rollback { revision: Some(id), .. } => format!("Roll back to revision {id}"),
        Action::Rollback { revision: None, .. } => "Roll back".into(),
        Action::Backup { roles } => format!("Back up {}", roles.join(", ")),
        Action::Restore { ids } => format!("Restore {}", ids.join(", ")),
        Action::Repair {} => "Repair".into(),
        Action::RemoveEnvironment {} => "Remove the environment".into(),
    }
}

fn planned(Planned { report, findings, fingerprint, .. }: Planned) -> Value {
    let warnings = findings.into_diagnostics().into_iter();
    let warnings = warnings.map(|it| format!("line {}: {}", it.position().0, it.message));
    let mut view = view(&report, warnings.collect());
    view["fingerprint"] = fingerprint.into();
    view
}

fn view(report: &PlanReport, warnings: Vec<String>) -> Value {
    let PlanReport { changes, data, openings, catalogs, steps, downtime, data_loss, notes, .. } =
        report;
    let count = |action| changes.iter().filter(|it| it.action == action).count();
    json!({
        "steps": steps.len(), "first_steps": Vec::from_iter(steps.iter().take(MAX_ROWS)),
        "changes": Vec::from_iter(changes.iter().take(MAX_ROWS)),
        "more": changes.len().saturating_sub(MAX_ROWS), "added": count(ChangeAction::Add),
        "reconfigured": count(ChangeAction::Reconfigure), "removed": count(ChangeAction::Remove),
        "data": data, "openings": openings, "downtime": downtime, "data_loss": data_loss,
        "catalogs": Vec::from_iter(catalogs.iter().take(MAX_ROWS)),
        "more_resources": catalogs.len().saturating_sub(MAX_ROWS),
        "notes": Vec::from_iter(warnings.iter().chain(notes)),
    })
}
