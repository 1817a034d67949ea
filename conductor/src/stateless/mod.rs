//! Compiles, compares and draws specs without an environment or a site.

mod output;
mod preview;

use std::collections::BTreeMap;

use ancor_compiler::arml::Values;
use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::credentials::Rotation;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::emit::{self, Picture};
use ancor_compiler::lower::{Intent, Seed};
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::requirement::Spec;
use ancor_compiler::resolve::{ResolveContext, Resolved};
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;

use crate::change::pipeline::{LiveState, Proposal, prepare_with_any_waiver};
use crate::plan_report::PlanReport;
use crate::puppet::Puppet;
use crate::query::{Subject, check_prefix, reveal_or_mask};
use crate::source::{CheckedFile, Library, ParameterValues, SpecFile};
use crate::state::{Environment, Header, Revision, SpecSource};
use crate::{Error, Result};
pub use output::write_compiled;

/// A spec that has been checked, and resolved as if every site could run anything.
pub struct StatelessSpec<'a> {
    file: CheckedFile<'a>,
    library: &'a Library,
    pub resolved: Resolved,
}

/// A planned change to an environment that exists only in memory.
pub(crate) struct StatelessChange {
    pub environment: Environment,
    pub revision: Revision,
    pub plan: Plan,
    pub bundles: BTreeMap<Digest, Bundle>,
}

impl<'a> StatelessSpec<'a> {
    pub fn new(file: &'a SpecFile, values: &Values, library: &'a Library) -> Result<Self> {
        let mut file = file.check(values)?;
        let mut resolved = resolve(&file, None, library)?;
        file.diagnostics.append(&mut resolved.advice);
        file.diagnostics.sort_by_key(|it| (it.severity, it.span()));
        Ok(Self { resolved, file, library })
    }

    /// Returns every diagnostic of a spec, even an invalid one. Parameters need no values.
    pub fn diagnose(
        file: &SpecFile,
        given: ParameterValues,
        library: &Library,
        puppet: &Puppet,
    ) -> Result<Vec<Diagnostic>> {
        let values = Values { given, allow_missing: true, ..Values::default() };
        match StatelessSpec::new(file, &values, library) {
            Ok(spec) => {
                let mut found = spec.check_code(puppet)?;
                found.extend(spec.file.diagnostics);
                Ok(found)
            }
            Err(Error::Invalid(found)) => Ok(found),
            Err(error) => Err(error),
        }
    }

