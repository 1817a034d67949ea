//! Reads the files in which the `docker` command keeps its settings.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::error::{Result, SharedError};
use crate::host::variable;

pub(crate) fn config_folder() -> PathBuf {
    let usual = || std::env::home_dir().unwrap_or_default().join(".docker");
    variable("DOCKER_CONFIG").map_or_else(usual, PathBuf::from)
}

/// Like the `docker` command, this treats a missing, empty or unreadable file as no settings.
pub(crate) fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).unwrap_or_default();
    if bytes.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(&bytes)
        .map_err(|error| SharedError::InvalidJson { path: path.into(), line: error.line() }.into())
}
