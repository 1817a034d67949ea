//! Converts EC2's descriptions of resources to the types of the `cloud` module.

use std::net::Ipv4Addr;

use serde_json::Value;

use super::NAME;
use crate::cloud::json::{items, parsed, text};
use crate::cloud::{Address, Disk, DiskState, Rule, Server, State};

pub(super) fn tag(resource: &Value, key: &str) -> String {
    let tag = items(&resource["tagSet"]).iter().find(|it| it["key"] == key);
    tag.map(|it| text(&it["value"])).unwrap_or_default()
}

/// Returns `None` for a terminated instance, which EC2 lists for another hour.
pub(super) fn server_of(instance: &Value) -> Option<Server> {
    let reason = &instance["stateReason"];
    let failures =
        ["Server.", "Client.InternalError", "Client.InvalidSnapshot", "Client.VolumeLimit"];
    let has_failed = failures.iter().any(|it| text(&reason["code"]).starts_with(it));
    let state = match instance["instanceState"]["name"].as_str()? {
        "pending" => State::Building,
        "running" => State::Running,
        "shutting-down" if has_failed => State::Failed(text(&reason["message"])),
        "shutting-down" => State::Deleting,
        "terminated" => return None,
        off @ "stopped" => State::Stopped(off.into()),
        other => State::Unknown(other.into()),
    };
    let id = text(&instance["instanceId"]);
    Some(Server {
        port: Some(id.clone()).filter(|_| state != State::Deleting),
        id,
        name: tag(instance, NAME),
        state,
        groups: items(&instance["groupSet"]).iter().map(|it| text(&it["groupId"])).collect(),
        image: instance["imageId"].as_str().map(String::from),
        profile: instance["iamInstanceProfile"]["arn"].as_str().map(String::from),
    })
}

pub(super) fn disk_of(volume: &Value) -> Disk {
    let attachment = items(&volume["attachmentSet"]).first().unwrap_or(&Value::Null);
    let state = match text(&volume["status"]) {
        status if status == "available" => DiskState::Free,
        status if status == "in-use" && attachment["status"] == "attached" => {
            DiskState::Attached(text(&attachment["instanceId"]))
        }
        status if status == "error" => DiskState::Failed(status),
        status => DiskState::Busy(attachment["status"].as_str().map_or(status, String::from)),
    };
    let holder = attachment["instanceId"].as_str().filter(|_| attachment["status"] != "detached");
    Disk {
        id: text(&volume["volumeId"]),
        name: tag(volume, NAME),
        created: parsed::<jiff::Timestamp>(&volume["createTime"]).map_or(0, |it| it.as_second()),
        gibibytes: parsed(&volume["size"]).unwrap_or(0),
        state,
        holder: holder.map(String::from),
    }
}

pub(super) fn address_of(address: &Value, planned: Option<Ipv4Addr>) -> Option<Address> {
    let some = |key: &str| Some(text(&address[key])).filter(|it| !it.is_empty());
    Some(Address {
        id: some("allocationId")?,
        planned: planned?,
        address: parsed(&address["publicIp"])?,
        port: some("instanceId"),
        association: some("associationId"),
    })
}

pub(super) fn rule_of(rule: &Value) -> Rule {
    let group = &rule["referencedGroupInfo"]["groupId"];
    let sources = [&rule["cidrIpv4"], &rule["cidrIpv6"], &rule["prefixListId"], group];
    Rule {
        protocol: text(&rule["ipProtocol"]).replace("-1", "any"),
        from: parsed(&rule["fromPort"]).unwrap_or(-1),
        to: parsed(&rule["toPort"]).unwrap_or(-1),
        source: sources.into_iter().map(text).find(|it| !it.is_empty()).unwrap_or_default(),
    }
}
