//! Renders `user_data` and a script implementation's `.hbs` files with an instance's data.

use std::collections::BTreeSet;

use handlebars::template::{HelperTemplate, Parameter, TemplateElement};
use handlebars::{Handlebars, Path, RenderErrorReason, Template, handlebars_helper};
use serde_json::Value;

use crate::bundle::{Bundle, File};
use crate::secret;

/// Help for an error in a `.hbs` file, which may belong to the application.
pub const NOT_A_TEMPLATE: &str = "If the file is the application's own and is to be copied as it \
    is, list only ancor's templates in the implementation, like `templates: [app.conf.hbs]` or \
    `templates: []`";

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

fn helper_of(element: &TemplateElement) -> Option<&HelperTemplate> {
    match element {
        TemplateElement::Expression(it)
        | TemplateElement::HtmlExpression(it)
        | TemplateElement::HelperBlock(it) => Some(it),
        _ => None,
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
    Template::compile(text).map_err(|error| {
        let line = error.pos().map(|(line, _)| format!("line {line}: ")).unwrap_or_default();
        TemplateError { path: path.into(), cause: format!("{line}{}", error.reason()) }
    })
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
    handlebars_helper!(json: |value: Json| value.to_string());
    handlebars_helper!(sh: |value: Json| {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        format!("'{}'", text.replace('\'', r"'\''"))
    });
    let mut engine = Handlebars::new();
    engine.set_strict_mode(true);
    engine.register_escape_fn(handlebars::no_escape);
    engine.register_helper("json", Box::new(json));
    engine.register_helper("sh", Box::new(sh));
    engine.register_template(path, template);
    engine
}
