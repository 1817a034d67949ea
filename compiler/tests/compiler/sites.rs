//! Tests plans for clouds and pools of hosts: flavors, zones, routes and immutable instances.

use std::collections::{BTreeSet, HashSet};
use std::net::Ipv4Addr;

use ancor_compiler::lower::{
    Flavor, ImageNeeds, Intent, InternetAccess, LowerError, MachineSource, PoolHost, SiteFacts,
    Zone, ZoneRange, full_ranges,
};
use ancor_compiler::plan::{Action, Operation, Step};
use ancor_compiler::planner::PlanError;
use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::verify::{Guarantee, peak, verify};
use ipnet::Ipv4Net;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::oracle::Oracle;
use crate::properties::check;
use crate::specs::history;
use crate::world::{World, blueprint, checked, data, replace, scale};

fn cloud(name: &str) -> SiteFacts {
    let flavor = |(name, cpu, memory): (&str, u32, u64)| Flavor {
        architecture: None,
        name: name.into(),
        has: Needs { cpu: Some(cpu), memory: Some(Size(memory << 30)), disk: None },
    };
    let flavors = [("large", 4, 16), ("small", 1, 2), ("medium", 2, 4)].map(flavor).into();
    let zones = (0..3).map(|nth| Zone::new(format!("z{nth}"), ZoneRange::Eighth(nth))).collect();
    let facts = SiteFacts::new("10.64.0.0/11".parse().unwrap(), 16, name.into());
    SiteFacts {
        machine_source: MachineSource::Cloud { flavors, zones },
        internet_access: InternetAccess::Floating,
        ..facts
    }
}

fn pool(size: u8) -> SiteFacts {
    let host = |address| PoolHost::new(address, Needs::default());
    let hosts = (1..=size).map(|nth| host(Ipv4Addr::new(192, 0, 2, nth))).collect();
    let facts = SiteFacts::new(Ipv4Net::default(), 0, "pool".into());
    SiteFacts {
        is_existing: true,
        machine_source: MachineSource::Pool { is_shared: false, hosts, left_out: String::new() },
        ..facts
    }
}

fn world_on(facts: SiteFacts, spec: &str) -> World {
    let mut world = World::new(spec);
    *world.site("default") = facts;
    world.apply(Intent::Apply);
    world
}

const APP: &str = "roles: { app: { min: 4, version: 1, implementations: { it: { run: x } } } }";

fn zones(world: &World) -> Vec<String> {
    world.instances("app").into_iter().filter_map(|it| it.zone).collect()
}

#[test]
fn an_instance_gets_the_smallest_flavor_that_fits() {
    let mut world = world_on(cloud("one"), APP);
    assert_eq!(world.instances("app")[0].flavor.as_deref(), Some("small"));
    let plan = world.edit(&APP.replace("run: x", "run: x, needs: { memory: 3GiB }"));
    assert!(plan.changes[0].reason.ends_with("its `needs` change"));
    assert_eq!(world.instances("app")[0].flavor.as_deref(), Some("medium"));
    world.blueprint = blueprint(&APP.replace("run: x", "run: x, needs: { cpu: 8 }"));
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::NoFlavor { .. })));
}

#[test]
fn a_flavor_must_meet_the_images_needs_and_architecture() {
    let mut facts = cloud("one");
    let MachineSource::Cloud { flavors, .. } = &mut facts.machine_source else { unreachable!() };
    for (flavor, architecture) in flavors.iter_mut().zip(["arm64", "x86_64", "x86_64"]) {
        flavor.architecture = Some(architecture.into());
    }
    let chosen = |memory: u64, architecture: &str| {
        let least = Needs { memory: Some(Size(memory << 30)), ..Needs::default() };
        let mut world = World::new(APP);
        *world.site("default") = facts.clone();
        let image = ImageNeeds { least, architectures: [architecture.into()].into() };
        world.site("default").images.insert("debian-12".into(), image);
        world
            .lower(&Intent::Apply)
            .map(|it| it.instances[0].flavor.clone().unwrap())
            .map_err(|it| it.to_string())
    };
    let fitting = [chosen(1, "x86_64"), chosen(3, "x86_64"), chosen(1, "arm64")];
    assert_eq!(fitting.map(Result::unwrap), ["small", "medium", "large"]);
    assert!(chosen(8, "x86_64").unwrap_err().contains("needs x86_64 and { memory: 8GiB }"));
}

