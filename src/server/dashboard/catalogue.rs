//! The pages that list, publish and withdraw templates.

use ancor_compiler::diagnostic::Source;
use ancor_conductor::source::SpecFile;
use ancor_conductor::state::Context;
use ancor_conductor::state::catalogue::{Template, TemplateOptions};
use ancor_conductor::{Error, Result, catalogue};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::editor::{self, STARTER};
use super::form::Form;
use super::page::{Page, PageResult, redirect};
use crate::api::{Caller, Path, offload};

const OPTION_FIELDS: [&str; 5] = ["approval", "lifetime", "limit", "site", "downtime"];

pub async fn list(caller: Caller) -> PageResult {
    let mut templates = catalogue::list_templates(&caller.context).await?;
    templates.sort_by_key(|it| it.published_at.is_none());
    Ok(Page::new("templates", "Templates", json!({ "templates": templates })))
}

/// Shows the form for a new template, or with `?name=` for a template's next version.
pub async fn form(caller: Caller, query: Form) -> PageResult<Response> {
    let context = &caller.context;
    let mut fields = vec![
        ("text", STARTER.into()),
        ("approval", "on".into()),
        ("lifetime", "1d".into()),
        ("limit", "3".into()),
    ];
    if let Some(name) = query.filled("name") {
        let Template { description, approval, lifetime, limit, site, allow_downtime, .. } =
            catalogue::show_template(context, &name).await?;
        let text = catalogue::template_spec(context, &name, None).await?.source().text().into();
        let checked = |is_on| if is_on { "on".into() } else { String::new() };
        fields = vec![
            ("name", name),
            ("is_edit", "on".into()),
            ("text", text),
            ("description", description),
            ("approval", checked(approval)),
            ("lifetime", lifetime),
            ("limit", limit.to_string()),
            ("site", site.unwrap_or_default()),
            ("downtime", checked(allow_downtime)),
        ];
    }
    let fields = fields.into_iter().map(|(name, value)| (name.into(), value));
    publish(caller, Form(fields.collect())).await
}

/// Publishes a template. If the form lacks the field `publish`, this only checks the spec.
pub async fn publish(caller: Caller, form: Form) -> PageResult<Response> {
    let response = offload(&caller.context, async move |context| {
        let (name, text) = (form.text("name").trim(), form.text("text"));
        let existing = catalogue::show_template(context, name).await.ok();
        let edited = existing.as_ref().filter(|_| form.has("is_edit"));
        let file = match edited {
            Some(_) => catalogue::template_spec(context, name, Some(text)).await?,
            None => SpecFile::posted(Source::new("spec.yaml", text), Default::default())?,
        };
        let (found, error) = if !form.has("publish") {
            (editor::diagnose(context, &file, &form)?, None)
        } else if existing.is_some() && edited.is_none() {
            let help = "Choose another name, or edit that template";
            (Vec::new(), Some(format!("`{name}` exists already. {help}")))
        } else {
            match send(context, name, &file, &form).await {
                Ok(()) => return Ok(redirect(&format!("/templates/{name}"))),
                Err(Error::Invalid(found)) => {
                    (found, Some("nothing was published, because of the errors below".into()))
                }
                Err(error) => (Vec::new(), Some(error.in_one_line())),
            }
        };
        let mut data = json!({
            "editor": editor::view(text, &found), "error": error,
            "fixed": edited.map(|it| &it.fixed),
            "sites": Vec::from_iter(context.config.sites.keys().filter(|it| !it.is_external())),
        });
        for field in ["name", "is_edit", "description", "values"].into_iter().chain(OPTION_FIELDS) {
            data[field] = form.text(field).into();
        }
        Ok(Page::new("publish", "Publish a template", data).into_response())
    });
    Ok(response.await?)
}

async fn send(context: &Context, name: &str, file: &SpecFile, form: &Form) -> Result<()> {
    let terms = TemplateOptions {
        description: Some(form.text("description").into()),
        approval: Some(form.has("approval")),
        lifetime: form.filled("lifetime"),
        limit: form.number("limit")?,
        site: Some(form.text("site").into()),
        allow_downtime: Some(form.has("downtime")),
    };
    catalogue::publish(context, name, file, form.assignments("values"), terms).await.map(drop)
}

pub async fn withdraw(caller: Caller, Path(name): Path<String>) -> PageResult<Response> {
    offload(&caller.context, async move |context| {
        catalogue::withdraw_template(context, &name).await
    })
    .await?;
    Ok(redirect("/templates"))
}
