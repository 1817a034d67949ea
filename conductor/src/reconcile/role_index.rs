//! An environment's instances by role and index, and how each role is doing.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::system::{Instance, Phase};

use super::remedy::is_ready;
use super::{RoundContext, slot_of};
use crate::state::health::{Health, Verdict};

/// One role and index. During a replacement it has several instances.
pub(super) struct RoleIndex<'a> {
    pub key: String,
    pub role: &'a RoleBlueprint,
    /// The instance that does its work, or is nearest to that.
    pub current: &'a Instance,
    pub members: Vec<&'a Instance>,
}

#[derive(Default)]
pub(super) struct HealthSummary<'a> {
    /// The roles with a member that is healthy and in service, and those that have lost their last.
    pub serving: BTreeSet<&'a RoleName>,
    pub down: BTreeSet<&'a RoleName>,
    /// Those too whose importers have a member that has failed, and is yet to be dealt with.
    pub unhealthy: BTreeSet<&'a RoleName>,
    /// The sites where most instances answer.
    pub answering: BTreeSet<&'a SiteName>,
}

impl<'a> RoundContext<'a> {
    pub(super) fn indexes(&self) -> Vec<RoleIndex<'a>> {
        let mut indexes = Vec::new();
        for (name, mut members) in self.model.by_role() {
            let Some(role) = self.target.blueprint.roles.get(name).filter(|it| !it.is_external())
            else {
                continue;
            };
            // A replica that is being promoted is its master's concern.
            members.retain(|it| it.promoted_to.is_none());
            for members in members.chunk_by(|a, b| a.placement.index == b.placement.index) {
                let rank = |it: &&&Instance| {
                    (!is_ready(it), it.failure.is_none() && it.error.is_none(), it.leaving)
                };
                if let Some(&current) =
                    members.iter().min_by_key(rank).filter(|_| members.iter().any(|it| !it.leaving))
                {
                    indexes.push(RoleIndex {
                        key: slot_of(current),
                        role,
                        current,
                        members: members.into(),
                    });
                }
            }
        }
        indexes
    }

    pub(super) fn health_summary(&self, indexes: &[RoleIndex<'a>]) -> HealthSummary<'a> {
        let (mut health, mut balance) = (HealthSummary::default(), BTreeMap::<_, i64>::new());
        for &RoleIndex { current, .. } in indexes {
            let (role, verdict) = (&current.placement.role, self.verdict(current));
            health.serving.extend(self.serves(current).then_some(role));
            // What an unfinished change has yet to start is waiting for the next order, and must not hold that up.
            let has_begun = current.phase == Phase::Ready
                || current.failure.is_some()
                || current.error.is_some();
            health.down.extend(has_begun.then_some(role));
            let is_failing_in_service = is_ready(current)
                && verdict.is_some_and(|it| it.health() == Health::Failed)
                && !self.is_given_up(current);
            health.unhealthy.extend(is_failing_in_service.then_some(role));
            *balance.entry(&current.placement.site).or_default() +=
                verdict.map_or(0, |it| if it == Verdict::Unreachable { -1 } else { 1 });
        }
        health.down = &health.down - &health.serving;
        health.unhealthy.extend(&health.down);
        health.answering.extend(balance.into_iter().filter(|it| it.1 > 0).map(|it| it.0));
        health
    }
}