#[test]
fn in_a_full_network_a_replacement_takes_over_the_address() {
    let small = SiteFacts::new("192.0.2.8/29".parse().unwrap(), 0, "small".into());
    let mut world = world_on(SiteFacts { is_existing: true, ..small }, APP);
    assert_eq!(full_ranges(world.previous.as_ref().unwrap(), &world.sites).len(), 1);
    let before = world.instances("app");
    world.edit(&APP.replace("version: 1", "version: 2"));
    for (old, new) in before.iter().zip(world.instances("app")) {
        assert!(old.address == new.address && old.name != new.name);
    }

    // The verifier must refuse the same plan if the new instance does not wait for the address.
    let (target, mut plan) = world.plan(replace(&world, "app")).unwrap();
    let creates =
        |it: &&mut Step| matches!(it.action, Action::Instance { operation: Operation::Create, .. });
    plan.steps.iter_mut().find(creates).unwrap().after.clear();
    assert!(
        verify(&world.model, &target, &plan).unwrap_err().detail.contains("can have two instances")
    );
    assert!(matches!(world.lower(&scale("app", 5)), Err(LowerError::NetworkFull { .. })));
    world.edit(&APP.replace("min: 4", "min: 3"));
    assert_eq!(full_ranges(world.previous.as_ref().unwrap(), &world.sites), []);
}

#[test]
fn spreading_moves_as_few_as_it_takes_and_a_volume_keeps_its_zone() {
    let mut world = world_on(cloud("one"), APP);
    assert_eq!(zones(&world), ["z0"; 4]);
    let spread = APP.replace("min: 4", "min: 4, spread: zone");
    assert_eq!(world.edit(&spread).changes.len(), 4);
    assert_eq!(zones(&world), ["z0", "z0", "z1", "z2"]);
    world.edit(&spread.replace("min: 4", "min: 3"));
    assert_eq!(zones(&world), ["z0", "z1", "z2"]);
    let network = world.previous.as_ref().unwrap().networks["default"];
    assert!(
        world
            .instances("app")
            .iter()
            .zip(0..)
            .all(|(it, nth)| ZoneRange::Eighth(nth).within(network).contains(&it.address))
    );
    assert_eq!(data(&world, "app")["ancor"]["zone"], "z0");

    let with_data = "roles: { app: { min: 2, spread: zone, volumes: { v: { path: /v, size: 1G } }, implementations: { it: { run: x } } } }";
    let mut world = world_on(cloud("one"), with_data);
    world.apply(Intent::Teardown);
    world.edit(&with_data.replace("spread: zone,", ""));
    assert_eq!(zones(&world), ["z0", "z1"]);
}

#[test]
fn a_new_instance_avoids_a_zone_that_does_not_answer() {
    for keys in ["min: 3, spread: zone", "min: 1"] {
        let mut world = world_on(cloud("one"), &APP.replace("min: 4", keys));
        let instances = world.instances("app");
        let chosen = |world: &World| {
            [scale("app", instances.len() as u32 + 1), replace(world, "app")].map(|intent| {
                let new = world.lower(&intent).unwrap().instances;
                new.into_iter().find(|it| !instances.contains(it)).unwrap().zone.unwrap()
            })
        };
        assert_eq!(chosen(&world), ["z0"; 2]);
        world.observed.unreachable.insert(instances[0].id.clone());
        assert_eq!(chosen(&world), ["z1"; 2]);
    }
}

