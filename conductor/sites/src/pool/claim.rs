//! Claims a host, or a part of one, for an instance, and prepares the instance's volumes there.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ancor_compiler::name::VolumeId;
use ancor_compiler::target::Mount;
use futures_util::future::join_all;

use super::{Pool, SCRIPT};
use crate::error::Result;
use crate::isolation::Account;
use crate::layout::{Layout, Machine};
use crate::processes::ProcessMark;
use crate::ssh::{self, BASE, Connection, VolumeSource, is_plain_folder};

impl Pool {
    pub(super) fn volume_folder(&self) -> String {
        format!("{BASE}/volumes/{}", self.owner)
    }

    /// The group of the scripts that share a volume.
    pub(super) fn group_of(&self, volume: &VolumeId) -> Account {
        Account::of(&format!("{}/{volume}", self.owner))
    }

    /// The addresses of the site's hosts, with spaces between them.
    pub(super) fn peers(&self) -> String {
        let all = self.hosts.iter().flat_map(|it| [it.1, it.0.public_address]).flatten();
        let all: BTreeSet<_> = all.collect();
        Vec::from_iter(all.iter().map(Ipv4Addr::to_string)).join(" ")
    }

    pub(super) async fn claim(&self, host: &Connection, machine: &Machine) -> Result<()> {
        let Machine { placement, build, .. } = machine;
        let verb = if placement.shares_host { "share" } else { "claim" };
        let mark = ProcessMark::of(placement.machine().as_str()).0.to_string();
        let mut words = vec![verb.into(), self.owner.clone(), placement.name.clone(), mark];
        if placement.shares_host {
            let Account { name, id } = Account::of(&placement.name);
            let is_stateful = build.options.stateful && placement.volumes.is_empty();
            let has = self.last_report(placement.address).map(|it| it.has);
            let room = has.unwrap_or_default().amounts(0).map(|it| it.to_string());
            words.push(if build.method.container().is_some() { String::new() } else { name });
            words.extend([
                id.to_string(),
                if is_stateful { "1" } else { "" }.into(),
                room.join(" "),
            ]);
            words.extend(build.needs.amounts(0).map(|it| it.to_string()));
        }
        let ports = placement.ports.values();
        words.extend(ports.map(|it| format!("{}-{}/{}", it.first(), it.last(), it.protocol())));
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        host.run_script("claim the host", SCRIPT, &words, &[]).await.map(drop)
    }

    pub(super) async fn prepare_volumes(&self, host: &Connection, machine: &Machine) -> Result<()> {
        let (placement, mut to_mount) = (&machine.placement, Vec::new());
        for Mount { id, path, is_shared } in placement.volumes.values() {
            let stored = format!("{}/{id}", self.volume_folder());
            let used = if machine.used_volumes.contains(id) { "used" } else { "" };
            let group = self.group_of(id);
            let (name, gid) =
                (if *is_shared { group.name.as_str() } else { "" }, group.id.to_string());
            let mut words = vec!["volume", &self.owner, &placement.name, id.as_str()];
            if is_plain_folder(path) {
                words.extend([path, used, name, &gid]);
            } else {
                words.extend([&stored, used]);
                to_mount.push(VolumeSource::Folder(stored.clone()));
            }
            host.run_script("mount the volumes", SCRIPT, &words, &[]).await?;
        }
        if !to_mount.is_empty() {
            let script = ssh::mount_script(machine, to_mount.into_iter());
            host.run_script("mount the volumes", &script, &[], &[]).await?;
        }
        Ok(())
    }

    /// Removes the instances that were replaced while their shared host did not answer, since they
    /// run again when it returns. Also tells each host of the hosts that the site has gained.
    /// Failures are ignored so that they block no change, and the next change tries again.
    pub(super) async fn tidy_shared_hosts(&self, layout: &Layout) {
        let known: BTreeSet<_> =
            layout.instances.iter().map(|it| it.placement.name.as_str()).collect();
        let (peers, mut work) = (self.peers(), Vec::new());
        for (address, report) in self.last_reports().iter() {
            let own = report.tenants().filter(|it| it.owner == self.owner);
            let strays = own.filter(|it| !known.contains(it.name) && !it.is_stateful);
            let mut calls: Vec<_> =
                strays.map(|it| ["release", it.name, ""].map(String::from)).collect();
            if report.peers_of(&self.owner).is_some_and(|it| it != peers) {
                calls.push(["peers", "-", &peers].map(String::from));
            }
            work.extend((!calls.is_empty()).then_some((*address, calls)));
        }
        let tidy = async |(address, calls): (Ipv4Addr, Vec<[String; 3]>)| {
            let host = self.connect(address, None).await?;
            for [verb, name, peers] in &calls {
                host.run_script("tidy the host", SCRIPT, &[verb, &self.owner, name, peers], &[])
                    .await?;
            }
            Result::<()>::Ok(())
        };
        join_all(Vec::from_iter(work.into_iter().map(tidy))).await;
    }
}
