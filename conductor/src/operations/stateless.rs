//! Compiling and comparing specs with no environment and no site.

use std::fs;
use std::path::Path;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::{Intent, Origin, Seed, SiteFacts, lower};
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::resolve::Abilities;
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;
use ancor_compiler::{emit, planner, verify::verify};
use serde_json::Value;

use super::PlanReport;
use crate::files::{write_folder, write_new};
use crate::source::{Library, SpecFile};
use crate::{Error, Result};

/// The Hiera hierarchy and `model.json` of a spec once it is deployed. The same spec always gives
/// the same bytes.
pub fn compile(file: &SpecFile, environment: &str) -> Result<Bundle> {
    let (model, target) = deployed(&file.siteless)?;
    let mut files = emit::hiera_for_environment(&model, environment);
    files.insert("model.json", emit::model_file(&target));
    Ok(files)
}

/// The plan from a deployed `old` to `new`. Harm that a commit would refuse is reported instead.
pub fn diff(
    old: &SpecFile,
    new: &SpecFile,
    library: &Library,
    environment: &str,
) -> Result<PlanReport> {
    // A class's defaults decide whether it reloads, so they are used where the classes can be found.
    let resolved =
        |file: &SpecFile| file.resolve(Abilities::ANYWHERE, &[], library).map(|it| it.blueprint);
    let (old, new, note) = match (resolved(old), resolved(new)) {
        (Ok(old), Ok(new)) => (old, new, None),
        _ => {
            let note =
                "some Puppet classes are not here, so no class's files or defaults were considered";
            (old.siteless.clone(), new.siteless.clone(), Some(note.into()))
        }
    };
    let (model, previous) = deployed(&old)?;
    let (target, plan) = change(&model, Some(&previous), &new)?;
    let mut report = PlanReport::new(environment, &model, &target, &plan);
    report.waivers = Waivers::default();
    report.notes.extend(note);
    Ok(report)
}

fn deployed(blueprint: &Blueprint) -> Result<(SystemModel, Target)> {
    let empty = SystemModel::default();
    let (target, plan) = change(&empty, None, blueprint)?;
    Ok((empty.after(&target, &plan), target))
}

fn change(
    model: &SystemModel,
    previous: Option<&Target>,
    blueprint: &Blueprint,
) -> Result<(Target, Plan)> {
    let origin =
        Origin { model, previous, seed: &Seed::default(), revision: previous.is_some().into() };
    let target = lower(blueprint, origin, &SiteFacts::stateless(), &Intent::Apply)?;
    let waivers = Waivers { any_downtime: true, data_loss: true, ..Waivers::default() };
    let plan = planner::plan(model, &target, &waivers)?;
    verify(model, &target, &plan)?;
    Ok((target, plan))
}

/// Writes what [`compile`] made. It replaces an earlier output, instances that are gone included,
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
