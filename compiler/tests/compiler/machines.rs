//! Applies random changes to a database, and interrupts them at random. Simulated machines count
//! the writes that they hold, independently of the planner and the verifier.

use std::collections::BTreeMap;

use ancor_compiler::lower::{Intent, LowerError};
use ancor_compiler::name::VolumeId;
use ancor_compiler::plan::{Action, Operation, Plan};
use ancor_compiler::planner::PlanError;
use ancor_compiler::system::SystemModel;
use ancor_compiler::target::Target;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::properties::check;
use crate::world::{World, blueprint, replace};

#[derive(Clone, Default)]
struct Machines {
    by_name: BTreeMap<String, Machine>,
    /// The number of writes that each volume holds.
    volumes: BTreeMap<VolumeId, u32>,
    acknowledged: u32,
}

#[derive(Clone, Default)]
struct Machine {
    volume: Option<VolumeId>,
    writes: u32,
    is_master: bool,
    is_running: bool,
    is_demoted: bool,
}

impl Machines {
    fn perform(&mut self, model: &SystemModel, action: &Action) -> Result<(), String> {
        let Action::Instance { id, operation } = action else { return Ok(()) };
        let it = &model.instances[id].placement;
        let volume = it.volumes.get("data").map(|it| it.id.clone());
        let newest = self
            .by_name
            .values()
            .filter(|it| it.is_master && it.is_running)
            .map(|it| it.writes)
            .max();
        if *operation == Operation::Create && !self.by_name.contains_key(&it.name) {
            if volume.is_some() && self.by_name.values().any(|other| other.volume == volume) {
                return Err(format!("{volume:?} is attached twice"));
            }
            let writes = volume.as_ref().and_then(|it| self.volumes.get(it)).copied().unwrap_or(0);
            let is_master = it.role.as_str() == "master";
            self.by_name.insert(
                it.name.clone(),
                Machine { volume, writes, is_master, ..Machine::default() },
            );
        }
        match (operation, self.by_name.get_mut(&it.name)) {
            (Operation::Detach | Operation::Destroy, _) => drop(self.by_name.remove(&it.name)),
            (Operation::Start, Some(machine)) => machine.is_running = true,
            (Operation::Stop, Some(machine)) => machine.is_running = false,
            (Operation::Demote, Some(machine)) => machine.is_demoted = true,
            (Operation::CatchUp | Operation::Promote, Some(machine)) => {
                machine.writes = machine.writes.max(newest.unwrap_or(0));
                machine.is_master |= *operation == Operation::Promote;
            }
            (Operation::Start | Operation::Promote | Operation::Configure { .. }, None) => {
                return Err(format!("{} is gone", it.name));
            }
            _ => {}
        }
        self.write()
    }

    fn write(&mut self) -> Result<(), String> {
        for (name, it) in self
            .by_name
            .iter_mut()
            .filter(|(_, it)| it.is_master && it.is_running && !it.is_demoted)
        {
            if it.writes != self.acknowledged {
                return Err(format!(
                    "{name} takes writes with {} of {}",
                    it.writes, self.acknowledged
                ));
            }
            self.acknowledged += 1;
            it.writes += 1;
        }
        let held = self.by_name.values().filter_map(|it| Some((it.volume.clone()?, it.writes)));
        self.volumes.extend(held);
        Ok(())
    }

    /// Begins, performs and finishes steps in the order that the random choices select, and stops
    /// when the choices run out.
    fn run(
        &mut self,
        world: &mut World,
        target: Target,
        plan: &Plan,
        choices: impl Iterator<Item = usize>,
    ) -> Result<(), String> {
        let mut progress = vec![0; plan.steps.len()];
        world.model.adopt(&target);
        for choice in choices {
            let can_move = |&id: &usize| {
                progress[id] < 3 && plan.steps[id].after.iter().all(|&it| progress[it] == 3)
            };
            let moves: Vec<_> = (0..plan.steps.len()).filter(can_move).collect();
            let Some(&id) = moves.get(choice % moves.len().max(1)) else {
                world.model.prune();
                world.committed = Some(target.clone());
                break;
            };
            let action = &plan.steps[id].action;
            progress[id] += 1;
            match progress[id] {
                1 => drop(world.model.begin(action)),
                2 => self.perform(&world.model, action)?,
                _ => drop(world.model.finish(action)),
            }
        }
        world.began(target);
        Ok(())
    }
}

