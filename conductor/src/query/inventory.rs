//! Exports an environment as an Ansible inventory.

use ancor_compiler::{ansible, emit};
use serde_json::{Map, Value, json};

use super::lookup::reveal_or_mask;
use crate::Result;
use crate::runtime::sites;
use crate::state::{Context, secrets, snapshot};

/// Each role becomes a group, and each instance's published data becomes its host variables.
pub async fn inventory(context: &Context, name: &str, reveal_secrets: bool) -> Result<Value> {
    let snapshot = snapshot::load(context, name).await?;
    let (environment, model) = (&snapshot.environment, &snapshot.environment.model);
    let vault = reveal_secrets.then(|| secrets::open_vault(context, environment)).transpose()?;
    let providers = sites::connect_providers(context, environment, Default::default()).await?;
    let (mut groups, mut hosts) = (Map::new(), Map::new());
    let wanted = environment.latest().into_iter().flat_map(|it| it.target.blueprint.roles.keys());
    let present = model.instances.values().map(|it| &it.placement.role);
    let group_of = ansible::groups(wanted.chain(present).map(|it| it.as_str()));
    for group in group_of.values() {
        groups.insert(group.clone(), json!({ "hosts": [] }));
    }
    for instance in model.by_role().into_values().flatten() {
        let it = &instance.placement;
        let peer = model.promotion_peer(instance);
        let is_current = peer.is_none_or(|peer| peer.precedence() < instance.precedence());
        let Some(data) = emit::instance_data(model, name, instance).filter(|_| is_current) else {
            continue;
        };
        let mut variables = ansible::variables(reveal_or_mask(vault.as_ref(), data)?);
        variables["ansible_host"] = json!(it.address);
        if let Some(site) = providers.get(&it.site) {
            for (key, value) in site.ansible_variables(it).await? {
                variables[key] = value.into();
            }
        }
        hosts.insert(it.name.clone(), variables);
        if let Some(names) = groups[&group_of[it.role.as_str()]]["hosts"].as_array_mut() {
            names.push(it.name.as_str().into());
        }
    }
    groups.insert("_meta".into(), json!({ "hostvars": hosts }));
    Ok(groups.into())
}
