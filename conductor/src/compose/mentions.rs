//! Finds the names of services in other services' variables, commands and mounted files.

use super::project::{Project, Service, items, text};
use super::storage::Storage;
use super::{known, pattern};

pattern!(NAME, r"[A-Za-z0-9_][A-Za-z0-9_.-]*");
pattern!(
    HOST_VARIABLE,
    r"(?i)HOST|SERVER|ADDR|URL|URI|ENDPOINT|BROKER|NODE|UPSTREAM|BACKEND|PEER|DSN"
);
// These match the text before a name.
pattern!(URL_START, r"([A-Za-z][A-Za-z0-9+:]*)://([^/\s]*@)?$");
pattern!(
    HOST_OPTION,
    r#"(?i)(\s-h|host(name)?|server|_pass|proxy|upstream)["']?\s*[\s=:(]\s*["']?$"#
);
// These match the text after a name.
pattern!(PORT, r#"^(?::|["']?,?\s*(?:-p|--port|port)[\s=]+)(\d{2,5})\b"#);
pattern!(REST_OF_LOGIN, r"^(:[^/\s@,]*)?@");

/// How much of the text before a name can say what the name is.
const CONTEXT: usize = 300;

pub(super) struct Mention {
    pub from: usize,
    pub to: usize,
    /// Whether the name stands where a host name does. Otherwise it may be a user's or a program's.
    pub is_host: bool,
    pub port: Option<u16>,
    /// A port that only the variable's name suggests.
    pub likely_port: Option<u16>,
}

pub(super) fn find(project: &Project, storage: &[Storage]) -> Vec<Mention> {
    let mut mentions = Vec::new();
    for (from, service) in project.services.iter().enumerate() {
        let names = reachable_names(project, service);
        let variables =
            service.environment.iter().map(|(name, it)| (Some(name.as_str()), it.clone()));
        let others = service.command_lines().chain(storage[from].texts.iter().cloned());
        for (variable, text) in variables.chain(others.map(|it| (None, it))) {
            for word in NAME.find_iter(&text) {
                let Some(&(_, to)) = names.iter().find(|it| it.0 == word.as_str()) else {
                    continue;
                };
                let start =
                    (word.start().saturating_sub(CONTEXT)..).find(|&at| text.is_char_boundary(at));
                let (before, after) =
                    (&text[start.unwrap_or(0)..word.start()], &text[word.end()..]);
                let scheme = URL_START.captures(before).map(|it| it[1].to_owned());
                let is_in_path =
                    scheme.is_none() && before.ends_with('/') || after.starts_with("://");
                if is_in_path || REST_OF_LOGIN.is_match(after) {
                    continue;
                }
                let host_variable = variable.filter(|it| HOST_VARIABLE.is_match(it));
                let written = PORT.captures(after).and_then(|it| it[1].parse().ok());
                let port = written.or_else(|| port_beside(service, host_variable?));
                let port = port.or_else(|| known::port_for(scheme.as_ref()?));
                let is_host = port.is_some()
                    || scheme.is_some()
                    || host_variable.is_some()
                    || HOST_OPTION.is_match(before);
                if is_host || variable.is_none() {
                    let likely_port = host_variable.and_then(known::port_for);
                    mentions.push(Mention {
                        from,
                        to,
                        is_host,
                        port: port.filter(|it| *it > 0),
                        likely_port,
                    });
                }
            }
        }
    }
    mentions
}

/// Each host name that works in the service's container, with the service that it leads to.
pub(super) fn reachable_names(project: &Project, from: &Service) -> Vec<(String, usize)> {
    let aliases = items(from.get("links")).map(text).filter_map(|link| {
        let (service, alias) = link.split_once(':')?;
        Some((alias.to_owned(), project.position(service)?))
    });
    let peers =
        project.services.iter().enumerate().filter(|it| !it.1.networks.is_disjoint(&from.networks));
    let own = peers.clone().map(|(nth, it)| (it.name.clone(), nth));
    let others =
        peers.flat_map(|(nth, it)| it.host_names.iter().map(move |name| (name.clone(), nth)));
    aliases.chain(own).chain(others).collect()
}

/// The value of `DB_PORT`, for the variable `DB_HOST`.
fn port_beside(service: &Service, variable: &str) -> Option<u16> {
    let pairs = [("HOSTNAME", "PORT"), ("HOST", "PORT"), ("SERVER", "PORT"), ("host", "port")];
    let (host, port) = pairs.iter().find(|it| variable.contains(it.0))?;
    service.environment.get(&variable.replace(host, port))?.parse().ok()
}
