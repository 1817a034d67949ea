//! Decides which instances have failed, and which of them to withdraw or repair now.

use std::collections::BTreeSet;

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::InstanceId;
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::{Failure, Faults, Instance};

use super::remedy::{Next, is_ready};
use super::role_index::RoleIndex;
use super::{ChangeStatus, DecisionKind, Mode, RoundContext, SupervisorIntent, cause, since};
use crate::state::{Environment, Verdict};

pub(super) const SETTLE_KEY: &str = "settle";

const SETTLES_BEFORE_ALERT: u32 = 2;
/// An incident is forgotten once its instance has been healthy for this many intervals.
const STABLE_INTERVALS: u32 = 60;
const MAX_MANUAL_CHECKS: u32 = 3;

struct RepairCandidate<'a> {
    index: &'a RoleIndex<'a>,
    why: String,
    next: Next,
    waits_for_dependency: bool,
    /// Whether the role has importers, and they can use another member.
    can_be_withdrawn: bool,
    /// Whether a plan can proceed without repairing the instance.
    can_be_skipped: bool,
}

impl RoundContext<'_> {
    pub(super) fn repair(&mut self) -> Option<SupervisorIntent> {
        let (indexes, blueprint) = (self.indexes(), &self.target.blueprint);
        self.close_incidents(&indexes);
        let health = self.health_summary(&indexes);
        let (mut candidates, mut waiting) = (Vec::new(), Vec::new());
        for index in indexes.iter().filter(|it| !self.serves(it.current)).collect::<Vec<_>>() {
            let (current, verdict) = (index.current, self.verdict(index.current));
            let (name, role) = (&current.placement.name, &current.placement.role);
            let only_fails_check = is_ready(current) && verdict == Some(Verdict::Failing);
            let has_peer = health.serving.contains(role);
            let cause = match only_fails_check {
                true => {
                    cause::of_failed_check(blueprint, &health.unhealthy, role).filter(|_| !has_peer)
                }
                false => cause::of_failed_start(blueprint, &health.down, role),
            };
            if let Some(cause) = cause.filter(|_| verdict != Some(Verdict::Unreachable)) {
                let reason = format!("it depends on `{cause}`, which must be repaired first");
                waiting.push(self.decision(DecisionKind::Wait, name, reason));
            }
            if only_fails_check && cause.is_some() {
                self.state.streaks.remove(&current.placement.id);
                continue;
            }
            let Some(why) = self.failure_of(current, index.role) else { continue };
            // A lost host takes the only members of roles with it. Those that have no data can move.
            let can_move = current.placement.shares_host
                && current.placement.volumes.is_empty()
                && !(index.role.is_stable || index.role.build.options.stateful);
            // An immutable instance can never rejoin after a withdrawal, so it is not treated as
            // failed while its cloud reports a transient state.
            let is_isolated = health.answering.contains(&current.placement.site)
                && !(index.role.build.method.is_immutable() && self.may_come_back(current))
                && (has_peer || can_move || self.can_fail_over(index.role));
            let is_confirmed =
                if let Mode::Manual { force } = self.input.mode { force } else { is_isolated };
            if is_ready(current) && verdict == Some(Verdict::Unreachable) && !is_confirmed {
                let reason = format!("{why}. It may still be serving, so it is not repaired");
                waiting.push(self.decision(DecisionKind::Failed, name, reason));
                continue;
            }
            let next = self.open_incident(index, &why);
            // With `repair: never`, an instance is withdrawn only if it blocks a change.
            if index.role.policy.repair.actions.is_empty() && current.error.is_none() {
                continue;
            }
            let mut importers: Vec<_> = blueprint.roles.values().collect();
            importers.retain(|it| it.role_config.imports.contains_key(role));
            let can_be_withdrawn = has_peer
                && !importers.is_empty()
                && importers.iter().all(|it| !it.build.method.is_immutable());
            // A skipped instance loses its access, and may be the last to serve public traffic.
            let is_last_resort =
                index.role.is_public && !has_peer && !verdict.is_some_and(Verdict::is_dead);
            let can_be_skipped = can_be_withdrawn || (importers.is_empty() && !is_last_resort);
            candidates.push(RepairCandidate {
                index,
                why,
                next,
                waits_for_dependency: cause.is_some(),
                can_be_withdrawn,
                can_be_skipped,
            });
        }
        self.report_once("waiting", waiting);
        self.withdraw_or_repair(&candidates).or_else(|| self.settle(&candidates))
    }

    /// Returns why an instance has failed, once enough checks confirm the failure.
    pub(super) fn failure_of(&self, instance: &Instance, role: &RoleBlueprint) -> Option<String> {
        if !is_ready(instance) {
            let interrupted =
                instance.restarts_for_withdrawal.then(|| "its restart did not finish".into());
            return instance.failure.clone().or(instance.error.clone()).or(interrupted);
        }
        let (id, after) = (&instance.placement.id, role.policy.repair.after);
        let (check, streak) = (self.input.checks.get(id)?, self.state.streaks.get(id)?);
        let (count, needed) = match check.verdict {
            Verdict::Unreachable => (streak.unknown, 2 * after),
            // A process that has exited will not pass a later check.
            Verdict::Exited | Verdict::Stopped => (streak.failed, 1),
            _ => (streak.failed, after),
        };
        let needed = match self.input.mode {
            Mode::Automatic => needed,
            _ => needed.min(after).min(MAX_MANUAL_CHECKS),
        };
        (count >= needed).then(|| check.detail.clone())
    }

    fn open_incident(&mut self, index: &RoleIndex, why: &str) -> Next {
        let name = &index.current.placement.name;
        let known = self.state.incidents.remove(&index.key);
        if known.as_ref().is_none_or(|it| it.closed_at.is_some()) {
            self.report(DecisionKind::Failed, name, why);
        }
        let mut incident = known.unwrap_or_default();
        incident.closed_at = None;
        incident.passes = match self.verdict(index.current) {
            Some(Verdict::Healthy) => incident.passes.map(|it| it.saturating_add(1)),
            _ => Some(0),
        };
        let next = self.next_remedy(index, &incident);
        if let Next::GiveUp(why) = next
            && !std::mem::replace(&mut incident.is_given_up, true)
        {
            let is_promoting = index.current.is_being_promoted();
            let force = if is_promoting { " --force` to promote another replica" } else { "`" };
            let advice = format!(
                "{why}. See `ancor instance logs {name}`, then run `ancor environment repair`, or \
                 `ancor instance replace {name}{force}"
            );
            self.report(DecisionKind::GiveUp, name, advice);
        }
        self.state.incidents.insert(index.key.clone(), incident);
        next
    }

    fn close_incidents(&mut self, indexes: &[RoleIndex]) {
        let (mut before, now) = (std::mem::take(&mut self.state.incidents), self.input.now);
        for index in indexes {
            let Some(mut incident) = before.remove(&index.key) else { continue };
            if incident.closed_at.is_none()
                && self.serves(index.current)
                && self.input.status != ChangeStatus::Unfinished
            {
                let is_promoted = incident.has_tried_failover
                    && index.current.placement.promoted_from.is_some()
                    && incident.last.is_none_or(|it| it.0 == Remedy::Replace);
                let remedy = incident.last.map(|it| it.0.participle());
                let how = if is_promoted { Some("promoted") } else { remedy };
                let how =
                    how.filter(|_| !incident.is_given_up).map(|it| format!(", after it was {it}"));
                let reason = format!("it is healthy and in service{}", how.unwrap_or_default());
                self.report(DecisionKind::Repaired, &index.current.placement.name, reason);
                incident.closed_at = Some(now);
                if incident.is_given_up || is_promoted {
                    incident.reset_attempts();
                }
            }
            let stable_after = STABLE_INTERVALS * self.input.settings.interval;
            if incident.closed_at.is_none_or(|it| since(it, now) < stable_after) {
                self.state.incidents.insert(index.key.clone(), incident);
            }
        }
    }

    /// Withdrawals get an intent of their own, so that a slow repair does not delay them.
    fn withdraw_or_repair(&self, candidates: &[RepairCandidate]) -> Option<SupervisorIntent> {
        let (mut faults, mut decisions, mut attempts) = (Faults::default(), Vec::new(), Vec::new());
        for it in candidates.iter().filter(|it| it.can_be_withdrawn && is_ready(it.index.current)) {
            let placement = &it.index.current.placement;
            faults.failed.insert(placement.id.clone(), it.failure(None));
            decisions.push(self.decision(DecisionKind::Withdraw, &placement.name, &it.why));
        }
        let revision = self.input.environment.header.revision;
        let backoff_key = format!("withdraw {revision} {}", decisions.len());
        // If the withdrawal could not be planned, the instances are repaired while still listed.
        let was_refused = self.state.backoffs.contains_key(&backoff_key);
        if was_refused && candidates.iter().any(|it| it.can_be_withdrawn && it.has_remedy()) {
            (faults, decisions) = Default::default();
        }
        let (is_withdrawing, postponed) =
            (!decisions.is_empty(), self.postponed_repairs(candidates));
        let is_due = |it: &RepairCandidate| {
            it.has_remedy()
                && !postponed.contains(&it.index.key)
                && !(is_withdrawing && it.can_be_withdrawn)
        };
        if !is_withdrawing && !candidates.iter().any(is_due) {
            return None;
        }
        for it in candidates {
            let (remedy, step) = match it.next {
                Next::Try(remedy) | Next::Rejoin(remedy) if is_due(it) => (remedy, it.next),
                Next::FailOver if is_due(it) => (Remedy::Replace, it.next),
                // The plan's steps on this instance would fail without a remedy. The fault lies
                // with a dependency, so the remedy does not count as an attempt.
                Next::Try(remedy) | Next::BackOff(remedy)
                    if !it.can_be_skipped && it.waits_for_dependency =>
                {
                    let is_gone = self.verdict(it.index.current) == Some(Verdict::Gone);
                    let remedy = if is_gone { remedy } else { remedy.min(Remedy::Restart) };
                    (remedy, Next::Rejoin(remedy))
                }
                _ if postponed.contains(&it.index.key) => continue,
                _ if was_refused && is_ready(it.index.current) => continue,
                _ => {
                    faults.failed.extend(it.failure_to_record());
                    continue;
                }
            };
            let RoleIndex { key, role, current, members } = it.index;
            let is_current = |it: &Instance| it.placement.id == current.placement.id;
            let named = members.iter().filter(|it| remedy == Remedy::Replace || is_current(it));
            for member in named.filter(|it| !it.is_being_promoted()) {
                faults.failed.insert(member.placement.id.clone(), it.failure(Some(remedy)));
            }
            let kind = match remedy {
                Remedy::Reconfigure => DecisionKind::Reconfigure,
                Remedy::Restart => DecisionKind::Restart,
                Remedy::Replace if self.can_fail_over(role) => DecisionKind::FailOver,
                Remedy::Replace => DecisionKind::Replace,
            };
            decisions.push(self.decision(kind, &current.placement.name, &it.why));
            attempts.push((key.clone(), step));
        }
        let intent = Intent::Repair(faults);
        // A withdrawal counts no attempt, so it needs a backoff of its own in case it is refused.
        match attempts.is_empty() {
            true => self.intent_if_due(&backoff_key, intent, decisions),
            false => Some(SupervisorIntent { attempts, ..self.new_intent(intent, decisions) }),
        }
    }

    /// Returns the keys of the indexes whose repair must wait. An instance that fails its check may
    /// still be serving, so at most `max_in_flight` of a role's are taken down at once, including
    /// those that earlier repairs have left down.
    fn postponed_repairs<'p>(&self, candidates: &'p [RepairCandidate]) -> BTreeSet<&'p String> {
        let mut postponed = BTreeSet::new();
        let role = |it: &RepairCandidate<'p>| &it.index.current.placement.role;
        for members in candidates.chunk_by(|a, b| role(a) == role(b)) {
            let count = self.target.count_of(role(&members[0]));
            let wave = members[0].index.role.rollout.max_in_flight.of(count).max(1);
            let runs =
                |it: &&RepairCandidate| self.verdict(it.index.current) == Some(Verdict::Failing);
            let (serving, withdrawn): (Vec<_>, Vec<_>) =
                members.iter().filter(runs).partition(|it| is_ready(it.index.current));
            let waiting = serving.into_iter().filter(|it| it.has_remedy());
            postponed
                .extend(waiting.skip(wave.saturating_sub(withdrawn.len())).map(|it| &it.index.key));
            // Withdrawn instances serve nobody, but repairing many at once would overload the roles
            // that they import.
            let waiting = withdrawn.into_iter().filter(|it| it.has_remedy() && it.can_be_withdrawn);
            let at_once = wave.max(self.input.settings.brake_count);
            postponed.extend(waiting.skip(at_once).map(|it| &it.index.key));
        }
        postponed
    }

    /// Finishes an unfinished change without the failed instances, if all of them can be skipped.
    fn settle(&mut self, candidates: &[RepairCandidate]) -> Option<SupervisorIntent> {
        let Environment { name, header, .. } = self.input.environment;
        let backoffs = &mut self.state.backoffs;
        let current = format!("withdraw {} ", header.revision);
        backoffs.retain(|key, _| !key.starts_with("withdraw ") || key.starts_with(&current));
        let is_stuck =
            backoffs.get(SETTLE_KEY).is_some_and(|it| it.repeats >= SETTLES_BEFORE_ALERT);
        let alert = is_stuck.then(|| {
            let why = self.why_unfinished();
            let reason = format!("its last change keeps failing, and is retried less often: {why}");
            self.decision(DecisionKind::Failed, name, reason)
        });
        self.report_once("stuck", alert);
        if self.input.status != ChangeStatus::Unfinished
            || candidates.iter().any(|it| !it.can_be_skipped)
        {
            return None;
        }
        let failed = candidates.iter().filter_map(RepairCandidate::failure_to_record).collect();
        let faults = Faults { failed, ..Faults::default() };
        let revision = format!("revision {}", header.revision);
        let decision =
            self.decision(DecisionKind::Settle, &revision, "finishing the failed change");
        self.intent_if_due(SETTLE_KEY, Intent::Repair(faults), vec![decision])
    }
}

impl RepairCandidate<'_> {
    fn failure(&self, remedy: Option<Remedy>) -> Failure {
        Failure { why: self.why.clone(), remedy }
    }

    fn has_remedy(&self) -> bool {
        matches!(self.next, Next::Try(_) | Next::FailOver | Next::Rejoin(_))
            && !self.waits_for_dependency
    }

    /// Marks an instance that failed to start, so that it is withdrawn like any other.
    fn failure_to_record(&self) -> Option<(InstanceId, Failure)> {
        let current = self.index.current;
        let is_unmarked = self.can_be_skipped && current.failure.is_none();
        is_unmarked.then(|| (current.placement.id.clone(), self.failure(None)))
    }
}
