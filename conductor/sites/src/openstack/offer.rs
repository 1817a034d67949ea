//! What an OpenStack cloud has, and how much of it the project may use.

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::lower::{Flavor, Zone, ZoneRange};
use ancor_compiler::requirement::{Needs, Size};
use serde_json::Value;

use super::OpenStack;
use super::session::Service::{Cinder, Glance, Neutron, Nova};
use super::session::{items, text};
use crate::cloud::{Fault, Image, Offer, Outcome, Quota, Resource};

impl OpenStack {
    pub(super) async fn flavors(&self) -> Outcome<&Vec<Value>> {
        self.flavors.get_or_try_init(|| self.session.list(Nova, "/flavors/detail", &[])).await
    }

    pub(super) async fn gather(&self) -> Outcome<Offer> {
        let flavor = |it: &Value| {
            let size = |key: &str, shift: u32| {
                it[key].as_u64().filter(|&size| size > 0).map(|size| Size(size << shift))
            };
            let has = Needs {
                cpu: it["vcpus"].as_u64().map(|it| it as u32),
                memory: size("ram", 20),
                disk: size("disk", 30),
            };
            // Nova's scheduler finds a host for the image's architecture.
            Flavor { name: text(&it["name"]), has, architecture: None }
        };
        let allowed = &self.options.flavors;
        let enabled =
            self.flavors().await?.iter().filter(|it| it["OS-FLV-DISABLED:disabled"] != true);
        let mut flavors: Vec<_> = enabled
            .map(flavor)
            .filter(|it| allowed.is_empty() || allowed.contains(&it.name))
            .collect();
        flavors
            .sort_by_key(|it| (allowed.iter().position(|name| *name == it.name), it.name.clone()));

        let zones = self.session.get(Nova, "/os-availability-zone", "list zones").await?;
        let available = items(&zones["availabilityZoneInfo"])
            .iter()
            .filter(|it| it["zoneState"]["available"] == true);
        let mut names: Vec<_> = available.map(|it| text(&it["zoneName"])).collect();
        names.sort();
        if let Some(zone) = self.options.zones.iter().find(|zone| {
            items(&zones["availabilityZoneInfo"]).iter().all(|it| it["zoneName"] != **zone)
        }) {
            return Err(Fault::Refused(format!(
                "Nova has no zone `{zone}`; {}",
                suggest(zone, names.iter().map(String::as_str))
            )));
        }
        let names = if self.options.zones.is_empty() { names } else { self.options.zones.clone() };
        Ok(Offer {
            flavors,
            zones: names.into_iter().map(|name| Zone::new(name, ZoneRange::Whole)).collect(),
            existing: if self.site.existing.is_some() {
                Some(self.existing().await?)
            } else {
                None
            },
            network_bits: 12,
            has_addresses: self.external().await?.is_some(),
            isolated_zones: Default::default(),
        })
    }

    pub(super) async fn find_image(&self, name: &str) -> Outcome<Image> {
        // Glance reads what is before a colon as an operator.
        let exact = if name.contains([':', ',']) { format!("in:\"{name}\"") } else { name.into() };
        let mut found =
            self.session.list(Glance, "/images", &[("name", &exact), ("status", "active")]).await?;
        // A listing leaves out hidden and community images, which their ids still boot.
        if found.is_empty()
            && name.len() == 36
            && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
        {
            match self.session.get(Glance, &format!("/images/{name}"), "show an image").await {
                Err(Fault::Missing(_)) => {}
                shown => found.extend(Some(shown?).filter(|it| it["status"] == "active")),
            }
        }
        match &found[..] {
            [image] => {
                let size = |key: &str, shift| {
                    image[key].as_u64().filter(|it| *it > 0).map(|it| Size(it << shift))
                };
                let disk = size("min_disk", 30).max(size("virtual_size", 0));
                let least = Needs { cpu: None, memory: size("min_ram", 20), disk };
                Ok(Image { id: text(&image["id"]), least, architecture: None })
            }
            [] => Err(Fault::Missing(format!("Glance has no active image `{name}`"))),
            _ => Err(Fault::Missing(format!(
                "Glance has {} images named `{name}`, so give an id",
                found.len()
            ))),
        }
    }

    /// A quota that a cloud will not show is left to refuse a step.
    pub(super) async fn read_quotas(&self) -> Outcome<Vec<Quota>> {
        let shown = async |service, path: &str| match self
            .session
            .get(service, path, "show quotas")
            .await
        {
            Err(Fault::Missing(_) | Fault::Refused(_)) => Ok(Value::Null),
            outcome => outcome,
        };
        let nova = shown(Nova, "/limits").await?["limits"]["absolute"].take();
        let cinder = shown(Cinder, "/limits").await?["limits"]["absolute"].take();
        let neutron = shown(Neutron, &format!("/quotas/{}/details", self.session.project().await?))
            .await?["quota"]
            .take();
        let of_neutron = |resource, name: &'static str| {
            (resource, name, &neutron[name]["limit"], &neutron[name]["used"])
        };
        let quotas = [
            (
                Resource::Servers,
                "instances",
                &nova["maxTotalInstances"],
                &nova["totalInstancesUsed"],
            ),
            (Resource::Cores, "cores", &nova["maxTotalCores"], &nova["totalCoresUsed"]),
            (Resource::SupervisorState, "ram", &nova["maxTotalRAMSize"], &nova["totalRAMUsed"]),
            (Resource::Disks, "volumes", &cinder["maxTotalVolumes"], &cinder["totalVolumesUsed"]),
            (
                Resource::DiskSpace,
                "gigabytes",
                &cinder["maxTotalVolumeGigabytes"],
                &cinder["totalGigabytesUsed"],
            ),
            of_neutron(Resource::Servers, "port"),
            of_neutron(Resource::Networks, "network"),
            of_neutron(Resource::Networks, "subnet"),
            of_neutron(Resource::Groups, "security_group"),
            of_neutron(Resource::Rules, "security_group_rule"),
            of_neutron(Resource::Addresses, "floatingip"),
        ];
        let router = self.external().await?.map(|_| of_neutron(Resource::Networks, "router"));
        let quota = |(resource, name, limit, used): (_, &str, &Value, &Value)| {
            Some(Quota {
                resource,
                name: name.into(),
                limit: limit.as_i64()?,
                used: used.as_i64()?,
            })
        };
        Ok(quotas.into_iter().chain(router).filter_map(quota).collect())
    }
}
