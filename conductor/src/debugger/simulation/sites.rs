//! The simulated machines, networks and firewalls on which steps act. They are separate from the
//! system model, so that a simulation can detect when the model is wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::name::{InstanceId, RoleName, SiteName};
use ancor_compiler::plan::{Action, Operation};
use ancor_compiler::system::{Firewall, Instance, Phase, SystemModel};
use ancor_compiler::target::Target;

use super::super::share_a_resource;
use crate::executor::INJECTED;
use crate::runtime::inspector::is_checkable;
use crate::state::health::{Check, Checks, Verdict};
use crate::state::trace::Label;

#[derive(Clone, Default)]
pub(super) struct SimulatedSites {
    networks: BTreeSet<SiteName>,
    firewalls: BTreeMap<RoleName, Arc<Firewall>>,
    public: BTreeMap<Ipv4Addr, InstanceId>,
    /// The instances that have a machine. During a promotion, two instances share one machine.
    services: BTreeMap<InstanceId, Service>,
    /// The instances that have been killed.
    pub deaths: Vec<Arc<Instance>>,
}

#[derive(Clone)]
struct Service {
    machine: InstanceId,
    lists: Arc<Vec<MemberList>>,
    runs: bool,
    /// This is true from the instance's ready check until its drain.
    serves: bool,
    is_demoted: bool,
}

/// The member list of one import, as it was last sent to an instance.
struct MemberList {
    role: RoleName,
    members: BTreeSet<InstanceId>,
    is_weak: bool,
    is_cyclic: bool,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum StepError {
    #[error("{INJECTED}")]
    Injected,
    #[error("its machine is gone")]
    Gone,
    #[error("its network is missing")]
    NoNetwork,
    #[error("another instance has its volume or its address")]
    ResourceTaken,
    #[error("its master does not report its position")]
    MasterSilent,
    #[error("its master still takes writes")]
    MasterWritable,
    #[error("its service is not running")]
    NotRunning,
    #[error("a role that it needs has no member running")]
    ImportDown,
}

impl SimulatedSites {
    /// Creates sites that match a fully deployed model.
    pub fn of(model: &SystemModel) -> Self {
        let mut sites =
            Self { networks: model.networks.keys().cloned().collect(), ..Self::default() };
        for (role, it) in &model.firewalls {
            sites.firewalls.insert(role.clone(), it.value.clone().into());
        }
        for (id, it) in &model.instances {
            let service =
                Service { lists: lists(model, it), runs: true, serves: true, ..Service::of(it) };
            sites.services.insert(id.clone(), service);
            sites.public.extend(it.exposure.as_ref().map(|it| (it.value, id.clone())));
        }
        sites
    }

    pub fn has(&self, id: &InstanceId) -> bool {
        self.services.contains_key(id)
    }

    pub fn kill(&mut self, instance: &Instance) {
        self.remove(instance.placement.machine());
        self.deaths.push(instance.clone().into());
    }

    fn remove(&mut self, machine: &InstanceId) {
        self.services.retain(|_, it| it.machine != *machine);
        self.public.retain(|_, id| self.services.contains_key(id));
    }

    /// The step must have begun in `model`. As with real steps, a leaving instance may be gone.
    pub fn perform(
        &mut self,
        model: &SystemModel,
        target: &Target,
        action: &Action,
        force: bool,
    ) -> Result<(), StepError> {
        match action {
            Action::CreateNetwork { site, .. } => drop(self.networks.insert(site.clone())),
            Action::RemoveNetwork { site, .. } => drop(self.networks.remove(site)),
            Action::Firewall { role, firewall } => {
                self.firewalls.insert(role.clone(), firewall.clone().into());
            }
            Action::Instance { id, operation } => {
                let instance = &model.instances[id];
                let is_leaving =
                    instance.leaving && target.temporary_replicas.iter().all(|it| it.id != *id);
                let may_be_gone = matches!(operation, Operation::Drain | Operation::Stop)
                    || (is_leaving && *operation != Operation::CatchUp);
                return match self.operate(model, instance, operation, force) {
                    Err(StepError::Gone) if may_be_gone => Ok(()),
                    outcome => outcome,
                };
            }
            _ => {}
        }
        Ok(())
    }