    /// Loads two specs with the same values. A parameter may be declared by only one of them.
    pub fn pair(
        old: &'a SpecFile,
        new: &'a SpecFile,
        mut given: ParameterValues,
        library: &'a Library,
    ) -> Result<[Self; 2]> {
        let kept = given.clone().into_iter().filter(|(_, value)| !value.is_null()).collect();
        let old = Self::new(old, &Values { kept, ..Values::default() }, library)?;
        let kept = old.file.spec.values().clone();
        given.retain(|name, _| !kept.contains_key(name));
        Ok([old, Self::new(new, &Values { kept, given, ..Values::default() }, library)?])
    }

    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.file.diagnostics
    }

    /// Returns the Hiera hierarchy and `model.json` that the spec would have once deployed. The
    /// same spec always gives the same bytes.
    pub fn compile(&self, environment: &str, prefix: &str) -> Result<Bundle> {
        let (Environment { model, .. }, target) = self.deployed()?;
        let (prefix, mask) = (check_prefix(prefix)?, |data| reveal_or_mask(None, data));
        let mut files = emit::hiera_for_environment(&model, environment, prefix, &[], mask)?;
        files.insert("model.json", emit::model_file(&target));
        Ok(files)
    }

    /// Plans the change from `old` to this spec. Downtime and data loss are reported, not refused.
    pub fn diff_from(
        mut self,
        old: &StatelessSpec,
        environment: &str,
        puppet: &Puppet,
    ) -> Result<PlanReport> {
        let (deployed, previous) = old.deployed()?;
        self.resolved = resolve(&self.file, Some(&previous.blueprint), self.library)?;
        let preview = self.preview(&deployed, &self.resolved, &old.resolved.bundles, puppet)?;
        if preview.diagnostics.iter().any(Diagnostic::is_error) {
            return Err(Error::Invalid(preview.diagnostics));
        }
        let (target, mut plan) = self.change(&deployed, &preview.blueprint, Intent::Apply)?;
        plan.catalogs = preview.catalogs;
        plan.notes.extend(preview.notes);
        let mut report = PlanReport::new(environment, &deployed.model, &target, &plan);
        report.waivers = Waivers::default();
        if let Some(class) = self.resolved.trusted.union(&old.resolved.trusted).next() {
            report.notes.push(format!(
                "some Puppet classes, such as {class}, are not here, so their files and \
                 defaults were not considered"
            ));
        }
        Ok(report)
    }

    /// Draws the spec as it would be on a first deployment.
    pub fn picture(&self, subject: Subject) -> Result<Picture> {
        let mut model = SystemModel::default();
        let (target, plan) =
            self.change(&empty_environment(), &self.resolved.blueprint, Intent::Apply)?;
        Ok(match subject {
            Subject::Roles => Picture::of_roles(&target),
            Subject::Instances => Picture::of_instances(&model.after(&target, &plan), &target),
            Subject::Plan => {
                model.adopt(&target);
                Picture::of_plan(&model, &plan)
            }
        })
    }

    /// Plans the first deployment of this spec, or else the change from this spec to `to`.
    pub(crate) fn stateless_change(&self, to: Option<&StatelessSpec>) -> Result<StatelessChange> {
        let mut bundles = self.resolved.bundles.clone();
        let (spec, environment, blueprint) = match to {
            None => (self, empty_environment(), self.resolved.blueprint.clone()),
            Some(to) => {
                let (environment, target) = self.deployed()?;
                let resolved = resolve(&to.file, Some(&target.blueprint), to.library)?;
                let preview = to.preview(&environment, &resolved, &bundles, &Puppet::find())?;
                bundles.extend(resolved.bundles);
                (to, environment, preview.blueprint)
            }
        };
        let (target, plan) = spec.change(&environment, &blueprint, Intent::Apply)?;
        let revision = spec.revision(target, plan.waivers.clone());
        Ok(StatelessChange { environment, revision, plan, bundles })
    }

    /// Plans the rotation of every secret that ancor generates, and of the authority.
    pub(crate) fn stateless_rotation(&self) -> Result<(StatelessChange, Rotation)> {
        let (environment, _) = self.deployed()?;
        // A first deployment's preview finds the services that Puppet restarts for a new secret.
        let deployed =
            self.preview(&empty_environment(), &self.resolved, &BTreeMap::new(), &Puppet::find())?;
        let secrets = environment.credentials().into_iter().flat_map(|it| it.rotation.secrets);
        let rotation =
            Rotation { secrets: secrets.collect(), authority: true, ..Rotation::default() };
        let (target, plan) = self.change(
            &environment,
            &deployed.blueprint,
            Intent::RotateSecrets(rotation.clone()),
        )?;
        let (revision, bundles) =
            (self.revision(target, plan.waivers.clone()), self.resolved.bundles.clone());
        Ok((StatelessChange { environment, revision, plan, bundles }, rotation))
    }

    pub(crate) fn spec_source(&self) -> SpecSource {
        let (source, values) = (self.file.spec.source(), self.file.spec.values().clone());
        SpecSource { name: source.name().into(), text: source.text().into(), values, library: None }
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.file.spec
    }

    fn revision(&self, target: Target, waivers: Waivers) -> Revision {
        let (spec_source, providers) = (Some(self.spec_source()), BTreeMap::new());
        Revision { target, spec_source, site: None, providers, waivers, cause: None, actor: None }
    }

    /// Returns an environment in which this spec is committed, and that environment's target.
    fn deployed(&self) -> Result<(Environment, Target)> {
        let mut environment = empty_environment();
        let (target, plan) = self.change(&environment, &self.resolved.blueprint, Intent::Apply)?;
        (environment.model, environment.header.revision) =
            (environment.model.after(&target, &plan), 1);
        environment.committed = Some(self.revision(target.clone(), Waivers::default()));
        Ok((environment, target))
    }

    fn change(
        &self,
        environment: &Environment,
        blueprint: &Blueprint,
        intent: Intent,
    ) -> Result<(Target, Plan)> {
        let mut proposal = Proposal::from_revision(environment, None, intent);
        proposal.blueprint = blueprint.clone();
        let live = LiveState::imaginary(environment, &proposal);
        match prepare_with_any_waiver(environment, &live, &proposal) {
            Ok((target, plan)) => Ok((target, plan.into_plan())),
            Err(Error::Plan(error)) => Err(Error::at_spec(error, Some(&self.file.spec))),
            Err(error) => Err(error),
        }
    }
}

fn empty_environment() -> Environment {
    Environment::empty("simulated", Header::new("simulated".into(), Seed::default()))
}

/// Drops the constraints that depend on the environment's site, which is unknown here.
fn resolve(file: &CheckedFile, live: Option<&Blueprint>, library: &Library) -> Result<Resolved> {
    let mut resolved =
        file.resolve(&ResolveContext { live, ..ResolveContext::stateless() }, None, library)?;
    resolved.blueprint.constraints.retain(|it| !file.spec.depends_on_own_site(it));
    Ok(resolved)
}
