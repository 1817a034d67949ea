//! What a drain knows about hosts before it has changed any of them.

use std::net::Ipv4Addr;

use ancor_compiler::lower::PoolHost;
use ancor_compiler::name::SiteName;
use ancor_compiler::requirement::Needs;
use ancor_compiler::target::Placement;

#[derive(Clone)]
pub(crate) struct PlannedDrain {
    pub site: SiteName,
    pub host: Ipv4Addr,
    /// The instances that the plans of other environments will create.
    pub planned: Vec<(Placement, Needs)>,
}

impl PlannedDrain {
    /// Makes a site's hosts look as they will when the earlier plans have run.
    pub fn apply_to(&self, site: &SiteName, hosts: &mut Vec<PoolHost>) {
        hosts.retain_mut(|host| {
            let address = host.address;
            host.is_drained |= (site, address) == (&self.site, self.host);
            let here =
                self.planned.iter().filter(|it| (&it.0.site, it.0.address) == (site, address));
            for (placement, needs) in here {
                if !placement.shares_host {
                    return false;
                }
                host.room.left = host.room.left.less(needs.amounts(0));
                host.room.taken_ports.extend(placement.ports.values());
                host.room.others += 1;
            }
            true
        });
    }
}
