//! Whether a cloud has all that a plan will ask of it, before anything is made.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ancor_compiler::lower::SiteFacts;
use ancor_compiler::plan::{Action, Operation, Plan, Step};
use ancor_compiler::requirement::Needs;
use ancor_compiler::system::Phase;
use ancor_compiler::verify::peak;

use super::{DEBIANS, Fleet, Resource, State, jump, walls};
use crate::error::{Error, Result};
use crate::layout::{Layout, Standing};

impl Fleet {
    pub(super) async fn refuse_without_room(&self, layout: &Layout, plan: &Plan) -> Result<()> {
        let site = &self.site.name;
        let coming = || layout.instances.iter().filter(|it| it.phase < Phase::Created);
        self.refuse_without_way_out(coming()).await?;
        self.refuse_unreachable_floating_ip(layout).await?;
        self.refuse_unclear_volumes(coming()).await?;
        let jump_os = if self.needs_jump(layout) { Some(self.os_of_jump().await?) } else { None };
        for os in coming().map(|it| it.build.os()).chain(jump_os).collect::<BTreeSet<_>>() {
            self.images_of(os).await?;
        }
        if (!layout.floating_ips.is_empty() || jump_os.is_some())
            && !self.offer().await?.has_addresses
        {
            let user =
                if layout.floating_ips.is_empty() { "its jump host" } else { "a public role" };
            return Err(Error::Refused(format!(
                "the site `{site}` has no public addresses for {user}. On OpenStack it needs an `external_network`, and on EC2 subnets with a route to an internet gateway"
            ).into()));
        }

        let demand = self.demand(layout, plan).await?;
        let mut short = Vec::new();
        for quota in self.cloud.quotas().await?.into_iter().filter(|it| it.limit >= 0) {
            let (needed, left) = (
                demand.get(&quota.resource).copied().unwrap_or(0),
                (quota.limit - quota.used).max(0),
            );
            if needed > left {
                short.push(format!(
                    "{needed} of `{}`, of which {left} of {} are left",
                    quota.name, quota.limit
                ));
            }
        }
        if short.is_empty() {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the quota at `{site}` is too small, so nothing was made. This change needs {}. Have the quota raised, \
             or use fewer at once: a site's `capacity` makes a rollout go in smaller steps",
            short.join("; ")
        ).into()))
    }

    /// Debian's own image installs from the internet. An image of the site's may have the packages, or a mirror.
    async fn refuse_without_way_out(
        &self,
        mut coming: impl Iterator<Item = &Standing>,
    ) -> Result<()> {
        let isolated = &self.offer().await?.isolated_zones;
        let is_stranded = |Standing { placement, build, .. }: &&Standing| {
            let is_stock =
                DEBIANS.contains(&build.os()) && !self.options.images.contains_key(build.os());
            let installs = build.method.manages_machine() || !build.packages.is_empty();
            is_stock && installs && placement.zone.as_ref().is_some_and(|it| isolated.contains(it))
        };
        coming.find(is_stranded).map_or(Ok(()), |Standing { placement, .. }| {
            Err(Error::Refused(format!(
                "`{}` needs packages, but its subnet in {} has no route out. Give the subnet a route to a NAT \
                 or internet gateway, list other `subnets`, or name an image that has the packages under `images`",
                placement.role,
                placement.zone.as_deref().unwrap_or_default()
            ).into()))
        })
    }

    /// An instance that talks to another site over the internet needs a public address of its own.
    async fn refuse_unreachable_floating_ip(&self, layout: &Layout) -> Result<()> {
        let (zones, network) = (&self.offer().await?.zones, layout.network.unwrap_or_default());
        let mut floating_ips = layout
            .instances
            .iter()
            .map(|it| &it.placement)
            .filter(|it| layout.floating_ips.contains(&it.address));
        floating_ips.find(|it| SiteFacts::is_private(zones, network, it.address)).map_or(Ok(()), |it| {
            Err(Error::Refused(format!(
                "`{}` talks to another site, but is in a private subnet of `{}`, where it can have no public \
                 address. Give the sites a route of yours and say so with `reaches`, or remove `private_subnets`",
                it.role, self.site.name
            ).into()))
        })
    }

    /// A volume that passes to a replacement is found again by its name, and of two the older is taken.
    async fn refuse_unclear_volumes(&self, coming: impl Iterator<Item = &Standing>) -> Result<()> {
        let names: BTreeSet<_> =
            coming.flat_map(|it| it.placement.volumes.values()).map(|it| it.id.as_str()).collect();
        let disks = if names.is_empty() { Vec::new() } else { self.cloud.disks(None).await? };
        for (nth, used) in disks.iter().enumerate().filter(|it| it.1.holder.is_some()) {
            if let Some(older) = disks[..nth]
                .iter()
                .find(|it| it.name == used.name && names.contains(it.name.as_str()))
            {
                return Err(Error::Refused(format!(
                    "the volume {} is {}, but the older {} has the same name and would take its place. Delete \
                     that one, or take ancor's mark off it",
                    used.name, used.id, older.id
                ).into()));
            }
        }
        Ok(())
    }

    /// The most of each resource that the plan can add at any time.
    async fn demand(&self, layout: &Layout, plan: &Plan) -> Result<BTreeMap<Resource, i64>> {
        let cloud = &self.cloud;
        let (servers, groups, addresses) =
            tokio::try_join!(cloud.servers(None), cloud.groups(None), cloud.addresses())?;
        let disks = if layout.instances.iter().all(|it| it.placement.volumes.is_empty()) {
            Vec::new()
        } else {
            cloud.disks(None).await?
        };
        let booted: BTreeSet<_> = servers
            .iter()
            .filter(|it| it.state != State::Unbooted)
            .map(|it| it.name.as_str())
            .collect();
        let makes_jump = self.needs_jump(layout) && !booted.contains(jump::NAME);
        let jump = if makes_jump { Some(self.jump_flavor().await?.has) } else { None };

        let flavors = &self.offer().await?.flavors;
        let size = |it: &Standing| {
            flavors
                .iter()
                .find(|flavor| Some(&flavor.name) == it.placement.flavor.as_ref())
                .map(|it| it.has)
        };
        let here: HashMap<_, _> =
            layout.instances.iter().map(|it| (&it.placement.id, it)).collect();
        type Weight = fn(Needs) -> i64;
        let weights: [(_, Weight); 3] = [
            (Resource::Servers, |_| 1),
            (Resource::Cores, |it| it.cpu.unwrap_or(0).into()),
            (Resource::SupervisorState, |it| it.memory.map_or(0, |it| (it.0 >> 20) as i64)),
        ];
        let mut demand = BTreeMap::new();
        for (resource, weight) in weights {
            let change = |step: &Step| {
                let Action::Instance { id, operation } = &step.action else { return 0 };
                let Some(&it) = here.get(id) else { return 0 };
                let is_detached = || {
                    plan.steps.iter().any(|it| {
                        it.action
                            == Action::Instance { id: id.clone(), operation: Operation::Detach }
                    })
                };
                let sign = match operation {
                    Operation::Create if !booted.contains(it.placement.name.as_str()) => 1,
                    Operation::Detach | Operation::Destroy
                        if !booted.contains(it.placement.name.as_str()) =>
                    {
                        0
                    }
                    Operation::Detach => -1,
                    Operation::Destroy if it.placement.volumes.is_empty() || !is_detached() => -1,
                    _ => 0,
                };
                sign * weight(size(it).unwrap_or_default())
            };
            demand.insert(resource, peak(plan, change)? + jump.map_or(0, weight));
        }

        let mut add = |resource, amount: i64| *demand.entry(resource).or_default() += amount;
        let mut wanted =
            Vec::from_iter(self.needs_jump(layout).then(|| (jump::NAME, self.rules_of_jump())));
        for wall in layout.walls.values() {
            wanted.push((wall.role.as_str(), self.rules_of(wall).await?));
        }
        add(
            Resource::RulesOfOneGroup,
            wanted.iter().map(|it| it.1.len()).max().unwrap_or(0) as i64,
        );
        for (name, rules) in &wanted {
            let group = groups.iter().find(|it| it.name == *name);
            add(Resource::Groups, group.is_none().into());
            // A new group comes with two rules for what goes out.
            add(
                Resource::Rules,
                group.map_or(rules.len() + 2, |group| walls::differences(group, rules).0.len())
                    as i64,
            );
        }
        let floating_ips = self.floating_ip_of(layout);
        add(
            Resource::Addresses,
            floating_ips
                .iter()
                .filter(|planned| addresses.iter().all(|it| it.planned != **planned))
                .count() as i64,
        );
        add(
            Resource::Networks,
            (layout.network.is_some() && cloud.has_network().await? == Some(false)).into(),
        );
        let mut sizes = BTreeMap::new();
        for it in &layout.instances {
            let mounts = it.placement.volumes.iter();
            sizes.extend(mounts.filter_map(|(key, mount)| {
                Some((mount.id.as_str(), it.build.options.sizes.get(key)?.gibibytes()))
            }));
            // Such a flavor's system is on a volume too.
            if it.phase < Phase::Created && size(it).is_some_and(|it| it.disk.is_none()) {
                sizes.extend(
                    it.build
                        .needs
                        .or(Needs::FALLBACK)
                        .disk
                        .map(|disk| (it.placement.name.as_str(), disk.gibibytes())),
                );
            }
        }
        for (name, size) in sizes {
            let has = disks.iter().find(|it| it.name == name).map(|it| it.gibibytes);
            add(Resource::Disks, has.is_none().into());
            add(Resource::DiskSpace, size.saturating_sub(has.unwrap_or(0)) as i64);
        }
        Ok(demand)
    }
}
