//! Asks each host for a report of its state, and reads the reports.

use std::net::Ipv4Addr;
use std::sync::Arc;

use ancor_compiler::requirement::{Needs, Protocol, Size};
use ancor_compiler::target::{Placement, Ports};
use futures_util::future::join_all;

use super::{Pool, PoolError, SCRIPT};
use crate::error::{Error, Result};
use crate::layout::{Drift, DriftKind, Layout};
use crate::settings::Host;
use crate::ssh::{Connection, is_plain_folder};

/// The output of `host.sh survey`. Each line is a key, a space and a value.
#[derive(Clone)]
pub(super) struct HostReport {
    text: Arc<str>,
    /// The host's resources, as `ancor.yaml` gives them or else as the host reports them.
    pub has: Needs,
}

/// An instance that shares the host.
pub(super) struct Tenant<'a> {
    pub name: &'a str,
    /// Its environment, as `ID.NAME`.
    pub owner: &'a str,
    /// As [`Needs::amounts`] gives them.
    pub amounts: [i64; 3],
    pub ports: Vec<Ports>,
    pub is_stateful: bool,
}

impl HostReport {
    pub async fn fetch(connection: Result<Arc<Connection>>, declared: Needs) -> Result<Self> {
        let text = connection?.run_script("inspect the host", SCRIPT, &["survey"], &[]).await?;
        let report = Self { text: text.into(), has: declared };
        // The kernel and the file system use up to a tenth of a machine's nominal size.
        let size = |key| Some(Size(report.all(key).next()?.parse::<u64>().ok()? * 1024 / 9 * 10));
        let cpu = report.all("cpu").next().and_then(|it| it.parse().ok());
        let has = declared.or(Needs { cpu, memory: size("memory"), disk: size("disk") });
        Ok(Self { has, ..report })
    }

    fn all(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.text.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '))
    }

    /// The environment and the name of the instance that has the host to itself.
    pub fn sole_instance(&self) -> Option<(&str, &str)> {
        self.all("claim").next()?.split_once('/')
    }

    pub fn tenants(&self) -> impl Iterator<Item = Tenant<'_>> {
        self.all("tenant").filter_map(|line| {
            let mut words = line.split(' ');
            let (name, owner) = (words.next()?, words.next()?);
            let amounts =
                [(); 3].map(|()| words.next().and_then(|it| it.parse().ok()).unwrap_or(0));
            let is_stateful = self.all("stateful").any(|it| it == name);
            Some(Tenant {
                name,
                owner,
                amounts,
                ports: words.filter_map(ports).collect(),
                is_stateful,
            })
        })
    }

    /// The environment and the name of each instance.
    pub fn instances(&self) -> impl Iterator<Item = (&str, &str)> {
        self.sole_instance().into_iter().chain(self.tenants().map(|it| (it.owner, it.name)))
    }

    /// The environment and the id of each volume.
    pub fn volumes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all("volume").filter_map(|it| it.split_once('/'))
    }

    /// Returns the environments that have an instance or a volume on the host, each as `ID.NAME`.
    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.instances().chain(self.volumes()).map(|it| it.0)
    }

    pub fn listening(&self) -> impl Iterator<Item = Ports> {
        self.all("port").filter_map(ports)
    }

    /// The addresses of the site's hosts, as the host last got them from this environment.
    pub fn peers_of(&self, owner: &str) -> Option<&str> {
        self.all("peers").find_map(|it| it.strip_prefix(owner)?.strip_prefix(':'))
    }

    /// Whether the host can limit memory, and CPU time.
    pub fn supported_limits(&self) -> [bool; 2] {
        ["memory", "cpu"].map(|name| self.all("limit").any(|it| it == name))
    }

    /// Whether the host still has an older version's firewall or boot order.
    pub fn is_outdated(&self) -> bool {
        self.all("outdated").next().is_some()
    }

    pub fn drift(&self, layout: &Layout, placement: &Placement, owner: &str) -> Vec<Drift> {
        let (name, mut found) = (&placement.name, Vec::new());
        if self.instances().all(|it| it != (owner, name)) {
            let detail = format!("{} no longer has it", placement.address);
            return vec![layout.drift(DriftKind::Missing, name, detail)];
        }
        let has_own_table = !placement.shares_host || self.all("intact").any(|it| it == name);
        if self.all("firewall").next().is_none() || !has_own_table {
            found.push(layout.drift(DriftKind::Rules, name, "its nftables table has changed"));
        }
        for firewall in self.all("closed") {
            let detail = format!("{firewall} has been turned on, and does not admit its ports");
            found.push(layout.drift(DriftKind::Rules, name, detail));
        }
        let volumes = placement.volumes.values().filter(|it| !is_plain_folder(&it.path));
        for id in
            volumes.map(|it| &it.id).filter(|id| self.all("mounted").all(|it| it != id.as_str()))
        {
            let detail = format!("it is not mounted on {name}");
            found.push(layout.drift(DriftKind::Detached, id, detail));
        }
        found
    }
}

/// Parses `80/tcp` or `5000-5009/udp`.
fn ports(text: &str) -> Option<Ports> {
    let (numbers, protocol) = text.split_once('/')?;
    let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
    let protocol = if protocol == "udp" { Protocol::Udp } else { Protocol::Tcp };
    Some(Ports::Range { from_port: first.parse().ok()?, to_port: last.parse().ok()?, protocol })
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
                let report =
                    HostReport::fetch(self.connect(address, None).await, host.resources).await;
                (host, report.map(|it| (address, it)))
            });
            reports.extend(join_all(requests.collect::<Vec<_>>()).await);
        }
        *self.last_reports() = reports.iter().flat_map(|it| &it.1).cloned().collect();
        reports
    }
}
