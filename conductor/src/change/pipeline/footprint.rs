//! Finds the instances, roles and sites that a plan depends on. Only those need to be checked.

use std::collections::{BTreeSet, HashMap};

use ancor_compiler::name::{InstanceId, RoleName, SiteName};
use ancor_compiler::plan::{Action, Operation, Plan};
use ancor_compiler::system::{Instance, SystemModel};
use ancor_compiler::target::{Placement, Purpose, Target};

/// What one or more plans touch or rely on.
#[derive(Default)]
pub(crate) struct Footprint {
    /// The instances that have a step.
    touched: BTreeSet<InstanceId>,
    /// Their roles, the roles that a starting instance needs, and the master of a removed replica.
    roles: BTreeSet<RoleName>,
    /// The sites where a step has an effect.
    sites: BTreeSet<SiteName>,
}

impl Footprint {
    pub fn add(&mut self, model: &SystemModel, target: &Target, plan: &Plan) {
        let model = model.renamed(&target.renames);
        let existing = model.instances.values().map(|it| &it.placement);
        let placements = existing.chain(&target.instances).chain(&target.temporary_replicas);
        let placements: HashMap<_, &Placement> = placements.map(|it| (&it.id, it)).collect();
        let [mut started, mut shrunk, mut firewalled] = [(); 3].map(|()| BTreeSet::new());
        for step in &plan.steps {
            match &step.action {
                // No plan waits for an observer.
                Action::Instance { operation: Operation::Observe, .. } => {}
                Action::Instance { id, operation } => {
                    let Some(it) = placements.get(id) else { continue };
                    self.sites.insert(it.site.clone());
                    self.touched.insert(id.clone());
                    self.roles.insert(it.role.clone());
                    shrunk.extend((*operation == Operation::Destroy).then_some(&it.role));
                    started.extend((*operation == Operation::Start).then_some(&it.role));
                }
                Action::Firewall { role, .. } => drop(firewalled.insert(role)),
                Action::CreateNetwork { site, .. } | Action::RemoveNetwork { site, .. } => {
                    self.sites.insert(site.clone());
                }
                _ => {}
            }
        }
        let firewalled = placements.values().filter(|it| firewalled.contains(&it.role));
        self.sites.extend(firewalled.map(|it| it.site.clone()));
        let imports = started.into_iter().filter_map(|it| target.blueprint.roles.get(it));
        let imports = imports.flat_map(|it| &it.role_config.imports).filter(|it| !it.1.weak);
        self.roles.extend(imports.map(|it| it.0.clone()));
        let masters = shrunk.into_iter().filter_map(|it| target.blueprint.master_of(it));
        self.roles.extend(masters.cloned());
        // The model has its new names only once the change has begun.
        let renamed = target.renames.iter().filter(|it| self.roles.contains(it.1));
        self.roles.extend(renamed.map(|it| it.0.clone()).collect::<Vec<_>>());
        if target.purpose == Purpose::Teardown {
            self.roles.clear();
        }
    }

    pub fn covers(&self, instance: &Instance) -> bool {
        self.roles.contains(&instance.placement.role)
    }

    pub fn touches(&self, instance: &Instance) -> bool {
        self.touched.contains(&instance.placement.id)
    }

    pub fn is_empty(&self) -> bool {
        self.touched.is_empty()
    }

    pub fn needs_site(&self, site: &SiteName) -> bool {
        self.sites.contains(site)
    }
}
