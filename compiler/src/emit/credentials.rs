//! The parts of an instance's data that describe secrets and certificates.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::blueprint::{Build, RoleConfig};
use crate::credentials::{Secrets, Tls, Version};
use crate::name::ChannelName;
use crate::requirement::TlsMode;
use crate::secret;
use crate::target::Placement;

/// For each of an instance's PEM files, its key under `ancor.tls`, its variable and its name.
pub const TLS_FILES: [(&str, &str, &str); 3] = [
    ("cert", "ANCOR_TLS_CERT", "cert.pem"),
    ("key", "ANCOR_TLS_KEY", "key.pem"),
    ("ca", "ANCOR_TLS_CA", "ca.pem"),
];

/// The value of `ancor.tls`.
pub(super) fn tls_data(tls: &Tls, folder: &str) -> Value {
    let mut data = json!({ "trusted": tls.trusted(), "serial": tls.serial });
    TLS_FILES.iter().for_each(|(key, _, file)| data[key] = format!("{folder}/{file}").into());
    data
}

/// The value of `exports`.
pub(super) fn own_channels(placement: &Placement, build: &Build, config: &RoleConfig) -> Value {
    let own = config.secrets.get(config.name_for(&placement.role)).into_iter().flatten();
    let mut channels = add_secrets(add_tls(json!(placement.ports), build), own.clone());
    for (channel, secrets) in own {
        let markers = |(name, versions): (&String, BTreeSet<Version>)| {
            let marker = |it| secret::marker(&secrets.reference_to(channel, name, &it));
            (name.clone(), Value::from_iter(versions.into_iter().map(marker)))
        };
        set(
            &mut channels,
            channel,
            "accepted_secrets",
            secrets.accepted().into_iter().map(markers).collect(),
        );
    }
    for (channel, roles) in config.tls.iter().flat_map(|it| &it.allowed_roles) {
        set(&mut channels, channel, "allowed_roles", json!(roles));
    }
    channels
}

/// `channels` is a member, or the value of `exports`.
pub(super) fn add_secrets<'a>(
    mut channels: Value,
    secrets: impl Iterator<Item = (&'a ChannelName, &'a Secrets)>,
) -> Value {
    for (channel, secrets) in secrets.filter(|it| !it.1.names.is_empty()) {
        let marker = |name: &String| {
            let version = Version::Generated(secrets.version_of(name));
            (name.clone(), secret::marker(&secrets.reference_to(channel, name, &version)))
        };
        set(&mut channels, channel, "secrets", secrets.names.iter().map(marker).collect());
    }
    channels
}

/// `build` is that of the instance which exports the channels.
pub(super) fn add_tls(mut channels: Value, build: &Build) -> Value {
    for (name, channel) in &build.exports {
        match channel.tls {
            Some(TlsMode::Server) => set(&mut channels, name, "tls", true.into()),
            Some(TlsMode::Mutual) => set(&mut channels, name, "tls", "mutual".into()),
            None => {}
        }
    }
    channels
}

fn set(channels: &mut Value, channel: &ChannelName, key: &str, value: Value) {
    if let Some(ports) = channels.get_mut(channel.as_str()) {
        ports[key] = value;
    }
}
