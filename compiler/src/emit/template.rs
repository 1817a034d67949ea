//! Renders `user_data`, variables and a script implementation's `.hbs` files with an instance's data.

use std::collections::{BTreeMap, BTreeSet};

use handlebars::template::{HelperTemplate, Parameter, TemplateElement};
use handlebars::{Handlebars, Path, RenderErrorReason, Template};
use serde_json::Value;

use super::helpers::{self, as_text};
use crate::bundle::{Bundle, File};
use crate::requirement::template_reads::{helper_of, is_with_first};
use crate::requirement::{Env, Variable};
use crate::secret;

/// Help for an error in a `.hbs` file, which may belong to the application.
pub const NOT_A_TEMPLATE: &str = "If the file is the application's own and is to be copied as it \
    is, list only ancor's templates in the implementation, like `templates: [app.conf.hbs]` or \
    `templates: []`";

const MAX_VARIABLE_BYTES: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the template {path} is wrong: {cause}")]
pub struct TemplateError {
    path: String,
    cause: String,
}

/// The `files` of a script implementation.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    pub files: &'a Bundle,
    /// The files and folders whose `.hbs` files are rendered. `None` renders all of them.
    pub templates: Option<&'a BTreeSet<String>>,
}

impl<'a> Folder<'a> {
    /// The files that are copied unchanged. Unless the spec lists its templates, any `.hbs` file
    /// may belong to the application, so it is copied as well as rendered.
    pub fn copied(self) -> Bundle {
        let is_listed = |path| self.templates.is_some() && self.output_path(path).is_some();
        let copied = self.files.iter().filter(|(path, _)| !is_listed(path));
        copied.map(|(path, file)| (path, file.clone())).collect()
    }

    /// Renders the templates. Referring to missing data is an error. An output that depends on a
    /// secret is marked private.
    pub fn render(self, data: &Value) -> Result<Bundle, TemplateError> {
        let mut rendered = Bundle::default();
        let with_other_secrets = secret::altered(data);
        for (path, output, file) in self.template_files() {
            let engine = engine_for(path, compile(path, text_of(path, file)?)?);
            let text = render(&engine, path, data)?;
            // Rendering with different secrets detects a secret, however the template quotes it.
            let has_secret = with_other_secrets
                .as_ref()
                .is_some_and(|other| !render(&engine, path, other).is_ok_and(|it| it == text));
            let (executable, private) = (file.executable, file.private || has_secret);
            rendered.insert(output, File { executable, private, ..File::new(text) });
        }
        Ok(rendered)
    }

    /// Finds the errors that rendering would, except in expressions that use members' outputs.
    pub fn check_with(self, data: &Value) -> Result<(), TemplateError> {
        self.template_files().try_for_each(|(path, _, file)| {
            render_without_outputs(path, text_of(path, file)?, data).map(drop)
        })
    }

    pub(crate) fn check_syntax(self) -> Result<(), TemplateError> {
        self.template_files()
            .try_for_each(|(path, _, file)| check_template(path, text_of(path, file)?))
    }

    /// The entries of `templates` that match no `.hbs` file.
    pub(crate) fn paths_without_template(self) -> impl Iterator<Item = &'a String> {
        let has_none = move |it: &&String| !self.template_files().any(|file| is_within(file.0, it));
        self.templates.into_iter().flatten().filter(has_none)
    }

    /// Yields each template's path, its output path and its file.
    fn template_files(self) -> impl Iterator<Item = (&'a str, &'a str, &'a File)> {
        self.files.iter().filter_map(move |(path, _)| {
            Some((path, self.output_path(path)?, self.files.follow(path)?))
        })
    }

    fn output_path(self, path: &str) -> Option<&str> {
        let name = path.strip_suffix(".hbs").filter(|it| !it.is_empty() && !it.ends_with('/'))?;
        let is_chosen = self.templates.is_none_or(|all| all.iter().any(|it| is_within(path, it)));
        is_chosen.then_some(name)
    }
}

