//! Derives the site's facts, its drift and the list of its hosts from the hosts' reports.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::lower::{InternetAccess, MachineSource, PoolHost, SiteFacts};
use ancor_compiler::requirement::Needs;
use ancor_compiler::target::HostRoom;
use futures_util::future::join_all;

use super::Pool;
use super::report::{HostReport, Tenant};
use crate::host::is_global;
use crate::layout::{Drift, DriftKind, Layout};
use crate::provider::{HostStatus, HostedInstance};
use crate::ssh::SshAccess;

impl Pool {
    pub(super) async fn site_facts(&self) -> SiteFacts {
        let (mut hosts, mut busy_ports, mut failures) = (Vec::new(), BTreeSet::new(), Vec::new());
        let is_shared = self.options.share_hosts;
        let is_offered = |report: &HostReport| match is_shared {
            true => report.sole_instance().is_none_or(|it| it.0 == self.owner),
            false => report.owners().all(|it| it == self.owner),
        };
        for (host, report) in self.reports().await {
            match report {
                Ok((address, report)) if is_offered(&report) => {
                    if !is_shared && report.instances().next().is_none() {
                        busy_ports.extend(report.listening().map(|it| it.first()));
                    }
                    hosts.push(PoolHost {
                        public_address: host.public_address.unwrap_or(address),
                        zone: host.zone.clone(),
                        labels: host.labels.clone(),
                        room: self.room_on(&report),
                        ..PoolHost::new(address, report.has)
                    });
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
        SiteFacts {
            is_existing: true,
            busy_ports,
            internet_access,
            machine_source: MachineSource::Pool { is_shared, hosts, left_out },
            image_volume_folder: Some(format!("{}/.images", self.volume_folder())),
            instance_folder: Some(crate::ssh::BASE.into()),
            shared_host_volume_folder: Some(self.volume_folder()),
            ..facts
        }
    }

    fn room_on(&self, report: &HostReport) -> HostRoom {
        let (own, others): (Vec<_>, Vec<_>) =
            report.tenants().partition(|it| it.owner == self.owner);
        let own_ports: Vec<_> = own.iter().flat_map(|it| &it.ports).collect();
        // What listens on a host that one instance has to itself may be that instance.
        let listening = report.listening().filter(|_| report.sole_instance().is_none());
        let mut taken_ports = Vec::from_iter(others.iter().flat_map(|it| it.ports.clone()));
        for port in listening.filter(|port| own_ports.iter().all(|it| !it.overlaps(*port))) {
            taken_ports.extend((!taken_ports.contains(&port)).then_some(port));
        }
        HostRoom {
            left: left_by(report.has, &others),
            taken_ports,
            others: report.owners().filter(|it| *it != self.owner).count() as u32,
        }
    }

    pub(super) async fn host_statuses(&self) -> Vec<HostStatus> {
        let mut statuses = Vec::new();
        for ((host, report), (_, address)) in self.reports().await.into_iter().zip(&self.hosts) {
            let (error, report) =
                (report.as_ref().err().map(ToString::to_string), report.ok().map(|it| it.1));
            let instances = report.iter().flat_map(HostReport::instances).map(|(owner, name)| {
                let (id, environment) = owner.split_once('.').unwrap_or(("", owner));
                HostedInstance {
                    environment_id: id.into(),
                    environment: environment.into(),
                    name: name.into(),
                }
            });
            let left = report.as_ref().map(|it| match it.sole_instance() {
                Some(_) => Needs::from_amounts([0; 3]),
                None => left_by(it.has, &Vec::from_iter(it.tenants())),
            });
            statuses.push(HostStatus {
                name: host.endpoint.host.clone(),
                address: *address,
                zone: host.zone.clone(),
                labels: host.labels.clone(),
                has: report.as_ref().map_or(host.resources, |it| it.has),
                left: left.unwrap_or_default(),
                instances: instances.collect(),
                error,
            });
        }
        statuses
    }

    pub(super) async fn find_drift(&self, layout: &Layout) -> Vec<Drift> {
        let (mut found, mut volumes, mut answered) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (address, report) in self.reports().await.into_iter().filter_map(|it| it.1.ok()) {
            answered.insert(address);
            let is_own = |it: &(&str, &str)| it.0 == self.owner;
            volumes.extend(report.volumes().filter(is_own).map(|it| it.1.to_owned()));
            for (_, name) in
                report.instances().filter(is_own).filter(|it| !layout.has_instance(it.1))
            {
                let detail = format!("it still claims {address}, but is not a known instance");
                found.push(layout.drift(DriftKind::Stray, name, detail));
            }
        }
        let mut by_host: BTreeMap<_, Vec<_>> = BTreeMap::new();
        layout
            .running()
            .for_each(|it| by_host.entry(it.placement.address).or_default().push(&it.placement));
        for hosts in Vec::from_iter(by_host.into_values()).chunks(32) {
            let fetch =
                |it| async move { HostReport::fetch(self.open(it).await, Needs::default()).await };
            let requests: Vec<_> = hosts.iter().map(|it| fetch(it[0])).collect();
            for (placements, report) in hosts.iter().zip(join_all(requests).await) {
                found.extend(placements.iter().flat_map(|it| match &report {
                    Ok(report) => report.drift(layout, it, &self.owner),
                    Err(error) => vec![layout.drift(DriftKind::Unreachable, &it.name, error)],
                }));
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

fn left_by(has: Needs, tenants: &[Tenant]) -> Needs {
    tenants.iter().fold(has, |left, it| left.less(it.amounts))
}
