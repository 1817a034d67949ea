//! `Proposal`, which says what the compiler must plan, and its constructors.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::{Digest, InstanceId, SiteName};
use ancor_compiler::plan::Waivers;
use ancor_compiler::target::Purpose;

use super::{PlannedDrain, Repairs, Reviewed, roles_down};
use crate::change::ChangeError;
use crate::reconcile::SupervisorIntent;
use crate::state::{Checks, Environment, Revision, SpecSource};
use crate::{Error, Result};

pub(crate) struct Proposal {
    pub site: Option<SiteName>,
    pub blueprint: Blueprint,
    pub spec_source: Option<SpecSource>,
    /// Files that the store may not have yet.
    pub bundles: BTreeMap<Digest, Bundle>,
    /// Sealed secrets that a new environment starts with, by reference.
    pub secrets: BTreeMap<String, String>,
    pub intent: Intent,
    pub waivers: Waivers,
    /// A stored plan, which must run as it was shown.
    pub reviewed: Option<Reviewed>,
    pub warnings: Vec<Diagnostic>,
    pub notes: Vec<String>,
    pub cause: Option<String>,
    /// Recent checks. If this is `Some`, even of an empty map, planning checks no instance.
    pub checks: Option<Checks>,
    /// Instances that the change has seen fail a check.
    pub suspects: BTreeSet<InstanceId>,
    /// `None` if the supervisor has already decided what to do about failed instances.
    pub repairs: Option<Repairs>,
    /// True if a rollback may restore secrets that have been replaced.
    pub restore_secrets: bool,
    /// What a drain knows about hosts that the hosts and the store do not know yet.
    pub planned_drain: Option<PlannedDrain>,
}

impl Proposal {
    /// Proposes a change to the instances that keeps the spec.
    pub fn modifying(environment: &Environment, intent: Intent) -> Result<Self> {
        Ok(Self::from_revision(environment, Some(base_revision(environment)?), intent))
    }

    pub fn resuming(environment: &Environment) -> Result<Self> {
        let latest = environment.latest().ok_or(ChangeError::NothingPlanned)?;
        let waivers = environment.active.as_ref().map(|it| it.waivers.clone()).unwrap_or_default();
        let cause = environment.active.as_ref().and_then(|it| it.cause.clone());
        let proposal = Self::from_revision(environment, Some(latest), Intent::Resume);
        Ok(Self { waivers, cause, ..proposal })
    }

    /// Proposes a repair or a replacement during an unfinished change, which is then resumed.
    pub fn interrupting(environment: &Environment) -> Result<Self> {
        Ok(Self {
            notes: vec!["this also resumes the unfinished change".into()],
            repairs: Some(Repairs { are_requested: true, ..Repairs::default() }),
            ..Self::resuming(environment)?
        })
    }

    pub fn ordered(environment: &Environment, decided: &SupervisorIntent) -> Result<Self> {
        if decided.revision != environment.header.revision {
            let (environment, holder) = (environment.name.clone(), "someone else".into());
            return Err(Error::Locked { environment, holder });
        }
        let (intent, mut waivers) = (decided.intent.clone(), Waivers::default());
        let revision =
            (intent != Intent::Teardown).then(|| base_revision(environment)).transpose()?;
        if let (Intent::Repair(faults), Some(revision)) = (&intent, revision) {
            waivers.downtime = roles_down(&environment.model, &revision.target.blueprint, faults);
            // After an interrupted failover, the importers do not know the new master yet, so the
            // downtime that the failover was allowed continues.
            let unfinished = environment.active.iter().filter(|it| it.cause.is_some());
            waivers.downtime.extend(unfinished.flat_map(|it| it.waivers.downtime.clone()));
        }
        let (cause, checks) = (Some(decided.cause()), Some(decided.checks.clone()));
        let proposal = Self::from_revision(environment, revision, intent);
        Ok(Self { waivers, cause, checks, repairs: None, ..proposal })
    }

    pub(crate) fn from_plan(environment: &Environment, reviewed: Reviewed) -> Self {
        let pending = &reviewed.pending;
        let proposal = Self::from_revision(environment, Some(&pending.revision), Intent::Resume);
        Self {
            site: pending.revision.site.clone().or(proposal.site.clone()),
            waivers: pending.plan.waivers.clone(),
            reviewed: Some(reviewed),
            ..proposal
        }
    }

    pub fn from_revision(
        environment: &Environment,
        revision: Option<&Revision>,
        intent: Intent,
    ) -> Self {
        Self {
            site: environment.latest().and_then(|latest| latest.site.clone()),
            blueprint: revision.map(|it| it.target.blueprint.clone()).unwrap_or_default(),
            spec_source: revision.and_then(|it| it.spec_source.clone()),
            bundles: BTreeMap::new(),
            secrets: BTreeMap::new(),
            intent,
            waivers: Waivers::default(),
            reviewed: None,
            warnings: Vec::new(),
            notes: Vec::new(),
            cause: None,
            checks: None,
            suspects: BTreeSet::new(),
            repairs: Some(Repairs::default()),
            restore_secrets: false,
            planned_drain: None,
        }
    }
}

/// Returns the committed revision, on which scaling, replacing and repairing are based. Fails if
/// using it would undo an unfinished change of the spec. During an unfinished rotation of secrets,
/// returns the active revision, so that those changes continue the rotation.
pub(crate) fn base_revision(environment: &Environment) -> Result<&Revision> {
    let Environment { name, committed, active, .. } = environment;
    let spec = |it: &Revision| it.target.blueprint.without_versions();
    let is_operation = |purpose| {
        use Purpose::{Converge, Replace, Restart, Rotate, Scale};
        matches!(purpose, Scale | Replace | Rotate | Restart | Converge)
    };
    match (committed, active) {
        (Some(committed), None) => Ok(committed),
        (Some(_), Some(new)) if new.target.purpose == Purpose::RotateSecrets => Ok(new),
        (Some(old), Some(new)) if spec(new) == spec(old) => Ok(old),
        // Such a change has another spec only if it continues the rotation of a parameter.
        (Some(_), Some(new)) if is_operation(new.target.purpose) => Ok(new),
        (_, Some(_)) => Err(ChangeError::UnfinishedChange { environment: name.clone() }.into()),
        (None, None) => Err(ChangeError::NothingDeployed { environment: name.clone() }.into()),
    }
}
