//! Lists an environment's secrets and certificates, with when each was issued and is due.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_compiler::credentials::{Rotation, Secrets};
use ancor_compiler::name::{Digest, RoleName};
use ancor_compiler::secret;
use ancor_compiler::yaml::duration;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Environment, Revision};

/// The prefix of the keys, among an environment's secrets, that hold a certificate authority.
pub(crate) const AUTHORITY: &str = "@authority#";

/// When a secret, an authority or a role's certificates were issued.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Issued {
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
}

/// A secret or a certificate, without its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Credential {
    /// The name that `secret rotate` takes: `ROLE.CHANNEL.NAME`, a parameter's name,
    /// `ROLE.certificate`, or `@ca`.
    pub name: String,
    pub kind: CredentialKind,
    /// The roles whose instances have it.
    pub holders: BTreeSet<RoleName>,
    /// Null for a secret that ancor 0.1.0 stored.
    pub created_at: Option<Timestamp>,
    /// When it is next replaced. Null if only a user replaces it.
    pub due_at: Option<Timestamp>,
    /// When a certificate stops being valid. An instance that joined later has a later date.
    pub expires_at: Option<Timestamp>,
    /// Whether an unfinished change is replacing it.
    pub is_rotating: bool,
    /// What to ask of the compiler in order to replace it. Empty for a parameter.
    #[serde(skip)]
    pub(crate) rotation: Rotation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CredentialKind {
    Secret,
    Parameter,
    Certificate,
    Authority,
}

/// Identifies an encrypted text in the keys of [`Issued`] records and of marks. It survives a rename.
pub(crate) fn key_of_sealed(sealed: &str) -> String {
    Digest::of_parts([sealed]).to_string()
}

pub(crate) fn key_of_certificates(serial: u64) -> String {
    format!("certificates#{serial}")
}

pub(crate) fn authority_reference(number: u64) -> String {
    format!("{AUTHORITY}{number}")
}

impl Issued {
    pub(crate) fn lifetime(self) -> Option<Duration> {
        Some(self.expires_at?.duration_since(self.at).unsigned_abs())
    }

    /// A certificate is renewed halfway through its life, which leaves time to notice a problem.
    pub(crate) fn renewal(self) -> Option<Timestamp> {
        self.at.checked_add(self.lifetime()? / 2).ok()
    }
}

impl Credential {
    fn new(name: String, kind: CredentialKind, issued: Option<Issued>) -> Self {
        Self {
            name,
            kind,
            holders: BTreeSet::new(),
            created_at: issued.map(|it| it.at),
            due_at: issued.and_then(Issued::renewal),
            expires_at: issued.and_then(|it| it.expires_at),
            is_rotating: false,
            rotation: Rotation::default(),
        }
    }

    pub fn is_due(&self, now: Timestamp) -> bool {
        self.due_at.is_some_and(|it| it <= now)
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|it| it <= now)
    }

    /// Says what to do, if the time to replace this has come.
    pub fn warning(&self, now: Timestamp) -> Option<String> {
        let name = &self.name;
        let state = match self.expires_at {
            _ if !self.is_due(now) => return None,
            Some(at) if at <= now => format!("expired at {at:.0}"),
            Some(at) => {
                format!("expires in {}", duration::text(at.duration_since(now).unsigned_abs()))
            }
            None => "is due for rotation".into(),
        };
        let command = match self.kind {
            _ if self.is_rotating => "environment commit".into(),
            CredentialKind::Certificate => "environment commit".into(),
            CredentialKind::Authority => "secret rotate --ca".into(),
            _ => format!("secret rotate {name}"),
        };
        Some(format!("`{name}` {state}; run `ancor {command}`"))
    }
}

impl Environment {
    /// The credentials of the latest change.
    pub fn credentials(&self) -> Vec<Credential> {
        let Some(latest) = self.latest() else { return Vec::new() };
        let mut all = self.channel_secrets(latest);
        all.extend(self.secret_parameters(latest));
        all.extend(self.certificates(latest));
        all
    }

    /// The roles whose certificates, as the latest change left them, have reached a deadline.
    pub(crate) fn roles_with_certificates_past(
        &self,
        deadline: fn(Issued) -> Option<Timestamp>,
        now: Timestamp,
    ) -> BTreeSet<RoleName> {
        let roles = self.latest().into_iter().flat_map(|it| &it.target.blueprint.roles);
        let due = roles.filter(|(_, role)| {
            let issued =
                role.role_config.tls.as_ref().and_then(|it| self.issued_certificates(it.serial));
            issued.and_then(deadline).is_some_and(|it| it <= now)
        });
        due.map(|it| it.0.clone()).collect()
    }

