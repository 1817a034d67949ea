//! Adds the renewal of certificates to a user's change, for environments without a supervisor.

use std::collections::BTreeSet;

use ancor_compiler::lower::Intent;
use ancor_compiler::name::RoleName;
use jiff::Timestamp;

use super::{Draft, Proposal};
use crate::state::Environment;
use crate::state::credentials::Issued;
use crate::{Error, Result};

/// The roles whose certificates a proposal renews besides its own work. A retry keeps to the work
/// that its change showed. The supervisor renews in changes of their own, so that repairs stay
/// quick, unless the certificates have expired and may be why an instance has failed.
pub(super) fn due(environment: &Environment, proposal: &Proposal) -> BTreeSet<RoleName> {
    let is_supervisors = proposal.cause.is_some() && proposal.intent != Intent::Resume;
    let deadline = if is_supervisors { |it: Issued| it.expires_at } else { Issued::renewal };
    let mut expiring = environment.roles_with_certificates_past(deadline, Timestamp::now());
    match (&proposal.intent, &proposal.reviewed) {
        (_, Some(reviewed)) => expiring.retain(|name| {
            let role = reviewed.pending.revision.target.blueprint.roles.get(name);
            let tls = role.and_then(|it| it.role_config.tls.as_ref());
            tls.is_some_and(|it| it.serial > reviewed.revision)
        }),
        (Intent::Retry(_) | Intent::Suspend(_) | Intent::Restore(_), _) => expiring.clear(),
        // A restore has no phases, so neither can the rest of one.
        _ if environment.active.as_ref().is_some_and(|it| !it.target.restores.is_empty()) => {
            expiring.clear()
        }
        _ => {}
    }
    expiring
}

/// Warns of the renewals that have become due since a stored plan was made.
pub(super) fn missed_by_stored_plan(
    environment: &Environment,
    renewed: &BTreeSet<RoleName>,
) -> Vec<String> {
    let all = environment.roles_with_certificates_past(Issued::renewal, Timestamp::now());
    let warning = |role| {
        format!(
            "WARNING: the certificates of {role} are due, and the stored plan does not renew them. \
             Run `ancor environment commit` again afterwards"
        )
    };
    all.difference(renewed).map(warning).collect()
}

/// Plans with every renewal that the change's waivers permit, so that none blocks other work.
pub(super) fn where_possible(
    due: &BTreeSet<RoleName>,
    plan: impl Fn(BTreeSet<RoleName>) -> Result<Draft>,
) -> Result<Draft> {
    let mut renewed = due.clone();
    let mut draft = loop {
        match plan(renewed.clone()) {
            Err(Error::Plan(error)) if !renewed.is_empty() => {
                let is_to_blame = |role: &RoleName| error.downtime().contains(role);
                let is_known = renewed.iter().any(is_to_blame);
                renewed.retain(|role| is_known && !is_to_blame(role));
            }
            draft => break draft?,
        }
    };
    draft.plan.notes.extend(due.difference(&renewed).map(|role| {
        format!(
            "WARNING: the certificates of {role} are due, and this change does not renew them. \
             `ancor secret rotate {role}.certificate` shows what that needs"
        )
    }));
    Ok(draft)
}
