//! Has this machine's Puppet compile many catalogs in one process.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ancor_compiler::bundle::{Bundle, File};
use ancor_sites::files::write_folder;
use ancor_sites::host::find_program;
use ancor_sites::transport::last_lines;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::layout;
use crate::{Error, Result};

/// A secret's stand-in is this text, followed by 32 hexadecimal digits.
pub(crate) const STAND_IN: &str = "ancorsecret";

const APPLICATION: [(&str, &str); 8] = [
    ("puppet/application/ancor_preview.rb", include_str!("preview/application.rb")),
    ("ancor_preview/catalog.rb", include_str!("preview/catalog.rb")),
    ("ancor_preview/custom_facts.rb", include_str!("preview/custom_facts.rb")),
    ("ancor_preview/failure.rb", include_str!("preview/failure.rb")),
    ("ancor_preview/graph.rb", include_str!("preview/graph.rb")),
    ("ancor_preview/validation.rb", include_str!("preview/validation.rb")),
    ("ancor_preview/refreshes.rb", include_str!("preview/refreshes.rb")),
    ("ancor_preview/secrets.rb", include_str!("preview/secrets.rb")),
];

/// Puppet code can read the environment, so it gets only the variables that Ruby and eyaml need.
const PASSED_VARIABLES: [&str; 6] =
    ["PATH", "HOME", "GEM_HOME", "GEM_PATH", "RUBYLIB", "GNUPGHOME"];

/// The Puppet that previews catalogs, or the reason why there is none.
#[derive(Clone, Debug, PartialEq)]
pub enum Puppet {
    At(PathBuf),
    Missing,
    TurnedOff,
    /// Compiling runs the code of whoever sent it, and this caller may not run code here.
    NotAllowed,
}

#[derive(Default)]
pub(crate) struct Request<'a> {
    /// Each version of the code, with the nodes to compile from it.
    pub versions: Vec<(&'a Bundle, Vec<Node>)>,
    /// The eyaml values that need no decrypting, by digest. They have a text only with `reveals`.
    pub secrets: BTreeMap<String, Option<String>>,
    /// Whether catalogs get eyaml's real values instead of stand-ins.
    pub reveals: bool,
    /// The folder to which the path of an eyaml key is relative.
    pub key_folder: PathBuf,
}

#[derive(Serialize)]
pub(crate) struct Node {
    pub data: Value,
    pub facts: Value,
    /// Whether to return the plaintext of the eyaml values that the catalog uses.
    pub decrypts: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Catalog {
    /// If there is an error, only `secrets` and `unencrypted` are set besides.
    pub error: Option<Failure>,
    pub resources: BTreeMap<String, Resource>,
    /// The services for which a refresh is only a reload.
    pub reloaded: BTreeSet<String>,
    pub restarting_commands: BTreeSet<String>,
    /// The facts, types and providers that affect the run in ways that the catalog does not show.
    pub unseen: BTreeSet<String>,
    pub data_files: BTreeSet<String>,
    /// The eyaml values in use, by digest. Those that were just decrypted have their plaintext.
    pub secrets: BTreeMap<String, Option<String>>,
    /// The secrets in use that have no stand-in: `Sensitive` values, and those in an eyaml file
    /// that are not encrypted.
    pub unencrypted: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Resource {
    /// A value that cannot be shown is an object with a `$label` and a `$digest`.
    pub attributes: BTreeMap<String, Value>,
    pub refreshes: Vec<String>,
    /// Whether any of `refreshes` interrupts a service.
    pub restarts: bool,
    pub file: Option<String>,
    pub line: Option<usize>,
}

#[derive(Deserialize)]
pub(crate) struct Failure {
    pub message: String,
    /// A path in the bundle, or else an absolute path.
    pub file: Option<String>,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub is_syntax: bool,
    /// The module of a class, type or function that was not found.
    pub missing_module: Option<String>,
    /// A fact whose absence may have caused the error.
    pub absent_fact: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{} could not preview the catalogs. It must be Puppet 7 or later. To continue without a \
     preview, set ANCOR_PUPPET=off. It printed:\n{output}", .program.display()
)]
struct PreviewError {
    program: PathBuf,
    output: String,
}

impl Puppet {
    /// `ANCOR_PUPPET` can name the program, or be `off`.
    pub fn find() -> Self {
        match std::env::var_os("ANCOR_PUPPET").filter(|it| !it.is_empty()) {
            Some(value) if value == "off" => Self::TurnedOff,
            Some(program) => Self::At(program.into()),
            None => {
                let mut usual = ["puppet", "/opt/puppetlabs/bin/puppet"].into_iter();
                usual.find_map(find_program).map_or(Self::Missing, Self::At)
            }
        }
    }

    pub fn allowed_if(self, is_allowed: bool) -> Self {
        if is_allowed || self == Self::TurnedOff { self } else { Self::NotAllowed }
    }
}

/// Returns the catalogs in the order of the request's versions and nodes.
pub(crate) fn compile(program: &Path, request: &Request) -> Result<Vec<Vec<Catalog>>> {
    let scratch = tempfile::Builder::new().prefix("ancor-preview-").tempdir();
    let scratch = scratch.map_err(Error::io("create a folder in", std::env::temp_dir()))?;
    let root = scratch.path().canonicalize().map_err(Error::io("find", scratch.path()))?;
    let application = APPLICATION.map(|(path, text)| (path, File::new(text)));
    write_folder(&root.join("own/ancor_preview/lib"), &Bundle::from_iter(application))?;
    let mut versions = Vec::new();
    for (nth, (code, nodes)) in request.versions.iter().enumerate() {
        let folder = root.join(format!("version-{nth}"));
        write_folder(&folder, &layout::complete(code))?;
        versions.push(json!({ "folder": folder, "nodes": nodes }));
    }
    let key_folder = std::path::absolute(&request.key_folder).ok().filter(|it| it.is_dir());
    let input = json!({
        "versions": versions, "secrets": request.secrets, "reveals": request.reveals,
        "stand_in": STAND_IN, "key_folder": key_folder.unwrap_or(root.clone()),
    });

    let mut command = Command::new(program);
    command.args(["ancor_preview", "--color=false", "--certname=preview"]);
    command.arg("--modulepath").arg(root.join("own"));
    for setting in ["confdir", "codedir", "vardir", "logdir", "rundir", "publicdir"] {
        command.arg(format!("--{setting}")).arg(root.join(setting));
    }
    let passed = PASSED_VARIABLES.iter().filter_map(|it| Some((it, std::env::var_os(it)?)));
    command.env_clear().envs(passed).env("LC_ALL", "C.UTF-8");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(Error::io("run", program))?;
    // Puppet reads all of its input first. If it exits before that, its output says why.
    let _ = child.stdin.take().map(|mut it| it.write_all(input.to_string().as_bytes()));
    let output = child.wait_with_output().map_err(Error::io("run", program))?;
    let catalogs = serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success());
    let failed = || PreviewError { program: program.into(), output: last_lines(&output.stderr) };
    catalogs.ok_or_else(|| Error::Site(failed().into()))
}
