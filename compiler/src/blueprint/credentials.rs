//! Finds and edits the secrets and certificates in a blueprint and in its roles' configurations.

use std::collections::BTreeMap;

use super::{Blueprint, Build, RoleConfig};
use crate::credentials::Secrets;
use crate::name::{ChannelName, RoleName};
use crate::requirement::Variable;

impl Blueprint {
    /// The secrets of one of a role's exports.
    pub fn own_secrets(&self, role: &RoleName, channel: &ChannelName) -> Option<&Secrets> {
        self.roles.get(role)?.role_config.secrets_of(role, channel)
    }

    /// The authority that signs every role's certificates, if any role has them.
    pub fn authority(&self) -> Option<u64> {
        self.roles.values().find_map(|it| Some(it.role_config.tls.as_ref()?.authority))
    }

    /// The blueprint as its spec describes it, without the effects of any rotation or renewal.
    pub fn without_versions(&self) -> Blueprint {
        let mut blueprint = self.clone();
        for (name, role) in
            blueprint.roles.iter_mut().filter(|it| it.1.role_config.has_credentials())
        {
            role.role_config = role.role_config.without_versions(name).into();
        }
        blueprint
    }
}

impl Build {
    /// Whether both builds export the channel, and only one of them with TLS.
    pub(crate) fn differs_in_tls(&self, other: &Build, channel: &ChannelName) -> bool {
        let both = self.exports.get(channel).zip(other.exports.get(channel));
        both.is_some_and(|(own, other)| own.tls.is_some() != other.tls.is_some())
    }
}

impl RoleConfig {
    pub fn secrets_of(&self, exporter: &RoleName, channel: &ChannelName) -> Option<&Secrets> {
        self.secrets.get(self.name_for(exporter))?.get(channel)
    }

    /// The secrets of every channel, each with the current name of its exporter.
    pub fn all_secrets(&self) -> impl Iterator<Item = (&RoleName, &ChannelName, &Secrets)> + Clone {
        self.secrets.iter().flat_map(|(called, channels)| {
            let renamed = self.former_names.iter().find(|it| it.1 == called);
            let exporter = renamed.map_or(called, |it| it.0);
            channels.iter().map(move |(channel, secrets)| (exporter, channel, secrets))
        })
    }

    /// Gives the secret parameters in the data and in the variables other values, by reference.
    pub(crate) fn substitute_parameters(&mut self, references: &BTreeMap<String, String>) {
        let substitute = |value: &mut _| crate::secret::substitute(value, references);
        self.data.values_mut().for_each(substitute);
        let mut variables = self.service.env.variables().clone();
        for variable in variables.values_mut() {
            if let Variable::Literal(value) = variable {
                substitute(value);
            }
        }
        self.service.env = variables.into_iter().collect();
    }

    /// Whether the role has a certificate, or shares a secret over a channel.
    pub fn has_credentials(&self) -> bool {
        !self.secrets.is_empty() || self.tls.is_some()
    }

    /// The configuration of the role `name` as its spec describes it.
    pub fn without_versions(&self, name: &RoleName) -> RoleConfig {
        let mut config = self.clone();
        config.secrets.retain(|exporter, channels| {
            let imported = self.imports.get(exporter).map(|it| &it.channels);
            channels
                .retain(|it, _| exporter == name || imported.is_some_and(|all| all.contains(it)));
            channels.values_mut().for_each(|it| it.versions.clear());
            !channels.is_empty()
        });
        config.tls.iter_mut().for_each(|it| (it.authority, it.serial) = (0, 0));
        config
    }
}
