//! The commands that have no state: `init`, `check`, `compile` and `diff`.

use std::path::{Path, PathBuf};

use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::{Diagnostic, Severity, Source, Span};
use ancor_conductor::puppet::Puppet;
use ancor_conductor::source::SpecFile;
use ancor_conductor::stateless::{self, StatelessSpec};
use ancor_conductor::{Error, Result};
use ancor_sites::files;
use clap::ValueEnum;
use serde_json::json;

use super::options::{Global, Hierarchy, ValueOptions};
use super::session::{Status, done};
use super::{bundled, output, plan_text};
use crate::api::Findings;
use crate::text::counted;

pub fn init(example: &str, folder: &Path, as_json: bool) -> Result<Status> {
    files::write_new(folder, &bundled::example(example)?)?;
    if example == bundled::PUPPET_MODULE {
        let module = folder.join("ancor").display().to_string();
        let text = format!("Wrote {module}. Its README.md says how to set a master up with it");
        return done(as_json, json!({ "module": module }), text);
    }
    let spec = folder.join(format!("{example}.yaml")).display().to_string();
    if example == bundled::COMPOSE {
        let text = format!(
            "Wrote {spec}. Set DB_PASSWORD, and import it with: ancor import compose {spec} --out DIR"
        );
        return done(as_json, json!({ "compose": spec }), text);
    }
    done(as_json, json!({ "spec": spec }), format!("Wrote {spec}. Run it with: ancor up {spec}"))
}

/// Prints a spec's warnings. Advice is printed only by `check`.
fn warn(spec: &StatelessSpec) {
    output::diagnostics(spec.diagnostics().iter().filter(|it| it.severity == Severity::Warning));
}

pub fn compile(spec: &Path, to: &Hierarchy, set: &ValueOptions, global: &Global) -> Result<Status> {
    let (file, library) = (SpecFile::read(spec)?, bundled::library());
    let spec = StatelessSpec::new(&file, &set.stateless()?, &library)?;
    warn(&spec);
    write_hierarchy(&to.out, &spec.compile(global.environment(), &to.prefix)?, global.json)
}

pub fn write_hierarchy(out: &Path, files: &Bundle, as_json: bool) -> Result<Status> {
    stateless::write_compiled(out, files)?;
    let instances = counted(files.below("data/nodes").count(), "instance");
    let paths: Vec<_> = files.iter().map(|(path, _)| path).collect();
    let text = format!("Wrote the data of {instances} to {}", out.display());
    done(as_json, json!({ "files": paths }), text)
}

pub fn diff(old: &Path, new: &Path, values: &ValueOptions, global: &Global) -> Result<Status> {
    let (old, new, library) = (SpecFile::read(old)?, SpecFile::read(new)?, bundled::library());
    let [old, new] = StatelessSpec::pair(&old, &new, values.assignments()?, &library)?;
    warn(&new);
    let report = new.diff_from(&old, global.environment(), &Puppet::find())?;
    done(global.json, &report, plan_text::render(&report))
}

pub fn check(specs: &[PathBuf], format: Format, set: &ValueOptions, json: bool) -> Result<Status> {
    let (library, given, puppet) = (bundled::library(), set.assignments()?, Puppet::find());
    let check =
        |path| StatelessSpec::diagnose(&SpecFile::read(path)?, given.clone(), &library, &puppet);
    let unreadable = |path: &Path, error: Error| match error {
        Error::Invalid(diagnostics) => diagnostics,
        _ => {
            let source = Source::new(&path.to_string_lossy(), "");
            vec![Diagnostic::error(&source, "unreadable", Span::default(), error.to_string())]
        }
    };
    let found = specs.iter().flat_map(|it| check(it).unwrap_or_else(|error| unreadable(it, error)));
    let found: Vec<_> = found.collect();
    let count = |severity| found.iter().filter(|it| it.severity == severity).count();
    if json {
        output::json(&json!({ "diagnostics": Findings::of(&found).diagnostics }));
    } else if format == Format::Github {
        found.iter().map(as_annotation).for_each(output::print);
    } else {
        output::diagnostics(&found);
        let specs = counted(specs.len(), "spec");
        let errors = counted(count(Severity::Error), "error");
        let warnings = counted(count(Severity::Warning), "warning");
        let advice = counted(count(Severity::Advice), "piece");
        output::print(format_args!("Checked {specs}: {errors}, {warnings}, {advice} of advice."));
    }
    Ok((count(Severity::Error) > 0).into())
}

/// Formats a GitHub workflow command. Escaping stops a spec's text from injecting another command.
fn as_annotation(found: &Diagnostic) -> String {
    let escape = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    let level = match found.severity {
        Severity::Error => "error",
        Severity::Warning => "warning",
        Severity::Advice => "notice",
    };
    let file = escape(found.source.name()).replace(':', "%3A").replace(',', "%2C");
    let ((line, column), code) = (found.position(), found.code);
    let help = found.help.as_ref().map(|help| format!("\n{help}")).unwrap_or_default();
    let message = escape(&format!("{}{help}", found.message));
    format!("::{level} file={file},line={line},col={column},title={code}::{message}")
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    /// Annotations for GitHub Actions
    Github,
}
