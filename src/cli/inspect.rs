//! Read-only commands: listing goals, roles and tasks, looking up data, and `doctor`.

use ancor_conductor::query::RoleRow;
use ancor_conductor::state::endpoint::Endpoint;
use ancor_conductor::{Error, Result};

use super::output::{self, cells, print, rows};
use super::session::{Cli, Status};
use crate::api::operations::hiera::{
    self, Certname, Classify, KeyPath, LookUpData, LookUpKey, Lookup, ShowInventory,
};
use crate::api::operations::lists::{ListGoals, ListRoles, ListTasks};
use crate::api::operations::supervision::Doctor;
use crate::api::{Path, Query, Task, Within};
use crate::text::{joined, or_dash, time, word};

impl Cli {
    pub async fn list_goals(&self) -> Result<Status> {
        let goals = self.list::<ListGoals>(self.within()).await?;
        rows(self.json, &goals, ["GOAL", "NAME", "ROLES"], |it| {
            cells![it.slug, it.name, joined(&it.roles)]
        });
        Ok(0)
    }

    pub async fn list_roles(&self) -> Result<Status> {
        print_roles(self.json, &self.list::<ListRoles>(self.within()).await?);
        Ok(0)
    }

    pub async fn list_tasks(&self) -> Result<Status> {
        let tasks = self.list::<ListTasks>(self.within()).await?;
        let tasks: Vec<_> = tasks.into_iter().map(Task::into_task).collect();
        rows(self.json, &tasks, ["ID", "TYPE", "SUBJECT", "STATE", "UPDATED", "ERROR"], |it| {
            let (updated, error) = (time(it.updated_at), or_dash(it.error.as_ref()));
            cells![it.id, it.kind, it.subject(), word(it.state), updated, error]
        });
        Ok(0)
    }

    pub async fn hiera(&self, name: &str, key: Option<&str>, reveals: bool) -> Result<Status> {
        let (certname, environment) = (name.into(), Some(self.environment.clone()));
        let (planned, reveal) = (Some(true), Some(reveals));
        let lookup = Query(Lookup { environment, without: None, planned, reveal });
        output::json(&match key.map(Into::into) {
            Some(key) => self.call::<LookUpKey>((Path(KeyPath(certname, key)), lookup)).await?,
            None => self.call::<LookUpData>((Path(Certname(certname)), lookup)).await?.0,
        });
        Ok(0)
    }

    /// Prints the whole inventory, or only the variables of `host`.
    pub async fn inventory(&self, host: Option<&str>, reveal: bool) -> Result<Status> {
        let input = (self.slug(), Query(hiera::Reveal { reveal }));
        let all = self.call::<ShowInventory>(input).await?.0;
        let help = "`ancor inventory` lists them".into();
        let unknown = |name: &str| Error::NotFound { kind: "instance", name: name.into(), help };
        let one = host.map(|name| all["_meta"]["hostvars"].get(name).ok_or_else(|| unknown(name)));
        output::json(one.transpose()?.unwrap_or(&all));
        Ok(0)
    }

    /// Puppet expects YAML. JSON is valid YAML, in which Ruby never reads a string as another type.
    pub async fn classify(&self, within: Option<&str>, certname: &str) -> Result<Status> {
        let (certname, environment) = (certname.into(), within.map(Into::into));
        let input = (Path(Certname(certname)), Query(Within { environment }));
        output::json(&self.call::<Classify>(input).await?);
        Ok(0)
    }

    pub async fn doctor(&self) -> Result<Status> {
        let findings = self.call::<Doctor>(()).await?;
        rows(self.json, &findings, ["CHECK", "STATUS", "DETAIL"], |it| {
            cells![it.subject, it.status, it.detail]
        });
        Ok(findings.iter().any(|finding| finding.status == "error").into())
    }
}

pub fn print_roles(as_json: bool, roles: &[RoleRow]) {
    rows(as_json, roles, ["ROLE", "NAME", "COUNT", "MIN", "MAX", "PUBLIC", "IMPORTS"], |it| {
        let (max, public) = (or_dash(it.max), yes_no(it.is_public));
        cells![it.slug, it.name, it.count, it.min, max, public, joined(&it.imports)]
    });
}

pub fn print_endpoints(endpoints: &[Endpoint]) {
    if !endpoints.is_empty() {
        print("\nPublic endpoints:");
    }
    for Endpoint { instance, channel, url, .. } in endpoints {
        print(format_args!("  {instance}  {channel}  {url}"));
    }
}

pub fn yes_no(value: bool) -> String {
    if value { "yes" } else { "no" }.into()
}
