//! The spec editor, which shows each diagnostic at its line.

use ancor_compiler::diagnostic::Diagnostic;
use ancor_conductor::Result;
use ancor_conductor::puppet::Puppet;
use ancor_conductor::query::{self, ReadModel};
use ancor_conductor::source::SpecFile;
use ancor_conductor::state::Context;
use ancor_conductor::stateless::StatelessSpec;
use serde_json::{Value, json};

use super::environments::heading;
use super::form::Form;
use super::page::{Page, PageResult};
use crate::api::{Caller, Path, offload};

pub const STARTER: &str = "goals:
  site: { roles: [web] }

roles:
  web:
    min: 2
    is_public: true
    exports:
      http: { type: single_port, protocol: tcp }
    implementations:
      default:
        packages: [python3]
        run: exec python3 -m http.server --bind $ANCOR_IP $ANCOR_PORT_HTTP
";

const MAX_DIAGNOSTICS: usize = 50;

pub async fn show(caller: Caller, Path(slug): Path<String>) -> PageResult {
    let text = caller.read_model(&slug).await?.spec_text().unwrap_or(STARTER).into();
    check(caller, Path(slug), Form(vec![("text".into(), text)])).await
}

/// editor.js calls this as the user types.
pub async fn check(caller: Caller, Path(slug): Path<String>, form: Form) -> PageResult {
    let read_model = caller.read_model(&slug).await?;
    let page = offload(&caller.context, async move |context| {
        let file = query::edited_spec(context, &read_model, form.text("text")).await?;
        let found = diagnose(context, &file, &form)?;
        page(context, &read_model, &form, &found, None).await
    });
    Ok(page.await?)
}

/// Checks a spec without the environment's stored values, so a plan may find more errors.
pub fn diagnose(context: &Context, file: &SpecFile, form: &Form) -> Result<Vec<Diagnostic>> {
    let mut given = form.assignments("values");
    given.retain(|_, it| !it.is_null());
    StatelessSpec::diagnose(file, given, &context.library, &Puppet::TurnedOff)
}

pub async fn page(
    context: &Context,
    read_model: &ReadModel,
    form: &Form,
    found: &[Diagnostic],
    error: Option<&str>,
) -> Result<Page> {
    let detail = query::show_environment(context, read_model).await?;
    let sites =
        context.config.sites.keys().filter(|it| !it.is_external() && detail.summary.site.is_none());
    let data = json!({
        "environment": heading(context, read_model).await?, "tab": "spec",
        "editor": view(form.text("text"), found), "values": form.text("values"),
        "kept": detail.parameters, "error": error, "sites": Vec::from_iter(sites),
        "site": form.text("site"),
    });
    Ok(Page::new("spec", format!("Spec of {}", read_model.name()), data))
}

/// Returns the data for editor.hbs.
pub fn view(text: &str, found: &[Diagnostic]) -> Value {
    // A diagnostic in another file has no line in this text.
    let line = |it: &Diagnostic| (it.source.text() == text).then(|| it.position().0);
    let found = &found[..found.len().min(MAX_DIAGNOSTICS)];
    let marks: Vec<_> = found.iter().filter_map(|it| Some((line(it)?, it.severity))).collect();
    let worst = |number| marks.iter().filter(|it| it.0 == number).map(|it| it.1).min();
    let lines: Vec<_> =
        (1..=text.split('\n').count()).map(|number| json!({ "severity": worst(number) })).collect();
    let diagnostics = found.iter().map(|it| {
        let (at, column) = it.position();
        json!({
            "severity": it.severity, "message": it.message, "help": it.help, "line": at,
            "column": column, "file": line(it).is_none().then(|| it.source.name()),
        })
    });
    let diagnostics: Vec<_> = diagnostics.collect();
    json!({ "text": text, "rows": lines.len(), "lines": lines, "diagnostics": diagnostics })
}
