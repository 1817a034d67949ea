//! Lowering turns a blueprint, the system model and an intent into a target.
//!
//! Every name, address, port and firewall rule is fixed here, before anything is created. That is
//! why roles that import each other can be deployed.

mod address;
mod backup;
mod cluster;
mod count;
mod error;
mod failover;
mod immutable;
mod machine;
mod packing;
mod phases;
mod placement;
pub(crate) mod ports;
mod rename;
mod route;
mod seed;
mod sharing;
mod site;
mod versions;
mod volume;
mod withdrawal;
mod zone;

use std::collections::{BTreeMap, BTreeSet};

pub use address::full_ranges;
pub use error::LowerError;
pub use seed::Seed;
pub use site::{
    Flavor, ImageNeeds, InternetAccess, MachineSource, PoolHost, SiteFacts, Sites, Zone, ZoneRange,
    host_rooms,
};

use crate::backup::Contents;
use crate::blueprint::Blueprint;
use crate::credentials::Rotation;
use crate::name::{InstanceId, RoleName};
use crate::system::{Faults, Instance, Observed, Phase, SystemModel};
use crate::target::{Limits, Placement, Purpose, Target};

/// The state that a change starts from.
#[derive(Clone, Copy)]
pub struct Baseline<'a> {
    pub model: &'a SystemModel,
    pub observed: &'a Observed,
    /// The target of the last change that began, whether or not it finished.
    pub previous: Option<&'a Target>,
    /// The target of the last change that finished.
    pub committed: Option<&'a Target>,
    pub seed: &'a Seed,
    /// Unique to each change that begins, so that a new instance never reuses a name.
    pub revision: u64,
}

/// The operation that was requested.
#[derive(Clone, Debug, PartialEq)]
pub enum Intent {
    /// Applies the blueprint and keeps the current counts.
    Apply,
    /// Continues towards the previous target.
    Resume,
    /// Sets a role's count. `None` makes the role follow its `min` again.
    Scale(RoleName, Option<u32>),
    Remove(InstanceId),
    Replace(BTreeSet<InstanceId>),
    /// Like `Replace`, but the new instances also get different ports.
    Rotate(BTreeSet<InstanceId>),
    /// Replaces secrets or certificates, and keeps the instances.
    RotateSecrets(Rotation),
    /// Stops and starts these instances, with the data that they have.
    Restart(BTreeSet<InstanceId>),
    /// Takes these instances out of service and stops them. `Resume` starts them again.
    Suspend(BTreeSet<InstanceId>),
    /// Configures the instances in `reruns` again while they serve, and restarts the others.
    Converge {
        reruns: BTreeSet<InstanceId>,
        restarts: BTreeSet<InstanceId>,
    },
    /// Restarts the instances of these roles, and copies their volumes while they are stopped.
    Backup(BTreeSet<RoleName>),
    /// Loads these backups, and replaces the replicas of their roles with empty ones.
    Restore(Vec<Contents>),
    Repair(Faults),
    /// Like `Resume`, but replaces these instances.
    Retry(BTreeSet<InstanceId>),
    /// Returns to an earlier blueprint. Serving instances are preferred to their replacements.
    Rollback,
    Teardown,
}