/// The specs of one test case either all have volumes or all have none.
fn spec(has_volumes: bool) -> impl Strategy<Value = String> {
    let sites = || select(vec![&["a"][..], &["a"], &["a"], &["b"]]);
    let often = || prop::bool::weighted(0.8);
    (sites(), sites(), 1..3, [often(), often(), often(), often(), often(), often()]).prop_map(move |(here, there, replicas, flags)| {
        let [fails_over, is_old_master, is_old_replica, reloads, is_private, is_acyclic] = flags;
        let reload = reloads.then_some("hup");
        let db = |version: bool, sites| {
            json!({
                "version": version.to_string(), "sites": sites, "is_public": !is_private,
                "exports": { "sql": { "type": "single_port", "protocol": "tcp" } },
                "volumes": has_volumes.then(|| json!({ "data": { "path": "/data", "size": "1GiB" } })),
                "implementations": { "it": {
                    "run": "db", "reload": reload, "stateful": true, "demote": "d", "position": "p", "promote": "p" } },
            })
        };
        let (mut master, mut replica) = (db(is_old_master, here), db(is_old_replica, there));
        master["failover"] = json!(fails_over.then_some("replica"));
        master["imports"] = json!((!is_acyclic).then(|| json!({ "replica": { "channels": "sql", "weak": true } })));
        (replica["min"], replica["imports"]) = (json!(replicas), json!({ "master": "sql" }));
        let app = json!({
            "min": 2, "imports": { "master": "sql", "replica": "sql" },
            "implementations": { "it": { "run": "app", "reload": reload } },
        });
        json!({ "roles": { "app": app, "master": master, "replica": replica } }).to_string()
    })
}

#[test]
fn no_change_and_no_crash_loses_a_write_or_attaches_a_volume_twice() {
    let history = any::<bool>().prop_flat_map(|has_volumes| {
        let round = (spec(has_volumes), 0..5, prop::collection::vec(0..1000usize, 0..200));
        (spec(has_volumes), prop::collection::vec(round, 4))
    });
    check(
        60,
        history,
        &["promote", "detach", "stand-in", "promoted again", "moves"],
        |(first, rounds), meet| {
            let (mut world, mut machines) = (World::new(&first), Machines::default());
            world.waivers.any_downtime = true;
            let whole = || (0..100_000).collect();
            let last = [(first.clone(), 4, whole())];
            for (spec, kind, choices) in [(first, 0, whole())].into_iter().chain(rounds).chain(last)
            {
                let (kept, latest) = (world.committed.as_ref(), world.previous.as_ref());
                let is_settled = kept.map(|it| &it.blueprint) == latest.map(|it| &it.blueprint);
                let (aim, intent) = match (kind, kept) {
                    (2, Some(kept)) if is_settled => {
                        (kept.blueprint.clone(), replace(&world, "master"))
                    }
                    (3, Some(kept)) => (kept.blueprint.clone(), Intent::Rollback),
                    (4, _) => (latest.unwrap().blueprint.clone(), Intent::Resume),
                    _ => (blueprint(&spec), Intent::Apply),
                };
                world.blueprint = aim;
                if let Err(refusal) = world.lower(&intent) {
                    prop_assert!(
                        matches!(
                            refusal,
                            LowerError::DataMoves { .. } | LowerError::Promoting { .. }
                        ) && kind != 4,
                        "{refusal}"
                    );
                    meet("moves");
                    continue;
                }
                let (target, plan) = match world.plan(intent) {
                    Err(PlanError::DataLoss(_)) if kind != 4 => continue,
                    planned => planned.map_err(|it| {
                        TestCaseError::fail(format!("{it} {kind} {:#?}", world.model.instances))
                    })?,
                };
                plan.steps.iter().for_each(|step| meet(step.action.kind()));
                target.temporary_replicas.iter().for_each(|_| meet("stand-in"));
                world
                    .model
                    .instances
                    .values()
                    .filter(|it| it.promoted_to.is_some())
                    .for_each(|_| meet("promoted again"));
                let shown = world.render(&target, &plan);
                let run = machines.run(&mut world, target, &plan, Vec::into_iter(choices));
                prop_assert!(run.is_ok(), "{run:?}\n{shown}");
            }
            let before = machines.acknowledged;
            prop_assert_eq!(machines.write().map(|()| machines.acknowledged), Ok(before + 1));
            prop_assert_eq!(machines.by_name.len(), world.model.instances.len());
            Ok(())
        },
    );
}

#[test]
fn the_simulation_detects_a_master_that_is_not_demoted() {
    let mut world = World::new(crate::failover::SPEC);
    let mut machines = Machines::default();
    world.waivers.any_downtime = true;
    let (target, plan) = world.plan(Intent::Apply).unwrap();
    machines.run(&mut world, target, &plan, 0..1000).unwrap();
    let (target, mut plan) = world.plan(replace(&world, "master")).unwrap();
    crate::verifying::last(&mut plan, "demote").action = Action::Await { role: None };
    assert!(machines.run(&mut world, target, &plan, 0..1000).unwrap_err().contains("takes writes"));
}
