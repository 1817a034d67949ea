//! Refuses plans that the verifier would accept, for reasons that the model alone does not show.

use std::collections::{BTreeMap, HashMap};

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::name::{RoleName, VolumeId};
use ancor_compiler::plan::{Action, Operation, Plan, Reason};
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::Hook;
use ancor_compiler::system::{Instance, SystemModel};
use ancor_compiler::target::{Placement, Purpose, Target};

use super::{Draft, LiveState};
use crate::Result;
use crate::change::ChangeError;
use crate::state::{Environment, ProtectedAction, Verdict};

/// Runs the guards. If a waiver lets the plan pass a guard, adds a warning to the plan.
pub(super) fn check(environment: &Environment, live: &LiveState, draft: &mut Draft) -> Result<()> {
    let target = &draft.target;
    if target.purpose == Purpose::Teardown {
        environment.refuse_if_protected(ProtectedAction::Remove)?;
    } else if !is_same_system(environment, &target.blueprint) {
        environment.refuse_if_protected(ProtectedAction::ReplaceSystem)?;
    }
    let renamed = environment.model.renamed(&target.renames);
    check_restores(environment, &renamed, draft)?;
    // A restore stops every member.
    if draft.target.restores.is_empty() {
        check_quorums(&environment.model, live, draft)?;
    }
    check_volumes(live, draft)?;
    check_replicas(&renamed, live, draft)
}

/// Refuses to overwrite protected data, and to go on with data that a restore has half overwritten.
fn check_restores(environment: &Environment, model: &SystemModel, draft: &mut Draft) -> Result<()> {
    let Draft { target, plan, .. } = draft;
    if !target.restores.is_empty() && !model.is_restoring() {
        environment.refuse_if_protected(ProtectedAction::Restore)?;
    }
    let names = Vec::from_iter(model.half_restored(target).into_iter().map(|it| it.name.clone()));
    if !names.is_empty() && !plan.waivers.data_loss {
        return Err(PlanError::HalfRestored(names).into());
    }
    let warning =
        |name| format!("WARNING: {name} keeps what an unfinished restore has left of its data");
    let new = Vec::from_iter(names.into_iter().map(warning).filter(|it| !plan.notes.contains(it)));
    plan.notes.extend(new);
    Ok(())
}

/// Refuses to destroy the last copy of a master's data, or to promote an empty replica. The planner
/// assumes that a replica is a copy of its master, which needs a healthy master.
fn check_replicas(model: &SystemModel, live: &LiveState, draft: &mut Draft) -> Result<()> {
    let Draft { target, plan, .. } = draft;
    if target.blueprint.roles.values().all(|it| it.failover.is_none()) {
        return Ok(());
    }
    let roles = model.by_role();
    let is_dead = |it: &Instance| live.verdict(it).is_some_and(Verdict::is_dead);
    let (mut last_copies, mut dead_masters) = (Vec::new(), Vec::new());
    for (name, role) in &target.blueprint.roles {
        let Some(replica_role) = &role.failover else { continue };
        let with_data = |role: &RoleName| {
            roles.get(role).into_iter().flatten().copied().filter(|it| it.has_served)
        };
        let masters: Vec<_> = with_data(name).filter(|it| !it.is_demoted).collect();
        if masters.iter().any(|it| live.is_healthy(it)) {
            continue;
        }
        if target.temporary_replicas.iter().any(|it| it.role == *replica_role) {
            let dead = masters.iter().filter(|it| is_dead(it));
            dead_masters.extend(dead.map(|it| it.placement.name.clone()));
        }
        let is_kept = |it: &Instance| {
            let id = &it.placement.id;
            target.all().any(|kept| kept.id == *id || kept.promoted_from.as_ref() == Some(id))
        };
        if with_data(replica_role).any(|it| is_kept(it) && !is_dead(it)) {
            continue;
        }
        let destroyed = with_data(replica_role).filter(|it| {
            !is_kept(it)
                && it.promoted_to.is_none()
                && it.placement.volumes.is_empty()
                && model.build_of(it).options.stateful
                && live.verdict(it) != Some(Verdict::Gone)
        });
        last_copies
            .extend(destroyed.filter(|_| !masters.is_empty()).map(|it| it.placement.name.clone()));
    }
    if !plan.waivers.data_loss && !dead_masters.is_empty() {
        return Err(PlanError::EmptyPromotion(dead_masters).into());
    }
    if !plan.waivers.data_loss && !last_copies.is_empty() {
        return Err(PlanError::LastCopy(last_copies).into());
    }
    for name in [dead_masters, last_copies].concat() {
        plan.data_loss.extend((!plan.data_loss.contains(&name)).then_some(name));
    }
    Ok(())
}

