//! Compiles the Puppet catalogs of a spec that has no environment.

use std::collections::BTreeMap;

use ancor_compiler::arml;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::{Diagnostic, Severity};
use ancor_compiler::lower::Intent;
use ancor_compiler::name::Digest;
use ancor_compiler::resolve::Resolved;

use super::{StatelessSpec, empty_environment};
use crate::Result;
use crate::change::preview::{Occasion, Preview, Previewer, has_code, is_elsewhere, will_compile};
use crate::puppet::Puppet;
use crate::state::Environment;

impl StatelessSpec<'_> {
    /// Returns Puppet's errors, and a warning for any code that was not checked.
    pub(super) fn check_code(&self, puppet: &Puppet) -> Result<Vec<Diagnostic>> {
        let Preview { mut diagnostics, notes, .. } =
            self.preview(&empty_environment(), &self.resolved, &BTreeMap::new(), puppet)?;
        let spec = &self.file.spec;
        let mut implementations = spec.roles().iter().flat_map(|it| &it.implementations);
        let span = implementations.find(|it| it.method.runs_puppet()).map(|it| it.span);
        let is_reported =
            |note: &String| diagnostics.iter().any(|it| it.help.as_ref() == Some(note));
        for note in Vec::from_iter(notes.into_iter().filter(|it| !is_reported(it))) {
            let mut found =
                Diagnostic::error(spec.source(), "not-checked", span.unwrap_or_default(), note);
            found
                .with_severity(Severity::Warning)
                .with_help("run `ancor check` where Puppet 7 or 8 is installed");
            diagnostics.push(found);
        }
        Ok(diagnostics)
    }

    /// Previews the change from `environment`, whose files are `old_bundles`, to `resolved`.
    pub(super) fn preview(
        &self,
        environment: &Environment,
        resolved: &Resolved,
        old_bundles: &BTreeMap<Digest, Bundle>,
        puppet: &Puppet,
    ) -> Result<Preview> {
        let blueprint = resolved.blueprint.clone();
        if !has_code(&blueprint) {
            return Ok(Preview { blueprint, ..Preview::default() });
        }
        let has_class = blueprint.roles.values().any(|role| {
            let code = role.build.options.files.as_ref().and_then(|it| resolved.bundles.get(it));
            code.zip(role.build.method.class()).is_some_and(|it| !is_elsewhere(it.0, it.1))
        });
        let compiles = has_class && will_compile(puppet, &blueprint);
        let planned =
            compiles.then(|| self.change(environment, &blueprint, Intent::Apply).ok()).flatten();
        let spec = &self.file.spec;
        let lacks_value = arml::parameters(spec.source()).iter().any(|(it, _)| {
            !it.secret && it.default.is_none() && !spec.values().contains_key(&it.name)
        });
        let previewer = Previewer {
            puppet: puppet.clone(),
            occasion: if lacks_value { Occasion::IncompleteEdit } else { Occasion::Edit },
            spec_name: spec.source().name().into(),
            environment: environment.clone(),
            blueprint,
            after: planned.map(|(target, plan)| environment.model.after(&target, &plan)),
            bundles: old_bundles.clone().into_iter().chain(resolved.bundles.clone()).collect(),
            facts: Default::default(),
            known_secrets: BTreeMap::new(),
            vault: None,
        };
        previewer.run()
    }
}
