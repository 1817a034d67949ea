//! Nova's servers, each on a port that is made first, and Cinder's volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_compiler::requirement::Size;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::OpenStack;
use super::session::Service::{Cinder, Nova};
use super::session::{items, text};
use crate::cloud::{Backoff, Boot, Disk, DiskState, Fault, Outcome, Server, State};

/// The key of metadata whose value is the mark.
const OWNER: &str = "ancor";
/// Nova answers with a 500 for a server in a cell that is down, and that is not worth minutes of tries.
const SHOW_TIME: Duration = Duration::from_secs(10);
/// In place of the status of a server whose port someone has attached to a server of their own.
const DISPLACED: &str = "displaced by a server that is not ancor's";

impl OpenStack {
    fn metadata(&self) -> Value {
        let own = [(OWNER.to_owned(), self.mark())];
        json!(self.tags.tags.clone().into_iter().chain(own).collect::<BTreeMap<_, _>>())
    }

    pub(super) async fn list_servers(&self, name: Option<&str>) -> Outcome<Vec<Server>> {
        // Nova's `name` is a regular expression.
        let (tag, pattern) =
            (self.own_tag(), name.map(|name| format!("^{}$", name.replace('.', "[.]"))));
        let filters: Vec<_> = [("tags", tag.as_str())]
            .into_iter()
            .chain(pattern.as_deref().map(|it| ("name", it)))
            .collect();
        let mut servers = self.session.list(Nova, "/servers/detail", &filters).await?;
        servers.retain(|it| {
            it["metadata"][OWNER] == self.mark()
                && name.is_none_or(|name| it["name"] == name)
                && !is_deleted(it)
        });
        // A listing leaves out the fault of one that was never placed, and that is recorded after its state.
        for server in
            servers.iter_mut().filter(|it| it["status"] == "ERROR" && it["fault"].is_null())
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let shown = self
                .session
                .get(Nova, &format!("/servers/{}", text(&server["id"])), "show a server")
                .await;
            server["fault"] = shown.map(|mut it| it["server"]["fault"].take()).unwrap_or_default();
        }
        let mut ports = self.own("ports", name).await?;
        // A listing leaves out the servers of a cell that is down, and says nothing of that.
        let listed: BTreeSet<_> =
            servers.iter().map(|it| text(&it["id"])).chain([String::new()]).collect();
        let unlisted = ports.iter().filter(|it| !listed.contains(&text(&it["device_id"])));
        let shown = join_all(Vec::from_iter(unlisted.map(|it| self.unlisted_server(it)))).await;
        servers.extend(shown.into_iter().flatten());

