//! Reads an OpenStack cloud's flavors, zones and images, and the project's quotas.

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::lower::{Flavor, Zone, ZoneRange};
use ancor_compiler::requirement::{Needs, Size};
use serde_json::Value;

use super::session::Service::{Cinder, Glance, Neutron, Nova};
use super::{OpenStack, OpenStackError};
use crate::cloud::json::{items, text};
use crate::cloud::{Capabilities, Fault, Image, Outcome, Quota, Resource};

impl OpenStack {
    pub(super) async fn flavors(&self) -> Outcome<&Vec<Value>> {
        self.flavors.get_or_try_init(|| self.session.list(Nova, "/flavors/detail", &[])).await
    }

    pub(super) async fn read_capabilities(&self) -> Outcome<Capabilities> {
        let flavor = |it: &Value| {
            let cpu = it["vcpus"].as_u64().map(|it| it as u32);
            let has = Needs { cpu, memory: size(&it["ram"], 20), disk: size(&it["disk"], 30) };
            // Nova's scheduler finds a host for the image's architecture.
            Flavor { name: text(&it["name"]), has, architecture: None }
        };
        let allowed = &self.options.flavors;
        let enabled =
            self.flavors().await?.iter().filter(|it| it["OS-FLV-DISABLED:disabled"] != true);
        let mut flavors: Vec<_> = enabled.map(flavor).collect();
        flavors.retain(|it| allowed.is_empty() || allowed.contains(&it.name));
        flavors
            .sort_by_key(|it| (allowed.iter().position(|name| *name == it.name), it.name.clone()));

        let zones = self.session.get(Nova, "/os-availability-zone", "list zones").await?;
        let zones = items(&zones["availabilityZoneInfo"]);
        let available = zones.iter().filter(|it| it["zoneState"]["available"] == true);
        let mut names: Vec<_> = available.map(|it| text(&it["zoneName"])).collect();
        names.sort();
        let is_unknown = |zone: &&String| zones.iter().all(|it| it["zoneName"] != **zone);
        if let Some(zone) = self.options.zones.iter().find(is_unknown).cloned() {
            let suggestion = suggest(&zone, names.iter().map(String::as_str));
            return Err(OpenStackError::UnknownZone { zone, suggestion }.into());
        }
        let names = if self.options.zones.is_empty() { names } else { self.options.zones.clone() };
        Ok(Capabilities {
            flavors,
            zones: names.into_iter().map(|name| Zone::new(name, ZoneRange::Whole)).collect(),
            existing: match self.site.existing {
                Some(_) => Some(self.existing().await?),
                None => None,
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
        // A listing omits hidden and community images, but they can still be booted by id.
        let is_id = name.len() == 36 && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        if found.is_empty() && is_id {
            match self.session.get(Glance, &format!("/images/{name}"), "show an image").await {
                Err(Fault::Missing(_)) => {}
                shown => found.extend(Some(shown?).filter(|it| it["status"] == "active")),
            }
        }
        let name = name.into();
        match &found[..] {
            [image] => {
                let disk = size(&image["min_disk"], 30).max(size(&image["virtual_size"], 0));
                let least = Needs { cpu: None, memory: size(&image["min_ram"], 20), disk };
                Ok(Image { id: text(&image["id"]), least, architecture: None })
            }
            [] => Err(OpenStackError::NoImage { name }.into()),
            _ => Err(OpenStackError::AmbiguousImage { name, count: found.len() }.into()),
        }
    }

    /// Skips any quota that the cloud does not reveal. A change that exceeds it fails at a step.
    pub(super) async fn read_quotas(&self) -> Outcome<Vec<Quota>> {
        let shown = async |service, path: &str| {
            let answer = self.session.get(service, path, "show quotas").await;
            answer.or_else(|fault| if fault.is_final() { Ok(Value::Null) } else { Err(fault) })
        };
        let nova = shown(Nova, "/limits").await?["limits"]["absolute"].take();
        let cinder = shown(Cinder, "/limits").await?["limits"]["absolute"].take();
        let path = format!("/quotas/{}/details", self.session.project().await?);
        let neutron = shown(Neutron, &path).await?["quota"].take();
        let quota = |resource, name: &str, report: &Value, limit: &str, used: &str| {
            let (limit, used) = (report[limit].as_i64()?, report[used].as_i64()?);
            Some(Quota { resource, name: name.into(), limit, used })
        };
        let of_neutron =
            |resource, name: &str| quota(resource, name, &neutron[name], "limit", "used");
        let (gib_limit, gib_used) = ("maxTotalVolumeGigabytes", "totalGigabytesUsed");
        let quotas = [
            quota(Resource::Servers, "instances", &nova, "maxTotalInstances", "totalInstancesUsed"),
            quota(Resource::Cores, "cores", &nova, "maxTotalCores", "totalCoresUsed"),
            quota(Resource::MemoryMib, "ram", &nova, "maxTotalRAMSize", "totalRAMUsed"),
            quota(Resource::Disks, "volumes", &cinder, "maxTotalVolumes", "totalVolumesUsed"),
            quota(Resource::DiskGib, "gigabytes", &cinder, gib_limit, gib_used),
            of_neutron(Resource::Servers, "port"),
            of_neutron(Resource::Networks, "network"),
            of_neutron(Resource::Networks, "subnet"),
            of_neutron(Resource::Groups, "security_group"),
            of_neutron(Resource::Rules, "security_group_rule"),
            of_neutron(Resource::Addresses, "floatingip"),
            self.external().await?.and_then(|_| of_neutron(Resource::Networks, "router")),
        ];
        Ok(quotas.into_iter().flatten().collect())
    }
}

/// Reads a size in units of 2^`shift` bytes. OpenStack uses zero for "none".
fn size(value: &Value, shift: u32) -> Option<Size> {
    value.as_u64().filter(|it| *it > 0).map(|it| Size(it << shift))
}
