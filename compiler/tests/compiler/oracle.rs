//! Runs a plan in one order, and judges each state that it passes through by looking at the model.
//! It is slow and simple, and knows nothing of how the verifier works.

use std::collections::BTreeSet;

use ancor_compiler::name::RoleName;
use ancor_compiler::plan::Plan;
use ancor_compiler::system::{Phase, SystemModel};
use ancor_compiler::target::Target;

/// Starts or ends one step per call of `choose`, which picks among as many moves as it is given, or
/// returns `None` to crash. Returns the model at the end, and the first fault seen.
pub fn run(
    start: &SystemModel,
    target: &Target,
    plan: &Plan,
    mut choose: impl FnMut(usize) -> Option<usize>,
) -> (SystemModel, Option<String>) {
    let mut model = start.clone();
    model.adopt(target);
    let at_start = faults(&model, start, target, plan);
    let mut first_fault = None;
    let (mut begun, mut ended) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let can_move = |id: &usize| {
            !ended.contains(id) && plan.steps[*id].after.iter().all(|it| ended.contains(it))
        };
        let moves: Vec<_> = (0..plan.steps.len()).filter(can_move).collect();
        if moves.is_empty() {
            model.prune();
            return (model, first_fault);
        }
        let Some(chosen) = choose(moves.len()) else { return (model, first_fault) };
        let id = moves[chosen];
        if begun.insert(id) {
            model.begin(&plan.steps[id].action);
        } else {
            model.finish(&plan.steps[id].action);
            ended.insert(id);
        }
        let new = faults(&model, start, target, plan).difference(&at_start).next().cloned();
        first_fault = first_fault.or(new);
    }
}

fn faults(
    model: &SystemModel,
    start: &SystemModel,
    target: &Target,
    plan: &Plan,
) -> BTreeSet<String> {
    let mut faults = BTreeSet::new();
    let ready = |model: &SystemModel, role: &RoleName| {
        let members = model.instances.values().filter(|it| it.placement.role == *role);
        members.filter(|it| it.phase == Phase::Ready).count()
    };
    for role in target.blueprint.roles.keys() {
        let restarts = plan.steps.iter().any(|step| {
            let instance = step.action.instance().and_then(|id| model.instances.get(id));
            step.action.kind() == "drain"
                && instance.is_some_and(|it| !it.leaving && it.placement.role == *role)
        });
        let floor = ready(start, role).min(target.instances_of(role).len());
        if ready(model, role) + usize::from(restarts) < floor {
            faults.insert(format!("too few {role}"));
        }
    }

    for importer in model.instances.values() {
        let name = &importer.placement.name;
        for config in importer.configs_in_use() {
            for (role, link) in &model.wirings[&config.wiring].imports {
                let firewall =
                    model.firewalls.get(role).map(|it| it.value.clone()).unwrap_or_default();
                let admits =
                    |channel| firewall.sources(channel).any(|it| it == importer.placement.address);
                if !link.channels.iter().all(admits) {
                    faults.insert(format!("{role} refuses {name}"));
                }
                let is_lenient = link.weak || leads_to(model, role, &importer.placement.role);
                let view = model.views.get(role).cloned().unwrap_or_default();
                for id in view.members_at(config.views[role]) {
                    let phase = model.instances.get(&id).map_or(Phase::Destroying, |it| it.phase);
                    let restarts_alone = target.instances_of(role).len() == 1
                        && (plan.downtime.contains(role) || ready(start, role) == 0)
                        && model.instances.get(&id).is_some_and(|it| it.has_served && !it.leaving);
                    let excused = is_lenient || restarts_alone;
                    if phase == Phase::Destroying || (phase != Phase::Ready && !excused) {
                        faults.insert(format!("{name} names {id} of {role}"));
                    }
                }
            }
        }
    }
    faults
}

/// Whether imports lead from one role to another, in any wiring that the model knows. The generated
/// specs put each role's name in its `data`.
fn leads_to(model: &SystemModel, from: &RoleName, to: &RoleName) -> bool {
    let mut reached = BTreeSet::from([from]);
    for _ in 0..model.wirings.len() {
        for wiring in model.wirings.iter() {
            let belongs =
                |role: &&RoleName| wiring.1.data.get("role").is_some_and(|it| it == role.as_str());
            if reached.iter().any(belongs) {
                reached.extend(wiring.1.imports.keys());
            }
        }
    }
    reached.contains(to)
}