        let with_port = |server: Server, port: Option<Value>| Server {
            groups: port.iter().flat_map(|it| items(&it["security_groups"])).map(text).collect(),
            port: port.map(|it| text(&it["id"])),
            ..server
        };
        let bare = |it: &Value, state| Server {
            id: text(&it["id"]),
            name: text(&it["name"]),
            state,
            port: None,
            groups: [].into(),
            image: it["image"]["id"].as_str().map(String::from),
            profile: None,
        };
        let mut found = Vec::new();
        for server in &servers {
            // Until it runs, and if it never does, its port does not say whose it is.
            let is_its = |port: &Value| {
                port["device_id"] == server["id"]
                    || (port["name"] == server["name"]
                        && port["device_id"] == ""
                        && server["status"] != "ACTIVE")
            };
            let port = ports.iter().position(is_its).map(|at| ports.remove(at));
            found.push(with_port(bare(server, state_of(server)), port));
        }
        found.extend(
            ports.into_iter().map(|port| with_port(bare(&port, State::Unbooted), Some(port))),
        );
        Ok(found)
    }

    /// The server that a port says it belongs to. Only a 404 shows that there is none.
    async fn unlisted_server(&self, port: &Value) -> Option<Value> {
        let (id, name) = (text(&port["device_id"]), &port["name"]);
        let path = format!("/servers/{id}");
        let shown =
            tokio::time::timeout(SHOW_TIME, self.session.get(Nova, &path, "show a server")).await;
        match shown.map(|it| it.map(|mut it| it["server"].take())) {
            Ok(Err(Fault::Missing(_))) => None,
            Ok(Ok(server)) if is_deleted(&server) => None,
            Ok(Ok(mut server)) if server["metadata"][OWNER] == self.mark() => {
                server["name"] = name.clone();
                Some(server)
            }
            // Nova shows no metadata of a server in a cell that is down.
            Ok(Ok(server)) if server["metadata"].is_object() => {
                Some(json!({ "id": id, "name": name, "status": DISPLACED }))
            }
            _ => Some(json!({ "id": id, "name": name, "status": "UNKNOWN" })),
        }
    }

    pub(super) async fn has_ever_run(&self, server: &Server) -> Outcome<bool> {
        match self.session.get(Nova, &format!("/servers/{}", server.id), "show a server").await {
            Err(Fault::Missing(_)) => Ok(false),
            shown => Ok(shown?["server"].get("OS-SRV-USG:launched_at") != Some(&Value::Null)),
        }
    }

    /// Asks for a stop or a start, which may be under way already.
    pub(super) async fn act_on(&self, server: &Server, action: &str, verb: &str) -> Outcome<()> {
        refuse_if_displaced(server)?;
        let (path, mut backoff) = (format!("/servers/{}/action", server.id), Backoff::new());
        let what = format!("{verb} {}", server.name);
        loop {
            match self.session.post(Nova, &path, json!({ action: null }), &what).await {
                Ok(_) | Err(Fault::Conflict(_) | Fault::Missing(_)) => return Ok(()),
                Err(fault) => backoff.after_call(fault, true).await?,
            }
        }
    }

    pub(super) async fn boot_server(&self, boot: &Boot<'_>) -> Outcome<()> {
        let ground = self.ground().await?;
        let fixed = json!([{ "subnet_id": ground.subnet["id"], "ip_address": boot.address }]);
        let port = json!({ "name": boot.name, "network_id": ground.network, "fixed_ips": fixed, "security_groups": boot.groups });
        let port = self.ensure("ports", port).await?;
        let flavors = self.flavors().await?;
        let mut server = json!({
            "name": boot.name,
            "flavorRef": flavors.iter().find(|it| it["name"] == boot.flavor.name).map(|it| &it["id"]),
            "imageRef": boot.image,
            "networks": [{ "port": port["id"] }],
            "user_data": BASE64_STANDARD.encode(boot.user_data),
            "tags": self.tags(),
            "metadata": { OWNER: self.mark() },
            // A network with no router has no way to the metadata service.
            "config_drive": true,
        });
        if let Some(zone) = boot.zone {
            server["availability_zone"] = zone.into();
        }
        if boot.flavor.has.disk.is_none() {
            server["imageRef"] = "".into();
            server["block_device_mapping_v2"] = json!([{
                "boot_index": 0, "uuid": boot.image, "source_type": "image", "destination_type": "volume",
                "volume_size": boot.disk.gibibytes(), "delete_on_termination": true,
            }]);
        }
        let mut body = json!({ "server": server });
        if let Some((role, strictness)) = boot.kept_apart {
            body["os:scheduler_hints"] =
                json!({ "group": self.server_group(role, strictness).await? });
        }
        self.session.post(Nova, "/servers", body, &format!("create {}", boot.name)).await.map(drop)
    }

    /// The marks of all the project's volumes that have one, with each volume.
    pub(super) async fn marked_volumes(&self, name: Option<&str>) -> Outcome<Vec<(String, Value)>> {
        if !self.session.has(Cinder).await? {
            return Ok(Vec::new());
        }
        let listed = self
            .session
            .list(Cinder, "/volumes/detail", name.map(|it| ("name", it)).as_slice())
            .await?;
        Ok(listed
            .into_iter()
            .filter_map(|it| Some((it["metadata"][OWNER].as_str()?.into(), it)))
            .collect())
    }

    pub(super) async fn list_disks(&self, name: Option<&str>) -> Outcome<Vec<Disk>> {
        let mut found = self.marked_volumes(name).await?;
        found.retain(|(mark, it)| {
            *mark == self.mark() && name.is_none_or(|name| it["name"] == name)
        });
        found.sort_by_key(|(_, it)| (text(&it["created_at"]), text(&it["id"])));
        Ok(found.iter().map(|it| disk_of(&it.1)).collect())
    }

    pub(super) async fn make_disk(
        &self,
        name: &str,
        size: Size,
        zone: Option<&str>,
    ) -> Outcome<Disk> {
        let mut volume =
            json!({ "name": name, "size": size.gibibytes(), "metadata": self.metadata() });
        if let Some(kind) = &self.own_options.volume_type {
            volume["volume_type"] = kind.as_str().into();
        }
        if let Some(zone) = zone {
            // Many clouds have one zone of storage for all their zones of servers.
            let zones = self.session.get(Cinder, "/os-availability-zone", "list zones").await?;
            if items(&zones["availabilityZoneInfo"]).iter().any(|it| it["zoneName"] == zone) {
                volume["availability_zone"] = zone.into();
            }
        }
        Ok(disk_of(
            &self
                .session
                .post(Cinder, "/volumes", json!({ "volume": volume }), &format!("create {name}"))
                .await?["volume"],
        ))
    }
}

/// A cloud can keep a deleted server for a while, so that it can be restored.
fn is_deleted(server: &Value) -> bool {
    server["status"] == "DELETED" || server["status"] == "SOFT_DELETED"
}

pub(super) fn refuse_if_displaced(server: &Server) -> Outcome<()> {
    match &server.state {
        State::Unknown(state) if state == DISPLACED => Err(Fault::Refused(format!(
            "the port {} is attached to the server {}, which is not ancor's. Detach it first",
            server.name, server.id
        ))),
        _ => Ok(()),
    }
}

fn state_of(server: &Value) -> State {
    match server["status"].as_str().unwrap_or_default() {
        _ if server["OS-EXT-STS:task_state"] == "deleting" => State::Deleting,
        "BUILD" => State::Building,
        "ACTIVE" | "MIGRATING" | "PASSWORD" => State::Running,
        "ERROR" => State::Failed(match server["fault"]["message"].as_str() {
            Some(fault) => format!("Nova has it in ERROR: {}", fault.trim()),
            None => "Nova has it in ERROR, and gives no cause. Ask the cloud's operator".into(),
        }),
        off @ ("SHUTOFF" | "SUSPENDED" | "SHELVED" | "SHELVED_OFFLOADED") => {
            State::Stopped(off.into())
        }
        other => State::Unknown(other.into()),
    }
}

fn disk_of(volume: &Value) -> Disk {
    let holder = volume["attachments"][0]["server_id"].as_str().map(String::from);
    let state = match text(&volume["status"]) {
        status if status == "available" => DiskState::Free,
        status if status == "in-use" => DiskState::Attached(holder.clone().unwrap_or_default()),
        status if status.starts_with("error") => DiskState::Failed(status),
        status => DiskState::Busy(status),
    };
    Disk {
        id: text(&volume["id"]),
        name: text(&volume["name"]),
        // It is in UTC, and does not say so.
        created: (text(&volume["created_at"]) + "Z")
            .parse::<jiff::Timestamp>()
            .map_or(0, |it| it.as_second()),
        gibibytes: volume["size"].as_u64().unwrap_or(0),
        state,
        holder,
    }
}
