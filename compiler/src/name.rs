//! Names and ids, each its own type so that one cannot stand in for another.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

macro_rules! text_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

text_type!(
    /// A role's key in the spec.
    RoleName
);
text_type!(
    /// A channel's key among its role's exports.
    ChannelName
);
text_type!(
    /// An instance's identity, which outlasts any change of its role.
    InstanceId
);
text_type!(
    /// A site's key in `ancor.yaml`.
    SiteName
);
text_type!(
    /// Identifies content: 128 bits of its SHA-256, in hex.
    Digest
);

impl RoleName {
    /// What the names of this role's instances start with.
    pub fn host_prefix(&self) -> String {
        self.0.to_ascii_lowercase().replace('_', "-")
    }
}

impl ChannelName {
    /// The variable that gives hooks this channel's port.
    pub fn port_variable(&self) -> String {
        format!("ANCOR_PORT_{}", self.0.to_ascii_uppercase().replace('-', "_"))
    }
}

impl Digest {
    /// The digest of a sequence of parts. Moving a boundary between parts changes it.
    pub fn of_parts<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> Self {
        Self(format!("{:032x}", hash(parts)).into())
    }

    /// The digest of a value's JSON.
    pub(crate) fn of(value: &impl Serialize) -> Self {
        Self::of_parts([serde_json::to_vec(value).expect("model types have only text keys")])
    }
}

pub(crate) fn hash<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> u128 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().iter().take(16).fold(0, |sum, &byte| sum << 8 | u128::from(byte))
}
