//! Derives the configurations that roles pass through when a change replaces a credential.
//!
//! 1. Every exporter accepts the old and the new value, and everyone still presents the old.
//! 2. Everyone presents the new value.
//!
//! The target's own configurations, which drop the old value, come last. The phases are derived from
//! what the instances may be using now, so a change that was interrupted skips those it has passed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::blueprint::{Blueprint, RoleBlueprint, RoleConfig};
use crate::credentials::{Secrets, Tls, Version};
use crate::name::{ChannelName, RoleName};
use crate::system::SystemModel;
use crate::target::{PhaseConfigs, Target};

/// Identifies a credential across all the roles that have it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Credential {
    /// The reference of a channel's secret, without a version.
    Generated(String),
    /// The name of a parameter.
    Given(String),
    Authority,
}

/// The values of one credential in the running system.
#[derive(Default)]
struct Usage {
    presented: BTreeSet<Version>,
    accepted_by_all: Option<BTreeSet<Version>>,
}

struct Phases<'a> {
    blueprint: &'a Blueprint,
    in_use: BTreeMap<&'a RoleName, Vec<&'a RoleConfig>>,
    usages: BTreeMap<Credential, Usage>,
}

pub(super) fn derive(model: &SystemModel, target: &Target) -> Vec<PhaseConfigs> {
    if !target.blueprint.roles.values().any(|it| it.role_config.has_credentials()) {
        return Vec::new();
    }
    let phases = Phases::new(model, &target.blueprint);
    let phase = |has_switched: bool| -> PhaseConfigs {
        let presented = phases.presented_parameters(has_switched);
        let holders = target
            .blueprint
            .roles
            .iter()
            .filter(|(_, it)| it.role_config.has_credentials() || it.role_config.has_secrets());
        let differing = holders.filter_map(|(name, role)| {
            let mut config = phases.config(name, role, has_switched);
            config.substitute_parameters(&presented);
            (config != *role.role_config).then(|| (name.clone(), Arc::new(config)))
        });
        differing.collect()
    };
    let mut all = vec![phase(false), phase(true)];
    all.dedup();
    all.retain(|it| !it.is_empty());
    all
}

impl Credential {
    fn of(secrets: &Secrets, channel: &ChannelName, name: &str, version: &Version) -> Self {
        match version {
            Version::Generated(_) => {
                Self::Generated(Secrets::reference(&secrets.owner, channel, name))
            }
            Version::Given(_) => Self::Given(name.into()),
        }
    }
}

impl Usage {
    fn accept_only(&mut self, accepted: impl Iterator<Item = Version>) {
        let is_common =
            |it: &Version| self.accepted_by_all.as_ref().is_none_or(|all| all.contains(it));
        self.accepted_by_all = Some(accepted.filter(is_common).collect());
    }

    /// Returns the value to present in a phase, and the others to accept. Returns `None` if no
    /// value is accepted everywhere, so that refusals cannot be avoided.
    fn during(&self, new: Version, has_switched: bool) -> Option<(Version, BTreeSet<Version>)> {
        let presented = match &self.accepted_by_all {
            Some(all) if !all.contains(&new) => {
                let old = all.intersection(&self.presented).last()?;
                if has_switched { new.clone() } else { old.clone() }
            }
            _ => new.clone(),
        };
        let mut others = self.presented.clone();
        others.insert(new);
        others.remove(&presented);
        Some((presented, others))
    }
}

impl<'a> Phases<'a> {
    fn new(model: &'a SystemModel, blueprint: &'a Blueprint) -> Self {
        let mut this = Self { blueprint, in_use: model.working_configs(), usages: BTreeMap::new() };
        for (role, configs) in this.in_use.clone() {
            configs.into_iter().for_each(|config| this.record(role, config));
        }
        this.record_other_holders();
        // An importer whose outputs are out of date may have any accepted value in one of them.
        if model.instances.values().any(|it| it.is_outdated && it.is_in_service()) {
            for Usage { presented, accepted_by_all } in this.usages.values_mut() {
                presented.extend(accepted_by_all.iter().flatten().cloned());
            }
        }
        for (name, role) in &blueprint.roles {
            this.forget_what_cannot_overlap(name, role);
        }
        this
    }

    fn record(&mut self, role: &RoleName, config: &RoleConfig) {
        for (exporter, channel, secrets) in config.all_secrets() {
            // The target's owner identifies the secret, because the owner may have been renamed.
            let Some(wanted) = self.blueprint.own_secrets(exporter, channel) else { continue };
            let accepted = secrets.accepted();
            for (name, version) in secrets.presented() {
                let credential = Credential::of(wanted, channel, name, &version);
                let usage = self.usages.entry(credential).or_default();
                if exporter == role {
                    let is_alike =
                        |it: &&Version| it.reference().is_some() == version.reference().is_some();
                    usage.accept_only(accepted[name].iter().filter(is_alike).cloned());
                }
                usage.presented.insert(version);
            }
        }
        if let Some(tls) = &config.tls {
            let usage = self.usages.entry(Credential::Authority).or_default();
            usage.accept_only(tls.trusted().into_iter().map(Version::Generated));
            usage.presented.insert(Version::Generated(tls.authority));
        }
    }

