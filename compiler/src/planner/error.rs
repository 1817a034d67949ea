//! The errors that explain why there is no plan, and their diagnostics.

use std::collections::BTreeSet;
use std::{fmt, slice};

use crate::diagnostic::{Diagnostic, Span};
use crate::name::{RoleName, SiteName};
use crate::requirement::Spec;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    #[error(
        "this change restarts the only instance of {roles}, which is downtime. Give it a second \
         instance, or a `reload` hook if only its data changes, or accept the downtime with \
         --allow-downtime",
        roles = quoted(.0)
    )]
    Downtime(Vec<RoleName>),
    #[error(
        "this change stops the only instance of {roles} to hand its volume, host or public \
         port to the replacement, which is downtime. Give the role a `failover` or a second \
         instance, add a host to its pool, or accept the downtime with --allow-downtime",
        roles = quoted(.0)
    )]
    Handover(Vec<RoleName>),
    #[error(
        "this change fails {roles} over, so its writes pause until the importers have the new \
         master. Accept that with --allow-downtime",
        roles = quoted(.0)
    )]
    Failover(Vec<RoleName>),
    #[error(
        "this change replaces a secret that {roles} shares with its importers, so requests between \
         them fail until both sides have the new one. Accept that with --allow-downtime, or use an \
         implementation that `accepts_several_secrets`",
        roles = quoted(.0)
    )]
    SecretSwap(Vec<RoleName>),
    #[error(
        "a restore takes {roles} out of service until the data is loaded. Accept that with \
         --allow-downtime",
        roles = quoted(.0)
    )]
    Restore(Vec<RoleName>),
    #[error(
        "a backup stops the only instance of {roles} to copy its volumes, which is downtime. Give \
         it `backup` and `restore` hooks, or accept the downtime with --allow-downtime",
        roles = quoted(.0)
    )]
    Backup(Vec<RoleName>),
    #[error(
        "a restore into {instances} did not finish, so its data may be half overwritten. Finish the \
         restore with `ancor environment commit`, restore another backup, or keep the data as it is \
         with --allow-data-loss",
        instances = quoted_few(.0)
    )]
    HalfRestored(Vec<String>),
    #[error(
        "this change destroys {instances}, which is `stateful`, and its data with it. Leave its \
         role as it is, or accept the loss with --allow-data-loss",
        instances = quoted_few(.0)
    )]
    DataLoss(Vec<String>),
    #[error(
        "the volume {volumes} is gone from its site, so its instance would start with no data. Put \
         the volume back, or accept an empty one with --allow-data-loss",
        volumes = quoted_few(.0)
    )]
    LostVolume(Vec<String>),
    #[error(
        "this change destroys the replica {replicas}, which may have the last copy of the data, \
         since its master is not healthy. Run `ancor environment repair` first, or accept the loss \
         with --allow-data-loss",
        replicas = quoted_few(.0)
    )]
    LastCopy(Vec<String>),
    #[error(
        "the master {masters} does not run, so the new replica that is to take its place would \
         have no data. Run `ancor environment repair` first, or accept an empty master with \
         --allow-data-loss",
        masters = quoted_few(.0)
    )]
    EmptyPromotion(Vec<String>),
    #[error(
        "restarting `{0}` would restart its importers, and their importers, too many times. Give \
         one of these roles a `reload` hook"
    )]
    Cascade(RoleName),
    #[error("the system that is asked for would itself break {0}")]
    Unreachable(Rule),
    /// No order satisfies all of these rules, but some order satisfies any smaller subset.
    #[error("no order of this change keeps {}", listed(.0))]
    Conflict(Vec<Rule>),
    /// The search reached its effort limit. These rules blocked some of its moves.
    #[error(
        "no order was found for this change, though there may be one. The search was blocked by {}",
        listed(.0)
    )]
    NoOrder(Vec<Rule>),
}

/// A condition that must hold after every step.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Constraint(String),
    /// A site, and the number of instances that it can hold for this environment.
    Capacity(SiteName, u32),
    Availability(RoleName),
}

impl PlanError {
    /// The roles for which `--allow-downtime` would waive this error.
    pub fn downtime(&self) -> &[RoleName] {
        match self {
            PlanError::Downtime(roles)
            | PlanError::Handover(roles)
            | PlanError::Failover(roles)
            | PlanError::Restore(roles)
            | PlanError::Backup(roles)
            | PlanError::SecretSwap(roles) => roles,
            _ => &[],
        }
    }

    /// Whether `--allow-data-loss` would waive this error.
    pub fn is_data_loss(&self) -> bool {
        use PlanError::{DataLoss, EmptyPromotion, HalfRestored, LastCopy, LostVolume};
        matches!(
            self,
            DataLoss(_) | LostVolume(_) | LastCopy(_) | EmptyPromotion(_) | HalfRestored(_)
        )
    }

    /// Returns the error with labels that point into the spec, if the error is about rules.
    pub fn diagnostic(&self, spec: &Spec) -> Option<Diagnostic> {
        let (code, rules) = match self {
            PlanError::Unreachable(rule) => ("target-breaks-constraint", slice::from_ref(rule)),
            PlanError::Conflict(rules) => ("conflict", rules.as_slice()),
            PlanError::NoOrder(rules) => ("no-order-found", rules.as_slice()),
            _ => return None,
        };
        let label = |rule: &Rule| match rule {
            Rule::Constraint(text) => {
                let (_, span) = spec.constraints.iter().find(|it| it.0.text == *text)?;
                Some((*span, "this must hold after every step".into()))
            }
            Rule::Availability(role) => Some((
                spec[spec.role(role)?].rollout_span,
                format!("`{role}` must keep enough instances ready"),
            )),
            Rule::Capacity(site, capacity) => {
                Some((*spec.sites.get(site)?, format!("has room for {capacity}")))
            }
        };
        let mut error = spec.error(code, Span::default(), self.to_string());
        error.labels = rules.iter().filter_map(label).collect();
        let remedies: BTreeSet<_> = rules.iter().map(Rule::remedy).collect();
        let remedies = remedies.into_iter().collect::<Vec<_>>().join("; or ");
        error.with_help(match self {
            PlanError::Unreachable(_) => format!("choose different instance counts; or {remedies}"),
            _ if rules.is_empty() => "make the change in smaller edits".into(),
            _ => format!("{remedies}; or make the change in smaller edits"),
        });
        Some(error)
    }
}

impl Rule {
    fn remedy(&self) -> String {
        match self {
            Rule::Constraint(_) => "loosen a constraint".into(),
            Rule::Capacity(site, _) => format!("raise the `capacity` of `{site}` in ancor.yaml"),
            Rule::Availability(role) => {
                format!("raise `max_unavailable` of `{role}`, or add --allow-downtime={role}")
            }
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Rule::Constraint(text) => write!(f, "`{text}`"),
            Rule::Capacity(site, capacity) => {
                write!(f, "the capacity of `{site}` (room for {capacity})")
            }
            Rule::Availability(role) => write!(f, "the availability of `{role}`"),
        }
    }
}

fn quoted(names: &[impl fmt::Display]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// Names only the first few, because a role may have thousands of instances.
fn quoted_few(names: &[String]) -> String {
    match names.split_at_checked(10) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", quoted(first), rest.len()),
        _ => quoted(names),
    }
}

fn listed(rules: &[Rule]) -> String {
    match rules {
        [] => "every import satisfied".into(),
        _ => rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(" and "),
    }
}