    fn operate(
        &mut self,
        model: &SystemModel,
        instance: &Instance,
        operation: &Operation,
        force: bool,
    ) -> Result<(), StepError> {
        let (own, id) = (&instance.placement, &instance.placement.id);
        match operation {
            Operation::Create => {
                if !own.site.is_external() && !self.networks.contains(&own.site) {
                    return Err(StepError::NoNetwork);
                }
                let others = self.services.keys().filter(|it| *it != id);
                let mut others = others.filter_map(|it| model.instances.get(it));
                if others.any(|it| share_a_resource(&it.placement, own)) {
                    return Err(StepError::ResourceTaken);
                }
                self.services.entry(id.clone()).or_insert_with(|| Service::of(instance));
            }
            Operation::CatchUp | Operation::Promote => {
                let replica =
                    own.promoted_from.as_ref().filter(|_| *operation == Operation::Promote);
                let replica = replica.unwrap_or(id);
                self.service(replica)?;
                self.follow_masters(model, replica, operation, force)?;
                let promoted = Service { runs: true, ..Service::of(instance) };
                self.services.entry(id.clone()).or_insert(promoted);
            }
            Operation::Configure { .. } => self.service(id)?.lists = lists(model, instance),
            Operation::Start => self.service(id)?.runs = true,
            Operation::Ready { .. } => {
                self.check(id)?;
                self.service(id)?.serves = true;
            }
            Operation::Expose { address } => {
                self.service(id)?;
                self.public.insert(*address, id.clone());
            }
            Operation::Unexpose { address } => {
                self.public.retain(|at, to| (at, &*to) != (address, id))
            }
            Operation::Drain => self.service(id)?.serves = false,
            Operation::Demote => self.service(id)?.is_demoted = true,
            Operation::Stop => {
                let service = self.service(id)?;
                (service.runs, service.serves) = (false, false);
            }
            Operation::Migrate
            | Operation::Observe
            | Operation::Resign
            | Operation::Job { .. }
            | Operation::Backup
            | Operation::Restore { .. } => {
                self.service(id)?;
            }
            Operation::Release => {
                self.services.remove(id);
                self.public.retain(|_, to| to != id);
            }
            Operation::Fence | Operation::Detach | Operation::Destroy => self.remove(own.machine()),
        }
        Ok(())
    }

    fn service(&mut self, id: &InstanceId) -> Result<&mut Service, StepError> {
        self.services.get_mut(id).ok_or(StepError::Gone)
    }

