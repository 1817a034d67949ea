//! Decides which ports each service exports, and who may connect to them from outside.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::mentions::Mention;
use super::project::{Project, Service, items, text};
use super::storage::Storage;
use super::yaml::Node;
use super::{has_word, known, pattern};

/// What a service exports if its ports are unknown. The ports that ancor picks start above these.
const USUAL_PORTS: (u16, u16) = (1024, 9999);
const PRIVATE_RANGES: [&str; 4] =
    ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"];
/// A longer run of published ports becomes one channel.
const MAX_SINGLE_PORTS: usize = 8;
/// The channel of a service that others wait for, but never connect to.
const ORDER: &str = "started";

pattern!(
    OWN_PORT,
    r"(?im)(?:(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::\]|(?:^|[\s=])\*?):|(?:--port|\s-p|\sport)[\s=]+|^\s*(?:listen|port)[\s=]+|http\.server\s+)(\d{2,5})\b"
);

/// Why a port is exported, from the weakest reason to the strongest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    #[default]
    Guess,
    /// The service probably listens on this port, or on another that has this evidence.
    Declared,
    /// Another service connects to the port.
    Used,
}

#[derive(Clone, Default, PartialEq)]
struct Port {
    evidence: Evidence,
    /// The ranges that may connect from outside. An empty list stands for everyone.
    public: Option<Vec<&'static str>>,
    published: Option<u16>,
    /// The last port, if this is a range.
    last: Option<u16>,
}

/// The channels of one service.
#[derive(Default)]
pub(super) struct Exports {
    /// By protocol and port in the container.
    ports: BTreeMap<(String, u16), Port>,
    is_awaited: bool,
}

pub(super) fn find(
    project: &mut Project,
    mentions: &[Mention],
    storage: &[Storage],
) -> Vec<Exports> {
    let mut all = Vec::new();
    for (nth, storage) in storage.iter().enumerate() {
        let (name, image) = (project.services[nth].name.clone(), &project.services[nth].image);
        let is_awaited = project.services.iter().any(|it| it.depends_on.contains_key(&name));
        let shares_image = project.services.iter().filter(|it| it.image == *image).count() > 1;
        let (service, mut exports) =
            (&mut project.services[nth], Exports { is_awaited, ..Exports::default() });
        items(&service.take("ports")).for_each(|it| exports.publish(service, it));
        items(&service.take("expose"))
            .for_each(|it| exports.add_text(&text(it), Evidence::Declared));
        let named: Vec<_> = mentions.iter().filter(|it| it.to == nth && it.is_host).collect();
        for it in &named {
            exports.add(it.port, if it.from == nth { Evidence::Guess } else { Evidence::Used });
        }
        let is_named = named.iter().any(|it| it.from != nth);
        let is_worker = has_word(&format!("{name} {:?}", service.command), known::WORKER_WORDS);
        if is_named || !(service.is_one_shot || is_worker) {
            exports.add_own(service, storage, shares_image);
            let without_port = named.iter().filter(|it| it.from != nth && it.port.is_none());
            if exports.ports.is_empty() || service.facts.is_none() && service.server().is_none() {
                without_port.clone().for_each(|it| exports.add(it.likely_port, Evidence::Guess));
                if without_port.count() > 0 && !exports.ports.is_empty() {
                    service.note("another service names it without a port. Check that it exports the port that is used");
                }
            }
            if exports.ports.is_empty() && (is_named || is_awaited || service.facts.is_none()) {
                exports.add_usual(service);
            }
        }
        exports.join_ranges();
        all.push(exports);
    }
    all
}

impl Exports {
    fn entry(&mut self, protocol: &str, port: u16, evidence: Evidence) -> &mut Port {
        let entry = self.ports.entry((protocol.into(), port)).or_default();
        entry.evidence = entry.evidence.max(evidence);
        entry
    }

