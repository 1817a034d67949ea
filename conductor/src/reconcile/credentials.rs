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
        let (due, held): (Vec<_>, Vec<_>) =
            due.into_iter().zip(keys).partition(|it| self.may_replace(&it.0));
        let waiting = held.first().map(|(it, _)| {
            let reason = "it is due, and is replaced once the instances are healthy";
            self.decision(DecisionKind::Wait, &it.name, reason.to_string())
        });
        self.report_once("credential", waiting);
        due.into_iter().find_map(|(it, key)| {
            let age =
                it.created_at.map(|at| format!("it is {} old", duration::text(since(at, now))));
            let reason = age.unwrap_or("its age is unknown".into());
            let decision = self.decision(DecisionKind::Rotate, &it.name, reason);
            self.intent_if_due(&key, Intent::RotateSecrets(it.rotation), vec![decision])
        })
    }

    /// A change is likely to fail on an unhealthy instance, so it waits. Certificates wait only for
    /// their own role, and only for half of the time that they have left, since expiry is an outage.
    fn may_replace(&self, credential: &Credential) -> bool {
        let roles = &credential.rotation.certificates;
        if roles.is_empty() {
            return self.is_all_healthy();
        }
        let (now, dates) = (self.input.now, credential.due_at.zip(credential.expires_at));
        dates.is_some_and(|(due, expiry)| since(due, now) >= since(now, expiry))
            || self.unhealthy().all(|it| !roles.contains(&it.placement.role))
    }
}

fn backoff_key(it: &Credential) -> String {
    format!("{BACKOFF_PREFIX}{} {}", it.name, it.created_at.unwrap_or_default())
}
