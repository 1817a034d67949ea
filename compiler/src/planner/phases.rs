//! Joins the plans for the phases of a rotation into one plan. Each phase begins once every step of
//! the phase before has ended.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::PlanError;
use crate::plan::{Action, ChangeAction, Plan, Reason, Step, StepId};
use crate::system::SystemModel;
use crate::target::Target;

/// `plan_phase` gets the model at the start of a phase, its target, and whether it is the last.
pub(super) fn plan_in_phases(
    model: &SystemModel,
    target: &Target,
    plan_phase: impl Fn(&SystemModel, &Target, bool) -> Result<Plan, PlanError>,
) -> Result<Plan, PlanError> {
    if target.phases.is_empty() {
        return plan_phase(model, target, true);
    }
    let (mut model, mut whole) = (model.clone(), None::<Plan>);
    for nth in 0..=target.phases.len() {
        let (phase, is_last) = (target.in_phase(nth), nth == target.phases.len());
        let plan = plan_phase(&model, &phase, is_last)?;
        model.adopt(&phase);
        model.apply(&plan.steps);
        match &mut whole {
            Some(whole) => append(whole, plan),
            None => whole = Some(plan),
        }
    }
    let mut whole = whole.unwrap_or_default();
    whole.changes.sort_by_key(|it| it.action);
    whole.notes.push(
        "credentials change in phases: exporters accept the old and the new, importers switch, and \
         exporters drop the old"
            .into(),
    );
    Ok(whole)
}

/// Adds steps that begin once all earlier steps have ended. Returns the id of the first.
pub(super) fn append_steps(steps: &mut Vec<Step>, next: Vec<Step>) -> StepId {
    let first_steps = next.iter().filter(|it| it.after.is_empty()).count();
    let mut ends = last_steps(steps);
    if ends.len() > 1 && first_steps > 1 {
        let after = std::mem::replace(&mut ends, vec![steps.len()]);
        steps.push(Step { action: Action::Await { role: None }, reason: Reason::Change, after });
    }
    let offset = steps.len();
    steps.extend(next.into_iter().map(|step| {
        let after = Vec::from_iter(step.after.iter().map(|it| it + offset));
        Step { after: if after.is_empty() { ends.clone() } else { after }, ..step }
    }));
    offset
}

fn append(whole: &mut Plan, next: Plan) {
    let offset = append_steps(&mut whole.steps, next.steps);
    whole.last_phase = (offset > 0 && offset < whole.steps.len()).then_some(offset);

    // Later phases only reconfigure, and an instance is listed once for the whole change.
    let is_listed = |action| {
        !matches!(action, ChangeAction::Remove | ChangeAction::Unexpose | ChangeAction::Expose)
    };
    let listed = whole.changes.iter().enumerate().filter(|it| is_listed(it.1.action));
    let listed: HashMap<_, _> = listed.map(|(at, it)| (it.instance.clone(), at)).collect();
    for change in next.changes {
        match listed.get(&change.instance).map(|&at| &mut whole.changes[at]) {
            Some(earlier) if earlier.action == ChangeAction::Reconfigure => {
                earlier.restart |= change.restart
            }
            Some(_) => {}
            None => whole.changes.push(change),
        }
    }
    whole.data.extend(next.data);
    whole.downtime.extend(next.downtime);
    let known: BTreeSet<_> = whole.notes.iter().cloned().collect();
    whole.notes.extend(next.notes.into_iter().filter(|it| !known.contains(it)));
}

/// The steps that no other step waits for.
fn last_steps(steps: &[Step]) -> Vec<StepId> {
    let awaited: BTreeSet<_> = steps.iter().flat_map(|it| &it.after).collect();
    (0..steps.len()).filter(|it| !awaited.contains(it)).collect()
}
