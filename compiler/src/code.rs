//! The Puppet or Ansible code of a role, which changes in place and never replaces an instance.
//!
//! A build names the newest files. A role's configuration names a *revision* of those files, and a
//! new revision reconfigures the role's members as new data does. The conductor starts a revision
//! only if an edit has an effect on the role, so many sets of files can share one revision.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::name::Digest;

/// `None` is the revision with which the role was first deployed.
pub type CodeRevision = Option<Digest>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Code {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: CodeRevision,
    /// The revisions whose difference from this one is known to restart no service.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub no_restart_from: BTreeSet<CodeRevision>,
    /// The role's environment on its Puppet master, if it is not the site's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub puppet_environment: Option<String>,
    /// The eyaml values that the role's catalog uses. A key is the SHA-256 of a ciphertext, and its
    /// value is the reference of the secret.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, String>,
}

/// What compiling a role's catalog has shown. A change of it reconfigures no instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CatalogTraits {
    /// Whether the catalog restarts a service when an imported member changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restarts_for_members: bool,
    /// Whether the catalog restarts a service when a secret of one of the role's channels changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restarts_for_secrets: bool,
    /// Whether the catalog restarts a service when the instance's certificate or authorities change.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restarts_for_certificates: bool,
    /// The files of the Puppet environment's Hiera data that the catalog reads.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub data_files: BTreeSet<String>,
    /// The services, such as `Service[haproxy]`, for which a refresh is only a reload.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reloaded: BTreeSet<String>,
    /// The `Exec` resources whose commands restart a service.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub restarting_commands: BTreeSet<String>,
}

impl Code {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a member must be withdrawn and drained before it changes to `new`.
    pub fn needs_restart_for(&self, new: &Code) -> bool {
        let is_harmless = self.revision == new.revision
            || new.no_restart_from.contains(&self.revision)
            || self.no_restart_from.contains(&new.revision);
        !is_harmless || self.puppet_environment != new.puppet_environment
    }
}

impl CatalogTraits {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}
