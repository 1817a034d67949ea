//! How a cloud differs from a layout, from one listing of each kind of resource.

use std::collections::{BTreeMap, BTreeSet};

use ancor_compiler::system::Phase;

use super::{Disk, DiskState, Fleet, Outcome, Server, State, jump, walls};
use crate::layout::{Drift, DriftKind, Layout};

impl Fleet {
    pub(super) async fn compare(&self, layout: &Layout) -> Outcome<Vec<Drift>> {
        let cloud = &self.cloud;
        let (servers, groups, addresses, disks) = tokio::try_join!(
            cloud.servers(None),
            cloud.groups(None),
            self.addresses(),
            self.disks(None)
        )?;
        let mut found = layout.compare_volumes(&disks.iter().map(|it| it.name.as_str()).collect());
        let mut say =
            |kind, subject: &str, detail: String| found.push(layout.drift(kind, subject, detail));
        let by_name: BTreeMap<_, _> = servers
            .iter()
            .filter(|it| it.port.is_some())
            .map(|it| (it.name.as_str(), it))
            .collect();
        let mut running = |name: &str| -> Option<&Server> {
            match by_name.get(name).map(|it| (*it, &it.state)) {
                Some((server, State::Running)) => return Some(server),
                Some((_, State::Stopped(why) | State::Failed(why))) => {
                    say(DriftKind::Stopped, name, format!("its server is not running: {why}"))
                }
                Some((_, State::Unknown(state))) => {
                    say(DriftKind::Transient, name, format!("its server is {state}"))
                }
                Some((_, State::Building)) => {
                    say(DriftKind::Transient, name, "its server is starting".into())
                }
                None | Some((_, State::Unbooted | State::Deleting)) => {
                    say(DriftKind::Missing, name, "its server is gone".into())
                }
            }
            None
        };
        let has_jump =
            self.has_own_jump() && layout.running().any(|it| !it.build.method.is_immutable());
        has_jump.then(|| running(jump::NAME));
        let up: Vec<_> =
            layout.running().filter_map(|it| Some((it, running(&it.placement.name)?))).collect();

        let mut unsettled = BTreeSet::new();
        for (it, server) in up {
            let (name, role) = (&it.placement.name, it.placement.role.as_str());
            for volume in it.placement.volumes.values().map(|it| it.id.as_str()) {
                // A second volume of the name, such as a restored backup, says nothing about the one in use.
                let mut named = disks.iter().filter(|it| it.name == volume).peekable();
                let is_elsewhere = |it: &Disk| match &it.holder {
                    Some(holder) => *holder != server.id,
                    None => !matches!(it.state, DiskState::Busy(_)),
                };
                if named.peek().is_some() && named.all(is_elsewhere) {
                    say(DriftKind::Detached, volume, format!("it is not attached to {name}"));
                }
            }
            if !it.is_settled || it.phase != Phase::Ready {
                unsettled.insert(role);
                continue;
            }
            if server.groups
                != groups
                    .iter()
                    .filter(|it| it.name == role)
                    .take(1)
                    .map(|it| it.id.clone())
                    .collect()
            {
                say(
                    DriftKind::Rules,
                    name,
                    format!("its security groups are not just that of `{role}`"),
                );
            }
            let planned = it
                .exposure
                .or(Some(it.placement.address).filter(|it| layout.floating_ips.contains(it)));
            match planned.map(|planned| addresses.iter().find(|it| it.planned == planned)) {
                Some(None) => say(DriftKind::Detached, name, "its floating address is gone".into()),
                Some(Some(floating_ips)) if floating_ips.port != server.port => say(
                    DriftKind::Detached,
                    name,
                    format!("{} no longer leads to it", floating_ips.address),
                ),
                _ => {}
            }
        }

        for group in &groups {
            let rules = match layout.walls.get(group.name.as_str()) {
                _ if unsettled.contains(group.name.as_str()) => continue,
                Some(wall) => self.rules_of(wall).await?,
                None if group.name == jump::NAME && self.needs_jump(layout) => self.rules_of_jump(),
                None => {
                    say(
                        DriftKind::Stray,
                        &group.name,
                        format!("the security group {} is no role's", group.id),
                    );
                    continue;
                }
            };
            let (missing, extra) = walls::differences(group, &rules);
            missing.iter().for_each(|rule| {
                say(DriftKind::Rules, &group.name, format!("it no longer admits {rule}"))
            });
            extra.iter().for_each(|(rule, _)| {
                say(DriftKind::Rules, &group.name, format!("it also admits {rule}"))
            });
        }
        for server in servers.iter().filter(|it| it.state != State::Deleting) {
            let is_known = layout.has_instance(&server.name)
                || (server.name == jump::NAME && self.needs_jump(layout));
            if !is_known || (server.port.is_none() && by_name.contains_key(server.name.as_str())) {
                say(
                    DriftKind::Stray,
                    &server.name,
                    format!("{} is no instance of the environment", server.id),
                );
            }
        }
        for (nth, disk) in disks.iter().enumerate() {
            if disks[..nth].iter().any(|it| it.name == disk.name) {
                say(
                    DriftKind::Stray,
                    &disk.name,
                    format!("{} is a second volume of this name", disk.id),
                );
            }
        }
        let floating_ips = self.floating_ip_of(layout);
        for address in addresses.iter().filter(|it| !floating_ips.contains(&it.planned)) {
            say(
                DriftKind::Stray,
                &address.address.to_string(),
                "a floating address that nothing needs".into(),
            );
        }
        match cloud.has_network().await? {
            Some(true) if !layout.has_network => {
                say(DriftKind::Stray, "network", "the environment has none here".into())
            }
            Some(false) if layout.running().next().is_some() => {
                say(DriftKind::Missing, "network", "it is gone".into())
            }
            _ => {}
        }
        Ok(found)
    }
}
