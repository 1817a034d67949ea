//! The pages for requesting an environment from a template, and for managing requests.

use ancor_compiler::arml::{Parameter, ParameterKind};
use ancor_conductor::source::ParameterValues;
use ancor_conductor::state::catalogue::{NewRequest, RequestAction, Template};
use ancor_conductor::{catalogue, notify};
use axum::response::Response;
use serde_json::{Value, json};

use super::form::Form;
use super::page::{Page, PageResult, redirect};
use crate::api::operations::requests::{ActOnRequest, CreateRequest, RequestId};
use crate::api::{Caller, Json, Operation, Path, offload};
use crate::server::error::ServerError;

pub async fn list(caller: Caller) -> PageResult {
    let mut requests = catalogue::list_requests(&caller.context, &caller.actor()).await?;
    requests.reverse();
    requests.sort_by_key(|it| (it.awaits.is_none(), it.state.is_over()));
    Ok(Page::new("requests", "Requests", json!({ "requests": requests })).live(2))
}

pub async fn form(caller: Caller, Path(name): Path<String>) -> PageResult {
    let template = catalogue::show_template(&caller.context, &name).await?;
    form_page(&caller, &template, &Form::default(), None)
}

pub async fn create(caller: Caller, Path(name): Path<String>, form: Form) -> PageResult<Response> {
    let template = catalogue::show_template(&caller.context, &name).await?;
    let new = NewRequest {
        template: name,
        label: form.text("label").into(),
        values: values(&template, &form),
        lifetime: form.filled("lifetime"),
        follow: form.has("follow"),
        email: form.filled("email"),
    };
    let input = Json(new);
    match offload(&caller, async |caller| CreateRequest::run(caller, input).await).await {
        Ok(row) => Ok(redirect(&format!("/requests/{}", row.id))),
        Err(problem) => Err(form_page(&caller, &template, &form, Some(&problem.detail))?),
    }
}

fn form_page(caller: &Caller, template: &Template, form: &Form, error: Option<&str>) -> PageResult {
    let data = json!({
        "template": template, "error": error,
        "fields": fields(template, &values(template, form), false, error),
        "label": form.text("label"), "email": form.text("email"), "follow": form.has("follow"),
        "lifetime": form.filled("lifetime").unwrap_or(template.lifetime.clone()),
        "can_mail": notify::can_mail(&caller.context),
    });
    Ok(Page::new("template", &template.name, data))
}

pub async fn show(caller: Caller, Path(id): Path<String>) -> PageResult {
    Ok(page(&caller, &id, None, None).await?.live(1))
}

pub async fn act(caller: Caller, Path(id): Path<String>, form: Form) -> PageResult<Response> {
    let (context, actor) = (&caller.context, caller.actor());
    let (row, mut typed) = (catalogue::show_request(context, &actor, &id).await?, None);
    let action = match form.text("action") {
        "approve" => RequestAction::Approve { asked: form.number("asked")? },
        "deny" => RequestAction::Deny { reason: form.text("reason").into() },
        "upgrade" => {
            let values = values(&catalogue::show_template(context, &row.template).await?, &form);
            typed = Some(values.clone());
            RequestAction::Upgrade { values }
        }
        "renew" => RequestAction::Renew {},
        "follow" | "unfollow" => RequestAction::Follow { on: form.text("action") == "follow" },
        "remove" => RequestAction::Remove {},
        other => return Err(ServerError::UnknownAction(other.into()).into()),
    };
    let input = (Path(RequestId { id: row.id }), Json(action));
    match offload(&caller, async |caller| ActOnRequest::run(caller, input).await).await {
        Ok(row) => Ok(redirect(&format!("/requests/{}", row.id))),
        Err(problem) if problem.status == 403 => Err(problem.into()),
        Err(problem) => Err(page(&caller, &id, typed, Some(&problem.detail)).await?),
    }
}

async fn page(
    caller: &Caller,
    id: &str,
    typed: Option<ParameterValues>,
    error: Option<&str>,
) -> PageResult {
    let context = &caller.context;
    let row = catalogue::show_request(context, &caller.actor(), id).await?;
    let template = catalogue::show_template(context, &row.template).await.ok();
    let fields =
        template.as_ref().map(|it| fields(it, typed.as_ref().unwrap_or(&row.values), true, error));
    let data = json!({
        "request": row, "template": template, "fields": fields, "error": error,
        "is_over": row.state.is_over(), "is_idle": row.awaits.is_none() && !row.is_queued,
        "is_editing": typed.is_some(),
    });
    Ok(Page::new("request", format!("{}: {id}", crate::text::word(row.state)), data))
}

/// The prefix keeps a parameter's field from clashing with the form's own fields.
fn field_of(parameter: &Parameter) -> String {
    format!("value.{}", parameter.name)
}

/// Reads the parameters from a form. An empty field keeps its stored value or its default.
fn values(template: &Template, form: &Form) -> ParameterValues {
    let value = |it: &Parameter| {
        let field = field_of(it);
        let items = || form.all(&field).filter(|it| !it.is_empty());
        match it.kind {
            // A hidden empty field precedes the checkboxes, so that ticking none gives an empty
            // list.
            ParameterKind::List if !it.choices.is_empty() => {
                form.all(&field).next().map(|_| items().collect())
            }
            _ => items().last().map(Value::from),
        }
    };
    template.parameters.iter().filter_map(|it| Some((it.name.clone(), value(it)?))).collect()
}

/// Returns the data for fields.hbs. A secret's value is never sent back to the browser.
fn fields(
    template: &Template,
    values: &ParameterValues,
    keeps_secrets: bool,
    error: Option<&str>,
) -> Vec<Value> {
    let text = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
    let field = |it: &Parameter| {
        let value = values.get(&it.name).or(it.default.as_ref()).filter(|_| !it.secret);
        let chosen: Vec<_> = match value {
            Some(Value::Array(items)) => items.iter().map(text).collect(),
            value => value.into_iter().map(text).collect(),
        };
        let control = match it.kind {
            ParameterKind::Boolean => "checkbox",
            ParameterKind::List if !it.choices.is_empty() => "checkboxes",
            _ if !it.choices.is_empty() => "select",
            ParameterKind::Integer => "number",
            _ if it.secret => "password",
            _ => "text",
        };
        let choices = it.choices.iter().map(text);
        let choices = choices.map(|it| json!({ "is_chosen": chosen.contains(&it), "text": it }));
        let is_kept = it.secret && keeps_secrets && values.contains_key(&it.name);
        json!({
            "parameter": it, "name": field_of(it), "control": control, "value": chosen.join(", "),
            "choices": Vec::from_iter(choices), "min": it.min.map(|it| it.to_string()),
            "max": it.max.map(|it| it.to_string()), "is_kept": is_kept,
            "is_required": it.default.is_none() && !is_kept,
            "is_wrong": error.is_some_and(|why| why.contains(&format!("`{}`", it.name))),
        })
    };
    template.parameters.iter().map(field).collect()
}
