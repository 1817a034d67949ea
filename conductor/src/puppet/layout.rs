//! Turns a role's bundle into the folders from which Puppet compiles.
//!
//! ```text
//! modules/                    every module, and `ancor_instance`
//! hiera/hiera.yaml            Hiera's global layer, with ancor's data
//! environments/production/    the main manifests, hiera.yaml and the data
//! environments/secrets.json   the eyaml values that the role uses
//! ```

use std::collections::BTreeMap;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit::json_file;
use ancor_compiler::puppet::{ENVIRONMENT, MAIN_MANIFESTS};
use serde_json::json;

use super::environment::{hierarchy, text};
use super::hierarchy::Identity;

const PRODUCTION: &str = "environments/production";

const OWN_MODULE: [(&str, &str); 3] = [
    ("functions/ancor_instance/data.rb", include_str!("module/data.rb")),
    ("functions/ancor_instance/eyaml.rb", include_str!("module/eyaml.rb")),
    ("indirector/node/ancor_instance.rb", include_str!("module/node.rb")),
];

/// Takes the place of a data file that an instance may not have. If the instance's hierarchy leads
/// to that file after all, the run fails with this name and does not continue without the data.
const WITHHELD: &str =
    r#"{ "lookup_options": "%{ancor_withheld_a_data_file_of_another_role_or_node('')}" }"#;

/// The layout with all of the environment's data.
pub(crate) fn complete(code: &Bundle) -> Bundle {
    let mut files = Bundle::default();
    if code.below(MAIN_MANIFESTS).next().is_none() {
        files.insert(format!("{PRODUCTION}/manifests/site.pp"), File::new(""));
    }
    for (path, file) in code.iter() {
        let is_hierarchy = path.split_once('/').is_some_and(|it| it.1 == "hiera.yaml");
        let file = if is_hierarchy { with_own_backends(file) } else { file.clone() };
        match path.strip_prefix(ENVIRONMENT) {
            Some(rest) => {
                files.insert(format!("{PRODUCTION}{rest}"), File { private: true, ..file })
            }
            None => files.insert(format!("modules/{path}"), file),
        }
    }
    for (path, text) in OWN_MODULE {
        files.insert(format!("modules/ancor_instance/lib/puppet/{path}"), File::new(text));
    }
    let level = match hierarchy(code).has_level_for_ancor() {
        true => "",
        false => {
            "{ name: ancor, lookup_key: 'ancor_instance::data', options: { is_global: true } }"
        }
    };
    files.insert("hiera/hiera.yaml", File::new(format!("version: 5\nhierarchy: [{level}]\n")));
    let settings = File::new("modulepath = ../../modules:$basemodulepath\n");
    files.insert(format!("{PRODUCTION}/environment.conf"), settings);
    files
}

/// The layout for one instance. `secrets` has the plaintext for each digest of a ciphertext.
pub(crate) fn for_instance(
    code: &Bundle,
    identity: &Identity,
    secrets: &BTreeMap<&String, String>,
) -> Bundle {
    let (mut files, hierarchy) = (complete(code), hierarchy(code));
    let (reachable, meant) = (hierarchy.reachable(), hierarchy.meant_for(identity));
    for (path, _) in code.folder(ENVIRONMENT).iter() {
        if path != "hiera.yaml" && reachable.contains(path) && !meant(path) {
            files.insert(format!("{PRODUCTION}/{path}"), File::new(WITHHELD));
        }
    }
    files.insert("environments/secrets.json", File { private: true, ..json_file(&json!(secrets)) });
    files
}

/// An instance has no eyaml key, and no token for ancor's server.
fn with_own_backends(hierarchy: &File) -> File {
    let text = text(hierarchy).replace("eyaml_lookup_key", "ancor_instance::eyaml");
    File::new(text.replace("ancor::hiera", "ancor_instance::data"))
}
