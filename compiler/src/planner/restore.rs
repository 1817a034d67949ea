//! Plans a restore. Each stage is planned from the model that the stage before leaves.

use std::collections::{BTreeMap, BTreeSet};

use super::PlanError;
use super::phases::append_steps;
use crate::backup::Restore;
use crate::name::InstanceId;
use crate::plan::{
    Action, Change, ChangeAction, OpeningState, Operation, Plan, Reason, Step, Waivers,
};
use crate::system::{Phase, RestoreStage, SystemModel};
use crate::target::{Placement, Target};

/// `plan_stage` gets the model at the start of a stage, its target, and whether it is the last.
pub(super) fn plan_in_stages(
    before: &SystemModel,
    target: &Target,
    waivers: &Waivers,
    plan_stage: impl Fn(&SystemModel, &Target, bool) -> Result<Plan, PlanError>,
) -> Result<Plan, PlanError> {
    let (mut model, stages) = (before.clone(), before.restore_stages(target));
    let mut whole = Plan { waivers: waivers.clone(), ..Plan::default() };
    let (mut changes, mut stopped) = (BTreeMap::new(), Vec::new());
    for (nth, stage) in stages.iter().enumerate() {
        let steps = match stage {
            RestoreStage::Plan { stopped: roles, started } => {
                let is_last = nth + 1 == stages.len();
                let stage = model.stage_target(target, [roles, started], [nth == 0, is_last]);
                let plan = plan_stage(&model, &stage, is_last)?;
                model.adopt(&stage);
                stopped.extend(stage.suspended);
                plan.changes.into_iter().for_each(|it| merge(&mut changes, it));
                whole.downtime.extend(plan.downtime);
                whole.data_loss.extend(plan.data_loss);
                whole.notes.extend(plan.notes);
                whole.openings = plan.openings;
                plan.steps
            }
            RestoreStage::Backup(restore) => {
                let saved = restore.archives.keys().filter(|id| target.backups.contains(*id));
                steps_for(saved, &Operation::Backup)
            }
            RestoreStage::Load(restore) => {
                steps_for(restore.archives.keys(), &target.restore_operation(restore))
            }
        };
        model.apply(&steps);
        let (count, earlier) = (steps.len(), whole.steps.len());
        // A barrier between two stages counts towards the earlier one.
        let barriers = append_steps(&mut whole.steps, steps) - earlier;
        whole.stages.last_mut().into_iter().for_each(|it| *it += barriers);
        whole.stages.push(count);
    }

    let is_serving = |it: &&Placement| {
        before.instances.get(&it.id).is_some_and(|it| it.phase == Phase::Ready)
            && !target.blueprint.roles[&it.role].build.method.is_for_job()
    };
    let restored = target.restores.iter().flat_map(|it| target.instances_of(&it.role));
    whole
        .downtime
        .extend(stopped.iter().chain(restored).filter(is_serving).map(|it| it.role.clone()));
    let unwaived =
        Vec::from_iter(whole.downtime.iter().filter(|it| !waivers.allow_downtime(it)).cloned());
    if !unwaived.is_empty() {
        return Err(PlanError::Restore(unwaived));
    }
    describe(before, target, &stopped, changes, &mut whole);
    Ok(whole)
}

fn steps_for<'a>(ids: impl Iterator<Item = &'a InstanceId>, operation: &Operation) -> Vec<Step> {
    let action =
        |id: &InstanceId| Action::Instance { id: id.clone(), operation: operation.clone() };
    ids.map(|id| Step { action: action(id), reason: Reason::Change, after: Vec::new() }).collect()
}

/// An instance is listed once. Being added or removed says more than being reconfigured.
fn merge(changes: &mut BTreeMap<String, Change>, change: Change) {
    match changes.get_mut(&change.instance) {
        // The last stage gives back a public address that an earlier one has taken away.
        Some(known)
            if (known.action, change.action) == (ChangeAction::Unexpose, ChangeAction::Expose) =>
        {
            known.action = ChangeAction::Reconfigure
        }
        Some(_) if matches!(change.action, ChangeAction::Expose | ChangeAction::Unexpose) => {}
        Some(known) if change.action == ChangeAction::Reconfigure => {
            known.restart |= change.restart
        }
        _ => drop(changes.insert(change.instance.clone(), change)),
    }
}

fn describe(
    before: &SystemModel,
    target: &Target,
    stopped: &[Placement],
    mut changes: BTreeMap<String, Change>,
    plan: &mut Plan,
) {
    let mut give_reason = |it: &Placement, reason: String| {
        let change = changes.entry(it.name.clone()).or_insert_with(|| Change {
            action: ChangeAction::Reconfigure,
            instance: it.name.clone(),
            role: it.role.clone(),
            site: it.site.clone(),
            ip_address: it.address,
            reason: String::new(),
            restart: false,
        });
        match change.action {
            ChangeAction::Reconfigure => change.reason = reason,
            _ => change.restart = false,
        }
    };
    stopped.iter().for_each(|it| give_reason(it, "it is stopped during the restore".into()));
    for restore @ Restore { backup, role, archives } in &target.restores {
        target
            .loading(restore)
            .for_each(|it| give_reason(it, format!("its data is replaced by the backup {backup}")));
        let is_saved = archives.keys().any(|id| target.backups.contains(id));
        let first = if is_saved { ". Its present data is backed up first" } else { "" };
        plan.notes.push(format!("{role} gets the data of the backup {backup}{first}"));
    }
    plan.changes = changes.into_values().collect();
    plan.changes.sort_by_key(|it| it.action);
    let mut seen = BTreeSet::new();
    plan.notes.retain(|it| seen.insert(it.clone()));
    // The last stage opens again what an earlier stage has closed.
    for it in &mut plan.openings {
        let mut open =
            before.firewalls.get(&it.role).into_iter().flat_map(|it| it.value.openings());
        if it.state == OpeningState::Opens && open.any(|open| open == (&it.channel, it.from)) {
            it.state = OpeningState::Stays;
        }
    }
}
