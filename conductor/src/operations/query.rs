//! Reading an environment. None of this waits for a change that is running.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ancor_compiler::diagnostic::suggest;
use ancor_compiler::emit::{self, Picture};
use ancor_compiler::name::{ChannelName, InstanceId, RoleName, SiteName};
use ancor_compiler::requirement::{Data, Protocol};
use ancor_compiler::system::{Instance, Stage, SystemModel};
use ancor_compiler::target::{Ports, Target};
use serde::Serialize;
use serde_json::Value;

use super::{Conductor, find_instance};
use crate::environment::{Environment, Revision, TASK, Task, TaskState, decode};
use crate::{Error, Result, executor};

/// An environment with its pending plan taken into account, which is what the lists show.
pub struct Outlook {
    environment: Environment,
    /// Has the pending plan's instances too.
    model: SystemModel,
    locked: bool,
}

#[derive(Debug, Serialize)]
pub struct EnvironmentRow {
    pub id: String,
    pub slug: String,
    pub name: String,
    /// Where its roles run unless they name `sites`.
    pub site: Option<SiteName>,
    /// Where it has anything, or is about to.
    pub sites: BTreeSet<SiteName>,
    /// `empty`, `planned`, `changing`, `unfinished` or `deployed`.
    pub state: &'static str,
    /// Whether a change is running.
    pub locked: bool,
    pub protected: bool,
    pub revision: u64,
    pub instances: usize,
}

#[derive(Debug, Serialize)]
pub struct GoalRow {
    pub slug: String,
    pub name: String,
    pub description: Option<String>,
    pub roles: Vec<RoleName>,
}

#[derive(Debug, Serialize)]
pub struct RoleRow {
    pub slug: RoleName,
    pub name: String,
    pub description: Option<String>,
    pub min: u32,
    pub max: Option<u32>,
    pub count: usize,
    pub is_public: bool,
    pub implementation: String,
    pub version: Option<String>,
    pub sites: BTreeSet<SiteName>,
    pub imports: Vec<RoleName>,
    pub environment: String,
}

#[derive(Debug, Serialize)]
pub struct InstanceRow {
    pub id: InstanceId,
    pub name: String,
    pub role: RoleName,
    pub index: u32,
    pub site: SiteName,
    pub ip_address: Ipv4Addr,
    pub public_ip: Option<Ipv4Addr>,
    pub stage: Stage,
    pub planned_stage: Stage,
    /// Always `unknown`: nothing checks an instance between changes.
    pub health: &'static str,
    pub version: Option<String>,
    pub exports: BTreeMap<ChannelName, Ports>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Endpoint {
    pub role: RoleName,
    pub instance: String,
    pub channel: ChannelName,
    pub url: String,
}

/// What a picture shows.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Roles,
    Instances,
    Plan,
}

impl Conductor {
    pub async fn outlook(&self, name: &str) -> Result<Outlook> {
        let environment = self.environment(name).await?;
        let mut model = environment.model.clone();
        if let Some(pending) = environment.fresh_pending() {
            model.adopt(&pending.revision.target);
        }
        Ok(Outlook { locked: self.store.is_leased(name).await?, environment, model })
    }

    pub async fn environments(&self) -> Result<Vec<EnvironmentRow>> {
        let mut rows = Vec::new();
        for name in self.store.environments().await? {
            match self.outlook(&name).await {
                Err(Error::NotFound { .. }) => {}
                outlook => rows.push(outlook?.summary()),
            }
        }
        Ok(rows)
    }

    /// The steps of the pending plan, or else of the latest change.
    pub async fn tasks(&self, name: &str) -> Result<Vec<Task>> {
        let outlook = self.outlook(name).await?;
        if let Some(pending) =
            outlook.environment.fresh_pending().filter(|it| !it.plan.steps.is_empty())
        {
            return Ok(executor::tasks(&outlook.model, &pending.plan, pending.planned_at));
        }
        let records = self.store.read(name, &[TASK]).await?;
        let mut tasks = records.iter().map(decode).collect::<Result<Vec<Task>>>()?;
        for task in tasks.iter_mut().filter(|_| !outlook.locked) {
            if matches!(task.state, TaskState::Pending | TaskState::InProgress) {
                task.state = TaskState::Suspended;
            }
        }
        Ok(tasks)
    }
}

