//! Names and ids. Each has its own type, so that they cannot be mixed up.
//!
//! Planning copies and compares millions of these, so names are stored inline and ids are shared.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use smol_str::SmolStr;
use utoipa::ToSchema;

macro_rules! text_type {
    ($(#[$doc:meta])* $name:ident($text:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, ToSchema)]
        #[serde(transparent)]
        #[schema(value_type = String)]
        pub struct $name($text);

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
    RoleName(SmolStr)
);
text_type!(
    /// A channel's key in its role's `exports`.
    ChannelName(SmolStr)
);
text_type!(
    /// An instance's id, which stays the same if its role is renamed.
    InstanceId(Arc<str>)
);
text_type!(
    /// A volume's name in its environment. Do not parse it: its role and index can change.
    VolumeId(Arc<str>)
);
text_type!(
    /// A site's key in `ancor.yaml`.
    SiteName(SmolStr)
);
text_type!(
    /// A content hash: the first 128 bits of a SHA-256, in hex.
    Digest(Arc<str>)
);

impl RoleName {
    /// The prefix of the host names of this role's instances.
    pub fn host_prefix(&self) -> String {
        self.as_str().to_ascii_lowercase().replace('_', "-")
    }
}

impl SiteName {
    /// The pseudo-site of the members of `external` roles. It has no provider and no network.
    pub const EXTERNAL: &str = "external";

    pub fn is_external(&self) -> bool {
        self.as_str() == Self::EXTERNAL
    }
}

impl ChannelName {
    /// The environment variable in which hooks receive this channel's port.
    pub fn port_variable(&self) -> String {
        format!("ANCOR_PORT_{}", self.as_str().to_ascii_uppercase().replace('-', "_"))
    }
}

impl Digest {
    /// Hashes a sequence of parts. The boundaries count, so `["ab", "c"]` and `["a", "bc"]` differ.
    pub fn of_parts<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> Self {
        Self(format!("{:032x}", hash(parts)).into())
    }

    /// Hashes a value's JSON, so the names and the order of its fields affect the result.
    pub fn of(value: &impl Serialize) -> Self {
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
