//! Manages Nova's servers and Cinder's volumes. Each server boots on a port that is created first.

use std::collections::BTreeSet;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::network::ServerNetwork;
use super::session::Service::{Cinder, Nova};
use super::{OpenStack, OpenStackError};
use crate::cloud::json::{items, text};
use crate::cloud::{Backoff, BootRequest, Disk, DiskState, Fault, Outcome, Server, State};

/// The metadata key that holds the owner marker.
pub(super) const OWNER: &str = "ancor";
/// Nova returns status 500 for a server in a cell that is down, so do not retry for minutes.
const SHOW_TIME: Duration = Duration::from_secs(10);
/// The status that ancor gives a server whose port someone has attached to another server.
const DISPLACED: &str = "displaced by a server that is not ancor's";

impl OpenStack {
    async fn show_server(&self, id: &str) -> Outcome<Value> {
        let path = format!("/servers/{id}");
        Ok(self.session.get(Nova, &path, "show a server").await?["server"].take())
    }

    pub(super) async fn list_servers(&self, name: Option<&str>) -> Outcome<Vec<Server>> {
        // Nova's `name` is a regular expression.
        let pattern = name.map(|name| format!("^{}$", name.replace('.', "[.]")));
        let tag = self.own_tag();
        let mut filters = vec![("tags", tag.as_str())];
        filters.extend(pattern.as_deref().map(|it| ("name", it)));
        let mut servers = self.session.list(Nova, "/servers/detail", &filters).await?;
        servers.retain(|it| {
            it["metadata"][OWNER] == self.owner_marker()
                && name.is_none_or(|name| it["name"] == name)
                && !is_deleted(it)
        });
        // A listing omits the fault of a server that was never scheduled. Nova also records the
        // fault shortly after the state, hence the pause.
        for server in
            servers.iter_mut().filter(|it| it["status"] == "ERROR" && it["fault"].is_null())
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let shown = self.show_server(&text(&server["id"])).await;
            server["fault"] = shown.map(|mut it| it["fault"].take()).unwrap_or_default();
        }
        let mut ports = self.owned("ports", name).await?;
        // A listing silently omits the servers of a cell that is down.
        let listed: BTreeSet<_> =
            servers.iter().map(|it| text(&it["id"])).chain([String::new()]).collect();
        let unlisted = ports.iter().filter(|it| !listed.contains(&text(&it["device_id"])));
        let shown = join_all(Vec::from_iter(unlisted.map(|it| self.unlisted_server(it)))).await;
        servers.extend(shown.into_iter().flatten());

