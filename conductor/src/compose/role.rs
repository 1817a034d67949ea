//! Writes the role or the job for one service.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::yaml::duration;
use serde_json::Value;

use super::links::{Link, Links};
use super::mentions::reachable_names;
use super::pattern;
use super::ports::Exports;
use super::project::{Project, Service, items, text};
use super::secrets::{Data, Secrets};
use super::storage::Storage;
use super::yaml::Node;

/// Compose waits for ever for a service that has no health check.
const MIN_READY_TIME: Duration = Duration::from_secs(300);
const ONE_SHOT_TIME: Duration = Duration::from_secs(1800);

pattern!(VARIABLE_NAME, r"^[A-Za-z_][\w.-]*$");

pub(super) struct Parts<'a> {
    /// The exports of every service.
    pub exports: &'a [Exports],
    pub links: &'a Links,
    pub storage: &'a Storage,
    /// The roles that wait for the service, if it becomes a job.
    pub before: Option<&'a [String]>,
}

pub(super) fn write(
    project: &mut Project,
    nth: usize,
    parts: Parts,
    secrets: &mut Secrets,
) -> Node {
    let Parts { exports, links, storage, before } = parts;
    let imports = links.iter().map(|(&to, link)| {
        let channels = Node::texts(exports[to].channels());
        let weak = |channels| Node::inline([("channels", channels), ("weak", Node::raw(true))]);
        let import = match link {
            Link::Strong => channels,
            Link::Weak => weak(channels),
            Link::Possible => {
                weak(channels).beside("PRUNE: Compose allowed this. Remove it if it is not used")
            }
        };
        (project.services[to].role.clone(), import)
    });
    let (imports, mut hosts) = (Node::map(imports), other_names(project, nth, links));
    let (service, mut data) = (&mut project.services[nth], storage.data.clone());
    add_fixed_hosts(service, &mut hosts);
    let [entrypoint, command] = [&service.entrypoint, &service.command]
        .map(|it| it.as_ref().map(|it| secrets.arguments(it, &mut data)));
    let mut text_of = |key| {
        Node::from(
            Some(text(&service.take(key)).trim_end_matches(':').to_owned())
                .filter(|it| !it.is_empty())
                .map(Node::text),
        )
    };
    let (user, working_dir, stop_signal) =
        (text_of("user"), text_of("working_dir"), text_of("stop_signal"));
    let container = [
        ("image", Node::text(&service.image)),
        ("entrypoint", entrypoint.into()),
        ("command", command.into()),
        ("user", user),
        ("working_dir", working_dir),
        ("stop_signal", stop_signal),
        ("env", variables(service, secrets, &mut data)),
        ("mounts", Node::map(storage.mounts.clone())),
        ("extra_hosts", Node::map(hosts.into_iter().map(|(name, it)| (name, Node::text(it))))),
    ];
    let resources = [("limits", limits(service)), ("needs", needs(service))];
    let volumes = Node::map(storage.volumes.clone());
    if let Some(before) = before {
        service.note("it is taken to run once, so it is a job. It runs when it is first deployed, and when its image or its `version` changes");
        service.take("healthcheck");
        let job = [
            ("before", Node::texts(before)),
            ("timeout", Node::raw(duration::text(ONE_SHOT_TIME))),
            ("imports", imports),
            ("volumes", volumes),
            ("data", Node::map(data)),
        ];
        return Node::map(container.into_iter().chain(resources).chain(job));
    }
    if service.is_one_shot {
        service.note("it is taken to run once. Its instance is ready when the container has exited with status 0");
    }
    let checks = [
        ("ready", ready(service, &exports[nth], secrets, &mut data)),
        ("timeouts", timeouts(service)),
    ];
    let implementation = Node::map(container.into_iter().chain(checks).chain(resources));
    Node::map([
        ("min", Node::raw(service.count)),
        ("exports", exports[nth].to_node()),
        ("imports", imports),
        ("volumes", volumes),
        ("data", Node::map(data)),
        ("implementations", Node::map([("default", implementation)])),
    ])
}

/// The host names that are not the names of roles, with the role that each leads to.
fn other_names(project: &Project, nth: usize, links: &Links) -> BTreeMap<String, String> {
    let mut hosts = BTreeMap::new();
    for (name, to) in reachable_names(project, &project.services[nth]) {
        if to == nth || links.contains_key(&to) {
            hosts.entry(name).or_insert(project.services[to].role.clone());
        }
    }
    hosts.retain(|name, role| name != role);
    hosts
}