    fn add(&mut self, port: Option<u16>, evidence: Evidence) {
        let Some(port) = port.filter(|it| *it > 0) else { return };
        // A mention names no protocol, so a port that is declared only for UDP stays so.
        if !self.ports.contains_key(&("udp".into(), port))
            || self.ports.contains_key(&("tcp".into(), port))
        {
            self.entry("tcp", port, evidence);
        }
    }

    /// Adds `PORT[-LAST][/PROTOCOL]`.
    fn add_text(&mut self, text: &str, evidence: Evidence) {
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        if let (Ok(first @ 1..), Ok(last), "tcp" | "udp") =
            (first.parse::<u16>(), last.parse(), protocol)
        {
            (first..=last).for_each(|port| _ = self.entry(protocol, port, evidence));
        }
    }

    fn publish(&mut self, service: &mut Service, port: &Value) {
        let protocol = port["protocol"].as_str().unwrap_or("tcp");
        let (target, published) = (text(&port["target"]), text(&port["published"]));
        let (Ok(target @ 1..), "tcp" | "udp") = (target.parse::<u16>(), protocol) else {
            return service.note(format!("the port {target}/{protocol} is not carried over"));
        };
        let host = text(&port["host_ip"]);
        let address =
            host.trim_matches(['[', ']']).parse::<IpAddr>().ok().filter(|it| !it.is_unspecified());
        let contains = |range: &&str| {
            range.parse::<IpNet>().is_ok_and(|it| address.is_some_and(|ip| it.contains(&ip)))
        };
        let ranges = Vec::from_iter(PRIVATE_RANGES.into_iter().find(contains));
        let is_local = match address {
            Some(IpAddr::V4(it)) => it.is_loopback() || it.is_link_local(),
            Some(IpAddr::V6(_)) => true,
            None => false,
        };
        if is_local {
            self.entry(protocol, target, Evidence::Declared);
            return service.note(format!(
                "its port {target} was published only on {host}, so it is not public"
            ));
        }
        let entry = self.entry(protocol, target, Evidence::Declared);
        let number = published.parse().ok().filter(|it| *it > 0);
        if entry.public.is_some()
            && (entry.published, entry.public.as_ref()) != (number, Some(&ranges))
        {
            return service.note(format!(
                "its port {target} is published only once, and not also as {host}:{published}"
            ));
        } else if let Some(range) = ranges.first() {
            service.note(format!(
                "its port {target} was published on {host}, so it is open only to {range}"
            ));
        }
        if number.is_none() && !published.is_empty() {
            service.note(format!(
                "ancor picks the public port for its port {target}, in place of {published}"
            ));
        }
        (entry.public, entry.published) = (Some(ranges), number);
    }

    /// Adds the ports that the service's image and its own settings name.
    fn add_own(&mut self, service: &Service, storage: &Storage, shares_image: bool) {
        // One image often has several programs, of which only one listens.
        let runs_default = !service.has_own_command() && !shares_image;
        for port in service.facts.iter().flat_map(|it| &it.ports) {
            self.add_text(port, if runs_default { Evidence::Declared } else { Evidence::Guess });
        }
        let server = service.server().filter(|it| it.is_passive || self.ports.is_empty());
        self.add(server.map(|it| it.port), Evidence::Declared);
        let is_own = |name: &str| {
            let words = "port listen bind http server app web address addr urls listeners";
            let is_generic =
                super::words(name).all(|it| has_word(it, words) || has_word(&service.name, it));
            is_generic
                || has_word(name, "listen listeners bind")
                || server.is_some_and(|it| it.owns(name))
        };
        let variables = service.environment.iter().filter(|it| is_own(it.0));
        let numbers = variables
            .clone()
            .filter(|it| has_word(it.0, "port pgport"))
            .map(|it| it.1.parse().ok());
        Vec::from_iter(numbers).into_iter().for_each(|it| self.add(it, Evidence::Guess));
        let files = storage.texts.iter().cloned();
        for text in variables.map(|it| it.1.clone()).chain(service.command_lines()).chain(files) {
            OWN_PORT
                .captures_iter(&text)
                .for_each(|it| self.add(it[1].parse().ok(), Evidence::Guess));
        }
    }

