//! Sealing secrets for the store, and opening them for the instances that are to have them.
//!
//! A marker refers either to a channel's secret, which the environment keeps sealed, or to a sealed
//! text itself. Sealing is AES-256-GCM-SIV with a fixed nonce, so that an unchanged parameter gives
//! an unchanged marker and reconfigures nobody. That shows which secrets are equal, and nothing else.
//! A value from someone who may not read secrets gets a random nonce, or they could test guesses that way.

use std::collections::BTreeMap;
use std::sync::Arc;

use ancor_compiler::secret;
use serde_json::Value;

use super::error::StateError;
use crate::Result;
use crate::config::{Key, SEALED};

/// One environment's secrets. Without a key, it opens none.
#[derive(Clone, Default)]
pub struct Vault {
    pub(crate) key: Option<Key>,
    pub(crate) environment: String,
    /// Sealed texts, by reference.
    pub(crate) channels: Arc<BTreeMap<String, String>>,
}

pub(crate) fn is_sealed(reference: &str) -> bool {
    reference.starts_with(SEALED)
}

impl Vault {
    fn key(&self) -> Result<&Key> {
        let locked = || StateError::VaultLocked { environment: self.environment.clone() };
        Ok(self.key.as_ref().ok_or_else(locked)?)
    }

    /// What is sealed for one environment does not open in another.
    pub(crate) fn seal(&self, text: &str) -> Result<String> {
        self.seal_with(text, "")
    }

    /// Equal texts are sealed alike only with the same `salt`, which must have no colon.
    pub(crate) fn seal_with(&self, text: &str, salt: &str) -> Result<String> {
        self.key()?.seal(&self.environment, text, salt)
    }

    pub(crate) fn open(&self, reference: &str) -> Result<String> {
        let sealed = match self.channels.get(reference) {
            Some(sealed) => sealed,
            None if is_sealed(reference) => reference,
            None => Err(StateError::SecretNotGenerated { reference: reference.into() })?,
        };
        self.key()?.open(&self.environment, sealed)
    }

    /// An instance's data with its secrets as text, and in `ancor.secret_paths` where they are.
    pub fn reveal(&self, mut data: Value) -> Result<Value> {
        let paths = secret::replace(&mut data, &mut |reference| self.open(reference))?;
        if !paths.is_empty() {
            data["ancor"]["secret_paths"] = paths.into();
        }
        Ok(data)
    }
}
