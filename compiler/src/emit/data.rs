//! An instance's data: what its hooks, its templates and Hiera see.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::name::RoleName;
use crate::requirement::Method;
use crate::system::{Config, Instance, SystemModel};

/// Top-level keys that a spec's `data` cannot set. The last is Hiera's own.
pub(crate) const OWN_KEYS: &[&str] = &[
    "classes",
    "exports",
    "imports",
    "dep_roles",
    "instances",
    "proxy_url",
    "ancor",
    "lookup_options",
];

/// Keys of a member, which share a mapping with its channels.
pub(crate) const MEMBER_KEYS: &[&str] = &[
    "ip_address",
    "index",
    "stage",
    "planned_stage",
    "ancor_stage",
    "ancor_planned_stage",
    "outputs",
];

/// The data that is sent to an instance: its published view. `None` if it has none yet.
pub fn instance_data(model: &SystemModel, environment: &str, instance: &Instance) -> Option<Value> {
    let config = instance.published.as_ref()?;
    let (placement, build) = (&instance.placement, model.build_of(instance));
    let classes = match &build.method {
        Method::Puppet { class } => vec![class],
        Method::Script { .. } => Vec::new(),
    };
    let wiring = &model.wirings[&config.wiring];
    let called = |role| wiring.former_names.get(role).unwrap_or(role).as_str();
    let imports =
        config.views.keys().map(|role| (called(role), members(model, instance, config, role)));
    let mut data = json!({
        "classes": classes,
        "exports": placement.ports,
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
            "zone": null,
            "ip_address": placement.address,
        },
    });
    for (key, value) in &wiring.data {
        data[key] = value.clone();
    }
    Some(data)
}

/// The same with `instances`, for lookups from outside.
pub fn lookup_data(model: &SystemModel, environment: &str, instance: &Instance) -> Option<Value> {
    let mut data = instance_data(model, environment, instance)?;
    data["instances"] = all_instances(model);
    Some(data)
}

pub(super) fn all_instances(model: &SystemModel) -> Value {
    let placements = model.instances.values().map(|instance| &instance.placement);
    placements.map(|it| (it.name.as_str(), json!({ "ip_address": it.address }))).collect()
}

fn members(model: &SystemModel, importer: &Instance, config: &Config, role: &RoleName) -> Value {
    let view = model.views.get(role);
    let mut ids = view.map(|view| view.members_at(config.views[role])).unwrap_or_default();
    if *role == importer.placement.role {
        ids.insert(importer.placement.id.clone());
    }
    let members = ids.iter().filter_map(|id| model.instances.get(id));
    Value::Object(members.map(|it| (it.placement.name.clone(), member(it))).collect::<Map<_, _>>())
}

fn member(instance: &Instance) -> Value {
    let (stage, planned_stage) = (instance.stage(), instance.planned_stage());
    let mut member = json!({
        "ip_address": instance.placement.address,
        "index": instance.placement.index,
        "stage": stage,
        "planned_stage": planned_stage,
        "ancor_stage": stage,
        "ancor_planned_stage": planned_stage,
    });
    for (channel, ports) in &instance.placement.ports {
        member[channel.as_str()] = json!(ports);
    }
    member
}
