//! A template is a spec that an operator publishes, so that others can request environments.

use std::collections::BTreeMap;
use std::time::Duration;

use ancor_compiler::arml::{self, Parameter, ParameterKind, Values};
use ancor_compiler::diagnostic::{Diagnostic, Source, suggest};
use ancor_compiler::name::Digest;
use ancor_compiler::requirement::Data;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::check_text;
use super::error::InputError;
use crate::source::ParameterValues;
use crate::state::{Lifetime, environment};
use crate::{Error, Result};

/// An environment's name contains its template's name, and must still fit in 63 characters.
const MAX_NAME_BYTES: usize = 40;
const NEVER: &str = "never";

/// A template, as requesters see it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub name: String,
    /// The version increases when the spec, its files or a fixed value change.
    pub version: u64,
    pub description: String,
    /// Whether an operator must approve each request.
    pub approval: bool,
    /// The default and maximum lifetime of an environment, or `never`.
    pub lifetime: String,
    /// How many open requests for this template one token may have.
    pub limit: u32,
    pub site: Option<String>,
    /// Whether a change to a new version may have downtime.
    pub allow_downtime: bool,
    /// The parameters that a requester may set.
    pub parameters: Vec<Parameter>,
    /// The names of the parameters that the operator has set.
    pub fixed: Vec<String>,
    /// Null for an example that comes with ancor.
    pub published_at: Option<Timestamp>,
}

/// The options of a template. An omitted option keeps its value from the last version.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Terms)]
#[serde(deny_unknown_fields)]
pub struct TemplateOptions {
    pub description: Option<String>,
    /// Default: false.
    pub approval: Option<bool>,
    /// Like `8h` or `7d`, or `never`. Default: `1d`.
    pub lifetime: Option<String>,
    /// Default: 3.
    pub limit: Option<u32>,
    /// If this is empty, ancor chooses the site as `ancor up` does.
    pub site: Option<String>,
    pub allow_downtime: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Published {
    #[serde(flatten)]
    pub template: Template,
    pub notes: Vec<String>,
}

/// A template's latest version, which is the only one that is kept.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TemplateRecord {
    pub template: Template,
    pub text: String,
    /// The digests of the spec's folders, by their names in the spec.
    pub folders: BTreeMap<String, Digest>,
    /// The values that the operator has set. Secrets are encrypted.
    pub fixed: Data,
    pub is_withdrawn: bool,
}

impl TemplateRecord {
    /// Returns an empty template with the default options.
    pub fn blank(name: &str) -> Self {
        let template =
            Template { name: name.into(), lifetime: "1d".into(), limit: 3, ..Template::default() };
        Self { template, ..Self::default() }
    }

    /// No operator has chosen to offer an example, so each request for it needs approval.
    pub fn of_example(source: &Source) -> Result<Self> {
        let mut this = Self::blank(source.name().trim_end_matches(".yaml"));
        let opening = source.text().lines().map_while(|it| it.strip_prefix("# "));
        this.template.description = opening.collect::<Vec<_>>().join(" ");
        this.template.parameters = open_parameters(source, &this.fixed)?;
        (this.template.version, this.template.approval) = (1, true);
        Ok(Self { text: source.text().into(), ..this })
    }

    pub fn source(&self) -> Source {
        Source::new(&format!("{}.yaml", self.template.name), self.text.as_str())
    }

    /// Whether `a` and `b` give the same value to each parameter that a requester may set.
    pub fn same_values(&self, a: &Data, b: &Data) -> bool {
        self.template.parameters.iter().all(|it| {
            let [a, b] = [a, b].map(|values| values.get(&it.name).or(it.default.as_ref()));
            a == b
        })
    }