#[test]
fn a_replacement_takes_a_free_host_or_else_its_predecessors() {
    let mut world = world_on(pool(5), APP);
    world.edit(&APP.replace("version: 1", "version: 2"));
    assert_eq!(
        Vec::from_iter(world.instances("app").iter().map(|it| it.address.octets()[3])),
        [5, 2, 3, 4]
    );
    assert!(matches!(world.lower(&scale("app", 6)), Err(LowerError::NoHost { .. })));

    // The verifier must refuse a plan in which one host has both instances at once.
    world.apply(scale("app", 5));
    let (target, mut plan) = world.plan(replace(&world, "app")).unwrap();
    crate::verifying::last(&mut plan, "create").after.clear();
    assert_eq!(verify(&world.model, &target, &plan).unwrap_err().guarantee, Guarantee::Data);

    let lone = world_on(pool(1), &APP.replace("min: 4", "min: 1"));
    assert!(matches!(lone.plan(replace(&lone, "app")), Err(PlanError::Handover(_))));
}

#[test]
fn the_peak_instance_count_of_a_rollout_follows_max_in_flight() {
    let mut world = World::deployed(&APP.replace("min: 4", "min: 8"));
    world.blueprint = blueprint(&APP.replace("min: 4, version: 1", "min: 8, version: 2"));
    let cores = |step: &Step| match step.action.kind() {
        "create" => 3,
        "destroy" => -3,
        _ => 0,
    };
    assert_eq!(peak(&world.plan(Intent::Apply).unwrap().1, cores), Ok(6));
}

const PAIR: &str = "
roles:
  app: { sites: a, imports: { db: x }, implementations: { it: { run: x, reload: x } } }
  db: { sites: b, exports: { x: { type: single_port, protocol: tcp } }, implementations: { it: { run: x } } }";

#[test]
fn an_import_across_sites_has_the_addresses_of_its_route() {
    let (nat, floating_ip) = (Ipv4Addr::new(198, 51, 100, 1), |planned: Ipv4Addr| {
        Ipv4Addr::new(203, 0, planned.octets()[2], planned.octets()[3])
    });
    let seen = |edit: &dyn Fn(&mut SiteFacts)| {
        let mut world = World::new(PAIR);
        (*world.site("a"), *world.site("b")) = (cloud("a"), cloud("b"));
        edit(world.site("a"));
        world.lower(&Intent::Apply)?;
        world.apply(Intent::Apply);
        world
            .model
            .floating_ips
            .iter_mut()
            .for_each(|(planned, it)| it.address = Some(floating_ip(*planned)));
        let [app, db] = ["app", "db"].map(|role| world.instances(role).remove(0));
        let given: Ipv4Addr = serde_json::from_value(
            data(&world, "app")["imports"]["db"][&db.name]["ip_address"].clone(),
        )
        .unwrap();
        let firewall = world.model.firewalls["db"].value.clone();
        let firewall =
            world.model.as_seen_at(&db.site, &world.previous.as_ref().unwrap().limits, firewall);
        let name = |it, own| {
            [(own, "own"), (floating_ip(own), "floating"), (nat, "nat")]
                .iter()
                .find(|pair| pair.0 == it)
                .unwrap()
                .1
        };
        Ok::<_, LowerError>((
            name(given, db.address),
            Vec::from_iter(firewall.sources(&"x".into()).map(|it| name(it, app.address))),
            world,
        ))
    };
    let names = |edit: &dyn Fn(&mut SiteFacts)| seen(edit).map(|it| (it.0, it.1));
    assert_eq!(names(&|_| {}), Ok(("floating", vec!["floating"])));
    assert_eq!(names(&|it| it.reaches = ["b".into()].into()), Ok(("own", vec!["own"])));
    assert_eq!(
        names(&|it| it.internet_access = InternetAccess::Nat(nat)),
        Ok(("floating", vec!["nat"]))
    );
    assert!(matches!(
        names(&|it| it.internet_access = InternetAccess::Closed),
        Err(LowerError::NoRoute { .. })
    ));

    let mut world = seen(&|_| {}).unwrap().2;
    world.blueprint = blueprint(&PAIR.replace("sites: b,", "sites: b, is_public: true,"));
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::PublicMember { .. })));
    world.site("a").reaches.insert("b".into());
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::RouteChanged { .. })));
    world.site("a").reaches.clear();
    world.edit(&PAIR.replace("imports: { db: x },", ""));
    assert_eq!(world.model.floating_ips.len(), 0);
}