fn add_fixed_hosts(service: &mut Service, hosts: &mut BTreeMap<String, String>) {
    service.take("links");
    for host in items(&service.take("extra_hosts")).map(text) {
        match host.split_once(['=', ':']).filter(|it| it.1.parse::<Ipv4Addr>().is_ok()) {
            Some((name, address)) => drop(hosts.insert(name.into(), address.into())),
            None => service.note(format!(
                "`extra_hosts: {host}` is not carried over, since it is not an IPv4 address"
            )),
        }
    }
}

fn variables(service: &mut Service, secrets: &mut Secrets, data: &mut Data) -> Node {
    let mut variables = Vec::new();
    for (name, value) in service.environment.clone() {
        if VARIABLE_NAME.is_match(&name) && !name.starts_with("ANCOR_") {
            variables.push((name.clone(), secrets.variable(&name, &value, data)));
        } else {
            service.note(format!(
                "the variable `{name}` is not carried over, because ancor does not allow that name"
            ));
        }
    }
    Node::map(variables)
}

fn ready(service: &Service, exports: &Exports, secrets: &mut Secrets, data: &mut Data) -> Node {
    match &service.check {
        _ if service.is_one_shot => Node::inline([("completes", Node::raw(true))]),
        Some(check) if !check.is_empty() => secrets.arguments(check, data),
        None if service.facts.as_ref().is_some_and(|it| it.has_check) => Node::ABSENT,
        _ => Node::inline([("listens", Node::texts(exports.ready_channels()))]),
    }
}

/// A service gets as long to become ready as Compose gives it to become healthy.
fn timeouts(service: &mut Service) -> Node {
    let check = service.take("healthcheck");
    let time =
        |key, default| duration::parse(&text(&check[key])).unwrap_or(Duration::from_secs(default));
    let retries = check["retries"].as_u64().unwrap_or(3).min(10_000) as u32;
    let allowed = time("start_period", 0) + (time("interval", 30) + time("timeout", 30)) * retries;
    let ready = if service.is_one_shot { ONE_SHOT_TIME } else { allowed.max(MIN_READY_TIME) };
    let stop =
        duration::parse(&text(&service.take("stop_grace_period"))).filter(|it| !it.is_zero());
    let [ready, stop] =
        [Some(ready), stop].map(|it| it.map(|it| Node::raw(duration::text(it))).into());
    Node::inline([("ready", ready), ("stop", stop)])
}

fn limits(service: &mut Service) -> Node {
    let memory = take_first(service, ["deploy/resources/limits/memory", "mem_limit"]);
    let cpu = take_first(service, ["deploy/resources/limits/cpus", "cpus"]).parse::<f64>().ok();
    let files = service.take("ulimits/nofile");
    let files = files["hard"].as_u64().or(files.as_u64()).filter(|it| *it >= 16);
    Node::inline([
        ("memory", size(&memory).map(Node::raw).into()),
        (
            "cpu",
            cpu.filter(|it| *it > 0.0)
                .map(|it| Node::raw((it * 100.0).round().max(1.0) / 100.0))
                .into(),
        ),
        ("files", files.map(Node::raw).into()),
    ])
}

fn needs(service: &mut Service) -> Node {
    let memory =
        size(&take_first(service, ["deploy/resources/reservations/memory", "mem_reservation"]));
    // A container's shared memory is as large as the memory that it needs.
    let shared = size(&text(&service.take("shm_size")))
        .filter(|it| Some(*it) > memory.or(Needs::FALLBACK.memory));
    let cpu =
        text(service.get("deploy").pointer("/resources/reservations/cpus").unwrap_or(&Value::Null));
    let cores = cpu.parse::<f64>().ok().filter(|it| *it >= 1.0);
    if cores.is_some() {
        service.take("deploy/resources/reservations/cpus");
    }
    Node::inline([
        ("cpu", cores.map(|it| Node::raw(it.ceil())).into()),
        ("memory", shared.or(memory).map(Node::raw).into()),
    ])
}

fn take_first(service: &mut Service, paths: [&str; 2]) -> String {
    paths
        .map(|it| text(&service.take(it)))
        .into_iter()
        .find(|it| !it.is_empty())
        .unwrap_or_default()
}

/// Parses a number of bytes, or a size like `100m` or `1gb`. Compose's units are binary.
fn size(text: &str) -> Option<Size> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let power = unit.chars().next().map_or(Some(0), |it| "bkmgt".find(it.to_ascii_lowercase()))?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024_f64.powi(power as i32);
    (bytes > 0.0).then(|| Size((bytes as u64).next_multiple_of(1 << 20).max(4 << 20)))
}
