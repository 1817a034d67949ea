//! Which instances have failed, and which of them to withdraw or repair now.

use std::collections::BTreeSet;

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::InstanceId;
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::{Failure, Faults, Instance};

use super::memory::since;
use super::remedy::{Next, is_sound};
use super::slots::Slot;
use super::{ChangeStatus, Decision, DecisionKind, Mode, RoundContext, SupervisorIntent, cause};
use crate::state::health::Verdict;

pub(super) const SETTLE: &str = "settle";

const SETTLES_BEFORE_ALERT: u32 = 2;
/// A repair that has held for this many intervals has worked.
const STABLE: u32 = 60;
/// The most checks that a user who has asked for a repair waits for.
const DEMANDED_CHECKS: u32 = 3;

/// A slot that has failed.
struct RepairCandidate<'a> {
    slot: &'a Slot<'a>,
    why: String,
    next: Next,
    /// Whether a role that it needs has to come first.
    is_excused: bool,
    /// Whether it has importers, and they have another member.
    can_be_withdrawn: bool,
    /// Whether a plan can leave it as it is.
    can_be_left: bool,
}

impl RoundContext<'_> {
    pub(super) fn repair(&mut self) -> Option<SupervisorIntent> {
        let (slots, blueprint) = (self.slots(), &self.target.blueprint);
        self.close_cases(&slots);
        let census = self.census(&slots);
        let (mut patients, mut waiting) = (Vec::new(), Vec::new());
        for slot in slots.iter().filter(|it| !self.serves(it.holder)).collect::<Vec<_>>() {
            let (holder, verdict) = (slot.holder, self.verdict(slot.holder));
            let (name, role) = (&holder.placement.name, &holder.placement.role);
            let (is_doubtful, has_peer) = (
                is_sound(holder) && verdict == Some(Verdict::Failing),
                census.serving.contains(role),
            );
            let cause = match is_doubtful {
                true => cause::of_failing(blueprint, &census.troubled, role).filter(|_| !has_peer),
                false => cause::of_dead(blueprint, &census.down, role),
            };
            if let Some(cause) = cause.filter(|_| verdict != Some(Verdict::Unreachable)) {
                waiting.push(self.decision(
                    DecisionKind::Wait,
                    name,
                    format!("it depends on `{cause}`, which comes first"),
                ));
            }
            if is_doubtful && cause.is_some() {
                self.memory.streaks.remove(&holder.placement.id);
                continue;
            }
            let Some(why) = self.failure_of(holder, slot.role) else { continue };
            // Only its cloud doubts an instance with `user_data`, and one that is withdrawn can only be replaced.
            let is_lone = census.answering.contains(&holder.placement.site)
                && !(slot.role.build.method.is_immutable() && self.may_come_back(holder))
                && (has_peer || self.can_fail_over(slot.role));
            let is_believed =
                if let Mode::Demanded { force } = self.input.mode { force } else { is_lone };
            if is_sound(holder) && verdict == Some(Verdict::Unreachable) && !is_believed {
                let reason = format!("{why}. It may be serving, and is left as it is");
                waiting.push(self.decision(DecisionKind::Failed, name, reason));
                continue;
            }
            let next = self.open_case(slot, &why);
            // One that is never repaired is left out only once it holds up a change.
            if slot.role.policy.repair.actions.is_empty() && holder.error.is_none() {
                continue;
            }
            let importers: Vec<_> = blueprint
                .roles
                .values()
                .filter(|it| it.role_config.imports.contains_key(role))
                .collect();
            let can_be_withdrawn = has_peer
                && !importers.is_empty()
                && importers.iter().all(|it| !it.build.method.is_immutable());
            // Being left costs it its access, and it may be all that answers outsiders.
            let is_last_resort =
                slot.role.is_public && !has_peer && !verdict.is_some_and(Verdict::is_dead);
            let can_be_left = can_be_withdrawn || (importers.is_empty() && !is_last_resort);
            patients.push(RepairCandidate {
                slot,
                why,
                next,
                is_excused: cause.is_some(),
                can_be_withdrawn,
                can_be_left,
            });
        }
        self.say_once("waiting", waiting);
        self.treat(&patients).or_else(|| self.settle(&patients))
    }

    /// Why it has failed, once that is certain enough.
    pub(super) fn failure_of(&self, holder: &Instance, role: &RoleBlueprint) -> Option<String> {
        if !is_sound(holder) {
            let interrupted =
                holder.restarts_for_withdrawal.then(|| "its restart has not ended".into());
            return holder.failure.clone().or(holder.error.clone()).or(interrupted);
        }
        let (id, after) = (&holder.placement.id, role.policy.repair.after);
        let (check, streak) = (self.input.checks.get(id)?, self.memory.streaks.get(id)?);
        let (count, needed) = match check.verdict {
            Verdict::Unreachable => (streak.unknown, 2 * after),
            // No further check can show that a process which has exited is running.
            Verdict::Exited | Verdict::Stopped => (streak.failed, 1),
            _ => (streak.failed, after),
        };
        let needed = match self.input.mode {
            Mode::Unattended => needed,
            _ => needed.min(after).min(DEMANDED_CHECKS),
        };
        (count >= needed).then(|| check.detail.clone())
    }

    fn open_case(&mut self, slot: &Slot, why: &str) -> Next {
        let name = &slot.holder.placement.name;
        let known = self.memory.cases.remove(&slot.key);
        if known.as_ref().is_none_or(|it| it.closed_at.is_some()) {
            self.say(DecisionKind::Failed, name, why);
        }
        let mut case = known.unwrap_or_default();
        case.closed_at = None;
        case.passes = match self.verdict(slot.holder) {
            Some(Verdict::Healthy) => case.passes.map(|it| it.saturating_add(1)),
            _ => Some(0),
        };
        let next = self.next_remedy(slot.role, slot.holder, &case);
        if let Next::GiveUp(why) = next
            && !std::mem::replace(&mut case.is_given_up, true)
        {
            let next = match slot.holder.is_being_promoted() {
                true => format!("`ancor instance replace {name} --force` to promote another"),
                false => format!("`ancor instance replace {name}`"),
            };
            let advice = format!(
                "{why}. See `ancor instance logs {name}`, then run `ancor environment repair`, or {next}"
            );
            self.say(DecisionKind::GiveUp, name, advice);
        }
        self.memory.cases.insert(slot.key.clone(), case);
        next
    }

    fn close_cases(&mut self, slots: &[Slot]) {
        let (mut before, now) = (std::mem::take(&mut self.memory.cases), self.input.now);
        for slot in slots {
            let Some(mut case) = before.remove(&slot.key) else { continue };
            if case.closed_at.is_none()
                && self.serves(slot.holder)
                && self.input.status != ChangeStatus::Unfinished
            {
                let is_promoted = case.has_tried_failover
                    && slot.holder.placement.promoted_from.is_some()
                    && case.last.is_none_or(|it| it.0 == Remedy::Replace);
                let how = if is_promoted {
                    Some("promoted")
                } else {
                    case.last.map(|it| it.0.participle())
                };
                let how =
                    how.filter(|_| !case.is_given_up).map(|it| format!(", after it was {it}"));
                let reason = format!("it is healthy and in service{}", how.unwrap_or_default());
                self.say(DecisionKind::Repaired, &slot.holder.placement.name, reason);
                case.closed_at = Some(now);
                if case.is_given_up || is_promoted {
                    case.forgive();
                }
            }
            if case
                .closed_at
                .is_none_or(|it| since(it, now) < STABLE * self.input.settings.interval)
            {
                self.memory.cases.insert(slot.key.clone(), case);
            }
        }
    }

    /// Withdrawing is an order of its own, so that no slow repair holds it up.
    fn treat(&self, patients: &[RepairCandidate]) -> Option<SupervisorIntent> {
        let (mut faults, mut decisions, mut tries) = (Faults::default(), Vec::new(), Vec::new());
        for it in patients.iter().filter(|it| it.can_be_withdrawn && is_sound(it.slot.holder)) {
            let placement = &it.slot.holder.placement;
            faults
                .failed
                .insert(placement.id.clone(), Failure { why: it.why.clone(), remedy: None });
            decisions.push(self.decision(DecisionKind::Withdraw, &placement.name, &it.why));
        }
        let revision = self.input.environment.header.revision;
        let pace = withdrawal_pace(revision, &decisions);
        // After a withdrawal that could not be planned, they are repaired where they are.
        let was_refused = self.memory.paces.contains_key(&pace);
        if was_refused && patients.iter().any(|it| it.can_be_withdrawn && it.has_remedy()) {
            (faults, decisions) = Default::default();
        }
        let (is_withdrawing, postponed) = (!decisions.is_empty(), self.later_waves(patients));
        let is_due = |it: &RepairCandidate| {
            it.has_remedy()
                && !postponed.contains(&it.slot.key)
                && !(is_withdrawing && it.can_be_withdrawn)
        };
        if !is_withdrawing && !patients.iter().any(is_due) {
            return None;
        }
        for it in patients {
            let (remedy, what) = match it.next {
                Next::Try(remedy) | Next::Rejoin(remedy) if is_due(it) => (remedy, it.next),
                Next::FailOver if is_due(it) => (Remedy::Replace, it.next),
                // It stays in the plan, whose steps on it would fail. It is not to blame, so this is no try.
                Next::Try(remedy) | Next::BackOff(remedy) if !it.can_be_left && it.is_excused => {
                    let is_gone = self.verdict(it.slot.holder) == Some(Verdict::Gone);
                    let remedy = if is_gone { remedy } else { remedy.min(Remedy::Restart) };
                    (remedy, Next::Rejoin(remedy))
                }
                _ if postponed.contains(&it.slot.key)
                    || was_refused && is_sound(it.slot.holder) =>
                {
                    continue;
                }
                _ => {
                    faults.failed.extend(it.as_left());
                    continue;
                }
            };
            let Slot { key, role, holder, members } = it.slot;
            let named = members
                .iter()
                .filter(|it| remedy == Remedy::Replace || it.placement.id == holder.placement.id);
            for member in named.filter(|it| !it.is_being_promoted()) {
                faults.failed.insert(
                    member.placement.id.clone(),
                    Failure { why: it.why.clone(), remedy: Some(remedy) },
                );
            }
            let kind = match remedy {
                Remedy::Reconfigure => DecisionKind::Reconfigure,
                Remedy::Restart => DecisionKind::Restart,
                Remedy::Replace if self.can_fail_over(role) => DecisionKind::FailOver,
                Remedy::Replace => DecisionKind::Replace,
            };
            decisions.push(self.decision(kind, &holder.placement.name, &it.why));
            tries.push((key.clone(), what));
        }
        let intent = Intent::Repair(faults);
        // A withdrawal that is refused has no try to count.
        match tries.is_empty() {
            true => self.paced(pace, intent, decisions),
            false => Some(SupervisorIntent { tries, ..self.order_of(intent, decisions) }),
        }
    }

    /// The slots whose repair must wait. An instance that fails its check may still be serving, so a role
    /// has only its `max_in_flight` of them down at once, less those that earlier repairs have left down.
    fn later_waves<'p>(&self, patients: &'p [RepairCandidate]) -> BTreeSet<&'p String> {
        let mut postponed = BTreeSet::new();
        for members in
            patients.chunk_by(|a, b| a.slot.holder.placement.role == b.slot.holder.placement.role)
        {
            let count = self.target.count_of(&members[0].slot.holder.placement.role);
            let wave = members[0].slot.role.rollout.max_in_flight.of(count).max(1);
            let runs =
                |it: &&RepairCandidate| self.verdict(it.slot.holder) == Some(Verdict::Failing);
            let (serving, withdrawn): (Vec<_>, Vec<_>) =
                members.iter().filter(runs).partition(|it| is_sound(it.slot.holder));
            let waiting = serving.into_iter().filter(|it| it.has_remedy());
            postponed
                .extend(waiting.skip(wave.saturating_sub(withdrawn.len())).map(|it| &it.slot.key));
            // Those that are out of every list are no loss, but many of them are a load on what they import.
            let waiting = withdrawn.into_iter().filter(|it| it.has_remedy() && it.can_be_withdrawn);
            postponed.extend(
                waiting.skip(wave.max(self.input.settings.brake_count)).map(|it| &it.slot.key),
            );
        }
        postponed
    }

    /// Ends an unfinished change with what has failed left out, unless that cannot be left out.
    fn settle(&mut self, patients: &[RepairCandidate]) -> Option<SupervisorIntent> {
        let now = format!("withdraw {} ", self.input.environment.header.revision);
        self.memory.paces.retain(|key, _| !key.starts_with("withdraw ") || key.starts_with(&now));
        let is_stuck =
            self.memory.paces.get(SETTLE).is_some_and(|it| it.repeats >= SETTLES_BEFORE_ALERT);
        let alert = is_stuck.then(|| {
            let reason = format!(
                "its last change cannot be finished, and is tried ever later: {}",
                self.obstacle()
            );
            self.decision(DecisionKind::Failed, &self.input.environment.name, reason)
        });
        self.say_once("stuck", alert);
        if self.input.status != ChangeStatus::Unfinished
            || patients.iter().any(|it| !it.can_be_left)
        {
            return None;
        }
        let faults = Faults {
            failed: patients.iter().filter_map(RepairCandidate::as_left).collect(),
            ..Faults::default()
        };
        let revision = format!("revision {}", self.input.environment.header.revision);
        let decision = self.decision(DecisionKind::Settle, revision, "it is unfinished");
        self.paced(SETTLE.into(), Intent::Repair(faults), vec![decision])
    }
}

impl RepairCandidate<'_> {
    fn has_remedy(&self) -> bool {
        matches!(self.next, Next::Try(_) | Next::FailOver | Next::Rejoin(_)) && !self.is_excused
    }

    /// What marks one that has failed to come up, so that it is withdrawn like any other.
    fn as_left(&self) -> Option<(InstanceId, Failure)> {
        let holder = self.slot.holder;
        let is_unmarked = self.can_be_left && holder.failure.is_none();
        is_unmarked
            .then(|| (holder.placement.id.clone(), Failure { why: self.why.clone(), remedy: None }))
    }
}

fn withdrawal_pace(revision: u64, decisions: &[Decision]) -> String {
    format!("withdraw {revision} {}", decisions.len())
}
