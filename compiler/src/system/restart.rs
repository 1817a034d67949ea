//! Decides when new data needs a restart although the instance has a `reload` hook: when it may
//! change a variable, the user or a limit, or when new code may restart a service.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Instance, Phase, SystemModel};
use crate::blueprint::{Build, RoleBlueprint, RoleConfig};
use crate::credentials::{Secrets, Tls};
use crate::name::RoleName;
use crate::requirement::template_reads::Read;

/// A role's configuration, with the generation of each member list.
pub(crate) type ConfigWithViews<'a> = (&'a RoleConfig, &'a BTreeMap<RoleName, u64>);

/// Whether a service that started with `old` must restart to get the settings of `new`.
pub(crate) fn needs_restart(old: ConfigWithViews, new: ConfigWithViews) -> bool {
    let has_new_list = |role| old.1.get(role) != new.1.get(role) && new.0.has_list_in_env(role);
    old.0.needs_restart_for(new.0) || new.1.keys().any(has_new_list)
}

impl RoleConfig {
    /// Like [`needs_restart`], for member lists that stay the same.
    pub(crate) fn needs_restart_for(&self, new: &RoleConfig) -> bool {
        let differs = |read: &Read| {
            let imported = |role: &&RoleName| read.overlaps(&["imports", role.as_str()]);
            let roles = self.imports.keys().chain(new.imports.keys()).chain(self.secrets.keys());
            let mut roles = roles.chain(new.secrets.keys()).filter(imported);
            roles.any(|it| {
                self.imports.get(it) != new.imports.get(it)
                    || self.secrets.get(it) != new.secrets.get(it)
            }) || self.exports_differ(new, read)
                || self.certificates_differ(new, read)
                || (read.overlaps(&["dep_roles"]) && self.imports.keys().ne(new.imports.keys()))
                || (self.former_names != new.former_names && has_role_name(read))
                || self.data_differs(new, &read.path)
        };
        self.code.needs_restart_for(&new.code)
            || self.service != new.service
            || self.needs_restart_for_certificates(new)
            || new.service.env.reads().iter().any(differs)
    }

    /// A service that started without a certificate lacks the variables with the files' paths.
    fn needs_restart_for_certificates(&self, new: &RoleConfig) -> bool {
        new.tls.as_ref().is_some_and(|new| {
            self.tls.as_ref().is_none_or(|old| new.is_read_at_start && !old.has_files_of(new))
        })
    }

    fn exports_differ(&self, new: &RoleConfig, read: &Read) -> bool {
        let reads =
            |key: &str| read.overlaps(&["exports"]) && read.path.get(2).is_none_or(|it| it == key);
        let [was, is] = [self, new].map(|config| {
            let all = config.all_secrets().map(|(_, channel, it)| (channel, &it.owner, it));
            let presented =
                Vec::from_iter(all.clone().map(|it| (it.0, it.1, &it.2.names, &it.2.versions)));
            let accepted = Vec::from_iter(all.map(|it| (it.0, it.1, it.2.accepted())));
            (presented, accepted, config.tls.as_ref().map(|it| &it.allowed_roles))
        });
        reads("secrets") && was.0 != is.0
            || reads("accepted_secrets") && was.1 != is.1
            || reads("allowed_roles") && was.2 != is.2
    }

    fn certificates_differ(&self, new: &RoleConfig, read: &Read) -> bool {
        let [old, new] =
            [self, new].map(|it| it.tls.as_ref().map(|it| (it.trusted(), it.serial)).unzip());
        read.overlaps(&["ancor", "tls", "trusted"]) && old.0 != new.0
            || read.overlaps(&["ancor", "tls", "serial"]) && old.1 != new.1
    }

    fn data_differs(&self, other: &RoleConfig, path: &[String]) -> bool {
        let Some((first, rest)) = path.split_first() else { return self.data != other.data };
        // A list is compared as a whole.
        let descend = |value| {
            rest.iter().fold(value, |it: &Value, key| if it.is_object() { &it[key] } else { it })
        };
        self.data.get(first).map(descend) != other.data.get(first).map(descend)
    }

    /// Whether a variable depends on which members the imported role has.
    pub(crate) fn has_list_in_env(&self, role: &RoleName) -> bool {
        let mut reads = self.service.env.reads().iter();
        reads.any(|it| {
            it.overlaps(&["imports", self.name_for(role).as_str()])
                // The list of a weak import can be empty, and then has no secrets.
                && (!it.is_only_secrets || self.imports.get(role).is_none_or(|it| it.weak))
        })
    }

    pub fn has_lists_in_env(&self) -> bool {
        !self.service.env.is_empty() && self.imports.keys().any(|it| self.has_list_in_env(it))
    }

    fn has_outputs_in_env(&self) -> bool {
        self.service.env.reads().iter().any(|it| it.has_outputs && it.overlaps(&["imports"]))
    }
}

fn has_role_name(read: &Read) -> bool {
    [&["ancor", "role"][..], &["imports"], &["dep_roles"]].iter().any(|it| read.overlaps(it))
}

impl Build {
    /// Whether Puppet restarts a service when a rotation or a renewal changes `old` to `new`.
    pub(crate) fn restarts_for_credentials(&self, old: &RoleConfig, new: &RoleConfig) -> bool {
        let is_rotated = |(exporter, channel, new): (_, _, &Secrets)| {
            old.secrets_of(exporter, channel).is_some_and(|old| {
                old.names == new.names
                    && (old.presented().ne(new.presented()) || old.accepted() != new.accepted())
            })
        };
        let is_renewed = |(old, new): (&Tls, &Tls)| !old.has_files_of(new);
        let catalog = &self.options.catalog;
        catalog.restarts_for_secrets && new.all_secrets().any(is_rotated)
            || catalog.restarts_for_certificates
                && old.tls.as_ref().zip(new.tls.as_ref()).is_some_and(is_renewed)
    }
}

impl RoleBlueprint {
    /// Whether the role's instances may have to restart to get a new member list.
    pub fn restarts_for_lists(&self) -> bool {
        self.build.restarts_on_change() || self.role_config.has_lists_in_env()
    }
}

impl SystemModel {
    /// Whether a running service has a variable that reads outputs which have changed since.
    pub(crate) fn has_stale_variables(&self, it: &Instance) -> bool {
        let mut configs = it.configs_in_use().map(|it| &self.role_configs[&it.role_config]);
        it.is_outdated && it.phase == Phase::Ready && configs.any(|it| it.has_outputs_in_env())
    }

    /// Whether the instance may have to restart to get a new member list.
    pub fn restarts_for_lists(&self, instance: &Instance) -> bool {
        let config = instance.published.as_ref().map(|it| &self.role_configs[&it.role_config]);
        self.build_of(instance).restarts_on_change()
            || config.is_some_and(|it| it.has_lists_in_env())
    }
}
