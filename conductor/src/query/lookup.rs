//! Serves a node's data and classes to a Puppet master, and stores the node's reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::suggest;
use ancor_compiler::name::InstanceId;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::{Instance, SystemModel};
use ancor_compiler::target::Target;
use ancor_compiler::{emit, secret};
use ancor_store::VersionStamps;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::error::QueryError;
use crate::state::notes::{self, Report};
use crate::state::snapshot::{self, Snapshot, no_environment};
use crate::state::{Context, Vault, put, secrets};
use crate::{Error, Result};

/// An instance that was found by its name or certname.
pub struct Node {
    snapshot: Arc<Snapshot>,
    id: InstanceId,
    /// Without a vault, secrets appear as placeholders.
    vault: Option<Vault>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LookupClient {
    /// A person also sees planned external members, and gets suggestions for a mistyped name.
    Person,
    /// A Puppet master acts on the answer, so it sees an external member only after a commit.
    Master,
}

/// The answer of an external node classifier. It is empty for a node that ancor does not manage.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Classification {
    pub classes: Vec<String>,
    pub parameters: BTreeMap<String, Value>,
    /// The role's `puppet_environment`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
}

/// Finds an instance in one environment or in all. The instance's name must be the whole certname,
/// or its first label if the rest is one of the `domains` in ancor.yaml.
/// The caller must have read `stamps` since its request arrived.
pub async fn find_node_at(
    context: &Context,
    stamps: &VersionStamps,
    within: Option<&str>,
    certname: &str,
    client: LookupClient,
) -> Result<Node> {
    let all = snapshot::load_at(context, stamps, within).await?;
    let snapshots = &all.readable;
    if let (Some(name), []) = (within, snapshots.as_slice()) {
        all.refuse_unreadable()?;
        return Err(no_environment(name, stamps));
    }
    let is_known = |it: &&Instance| {
        client == LookupClient::Person || it.published.is_some() || !it.placement.site.is_external()
    };
    let (host, domain) = certname.split_once('.').unwrap_or((certname, ""));
    let is_in_domain = context.config.domains.iter().any(|it| it == domain);
    for name in [certname].into_iter().chain(is_in_domain.then_some(host)) {
        let found =
            snapshots.iter().filter_map(|it| Some((it, it.instance(name).filter(is_known)?)));
        match found.collect::<Vec<_>>()[..] {
            [] => {}
            [(snapshot, instance)] => {
                let id = instance.placement.id.clone();
                return Ok(Node { snapshot: snapshot.clone(), id, vault: None });
            }
            [(one, _), (other, _), ..] => {
                let [one, other] = [one, other].map(|it| it.environment.name.clone());
                return Err(QueryError::AmbiguousNode { name: name.into(), one, other }.into());
            }
        }
    }
    // A master treats "not found" as a node with no classes, so that answer must be certain.
    all.refuse_unreadable()?;
    let instances = snapshots.iter().flat_map(|it| it.planned().instances.values());
    let help = match client {
        _ if snapshots.iter().any(|it| it.instance(host).filter(is_known).is_some()) => {
            format!("if that node is `{host}`, add its domain to `domains` in ancor.yaml")
        }
        LookupClient::Person => suggest(certname, instances.map(|it| it.placement.name.as_str())),
        LookupClient::Master => "no instance or external member has that certname".into(),
    };
    Err(Error::not_found("instance", certname, help))
}

/// Lists every certname that [`find_node_at`] finds for a Puppet master.
pub async fn certnames(context: &Context, within: Option<&str>) -> Result<BTreeSet<String>> {
    let all = snapshot::load_at(context, &context.store().stamps().await?, within).await?;
    // A master treats any other node as one that ancor does not manage.
    all.refuse_unreadable()?;
    let instances = all.readable.iter().flat_map(|it| it.planned().instances.values());
    let mut names = BTreeSet::new();
    for name in instances.map(|it| &it.placement.name) {
        let domains = context.config.domains.iter().filter(|_| !name.contains('.'));
        names.extend(domains.map(|domain| format!("{name}.{domain}")).chain([name.clone()]));
    }
    Ok(names)
}

/// Returns the node with its secrets revealed in its data.
pub fn reveal(context: &Context, node: Node) -> Result<Node> {
    let open = || secrets::open_vault(context, &node.snapshot.environment);
    let vault = node.snapshot.has_secrets().then(open).transpose()?;
    Ok(Node { vault: Some(vault.unwrap_or_default()), ..node })
}

/// Returns a node's data without `instances`, as JSON that is cached until the environment changes.
pub fn cached_data(context: &Context, node: Node, reveal_secrets: bool) -> Result<Arc<[u8]>> {
    let (snapshot, key) = (node.snapshot.clone(), (node.id.clone(), reveal_secrets));
    snapshot.answer(key, || {
        let node = if reveal_secrets { reveal(context, node)? } else { node };
        Ok(node.data(false)?.to_string().into_bytes().into())
    })
}

