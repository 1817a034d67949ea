//! The commands that only look.

use std::io::ErrorKind;

use ancor_conductor::operations::{Endpoint, Outlook, RoleRow};
use ancor_conductor::transport::Streams;
use ancor_conductor::{Error, Result};
use serde_json::json;
use tokio::io::{self, AsyncRead, AsyncWriteExt};

use super::{Context, Status};
use crate::output::{self, joined, or_dash, rows, say, word};

impl Context {
    /// Before the first plan the default environment is simply empty, while another name that does
    /// not exist is more likely a typing mistake.
    async fn listed<T>(&self, list: impl AsyncFnOnce(&str) -> Result<Vec<T>>) -> Result<Vec<T>> {
        match list(&self.environment).await {
            Err(Error::NotFound { kind: "environment", .. })
                if self.environment == "production" =>
            {
                Ok(Vec::new())
            }
            listed => listed,
        }
    }

    async fn outlook(&self) -> Result<Outlook> {
        self.conductor.outlook(&self.environment).await
    }

    pub async fn list_environments(&self) -> Result<Status> {
        let header = ["NAME", "SITES", "STATE", "INSTANCES", "LOCKED", "PROTECTED"];
        rows(self.json, &self.conductor.environments().await?, header, |it| {
            let site = joined(&it.sites);
            [
                it.slug.clone(),
                site,
                it.state.into(),
                it.instances.to_string(),
                yes_no(it.locked),
                yes_no(it.protected),
            ]
        });
        Ok(0)
    }

    pub async fn show_environment(&self) -> Result<Status> {
        let outlook = self.outlook().await?;
        let (summary, roles, endpoints) = (outlook.summary(), outlook.roles(), outlook.endpoints());
        if self.json {
            let mut shown = json!(summary);
            shown["goals"] = json!(outlook.goals());
            shown["roles"] = json!(roles);
            shown["endpoints"] = json!(endpoints);
            shown["parameters"] = json!(outlook.parameters());
            output::json(&shown);
            return Ok(0);
        }
        let (site, revision) = (joined(&summary.sites), summary.revision);
        say(format_args!("Environment  {}\nSites        {site}", summary.slug));
        say(format_args!("State        {}\nRevision     {revision}", summary.state));
        for (name, value) in outlook.parameters() {
            say(format_args!("Parameter    {name} = {value}"));
        }
        say("");
        print_roles(false, &roles);
        print_endpoints(&endpoints);
        Ok(0)
    }

    pub async fn list_goals(&self) -> Result<Status> {
        let goals = self.listed(async |_| Ok(self.outlook().await?.goals())).await?;
        rows(self.json, &goals, ["GOAL", "NAME", "ROLES"], |it| {
            [it.slug.clone(), it.name.clone(), joined(&it.roles)]
        });
        Ok(0)
    }

    pub async fn list_roles(&self) -> Result<Status> {
        print_roles(self.json, &self.listed(async |_| Ok(self.outlook().await?.roles())).await?);
        Ok(0)
    }

    pub async fn list_instances(&self, role: Option<&str>) -> Result<Status> {
        let instances = self.listed(async |_| self.outlook().await?.instances(role)).await?;
        let header = [
            "NAME", "ROLE", "INDEX", "VERSION", "SITE", "ADDRESS", "PUBLIC", "STAGE", "PLANNED",
            "EXPORTS",
        ];
        rows(self.json, &instances, header, |it| {
            let exports = it
                .exports
                .iter()
                .map(|(name, ports)| format!("{name}={ports}/{}", ports.protocol()));
            [
                it.name.clone(),
                it.role.to_string(),
                it.index.to_string(),
                or_dash(it.version.as_ref()),
                it.site.to_string(),
                it.ip_address.to_string(),
                or_dash(it.public_ip),
                word(it.stage),
                word(it.planned_stage),
                joined(exports),
            ]
        });
        Ok(0)
    }

    pub async fn list_tasks(&self) -> Result<Status> {
        let tasks = self.listed(async |name| self.conductor.tasks(name).await).await?;
        rows(self.json, &tasks, ["ID", "TYPE", "SUBJECT", "STATE", "UPDATED", "ERROR"], |it| {
            let (updated, error) = (format!("{:.0}", it.updated_at), or_dash(it.error.as_ref()));
            [
                it.id.to_string(),
                it.kind.clone(),
                it.subject().into(),
                word(it.state),
                updated,
                error,
            ]
        });
        Ok(0)
    }

    pub async fn history(&self) -> Result<Status> {
        let entries = self.conductor.history(&self.environment).await?;
        let header =
            ["REVISION", "FINISHED", "PURPOSE", "SPEC", "ADDED", "RECONFIGURED", "REMOVED"];
        rows(self.json, &entries, header, |it| {
            [
                it.revision.to_string(),
                format!("{:.0}", it.finished_at),
                word(it.purpose),
                format!("{:.8}", it.spec),
                it.added.to_string(),
                it.reconfigured.to_string(),
                it.removed.to_string(),
            ]
        });
        Ok(0)
    }

    pub async fn hiera(&self, name: &str, key: Option<&str>) -> Result<Status> {
        output::json(&self.outlook().await?.hiera(name, key)?);
        Ok(0)
    }

    pub async fn doctor(&self) -> Result<Status> {
        let findings = self.conductor.doctor().await?;
        rows(self.json, &findings, ["CHECK", "STATUS", "DETAIL"], |it| {
            [it.subject.clone(), it.status.into(), it.detail.clone()]
        });
        Ok(findings.iter().any(|finding| finding.status == "error").into())
    }

    pub async fn logs(&self, name: &str, lines: Option<usize>, follow: bool) -> Result<Status> {
        attached(&mut io::empty(), async |streams| {
            self.conductor.logs(&self.environment, name, lines, follow, streams).await
        })
        .await
    }

    pub async fn exec(&self, name: &str, command: &[String]) -> Result<Status> {
        let command: Vec<_> = command.iter().map(String::as_str).collect();
        attached(&mut io::stdin(), async |streams| {
            self.conductor.exec(&self.environment, name, &command, streams).await
        })
        .await
    }
}

/// Runs a command on an instance with this process's output, until it ends or Ctrl-C.
async fn attached(
    input: &mut (dyn AsyncRead + Send + Unpin),
    command: impl AsyncFnOnce(Streams) -> Result<Status>,
) -> Result<Status> {
    let (mut output, mut errors) = (io::stdout(), io::stderr());
    let outcome = tokio::select! {
        outcome = command(Streams { input, output: &mut output, errors: &mut errors }) => outcome,
        _ = tokio::signal::ctrl_c() => Ok(130),
    };
    let _ = tokio::join!(output.flush(), errors.flush());
    match outcome {
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => Ok(0),
        outcome => outcome,
    }
}

fn print_roles(as_json: bool, roles: &[RoleRow]) {
    rows(as_json, roles, ["ROLE", "NAME", "COUNT", "MIN", "MAX", "PUBLIC", "IMPORTS"], |it| {
        [
            it.slug.to_string(),
            it.name.clone(),
            it.count.to_string(),
            it.min.to_string(),
            or_dash(it.max),
            yes_no(it.is_public),
            joined(&it.imports),
        ]
    });
}

pub fn print_endpoints(endpoints: &[Endpoint]) {
    if !endpoints.is_empty() {
        say("\nPublic endpoints:");
    }
    for Endpoint { instance, channel, url, .. } in endpoints {
        say(format_args!("  {instance}  {channel}  {url}"));
    }
}

fn yes_no(value: bool) -> String {
    if value { "yes" } else { "no" }.into()
}
