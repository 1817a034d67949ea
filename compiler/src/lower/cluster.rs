//! Refuses to turn TLS on or off between the members of a cluster that keeps data.

use super::LowerError;
use crate::system::SystemModel;
use crate::target::Target;

/// A member list never mixes members with and without TLS. The new members would therefore form a
/// second cluster, and take writes that the first one does not have.
pub(super) fn check_tls(model: &SystemModel, target: &Target) -> Result<(), LowerError> {
    for (name, role) in &target.blueprint.roles {
        let Some(link) = role.role_config.imports.get(name) else { continue };
        let members =
            model.instances.values().filter(|it| it.placement.role == *name && it.has_served);
        let keeps_data = role.build.options.stateful || !role.build.volumes.is_empty();
        if !keeps_data || target.count_of(name) == 0 || members.clone().count() < 2 {
            continue;
        }
        for channel in &link.channels {
            if members.clone().any(|it| model.build_of(it).differs_in_tls(&role.build, channel)) {
                return Err(LowerError::SplitsCluster {
                    role: name.clone(),
                    channel: channel.clone(),
                });
            }
        }
    }
    Ok(())
}
