//! An environment's instances by role and index, and how each role is doing.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::system::{Instance, Phase};

use super::remedy::is_sound;
use super::{RoundContext, slot_of};
use crate::state::health::{Health, Verdict};

/// One role and index. During a replacement it has several instances.
pub(super) struct Slot<'a> {
    pub key: String,
    pub role: &'a RoleBlueprint,
    /// The instance that does its work, or is nearest to that.
    pub holder: &'a Instance,
    pub members: Vec<&'a Instance>,
}

#[derive(Default)]
pub(super) struct Census<'a> {
    /// The roles with a member that is healthy and in service, and those that have lost their last.
    pub serving: BTreeSet<&'a RoleName>,
    pub down: BTreeSet<&'a RoleName>,
    /// Those too whose importers have a member that has failed, and is yet to be dealt with.
    pub troubled: BTreeSet<&'a RoleName>,
    /// The sites where most instances answer.
    pub answering: BTreeSet<&'a SiteName>,
}

impl<'a> RoundContext<'a> {
    pub(super) fn slots(&self) -> Vec<Slot<'a>> {
        let mut slots = Vec::new();
        for (name, mut members) in self.model.by_role() {
            let Some(role) = self.target.blueprint.roles.get(name).filter(|it| !it.is_external())
            else {
                continue;
            };
            // A replica that is being promoted is its master's concern.
            members.retain(|it| it.promoted_to.is_none());
            for members in members.chunk_by(|a, b| a.placement.index == b.placement.index) {
                let rank = |it: &&&Instance| {
                    (!is_sound(it), it.failure.is_none() && it.error.is_none(), it.leaving)
                };
                if let Some(&holder) =
                    members.iter().min_by_key(rank).filter(|_| members.iter().any(|it| !it.leaving))
                {
                    slots.push(Slot {
                        key: slot_of(holder),
                        role,
                        holder,
                        members: members.into(),
                    });
                }
            }
        }
        slots
    }

    pub(super) fn census(&self, slots: &[Slot<'a>]) -> Census<'a> {
        let (mut census, mut balance) = (Census::default(), BTreeMap::<_, i64>::new());
        for &Slot { holder, .. } in slots {
            let (role, verdict) = (&holder.placement.role, self.verdict(holder));
            census.serving.extend(self.serves(holder).then_some(role));
            // What an unfinished change has yet to start is waiting for the next order, and must not hold that up.
            let has_begun =
                holder.phase == Phase::Ready || holder.failure.is_some() || holder.error.is_some();
            census.down.extend(has_begun.then_some(role));
            let misleads = is_sound(holder)
                && verdict.is_some_and(|it| it.health() == Health::Failed)
                && !self.is_given_up(holder);
            census.troubled.extend(misleads.then_some(role));
            *balance.entry(&holder.placement.site).or_default() +=
                verdict.map_or(0, |it| if it == Verdict::Unreachable { -1 } else { 1 });
        }
        census.down = &census.down - &census.serving;
        census.troubled.extend(&census.down);
        census.answering.extend(balance.into_iter().filter(|it| it.1 > 0).map(|it| it.0));
        census
    }
}
