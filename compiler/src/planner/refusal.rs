//! Which rules a search must keep, and why there is no plan when there is none.

use std::collections::BTreeSet;
use std::{fmt, slice};

use super::cast::Role;
use super::draft::{Attempt, Blocked, Draft};
use super::impasse;
use super::search::{Group, Outcome, search};
use crate::conflict;
use crate::diagnostic::{Diagnostic, Span};
use crate::name::{RoleName, SiteName};
use crate::plan::Waivers;
use crate::requirement::Spec;

/// How many steps a search may undo. It settles any change of a few instances, in well under a second.
const EFFORT: usize = 400_000;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    #[error(
        "this change restarts the only instance of {roles}, which is downtime. Give it a `reload` \
         hook or a second instance, or accept the downtime with --allow-downtime",
        roles = quoted(.0)
    )]
    Downtime(Vec<RoleName>),
    #[error(
        "this change stops the only instance of {roles} before its replacement can have its volume \
         or its host, which is downtime. Accept that with --allow-downtime, or give the role a `failover` or its pool a host",
        roles = quoted(.0)
    )]
    Handover(Vec<RoleName>),
    #[error(
        "this change fails {roles} over, so its writes pause until the importers have the new master. \
         Accept that with --allow-downtime",
        roles = quoted(.0)
    )]
    Failover(Vec<RoleName>),
    #[error(
        "this change replaces a secret that {roles} shares with its importers, so requests between \
         them fail until both sides have the new one. Accept that with --allow-downtime",
        roles = quoted(.0)
    )]
    SecretSwap(Vec<RoleName>),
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
        "this change destroys the replica {replicas}, which may have the last copy of the data, since its \
         master is not healthy. Run `ancor environment repair` first, or accept the loss with --allow-data-loss",
        replicas = quoted_few(.0)
    )]
    LastCopy(Vec<String>),
    #[error(
        "the master {masters} does not run, so the new replica that is to take its place would have no \
         data. Run `ancor environment repair` first, or accept an empty master with --allow-data-loss",
        masters = quoted_few(.0)
    )]
    EmptyPromotion(Vec<String>),
    #[error(
        "restarting `{0}` restarts its importers over and over, and theirs in turn. Give one of \
         these roles a `reload` hook"
    )]
    Cascade(RoleName),
    #[error("the system that is asked for would itself break {0}")]
    Unreachable(Rule),
    /// No order keeps all of these, and some order keeps any fewer.
    #[error("no order of this change keeps {}", listed(.0))]
    Conflict(Vec<Rule>),
    /// The search gave up. These stood in its way.
    #[error("no order was found for this change, though there may be one. In the way: {}", listed(.0))]
    NoOrder(Vec<Rule>),
}

/// Something that must hold after every step, and that a change can be at odds with.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Constraint(String),
    /// With the room that the site has for this environment.
    Capacity(SiteName, u32),
    Availability(RoleName),
}

/// What the search in progress may do, and what it has met.
#[derive(Default)]
pub(super) struct Terms {
    kept: Kept,
    /// The rules that have blocked a move.
    blamed: BTreeSet<Rule>,
    /// Whether the move in progress may cause downtime that is allowed.
    pub concedes: bool,
    /// Whether it may reconfigure or stop importers that are leaving too.
    pub is_pressed: bool,
    /// Whether replacements go before growth, which could take the room that they need.
    pub grows_last: bool,
    /// A withdrawn member that is listed again for as long as others restart.
    pub standing_by: Option<usize>,
    /// How many restarts the move is nested in.
    pub depth: usize,
    pub cascade: Option<RoleName>,
    pub effort: usize,
}

#[derive(Clone)]
enum Kept {
    AllBut(Waivers),
    Only(Vec<Rule>),
}

impl Default for Kept {
    fn default() -> Self {
        Kept::AllBut(Waivers::default())
    }
}

impl Terms {
    pub fn allows_downtime(&self) -> bool {
        !matches!(&self.kept, Kept::AllBut(it) if !it.any_downtime && it.downtime.is_empty())
    }

    /// Lets a move break a rule, if the search need not keep it.
    pub fn set_aside(&mut self, rule: Rule) -> Attempt {
        let is_kept = match (&self.kept, &rule) {
            (Kept::AllBut(waivers), Rule::Availability(role)) => !waivers.allow_downtime(role),
            (Kept::AllBut(_), _) => true,
            (Kept::Only(rules), _) => rules.contains(&rule),
        };
        if is_kept {
            self.blamed.insert(rule);
        } else if self.concedes || !matches!(rule, Rule::Availability(_)) {
            return Ok(());
        }
        Err(Blocked)
    }
}

