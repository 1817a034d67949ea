//! Compiling a spec with no environment and no site.

use std::fs;
use std::path::Path;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::{Intent, Origin, Seed, SiteFacts, lower};
use ancor_compiler::plan::Waivers;
use ancor_compiler::system::SystemModel;
use ancor_compiler::{emit, planner, verify::verify};
use serde_json::Value;

use crate::files::{write_folder, write_new};
use crate::source::SpecFile;
use crate::{Error, Result};

/// The Hiera hierarchy and `model.json` of a spec once it is deployed. The same spec always gives
/// the same bytes.
pub fn compile(file: &SpecFile, environment: &str) -> Result<Bundle> {
    let model = SystemModel::default();
    let origin = Origin { model: &model, previous: None, seed: &Seed::default(), revision: 0 };
    let target = lower(&file.siteless, origin, &SiteFacts::stateless(), &Intent::Apply)?;
    let plan = planner::plan(&model, &target, &Waivers::default())?;
    verify(&model, &target, &plan)?;
    let mut files = emit::hiera_for_environment(&model.after(&target, &plan), environment);
    files.insert("model.json", emit::model_file(&target));
    Ok(files)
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
