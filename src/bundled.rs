//! The examples and the role library, which are part of the binary.

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::diagnostic::suggest;
use ancor_conductor::source::Library;
use ancor_conductor::{Error, Result};
use include_dir::{Dir, include_dir};

static EXAMPLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/arml-examples");
static LIBRARY: Dir = include_dir!("$CARGO_MANIFEST_DIR/role-implementations");

pub fn library() -> Library {
    Library(bundle(&LIBRARY))
}

/// An example's spec, and copies of the implementations that it uses. Beside the spec, they are used
/// in place of the library's.
pub fn example(name: &str) -> Result<Bundle> {
    let (examples, library) = (bundle(&EXAMPLES), library());
    let path = format!("{name}.yaml");
    let Some(spec) = examples.get(&path) else {
        let known = examples.iter().filter_map(|(path, _)| path.strip_suffix(".yaml"));
        return Err(Error::NotFound {
            kind: "example",
            name: name.into(),
            help: suggest(name, known),
        });
    };
    let scripts = library.scripts(name).inside(name);
    let mut files = if scripts.is_empty() { library.modules().inside("modules") } else { scripts };
    files.insert(path, spec.clone());
    Ok(files)
}

fn bundle(root: &Dir) -> Bundle {
    let mut bundle = Bundle::default();
    let mut folders = vec![root];
    while let Some(folder) = folders.pop() {
        folders.extend(folder.dirs().filter(|it| !it.path().ends_with("__pycache__")));
        for file in folder.files() {
            // Modes are not embedded.
            let executable = file.contents().starts_with(b"#!");
            bundle.insert(
                file.path().to_string_lossy(),
                File { executable, ..File::new(file.contents()) },
            );
        }
    }
    bundle
}