/// Adds a group's steps to the draft. Downtime is a last resort, even where it is allowed.
pub(super) fn order_or_explain(
    draft: &mut Draft,
    group: &Group,
    waivers: &Waivers,
) -> Result<(), PlanError> {
    if let Some(rules) = impasse::find(draft, group, waivers) {
        return Err(PlanError::Conflict(rules));
    }
    let start = draft.mark();
    let mut outcome = try_keeping(draft, group, Kept::default(), EFFORT)?;
    let is_waived =
        |rule: &Rule| matches!(rule, Rule::Availability(it) if waivers.allow_downtime(it));
    if outcome != Outcome::Found && draft.terms.blamed.iter().any(is_waived) {
        outcome = try_keeping(draft, group, Kept::AllBut(waivers.clone()), EFFORT)?;
    }
    if outcome == Outcome::Found {
        draft.settle();
        return Ok(());
    }

    let mut rules: Vec<_> = draft.terms.blamed.iter().cloned().collect();
    if outcome == Outcome::Exhausted {
        rules = conflict::smallest(&rules, |rules| {
            let outcome = try_keeping(draft, group, Kept::Only(rules.to_vec()), EFFORT / 4);
            draft.undo(start);
            outcome == Ok(Outcome::Exhausted)
        });
    }
    let any_downtime = Kept::AllBut(Waivers { any_downtime: true, ..Waivers::default() });
    if rules.iter().all(|rule| matches!(rule, Rule::Availability(_)))
        && try_keeping(draft, group, any_downtime, EFFORT)? == Outcome::Found
    {
        let roles = draft.cast.roles.iter().enumerate();
        let down = roles.filter(|(role, it)| {
            draft.progress(*role).has_downtime && !waivers.allow_downtime(it.name)
        });
        let hands_over = |role: &Role| {
            draft.cast.members[role.members()].iter().any(|it| !it.holders.is_empty())
        };
        let (swapped, restarted): (Vec<_>, Vec<_>) =
            down.map(|(_, it)| it).partition(|it| hands_over(it));
        let names = |roles: Vec<&Role>| roles.into_iter().map(|it| it.name.clone()).collect();
        return Err(match swapped.is_empty() {
            true => PlanError::Downtime(names(restarted)),
            false => PlanError::Handover(names(swapped)),
        });
    }
    match outcome {
        Outcome::Exhausted => Err(PlanError::Conflict(rules)),
        _ => Err(PlanError::NoOrder(rules)),
    }
}

fn try_keeping(
    draft: &mut Draft,
    group: &Group,
    kept: Kept,
    effort: usize,
) -> Result<Outcome, PlanError> {
    draft.terms = Terms { kept, ..Terms::default() };
    let mut outcome = search(draft, group, effort / 4);
    let has_met_a_count = draft.terms.blamed.iter().any(|it| !matches!(it, Rule::Availability(_)));
    if outcome == Outcome::GaveUp && has_met_a_count {
        draft.terms.grows_last = true;
        outcome = search(draft, group, effort);
    }
    draft.terms.cascade.take().map_or(Ok(outcome), |role| Err(PlanError::Cascade(role)))
}

impl PlanError {
    /// The roles whose downtime it is about.
    pub fn downtime(&self) -> &[RoleName] {
        match self {
            PlanError::Downtime(roles)
            | PlanError::Handover(roles)
            | PlanError::Failover(roles)
            | PlanError::SecretSwap(roles) => roles,
            _ => &[],
        }
    }

    /// Whether `--allow-data-loss` would waive it.
    pub fn is_data_loss(&self) -> bool {
        use PlanError::{DataLoss, EmptyPromotion, LastCopy, LostVolume};
        matches!(self, DataLoss(_) | LostVolume(_) | LastCopy(_) | EmptyPromotion(_))
    }

    /// The error at the places in the spec that it is about, if it is about any.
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
                format!("`{role}` must keep enough ready"),
            )),
            Rule::Capacity(site, room) => {
                Some((*spec.sites.get(site)?, format!("has room for {room}")))
            }
        };
        let mut error = Diagnostic::error(spec.source(), code, Span::default(), self.to_string());
        error.labels = rules.iter().filter_map(label).collect();
        let remedies: BTreeSet<_> = rules.iter().map(Rule::remedy).collect();
        let remedies = remedies.into_iter().collect::<Vec<_>>().join("; or ");
        error.with_help(match self {
            PlanError::Unreachable(_) => format!("ask for other counts; or {remedies}"),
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
            Rule::Capacity(site, room) => write!(f, "the capacity of `{site}` (room for {room})"),
            Rule::Availability(role) => write!(f, "the availability of `{role}`"),
        }
    }
}

fn quoted(names: &[impl fmt::Display]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// A role may have thousands of instances.
fn quoted_few(names: &[String]) -> String {
    match names.split_at_checked(10) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", quoted(first), rest.len()),
        _ => quoted(names),
    }
}

fn listed(rules: &[Rule]) -> String {
    match rules {
        [] => "every import filled".into(),
        _ => rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(" and "),
    }
}
