//! Finds the role whose failure explains another role's failure. Roles that import each other in a
//! cycle never explain each other, because each would wait for the other forever.

use std::collections::BTreeSet;

use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::name::RoleName;

/// For a failing ready check, returns an unhealthy role that `role` depends on in any way.
pub(crate) fn of_failed_check<'a>(
    blueprint: &Blueprint,
    unhealthy: &BTreeSet<&'a RoleName>,
    role: &RoleName,
) -> Option<&'a RoleName> {
    let depends = |on: &RoleName, or_weakly| {
        reaches(blueprint, role, on, or_weakly) && !reaches(blueprint, on, role, or_weakly)
    };
    unhealthy.iter().copied().find(|it| depends(it, false) || depends(it, true))
}

/// For a service that cannot start, returns a strong import of `role` that has no serving member.
pub(super) fn of_failed_start<'a>(
    blueprint: &Blueprint,
    down: &BTreeSet<&'a RoleName>,
    role: &RoleName,
) -> Option<&'a RoleName> {
    let imports = &blueprint.roles.get(role)?.role_config.imports;
    down.iter().copied().find(|it| {
        imports.get(*it).is_some_and(|link| !link.weak) && !reaches(blueprint, it, role, false)
    })
}

fn reaches(blueprint: &Blueprint, from: &RoleName, to: &RoleName, or_weakly: bool) -> bool {
    let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
    while let Some(name) = next.pop() {
        let imports = blueprint.roles.get(name).into_iter().flat_map(|it| &it.role_config.imports);
        let followed = imports.filter(|(_, link)| or_weakly || !link.weak).map(|it| it.0);
        next.extend(followed.filter(|it| seen.insert(*it)));
    }
    seen.contains(to)
}