pub async fn record_report(context: &Context, node: &Node, report: &Report) -> Result<()> {
    let record = put(notes::REPORT, node.id.to_string(), Some(report))?;
    context.notes(node.environment()).write(vec![record]).await
}

/// Returns the published data of every instance as a Hiera hierarchy, with `model.json`.
pub async fn export(
    context: &Context,
    name: &str,
    prefix: &str,
    reveal_secrets: bool,
) -> Result<Bundle> {
    let snapshot = snapshot::load(context, name).await?;
    let environment = &snapshot.environment;
    let vault = reveal_secrets.then(|| secrets::open_vault(context, environment)).transpose()?;
    let show = |data| reveal_or_mask(vault.as_ref(), data);
    let (prefix, domains) = (check_prefix(prefix)?, &context.config.domains);
    let mut files = emit::hiera_for_environment(&environment.model, name, prefix, domains, show)?;
    let mut target = environment.latest().map_or(Target::teardown(), |it| it.target.clone());
    // The next export uses this list to remove the files of instances that are gone.
    let instances = environment.model.by_role().into_values().flatten();
    target.instances = instances.map(|it| it.placement.clone()).collect();
    files.insert("model.json", emit::model_file(&target));
    Ok(files)
}

pub(crate) fn reveal_or_mask(vault: Option<&Vault>, data: Value) -> Result<Value> {
    match vault {
        Some(vault) => vault.reveal(data),
        None => Ok(secret::concealed(data)),
    }
}

pub(crate) fn check_prefix(prefix: &str) -> Result<&str> {
    match prefix.chars().all(|c| c.is_ascii_alphanumeric() || "_:-".contains(c)) {
        true => Ok(prefix),
        false => Err(QueryError::InvalidPrefix { prefix: prefix.into() }.into()),
    }
}

impl Node {
    /// Turns "no such instance" into `None`, and keeps every other error.
    pub fn if_found(found: Result<Node>) -> Result<Option<Node>> {
        match found {
            Err(Error::NotFound { kind: "instance", .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn name(&self) -> &str {
        &self.instance().placement.name
    }

    pub fn environment(&self) -> &str {
        &self.snapshot.environment.name
    }

    pub fn id(&self) -> &InstanceId {
        &self.id
    }

    fn instance(&self) -> &Instance {
        &self.model().instances[&self.id]
    }

    fn model(&self) -> &SystemModel {
        let actual = &self.snapshot.environment.model;
        if actual.instances.contains_key(self.id()) { actual } else { self.snapshot.planned() }
    }

    /// Returns the published data, or the future data of an instance that is only planned.
    pub fn data(&self, with_instances: bool) -> Result<Value> {
        let environment = &self.snapshot.environment;
        let data_in = |model: &SystemModel| {
            let mut data =
                emit::instance_data(model, &environment.name, model.instances.get(self.id())?)?;
            if with_instances {
                data["instances"] = emit::all_instances(model);
            }
            Some(data)
        };
        let planned = || {
            let pending = environment.fresh_pending()?;
            data_in(&environment.model.after(&pending.revision.target, &pending.plan))
        };
        let data = data_in(&environment.model).or_else(planned);
        let data = data.ok_or_else(|| QueryError::NoData { instance: self.name().into() })?;
        reveal_or_mask(self.vault.as_ref(), data)
    }

    pub fn classification(&self) -> Result<Classification> {
        let (data, method) = (self.data(false)?, &self.model().build_of(self.instance()).method);
        let own_class = matches!(method, Method::Agent { .. }).then_some("ancor");
        let classes = data["classes"].as_array().into_iter().flatten();
        let parameter = |key: &str| (format!("ancor_{key}"), data["ancor"][key].clone());
        let config = self
            .instance()
            .published
            .as_ref()
            .map(|it| &self.model().role_configs[&it.role_config]);
        Ok(Classification {
            environment: config.and_then(|it| it.code.puppet_environment.clone()),
            classes: classes.filter_map(Value::as_str).chain(own_class).map(String::from).collect(),
            parameters: ["environment", "role", "instance", "index", "site"].map(parameter).into(),
        })
    }

    pub fn value(&self, key: &str) -> Result<Value> {
        value_at(&self.data(key.starts_with("instances"))?, key).cloned()
    }
}

/// Looks up a key whose dots descend into mappings and lists, as in Hiera.
pub fn value_at<'a>(data: &'a Value, key: &str) -> Result<&'a Value> {
    let (mut found, path) = data.get(key).map_or((data, key), |value| (value, ""));
    let mut parts = path.split_terminator('.').peekable();
    while let Some(part) = parts.next() {
        // The name of an external member may itself contain dots.
        let mut name = part.to_owned();
        while found.get(&name).is_none() && found.is_object() && parts.peek().is_some() {
            name.extend([".", parts.next().unwrap_or_default()]);
        }
        let next = found.get(&name).or_else(|| found.get(part.parse::<usize>().ok()?));
        found = next.ok_or_else(|| {
            let keys = found.as_object().into_iter().flat_map(|it| it.keys());
            Error::not_found("key", key, suggest(part, keys.map(String::as_str)))
        })?;
    }
    Ok(found)
}
