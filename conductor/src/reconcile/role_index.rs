//! Groups instances by role and index, and summarizes the health of each role and site.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::system::{Instance, Phase};

use super::remedy::is_ready;
use super::{RoundContext, role_index_key};
use crate::state::{Health, Verdict};

/// The instances that share a role and an index. There are several during a replacement.
pub(super) struct RoleIndex<'a> {
    pub key: String,
    pub role: &'a RoleBlueprint,
    /// The instance that is serving, or else the one that is closest to serving.
    pub current: &'a Instance,
    pub members: Vec<&'a Instance>,
}

#[derive(Default)]
pub(super) struct HealthSummary<'a> {
    /// `serving` roles have a healthy member in service. `down` roles have lost their last one.
    pub serving: BTreeSet<&'a RoleName>,
    pub down: BTreeSet<&'a RoleName>,
    /// The roles that are down, or whose importers still list a failed member.
    pub unhealthy: BTreeSet<&'a RoleName>,
    /// The sites where most instances are reachable.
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
            // A replica that is being promoted is handled as part of its master's index.
            members.retain(|it| it.promoted_to.is_none());
            for members in members.chunk_by(|a, b| a.placement.index == b.placement.index) {
                let rank = |it: &&&Instance| {
                    (!is_ready(it), it.failure.is_none() && it.error.is_none(), it.leaving)
                };
                if members.iter().any(|it| !it.leaving)
                    && let Some(&current) = members.iter().min_by_key(rank)
                {
                    let key = role_index_key(current);
                    indexes.push(RoleIndex { key, role, current, members: members.into() });
                }
            }
        }
        indexes
    }

    pub(super) fn health_summary(&self, indexes: &[RoleIndex<'a>]) -> HealthSummary<'a> {
        let (mut health, mut machines) = (HealthSummary::default(), BTreeMap::<_, i64>::new());
        for &RoleIndex { current, .. } in indexes {
            let (role, verdict) = (&current.placement.role, self.verdict(current));
            health.serving.extend(self.serves(current).then_some(role));
            // An instance that an unfinished change has not started is waiting for the next intent.
            // If its role counted as down, it would block that intent.
            let has_begun = current.phase == Phase::Ready
                || current.failure.is_some()
                || current.error.is_some();
            health.down.extend(has_begun.then_some(role));
            let is_failing_in_service = is_ready(current)
                && verdict.is_some_and(|it| it.health() == Health::Failed)
                && !self.is_given_up(current);
            health.unhealthy.extend(is_failing_in_service.then_some(role));
            *machines.entry((&current.placement.site, current.placement.address)).or_default() +=
                verdict.map_or(0, |it| if it == Verdict::Unreachable { -1 } else { 1 });
        }
        // A shared host counts once, however many instances it has.
        let mut balance = BTreeMap::<_, i64>::new();
        machines
            .into_iter()
            .for_each(|((site, _), it)| *balance.entry(site).or_default() += it.signum());
        health.down = &health.down - &health.serving;
        health.unhealthy.extend(&health.down);
        health.answering.extend(balance.into_iter().filter(|it| it.1 > 0).map(|it| it.0));
        health
    }
}
