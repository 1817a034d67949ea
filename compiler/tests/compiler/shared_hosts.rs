//! Tests placement on shared hosts, the proof that no host is overfull, drains and reboots.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ancor_compiler::lower::{Intent, LowerError, MachineSource, PoolHost, SiteFacts};
use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::Plan;
use ancor_compiler::requirement::{Needs, Protocol, Size};
use ancor_compiler::system::Phase;
use ancor_compiler::target::{Ports, Target};
use ancor_compiler::verify::{Guarantee, verify};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::properties::check;
use crate::world::{World, blueprint, scale};

const GIB: u64 = 1 << 30;

#[derive(Clone, Debug)]
struct Host {
    cpu: u32,
    memory: u64,
    is_labelled: bool,
    /// The port of another environment's instance, which also needs 1 GiB.
    neighbour: Option<u16>,
}

#[derive(Clone, Debug)]
struct Role {
    count: usize,
    cpu: u32,
    memory: u64,
    needs_label: bool,
    is_alone: bool,
    port: Option<u16>,
}

fn address(nth: usize) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, nth as u8 + 1)
}

fn world(hosts: &[Host], spec: &str) -> World {
    let offer = |(nth, host): (usize, &Host)| {
        let has = Needs { cpu: Some(host.cpu), memory: Some(Size(host.memory * GIB)), disk: None };
        let mut offered = PoolHost::new(address(nth), has);
        offered.labels.extend(host.is_labelled.then(|| ("disk".into(), "ssd".into())));
        if let Some(port) = host.neighbour {
            offered.room.taken_ports.push(Ports::Single { port, protocol: Protocol::Tcp });
            (offered.room.left, offered.room.others) = (has.less([0, GIB as i64, 0]), 1);
        }
        offered
    };
    let (hosts, mut world) = (hosts.iter().enumerate().map(offer).collect(), World::new(spec));
    *world.site("default") = SiteFacts {
        is_existing: true,
        machine_source: MachineSource::Pool { is_shared: true, hosts, left_out: String::new() },
        ..SiteFacts::new(Default::default(), 0, "pool".into())
    };
    world
}

fn spec_of(roles: &[Role], version: u32) -> String {
    let role = |(nth, it): (usize, &Role)| {
        let number = it.port.map(|it| format!(", number: {it}")).unwrap_or_default();
        let cpu = if it.cpu > 0 { format!("cpu: {}, ", it.cpu) } else { String::new() };
        format!(
            "  r{nth}: {{ min: {}, version: {version}, placement: {{ alone: {}, labels: {{ {} }} }},
                exports: {{ x: {{ type: single_port, protocol: tcp{number} }} }},
                implementations: {{ it: {{ run: x, needs: {{ {cpu}memory: {}GiB }} }} }} }}\n",
            it.count,
            it.is_alone,
            if it.needs_label { "disk: ssd" } else { "" },
            it.memory,
        )
    };
    format!("roles:\n{}", String::from_iter(roles.iter().enumerate().map(role)))
}

/// An assignment has the role and the host of each instance.
fn is_valid(hosts: &[Host], roles: &[Role], assignment: &[(usize, usize)]) -> bool {
    hosts.iter().enumerate().all(|(nth, host)| {
        let here: Vec<_> =
            assignment.iter().filter(|it| it.1 == nth).map(|it| &roles[it.0]).collect();
        let ports: Vec<_> = here.iter().filter_map(|it| it.port).chain(host.neighbour).collect();
        let neighbours = host.neighbour.iter().count();
        here.iter().map(|it| it.cpu).sum::<u32>() <= host.cpu
            && here.iter().map(|it| it.memory).sum::<u64>() + neighbours as u64 <= host.memory
            && BTreeSet::from_iter(&ports).len() == ports.len()
            && here.iter().all(|it| host.is_labelled || !it.needs_label)
            && here.iter().all(|it| !it.is_alone || here.len() + neighbours == 1)
    })
}

fn can_be_placed(hosts: &[Host], roles: &[Role]) -> bool {
    let instances: Vec<_> = (0..roles.len()).flat_map(|it| vec![it; roles[it].count]).collect();
    (0..hosts.len().pow(instances.len() as u32)).any(|number| {
        let digits = (0..).map(|place| number / hosts.len().pow(place) % hosts.len());
        is_valid(hosts, roles, &Vec::from_iter(instances.iter().copied().zip(digits)))
    })
}

fn assignment_of(target: &Target) -> Vec<(usize, usize)> {
    let numbers = |role: &str, host: Ipv4Addr| {
        (role[1..].parse().unwrap(), usize::from(host.octets()[3]) - 1)
    };
    target.instances.iter().map(|it| numbers(it.role.as_str(), it.address)).collect()
}

