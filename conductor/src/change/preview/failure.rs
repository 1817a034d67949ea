//! Reports a catalog that did not compile: as an error, or as code that could not be checked here.

use ancor_compiler::diagnostic::{Diagnostic, Severity, Source, Span, suggest};
use ancor_compiler::puppet;

use super::subject::{Sample, Subject};
use super::{Occasion, Preview, Previewer};
use crate::puppet::Puppet;
use crate::puppet::compile::{Failure, STAND_IN};
use crate::puppet::diff::hide_secrets;
use crate::puppet::environment::{self, offset};

impl Previewer {
    pub(super) fn report_failure(&self, subject: &Subject, preview: &mut Preview) {
        let (name, os) = (subject.name, subject.role.build.os());
        let mut failed =
            subject.samples.iter().filter_map(|it| Some((it, it.new.as_ref()?.error.as_ref()?)));
        let Some((sample, failure)) = failed.next() else {
            let mut samples = subject.samples.iter();
            let could_compile = matches!(self.puppet, Puppet::At(_)) && subject.is_edited;
            if let Some(old) = samples.clone().find_map(|it| it.old.as_ref()?.error.as_ref()) {
                let why = hide_secrets(
                    &old.message,
                    subject.samples.iter().filter_map(|it| it.old.as_ref()),
                );
                preview.notes.push(format!("the deployed catalog of {name} does not compile here, so there is no diff: {why}"));
            } else if could_compile && samples.any(|it| it.new.is_none()) {
                preview.notes.push(format!(
                    "the Puppet code of {name} was not checked, because no instance of `{os}` has \
                     reported its facts yet"
                ));
            }
            return;
        };
        let message = hide_secrets(&failure.message, sample.new.iter());
        let mut found = self.diagnostic(subject, failure, message);
        match self.excuse(subject, sample, failure) {
            Some(why) => {
                let note = format!("the Puppet code of {name} was not checked, because {why}");
                found.with_severity(Severity::Warning).with_help(&note);
                preview.notes.push(note);
            }
            None => {
                _ = found.with_help(format!(
                    "Puppet found this in the catalog of `{name}`{}",
                    advice(subject, failure)
                ))
            }
        }
        let is_same = |it: &Diagnostic| {
            (it.severity, it.source.name(), it.span())
                == (found.severity, found.source.name(), found.span())
                && it.message == found.message
        };
        if !preview.diagnostics.iter().any(is_same) {
            preview.diagnostics.push(found);
        }
    }

    /// Says why the instance may succeed where the preview has failed.
    fn excuse(&self, subject: &Subject, sample: &Sample, failure: &Failure) -> Option<String> {
        let (build, is_stateless) = (&subject.role.build, self.vault.is_none());
        let absent_module =
            failure.missing_module.as_ref().filter(|it| subject.code.below(it).next().is_none());
        let has_own_facts =
            self.reported(subject, sample.member, build.os()).is_some_and(|it| it.is_own);
        let old = sample.old.as_ref().and_then(|it| it.error.as_ref());
        let has_served =
            sample.former.is_some_and(|it| it.0.has_served && it.0.unconfirmed.is_empty());
        Some(if self.occasion == Occasion::Rollback || self.occasion.keeps_spec() {
            "it does not compile here".into()
        } else if failure.is_syntax {
            return None;
        } else if !subject.is_masterless() {
            "it does not compile here, though it may on the master".into()
        } else if !is_stateless && has_served && old.is_some_and(|it| it.message == failure.message)
        {
            "it does not compile here, and neither does the code that its instances run".into()
        } else if let Some(fact) = failure.absent_fact.as_ref().filter(|_| !has_own_facts) {
            format!("it may need the fact `{fact}`, which only an instance can report")
        } else if let Some(module) = absent_module.filter(|_| {
            build.packages.iter().any(|it| it.starts_with("puppet-module-"))
                || (is_stateless && !puppet::has_environment(subject.code))
        }) {
            format!("`{module}` is not here. It may come from a site's `module_path` or a package")
        } else if is_stateless && failure.message.contains(STAND_IN) {
            "it needs the real value of a secret".into()
        } else if self.occasion == Occasion::IncompleteEdit && failure.missing_module.is_none() {
            "it may need a parameter that has no value. Give that with --set".into()
        } else {
            return None;
        })
    }

    /// An error without a place in the user's code is reported at the role's class.
    fn diagnostic(&self, subject: &Subject, failure: &Failure, message: String) -> Diagnostic {
        let read = |file: &String| environment::source(subject.code, &self.spec_name, file);
        let Some(source) = failure.file.as_ref().and_then(read) else {
            let class = subject.role.build.method.class().unwrap_or_default();
            let main = subject.code.below(puppet::MAIN_MANIFESTS).map(|it| it.0.to_owned());
            let main = main.filter(|_| failure.message.contains("node statement")).last();
            let manifest =
                main.or(puppet::manifest_of(subject.code, class)).as_ref().and_then(read);
            let source = manifest.unwrap_or_else(|| Source::new(&self.spec_name, ""));
            let place = failure
                .file
                .as_ref()
                .zip(failure.line)
                .map(|(file, line)| format!(" ({file}:{line})"));
            return Diagnostic::error(
                &source,
                "puppet",
                Span::default(),
                message + &place.unwrap_or_default(),
            );
        };
        let start = offset(&source, failure.line.unwrap_or(1), failure.column.unwrap_or(1));
        let end = start + source.text()[start..].find(char::is_whitespace).unwrap_or(0);
        // A data file can have secrets, so it is not quoted.
        let source = match source.name().ends_with("yaml") && !source.name().ends_with("hiera.yaml")
        {
            true => Source::new(source.name(), blanked(source.text())),
            false => source,
        };
        Diagnostic::error(&source, "puppet", Span { start, end }, message)
    }
}

fn advice(subject: &Subject, failure: &Failure) -> String {
    let message = &failure.message;
    let missing_class = message.split_once("Could not find class ").map(|it| it.1);
    if let Some(class) = missing_class.and_then(|it| it.split_whitespace().next()) {
        let known = puppet::class_names(subject.code);
        format!("\n{}", suggest(class.trim_start_matches(':'), known.iter().map(String::as_str)))
    } else if message.contains("Could not find node statement") {
        ". An instance has a generated name, so the main manifest needs `node default {}`".into()
    } else if message.contains("puppetdb_query") {
        ". There is no PuppetDB here. Import the other role, and use `lookup('imports.ROLE')`"
            .into()
    } else {
        String::new()
    }
}

/// Keeps the length of each line, so that a span keeps its place.
fn blanked(text: &str) -> String {
    text.bytes().map(|it| if it == b'\n' { '\n' } else { ' ' }).collect()
}
