//! Encrypts (seals) secrets for the store, and decrypts (opens) them for instances.
//!
//! A marker refers to a channel's secret, which the environment stores, or holds a sealed text. The
//! cipher is AES-256-GCM-SIV with a fixed nonce, so an unchanged parameter gives an unchanged
//! marker and reconfigures no instance. This reveals only which secrets are equal. A value from a
//! user who may not read secrets gets a random nonce, so that the user cannot test guesses.

use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::secret;
use serde_json::Value;

use super::StateError;
use crate::Result;
use crate::config::{Key, SEALED};

#[derive(Clone, Default)]
pub struct Vault {
    pub(crate) key: Option<Key>,
    pub(crate) environment: String,
    /// Sealed texts, by reference.
    pub(crate) channels: Arc<BTreeMap<String, String>>,
}

impl Vault {
    fn key(&self) -> Result<&Key> {
        let locked = || StateError::VaultLocked { environment: self.environment.clone() };
        Ok(self.key.as_ref().ok_or_else(locked)?)
    }

    /// A text that is sealed for one environment cannot be opened in another.
    pub(crate) fn seal(&self, text: &str) -> Result<String> {
        self.seal_with(text, "")
    }

    /// Equal texts give equal results only with the same `salt`, which must not contain a colon.
    pub(crate) fn seal_with(&self, text: &str, salt: &str) -> Result<String> {
        self.key()?.seal(&self.environment, text, salt)
    }

    pub(crate) fn open(&self, reference: &str) -> Result<String> {
        // Only an unfinished rotation stores values by version. Otherwise there is one value.
        let (plain, version) = reference.split_once('#').unwrap_or((reference, "0"));
        let sealed =
            match self.channels.get(&format!("{plain}#{version}")).or(self.channels.get(plain)) {
                Some(sealed) => sealed,
                None if reference.starts_with(SEALED) => reference,
                None => Err(StateError::SecretNotGenerated { reference: reference.into() })?,
            };
        self.key()?.open(&self.environment, sealed)
    }

    /// Replaces every marker in `value` with its secret.
    pub(crate) fn open_all(&self, mut value: Value) -> Result<Value> {
        secret::replace(&mut value, &mut |reference| self.open(reference))?;
        Ok(value)
    }

    /// Decrypts the secrets in an instance's data, and lists their paths in `ancor.secret_paths`.
    pub fn reveal(&self, mut data: Value) -> Result<Value> {
        let paths = secret::replace(&mut data, &mut |reference| self.open(reference))?;
        if !paths.is_empty() {
            data["ancor"]["secret_paths"] = paths.into();
        }
        Ok(data)
    }
}