/// Refuses to stop a healthy member of a stable role while another member is down.
fn check_quorums(model: &SystemModel, live: &LiveState, draft: &mut Draft) -> Result<()> {
    let Draft { target, plan, .. } = draft;
    // The verifier proves that a repaired member is back before another member goes down.
    let unhealthy = live.unhealthy().filter(|it| !target.faults.failed.contains_key(it.0));
    let unhealthy =
        unhealthy.filter_map(|it| model.instances.get(it.0)).filter(|it| it.is_in_service());
    let down = unhealthy.map(|it| &it.placement).chain(&target.withdrawn).filter(|it| it.is_stable);
    let mut down: BTreeMap<_, _> = down.map(|it| (&it.id, it)).collect();
    for step in plan.steps.iter().filter(|it| it.reason != Reason::Teardown) {
        let Action::Instance { id, operation: Operation::Stop } = &step.action else { continue };
        let Some(it) = model.instances.get(id).filter(|it| it.placement.is_stable) else {
            continue;
        };
        let (name, role) = (&it.placement.name, &it.placement.role);
        let has_failed = down.remove(id).is_some()
            || it.failure.is_some()
            || target.faults.failed.contains_key(id);
        let other = down.values().find(|it| it.role == *role);
        if let Some(other) =
            other.filter(|_| !has_failed && it.is_in_service() && !plan.waivers.force)
        {
            let (unhealthy, stopped) = (other.name.clone(), name.clone());
            return Err(ChangeError::QuorumAtRisk { unhealthy, stopped }.into());
        }
        if has_failed
            && step.reason == Reason::Retire
            && model.build_of(it).hooks.contains_key(&Hook::Terminate)
        {
            plan.notes.push(format!(
                "WARNING: {name} has failed, so its `terminate` may not take it out of its \
                 cluster. Check the members afterwards"
            ));
        }
    }
    Ok(())
}

/// Refuses to start an instance on an empty volume in place of a lost one, except for a replica.
fn check_volumes(live: &LiveState, Draft { target, plan, .. }: &mut Draft) -> Result<()> {
    let mut lost = started_volumes(target, plan);
    lost.retain(|id, _| live.lost_volumes.contains(*id));
    let is_only_copy = |it: &Placement| !target.blueprint.is_replica(&it.role);
    let only_copies = lost.iter().filter(|it| is_only_copy(it.1));
    let only_copies: Vec<_> = only_copies.map(|it| it.0.to_string()).collect();
    if !only_copies.is_empty() && !plan.waivers.data_loss {
        return Err(PlanError::LostVolume(only_copies).into());
    }
    for (id, it) in lost {
        // A stored plan has this note already. Rewording it would report the loss twice.
        let note = format!("the volume {id} is gone, so {} starts on an EMPTY one", it.name);
        if !plan.notes.contains(&note) {
            plan.notes.push(note);
            plan.data_loss.extend(is_only_copy(it).then(|| it.name.clone()));
        }
    }
    Ok(())
}

/// The volumes of the instances that a plan starts, each with its instance.
pub(crate) fn started_volumes<'a>(
    target: &'a Target,
    plan: &Plan,
) -> BTreeMap<&'a VolumeId, &'a Placement> {
    let holders = target.instances.iter().filter(|it| !it.volumes.is_empty());
    let holders: HashMap<_, _> = holders.map(|it| (&it.id, it)).collect();
    let started = plan.steps.iter().filter_map(|step| match &step.action {
        Action::Instance { id, operation: Operation::Start } => holders.get(id).copied(),
        _ => None,
    });
    started.flat_map(|it| it.volumes.values().map(move |mount| (&mount.id, it))).collect()
}

pub(super) fn refuse_to_abandon(model: &SystemModel, target: &Target) -> Result<()> {
    let begun = model.instances.values().filter(|it| it.is_being_promoted() && !it.leaving);
    let mut dropped = begun.map(|it| &it.placement).filter(|it| {
        let promoted = target.instances_of(&it.role);
        !promoted.is_empty() && promoted.iter().all(|other| other.id != it.id)
    });
    let dropped = dropped.next().filter(|_| target.purpose != Purpose::Teardown);
    let Some(Placement { name, role, .. }) = dropped else { return Ok(()) };
    Err(ChangeError::PromotionUnfinished { instance: name.clone(), role: role.clone() }.into())
}

/// Returns false if `new` seems to describe another system than the one in the environment.
pub(crate) fn is_same_system(environment: &Environment, new: &Blueprint) -> bool {
    let known = environment.revisions().map(|it| &it.target.blueprint);
    let shares_a_role = |a: &Blueprint, b: &Blueprint| {
        let mut names = a.roles.iter().flat_map(|(name, it)| it.renamed_from.iter().chain([name]));
        names.any(|name| b.roles.contains_key(name))
    };
    // A spec without goals can be identified only by its roles.
    let is_same = |old: &Blueprint| match old.goals.is_empty() || new.goals.is_empty() {
        true => shares_a_role(old, new) || shares_a_role(new, old),
        false => old.goals.keys().any(|goal| new.goals.contains_key(goal)),
    };
    known.filter(|old| !old.roles.is_empty()).map(is_same).max().unwrap_or(true)
}
