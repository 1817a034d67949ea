//! Asks each host for a report of its state, and derives the site's facts and drift from those.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::lower::{InternetAccess, MachineSource, PoolHost, SiteFacts};
use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::target::Placement;
use futures_util::future::join_all;

use super::{Pool, PoolError, SCRIPT};
use crate::error::{Error, Result};
use crate::layout::{Drift, DriftKind, Layout};
use crate::settings::Host;
use crate::ssh::{Connection, SshAccess};

/// The output of `host.sh survey`. Each line is a key, a space and a value.
pub(super) struct HostReport(String);

impl HostReport {
    async fn fetch(connection: Result<Arc<Connection>>) -> Result<Self> {
        connection?.run_script("inspect the host", SCRIPT, &["survey"], &[]).await.map(Self)
    }

    fn all(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '))
    }

    /// Returns the environments that have an instance or a volume on the host, each as `ID.NAME`.
    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.all("claim").chain(self.all("volume")).filter_map(|it| Some(it.split_once('/')?.0))
    }

    fn owned_by(&self, key: &'static str, owner: &str) -> Vec<&str> {
        self.all(key).filter_map(|it| it.strip_prefix(owner)?.strip_prefix('/')).collect()
    }

    fn capacity(&self) -> Needs {
        // The kernel and the file system use up to a tenth of a machine's nominal size.
        let size = |key| Some(Size(self.all(key).next()?.parse::<u64>().ok()? * 1024 / 9 * 10));
        let cpu = self.all("cpu").next().and_then(|it| it.parse().ok());
        Needs { cpu, memory: size("memory"), disk: size("disk") }
    }

    fn drift(&self, layout: &Layout, placement: &Placement, owner: &str) -> Vec<Drift> {
        let (name, mut found) = (&placement.name, Vec::new());
        if self.owned_by("claim", owner) != [name] {
            let detail = format!("{} no longer has it", placement.address);
            return vec![layout.drift(DriftKind::Missing, name, detail)];
        }
        if self.all("firewall").next().is_none() {
            found.push(layout.drift(DriftKind::Rules, name, "its nftables table has changed"));
        }
        for firewall in self.all("closed") {
            let detail = format!("{firewall} has been turned on, and does not admit its ports");
            found.push(layout.drift(DriftKind::Rules, name, detail));
        }
        let volumes = placement.volumes.values().map(|it| &it.id);
        for id in volumes.filter(|id| self.all("mounted").all(|it| it != id.as_str())) {
            let detail = format!("it is not mounted on {name}");
            found.push(layout.drift(DriftKind::Detached, id, detail));
        }
        found
    }
}

impl Pool {
    /// Ignores pinned host keys, as the login for a new instance does. A host that answers here can
    /// therefore take a new instance.
    pub(super) async fn reports(&self) -> Vec<(&Host, Result<(Ipv4Addr, HostReport)>)> {
        let mut reports = Vec::new();
        // The batches are small enough for a jump host, and for this machine's limit on open files.
        for hosts in self.hosts.chunks(32) {
            let requests = hosts.iter().map(|(host, address)| async move {
                let Some(address) = *address else {
                    let error = PoolError::Unresolved { host: host.endpoint.host.clone() };
                    return (host, Err(Error::Site(error.into())));
                };
                let report = HostReport::fetch(self.connect(address, None).await).await;
                (host, report.map(|it| (address, it)))
            });
            reports.extend(join_all(requests.collect::<Vec<_>>()).await);
        }
        let answers = reports.iter().flat_map(|it| &it.1);
        let limits =
            |it: &HostReport| ["memory", "cpu"].map(|name| it.all("limit").any(|it| it == name));
        *self.supported_limits() = answers.clone().map(|it| (it.0, limits(&it.1))).collect();
        *self.outdated_hosts() =
            answers.filter(|it| it.1.all("outdated").next().is_some()).map(|it| it.0).collect();
        reports
    }

    pub(super) async fn site_facts(&self) -> SiteFacts {
        let (mut hosts, mut busy_ports, mut failures) = (Vec::new(), BTreeSet::new(), Vec::new());
        for (host, report) in self.reports().await {
            match report {
                Ok((address, report)) if report.owners().all(|it| it == self.owner) => {
                    if report.all("claim").next().is_none() {
                        busy_ports
                            .extend(report.all("port").filter_map(|it| it.parse::<u16>().ok()));
                    }
                    let public_address = host.public_address.unwrap_or(address);
                    let zone = host.zone.clone();
                    hosts.push(PoolHost { address, public_address, zone, has: report.capacity() });
                }
                Ok(_) => {}
                Err(error) => failures.push(error),
            }
        }
        let others = self.hosts.len() - hosts.len() - failures.len();
        let mut left_out = String::new();
        left_out.extend((others > 0).then(|| format!("; other environments have {others}")));
        left_out.extend(failures.first().map(|it| format!("; {} failed ({it})", failures.len())));
        let internet_access = match self.site.nat {
            Some(address) => InternetAccess::Nat(address),
            None if self.hosts.iter().flat_map(|it| it.1).all(is_global) => InternetAccess::Global,
            None => InternetAccess::Closed,
        };
        let facts = SiteFacts::new(self.site.pool(), 0, format!("site {}", self.site.name));
        let machine_source = MachineSource::Pool { hosts, left_out };
        SiteFacts { is_existing: true, busy_ports, internet_access, machine_source, ..facts }
    }

    pub(super) async fn find_drift(&self, layout: &Layout) -> Vec<Drift> {
        let (mut found, mut volumes, mut answered) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (address, report) in self.reports().await.into_iter().filter_map(|it| it.1.ok()) {
            answered.insert(address);
            volumes.extend(report.owned_by("volume", &self.owner).into_iter().map(String::from));
            let claims = report.owned_by("claim", &self.owner).into_iter();
            for name in claims.filter(|name| !layout.has_instance(name)) {
                let detail = format!("it still claims {address}, but is not a known instance");
                found.push(layout.drift(DriftKind::Stray, name, detail));
            }
        }
        let running: Vec<_> = layout.running().map(|it| &it.placement).collect();
        for placements in running.chunks(32) {
            let fetch = |it| async move { HostReport::fetch(self.open(it).await).await };
            let requests: Vec<_> = placements.iter().copied().map(fetch).collect();
            for (it, report) in placements.iter().zip(join_all(requests).await) {
                match report {
                    Ok(report) => found.extend(report.drift(layout, it, &self.owner)),
                    Err(error) => found.push(layout.drift(DriftKind::Unreachable, &it.name, error)),
                }
            }
        }
        // Assume that a host which does not answer still has its volumes.
        let is_silent = |host| !answered.contains(&host);
        let unseen = layout.volumes.iter().filter(|it| it.1.host.is_some_and(is_silent));
        let volumes = volumes.iter().map(String::as_str).chain(unseen.map(|it| it.0.as_str()));
        found.extend(layout.compare_volumes(&volumes.collect()));
        found
    }
}

fn is_global(address: Ipv4Addr) -> bool {
    let is_special = matches!(address.octets(), [100, 64..=127, ..] | [198, 18 | 19, ..]);
    !(address.is_private() || address.is_loopback() || address.is_link_local() || is_special)
}