    /// A role may log in with a parameter although it has no ordinary import of the exporter.
    fn record_other_holders(&mut self) {
        let held = self.in_use.values().flatten().flat_map(|it| it.parameters_in_data());
        let held: BTreeSet<_> = held.map(|it| Version::Given(it.into())).collect();
        for Usage { presented, accepted_by_all } in self.usages.values_mut() {
            presented.extend(accepted_by_all.iter().flat_map(|it| it & &held));
        }
    }

    /// A secret changes in one step if an exporter takes only one value, or if a holder cannot be
    /// reconfigured. The planner reports that as downtime.
    fn forget_what_cannot_overlap(&mut self, name: &RoleName, role: &RoleBlueprint) {
        if role.build.method.is_immutable() {
            let held: BTreeSet<_> = role.role_config.parameters_in_data().collect();
            for (parameter, _) in self.parameters().filter(|it| held.contains(it.1.as_str())) {
                self.usages.remove(&Credential::Given(parameter.clone()));
            }
        }
        let takes_one = !role.build.options.accepts_several_secrets;
        for (exporter, channel, secrets) in role.role_config.all_secrets() {
            if role.build.method.is_immutable() || exporter == name && takes_one {
                for (secret, version) in secrets.presented() {
                    self.usages.remove(&Credential::of(secrets, channel, secret, &version));
                }
            }
        }
    }

    /// The name and the reference of each parameter that is shared over a channel.
    fn parameters(&self) -> impl Iterator<Item = (&'a String, &'a String)> + use<'a> {
        let all = self.blueprint.roles.values().flat_map(|it| it.role_config.all_secrets());
        all.flat_map(|it| &it.2.parameters)
    }

    /// For the new reference of each shared parameter, the one that every role has in a phase.
    fn presented_parameters(&self, has_switched: bool) -> BTreeMap<String, String> {
        let presented = |(name, new): (&String, &String)| {
            let usage = self.usages.get(&Credential::Given(name.clone()))?;
            let (presented, _) = usage.during(Version::Given(new.clone()), has_switched)?;
            Some((new.clone(), presented.reference()?.into()))
        };
        self.parameters().filter_map(presented).collect()
    }

    fn config(&self, name: &RoleName, role: &RoleBlueprint, has_switched: bool) -> RoleConfig {
        let mut config = RoleConfig::clone(&role.role_config);
        for (exporter, channels) in &mut config.secrets {
            for (channel, secrets) in channels {
                for (secret, new) in secrets.clone().presented() {
                    let usage = self.usages.get(&Credential::of(secrets, channel, secret, &new));
                    let during = usage.and_then(|it| it.during(new, has_switched));
                    let Some((presented, others)) = during else { continue };
                    secrets.present(secret, &presented);
                    if exporter == name && !others.is_empty() {
                        secrets.also_accepted.entry(secret.clone()).or_default().extend(others);
                    }
                }
            }
        }
        if let Some(tls) = &mut config.tls {
            self.overlap_certificates(name, tls, has_switched);
        }
        config
    }

    fn overlap_certificates(&self, name: &RoleName, tls: &mut Tls, has_switched: bool) {
        let number = |it: Version| if let Version::Generated(it) = it { Some(it) } else { None };
        let usage = self.usages.get(&Credential::Authority);
        let during =
            usage.and_then(|it| it.during(Version::Generated(tls.authority), has_switched));
        let mut own = self.certificates_of(name);
        if let Some((presented, others)) = during {
            // The serial is the new one in every phase, since the old certificate may have expired.
            tls.authority = number(presented).unwrap_or(tls.authority);
            tls.also_trusted = others.into_iter().filter_map(number).collect();
        }
        // A renamed role keeps its old name until the exporters allow the new one.
        if !has_switched && own.clone().all(|it| it.role != *name) {
            tls.role = own.next().map_or(name, |it| &it.role).clone();
        }
        for (channel, allowed) in &mut tls.allowed_roles {
            let importers = self.in_use.values().flatten().filter(|config| {
                config.imports.get(name).is_some_and(|link| link.tls.contains(channel))
            });
            allowed.extend(importers.filter_map(|it| Some(it.tls.as_ref()?.role.clone())));
            // A renamed importer may gain this import while it still has its old name.
            let old_names = allowed.iter().flat_map(|it| self.certificates_of(it));
            allowed.extend(Vec::from_iter(old_names.map(|it| it.role.clone())));
        }
    }

    fn certificates_of(&self, role: &RoleName) -> impl Iterator<Item = &Tls> + Clone + use<'_> {
        self.in_use.get(role).into_iter().flatten().filter_map(|it| it.tls.as_ref())
    }
}