pub fn lower(
    blueprint: &Blueprint,
    baseline: Baseline,
    sites: &Sites,
    intent: &Intent,
) -> Result<Target, LowerError> {
    let purpose = match intent {
        Intent::Apply => Purpose::Spec,
        Intent::Resume | Intent::Retry(_) => {
            baseline.previous.map_or(Purpose::Spec, |previous| previous.purpose)
        }
        Intent::Scale(..) | Intent::Remove(_) => Purpose::Scale,
        Intent::Replace(_) => Purpose::Replace,
        Intent::Rotate(_) => Purpose::Rotate,
        Intent::RotateSecrets(_) => Purpose::RotateSecrets,
        Intent::Restart(_) | Intent::Suspend(_) => Purpose::Restart,
        Intent::Converge { .. } => Purpose::Converge,
        Intent::Backup(_) => Purpose::Backup,
        Intent::Restore(_) => Purpose::Restore,
        Intent::Repair(_) => Purpose::Repair,
        Intent::Rollback => Purpose::Rollback,
        Intent::Teardown => Purpose::Teardown,
    };
    let rename::Renames { now: renames, former_names } = rename::renames(blueprint, baseline)?;
    let (mut model, faults) =
        (baseline.model.renamed(&renames), withdrawal::faults(baseline, intent));
    if !faults.is_empty() {
        model.to_mut().apply_faults(&faults);
    }
    let baseline = Baseline { model: &model, ..baseline };
    let scaled = count::scaled(blueprint, baseline, &renames, intent)?;
    let mut limits = Limits {
        constraints: Vec::new(),
        capacity: sites
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.capacity?)))
            .collect(),
        committed: count::committed(baseline, &former_names),
        members: count::members(baseline, &renames),
        reach: sites.iter().map(|(name, it)| (name.clone(), it.reach.clone())).collect(),
        routes: route::between(sites, baseline.previous),
        hosts: BTreeMap::new(),
    };
    if purpose == Purpose::Teardown {
        let previous = baseline.previous.iter().flat_map(|it| &it.limits.constraints);
        limits.constraints = previous.filter(|it| it.holds_when_empty()).cloned().collect();
        return Ok(Target { scaled, former_names, limits, ..Target::teardown() });
    }

    let counts = count::counts(blueprint, &scaled)?;
    limits.constraints =
        blueprint.constraints.iter().map(|it| it.among(|role| counts[role])).collect();
    let networks = address::networks(blueprint, &counts, baseline, sites)?;
    for (site, reach) in limits.reach.iter_mut().filter(|(site, _)| sites[*site].shares_network) {
        let network = networks.get(site).or(model.networks.get(site).map(|it| &it.value));
        reach.extend(network.map(|cidr| format!(" {cidr}")));
    }
    let mut target = Target {
        purpose,
        blueprint: versions::assign(blueprint, baseline, &renames, intent),
        scaled,
        renames,
        former_names,
        networks,
        faults,
        limits,
        ..Target::default()
    };
    (target.instances, target.temporary_replicas) =
        placement::place(&target, &counts, baseline, sites, intent)?;
    locate_certificates(&mut target, sites);
    target.limits.hosts = host_rooms(&model, &target, sites);
    route::check(baseline, &target)?;
    cluster::check_tls(&model, &target)?;
    target.restores = backup::restores(baseline, &target, intent)?;
    withdrawal::withdraw(&model, &mut target);
    withdrawal::reapply_firewalls(&model, &mut target);
    target.backups = backup::backups(baseline, &target, intent)?;
    target.restarts = ready_instances(&model, &target, |it| {
        let is_copied = target.restores.is_empty() && target.backups.contains(&it.placement.id);
        is_copied || is_restarted(it, intent)
    });
    target.reruns = ready_instances(&model, &target, |it| is_rerun(it, intent));
    let is_suspended = |it: &mut Placement| match intent {
        Intent::Suspend(ids) => ids.contains(&it.id),
        Intent::Retry(_) => baseline.previous.is_some_and(|previous| previous.is_suspended(&it.id)),
        _ => false,
    };
    target.suspended = target.instances.extract_if(.., is_suspended).collect();
    target.firewalls = target.least_firewalls();
    target.phases = phases::derive(&model, &target);
    if !target.restores.is_empty() {
        backup::check_restores(&model, &target)?;
        // Whole roles stop, so no bound on ready instances could hold.
        target.limits.constraints.clear();
    }
    Ok(target)
}

fn locate_certificates(target: &mut Target, sites: &Sites) {
    for it in target.instances.iter_mut().chain(&mut target.temporary_replicas) {
        let role = &target.blueprint.roles[&it.role];
        if let Some(site) = sites.get(&it.site).filter(|_| role.role_config.tls.is_some()) {
            it.tls_folder = Some(match (role.build.method.container(), &site.instance_folder) {
                (Some(_), _) => "/ancor/tls".into(),
                (None, Some(folder)) => format!("{folder}/{}/tls", it.name),
                (None, None) => "/var/lib/ancor/tls".into(),
            });
        }
    }
}

/// A resumed restart covers only the instances that it has not reached. Any other change ends it.
fn is_restarted(instance: &Instance, intent: &Intent) -> bool {
    match intent {
        Intent::Restart(ids) | Intent::Converge { restarts: ids, .. } => {
            ids.contains(&instance.placement.id)
        }
        Intent::Resume | Intent::Retry(_) => instance.awaits_restart,
        _ => false,
    }
}

fn is_rerun(instance: &Instance, intent: &Intent) -> bool {
    match intent {
        Intent::Converge { reruns, .. } => reruns.contains(&instance.placement.id),
        Intent::Resume | Intent::Retry(_) => instance.awaits_rerun,
        _ => false,
    }
}

/// An instance that is not ready goes through the steps of joining, which configure and start it.
fn ready_instances(
    model: &SystemModel,
    target: &Target,
    is_due: impl Fn(&Instance) -> bool,
) -> BTreeSet<InstanceId> {
    let kept = target.instances.iter().filter_map(|it| model.instances.get(&it.id));
    kept.filter(|it| it.phase == Phase::Ready && is_due(it))
        .map(|it| it.placement.id.clone())
        .collect()
}
