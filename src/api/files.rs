//! How specs and their files are sent as JSON.

use std::collections::BTreeMap;

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::diagnostic::Source;
use ancor_conductor::Result;
use ancor_conductor::source::SpecFile;
use ancor_sites::files;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use super::error::ApiError;

/// Bytes, encoded in base64.
#[derive(ToSchema)]
#[schema(value_type = String, format = Byte)]
pub struct Bytes(pub Vec<u8>);

/// Files, keyed by relative path.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Files(BTreeMap<String, PostedFile>);

#[derive(Serialize, Deserialize, ToSchema)]
struct PostedFile {
    #[serde(flatten)]
    content: Content,
    #[serde(default)]
    executable: bool,
    /// Whether only its owner may read it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    private: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Content {
    Text(String),
    Base64(Bytes),
    /// A symbolic link. The value is its target, a relative path within the folder.
    Link(String),
}

/// A spec, with the folders that it refers to.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PostedSpec {
    /// The text of the spec, in ARML.
    #[schema(
        example = "roles: { mail: { external: { members: [{ certname: mx1, address: 192.0.2.25 }] } } }"
    )]
    pub text: String,
    /// The file name to use in diagnostics. Default: `spec.yaml`.
    pub name: Option<String>,
    /// The folders, keyed by each `files` path in the spec, and by `modules` for Puppet's modules.
    /// An `env_file` is a folder of that name with one file, `env`. Each value of `mounts` is a
    /// folder named `mounts:VALUE`, in which the file or the folder has the name `mounted`.
    #[serde(default)]
    pub folders: BTreeMap<String, Files>,
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decoded = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        decoded.map(Self).map_err(|error| serde::de::Error::custom(format!("not base64: {error}")))
    }
}

impl From<&Bundle> for Files {
    fn from(bundle: &Bundle) -> Self {
        let file = |(path, File { bytes, executable, private, is_link }): (&str, &File)| {
            let content = match str::from_utf8(bytes) {
                Ok(target) if *is_link => Content::Link(target.into()),
                Ok(text) => Content::Text(text.into()),
                Err(_) => Content::Base64(Bytes(bytes.to_vec())),
            };
            (path.into(), PostedFile { content, executable: *executable, private: *private })
        };
        Self(bundle.iter().map(file).collect())
    }
}

impl From<Files> for Bundle {
    fn from(Files(files): Files) -> Self {
        let file = |(path, PostedFile { content, executable, private })| {
            let bytes = match content {
                Content::Text(text) => text.into_bytes(),
                Content::Base64(Bytes(bytes)) => bytes,
                Content::Link(target) => return (path, File::link(&target)),
            };
            (path, File { bytes: bytes.into(), executable, private, is_link: false })
        };
        files.into_iter().map(file).collect()
    }
}

impl Files {
    /// Rejects paths that would let a server write outside the destination folder.
    pub fn into_checked_bundle(self) -> Result<Bundle> {
        match self.0.keys().find(|path| !files::is_contained_path(path)) {
            Some(path) => Err(ApiError::FileOutsideFolder { path: path.clone() }.into()),
            None => Ok(self.into()),
        }
    }
}

impl PostedSpec {
    pub fn of(file: &SpecFile) -> Result<Self> {
        let folders = file.folders()?;
        let folders = folders.iter().map(|(name, files)| (name.clone(), files.into())).collect();
        let source = file.source();
        Ok(Self { text: source.text().into(), name: Some(source.name().into()), folders })
    }

    pub fn into_file(self) -> Result<SpecFile> {
        let name = self.name.as_deref().unwrap_or("spec.yaml");
        let source = Source::new(name, self.text.trim_start_matches('\u{feff}'));
        let folders = self.folders.into_iter().map(|(name, files)| (name, files.into()));
        SpecFile::posted(source, folders.collect())
    }
}
