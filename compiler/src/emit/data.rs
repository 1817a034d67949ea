//! Builds an instance's data, which its hooks, its templates and Hiera see.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::credentials::{add_secrets, add_tls, own_channels, tls_data};
use crate::name::{ChannelName, RoleName};
use crate::system::{Config, Instance, Output, SystemModel};

/// Top-level keys that a spec's `data` cannot set. The last is Hiera's own.
pub(crate) const RESERVED_KEYS: &[&str] = &[
    "classes",
    "exports",
    "imports",
    "dep_roles",
    "instances",
    "proxy_url",
    "ancor",
    "lookup_options",
];

/// The keys of a member. Its channels are in the same mapping, so they cannot use these names.
pub(crate) const MEMBER_KEYS: &[&str] = &[
    "ip_address",
    "index",
    "stage",
    "planned_stage",
    "ancor_stage",
    "ancor_planned_stage",
    "outputs",
];

/// The data last published to an instance, if any, with a marker in place of each secret.
pub fn instance_data(model: &SystemModel, environment: &str, instance: &Instance) -> Option<Value> {
    let config = instance.published.as_ref()?;
    let (placement, build) = (&instance.placement, model.build_of(instance));
    let classes = Vec::from_iter(build.method.class());
    let role_config = &model.role_configs[&config.role_config];
    let called = |role| role_config.name_for(role).as_str();
    let secrets_of = |role| role_config.secrets.get(called(role)).into_iter().flatten();
    let imports = config.views.keys().map(|role| {
        let has_outputs = model.has_outputs_of(config, role);
        let has_secret = |(owner, channel): &(Option<RoleName>, ChannelName)| match owner {
            None => role_config.imports[role].channels.contains(channel),
            Some(owner) => {
                let mut held = role_config.secrets.values().filter_map(|it| it.get(channel));
                held.any(|it| it.owner == *owner)
            }
        };
        let is_given = |it: &Output| has_outputs && it.secrets.iter().all(has_secret);
        let member = |it: &Instance| {
            let address = model.address_from(&placement.site, &it.placement);
            add_secrets(
                add_tls(member(it, address, &is_given), model.build_of(it)),
                secrets_of(role),
            )
        };
        (called(role), by_name(members(model, instance, config, role), member))
    });
    let mut data = json!({
        "classes": classes,
        "exports": own_channels(placement, build, role_config),
        "imports": imports.collect::<Value>(),
        "dep_roles": config.views.keys().map(called).collect::<BTreeSet<_>>(),
        "proxy_url": "",
        "ancor": {
            "instance": placement.name,
            "role": called(&placement.role),
            "index": placement.index,
            "version": build.version,
            "generation": config.generation,
            "environment": environment,
            "site": placement.site,
            "zone": placement.zone,
            "ip_address": placement.address,
        },
    });
    for (role, monitored) in
        instance.monitored.0.iter().filter(|it| !config.views.contains_key(it.0))
    {
        let member = |it: &Instance| {
            let address = model.address_from(&placement.site, &it.placement);
            let member = add_tls(member(it, address, &|_| false), model.build_of(it));
            add_secrets(member, monitored.secrets.iter().chain(secrets_of(role)))
        };
        data["imports"][role.as_str()] = by_name(monitored_members(model, instance, role), member);
    }
    for (key, mount) in &placement.volumes {
        let in_container = build.method.container().and(build.volumes.get(key));
        data["ancor"]["volumes"][key] = json!({ "path": in_container.unwrap_or(&mount.path) });
    }
    if let Some((tls, folder)) = role_config.tls.as_ref().zip(placement.tls_folder.as_ref()) {
        data["ancor"]["tls"] = tls_data(tls, folder);
    }
    for (key, value) in &role_config.data {
        data[key] = value.clone();
    }
    Some(data)
}

/// The value of the `instances` key, which only lookups from outside receive.
pub fn all_instances(model: &SystemModel) -> Value {
    by_name(model.instances.values(), |it| json!({ "ip_address": it.placement.address }))
}

fn by_name<'a>(
    instances: impl Iterator<Item = &'a Instance>,
    value: impl Fn(&Instance) -> Value,
) -> Value {
    let mut instances: Vec<_> = instances.collect();
    instances.sort_by_key(|it| it.precedence());
    instances.into_iter().map(|it| (it.placement.name.as_str(), value(it))).collect()
}

pub(super) fn members<'a>(
    model: &'a SystemModel,
    importer: &Instance,
    config: &Config,
    role: &RoleName,
) -> impl Iterator<Item = &'a Instance> + use<'a> {
    let mut ids = model.members_at(role, config.views[role]);
    if *role == importer.placement.role {
        ids.insert(importer.placement.id.clone());
    }
    ids.into_iter().filter_map(|id| model.instances.get(&id))
}

pub(super) fn monitored_members<'a>(
    model: &'a SystemModel,
    observer: &'a Instance,
    role: &'a RoleName,
) -> impl Iterator<Item = &'a Instance> {
    let of_role = model.instances.values().filter(move |it| it.placement.role == *role);
    of_role.filter(|it| observer.monitored.has(&it.placement))
}

fn member(instance: &Instance, address: Ipv4Addr, is_given: &dyn Fn(&Output) -> bool) -> Value {
    let (stage, planned_stage) = (instance.stage(), instance.planned_stage());
    let mut member = json!({
        "ip_address": address,
        "index": instance.placement.index,
        "stage": stage,
        "planned_stage": planned_stage,
        "ancor_stage": stage,
        "ancor_planned_stage": planned_stage,
    });
    for (channel, ports) in &instance.placement.ports {
        member[channel.as_str()] = json!(ports);
    }
    for (key, output) in instance.outputs.iter().filter(|it| is_given(it.1)) {
        member["outputs"][key] = output.value.clone();
    }
    member
}