impl Outlook {
    fn revision(&self) -> Option<&Revision> {
        let pending = self.environment.fresh_pending().map(|pending| &pending.revision);
        pending.or(self.environment.latest())
    }

    fn target(&self) -> Option<&Target> {
        self.revision().map(|revision| &revision.target)
    }

    /// The values that its parameters have been given.
    pub fn parameters(&self) -> Data {
        self.revision()
            .and_then(|it| it.recipe.as_ref())
            .map(|it| it.values.clone())
            .unwrap_or_default()
    }

    /// Unless told what to draw, it draws the pending plan if there is one, and else the instances.
    pub fn picture(&self, subject: Option<Subject>) -> Result<Picture> {
        let refuse = |what| {
            Error::Refused(format!(
                "{what}. Run `ancor environment plan SPEC`, or name a spec to draw"
            ))
        };
        let target = self.target().ok_or_else(|| refuse("nothing is deployed or planned"))?;
        let pending = self.environment.fresh_pending().filter(|it| !it.plan.steps.is_empty());
        match (subject, pending) {
            (Some(Subject::Roles), _) => Ok(Picture::of_roles(target)),
            (None | Some(Subject::Plan), Some(pending)) => {
                Ok(Picture::of_plan(&self.model, &pending.plan))
            }
            (Some(Subject::Plan), None) => Err(refuse("no change is planned")),
            (None | Some(Subject::Instances), _) => Ok(Picture::of_instances(&self.model, target)),
        }
    }

    pub fn summary(&self) -> EnvironmentRow {
        let Environment { name, header, committed, active, .. } = &self.environment;
        let pending = self.environment.fresh_pending();
        let state = match (active, pending) {
            (Some(_), _) if self.locked => "changing",
            (Some(_), _) => "unfinished",
            (None, Some(pending)) if !pending.plan.steps.is_empty() => "planned",
            _ if committed.is_some() => "deployed",
            _ => "empty",
        };
        EnvironmentRow {
            id: header.id.clone(),
            slug: name.clone(),
            name: name.clone(),
            site: self.revision().and_then(|revision| revision.site.clone()),
            sites: self
                .target()
                .iter()
                .flat_map(|it| it.networks.keys())
                .chain(self.model.networks.keys())
                .cloned()
                .collect(),
            state,
            locked: self.locked,
            protected: header.protected,
            revision: header.revision,
            instances: self.model.instances.len(),
        }
    }

    pub fn goals(&self) -> Vec<GoalRow> {
        let goals = self.target().into_iter().flat_map(|target| &target.blueprint.goals);
        let rows = goals.map(|(slug, goal)| GoalRow {
            slug: slug.clone(),
            name: goal.label.name.clone().unwrap_or(slug.clone()),
            description: goal.label.description.clone(),
            roles: goal.roles.clone(),
        });
        rows.collect()
    }

    pub fn roles(&self) -> Vec<RoleRow> {
        let Some(target) = self.target() else { return Vec::new() };
        let rows = target.blueprint.roles.iter().map(|(slug, role)| RoleRow {
            slug: slug.clone(),
            name: role.label.name.clone().unwrap_or(slug.to_string()),
            description: role.label.description.clone(),
            min: role.min,
            max: role.max,
            count: target.instances_of(slug).len(),
            is_public: role.is_public,
            implementation: role.implementation.clone(),
            version: role.build.version.clone(),
            sites: role.sites.clone(),
            imports: role.wiring.imports.keys().cloned().collect(),
            environment: self.environment.name.clone(),
        });
        rows.collect()
    }

