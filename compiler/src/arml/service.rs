//! Reads an implementation's `env`, `user` and `limits`, and the `http` form of `ready`.

use super::volume;
use crate::emit;
use crate::requirement::{Env, HttpCheck, ResourceLimits, Service, Size, Variable};
use crate::yaml::{Entry, Fields, Reader};

/// A shell cannot start with less memory, or with fewer files.
const MIN_MEMORY: Size = Size(4 << 20);
const MIN_FILES: u32 = 16;

pub(super) fn read<'a>(reader: &mut Reader<'a>, fields: &Fields<'a>) -> Service {
    let has_image = fields.get("image").is_some();
    let read_user = if has_image { read_container_user } else { read_user };
    Service {
        env: fields.get("env").map(|it| read_env(reader, it, has_image)).unwrap_or_default(),
        user: fields.get("user").and_then(|it| read_user(reader, it)),
        limits: fields.get("limits").map(|it| read_limits(reader, it)).unwrap_or_default(),
    }
}

/// Returns the code, the message and the help of the error, if a spec cannot set this variable.
pub(crate) fn check_variable_name(name: &str) -> Result<(), (&'static str, String, &'static str)> {
    if !is_variable_name(name) {
        let help = "use letters, digits and `_`, and do not start with a digit";
        Err(("bad-name", "this is not the name of a variable".into(), help))
    } else if name.starts_with("ANCOR_") {
        let help = "ancor sets the variables that start with `ANCOR_`; use another name";
        Err(("reserved-name", format!("the variable `{name}` cannot be set"), help))
    } else {
        Ok(())
    }
}

pub(super) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// No shell passes an image's variables on, so their names may also have `.` and `-`.
fn read_env<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>, has_image: bool) -> Env {
    let mut variables = Vec::new();
    for entry in reader.entries(entry).unwrap_or_default() {
        let name = entry.key.replace(|c| has_image && matches!(c, '.' | '-'), "_");
        if let Err((code, message, help)) = check_variable_name(&name) {
            reader.error(code, entry.key_span, message).with_help(help);
        }
        variables.extend(read_variable(reader, &entry).map(|it| (entry.key.into(), it)));
    }
    variables.into_iter().collect()
}

pub(super) fn read_variable<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<Variable> {
    if entry.node.parameter().is_some() {
        return Some(Variable::Literal(reader.json(entry)));
    }
    if entry.node.is_null() {
        reader
            .error("wrong-type", entry.key_span, format!("`{}` has no value", entry.key))
            .with_help("write `\"\"` for an empty value, or pass your own with `pass_env`");
        return None;
    }
    let template = reader.text(entry)?;
    if let Err(error) = emit::check_template(entry.key, template) {
        reader
            .error("bad-template", entry.span(), error.to_string())
            .with_help("it is a handlebars template; write `\\{{` for a literal `{{`");
    }
    Some(Variable::Template(template.into()))
}

fn read_user<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<String> {
    let name = reader.code(entry)?;
    let is_name = name.len() <= 32
        && name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    if !is_name {
        reader.error("bad-name", entry.span(), format!("`{name}` cannot be a user")).with_help(
            "give a name and not a number: up to 32 letters, digits, `_` and `-`, like `shop`",
        );
    }
    Some(name.into())
}

fn read_container_user<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<String> {
    let user = reader.code(entry)?;
    let is_name = |it: &str| {
        it.starts_with(|c: char| c != '-')
            && it.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    };
    if !user.splitn(2, ':').all(is_name) {
        reader
            .error("bad-name", entry.span(), format!("`{user}` cannot be a user"))
            .with_help("give a name or a number, and optionally a group, like `1000:1000`");
    }
    Some(user.into())
}

fn read_limits<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> ResourceLimits {
    let fields = reader.fields(entry, "`limits`", &["memory", "cpu", "files"]);
    let memory = fields.get("memory").and_then(|entry| {
        let size = volume::read_size(reader, entry, "bad-size")?;
        if size < MIN_MEMORY {
            let message = format!("no service can start with {size} of memory");
            reader
                .error("bad-size", entry.span(), message)
                .with_help(format!("allow at least {MIN_MEMORY}"));
        }
        Some(size)
    });
    let percent = |text: &str| {
        let cores = text.parse::<f64>().ok().filter(|it| (0.01..=4096.0).contains(it))?;
        Some((cores * 100.0).round() as u32)
    };
    let help = "give a number of cores from 0.01 to 4096, like `0.5` or `2`";
    ResourceLimits {
        memory,
        cpu_percent: fields.get("cpu").and_then(|it| reader.parsed(it, "bad-count", help, percent)),
        files: fields
            .get("files")
            .and_then(|it| reader.integer(it, "bad-count", MIN_FILES..=1 << 30)),
    }
}

pub(super) fn read_http_check<'a>(reader: &mut Reader<'a>, entry: &Entry<'a>) -> Option<HttpCheck> {
    let fields = reader.fields(entry, "`ready`", &["http", "channel"]);
    let channel = fields.get("channel").and_then(|it| reader.code(it)).map(Into::into);
    let http = reader.required(entry, &fields, "http", "/up")?;
    let help = "give only a path, like `/up`, and percent-encode spaces and other characters";
    let is_path = |it: &str| it.starts_with('/') && it.chars().all(|c| c.is_ascii_graphic());
    let path = reader.parsed(http, "bad-path", help, |it| is_path(it).then(|| it.into()))?;
    Some(HttpCheck { path, channel })
}