        let server_of = |resource: &Value, state, port: Option<&Value>| Server {
            id: text(&resource["id"]),
            name: text(&resource["name"]),
            state,
            port: port.map(|it| text(&it["id"])),
            groups: port.iter().flat_map(|it| items(&it["security_groups"])).map(text).collect(),
            image: resource["image"]["id"].as_str().map(String::from),
            profile: None,
        };
        let mut found = Vec::new();
        for server in &servers {
            // A port has no `device_id` until its server runs, so match such a port by name.
            let is_own_port = |port: &Value| {
                port["device_id"] == server["id"]
                    || (port["name"] == server["name"]
                        && port["device_id"] == ""
                        && server["status"] != "ACTIVE")
            };
            let port = ports.iter().position(is_own_port).map(|at| ports.remove(at));
            found.push(server_of(server, state_of(server), port.as_ref()));
        }
        found.extend(ports.iter().map(|port| server_of(port, State::Unbooted, Some(port))));
        Ok(found)
    }

    /// Looks up the server that a port is attached to. Only a 404 proves that there is none.
    async fn unlisted_server(&self, port: &Value) -> Option<Value> {
        let (id, name) = (text(&port["device_id"]), &port["name"]);
        match tokio::time::timeout(SHOW_TIME, self.show_server(&id)).await {
            Ok(Err(Fault::Missing(_))) => None,
            Ok(Ok(server)) if is_deleted(&server) => None,
            Ok(Ok(mut server)) if server["metadata"][OWNER] == self.owner_marker() => {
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
        match self.show_server(&server.id).await {
            Err(Fault::Missing(_)) => Ok(false),
            shown => Ok(shown?.get("OS-SRV-USG:launched_at") != Some(&Value::Null)),
        }
    }

    /// Requests a stop or a start. It is not an error if one is already in progress.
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

    pub(super) async fn boot_server(&self, boot: &BootRequest<'_>) -> Outcome<()> {
        let spec = boot.spec;
        let ServerNetwork { network, subnet } = self.server_network().await?;
        let fixed = json!([{ "subnet_id": subnet["id"], "ip_address": spec.address }]);
        let port = json!({
            "name": spec.name, "network_id": network, "fixed_ips": fixed,
            "security_groups": spec.groups,
        });
        let port = self.ensure("ports", port).await?;
        let flavor = self.flavors().await?.iter().find(|it| it["name"] == boot.flavor.name);
        let mut server = json!({
            "name": spec.name,
            "flavorRef": flavor.map(|it| &it["id"]),
            "imageRef": boot.image,
            "networks": [{ "port": port["id"] }],
            "user_data": BASE64_STANDARD.encode(spec.user_data),
            "tags": self.tags(),
            "metadata": { OWNER: self.owner_marker() },
            // A network without a router cannot reach the metadata service.
            "config_drive": true,
        });
        if let Some(zone) = spec.zone {
            server["availability_zone"] = zone.into();
        }
        if boot.flavor.has.disk.is_none() {
            server["imageRef"] = "".into();
            server["block_device_mapping_v2"] = json!([{
                "boot_index": 0, "uuid": boot.image, "source_type": "image",
                "destination_type": "volume", "volume_size": boot.disk.gibibytes(),
                "delete_on_termination": true,
            }]);
        }
        let mut body = json!({ "server": server });
        if let Some((role, strictness)) = spec.anti_affinity {
            body["os:scheduler_hints"] =
                json!({ "group": self.server_group(role, strictness).await? });
        }
        self.session.post(Nova, "/servers", body, &format!("create {}", spec.name)).await.map(drop)
    }

    /// Returns the project's volumes that have any owner marker, each with its marker.
    pub(super) async fn marked_volumes(&self, name: Option<&str>) -> Outcome<Vec<(String, Value)>> {
        if !self.session.has(Cinder).await? {
            return Ok(Vec::new());
        }
        let filter = name.map(|it| ("name", it));
        let listed = self.session.list(Cinder, "/volumes/detail", filter.as_slice()).await?;
        let with_marker = |it: Value| Some((it["metadata"][OWNER].as_str()?.into(), it));
        Ok(listed.into_iter().filter_map(with_marker).collect())
    }
}

/// A cloud can keep a deleted server for a while, so that it can be restored.
fn is_deleted(server: &Value) -> bool {
    server["status"] == "DELETED" || server["status"] == "SOFT_DELETED"
}

pub(super) fn refuse_if_displaced(server: &Server) -> Outcome<()> {
    match &server.state {
        State::Unknown(state) if state == DISPLACED => {
            let (port, server) = (server.name.clone(), server.id.clone());
            Err(OpenStackError::PortTaken { port, server }.into())
        }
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

pub(super) fn disk_of(volume: &Value) -> Disk {
    let holder = volume["attachments"][0]["server_id"].as_str().map(String::from);
    let state = match text(&volume["status"]) {
        status if status == "available" => DiskState::Free,
        status if status == "in-use" => DiskState::Attached(holder.clone().unwrap_or_default()),
        status if status.starts_with("error") => DiskState::Failed(status),
        status => DiskState::Busy(status),
    };
    // Cinder's times are in UTC, but have no suffix that says so.
    let created = (text(&volume["created_at"]) + "Z").parse::<jiff::Timestamp>();
    Disk {
        id: text(&volume["id"]),
        name: text(&volume["name"]),
        created: created.map_or(0, |it| it.as_second()),
        gibibytes: volume["size"].as_u64().unwrap_or(0),
        state,
        holder,
    }
}
