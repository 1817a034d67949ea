//! Reserves resources such as floating IPs before a plan's first step, and releases unused
//! resources after its last step. Only clouds and `static` sites have such resources.

use std::net::Ipv4Addr;

use ancor_compiler::name::SiteName;
use ancor_compiler::system::Key;
use ancor_sites::layout::Layout;
use ancor_store::Write;

use super::Change;
use crate::Result;

/// Pairs of a planned address and the floating IP that was allocated for it.
type Reserved = Vec<(Ipv4Addr, Ipv4Addr)>;

impl Change<'_> {
    fn layouts(&self) -> Vec<Layout> {
        let sites = &self.context.config.sites;
        let is_pool = |site: &SiteName| sites.get(site).is_some_and(|it| it.provider() == "static");
        let reserves = |site: &&SiteName| self.context.config.is_cloud(site) || is_pool(site);
        let layout = |site| Layout {
            is_forced: self.plan.waivers.force,
            ..Layout::of(&self.environment.model, &self.revision.target, site)
        };
        self.connections.providers.keys().filter(reserves).map(layout).collect()
    }

    pub(super) async fn reserve(&self) -> Result<Reserved> {
        let mut addresses = Vec::new();
        for layout in self.layouts() {
            addresses.extend(self.connections.providers[&layout.site].reserve(&layout).await?);
        }
        Ok(addresses)
    }

    pub(super) fn record_reserved(&mut self, addresses: Reserved) -> Result<Vec<Write>> {
        let mut batch = Vec::new();
        for (planned, address) in addresses {
            if let Some(floating_ip) = self.environment.model.floating_ips.get_mut(&planned)
                && floating_ip.address.replace(address) != Some(address)
            {
                batch.push(self.environment.write_record(&Key::FloatingIp(planned))?);
            }
        }
        Ok(batch)
    }

    pub(super) async fn release_unused(&self) -> Result<()> {
        for layout in self.layouts() {
            self.connections.providers[&layout.site].clean_up(&layout).await?;
        }
        Ok(())
    }

    /// Must be called after `release_unused`.
    pub(super) fn forget_released(&mut self) -> Result<Vec<Write>> {
        let released = self.environment.model.release_floating_ips(&self.revision.target);
        released.iter().map(|key| self.environment.write_record(key)).collect()
    }
}
