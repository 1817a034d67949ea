//! Helps to find out whether Puppet would restart a service in a rotation or a renewal. The answer
//! is stored with the role, because the supervisor rotates and renews without compiling a catalog.

use ancor_compiler::emit::TLS_FILES;
use ancor_compiler::plan::ResourceChange;
use serde_json::Value;

use super::subject::Subject;
use super::{Occasion, Previewer};
use crate::config::SEALED;

impl Previewer {
    /// A role that has not been edited may have been deployed before anything could rotate.
    pub(super) fn checks_credentials(&self, subject: &Subject) -> bool {
        let deployed = self.environment.committed.as_ref().map(|it| &it.target.blueprint);
        let has_new_schedule = || {
            let mut scheduled =
                self.blueprint.roles.iter().filter(|it| !it.1.rotate_every.is_empty());
            scheduled.any(|(name, role)| {
                let before = deployed.and_then(|it| it.predecessor_of(name, role));
                before.is_none_or(|it| it.rotate_every != role.rotate_every)
            })
        };
        subject.is_edited || self.occasion == Occasion::Rotation || has_new_schedule()
    }
}

/// Whether a secret is a channel's, or a parameter that the role shares over a channel.
pub(super) fn has_phases(subject: &Subject, reference: &str) -> bool {
    let mut shared = subject.role.role_config.all_secrets().flat_map(|it| it.2.parameters.values());
    !reference.starts_with(SEALED) || shared.any(|it| it == reference)
}

/// A catalog has no content of these files, so other paths stand for other content.
pub(super) fn move_certificates(data: &mut Value) {
    for (key, ..) in TLS_FILES {
        if let Some(Value::String(path)) = data.pointer_mut(&format!("/ancor/tls/{key}")) {
            path.push_str(".other");
        }
    }
}

/// Only a copy of a file follows its content. Settings that name its path stay as they are.
pub(super) fn restarts_for_content(change: &ResourceChange) -> bool {
    change.restarts && change.attributes.contains_key("source")
}