    /// By role and index.
    pub fn instances(&self, role: Option<&str>) -> Result<Vec<InstanceRow>> {
        let mut by_role = self.model.by_role();
        if let Some(role) = role {
            let roles = self.roles();
            by_role.retain(|name, _| name.as_str() == role);
            if by_role.is_empty() && !roles.iter().any(|it| it.slug.as_str() == role) {
                let help = suggest(role, roles.iter().map(|it| it.slug.as_str()));
                return Err(Error::NotFound { kind: "role", name: role.into(), help });
            }
        }
        Ok(by_role.into_values().flatten().map(|instance| self.row(instance)).collect())
    }

    fn row(&self, instance: &Instance) -> InstanceRow {
        let placement = instance.placement.clone();
        InstanceRow {
            id: placement.id,
            name: placement.name,
            role: placement.role,
            index: placement.index,
            site: placement.site,
            ip_address: placement.address,
            public_ip: placement
                .public_address
                .filter(|_| !instance.leaving || instance.exposure.is_some()),
            stage: instance.stage(),
            planned_stage: instance.planned_stage(),
            health: "unknown",
            version: self.model.build_of(instance).version.clone(),
            exports: placement.ports,
            error: instance.error.clone(),
        }
    }

    /// The public endpoints that lead somewhere now.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let mut endpoints = Vec::new();
        for instance in self.model.by_role().into_values().flatten() {
            let Some(exposure) = instance.exposure.as_ref().filter(|it| it.settled) else {
                continue;
            };
            endpoints.extend(instance.placement.ports.iter().map(|(channel, ports)| Endpoint {
                role: instance.placement.role.clone(),
                instance: instance.placement.name.clone(),
                channel: channel.clone(),
                url: url(exposure.value, channel, *ports),
            }));
        }
        endpoints
    }

    /// An instance's published data, or one key of it. For an instance that is only planned, it is
    /// the data that it will have. Dots in `key` lead into mappings and lists, as in Hiera.
    pub fn hiera(&self, certname: &str, key: Option<&str>) -> Result<Value> {
        let host = certname.split('.').next().unwrap_or(certname);
        let instance = find_instance(&self.model, host)?;
        let (name, actual) = (&self.environment.name, &self.environment.model);
        let id = &instance.placement.id;
        let lookup = |model: &SystemModel| emit::lookup_data(model, name, model.instances.get(id)?);
        let planned = || {
            let pending = self.environment.fresh_pending()?;
            lookup(&actual.after(&pending.revision.target, &pending.plan))
        };
        let unconfigured =
            || Error::Refused(format!("{host} has no data until its first configure"));
        let data = lookup(actual).or_else(planned).ok_or_else(unconfigured)?;

        let Some(key) = key else { return Ok(data) };
        let mut found = data.get(key).map_or((&data, key), |value| (value, ""));
        for part in found.1.split_terminator('.') {
            let within = found.0;
            let next = within.get(part).or_else(|| within.get(part.parse::<usize>().ok()?));
            found.0 = next.ok_or_else(|| {
                let keys = within.as_object().into_iter().flat_map(|it| it.keys());
                Error::NotFound {
                    kind: "key",
                    name: key.into(),
                    help: suggest(part, keys.map(String::as_str)),
                }
            })?;
        }
        Ok(found.0.clone())
    }
}

/// A spec does not say what a channel speaks, so the scheme is a guess from its name and port.
fn url(address: Ipv4Addr, channel: &ChannelName, ports: Ports) -> String {
    let Ports::Single { port, protocol: Protocol::Tcp } = ports else {
        return format!("{}://{address}:{ports}", ports.protocol());
    };
    match (channel.as_str().to_ascii_lowercase(), port) {
        (name, port) if name.contains("https") || port == 443 => {
            format!("https://{address}:{port}/")
        }
        (name, port) if name.contains("http") || name == "web" || port == 80 => {
            format!("http://{address}:{port}/")
        }
        _ => format!("tcp://{address}:{port}"),
    }
}