#[test]
fn placement_agrees_with_brute_force_and_moves_nothing_without_a_reason() {
    let port = || proptest::option::weighted(0.3, 80..82_u16);
    let host = (1..6_u32, 2..9_u64, any::<bool>(), port());
    let host = host.prop_map(|(cpu, memory, is_labelled, neighbour)| Host {
        cpu,
        memory,
        is_labelled,
        neighbour,
    });
    let rarely = proptest::bool::weighted;
    let role = (1..3_usize, 0..3_u32, 1..4_u64, rarely(0.2), rarely(0.1), port());
    let role = role.prop_map(|(count, cpu, memory, needs_label, is_alone, port)| Role {
        count,
        cpu,
        memory,
        needs_label,
        is_alone,
        port,
    });
    let cases = (vec(host, 1..5), vec(role, 1..5));
    check(
        1000,
        cases,
        &["fits", "does not fit", "siblings", "stops first"],
        |(hosts, roles), meet| {
            let mut world = world(&hosts, &spec_of(&roles, 1));
            let lowered = world.lower(&Intent::Apply);
            prop_assert_eq!(
                lowered.is_ok(),
                can_be_placed(&hosts, &roles),
                "{:?}",
                lowered.as_ref().err()
            );
            meet(if lowered.is_ok() { "fits" } else { "does not fit" });
            let Ok(target) = lowered else { return Ok(()) };
            let placed = assignment_of(&target);
            prop_assert!(is_valid(&hosts, &roles, &placed));
            // Two members share a host only if neither fits on a host that has no member.
            for (nth, &(role, _)) in
                placed.iter().enumerate().filter(|(nth, it)| placed[..*nth].contains(it))
            {
                meet("siblings");
                for other in (0..hosts.len()).filter(|&it| !placed.contains(&(role, it))) {
                    let mut moved = placed.clone();
                    moved[nth].1 = other;
                    prop_assert!(!is_valid(&hosts, &roles, &moved), "{placed:?}");
                }
            }
            world.apply(Intent::Apply);
            if let Ok(grown) = world.lower(&scale("r0", roles[0].count as u32 + 1)) {
                prop_assert!(target.instances.iter().all(|it| grown.instances.contains(it)));
                prop_assert!(is_valid(&hosts, &roles, &assignment_of(&grown)));
            }
            // An upgrade always fits, and the verifier accepts its plan.
            world.waivers.any_downtime = true;
            world.edit(&spec_of(&roles, 2));
            let upgraded = world.previous.as_ref().unwrap();
            prop_assert!(is_valid(&hosts, &roles, &assignment_of(upgraded)));
            upgraded
                .instances
                .iter()
                .filter(|it| it.takes_over.is_some())
                .for_each(|_| meet("stops first"));
            Ok(())
        },
    );
}

const SHOP: &str = "
roles:
  lb: { imports: { app: http }, implementations: { it: { run: lb, reload: hup } } }
  app:
    min: 2
    version: 1
    exports: { http: { type: single_port, protocol: tcp } }
    imports: { db: sql }
    implementations: { it: { run: app, reload: hup, needs: { memory: 2GiB } } }
  db:
    exports: { sql: { type: single_port, protocol: tcp } }
    volumes: { data: { path: /data, size: 1GiB } }
    implementations: { it: { run: db } }
";

fn deployed(hosts: usize, memory: u64, spec: &str) -> World {
    let mut world =
        world(&vec![Host { cpu: 4, memory, is_labelled: false, neighbour: None }; hosts], spec);
    world.apply(Intent::Apply);
    world
}

fn on(world: &World, host: Ipv4Addr) -> BTreeSet<InstanceId> {
    world
        .model
        .instances
        .iter()
        .filter(|it| it.1.placement.address == host)
        .map(|it| it.0.clone())
        .collect()
}

fn drain(world: &mut World, host: Ipv4Addr) -> Intent {
    let MachineSource::Pool { hosts, .. } = &mut world.site("default").machine_source else {
        panic!()
    };
    hosts.iter_mut().for_each(|it| it.is_drained = it.address == host);
    Intent::Replace(on(world, host))
}

fn count(plan: &Plan, kind: &str) -> usize {
    plan.steps.iter().filter(|it| it.action.kind() == kind).count()
}

#[test]
fn the_verifier_refuses_a_plan_that_can_overfill_a_host_or_use_a_port_twice() {
    let pinned =
        SHOP.replace("http: { type: single_port,", "http: { number: 80, type: single_port,");
    for (spec, memory, detail) in [(SHOP, 3, "too little memory"), (&pinned, 8, "together")] {
        let mut world = deployed(2, memory, spec);
        world.blueprint = blueprint(&spec.replace("version: 1", "version: 2"));
        let (mut target, plan) = world.plan(Intent::Apply).unwrap();
        assert!(plan.downtime.is_empty(), "one member at a time gives way");
        // This target does not know that each new instance must wait for an old one.
        target.instances.iter_mut().for_each(|it| it.takes_over = None);
        let careless =
            ancor_compiler::planner::plan(&world.model, &target, &world.waivers).unwrap();
        let violation = verify(&world.model, &target, &careless).unwrap_err();
        assert!(
            violation.guarantee == Guarantee::Capacity && violation.detail.contains(detail),
            "{violation}"
        );
    }

    // Another environment has come to the host since the plan was made.
    let world = world(&[Host { cpu: 4, memory: 4, is_labelled: false, neighbour: None }], SHOP);
    let (target, plan) = world.plan(Intent::Apply).unwrap();
    let (mut with_port, mut with_memory) = (target.clone(), target.clone());
    with_port
        .limits
        .hosts
        .values_mut()
        .for_each(|it| it.taken_ports.extend(target.instances[0].ports.values()));
    with_memory.limits.hosts.values_mut().for_each(|it| it.left = it.left.less([0, 1, 0]));
    assert!([with_port, with_memory].iter().all(|it| verify(&world.model, it, &plan).is_err()));
}

