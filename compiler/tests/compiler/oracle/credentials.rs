//! Compares an importer's credentials with an exporter's, without the compiler's own comparison.

use ancor_compiler::blueprint::RoleConfig;
use ancor_compiler::credentials::{Secrets, Tls, Version};
use ancor_compiler::name::RoleName;

pub fn agree(importer: &RoleConfig, role: &RoleName, exporter: &RoleConfig) -> bool {
    let link = &importer.imports[role];
    link.channels.iter().all(|channel| {
        let [sent, own] =
            [importer, exporter].map(|it| it.secrets.get(it.name_for(role))?.get(channel));
        let certificates = importer.tls.as_ref().zip(exporter.tls.as_ref());
        sent.zip(own).is_none_or(|(sent, own)| logs_in(sent, own))
            && certificates.filter(|_| link.tls.contains(channel)).is_none_or(|(client, server)| {
                let allowed = server.allowed_roles.get(channel);
                trusts(client, server)
                    && allowed.is_none_or(|it| it.contains(&client.role) && trusts(server, client))
            })
    })
}

fn logs_in(sent: &Secrets, own: &Secrets) -> bool {
    let is_also =
        |name, it: Version| own.also_accepted.get(name).is_some_and(|all| all.contains(&it));
    let generated = sent.names.intersection(&own.names).all(|name| {
        sent.versions.get(name) == own.versions.get(name)
            || is_also(name, Version::Generated(sent.versions.get(name).map_or(0, |it| *it)))
    });
    generated
        && sent.parameters.iter().all(|(name, value)| {
            own.parameters.get(name).is_none_or(|it| it == value)
                || is_also(name, Version::Given(value.clone()))
        })
}

fn trusts(own: &Tls, other: &Tls) -> bool {
    own.authority == other.authority || own.also_trusted.contains(&other.authority)
}