#[test]
fn user_data_is_refused_with_hooks_in_a_cycle_and_outside_a_cloud() {
    let spec = PAIR.replace("run: x, reload: x", "user_data: '{{imports}}'");
    let codes = |spec: &str, setting: &ResolveContext| {
        let errors =
            resolve(&checked(spec), &Sources::default(), setting).err().unwrap_or_default();
        Vec::from_iter(errors.iter().map(|it| it.to_string()))
    };
    let cloudless =
        ResolveContext { non_cloud_sites: ["a".into()].into(), ..ResolveContext::stateless() };
    assert_eq!(codes(&spec, &cloudless), ["the site `a` cannot run `app`"]);
    let cyclic = spec
        .replace("sites: a,", "exports: { y: { type: single_port, protocol: tcp } },")
        .replace("sites: b,", "imports: { app: { channels: y, weak: true } },");
    assert!(codes(&cyclic, &ResolveContext::stateless())[0].contains("cannot be in a cycle"));
    for wrong in ["user_data: '{{#if'", "user_data: x, ready: x"] {
        let source = ancor_compiler::diagnostic::Source::new(
            "spec.yaml",
            PAIR.replace("run: x, reload: x", wrong),
        );
        assert!(ancor_compiler::arml::check(&source, &Default::default()).spec.is_none());
    }
}

#[test]
fn scaling_one_role_needs_the_waiver_to_replace_a_stateful_importer() {
    let spec = PAIR.replace("run: x, reload: x", "user_data: '{{imports}}', stateful: true");
    let mut world = World::new(&spec);
    (*world.site("a"), *world.site("b")) = (cloud("a"), cloud("b"));
    world.site("a").reaches.insert("b".into());
    world.apply(Intent::Apply);
    let refusal = world.plan(crate::world::scale("db", 2)).err();
    assert_eq!(refusal, Some(PlanError::DataLoss(vec![world.instances("app")[0].name.clone()])));
}

/// Makes the roles in the bit set `which` immutable, unless that puts one in an import cycle. The
/// site `a` is a pool of hosts.
fn immutable(text: &str, which: u8) -> String {
    let mut spec: Value = serde_json::from_str(text).unwrap();
    spec["constraints"] = json!([]);
    for name in (0..4).filter(|nth| which >> nth & 1 == 1).map(|nth| format!("r{nth}")) {
        let mut edited = spec.clone();
        let Some(role) = edited["roles"].get_mut(&name) else { continue };
        let it = role["implementations"]["it"].take();
        role["implementations"]["it"] = json!({ "user_data": it["run"], "provides": it["provides"], "requires": it["requires"] });
        role["sites"] = json!("b");
        if resolve(&checked(&edited.to_string()), &Sources::default(), &ResolveContext::stateless())
            .is_ok()
        {
            spec = edited;
        }
    }
    spec.to_string()
}

