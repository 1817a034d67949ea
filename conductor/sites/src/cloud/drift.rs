//! Finds how a cloud differs from a layout, with one listing of each kind of resource.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::system::Phase;

use super::{CloudProvider, Disk, DiskState, Outcome, Server, State, jump, security_groups};
use crate::layout::{Drift, DriftKind, Layout};

impl CloudProvider {
    pub(super) async fn find_drift(&self, layout: &Layout) -> Outcome<Vec<Drift>> {
        let cloud = &self.cloud;
        let (addresses, disks) = (self.addresses(), self.disks(None));
        let (servers, groups, addresses, disks) =
            tokio::try_join!(cloud.servers(None), cloud.groups(None), addresses, disks)?;
        let mut found = layout.compare_volumes(&disks.iter().map(|it| it.name.as_str()).collect());
        let mut report =
            |kind, subject: &str, detail: String| found.push(layout.drift(kind, subject, detail));
        let with_port = servers.iter().filter(|it| it.port.is_some());
        let by_name: BTreeMap<_, _> = with_port.map(|it| (it.name.as_str(), it)).collect();
        let mut running = |name: &str| -> Option<&Server> {
            let server = by_name.get(name).copied();
            let (kind, state) = match server.map(|it| &it.state) {
                Some(State::Running) => return server,
                Some(State::Stopped(why) | State::Failed(why)) => {
                    (DriftKind::Stopped, format!("not running: {why}"))
                }
                Some(State::Unknown(state)) => (DriftKind::Transient, state.clone()),
                Some(State::Building) => (DriftKind::Transient, "starting".into()),
                None | Some(State::Unbooted | State::Deleting) => {
                    (DriftKind::Missing, "gone".into())
                }
            };
            report(kind, name, format!("its server is {state}"));
            None
        };
        if self.has_own_jump() && layout.running().any(|it| !it.build.method.is_immutable()) {
            running(jump::NAME);
        }
        let up: Vec<_> =
            layout.running().filter_map(|it| Some((it, running(&it.placement.name)?))).collect();

        let mut unsettled = BTreeSet::new();
        for (instance, server) in up {
            let placement = &instance.placement;
            let (name, role) = (&placement.name, placement.role.as_str());
            for volume in placement.volumes.values().map(|it| it.id.as_str()) {
                // A second volume with this name, such as a restored backup, may be unattached.
                let mut named = disks.iter().filter(|it| it.name == volume).peekable();
                let is_elsewhere = |it: &Disk| match &it.holder {
                    Some(holder) => *holder != server.id,
                    None => !matches!(it.state, DiskState::Busy(_)),
                };
                if named.peek().is_some() && named.all(is_elsewhere) {
                    report(DriftKind::Detached, volume, format!("it is not attached to {name}"));
                }
            }
            if !instance.is_settled || instance.phase != Phase::Ready {
                unsettled.insert(role);
                continue;
            }
            let group = groups.iter().find(|it| it.name == role).map(|it| it.id.clone());
            if server.groups != BTreeSet::from_iter(group) {
                let detail = format!("it should have the security group of `{role}` and no other");
                report(DriftKind::Rules, name, detail);
            }
            let outbound = layout.floating_ips.get(&placement.address).copied();
            let Some(planned) = instance.exposure.or(outbound) else { continue };
            match addresses.iter().find(|it| it.planned == planned) {
                None => report(DriftKind::Detached, name, "its floating IP is gone".into()),
                Some(ip) if ip.port != server.port => {
                    let detail = format!("{} is no longer associated with it", ip.address);
                    report(DriftKind::Detached, name, detail);
                }
                Some(_) => {}
            }
        }

        for group in &groups {
            let rules = match layout.site_firewalls.get(group.name.as_str()) {
                _ if unsettled.contains(group.name.as_str()) => continue,
                Some(firewall) => self.rules_of(firewall).await?,
                None if group.name == jump::NAME && self.needs_jump(layout) => self.rules_of_jump(),
                None => {
                    let detail = format!("the security group {} belongs to no role", group.id);
                    report(DriftKind::Stray, &group.name, detail);
                    continue;
                }
            };
            let (missing, extra) = security_groups::differences(group, &rules);
            for rule in missing {
                report(DriftKind::Rules, &group.name, format!("it no longer admits {rule}"));
            }
            for (rule, _) in extra {
                report(DriftKind::Rules, &group.name, format!("it also admits {rule}"));
            }
        }
        for server in servers.iter().filter(|it| it.state != State::Deleting) {
            let is_known = layout.has_instance(&server.name)
                || (server.name == jump::NAME && self.needs_jump(layout));
            if !is_known || (server.port.is_none() && by_name.contains_key(server.name.as_str())) {
                let detail = format!("{} is not an instance of the environment", server.id);
                report(DriftKind::Stray, &server.name, detail);
            }
        }
        for (nth, disk) in disks.iter().enumerate() {
            if disks[..nth].iter().any(|it| it.name == disk.name) {
                let detail = format!("{} is a second volume of this name", disk.id);
                report(DriftKind::Stray, &disk.name, detail);
            }
        }
        let floating_ips = self.wanted_floating_ips(layout);
        for address in addresses.iter().filter(|it| !floating_ips.contains(&it.planned)) {
            let ip = address.address.to_string();
            report(DriftKind::Stray, &ip, "no instance needs this floating IP".into());
        }
        match cloud.has_network().await? {
            Some(true) if !layout.has_network => {
                let detail = "the environment should have no network at this site";
                report(DriftKind::Stray, "network", detail.into());
            }
            Some(false) if layout.running().next().is_some() => {
                report(DriftKind::Missing, "network", "it is gone".into())
            }
            _ => {}
        }
        Ok(found)
    }
}
