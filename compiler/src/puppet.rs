//! Puppet's conventions for the names of classes and of their files. Only Puppet reads manifests.
//!
//! The bundle of a Puppet role is one folder of modules. If the spec has a Puppet environment, the
//! environment's other files are in the folder [`ENVIRONMENT`] of the same bundle.

use crate::bundle::Bundle;

/// No module can have this name.
pub const ENVIRONMENT: &str = ".environment";
/// Holds the environment's main manifest, whether that is a file or a folder.
pub const MAIN_MANIFESTS: &str = ".environment/manifests";

pub fn is_class_name(name: &str) -> bool {
    name.split("::").all(|part| {
        part.starts_with(|c: char| c.is_ascii_lowercase())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

pub fn has_environment(code: &Bundle) -> bool {
    code.below(ENVIRONMENT).next().is_some()
}

/// The path of the file beside a manifest that holds the class's default settings.
pub fn defaults_path(manifest: &str) -> String {
    format!("{}.ancor.yaml", manifest.trim_end_matches(".pp"))
}

/// Finds the manifest in which Puppet would look for `class`. That is the class's own manifest, or
/// else a parent's manifest or a main manifest that mentions the class.
pub fn manifest_of(code: &Bundle, class: &str) -> Option<String> {
    let own = autoload_path(class);
    if code.get(&own).is_some() {
        return Some(own);
    }
    let parents = class.rmatch_indices("::").map(|(at, _)| autoload_path(&class[..at]));
    let main = code.below(MAIN_MANIFESTS).map(|(path, _)| path.to_owned());
    let mentions = |path: &String| {
        let text = code.get(path).map(|it| String::from_utf8_lossy(&it.bytes));
        text.is_some_and(|it| it.contains(&format!("class {class}")))
    };
    parents.chain(main).find(mentions)
}

/// Lists every class that has its own manifest.
pub fn class_names(code: &Bundle) -> Vec<String> {
    let name = |path: &str| {
        let (module, file) = path.strip_suffix(".pp")?.split_once("/manifests/")?;
        Some(match file {
            "init" => module.into(),
            file => format!("{module}::{}", file.replace('/', "::")),
        })
    };
    code.iter().filter_map(|(path, _)| name(path)).filter(|it| is_class_name(it)).collect()
}

fn autoload_path(name: &str) -> String {
    let (module, rest) = name.split_once("::").unwrap_or((name, "init"));
    format!("{module}/manifests/{}.pp", rest.replace("::", "/"))
}