#[test]
fn no_edit_or_crash_reconfigures_an_immutable_instance_or_gives_a_host_two_instances() {
    let round = prop::collection::vec(0..1000usize, 0..250);
    let strategy =
        (history(4, 3, 3), 0..16u8, 5..12u8, prop::collection::vec((round, any::<bool>()), 4));
    check(
        40,
        strategy,
        &["rebaked", "in place", "no waiver"],
        |(specs, which, hosts, rounds), meet| {
            let mut world = World::new(&specs[0].text);
            (*world.site("a"), *world.site("b")) = (pool(hosts), cloud("b"));
            (world.site("a").reaches, world.site("b").reaches) =
                (["b".into()].into(), ["a".into()].into());
            for (spec, (choices, resumes)) in specs.iter().zip(rounds) {
                world.blueprint = blueprint(&immutable(&spec.text, which));
                if let Err(refusal) = world.lower(&Intent::Apply) {
                    prop_assert!(matches!(refusal, LowerError::NoHost { .. }), "{refusal}");
                    continue;
                }
                world.waivers.any_downtime = false;
                let planned =
                    world.plan(Intent::Apply).inspect(|_| meet("no waiver")).or_else(|_| {
                        world.waivers.any_downtime = true;
                        world.plan(Intent::Apply)
                    });
                let (target, plan) = planned.map_err(|it| {
                    TestCaseError::fail(format!("{it}\n{:#}", immutable(&spec.text, which)))
                })?;
                let mut configured = HashSet::new();
                for step in &plan.steps {
                    let Action::Instance { id, operation: Operation::Configure { config } } =
                        &step.action
                    else {
                        continue;
                    };
                    let before = world.model.instances.get(id);
                    let role = target
                        .instances
                        .iter()
                        .find(|it| it.id == *id)
                        .map(|it| &target.blueprint.roles[&it.role].build);
                    if role
                        .or(before.map(|it| world.model.build_of(it)))
                        .unwrap()
                        .method
                        .is_immutable()
                    {
                        let had = before.and_then(|it| it.published.as_ref());
                        prop_assert!(
                            configured.insert(id)
                                && had.is_none_or(|it| it.role_config == config.role_config)
                        );
                    }
                }
                plan.changes
                    .iter()
                    .filter(|it| it.reason.contains("only at boot"))
                    .for_each(|_| meet("rebaked"));
                let held: BTreeSet<_> =
                    world.model.instances.values().map(|it| it.placement.address).collect();
                let is_new = |it: &&ancor_compiler::target::Placement| {
                    !world.model.instances.contains_key(&it.id)
                };
                target
                    .instances
                    .iter()
                    .filter(is_new)
                    .filter(|it| held.contains(&it.address))
                    .for_each(|_| meet("in place"));

                let mut choices = choices.into_iter();
                let run = Oracle::new(&world.model, &target, &plan)
                    .run(|moves| Some(choices.next()? % moves));
                prop_assert!(run.is_ok(), "{run:?}\n{}", world.render(&target, &plan));
                world.model = run.unwrap();
                world.began(target);
                if resumes {
                    world.waivers.any_downtime = true;
                    world.apply(Intent::Resume);
                }
            }
            world.waivers.any_downtime = false;
            world.apply(Intent::Teardown);
            prop_assert_eq!(world.model, Default::default());
            Ok(())
        },
    );
}

#[test]
fn an_instance_that_may_get_a_public_address_avoids_private_subnets() {
    let spec = "
x-db: &db
  exports: { sql: { type: single_port, protocol: tcp } }
  implementations: { it: { run: db, reload: hup, demote: d, position: p, promote: p } }
roles:
  master: { <<: *db, is_public: true, failover: replica }
  replica: { <<: *db, imports: { master: sql } }
  member: { <<: *db, identity: stable }";
    let zone = Zone::new("z".into(), ZoneRange::Eighth(0));
    let zones = vec![Zone { private_range: Some(ZoneRange::Eighth(4)), ..zone }];
    let mut facts = cloud("one");
    let MachineSource::Cloud { zones: offered, .. } = &mut facts.machine_source else {
        unreachable!()
    };
    offered.clone_from(&zones);
    let mut world = world_on(facts, spec);
    let network = *world.previous.as_ref().unwrap().networks.values().next().unwrap();
    let is_private =
        |role| SiteFacts::is_private(&zones, network, world.instances(role)[0].address);
    assert_eq!(["master", "replica", "member"].map(is_private), [false, false, true]);
    world.blueprint = blueprint(&spec.replace("identity:", "is_public: true, identity:"));
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::StableMoves { .. })));
}
