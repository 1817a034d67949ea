//! Errors, warnings and advice about a file, each pointing to a span of its text.

use std::fmt;
use std::sync::Arc;

use miette::{MietteError, MietteSpanContents, SourceCode, SourceSpan, SpanContents};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The first label is the location of the problem, and any other labels are related locations.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub severity: Severity,
    /// A stable name for the kind of problem, such as `unknown-role`.
    pub code: &'static str,
    pub message: String,
    pub help: Option<String>,
    pub source: Source,
    pub labels: Vec<(Span, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
    Advice,
}

/// A range of bytes in a [`Source`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

/// A file's name and text. Cloning shares the text.
#[derive(Clone, Debug)]
pub struct Source(Arc<Text>);

#[derive(Debug)]
struct Text {
    name: String,
    text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub fn new(name: &str, text: impl Into<String>) -> Self {
        let text = text.into();
        let breaks = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = std::iter::once(0).chain(breaks).collect();
        Self(Arc::new(Text { name: name.into(), text, line_starts }))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// Returns the line and column of a byte offset, both counted from 1. Columns count characters.
    pub fn position(&self, offset: usize) -> (usize, usize) {
        let line = self.0.line_starts.partition_point(|&start| start <= offset);
        let before = self.text().get(self.0.line_starts[line - 1]..offset);
        (line, before.map_or(0, |text| text.chars().count()) + 1)
    }

    /// Extends `span` to full lines, plus `more` on each side. Also returns the first line's index.
    fn lines_around(&self, span: Span, more: usize) -> (usize, Span) {
        let starts = &self.0.line_starts;
        let after = |offset| starts.partition_point(|&start| start <= offset);
        let first = after(span.start).saturating_sub(1 + more);
        let end = starts.get(after(span.end) + more).map_or(self.text().len(), |&it| it);
        (first, Span { start: starts[first], end })
    }
}

/// miette's own implementation scans the file from its start for every label, which is slow.
impl SourceCode for Source {
    fn read_span<'a>(
        &'a self,
        span: &SourceSpan,
        before: usize,
        after: usize,
    ) -> Result<Box<dyn SpanContents<'a> + 'a>, MietteError> {
        let wanted = Span { start: span.offset(), end: span.offset() + span.len() };
        let (line, near) = self.lines_around(wanted, before.max(after) + 1);
        let within = (span.offset() - near.start, span.len()).into();
        let read = self.text()[near.start..near.end].read_span(&within, before, after)?;
        Ok(Box::new(MietteSpanContents::new_named(
            self.name().into(),
            read.data(),
            (near.start + read.span().offset(), read.span().len()).into(),
            line + read.line(),
            read.column(),
            line + read.line_count(),
        )))
    }
}

impl Diagnostic {
    pub fn error(source: &Source, code: &'static str, span: Span, message: String) -> Self {
        Self {
            severity: Severity::Error,
            code,
            message,
            help: None,
            source: source.clone(),
            labels: vec![(span, String::new())],
        }
    }

    /// Like `with_help`, for a diagnostic that is not yet in a list.
    pub(crate) fn and_help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub fn with_severity(&mut self, severity: Severity) -> &mut Self {
        self.severity = severity;
        self
    }

    pub fn with_help(&mut self, help: impl Into<String>) -> &mut Self {
        self.help = Some(help.into());
        self
    }

    pub fn with_related(&mut self, span: Span, label: impl Into<String>) -> &mut Self {
        self.labels.push((span, label.into()));
        self
    }

    pub fn span(&self) -> Span {
        self.labels.first().map(|label| label.0).unwrap_or_default()
    }

    pub fn position(&self) -> (usize, usize) {
        self.source.position(self.span().start)
    }

    /// Whether the source lines are short enough to show. A generated file can have huge lines.
    pub fn is_quotable(&self) -> bool {
        const MAX_QUOTE_BYTES: usize = 8 << 10;
        let mut quotes = self.labels.iter().map(|it| self.source.lines_around(it.0, 1).1);
        !self.source.text().is_empty() && quotes.all(|it| it.end - it.start <= MAX_QUOTE_BYTES)
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// Returns help for a name that is not in `known`: the closest match, or else a list of choices.
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_LISTED: usize = 16;
    // The time to compare two names is the product of their lengths.
    const MAX_COMPARED_LEN: usize = 256;
    let known: Vec<&str> = known.into_iter().collect();
    let typed = name.to_lowercase();
    let max_distance = (typed.chars().count() / 3).max(1);
    let nearest = known
        .iter()
        .filter(|it| it.len().abs_diff(typed.len()) <= max_distance && it.len() <= MAX_COMPARED_LEN)
        .map(|candidate| (strsim::osa_distance(&typed, &candidate.to_lowercase()), *candidate))
        .filter(|&(distance, _)| distance <= max_distance)
        .min()
        .map(|(_, candidate)| candidate);
    let containing = || known.iter().copied().find(|it| typed.len() > 2 && it.contains(&typed));
    if let Some(nearest) = nearest.or_else(containing) {
        return format!("did you mean `{nearest}`?");
    }
    if known.is_empty() {
        return "there are none to choose from".into();
    }
    let listed: Vec<_> = known.iter().take(MAX_LISTED).map(|it| format!("`{it}`")).collect();
    let more = if known.len() > MAX_LISTED { ", ..." } else { "" };
    format!("choose from {}{more}", listed.join(", "))
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Diagnostic {}

impl miette::Diagnostic for Diagnostic {
    fn code(&self) -> Option<Box<dyn fmt::Display + '_>> {
        Some(Box::new(self.code))
    }

    fn severity(&self) -> Option<miette::Severity> {
        Some(match self.severity {
            Severity::Error => miette::Severity::Error,
            Severity::Warning => miette::Severity::Warning,
            Severity::Advice => miette::Severity::Advice,
        })
    }

    fn help(&self) -> Option<Box<dyn fmt::Display + '_>> {
        self.help.as_ref().map(|help| Box::new(help) as _)
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        self.is_quotable().then_some(&self.source)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = miette::LabeledSpan> + '_>> {
        Some(Box::new(self.labels.iter().enumerate().map(|(nth, (span, text))| {
            let text = (!text.is_empty()).then(|| text.clone());
            match nth {
                0 => miette::LabeledSpan::new_primary_with_span(text, span.start..span.end),
                _ => miette::LabeledSpan::new_with_span(text, span.start..span.end),
            }
        })))
    }
}
