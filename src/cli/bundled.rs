//! The examples, the role library and the Puppet module, which are part of the binary.

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::diagnostic::{Source, suggest};
use ancor_compiler::{ansible, arml};
use ancor_conductor::source::Library;
use ancor_conductor::{Error, Result};
use include_dir::{Dir, include_dir};

static EXAMPLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/arml-examples");
static LIBRARY: Dir = include_dir!("$CARGO_MANIFEST_DIR/role-implementations");
static MODULE: Dir = include_dir!("$CARGO_MANIFEST_DIR/puppet-module");
static COMPOSE_APPLICATION: Dir = include_dir!("$CARGO_MANIFEST_DIR/compose-example");

/// The name under which `init` offers a Compose application to import.
pub const COMPOSE: &str = "compose";
/// The name under which `init` offers the module for a Puppet master.
pub const PUPPET_MODULE: &str = "puppet-module";

pub fn library() -> Library {
    Library(bundle(&LIBRARY))
}

pub fn examples() -> Vec<Source> {
    let source =
        |(path, file): (&str, &File)| Source::new(path, String::from_utf8_lossy(&file.bytes));
    bundle(&EXAMPLES).iter().map(source).collect()
}

/// Returns an example's spec with copies of its implementations, which override the library's.
pub fn example(name: &str) -> Result<Bundle> {
    if name == PUPPET_MODULE {
        return Ok(bundle(&MODULE));
    } else if name == COMPOSE {
        return Ok(bundle(&COMPOSE_APPLICATION));
    }
    let (examples, library) = (bundle(&EXAMPLES), library());
    let path = format!("{name}.yaml");
    let Some(spec) = examples.get(&path) else {
        let known = examples.iter().filter_map(|(path, _)| path.strip_suffix(".yaml"));
        let help = suggest(name, known.chain([COMPOSE, PUPPET_MODULE]));
        return Err(Error::NotFound { kind: "example", name: name.into(), help });
    };
    let mut files = library.scripts(name).inside(name);
    let source = Source::new(&path, String::from_utf8_lossy(&spec.bytes));
    if source.text().contains("role::") {
        files.overlay(library.modules().inside("modules"));
    }
    for playbook in arml::paths_under(&source, "playbook") {
        files.overlay(library.playbook(&playbook).inside(ansible::split(&playbook).0));
    }
    files.insert(path, spec.clone());
    Ok(files)
}

fn bundle(root: &Dir) -> Bundle {
    let mut bundle = Bundle::default();
    let mut folders = vec![root];
    while let Some(folder) = folders.pop() {
        folders.extend(folder.dirs().filter(|it| !it.path().ends_with("__pycache__")));
        for file in folder.files() {
            // File modes are not embedded, so a script is recognised by its first line.
            let executable = file.contents().starts_with(b"#!");
            let embedded = File { executable, ..File::new(file.contents()) };
            bundle.insert(file.path().to_string_lossy(), embedded);
        }
    }
    bundle
}
