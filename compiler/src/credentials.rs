//! The secrets and certificates in a role's configuration: which ones its instances present, and
//! which ones they accept. Only versions and references appear here, never a value.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::name::{ChannelName, RoleName};

/// The secrets of one channel, as its exporter or one of its importers has them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Secrets {
    /// The exporting role or, for a replica, its master, since a replica can become the master.
    pub owner: RoleName,
    pub names: BTreeSet<String>,
    /// For each of `names` that has been rotated, the revision that did so.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, u64>,
    /// The reference of each secret parameter that both sides of the channel have. They are listed
    /// only if the exporter `accepts_several_secrets`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, String>,
    /// The other values that the exporter accepts during a rotation.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub also_accepted: BTreeMap<String, BTreeSet<Version>>,
}

/// Identifies one value of a secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Version {
    /// The revision that rotated a channel's secret, or 0 for its first value.
    Generated(u64),
    /// The reference of a parameter's value.
    Given(String),
}

/// The certificate of each instance of a role, and the certificates that the instances accept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tls {
    /// The role that the certificate names.
    pub role: RoleName,
    /// The authority that signs the certificate, as the revision that created that authority.
    pub authority: u64,
    /// The other authorities that are trusted during a rotation.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub also_trusted: BTreeSet<u64>,
    /// The revision that last renewed the role's certificates.
    pub serial: u64,
    /// For each export with mutual TLS, the roles that may connect.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub allowed_roles: BTreeMap<ChannelName, BTreeSet<RoleName>>,
    /// Whether the service reads its certificates only when it starts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_read_at_start: bool,
}

/// What a rotation replaces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    /// The references of channel secrets, without a version.
    pub secrets: BTreeSet<String>,
    pub authority: bool,
    /// The roles that get new certificates from the same authority.
    pub certificates: BTreeSet<RoleName>,
}

impl Secrets {
    pub fn new(owner: RoleName, names: BTreeSet<String>) -> Self {
        let (versions, parameters, also_accepted) = Default::default();
        Self { owner, names, versions, parameters, also_accepted }
    }

    /// The name by which a marker refers to the first value of a channel's secret.
    pub fn reference(owner: &RoleName, channel: &ChannelName, name: &str) -> String {
        format!("{owner}/{channel}/{name}")
    }

    /// The name by which a marker refers to one value of a secret.
    pub fn reference_to(&self, channel: &ChannelName, name: &str, version: &Version) -> String {
        let first = || Self::reference(&self.owner, channel, name);
        match version {
            Version::Generated(0) => first(),
            Version::Generated(revision) => format!("{}#{revision}", first()),
            Version::Given(reference) => reference.clone(),
        }
    }

    pub fn version_of(&self, name: &str) -> u64 {
        self.versions.get(name).copied().unwrap_or(0)
    }

    /// Each secret that the instances log in with, by name.
    pub fn presented(&self) -> impl Iterator<Item = (&String, Version)> {
        let generated = self.names.iter().map(|it| (it, Version::Generated(self.version_of(it))));
        generated.chain(self.parameters.iter().map(|(name, it)| (name, Version::Given(it.clone()))))
    }

    /// Every value that an exporter accepts, by name.
    pub fn accepted(&self) -> BTreeMap<&String, BTreeSet<Version>> {
        let mut accepted: BTreeMap<_, _> =
            self.also_accepted.iter().map(|(name, it)| (name, it.clone())).collect();
        for (name, version) in self.presented() {
            accepted.entry(name).or_default().insert(version);
        }
        accepted
    }

    /// Returns a secret of `importer` that this exporter has too, but with other values.
    pub fn refuses<'a>(&self, importer: &'a Secrets) -> Option<&'a String> {
        let accepted = self.accepted();
        let is_refused = |(name, version): &(&String, Version)| {
            let has_it = match version {
                Version::Generated(_) => self.names.contains(*name),
                Version::Given(_) => self.parameters.contains_key(*name),
            };
            has_it && !accepted[name].contains(version)
        };
        importer.presented().find(is_refused).map(|it| it.0)
    }

    /// Makes the instances present this value.
    pub(crate) fn present(&mut self, name: &str, version: &Version) {
        match version {
            Version::Generated(0) => drop(self.versions.remove(name)),
            Version::Generated(revision) => drop(self.versions.insert(name.into(), *revision)),
            Version::Given(it) => drop(self.parameters.insert(name.into(), it.clone())),
        }
    }
}

impl Version {
    pub fn reference(&self) -> Option<&str> {
        match self {
            Version::Generated(_) => None,
            Version::Given(reference) => Some(reference),
        }
    }
}

impl Tls {
    pub fn trusted(&self) -> BTreeSet<u64> {
        self.also_trusted.iter().copied().chain([self.authority]).collect()
    }

    /// Whether the two give an instance the same certificate and the same authorities.
    pub(crate) fn has_files_of(&self, other: &Tls) -> bool {
        (&self.role, self.authority, self.serial) == (&other.role, other.authority, other.serial)
            && self.also_trusted == other.also_trusted
    }
}
