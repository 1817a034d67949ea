//! Gives each secret and certificate of a blueprint its version. A spec says nothing about
//! versions, so they come from the earlier targets, and no edit or rollback undoes a rotation.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Baseline, Intent};
use crate::blueprint::Blueprint;
use crate::credentials::{Rotation, Secrets, Version};
use crate::name::{ChannelName, RoleName};

struct Versions<'a> {
    /// The blueprints that supply the versions. The first that has a credential decides.
    earlier: Vec<&'a Blueprint>,
    /// The earlier name of each role that this change renames.
    old_names: BTreeMap<&'a RoleName, &'a RoleName>,
    rotation: &'a Rotation,
    /// The version of whatever this change replaces.
    next: u64,
}

pub(super) fn assign(
    blueprint: &Blueprint,
    baseline: Baseline,
    renames: &BTreeMap<RoleName, RoleName>,
    intent: &Intent,
) -> Blueprint {
    let (mut blueprint, nothing) = (blueprint.without_versions(), Rotation::default());
    let mut targets = [baseline.previous, baseline.committed];
    // A rollback undoes a rotation that is unfinished.
    if *intent == Intent::Rollback {
        targets.reverse();
    }
    let versions = Versions {
        earlier: targets.into_iter().flatten().map(|it| &it.blueprint).collect(),
        old_names: renames.iter().map(|(old, new)| (new, old)).collect(),
        rotation: if let Intent::RotateSecrets(rotation) = intent { rotation } else { &nothing },
        next: baseline.revision + 1,
    };
    versions.assign_to_secrets(&mut blueprint);
    versions.assign_to_certificates(&mut blueprint, baseline);
    give_rotated_secrets_to_observers(&mut blueprint);
    blueprint
}

impl Versions<'_> {
    fn assign_to_secrets(&self, blueprint: &mut Blueprint) {
        for role in blueprint.roles.values_mut().filter(|it| !it.role_config.secrets.is_empty()) {
            let exporters = Arc::make_mut(&mut role.role_config).secrets.values_mut();
            for (channel, secrets) in exporters.flatten() {
                for name in secrets.names.clone() {
                    let version = self.of_secret(&secrets.owner, channel, &name);
                    secrets.present(&name, &Version::Generated(version));
                }
            }
        }
    }

    fn of_secret(&self, owner: &RoleName, channel: &ChannelName, name: &str) -> u64 {
        if self.rotation.secrets.contains(&Secrets::reference(owner, channel, name)) {
            return self.next;
        }
        let names = [owner].into_iter().chain(self.old_names.get(owner).copied());
        let mut earlier = self.earlier.iter().flat_map(|blueprint| {
            names.clone().filter_map(|it| blueprint.own_secrets(it, channel))
        });
        earlier.find(|it| it.names.contains(name)).map_or(0, |it| it.version_of(name))
    }

    fn assign_to_certificates(&self, blueprint: &mut Blueprint, baseline: Baseline) {
        let kept = self.earlier.iter().find_map(|it| it.authority());
        let authority = kept.filter(|_| !self.rotation.authority).unwrap_or(self.next);
        for (name, role) in blueprint.roles.iter_mut().filter(|it| it.1.role_config.tls.is_some()) {
            let is_due = self.rotation.certificates.contains(name)
                || baseline.observed.expiring.contains(name);
            let before = baseline.previous.and_then(|it| it.blueprint.roles.get(name));
            let before = before.and_then(|it| it.role_config.tls.as_ref());
            let serial =
                before.filter(|it| it.authority == authority && !is_due).map(|it| it.serial);
            if let Some(tls) = &mut Arc::make_mut(&mut role.role_config).tls {
                (tls.authority, tls.serial) = (authority, serial.unwrap_or(self.next));
            }
        }
    }
}

/// An observer's secrets are normally outside its configuration, so that no plan waits for it. A
/// rotated secret is inside, because the observer must switch before the old value is dropped.
fn give_rotated_secrets_to_observers(blueprint: &mut Blueprint) {
    let mut given = Vec::new();
    for (observer, role) in &blueprint.roles {
        for (exporter, channels) in &role.observes {
            for channel in channels {
                let secrets = blueprint.own_secrets(exporter, channel);
                let rotated = secrets.filter(|it| !it.versions.is_empty());
                given.extend(rotated.map(|it| {
                    let secrets = Secrets { parameters: BTreeMap::new(), ..it.clone() };
                    (observer.clone(), exporter.clone(), channel.clone(), secrets)
                }));
            }
        }
    }
    for (observer, exporter, channel, secrets) in given {
        blueprint.roles.entry(observer).and_modify(|role| {
            let channels =
                Arc::make_mut(&mut role.role_config).secrets.entry(exporter).or_default();
            channels.entry(channel).or_insert(secrets);
        });
    }
}
