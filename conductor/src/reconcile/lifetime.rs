//! Warns that an environment is about to expire, and then removes it.

use ancor_compiler::lower::Intent;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{DecisionKind, RoundContext, SupervisorIntent, since};
use crate::state::Lifetime;

const BACKOFF_KEY: &str = "expire";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ExpiryWarning {
    of: Lifetime,
    /// Later than the expiry if the warning was late, so that users always get the full notice.
    removal: Timestamp,
}

impl RoundContext<'_> {
    pub(super) fn warn_of_expiry(&mut self) {
        let (name, now) = (&self.input.environment.name, self.input.now);
        let warn_before = self.input.settings.warn_before;
        if self.state.warning.take_if(|it| Some(it.of) != self.input.lifetime).is_some() {
            self.state.backoffs.remove(BACKOFF_KEY);
        }
        // If a fast clock caused an early warning, warn again at the right time.
        self.state.warning.take_if(|it| since(now, it.removal) > 2 * warn_before);
        let Some(of) = self.input.lifetime.filter(|_| self.state.warning.is_none()) else {
            return;
        };
        let notice = warn_before.min(since(of.set_at, of.expires_at));
        if since(now, of.expires_at) <= notice {
            let removal = of.expires_at.max(now.saturating_add(notice).unwrap_or(of.expires_at));
            self.state.warning = Some(ExpiryWarning { of, removal });
            let reason = format!(
                "it will be removed at {removal:.0}. To keep it, run \
                 `ancor environment extend 1d -e {name}`"
            );
            self.report(DecisionKind::Expiring, name, reason);
        }
    }

    pub(super) fn expire(&self) -> Option<SupervisorIntent> {
        let ExpiryWarning { of, .. } =
            self.state.warning.filter(|it| it.removal <= self.input.now)?;
        let reason = format!("its lifetime ended at {:.0}", of.expires_at);
        let decision = self.decision(DecisionKind::Remove, &self.input.environment.name, reason);
        self.intent_if_due(BACKOFF_KEY, Intent::Teardown, vec![decision])
    }
}