    fn add_usual(&mut self, service: &mut Service) {
        let (first, last) = USUAL_PORTS;
        self.entry("tcp", 80, Evidence::Guess);
        self.entry("tcp", first, Evidence::Guess).last = Some(last);
        service.note(format!(
            "nothing says which port it listens on, so it exports 80 and {first}-{last}. Replace \
             those with its `container_port`, because a range takes all its ports on a shared host"
        ));
    }

    fn join_ranges(&mut self) {
        let ports = Vec::from_iter(std::mem::take(&mut self.ports));
        let is_plain = |((_, port), it): &((String, u16), Port)| {
            it.last.is_none() && (it.public.is_none() || it.published == Some(*port))
        };
        let continues = |a: &((String, u16), Port), b: &((String, u16), Port)| {
            (&a.0.0, a.0.1.checked_add(1), &a.1.public) == (&b.0.0, Some(b.0.1), &b.1.public)
                && is_plain(a)
                && is_plain(b)
        };
        for run in ports.chunk_by(continues) {
            match run {
                [(key, first), .., ((_, last), _)] if run.len() > MAX_SINGLE_PORTS => {
                    self.ports.insert(key.clone(), Port { last: Some(*last), ..first.clone() });
                }
                _ => self.ports.extend(run.iter().cloned()),
            }
        }
    }

    pub fn has_ports(&self) -> bool {
        !self.ports.is_empty()
    }

    /// The channels that an importer gets.
    pub fn channels(&self) -> Vec<String> {
        let order = (self.ports.is_empty() && self.is_awaited).then(|| ORDER.into());
        self.ports.iter().map(|(key, it)| channel_name(key, it)).chain(order).collect()
    }

    /// The service is ready when it listens on any of these channels.
    pub fn ready_channels(&self) -> Vec<String> {
        let single = self.ports.iter().filter(|(key, it)| key.0 == "tcp" && it.last.is_none());
        let least = match single.clone().map(|it| it.1.evidence).max() {
            // A port may be named and yet be unused, so those that the service declares count too.
            Some(Evidence::Used) => Evidence::Declared,
            Some(Evidence::Declared) => Evidence::Guess,
            _ => return Vec::new(),
        };
        single.filter(|it| it.1.evidence >= least).map(|(key, it)| channel_name(key, it)).collect()
    }

    pub fn to_node(&self) -> Node {
        let channel = |(protocol, port): &(String, u16), it: &Port| {
            let public = it
                .public
                .as_ref()
                .map(|it| if it.is_empty() { Node::raw(true) } else { Node::texts(it) });
            Node::inline([
                ("type", Node::text(if it.last.is_some() { "port_range" } else { "single_port" })),
                ("protocol", Node::text(protocol)),
                ("number", it.last.map(|_| *port).or(it.published).map(Node::raw).into()),
                ("size", it.last.map(|last| Node::raw(last - port + 1)).into()),
                ("container_port", it.last.is_none().then(|| Node::raw(port)).into()),
                ("public", public.into()),
            ])
        };
        let order = (self.ports.is_empty() && self.is_awaited).then(|| {
            let channel = Node::inline([
                ("type", Node::text("single_port")),
                ("protocol", Node::text("udp")),
            ]);
            (ORDER.into(), channel.beside("unused. A role imports it to start after this one"))
        });
        Node::map(
            self.ports
                .iter()
                .map(|(key, it)| (channel_name(key, it), channel(key, it)))
                .chain(order),
        )
    }
}

fn channel_name((protocol, port): &(String, u16), it: &Port) -> String {
    format!("{protocol}{port}{}", it.last.map(|last| format!("_{last}")).unwrap_or_default())
}