fn is_within(path: &str, listed: &str) -> bool {
    matches!(listed, "" | ".")
        || path.strip_prefix(listed).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(crate) fn check_template(path: &str, text: &str) -> Result<(), TemplateError> {
    compile(path, text).map(drop)
}

pub fn render_user_data(template: &str, data: &Value) -> Result<String, TemplateError> {
    let path = "user_data";
    render(&engine_for(path, compile(path, template)?), path, data)
}

/// Returns the value of each variable. `literals` is [`Env::literals_as_json`], without markers.
pub fn render_env(
    env: &Env,
    literals: &Value,
    data: &Value,
) -> Result<BTreeMap<String, String>, TemplateError> {
    render_variables(env, literals, |path, text| {
        render(&engine_for(path, compile(path, text)?), path, data)
    })
}

/// Finds the errors that [`render_env`] would, except in expressions that use members' outputs.
pub fn check_env(env: &Env, data: &Value) -> Result<(), TemplateError> {
    let literals = env.literals_as_json();
    render_variables(env, &literals, |path, text| render_without_outputs(path, text, data))
        .map(drop)
}

fn render_variables(
    env: &Env,
    literals: &Value,
    render: impl Fn(&str, &str) -> Result<String, TemplateError>,
) -> Result<BTreeMap<String, String>, TemplateError> {
    let rendered = env.variables().iter().map(|(name, variable)| {
        let path = format!("of the variable {name}");
        let value = match (variable, &literals[name]) {
            (Variable::Template(text), _) => render(&path, text)?,
            (_, Value::Array(items)) => Vec::from_iter(items.iter().map(as_text)).join(","),
            (_, Value::Null) => String::new(),
            (_, value) => as_text(value),
        };
        let cause = match value {
            _ if value.contains('\0') => {
                "its value has a NUL character, which no variable can hold"
            }
            _ if name.len() + value.len() + 2 > MAX_VARIABLE_BYTES => {
                "its value is over 128 KiB, which is the most that Linux allows. Use a file"
            }
            _ => return Ok((name.clone(), value)),
        };
        Err(TemplateError { path, cause: cause.into() })
    });
    rendered.collect()
}

/// Renders a template at planning time. Members' outputs are unknown until their instances have
/// run, so each expression or block that uses them is left out.
pub fn render_without_outputs(
    path: &str,
    text: &str,
    data: &Value,
) -> Result<String, TemplateError> {
    let mut template = compile(path, text)?;
    leave_out_outputs(&mut template);
    render(&engine_for(path, template), path, data)
}

fn leave_out_outputs(template: &mut Template) {
    for element in &mut template.elements {
        let blocks = match element {
            _ if helper_of(element).is_some_and(uses_outputs) => {
                // Errors find their line by an element's position, so none may be removed.
                *element = TemplateElement::Comment(String::new());
                continue;
            }
            TemplateElement::HelperBlock(it) => [it.template.as_mut(), it.inverse.as_mut()],
            TemplateElement::DecoratorBlock(it) | TemplateElement::PartialBlock(it) => {
                [it.template.as_mut(), None]
            }
            _ => continue,
        };
        blocks.into_iter().flatten().for_each(leave_out_outputs);
    }
}

fn uses_outputs(expression: &HelperTemplate) -> bool {
    let mut parts = expression.params.iter().chain(expression.hash.values());
    let uses = |part: &Parameter| match part {
        Parameter::Name(path) | Parameter::Path(Path::Relative((_, path))) => {
            path.split(['.', '/', '[', ']']).any(|it| it == "outputs")
        }
        Parameter::Literal(key) => key == "outputs",
        Parameter::Subexpression(it) => helper_of(&it.element).is_some_and(uses_outputs),
        _ => false,
    };
    uses(&expression.name) || parts.any(uses)
}

fn compile(path: &str, text: &str) -> Result<Template, TemplateError> {
    let mut template = Template::compile(text).map_err(|error| {
        let line = error.pos().map(|(line, _)| format!("line {line}: ")).unwrap_or_default();
        TemplateError { path: path.into(), cause: format!("{line}{}", error.reason()) }
    })?;
    allow_empty_lists(&mut template);
    Ok(template)
}

/// Gives each `{{#with (first ...)}}` an empty `{{else}}`. Strict mode would otherwise treat an
/// empty list, which a weak import can have, as missing data.
fn allow_empty_lists(template: &mut Template) {
    for element in &mut template.elements {
        let TemplateElement::HelperBlock(block) = element else { continue };
        if is_with_first(block) {
            block.inverse.get_or_insert_default();
        }
        block.template.iter_mut().chain(&mut block.inverse).for_each(allow_empty_lists);
    }
}

fn render(engine: &Handlebars, path: &str, data: &Value) -> Result<String, TemplateError> {
    engine.render(path, data).map_err(|error| {
        let line = error.line_no.map(|line| format!("line {line}: ")).unwrap_or_default();
        let reason = match error.reason() {
            RenderErrorReason::MissingVariable(Some(key)) => format!("the data has no key `{key}`"),
            RenderErrorReason::MissingVariable(None) => "the data has no such key".into(),
            RenderErrorReason::ParamNotFoundForName(helper, _) => {
                format!("an argument of `{helper}` is missing, or the data has no such key")
            }
            other => other.to_string(),
        };
        TemplateError { path: path.into(), cause: line + &reason }
    })
}

fn text_of<'a>(path: &str, file: &'a File) -> Result<&'a str, TemplateError> {
    let not_text = |_| TemplateError { path: path.into(), cause: "it is not UTF-8".into() };
    std::str::from_utf8(&file.bytes).map_err(not_text)
}

fn engine_for(path: &str, template: Template) -> Handlebars<'static> {
    let mut engine = Handlebars::new();
    engine.set_strict_mode(true);
    engine.register_escape_fn(handlebars::no_escape);
    helpers::register(&mut engine);
    engine.register_template(path, template);
    engine
}
