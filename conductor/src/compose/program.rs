//! Has Compose resolve the files: their overrides, `include`, `extends`, variables and `env_file`.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::Value;
use tokio::process::Command;

use super::error::ComposeError;
use super::{identifier, pattern, short_syntax};
use crate::{Error, Result};

const PROGRAMS: [&[&str]; 2] = [&["docker", "compose"], &["docker-compose"]];

/// The application in Compose's long syntax, with the services of all profiles.
pub(super) struct Resolved {
    pub document: Value,
    /// The folder that relative paths start from.
    pub folder: PathBuf,
    /// The services that `compose up` would start.
    pub active: Vec<String>,
    pub warnings: Vec<String>,
}

struct Output {
    text: String,
    errors: String,
    has_succeeded: bool,
}

pub(super) async fn resolve(files: &[PathBuf]) -> Result<Resolved> {
    let mut paths = Vec::new();
    for file in files {
        std::fs::read(file).map_err(Error::io("read", file))?;
        paths.push(without_dots(&std::path::absolute(file).map_err(Error::io("find", file))?));
    }
    let folder = paths.first().and_then(|it| it.parent()).ok_or(ComposeError::NoServices)?;
    let (program, version) = find_program().await.ok_or(ComposeError::NoCompose)?;
    let is_version_1 = version.starts_with("1.");
    let config = async |arguments: &[&str]| {
        let mut command = Command::new(program[0]);
        command.args(&program[1..]).current_dir(folder);
        paths.iter().for_each(|it| _ = command.arg("--file").arg(it));
        let output = run(command.args(arguments)).await.ok_or(ComposeError::NoCompose)?;
        let (version, message) = (version.clone(), output.errors.trim().to_owned());
        match (output.has_succeeded, is_version_1) {
            (true, _) => Ok(output),
            (_, true) => Err(ComposeError::RefusedByVersion1 { version, message }),
            (_, false) => Err(ComposeError::Refused(message)),
        }
    };
    let every_profile = ["--profile", "*", "config", "--format", "json"];
    let output = config(if is_version_1 { &["config"] } else { &every_profile }).await?;
    // Compose doubles each `$`, so that its output is a Compose file again.
    let text = output.text.replace("$$", "$");
    let parsed = match is_version_1 {
        true => short_syntax::parse(&text).ok_or("it is not YAML".to_owned()),
        false => serde_json::from_str(&text).map_err(|it| it.to_string()),
    };
    let mut document: Value = parsed.map_err(ComposeError::UnreadableOutput)?;
    let mut active = Vec::new();
    if is_version_1 {
        active = short_syntax::expand(
            &mut document,
            &identifier(&folder.file_name().unwrap_or_default().to_string_lossy()),
        );
    } else {
        active.extend(config(&["config", "--services"]).await?.text.lines().map(String::from));
    }
    // A secret's variable may come from `.env`, and only Compose knows its value then.
    let secrets = document.get_mut("secrets").and_then(Value::as_object_mut).into_iter().flatten();
    let secrets: Vec<_> = secrets.filter(|it| it.1["environment"].is_string()).collect();
    let variables = match secrets.is_empty() {
        true => String::new(),
        false => config(&["config", "--environment"]).await.map(|it| it.text).unwrap_or_default(),
    };
    for (_, secret) in secrets {
        let name = secret["environment"].as_str().unwrap_or_default().to_owned();
        let listed = variables.lines().find_map(|it| it.strip_prefix(&name)?.strip_prefix('='));
        secret["content"] = std::env::var(&name).ok().or(listed.map(Into::into)).into();
    }
    let mut warnings = warnings_in(&output.errors);
    warnings.extend(unread_override(&paths));
    Ok(Resolved { document, folder: folder.into(), active, warnings })
}

/// Compose prints paths in this form.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    path.iter().for_each(|part| if part == ".." { _ = plain.pop() } else { plain.push(part) });
    plain
}

async fn find_program() -> Option<(&'static [&'static str], String)> {
    for program in PROGRAMS {
        let output =
            run(Command::new(program[0]).args(&program[1..]).args(["version", "--short"])).await;
        if let Some(output) = output.filter(|it| it.has_succeeded) {
            return Some((program, output.text.trim().into()));
        }
    }
    None
}

async fn run(command: &mut Command) -> Option<Output> {
    let output = command.stdin(Stdio::null()).output().await.ok()?;
    let [text, errors] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
    Some(Output { text, errors, has_succeeded: output.status.success() })
}

/// Compose warns of a variable that is not set, which it replaces with nothing.
fn warnings_in(errors: &str) -> Vec<String> {
    pattern!(UNSET, r#"The [\\"]*(\w+)[\\"]* variable is not set"#);
    let mut names: Vec<_> = UNSET.captures_iter(errors).map(|it| it[1].to_owned()).collect();
    names.sort();
    names.dedup();
    let warning = |name| format!("the variable {name} is not set, so Compose has made it empty");
    names.into_iter().map(warning).collect()
}

/// `compose up` without `--file` would also read this file.
fn unread_override(paths: &[PathBuf]) -> Option<String> {
    let candidates = ["override.yaml", "override.yml"].map(|it| paths[0].with_extension(it));
    let unread = candidates.iter().find(|it| it.exists() && !paths.contains(it))?;
    let name = Path::new(unread.file_name()?).display();
    Some(format!(
        "{name} was not read. If it applies, import again and name it after the first file"
    ))
}
