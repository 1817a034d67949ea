//! Compiling and comparing specs with no environment and no site.

use std::fs;
use std::path::Path;

use ancor_compiler::arml::Values;
use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::emit::{self, Picture};
use ancor_compiler::lower::{Intent, Origin, Seed, SiteFacts, lower};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::requirement::Data;
use ancor_compiler::resolve::{Resolved, Setting};
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;
use ancor_compiler::{planner, verify::verify};
use serde_json::Value;

use super::{PlanReport, Subject};
use crate::files::{write_folder, write_new};
use crate::source::{CheckedFile, Library, SpecFile};
use crate::{Error, Result};

/// A spec that has been checked and resolved for sites that can run anything.
pub struct Stateless<'a> {
    file: CheckedFile<'a>,
    library: &'a Library,
    pub resolved: Resolved,
}

impl<'a> Stateless<'a> {
    pub fn new(file: &'a SpecFile, values: &Values, library: &'a Library) -> Result<Self> {
        let file = file.check(values)?;
        Ok(Self { resolved: resolve(&file, None, library)?, file, library })
    }

    /// The parameters that it has, and has been given a value for.
    pub fn values(&self) -> &Data {
        self.file.spec.values()
    }

    /// Warnings and advice.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.file.diagnostics
    }

    /// The Hiera hierarchy and `model.json` of the spec once it is deployed. The same spec always
    /// gives the same bytes.
    pub fn compile(&self, environment: &str) -> Result<Bundle> {
        let (model, target) = self.deployed()?;
        let mut files = emit::hiera_for_environment(&model, environment);
        files.insert("model.json", emit::model_file(&target));
        Ok(files)
    }

    /// The plan from a deployed `old` to this. Harm that a commit would refuse is reported instead.
    pub fn diff_from(mut self, old: &Stateless, environment: &str) -> Result<PlanReport> {
        let (model, previous) = old.deployed()?;
        self.resolved = resolve(&self.file, Some(&previous.blueprint), self.library)?;
        let (target, plan) = self.change(&model, Some(&previous))?;
        let mut report = PlanReport::new(environment, &model, &target, &plan);
        report.waivers = Waivers::default();
        if let Some(class) = self.resolved.trusted.union(&old.resolved.trusted).next() {
            report.notes.push(format!(
                "some Puppet classes, such as {class}, are not here, so their files and defaults were not considered"
            ));
        }
        Ok(report)
    }

    /// Its plan is that of a first deployment.
    pub fn picture(&self, subject: Subject) -> Result<Picture> {
        let mut model = SystemModel::default();
        let (target, plan) = self.change(&model, None)?;
        Ok(match subject {
            Subject::Roles => Picture::of_roles(&target),
            Subject::Instances => Picture::of_instances(&model.after(&target, &plan), &target),
            Subject::Plan => {
                model.adopt(&target);
                Picture::of_plan(&model, &plan)
            }
        })
    }

    fn deployed(&self) -> Result<(SystemModel, Target)> {
        let empty = SystemModel::default();
        let (target, plan) = self.change(&empty, None)?;
        Ok((empty.after(&target, &plan), target))
    }

    fn change(&self, model: &SystemModel, previous: Option<&Target>) -> Result<(Target, Plan)> {
        let (blueprint, revision) = (&self.resolved.blueprint, previous.is_some().into());
        let origin =
            Origin { model, previous, committed: previous, seed: &Seed::default(), revision };
        let sites =
            SiteFacts::stateless(blueprint.sites().into_iter().chain(model.networks.keys()));
        let target = lower(blueprint, origin, &sites, &Intent::Apply)?;
        // Downtime that only a bound forces is a conflict to report, and not a way out of it.
        let mut waivers = Waivers { data_loss: true, ..Waivers::default() };
        let plan = loop {
            match planner::plan(model, &target, &waivers) {
                Err(planner::PlanError::Downtime(roles)) if !roles.is_empty() => {
                    waivers.downtime.extend(roles)
                }
                plan => {
                    break plan.map_err(|error| Error::at_spec(error, Some(&self.file.spec)))?;
                }
            }
        };
        verify(model, &target, &plan)?;
        Ok((target, plan))
    }
}

/// Leaves out the constraints that only an environment can tell the truth of.
fn resolve(file: &CheckedFile, live: Option<&Blueprint>, library: &Library) -> Result<Resolved> {
    let mut resolved = file.resolve(&Setting { live, ..Setting::stateless() }, None, library)?;
    resolved.blueprint.constraints.retain(|it| !file.spec.depends_on_own_site(it));
    Ok(resolved)
}

/// Writes what [`Stateless::compile`] made. It replaces an earlier output, instances that are gone included,
/// and refuses to overwrite anything else.
pub fn write_compiled(folder: &Path, files: &Bundle) -> Result<()> {
    let earlier = fs::read(folder.join("model.json")).ok();
    let earlier = earlier.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    let Some(instances) = earlier.as_ref().and_then(|model| model.get("instances")?.as_array())
    else {
        return write_new(folder, files);
    };
    let names = instances.iter().filter_map(|instance| instance["name"].as_str());
    for name in names.filter(|name| !name.contains('/')) {
        let relative = format!("data/nodes/{name}.json");
        let path = folder.join(&relative);
        if files.get(&relative).is_none() && path.exists() {
            fs::remove_file(&path).map_err(Error::io("remove", &path))?;
        }
    }
    write_folder(folder, files)
}
