//! What a change does at its sites besides its steps: the checks before it, and reserving and releasing
//! around it. And how the sites have drifted since.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ancor_compiler::name::SiteName;
use ancor_compiler::plan::Plan;
use ancor_compiler::system::{Instance, Key, Settling};
use ancor_compiler::target::Target;
use ancor_sites::layout::{Drift, DriftKind, Layout};
use ancor_sites::provider::{Provider, Providers};
use ancor_store::Write;

use super::{Change, Conductor, can_be_judged};
use crate::checker::TRIES;
use crate::environment::Environment;
use crate::health::Verdict;
use crate::{Error, Result};

impl Conductor {
    pub async fn drift(&self, name: &str) -> Result<Vec<Drift>> {
        let environment = self.environment(name).await?;
        if environment.active.is_some() && self.store.is_leased(name).await? {
            return Err(Error::Refused(format!(
                "`{name}` is being changed, so its sites differ from it. Ask again once that has ended"
            ).into()));
        }
        let with_volumes = environment.model.volumes.values().map(|it| &it.site).collect();
        let mut found = Vec::new();
        let providers = self.providers(&environment, with_volumes).await?;
        for (site, provider) in &providers {
            let layout = layout_at(&environment, site);
            found.extend(provider.drift(&layout).await?);
            found.extend(provider.outdated(&layout).await?);
        }
        found.extend(self.failed_services(&environment, &providers, &found).await);
        found.sort();
        Ok(found)
    }

    /// The instances whose machine is as it should be, and whose service is not.
    async fn failed_services(
        &self,
        environment: &Environment,
        providers: &Providers,
        known: &[Drift],
    ) -> Vec<Drift> {
        let model = &environment.model;
        let is_known = |it: &Instance| {
            let kinds = [
                DriftKind::Missing,
                DriftKind::Stopped,
                DriftKind::Unreachable,
                DriftKind::Transient,
            ];
            known
                .iter()
                .any(|drift| drift.subject == it.placement.name && kinds.contains(&drift.kind))
        };
        let serving =
            model.instances.values().filter(|it| can_be_judged(it, false) && !is_known(it));
        let serving: Vec<_> =
            serving.filter(|it| it.is_in_service() || it.failure.is_some()).collect();
        let checker = self.checker(environment, providers).await;
        let checks = checker.check_all(model, serving.iter().copied(), TRIES).await;
        let failed = serving.into_iter().filter_map(|it| {
            let check = &checks[&it.placement.id];
            let (kind, detail) = match check.verdict {
                Verdict::Healthy => (DriftKind::Failed, it.failure.clone()?),
                Verdict::Unreachable => (DriftKind::Unreachable, check.detail.clone()),
                _ => (DriftKind::Failed, check.detail.clone()),
            };
            let (site, subject) = (it.placement.site.clone(), it.placement.name.clone());
            Some(Drift { site, kind, subject, detail })
        });
        failed.collect()
    }

    fn is_cloud(&self, site: &SiteName) -> bool {
        self.config.sites.get(site).is_some_and(|it| it.is_cloud())
    }

    /// Comes before the plan, whose refusal for lack of hosts or addresses would hide the cause.
    pub(super) async fn refuse_namesakes(
        &self,
        environment: &Environment,
        providers: &Providers,
    ) -> Result<()> {
        let name = &environment.name;
        for (site, provider) in
            providers.iter().filter(|it| !environment.model.networks.contains_key(it.0))
        {
            // A plan file brings its id to an empty store.
            if provider.has_namesake(environment.header.revision == 0).await? {
                return Err(Error::Refused(format!(
                    "the site `{site}` already holds an environment named `{name}`, which this store knows nothing of, so this \
                     would build a second one. Use the store that has it, or `ancor state import` its backup. For another system, \
                     choose another name with -e"
                ).into()));
            }
        }
        Ok(())
    }

    /// On an existing network, other credentials would make every instance seem to be gone.
    pub(super) async fn is_elsewhere(
        &self,
        environment: &Environment,
        site: &SiteName,
        provider: &dyn Provider,
    ) -> Result<bool> {
        let is_shared =
            self.config.sites.get(site).is_some_and(|it| it.is_cloud() && it.existing.is_some());
        let mut instances = environment.model.instances.values();
        Ok(is_shared
            && instances.any(|it| it.placement.site == *site && it.has_served)
            && !provider.has_namesake(true).await?)
    }

