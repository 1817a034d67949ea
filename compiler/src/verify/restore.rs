//! Proves a restore. The stages cannot overlap, so each is proved as a plan of its own. Between them
//! the state is known exactly, which shows that nothing uses the data while it is replaced.

use std::collections::BTreeSet;

use super::Guarantee::{Availability, Data, WellFormed};
use super::order::Order;
use super::{Gates, Violation};
use crate::backup::Restore;
use crate::name::{InstanceId, RoleName};
use crate::plan::{Action, Operation, Plan, Step, StepId};
use crate::system::{Instance, Phase, RestoreStage, SystemModel};
use crate::target::Target;

pub(super) fn prove_in_stages(
    before: &SystemModel,
    target: &Target,
    plan: &Plan,
    prove: fn(&SystemModel, &Target, &Plan) -> Result<Gates, Violation>,
) -> Result<Gates, Violation> {
    let (stages, order) = (before.restore_stages(target), Order::new(plan)?);
    let is_whole =
        stages.len() == plan.stages.len() && plan.stages.iter().sum::<usize>() == plan.steps.len();
    WellFormed.require(is_whole, || "the steps do not form the stages of the restore".into())?;
    let (mut model, mut gates, mut first) = (before.clone(), Gates::default(), 0);
    let mut saved = BTreeSet::new();
    for (nth, (stage, &count)) in stages.iter().zip(&plan.stages).enumerate() {
        let steps = stage_steps(plan, &order, first, count)?;
        match stage {
            RestoreStage::Plan { stopped, started } => {
                let own = model.stage_target(
                    target,
                    [stopped, started],
                    [nth == 0, nth + 1 == stages.len()],
                );
                let part =
                    Plan { steps: steps.clone(), waivers: plan.waivers.clone(), ..Plan::default() };
                gates.add_all(prove(&model, &own, &part)?, first);
                check_downtime(before, target, plan, stopped)?;
                model.adopt(&own);
            }
            RestoreStage::Backup(restore) => {
                check_unused(&model, target, restore)?;
                saved.extend(subjects(&steps, &Operation::Backup)?);
            }
            RestoreStage::Load(restore) => {
                check_unused(&model, target, restore)?;
                check_downtime(before, target, plan, &[&restore.role].into())?;
                let loaded = subjects(&steps, &target.restore_operation(restore))?;
                WellFormed.require(loaded.iter().eq(restore.archives.keys()), || {
                    format!("the backup {} is not loaded into the right instances", restore.backup)
                })?;
                check_saved(before, target, restore, &saved)?;
                check_replicas(&model, target, restore)?;
            }
        }
        model.apply(&steps);
        first += count;
    }
    Ok(gates)
}

/// Returns a stage's steps, numbered from 0, once it is proved that they follow all earlier steps.
fn stage_steps(
    plan: &Plan,
    order: &Order,
    first: StepId,
    count: usize,
) -> Result<Vec<Step>, Violation> {
    let is_last = |it: &StepId| order.successors(*it).iter().all(|&next| next >= first);
    let ends: Vec<_> = (0..first).filter(is_last).collect();
    let renumber = |(id, step): (StepId, &Step)| {
        let after = Vec::from_iter(step.after.iter().filter_map(|it| it.checked_sub(first)));
        let waits = !after.is_empty() || ends.iter().all(|&end| order.before(end, id));
        Data.require(waits, || {
            format!("step {id} can run during an earlier stage of the restore")
        })?;
        Ok(Step { after, ..step.clone() })
    };
    plan.steps.iter().enumerate().skip(first).take(count).map(renumber).collect()
}

/// Returns the instances of a stage that may have only this operation.
fn subjects(steps: &[Step], only: &Operation) -> Result<BTreeSet<InstanceId>, Violation> {
    let subject = |step: &Step| match &step.action {
        Action::Instance { id, operation } if operation == only => Ok(id.clone()),
        other => {
            let detail = format!("a `{}` step runs while data is saved or loaded", other.kind());
            Err(Violation { guarantee: Data, detail })
        }
    };
    steps.iter().filter(|it| !it.action.is_barrier()).map(subject).collect()
}

/// No other instance has data that names the role, or runs with a volume that is overwritten. A hook
/// needs its service, and a volume must not be in use.
fn check_unused(model: &SystemModel, target: &Target, restore: &Restore) -> Result<(), Violation> {
    let loading = || restore.archives.keys().filter_map(|id| model.instances.get(id));
    let volumes: BTreeSet<_> =
        loading().flat_map(|it| it.placement.volumes.values()).map(|it| &it.id).collect();
    for it in model.instances.values() {
        let (name, is_own) = (&it.placement.name, it.placement.role == restore.role);
        let runs = (Phase::Configuring..=Phase::Stopping).contains(&it.phase);
        let names_role = it.configs_in_use().any(|it| it.views.contains_key(&restore.role));
        let has_volume = it.placement.volumes.values().any(|it| volumes.contains(&it.id));
        // No firewall admits a withdrawn instance.
        let is_excused = is_own && restore.uses_hook()
            || target.withdrawn.iter().any(|other| other.id == it.placement.id);
        Data.require(is_excused || !runs || !(is_own || names_role || has_volume), || {
            format!("{name} can use `{}` while it is restored", restore.role)
        })?;
    }
    let needed = if restore.uses_hook() { Phase::Ready } else { Phase::Stopped };
    WellFormed.require(
        loading().filter(|it| it.phase == needed).count() == restore.archives.len(),
        || format!("`{}` cannot load a backup in the state that it is in", restore.role),
    )
}

fn check_saved(
    before: &SystemModel,
    target: &Target,
    restore: &Restore,
    saved: &BTreeSet<InstanceId>,
) -> Result<(), Violation> {
    // An earlier plan of the same restore may have taken the backup.
    let mut members = before.instances.values().filter(|it| it.placement.role == restore.role);
    let was_saved = members.any(|it| it.restore.is_some()) && !before.awaits_backup(&restore.role);
    for it in target.loading(restore).filter(|it| before.has_data(it) && !was_saved) {
        Data.require(saved.contains(&it.id), || {
            format!("{} is overwritten without a backup", it.name)
        })?;
    }
    Ok(())
}

/// Each replica that remains is new, and so are its volumes.
fn check_replicas(
    model: &SystemModel,
    target: &Target,
    restore: &Restore,
) -> Result<(), Violation> {
    let replicas = target.blueprint.roles[&restore.role].failover.iter();
    for it in replicas.flat_map(|role| target.instances_of(role)) {
        let mut own = it.volumes.values().filter(|it| !it.is_shared);
        let is_empty =
            !model.has_served(&it.id) && own.all(|it| !model.volumes.contains_key(&it.id));
        Data.require(is_empty, || format!("the replica {} keeps its old data", it.name))?;
    }
    Ok(())
}

fn check_downtime(
    before: &SystemModel,
    target: &Target,
    plan: &Plan,
    roles: &BTreeSet<&RoleName>,
) -> Result<(), Violation> {
    let serves =
        |it: &&Instance| it.phase == Phase::Ready && !before.build_of(it).method.is_for_job();
    let mut down = before.instances.values().filter(serves).map(|it| &it.placement);
    let unwaived = down.find(|it| {
        roles.contains(&it.role)
            && !plan.waivers.allow_downtime(&it.role)
            && target.withdrawn.iter().all(|other| other.id != it.id)
    });
    let Some(it) = unwaived else { return Ok(()) };
    Availability.require(false, || format!("`{}` is out of service during the restore", it.role))
}