#[test]
fn the_error_says_what_is_short_on_each_host() {
    let host = |memory, neighbour| Host { cpu: 4, memory, is_labelled: true, neighbour };
    let hosts = [host(1, None), host(8, Some(80)), Host { is_labelled: false, ..host(8, None) }];
    let role =
        Role { count: 1, cpu: 0, memory: 2, needs_label: true, is_alone: false, port: Some(80) };
    let error = world(&hosts, &spec_of(&[role], 1)).lower(&Intent::Apply).unwrap_err().to_string();
    let causes = [
        ".1 has 1024MiB of 2GiB memory left",
        ".2 has port 80/tcp in use",
        ".3 lacks the label `disk: ssd`",
    ];
    assert!(causes.iter().all(|it| error.contains(it)), "{error}");
}

#[test]
fn puppet_keeps_a_host_to_itself_and_a_shared_volume_keeps_its_users_together() {
    let shared = "volumes: { files: { path: /files, size: 1GiB, shared: true } }, implementations: { it: { run: x } }";
    let world = deployed(
        3,
        8,
        &format!("roles: {{ managed: {{}}, a: {{ min: 2, {shared} }}, b: {{ {shared} }} }}"),
    );
    assert_eq!(on(&world, world.instances("managed")[0].address).len(), 1);
    assert_eq!(
        (on(&world, world.instances("b")[0].address).len(), world.model.volumes.len()),
        (3, 1)
    );
}

#[test]
fn a_drain_fails_a_master_over_and_names_a_volume_that_cannot_move() {
    let mut world = deployed(3, 8, SHOP);
    let (host, volume) =
        (world.instances("db")[0].address, world.instances("db")[0].volumes["data"].id.clone());
    let intent = drain(&mut world, host);
    let error = world.lower(&intent).unwrap_err();
    assert!(
        matches!(error, LowerError::VolumeOnDrainedHost { .. })
            && error.to_string().contains(volume.as_str())
    );

    let replica = "  replica:
    exports: { sql: { type: single_port, protocol: tcp } }
    imports: { db: sql }
    volumes: { data: { path: /data, size: 1GiB } }
    implementations: { it: { run: db, reload: x, promote: x, demote: x, position: x } }";
    let spec = SHOP.replace(
        "{ run: db } }",
        "{ run: db, reload: x, promote: x, demote: x, position: x } }\n    failover: replica",
    ) + replica;
    for (role, promotions) in [("db", 1), ("replica", 0)] {
        let mut world = deployed(3, 8, &spec);
        let host = world.instances(role)[0].address;
        let intent = drain(&mut world, host);
        world.waivers.downtime.extend((promotions > 0).then(|| "db".into()));
        let plan = world.apply(intent);
        assert_eq!((count(&plan, "promote"), on(&world, host).len()), (promotions, 0));
    }
}

#[test]
fn a_suspended_instance_is_unlisted_before_it_stops_and_resuming_starts_it_again() {
    let mut world = deployed(2, 8, SHOP);
    let (before, id) = (world.instances("app"), world.instances("app")[0].id.clone());
    let (target, plan) = world.plan(Intent::Suspend([id.clone()].into())).unwrap();
    assert!(plan.downtime.is_empty() && plan.data_loss.is_empty());
    assert_eq!(["drain", "stop", "destroy"].map(|it| count(&plan, it)), [1, 1, 0]);
    let mut hasty = plan.clone();
    hasty.steps.iter_mut().filter(|it| it.action.kind() == "drain").for_each(|it| it.after.clear());
    assert!(verify(&world.model, &target, &hasty).is_err());

    world.model = world.model.after(&target, &plan);
    world.began(target);
    assert_eq!(world.model.instances[&id].phase, Phase::Stopped);
    assert_eq!(crate::world::data(&world, "lb")["imports"]["app"].as_object().unwrap().len(), 1);
    assert!(world.plan(Intent::Retry([].into())).unwrap().1.steps.is_empty());
    assert_eq!(
        ["create", "start"].map(|it| count(&world.plan(Intent::Resume).unwrap().1, it)),
        [0, 1]
    );
    world.apply(Intent::Resume);
    assert_eq!(world.instances("app"), before);
}