    pub(super) async fn check_room(
        &self,
        environment: &Environment,
        providers: &Providers,
        target: &Target,
        plan: &Plan,
    ) -> Result<()> {
        let clouds: Vec<_> = providers
            .iter()
            .filter(|(site, _)| self.is_cloud(site) && target.networks.contains_key(*site))
            .collect();
        if clouds.is_empty() {
            return Ok(());
        }
        // The model at its widest, in which an address that is yet to be allocated counts as any other.
        let mut model = environment.model.clone();
        model.adopt(target);
        for (role, firewall) in &target.firewalls {
            let known = model.firewalls.entry(role.clone()).or_default();
            *known = Settling { value: known.value.union(firewall), settled: false };
        }
        model
            .outer
            .iter_mut()
            .for_each(|(planned, outer)| _ = outer.address.get_or_insert(*planned));
        for (site, provider) in clouds {
            provider.check_room(&Layout::of(&model, target, site), plan).await?;
        }
        Ok(())
    }
}

pub(super) async fn drift_at(
    environment: &Environment,
    site: &SiteName,
    provider: &dyn Provider,
) -> Result<Vec<Drift>> {
    Ok(provider.drift(&layout_at(environment, site)).await?)
}

fn layout_at(environment: &Environment, site: &SiteName) -> Layout {
    let nothing = Target::teardown();
    let target = environment.latest().map_or(&nothing, |it| &it.target);
    Layout::of(&environment.model, target, site)
}

/// A note for each role whose instances a target keeps, though their site would make them differently now.
pub(super) async fn outdated_roles(
    environment: &Environment,
    providers: &Providers,
    target: &Target,
) -> Vec<String> {
    let mut roles = BTreeMap::new();
    // A `local` site has no images, and laying out a large one takes time.
    let has_images = |site| {
        environment.latest().and_then(|it| it.providers.get(site)).is_some_and(|it| it != "local")
    };
    for (site, provider) in providers.iter().filter(|it| has_images(it.0)) {
        let found = provider.outdated(&layout_at(environment, site)).await.unwrap_or_default();
        let found: BTreeMap<_, _> = found.into_iter().map(|it| (it.subject, it.detail)).collect();
        let kept =
            target.instances.iter().filter(|it| environment.model.instances.contains_key(&it.id));
        roles.extend(
            kept.filter_map(|it| Some((&it.role, (&it.name, found.get(&it.name)?.clone())))),
        );
    }
    let note = |(role, (name, detail))| {
        format!(
            "{name} stays, though {detail}. To renew its role, run `ancor instance replace_all {role}`"
        )
    };
    roles.into_iter().map(note).collect()
}

impl Change<'_> {
    fn layouts(&self) -> Vec<Layout> {
        let sites = &self.conductor.config.sites;
        let is_pool = |site| sites.get(site).is_some_and(|it| it.provider() == "static");
        let tended = self.connections.providers.keys();
        let tended = tended.filter(|&site| self.conductor.is_cloud(site) || is_pool(site));
        let layout = |site| Layout::of(&self.environment.model, &self.revision.target, site);
        tended.map(|site| Layout { is_forced: self.plan.waivers.force, ..layout(site) }).collect()
    }

    /// Returns the real address for each planned one.
    pub(super) async fn reserve(&self) -> Result<Vec<(Ipv4Addr, Ipv4Addr)>> {
        let mut addresses = Vec::new();
        for layout in self.layouts() {
            addresses.extend(self.connections.providers[&layout.site].reserve(&layout).await?);
        }
        Ok(addresses)
    }

    pub(super) fn note_reserved(
        &mut self,
        addresses: Vec<(Ipv4Addr, Ipv4Addr)>,
    ) -> Result<Vec<Write>> {
        let mut batch = Vec::new();
        for (planned, address) in addresses {
            let Some(outer) = self.environment.model.outer.get_mut(&planned) else { continue };
            if outer.address.replace(address) != Some(address) {
                batch.push(self.environment.write_record(&Key::Outer(planned))?);
            }
        }
        Ok(batch)
    }

    pub(super) async fn tidy(&self) -> Result<()> {
        for layout in self.layouts() {
            self.connections.providers[&layout.site].tidy(&layout).await?;
        }
        Ok(())
    }

    /// Comes after `tidy`.
    pub(super) fn forget_released(&mut self) -> Result<Vec<Write>> {
        let released = self.environment.model.release_outer(&self.revision.target);
        released.iter().map(|key| self.environment.write_record(key)).collect()
    }
}