    /// A replica needs an answer from each master that it replaces, and must be the only writer.
    fn follow_masters(
        &self,
        model: &SystemModel,
        replica: &InstanceId,
        operation: &Operation,
        force: bool,
    ) -> Result<(), StepError> {
        let mut placements = model.instances.values().map(|it| &it.placement);
        let promoted = placements.find(|it| it.promoted_from.as_ref() == Some(replica));
        let masters = model.instances.values().filter(|it| {
            promoted.is_some_and(|new| new.role == it.placement.role)
                && it.leaving
                && it.may_take_writes()
        });
        for master in masters.filter(|_| !force) {
            match self.services.get(&master.placement.id) {
                None if master.failure.is_none() => return Err(StepError::MasterSilent),
                Some(it) if *operation == Operation::Promote && it.runs && !it.is_demoted => {
                    return Err(StepError::MasterWritable);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The check passes if the service runs, and each import needed to start has a running member.
    fn check(&self, id: &InstanceId) -> Result<(), StepError> {
        let service = self.services.get(id).ok_or(StepError::Gone)?;
        let runs = |id| self.services.get(id).is_some_and(|it| it.runs);
        let mut needed = service.lists.iter().filter(|it| !it.is_weak && !it.is_cyclic);
        if !service.runs {
            Err(StepError::NotRunning)
        } else if needed.any(|it| !it.members.iter().any(runs)) {
            Err(StepError::ImportDown)
        } else {
            Ok(())
        }
    }

    pub fn checks(&self, model: &SystemModel) -> Checks {
        let judged = model.instances.iter().filter(|it| is_checkable(it.1, false));
        let check = |id| match self.check(id) {
            Ok(()) => Check::new(Verdict::Healthy, ""),
            Err(error @ StepError::Gone) => Check::new(Verdict::Gone, error.to_string()),
            Err(error @ StepError::NotRunning) => Check::new(Verdict::Exited, error.to_string()),
            Err(error) => Check::new(Verdict::Failing, error.to_string()),
        };
        judged.map(|(id, _)| (id.clone(), check(id))).collect()
    }

    /// Returns the roles with a member that serves and can use every role that it imports strongly.
    pub fn roles_up<'a>(&self, model: &'a SystemModel) -> BTreeSet<&'a RoleName> {
        let serving = self.services.iter().filter(|it| it.1.serves && !it.1.is_demoted);
        let mut up: BTreeMap<_, _> = serving.collect();
        while let Some(id) = up.iter().find_map(|(&id, service)| {
            let mut needed = service.lists.iter().filter(|it| !it.is_weak);
            needed.any(|it| !it.members.iter().any(|id| up.contains_key(id))).then_some(id)
        }) {
            up.remove(id);
        }
        up.keys().filter_map(|id| Some(&model.instances.get(*id)?.placement.role)).collect()
    }

    /// Describes the first difference from the target of a finished change.
    pub fn differs_from(&self, model: &SystemModel, target: &Target) -> Option<String> {
        for placement in &target.instances {
            let slot = Label::slot(&model.instances[&placement.id]);
            let Some(service) = self.services.get(&placement.id).filter(|it| it.serves) else {
                return Some(format!("{slot} does not serve"));
            };
            let imports = &target.blueprint.roles[&placement.role].role_config.imports;
            let is_exact = |role: &RoleName| {
                let wanted: BTreeSet<_> =
                    target.instances_of(role).iter().map(|it| it.id.clone()).collect();
                service.lists.iter().any(|it| it.role == *role && it.members == wanted)
            };
            if let Some(role) = imports.keys().find(|it| !is_exact(it)) {
                return Some(format!("{slot} has a wrong list of `{role}`"));
            }
            let is_misrouted = |address| self.public.get(&address) != Some(&placement.id);
            if placement.public_address.is_some_and(is_misrouted) {
                return Some(format!("{slot} lacks its public address"));
            }
            if model.instances[&placement.id].phase != Phase::Ready {
                return Some(format!("{slot} is not recorded as ready"));
            }
        }
        let firewalls = self.firewalls.iter().filter(|it| !it.1.is_empty());
        if self.services.len() != target.instances.len() {
            Some("a machine is left that the model knows nothing of".into())
        } else if !firewalls.map(|(role, it)| (role, &**it)).eq(&target.firewalls) {
            Some("a firewall is not as the spec calls for".into())
        } else {
            (!self.networks.iter().eq(target.networks.keys())).then(|| "a network is left".into())
        }
    }
}

impl Service {
    fn of(instance: &Instance) -> Self {
        let machine = instance.placement.machine().clone();
        Self { machine, lists: Arc::default(), runs: false, serves: false, is_demoted: false }
    }
}

fn lists(model: &SystemModel, instance: &Instance) -> Arc<Vec<MemberList>> {
    let (Some(config), own) = (&instance.published, &instance.placement) else {
        return Arc::default();
    };
    let lists = model.role_configs[&config.role_config].imports.iter().map(|(role, link)| {
        let mut members = model.members_at(role, config.views[role]);
        members.extend((*role == own.role).then(|| own.id.clone()));
        let is_cyclic = config.cyclic.contains(role);
        MemberList { role: role.clone(), members, is_weak: link.weak, is_cyclic }
    });
    Arc::new(lists.collect())
}
