//! Tests what the simulated exploration finds, and that skipping equivalent orders hides nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::plan::Plan;
use ancor_compiler::system::{Phase, SystemModel};
use ancor_conductor::debugger::{Exploration, PlantedDefects, Simulation};
use ancor_conductor::source::Library;
use ancor_conductor::stateless::StatelessSpec;

use crate::{SPEC, spec};

const PAIR: &str = "
x-http: &http { http: { type: single_port, protocol: tcp } }
roles:
  front: { imports: { back: http }, implementations: { it: { run: front, reload: hup } } }
  back: { min: 1, version: 1, exports: *http, implementations: { it: { run: back } } }
";

fn simulation<'a>(faults: usize, planted: PlantedDefects<'a>) -> Simulation<'a> {
    Simulation { faults, time: Duration::MAX, reduces: true, planted }
}

fn explore(simulation: &Simulation, from: &str, to: Option<&str>) -> Exploration {
    let (files, library) = ([from, to.unwrap_or(from)].map(spec), Library::default());
    let [old, new] =
        StatelessSpec::pair(&files[0], &files[1], Default::default(), &library).unwrap();
    simulation.explore(&old, to.map(|_| &new)).unwrap()
}

fn summaries(found: &Exploration) -> Vec<&str> {
    found.findings.iter().map(|it| it.summary.as_str()).collect()
}

#[track_caller]
fn assert_clean(found: &Exploration) {
    assert!(found.is_exhaustive && found.runs > 0, "{:#?}", found.findings.first());
}

/// Each change is a starting spec and, optionally, the spec to change to.
fn small_changes() -> Vec<(String, Option<String>)> {
    let two = PAIR.replace("min: 1", "min: 2");
    let restarting = PAIR.replace(", reload: hup", "");
    let weak = PAIR.replace("back: http", "back: { channels: [http], weak: true }");
    let kept = PAIR.replace("min: 1", "volumes: { data: { path: /data, size: 1GiB } }");
    let upgraded = |spec: &str| (spec.into(), Some(spec.replace("version: 1", "version: 2")));
    vec![
        (PAIR.into(), None),
        (weak, None),
        (PAIR.into(), Some(two.clone())),
        (two, Some(PAIR.into())),
        upgraded(PAIR),
        upgraded(&restarting),
        upgraded(&kept),
    ]
}

#[test]
fn exploration_names_the_single_failures_that_take_a_goal_down() {
    let spec = format!("goals: {{ shop: {{ roles: [lb, app, db] }} }}{SPEC}")
        .replace("run: app", "run: app, reload: hup");
    let found = explore(
        &simulation(1, PlantedDefects::default()),
        &spec,
        Some(&spec.replace("min: 2", "min: 3")),
    );
    assert_clean(&found);
    let outages = found.outages.iter().map(|it| (&*it.goal, &*it.cause, it.is_lasting));
    assert_eq!(
        Vec::from_iter(outages),
        [("shop", "an instance of `db` dies", false), ("shop", "an instance of `lb` dies", false)]
    );
}

#[test]
fn no_ready_check_races_with_the_stop_of_the_only_member_that_it_needs() {
    let spec = PAIR
        .replace("min: 1", "volumes: { data: { path: /data, size: 1GiB } }")
        .replace("front: { imports", "front: { min: 2, version: 1, imports");
    let upgraded = spec.replace("version: 1", "version: 2");
    assert_clean(&explore(&simulation(0, PlantedDefects::default()), &spec, Some(&upgraded)));
}

#[test]
fn commit_and_repair_converge_after_any_two_faults() {
    let grown = PAIR.replace("min: 1", "min: 2");
    let [one, two] =
        [1, 2].map(|it| explore(&simulation(it, PlantedDefects::default()), PAIR, Some(&grown)));
    assert_clean(&two);
    assert!(two.runs > 5 * one.runs);
}

#[test]
fn the_reduced_search_reaches_the_verdicts_of_the_unreduced_one() {
    let (mut states, mut verdicts) = ([0, 0], BTreeSet::new());
    for (from, to) in small_changes() {
        let both = |faults, edit: &dyn Fn(&mut Plan)| {
            [true, false].map(|reduces| {
                let planted = PlantedDefects { plan: Some(edit), recovery: None };
                explore(
                    &Simulation { reduces, ..simulation(faults, planted) },
                    &from,
                    to.as_deref(),
                )
            })
        };
        let edges = std::cell::RefCell::new(Vec::new());
        let [reduced, whole] = both(1, &|plan| {
            let steps = plan.steps.iter().enumerate();
            edges.replace(
                steps.flat_map(|(id, it)| it.after.iter().map(move |&it| (it, id))).collect(),
            );
        });
        assert_clean(&reduced);
        assert_clean(&whole);
        assert_eq!((&reduced.outages, &reduced.notes), (&whole.outages, &whole.notes), "{from}");
        states = [states[0] + reduced.states.unwrap(), states[1] + whole.states.unwrap()];

        // Remove each edge between two instances in turn. The resulting plan may or may not be
        // safe.
        for (earlier, later) in edges.take() {
            let [reduced, whole] = both(0, &|plan| {
                let [a, b] = [earlier, later].map(|it| &plan.steps[it].action);
                if a.instance() != b.instance() && a.kind() != "publish" {
                    let inherited = plan.steps[earlier].after.clone();
                    let after = &mut plan.steps[later].after;
                    after.retain(|&it| it != earlier && !inherited.contains(&it));
                    after.extend(inherited);
                }
            });
            assert_eq!(
                reduced.is_exhaustive,
                whole.is_exhaustive,
                "{from} less {earlier} -> {later}: {:?}",
                summaries(&whole)
            );
            verdicts.insert(whole.is_exhaustive);
        }
    }
    assert_eq!(verdicts.len(), 2);
    assert!(states[0] < states[1], "{states:?}");
}

#[test]
fn a_fault_planted_in_a_plan_is_found_with_the_shortest_way_to_it() {
    let hasty = |plan: &mut Plan| {
        plan.steps
            .iter_mut()
            .filter(|it| it.action.kind() == "drain")
            .for_each(|it| it.after.clear());
    };
    let planted = PlantedDefects { plan: Some(&hasty), recovery: None };
    let found = explore(&simulation(1, planted), &PAIR.replace("min: 1", "min: 2"), Some(PAIR));
    assert_eq!(summaries(&found), ["front/1 names back/2-old, which has been taken down"]);
    assert_eq!(found.findings[0].steps, ["drain back/2-old"]);
    assert!(!found.is_exhaustive);
}

#[test]
fn faults_planted_in_the_recovery_are_found() {
    let finds = |recovery: &dyn Fn(&mut SystemModel), part: &str| {
        let planted = PlantedDefects { plan: None, recovery: Some(recovery) };
        let found = explore(&simulation(1, planted), PAIR, None);
        assert!(summaries(&found).iter().any(|it| it.contains(part)), "{:?}", summaries(&found));
        assert!(found.findings[0].steps.iter().any(|it| it.starts_with("the conductor crashes")));
    };
    // The planted defect treats a create call with an unknown outcome as finished.
    finds(
        &|model| {
            let creating = model.instances.values_mut().filter(|it| it.phase == Phase::Creating);
            creating.for_each(|it| it.phase = Phase::Created);
        },
        "its machine is gone",
    );
    // This planted defect treats a firewall update with an unknown outcome as finished.
    finds(
        &|model| model.firewalls.values_mut().for_each(|it| it.settled = true),
        "a firewall is not as the spec calls for",
    );
}
