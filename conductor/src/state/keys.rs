//! Finds the keys for secrets that this machine has.
//!
//! A key file may have a second key beside it, in a file with the suffix `.new`. A rekey moves one
//! environment after another to that key, and a machine with both files can open all of them.

use std::path::{Path, PathBuf};

use super::{Context, StateError};
use crate::Result;
use crate::config::{Key, KeySource};

pub(super) fn home_file(context: &Context) -> PathBuf {
    context.home.join("secret.key")
}

pub(super) fn with_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub(super) fn next_file(file: &Path) -> PathBuf {
    with_suffix(file, ".new")
}

/// Reads the key that the configuration names. `owner` is for the error.
pub(super) fn configured(context: &Context, owner: &str) -> Result<Key> {
    let own = home_file(context);
    match &context.config.key {
        KeySource::Given(key) => Ok(key.clone()),
        KeySource::File(path) => Key::read(path),
        KeySource::Home if own.exists() => Key::read(&own),
        KeySource::Home => Err(StateError::KeyNotFound { owner: owner.into(), path: own }.into()),
    }
}

/// The file or the variable that the configuration names, for messages.
pub(crate) fn origin(context: &Context) -> String {
    match &context.config.key {
        KeySource::Given(key) => format!("{key:?}"),
        KeySource::File(path) => path.display().to_string(),
        KeySource::Home => home_file(context).display().to_string(),
    }
}

fn next(context: &Context) -> Option<Key> {
    match &context.config.key {
        KeySource::Given(_) => None,
        KeySource::File(path) => Key::read(&next_file(path)).ok(),
        KeySource::Home => Key::read(&next_file(&home_file(context))).ok(),
    }
}

/// Every key that this machine can read.
pub(super) fn all(context: &Context) -> Vec<Key> {
    [next(context), configured(context, "").ok()].into_iter().flatten().collect()
}

/// Returns the key that opens `sealed`. The error is that of the configured key.
pub(super) fn that_opens(context: &Context, owner: &str, sealed: &str) -> Result<Key> {
    // The new file is renamed to the configured one, so this order cannot miss the new key.
    if let Some(key) = next(context).filter(|it| it.open(owner, sealed).is_ok()) {
        return Ok(key);
    }
    let key = configured(context, owner)?;
    key.open(owner, sealed).map(|_| key)
}
