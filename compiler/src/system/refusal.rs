//! Decides whether an exporter would refuse an importer's credentials, or the other way round.

use std::fmt;

use crate::blueprint::RoleConfig;
use crate::name::RoleName;

/// What one side of a connection does not accept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal<'a> {
    Secret(&'a str),
    Authority,
    Role(&'a RoleName),
}

impl RoleConfig {
    /// Compares this importer with one configuration of the role `exporter`.
    pub fn refusal(&self, exporter: &RoleName, theirs: &RoleConfig) -> Option<Refusal<'_>> {
        let link = self.imports.get(exporter)?;
        let of_secrets = link.channels.iter().find_map(|channel| {
            theirs.secrets_of(exporter, channel)?.refuses(self.secrets_of(exporter, channel)?)
        });
        let of_certificates = || {
            let (client, server) = self.tls.as_ref().zip(theirs.tls.as_ref())?;
            link.tls.iter().find_map(|channel| {
                let allowed = server.allowed_roles.get(channel);
                if !client.trusted().contains(&server.authority)
                    || allowed.is_some() && !server.trusted().contains(&client.authority)
                {
                    return Some(Refusal::Authority);
                }
                (!allowed?.contains(&client.role)).then_some(Refusal::Role(&client.role))
            })
        };
        of_secrets.map(|name| Refusal::Secret(name)).or_else(of_certificates)
    }
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Refusal::Secret(name) => write!(f, "the secret `{name}`"),
            Refusal::Authority => f.write_str("the certificate authority"),
            Refusal::Role(role) => write!(f, "whether `{role}` may connect"),
        }
    }
}
