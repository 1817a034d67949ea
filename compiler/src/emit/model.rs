//! Renders a target as `model.json`, a stable format for scripts.

use serde_json::{Value, json};

use super::json_file;
use crate::bundle::File;
use crate::target::{PLACEHOLDER_RANGE, Target};

pub fn model_file(target: &Target) -> File {
    let goals = target.blueprint.goals.iter().map(|(slug, goal)| {
        let (name, description) = (&goal.label.name, &goal.label.description);
        (slug, json!({ "name": name, "description": description, "roles": goal.roles }))
    });
    let roles = target.blueprint.roles.iter().map(|(slug, role)| {
        let fields = json!({
            "name": role.label.name,
            "description": role.label.description,
            "min": role.min,
            "max": role.max,
            "is_public": role.is_public,
            "version": role.build.version,
            "implementation": role.implementation,
            "sites": role.sites,
            "imports": role.role_config.imports,
            "failover": role.failover,
        });
        (slug.as_str(), fields)
    });
    let instances = target.instances.iter().map(|it| {
        json!({
            "name": it.name,
            "role": it.role,
            "index": it.index,
            "site": it.site,
            "ip_address": it.address,
            "public_ip": it.public_address.filter(|it| !PLACEHOLDER_RANGE.contains(it)),
            "exports": it.ports,
            "volumes": it.volumes,
        })
    });
    json_file(&json!({
        "goals": goals.collect::<Value>(),
        "roles": roles.collect::<Value>(),
        "networks": target.networks,
        "instances": instances.collect::<Value>(),
        "firewalls": target.firewalls,
    }))
}
