//! Writes a compiled or exported Hiera hierarchy to a folder.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use ancor_compiler::bundle::Bundle;
use ancor_sites::files::{refuse_overwriting, replace};
use ancor_store::permissions::private_mask;
use serde_json::Value;

use crate::{Error, Result};

/// Replaces an earlier output and removes its stale nodes, but refuses to overwrite anything else.
/// Each file is replaced atomically, because a Puppet master may be reading it.
pub fn write_compiled(folder: &Path, files: &Bundle) -> Result<()> {
    let earlier = fs::read(folder.join("model.json")).ok();
    let earlier = earlier.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    match earlier.as_ref().and_then(|model| model.get("instances")?.as_array()) {
        Some(instances) => {
            let names = instances.iter().filter_map(|instance| instance["name"].as_str());
            remove_stale_nodes(folder, &names.collect(), files)?;
        }
        None => refuse_overwriting(folder, files)?,
    }
    let private = 0o640 & private_mask(folder);
    for (relative, file) in files.iter() {
        replace(&folder.join(relative), &file.bytes, if file.private { private } else { 0o666 })?;
    }
    Ok(())
}

/// Removes the node files that `files` no longer has: the file for each of the earlier output's
/// `names`, and its copies under that name with a domain.
fn remove_stale_nodes(folder: &Path, names: &HashSet<&str>, files: &Bundle) -> Result<()> {
    let nodes = folder.join("data/nodes");
    let content = |certname: &str| fs::read(nodes.join(format!("{certname}.json"))).ok();
    let is_stale = |certname: &str| {
        let is_copy_of = |host| names.contains(host) && content(host) == content(certname);
        files.get(&format!("data/nodes/{certname}.json")).is_none()
            && (names.contains(certname) || certname.split('.').next().is_some_and(is_copy_of))
    };
    let found = fs::read_dir(&nodes).into_iter().flatten().flatten();
    let is_stale_file = |name: &str| name.strip_suffix(".json").is_some_and(is_stale);
    let stale = found.filter(|it| it.file_name().to_str().is_some_and(is_stale_file));
    let stale: Vec<_> = stale.map(|it| it.path()).collect();
    stale.iter().try_for_each(|path| fs::remove_file(path).map_err(Error::io("remove", path)))
}
