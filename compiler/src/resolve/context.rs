//! Describes the sites where a spec will run, and which implementations they support.

use std::collections::BTreeSet;

use super::choice;
use crate::blueprint::{Blueprint, Build};
use crate::name::SiteName;
use crate::requirement::{Implementation, Method, Role, Spec};

#[derive(Clone, Debug)]
pub struct ResolveContext<'a> {
    /// The site of the roles that have no `sites`.
    pub default_site: SiteName,
    /// The sites that run scripts, but neither Puppet nor Ansible.
    pub script_only_sites: BTreeSet<SiteName>,
    /// The sites that are not clouds, and so cannot apply `user_data`.
    pub non_cloud_sites: BTreeSet<SiteName>,
    /// The sites that offer only the default `os`.
    pub debian_only_sites: BTreeSet<SiteName>,
    /// The sites that name a Puppet master.
    pub puppet_master_sites: BTreeSet<SiteName>,
    /// The blueprint that is deployed now. Its roles keep their implementations if those still fit.
    pub live: Option<&'a Blueprint>,
}

impl ResolveContext<'_> {
    /// The context for commands that run without an environment, and so have no site.
    pub fn stateless() -> Self {
        Self {
            default_site: "default".into(),
            script_only_sites: BTreeSet::new(),
            non_cloud_sites: BTreeSet::new(),
            debian_only_sites: BTreeSet::new(),
            puppet_master_sites: BTreeSet::new(),
            live: None,
        }
    }

    pub(super) fn sites_of(&self, role: &Role) -> BTreeSet<SiteName> {
        if role.sites.is_empty() { [self.default_site.clone()].into() } else { role.sites.clone() }
    }

    pub fn has_master(&self, role: &Role) -> bool {
        self.sites_of(role).is_subset(&self.puppet_master_sites)
    }

    /// Finds a site of the role that cannot run an implementation, with the reason and the fix.
    pub(super) fn unsupported_site(
        &self,
        role: &Role,
        it: &Implementation,
    ) -> Option<(SiteName, &'static str)> {
        let has_other_os = it.settings.os.as_ref().is_some_and(|os| os != Build::DEFAULT_OS);
        let restrictions = [
            (
                it.method.manages_machine() || it.method.container().is_some(),
                &self.script_only_sites,
                "runs only scripts: add an implementation with `run`, or use a `docker` site",
            ),
            (
                it.method.is_immutable(),
                &self.non_cloud_sites,
                "is not a cloud, so it applies no `user_data`: add another implementation",
            ),
            (
                has_other_os,
                &self.debian_only_sites,
                "has only the `os` debian-12: give it an `image`, or add another implementation",
            ),
        ];
        restrictions.into_iter().filter(|it| it.0).find_map(|(_, sites, why)| {
            Some((self.sites_of(role).into_iter().find(|site| sites.contains(site))?, why))
        })
    }

    /// Whether any role has a Puppet implementation that its sites can run.
    pub fn may_use_puppet(&self, spec: &Spec) -> bool {
        spec.roles().iter().any(|role| {
            let mut runnable =
                role.implementations.iter().filter(|it| self.unsupported_site(role, it).is_none());
            runnable.any(|it| matches!(it.method, Method::Puppet { .. }))
        })
    }

    /// Whether every role has an implementation that fits, ignoring the defaults of classes.
    pub fn can_run(&self, spec: &Spec) -> bool {
        choice::choose(spec, self, &|it| it.settings.clone()).is_ok()
    }
}
