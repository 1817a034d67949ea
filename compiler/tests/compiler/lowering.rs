use ancor_compiler::lower::{Intent, LowerError};

use crate::world::{TIERS, World, scale};

#[test]
fn removing_one_instance_changes_no_other_and_frees_its_index() {
    let mut world = World::deployed(TIERS);
    world.apply(scale("app", 3));
    let before = world.instances("app");
    world.apply(Intent::Remove(before[1].id.clone()));
    assert_eq!(world.instances("app"), [before[0].clone(), before[2].clone()]);

    world.apply(scale("app", 3));
    let new = &world.instances("app")[1];
    assert_eq!(new.index, 2);
    assert!(new.name != before[1].name && new.address != before[1].address);
}

#[test]
fn adding_a_role_changes_no_other_name_address_or_port_even_without_state() {
    let alone = World::deployed(TIERS);
    let with_more = World::deployed(&format!("{TIERS}  aaa: {{ min: 20 }}\n"));
    assert_eq!(alone.instances("app"), with_more.instances("app"));
}

#[test]
fn a_scaled_count_survives_edits_within_bounds_until_it_is_reset() {
    let mut world = World::deployed(TIERS);
    world.apply(scale("app", 5));
    assert_eq!(world.edit(TIERS).steps, []);
    world.edit(&TIERS.replace("max: 5", "max: 4"));
    assert_eq!(world.instances("app").len(), 4);
    world.apply(Intent::Scale("app".into(), None));
    assert_eq!(world.instances("app").len(), 2);
}

#[test]
fn scaling_outside_the_bounds_is_refused() {
    let world = World::deployed(TIERS);
    assert!(matches!(world.lower(&scale("app", 6)), Err(LowerError::AboveMax { max: 5, .. })));
    let remove = Intent::Remove(world.instances("app")[0].id.clone());
    assert!(matches!(world.lower(&remove), Err(LowerError::BelowMin { min: 2, .. })));
}

#[test]
fn scaling_up_a_role_whose_import_is_empty_is_refused() {
    let world = World::deployed(
        "roles:
           a: { min: 0, imports: { b: x } }
           b: { min: 0, exports: { x: { type: single_port, protocol: tcp } } }",
    );
    assert!(matches!(world.lower(&scale("a", 1)), Err(LowerError::NeededRoleEmpty { .. })));
}

#[test]
fn a_public_endpoint_passes_to_the_replacement() {
    let spec = TIERS.replace(", number: 80", "");
    let mut world = World::deployed(&spec);
    let old = world.instances("lb").remove(0);
    world.edit(&spec.replace("run: lb", "run: lb2"));
    let new = world.instances("lb").remove(0);
    assert_ne!(new.address, old.address);
    assert_eq!((new.public_address, new.ports), (old.public_address, old.ports));
}

#[test]
fn picked_ports_avoid_pinned_ports_busy_ports_and_each_other() {
    let mut world = World::new(
        "roles:
           a:
             min: 40
             exports:
               pinned: { type: port_range, protocol: udp, number: 10000, size: 22000 }
               range: { type: port_range, protocol: udp, size: 700 }
               one: { type: single_port, protocol: udp }",
    );
    world.site("default").busy_ports = [32_000].into();
    world.apply(Intent::Apply);
    for instance in world.instances("a") {
        let (range, one) = (instance.ports["range"], instance.ports["one"].first());
        assert_eq!(range.last() - range.first(), 699);
        assert!(
            range.first() >= 32_000 && range.last() <= 32_767 && (32_000..=32_767).contains(&one)
        );
        assert!(!(range.first()..=range.last()).contains(&one));
        assert_ne!(range.first(), 32_000);
    }
}

#[test]
fn a_network_avoids_ranges_in_use() {
    let mut world = World::new(TIERS);
    let site = world.site("default");
    (site.pool, site.network_bits) = ("10.1.0.0/22".parse().unwrap(), 8);
    world.site("default").taken =
        vec!["10.1.0.0/23".parse().unwrap(), "10.1.3.7/32".parse().unwrap()];
    let target = world.lower(&Intent::Apply).unwrap();
    assert_eq!(target.networks["default"].to_string(), "10.1.2.0/24");
    world.site("default").taken.push("10.0.0.0/8".parse().unwrap());
    assert!(matches!(world.lower(&Intent::Apply), Err(LowerError::NoFreeRange { .. })));
}