    /// Merges a requester's `given` values over the `kept` values. A fixed parameter is refused.
    pub fn values(&self, kept: &Data, given: ParameterValues) -> Result<Values> {
        let open = || self.template.parameters.iter().map(|it| it.name.as_str());
        if let Some(name) = given.keys().find(|name| !open().any(|it| it == *name)) {
            let suggestion = suggest(name, open());
            return Err(InputError::UnknownParameter { name: name.clone(), suggestion }.into());
        }
        // Publishing refuses an unbounded parameter, but an older ancor may have stored one.
        let structural = arml::structural_parameters(&self.source());
        let lacks_bound = |it: &&Parameter| is_unbounded(it) && structural.contains(&it.name);
        let mut unbounded = self.template.parameters.iter().filter(lacks_bound);
        if let Some(Parameter { name, default, .. }) =
            unbounded.find(|it| given.get(&it.name).is_some_and(|value| !value.is_null()))
        {
            let has_default = default.is_some();
            return Err(InputError::UnboundedParameter { name: name.clone(), has_default }.into());
        }
        let kept = kept.clone().into_iter().chain(self.fixed.clone()).collect();
        Ok(Values { kept, given, allow_missing: false })
    }
}

impl TemplateOptions {
    pub(crate) fn apply(self, template: &mut Template) -> Result<()> {
        if let Some(description) = self.description {
            template.description = check_text("the description", &description, 2_000)?;
        }
        if template.description.is_empty() {
            return Err(InputError::NoDescription.into());
        }
        if let Some(lifetime) = self.lifetime {
            template.lifetime = check_lifetime(&lifetime, NEVER)?;
        }
        if self.limit == Some(0) {
            return Err(InputError::ZeroLimit.into());
        }
        template.approval = self.approval.unwrap_or(template.approval);
        template.limit = self.limit.unwrap_or(template.limit);
        template.allow_downtime = self.allow_downtime.unwrap_or(template.allow_downtime);
        template.site = self.site.or(template.site.take()).filter(|it| !it.is_empty());
        Ok(())
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    if name.len() <= MAX_NAME_BYTES && environment::check_name(name).is_ok() {
        return Ok(());
    }
    Err(InputError::InvalidName { name: name.into(), max: MAX_NAME_BYTES }.into())
}

/// Both `text` and `max` are a duration or `never`.
pub(crate) fn check_lifetime(text: &str, max: &str) -> Result<String> {
    let length = |text: &str| match text {
        NEVER => Some(Duration::MAX),
        _ => Lifetime::parse_length(text),
    };
    let text = text.trim();
    match length(text) {
        None => Err(InputError::InvalidLifetime { text: text.into() }.into()),
        asked if asked > length(max) => Err(InputError::LifetimeTooLong { max: max.into() }.into()),
        Some(_) => Ok(text.into()),
    }
}

/// Returns the parameters that are not fixed. Text reaches the roles' files and hooks, so it must
/// be restricted. A number that decides the size of the system must have a bound.
pub(crate) fn open_parameters(source: &Source, fixed: &Data) -> Result<Vec<Parameter>> {
    let (mut open, mut errors) = (Vec::new(), Vec::new());
    let structural = arml::structural_parameters(source);
    let declared = arml::parameters(source).into_iter();
    for (it, span) in declared.filter(|(it, _)| !fixed.contains_key(&it.name)) {
        let name = &it.name;
        let mut reject = |message, limits| {
            let mut error = Diagnostic::error(source, "free-parameter", span, message);
            error.with_help(format!("give it {limits}, or fix it with `--set {name}=VALUE`"));
            errors.push(error);
        };
        let is_text = matches!(it.kind, ParameterKind::String | ParameterKind::List);
        if is_text && it.choices.is_empty() && it.pattern.is_none() {
            reject(format!("a requester could give `{name}` any text"), "`choices` or a `pattern`");
        } else if is_unbounded(&it) && structural.contains(name) {
            let message = format!("a requester could make `{name}` as large as they like");
            reject(message, "a `max` or `choices`");
        }
        open.push(it);
    }
    if errors.is_empty() { Ok(open) } else { Err(Error::Invalid(errors)) }
}

pub(crate) fn is_unbounded(it: &Parameter) -> bool {
    it.kind == ParameterKind::Integer && it.max.is_none() && it.choices.is_empty()
}