    pub(crate) fn issued_certificates(&self, serial: u64) -> Option<Issued> {
        self.issued.get(&key_of_certificates(serial)).copied()
    }

    fn issued_secret(&self, reference: &str) -> Option<Issued> {
        let sealed = self.secrets.get(reference).map_or(reference, String::as_str);
        self.issued.get(&key_of_sealed(sealed)).copied()
    }

    fn channel_secrets(&self, latest: &Revision) -> Vec<Credential> {
        let mut found: BTreeMap<String, Credential> = BTreeMap::new();
        let committed = self.committed.as_ref().map(|it| &it.target.blueprint);
        for (holder, role) in &latest.target.blueprint.roles {
            let observed = role.observes.iter().flat_map(|(exporter, channels)| {
                let blueprint = &latest.target.blueprint;
                channels.iter().filter_map(move |it| {
                    Some((exporter, it, blueprint.own_secrets(exporter, it)?))
                })
            });
            for (exporter, channel, secrets) in role.role_config.all_secrets().chain(observed) {
                for name in &secrets.names {
                    let (owner, reference) =
                        (&secrets.owner, Secrets::reference(&secrets.owner, channel, name));
                    let before = committed.and_then(|it| it.own_secrets(owner, channel));
                    let it = found.entry(reference.clone()).or_insert_with(|| Credential {
                        is_rotating: before
                            .is_some_and(|it| it.version_of(name) != secrets.version_of(name)),
                        rotation: Rotation {
                            secrets: [reference.clone()].into(),
                            ..Rotation::default()
                        },
                        ..Credential::new(
                            format!("{owner}.{channel}.{name}"),
                            CredentialKind::Secret,
                            self.issued_secret(&reference),
                        )
                    });
                    it.holders.insert(holder.clone());
                    // A replica shares its master's secret, and the shorter period applies.
                    let period = role.rotate_every.get(channel).filter(|_| exporter == holder);
                    let due = period.and_then(|periods| periods.get(name)).map(|&period| {
                        it.created_at.and_then(|at| at.checked_add(period).ok()).unwrap_or_default()
                    });
                    it.due_at = it.due_at.into_iter().chain(due).min();
                }
            }
        }
        found.into_values().collect()
    }

    fn secret_parameters(&self, latest: &Revision) -> Vec<Credential> {
        let values = latest.spec_source.iter().flat_map(|it| &it.values);
        let committed = self.committed.as_ref().and_then(|it| it.spec_source.as_ref());
        let describe = |(name, value): (&String, _)| {
            let reference = secret::reference(value)?;
            let roles = latest.target.blueprint.roles.iter();
            let holders =
                roles.filter(|it| it.1.role_config.secret_parameters().any(|it| it == reference));
            Some(Credential {
                holders: holders.map(|it| it.0.clone()).collect(),
                is_rotating: committed
                    .and_then(|it| it.values.get(name))
                    .is_some_and(|it| it != value),
                ..Credential::new(
                    name.clone(),
                    CredentialKind::Parameter,
                    self.issued_secret(reference),
                )
            })
        };
        values.filter_map(describe).collect()
    }

    fn certificates(&self, latest: &Revision) -> Vec<Credential> {
        let blueprint = &latest.target.blueprint;
        let Some(authority) = blueprint.authority() else { return Vec::new() };
        let (mut all, members) = (Vec::new(), self.model.by_role());
        for (name, role) in &blueprint.roles {
            let Some(wanted) = &role.role_config.tls else { continue };
            let serving = members.get(name).into_iter().flatten().filter(|it| it.is_in_service());
            let configs = serving.flat_map(|it| it.configs_in_use());
            let in_use =
                configs.filter_map(|it| self.model.role_configs[&it.role_config].tls.as_ref());
            let oldest = in_use.map(|it| it.serial).min().unwrap_or(wanted.serial);
            let issued = self.issued_certificates(oldest);
            all.push(Credential {
                holders: [name.clone()].into(),
                is_rotating: self.active.is_some() && oldest != wanted.serial,
                rotation: Rotation { certificates: [name.clone()].into(), ..Rotation::default() },
                ..Credential::new(
                    format!("{name}.certificate"),
                    CredentialKind::Certificate,
                    issued,
                )
            });
        }
        let committed = self.committed.as_ref().and_then(|it| it.target.blueprint.authority());
        let issued = self.issued_secret(&authority_reference(authority));
        all.push(Credential {
            holders: all.iter().flat_map(|it| it.holders.clone()).collect(),
            is_rotating: committed.is_some_and(|it| it != authority),
            rotation: Rotation { authority: true, ..Rotation::default() },
            ..Credential::new("@ca".into(), CredentialKind::Authority, issued)
        });
        all
    }
}
