//! Renews the certificates and rotates the secrets whose time has come.

use ancor_compiler::lower::Intent;
use ancor_compiler::yaml::duration;

use super::{DecisionKind, RoundContext, SupervisorIntent, since};
use crate::state::credentials::Credential;

const BACKOFF_PREFIX: &str = "credential ";

impl RoundContext<'_> {
    /// Replaces one credential at a time, so that one which needs downtime holds up no other.
    pub(super) fn replace_credential(&mut self) -> Option<SupervisorIntent> {
        let now = self.input.now;
        let mut due = self.input.environment.credentials();
        due.retain(|it| it.is_due(now));
        due.sort_by_key(|it| (it.expires_at.is_none(), it.expires_at, it.due_at));
        let keys = Vec::from_iter(due.iter().map(backoff_key));
        self.state.backoffs.retain(|key, _| !key.starts_with(BACKOFF_PREFIX) || keys.contains(key));
        if !self.is_all_healthy() {
            return None;
        }
        due.into_iter().zip(keys).find_map(|(it, key)| {
            let age =
                it.created_at.map(|at| format!("it is {} old", duration::text(since(at, now))));
            let reason = age.unwrap_or("its age is unknown".into());
            let decision = self.decision(DecisionKind::Rotate, &it.name, reason);
            self.intent_if_due(&key, Intent::RotateSecrets(it.rotation), vec![decision])
        })
    }
}

fn backoff_key(it: &Credential) -> String {
    format!("{BACKOFF_PREFIX}{} {}", it.name, it.created_at.unwrap_or_default())
}
