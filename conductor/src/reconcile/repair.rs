//! Which instances have failed, and which of them to withdraw or repair now.

use std::collections::BTreeSet;

use ancor_compiler::blueprint::RoleBlueprint;
use ancor_compiler::lower::Intent;
use ancor_compiler::name::InstanceId;
use ancor_compiler::policy::Remedy;
use ancor_compiler::system::{Failure, Faults, Instance};

use super::remedy::{NextStep, is_ready};
use super::role_index::RoleIndex;
use super::state::since;
use super::{ChangeStatus, Decision, DecisionKind, Mode, RoundContext, SupervisorIntent, cause};
use crate::state::health::Verdict;

pub(super) const SETTLE_KEY: &str = "settle";

const SETTLES_BEFORE_ALERT: u32 = 2;
/// A repair that has held for this many intervals has worked.
const STABLE_INTERVALS: u32 = 60;
/// The most checks that a user who has asked for a repair waits for.
const MAX_MANUAL_CHECKS: u32 = 3;

/// A slot that has failed.
struct RepairCandidate<'a> {
    index: &'a RoleIndex<'a>,
    why: String,
    next: NextStep,
    /// Whether a role that it needs has to come first.
    waits_for_dependency: bool,
    /// Whether it has importers, and they have another member.
    can_be_withdrawn: bool,
    /// Whether a plan can leave it as it is.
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
            let (only_fails_check, has_peer) = (
                is_ready(current) && verdict == Some(Verdict::Failing),
                health.serving.contains(role),
            );
            let cause = match only_fails_check {
                true => cause::of_failing(blueprint, &health.unhealthy, role).filter(|_| !has_peer),
                false => cause::of_failed_start(blueprint, &health.down, role),
            };
            if let Some(cause) = cause.filter(|_| verdict != Some(Verdict::Unreachable)) {
                waiting.push(self.decision(
                    DecisionKind::Wait,
                    name,
                    format!("it depends on `{cause}`, which comes first"),
                ));
            }
            if only_fails_check && cause.is_some() {
                self.state.streaks.remove(&current.placement.id);
                continue;
            }
            let Some(why) = self.failure_of(current, index.role) else { continue };
            // Only its cloud doubts an instance with `user_data`, and one that is withdrawn can only be replaced.
            let is_isolated_failure = health.answering.contains(&current.placement.site)
                && !(index.role.build.method.is_immutable() && self.may_come_back(current))
                && (has_peer || self.can_fail_over(index.role));
            let is_confirmed = if let Mode::Demanded { force } = self.input.mode {
                force
            } else {
                is_isolated_failure
            };
            if is_ready(current) && verdict == Some(Verdict::Unreachable) && !is_confirmed {
                let reason = format!("{why}. It may be serving, and is left as it is");
                waiting.push(self.decision(DecisionKind::Failed, name, reason));
                continue;
            }
            let next = self.open_incident(index, &why);
            // One that is never repaired is left out only once it holds up a change.
            if index.role.policy.repair.actions.is_empty() && current.error.is_none() {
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

    /// Why it has failed, once that is certain enough.
    pub(super) fn failure_of(&self, current: &Instance, role: &RoleBlueprint) -> Option<String> {
        if !is_ready(current) {
            let interrupted =
                current.restarts_for_withdrawal.then(|| "its restart has not ended".into());
            return current.failure.clone().or(current.error.clone()).or(interrupted);
        }
        let (id, after) = (&current.placement.id, role.policy.repair.after);
        let (check, streak) = (self.input.checks.get(id)?, self.state.streaks.get(id)?);
        let (count, needed) = match check.verdict {
            Verdict::Unreachable => (streak.unknown, 2 * after),
            // No further check can show that a process which has exited is running.
            Verdict::Exited | Verdict::Stopped => (streak.failed, 1),
            _ => (streak.failed, after),
        };
        let needed = match self.input.mode {
            Mode::Unattended => needed,
            _ => needed.min(after).min(MAX_MANUAL_CHECKS),
        };
        (count >= needed).then(|| check.detail.clone())
    }

    fn open_incident(&mut self, index: &RoleIndex, why: &str) -> NextStep {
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
        let next = self.next_remedy(index.role, index.current, &incident);
        if let NextStep::GiveUp(why) = next
            && !std::mem::replace(&mut incident.is_given_up, true)
        {
            let next = match index.current.is_being_promoted() {
                true => format!("`ancor instance replace {name} --force` to promote another"),
                false => format!("`ancor instance replace {name}`"),
            };
            let advice = format!(
                "{why}. See `ancor instance logs {name}`, then run `ancor environment repair`, or {next}"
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
                let how = if is_promoted {
                    Some("promoted")
                } else {
                    incident.last.map(|it| it.0.participle())
                };
                let how =
                    how.filter(|_| !incident.is_given_up).map(|it| format!(", after it was {it}"));
                let reason = format!("it is healthy and in service{}", how.unwrap_or_default());
                self.report(DecisionKind::Repaired, &index.current.placement.name, reason);
                incident.closed_at = Some(now);
                if incident.is_given_up || is_promoted {
                    incident.reset_attempts();
                }
            }
            if incident
                .closed_at
                .is_none_or(|it| since(it, now) < STABLE_INTERVALS * self.input.settings.interval)
            {
                self.state.incidents.insert(index.key.clone(), incident);
            }
        }
    }

    /// Withdrawing is an order of its own, so that no slow repair holds it up.
    fn withdraw_or_repair(&self, candidates: &[RepairCandidate]) -> Option<SupervisorIntent> {
        let (mut faults, mut decisions, mut attempts) = (Faults::default(), Vec::new(), Vec::new());
        for it in candidates.iter().filter(|it| it.can_be_withdrawn && is_ready(it.index.current)) {
            let placement = &it.index.current.placement;
            faults
                .failed
                .insert(placement.id.clone(), Failure { why: it.why.clone(), remedy: None });
            decisions.push(self.decision(DecisionKind::Withdraw, &placement.name, &it.why));
        }
        let revision = self.input.environment.header.revision;
        let backoff_key = withdrawal_backoff_key(revision, &decisions);
        // After a withdrawal that could not be planned, they are repaired where they are.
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
            let (remedy, what) = match it.next {
                NextStep::Try(remedy) | NextStep::Rejoin(remedy) if is_due(it) => (remedy, it.next),
                NextStep::FailOver if is_due(it) => (Remedy::Replace, it.next),
                // It stays in the plan, whose steps on it would fail. It is not to blame, so this is no try.
                NextStep::Try(remedy) | NextStep::BackOff(remedy)
                    if !it.can_be_skipped && it.waits_for_dependency =>
                {
                    let is_gone = self.verdict(it.index.current) == Some(Verdict::Gone);
                    let remedy = if is_gone { remedy } else { remedy.min(Remedy::Restart) };
                    (remedy, NextStep::Rejoin(remedy))
                }
                _ if postponed.contains(&it.index.key)
                    || was_refused && is_ready(it.index.current) =>
                {
                    continue;
                }
                _ => {
                    faults.failed.extend(it.failure_to_record());
                    continue;
                }
            };
            let RoleIndex { key, role, current, members } = it.index;
            let named = members
                .iter()
                .filter(|it| remedy == Remedy::Replace || it.placement.id == current.placement.id);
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
            decisions.push(self.decision(kind, &current.placement.name, &it.why));
            attempts.push((key.clone(), what));
        }
        let intent = Intent::Repair(faults);
        // A withdrawal that is refused has no try to count.
        match attempts.is_empty() {
            true => self.intent_unless_backing_off(backoff_key, intent, decisions),
            false => Some(SupervisorIntent { attempts, ..self.new_intent(intent, decisions) }),
        }
    }

    /// The slots whose repair must wait. An instance that fails its check may still be serving, so a role
    /// has only its `max_in_flight` of them down at once, less those that earlier repairs have left down.
    fn postponed_repairs<'p>(&self, candidates: &'p [RepairCandidate]) -> BTreeSet<&'p String> {
        let mut postponed = BTreeSet::new();
        for members in candidates
            .chunk_by(|a, b| a.index.current.placement.role == b.index.current.placement.role)
        {
            let count = self.target.count_of(&members[0].index.current.placement.role);
            let wave = members[0].index.role.rollout.max_in_flight.of(count).max(1);
            let runs =
                |it: &&RepairCandidate| self.verdict(it.index.current) == Some(Verdict::Failing);
            let (serving, withdrawn): (Vec<_>, Vec<_>) =
                members.iter().filter(runs).partition(|it| is_ready(it.index.current));
            let waiting = serving.into_iter().filter(|it| it.has_remedy());
            postponed
                .extend(waiting.skip(wave.saturating_sub(withdrawn.len())).map(|it| &it.index.key));
            // Those that are out of every list are no loss, but many of them are a load on what they import.
            let waiting = withdrawn.into_iter().filter(|it| it.has_remedy() && it.can_be_withdrawn);
            postponed.extend(
                waiting.skip(wave.max(self.input.settings.brake_count)).map(|it| &it.index.key),
            );
        }
        postponed
    }

    /// Ends an unfinished change with what has failed left out, unless that cannot be left out.
    fn settle(&mut self, candidates: &[RepairCandidate]) -> Option<SupervisorIntent> {
        let now = format!("withdraw {} ", self.input.environment.header.revision);
        self.state.backoffs.retain(|key, _| !key.starts_with("withdraw ") || key.starts_with(&now));
        let is_stuck = self
            .state
            .backoffs
            .get(SETTLE_KEY)
            .is_some_and(|it| it.repeats >= SETTLES_BEFORE_ALERT);
        let alert = is_stuck.then(|| {
            let reason = format!(
                "its last change cannot be finished, and is tried ever later: {}",
                self.obstacle()
            );
            self.decision(DecisionKind::Failed, &self.input.environment.name, reason)
        });
        self.report_once("stuck", alert);
        if self.input.status != ChangeStatus::Unfinished
            || candidates.iter().any(|it| !it.can_be_skipped)
        {
            return None;
        }
        let faults = Faults {
            failed: candidates.iter().filter_map(RepairCandidate::failure_to_record).collect(),
            ..Faults::default()
        };
        let revision = format!("revision {}", self.input.environment.header.revision);
        let decision = self.decision(DecisionKind::Settle, revision, "it is unfinished");
        self.intent_unless_backing_off(SETTLE_KEY.into(), Intent::Repair(faults), vec![decision])
    }
}

impl RepairCandidate<'_> {
    fn has_remedy(&self) -> bool {
        matches!(self.next, NextStep::Try(_) | NextStep::FailOver | NextStep::Rejoin(_))
            && !self.waits_for_dependency
    }

    /// What marks one that has failed to come up, so that it is withdrawn like any other.
    fn failure_to_record(&self) -> Option<(InstanceId, Failure)> {
        let current = self.index.current;
        let is_unmarked = self.can_be_skipped && current.failure.is_none();
        is_unmarked.then(|| {
            (current.placement.id.clone(), Failure { why: self.why.clone(), remedy: None })
        })
    }
}

fn withdrawal_backoff_key(revision: u64, decisions: &[Decision]) -> String {
    format!("withdraw {revision} {}", decisions.len())
}
