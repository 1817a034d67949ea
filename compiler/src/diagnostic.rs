//! What the compiler tells a user about a file: errors, warnings and advice, each at a span.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

/// One finding. The first label is where it is; further labels are related places.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub severity: Severity,
    /// A constant name for the kind of finding, such as `unknown-role`.
    pub code: &'static str,
    pub message: String,
    pub help: Option<String>,
    pub source: Source,
    pub labels: Vec<(Span, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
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
    named: miette::NamedSource<String>,
    line_starts: Vec<usize>,
}

impl Source {
    pub fn new(name: &str, text: impl Into<String>) -> Self {
        let text = text.into();
        let breaks = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = std::iter::once(0).chain(breaks).collect();
        let named = miette::NamedSource::new(name, text);
        Self(Arc::new(Text { named, line_starts }))
    }

    pub fn name(&self) -> &str {
        self.0.named.name()
    }

    pub fn text(&self) -> &str {
        self.0.named.inner()
    }

    /// The line and column of a byte offset, both from 1. Columns count characters.
    pub fn position(&self, offset: usize) -> (usize, usize) {
        let line = self.0.line_starts.partition_point(|&start| start <= offset);
        let before = self.text().get(self.0.line_starts[line - 1]..offset);
        (line, before.map_or(0, |text| text.chars().count()) + 1)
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

    /// The line and column where the finding starts.
    pub fn position(&self) -> (usize, usize) {
        self.source.position(self.span().start)
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// Help for a name that is not among `known`: the nearest one, or else the choices.
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 16;
    let known: Vec<&str> = known.into_iter().collect();
    let typed = name.to_lowercase();
    let tolerated = (typed.chars().count() / 3).max(1);
    let nearest = known
        .iter()
        .filter(|candidate| candidate.len().abs_diff(typed.len()) <= tolerated)
        .map(|candidate| (strsim::osa_distance(&typed, &candidate.to_lowercase()), *candidate))
        .filter(|&(distance, _)| distance <= tolerated)
        .min()
        .map(|(_, candidate)| candidate);
    let containing = || known.iter().copied().find(|it| typed.len() > 2 && it.contains(&typed));
    if let Some(nearest) = nearest.or_else(containing) {
        return format!("did you mean `{nearest}`?");
    }
    if known.is_empty() {
        return "there are none to choose from".into();
    }
    let listed: Vec<_> = known.iter().take(MOST_LISTED).map(|it| format!("`{it}`")).collect();
    let more = if known.len() > MOST_LISTED { ", ..." } else { "" };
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

    fn source_code(&self) -> Option<&dyn miette::SourceCode> {
        Some(&self.source.0.named)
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
