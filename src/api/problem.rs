//! Errors as RFC 9457 problems. A client can rebuild the error, and print it as a local run would.

use std::collections::BTreeMap;

use ancor_compiler::diagnostic::{Diagnostic, Severity, Source, Span};
use ancor_conductor::event::StepFailure;
use ancor_conductor::plan_report::PlanReport;
use ancor_conductor::{Error, Result};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub title: String,
    pub status: u16,
    /// What went wrong, and how to fix it.
    pub detail: String,
    /// A constant name for the kind of problem, such as `locked`.
    pub code: String,
    #[serde(flatten)]
    more: Box<ProblemDetails>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Particulars)]
struct ProblemDetails {
    #[serde(flatten)]
    findings: Findings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    missing: Option<Missing>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    failures: Vec<StepFailure>,
    /// The end of what a command printed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    output: String,
    /// The plan that the missing waiver would allow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    plan: Option<Box<PlanReport>>,
}

/// What was not found.
#[derive(Serialize, Deserialize, ToSchema)]
struct Missing {
    /// Such as `environment`, `instance` or `key`.
    kind: String,
    name: String,
    help: String,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Findings {
    #[serde(default)]
    pub diagnostics: Vec<ApiDiagnostic>,
    /// The text of each `file` that a diagnostic is in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    sources: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Diagnostic)]
pub struct ApiDiagnostic {
    severity: Severity,
    code: String,
    message: String,
    help: Option<String>,
    file: String,
    #[serde(flatten)]
    place: Place,
    /// The label for the diagnostic's main position.
    label: String,
    related: Vec<Related>,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Related {
    message: String,
    #[serde(flatten)]
    place: Place,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Place {
    line: usize,
    column: usize,
    /// The byte offset at which the range starts.
    start: usize,
    end: usize,
}

impl Problem {
    pub fn new(status: StatusCode, code: &str, detail: impl ToString) -> Self {
        let title = status.canonical_reason().unwrap_or_default().into();
        let (code, detail) = (code.into(), detail.to_string());
        Self { title, status: status.as_u16(), detail, code, more: Box::default() }
    }

    pub fn malformed(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "malformed", detail)
    }

    pub fn into_diagnostics(self) -> Vec<Diagnostic> {
        self.more.findings.into_diagnostics()
    }

    pub fn refused_plan(&self) -> Option<&PlanReport> {
        self.more.plan.as_deref()
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        let detail = format!("this is a bug in ancor: {cause}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", detail)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error.code() {
            "malformed" => StatusCode::BAD_REQUEST,
            "forbidden" => StatusCode::FORBIDDEN,
            "not-found" => StatusCode::NOT_FOUND,
            "invalid" => StatusCode::UNPROCESSABLE_ENTITY,
            "locked" | "refused" | "unfinished" | "unhealthy" => StatusCode::CONFLICT,
            "site" => StatusCode::BAD_GATEWAY,
            "store" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let mut problem = Self::new(status, error.code(), error.in_one_line());
        match error {
            Error::Invalid(found) => problem.more.findings = Findings::of(&found),
            Error::NotFound { kind, name, help } => {
                problem.more.missing = Some(Missing { kind: kind.into(), name, help })
            }
            Error::Unfinished { failures } => problem.more.failures = failures,
            Error::NeedsWaiver { plan, .. } => problem.more.plan = Some(plan),
            Error::Hook { output, .. } => problem.more.output = output,
            _ => {}
        }
        problem
    }
}

/// Leaking a few short strings is harmless, because only a command that is about to exit does this.
impl From<Problem> for Error {
    fn from(Problem { code, detail, more, .. }: Problem) -> Self {
        match (code.as_str(), *more) {
            (_, ProblemDetails { missing: Some(Missing { kind, name, help }), .. }) => {
                Error::NotFound { kind: kind.leak(), name, help }
            }
            (_, ProblemDetails { plan: Some(plan), .. }) => {
                Error::NeedsWaiver { why: detail.into(), plan }
            }
            ("unfinished", more) => Error::Unfinished { failures: more.failures },
            ("forbidden", _) => Error::Forbidden(detail.into()),
            (_, more) if !more.findings.diagnostics.is_empty() => {
                Error::Invalid(more.findings.into_diagnostics())
            }
            (_, more) if !more.output.is_empty() => {
                Error::Hook { what: detail.into(), output: more.output }
            }
            _ => Error::Refused(detail.into()),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, [(header::CONTENT_TYPE, "application/problem+json")], axum::Json(self))
            .into_response()
    }
}

impl Findings {
    pub fn of(found: &[Diagnostic]) -> Self {
        let mut sources = BTreeMap::new();
        for Diagnostic { source, .. } in found {
            sources.entry(source.name().into()).or_insert_with(|| source.text().into());
        }
        Self { diagnostics: found.iter().map(ApiDiagnostic::of).collect(), sources }
    }

    pub fn into_diagnostics(self) -> Vec<Diagnostic> {
        let sources = self.sources.iter().map(|(name, text)| (name, Source::new(name, &**text)));
        let sources: BTreeMap<_, _> = sources.collect();
        let to_label =
            |it: Related| (Span { start: it.place.start, end: it.place.end }, it.message);
        let restore =
            |ApiDiagnostic { severity, code, message, help, file, place, label, related }| {
                let source = sources.get(&file).cloned().unwrap_or_else(|| Source::new(&file, ""));
                let labels = [Related { message: label, place }].into_iter().chain(related);
                let labels = labels.map(to_label).collect();
                Diagnostic { severity, code: code.leak(), message, help, source, labels }
            };
        self.diagnostics.into_iter().map(restore).collect()
    }
}

impl ApiDiagnostic {
    fn of(found: &Diagnostic) -> Self {
        let place = |Span { start, end }| {
            let (line, column) = found.source.position(start);
            Place { line, column, start, end }
        };
        let related = found.labels.iter().skip(1).cloned();
        let related = related.map(|(span, message)| Related { message, place: place(span) });
        Self {
            severity: found.severity,
            code: found.code.into(),
            message: found.message.clone(),
            help: found.help.clone(),
            file: found.source.name().into(),
            place: place(found.span()),
            label: found.labels.first().map(|label| label.1.clone()).unwrap_or_default(),
            related: related.collect(),
        }
    }
}

/// The result of an HTTP handler.
pub type ApiResult<T = Response> = Result<T, Problem>;
