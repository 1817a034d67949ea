//! The commands that only look.

use std::io::ErrorKind;

use ancor_conductor::query::{EnvironmentDetail, InstanceRow, RoleRow};
use ancor_conductor::state::endpoint::Endpoint;
use ancor_conductor::{Error, Result};
use ancor_sites::transport::Streams;
use tokio::io::{self, AsyncWriteExt};

use super::{Cli, Status};
use crate::arguments::DEFAULT_ENVIRONMENT;
use crate::output::{self, joined, or_dash, rows, say, word};

impl Cli {
    /// Before the first plan the default environment is simply empty, while another name that does
    /// not exist is more likely a typing mistake.
    pub async fn listed<T>(
        &self,
        list: impl AsyncFnOnce(&str) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        match list(&self.environment).await {
            Err(Error::NotFound { kind: "environment", .. })
                if self.environment == DEFAULT_ENVIRONMENT =>
            {
                Ok(Vec::new())
            }
            listed => listed,
        }
    }

    pub async fn list_environments(&self) -> Result<Status> {
        let header = ["NAME", "SITES", "STATE", "INSTANCES", "LOCKED", "PROTECTED"];
        rows(self.json, &self.backend.environments().await?, header, |it| {
            let site = joined(&it.sites);
            [
                it.slug.clone(),
                site,
                it.state.clone(),
                it.instances.to_string(),
                yes_no(it.locked),
                yes_no(it.protected),
            ]
        });
        Ok(0)
    }

    pub async fn show_environment(&self) -> Result<Status> {
        let shown = self.backend.environment(&self.environment).await?;
        if self.json {
            output::json(&shown);
            return Ok(0);
        }
        let EnvironmentDetail { summary, supervision, roles, endpoints, parameters, .. } = shown;
        let (site, revision) = (joined(&summary.sites), summary.revision);
        say(format_args!("Environment  {}\nSites        {site}", summary.slug));
        say(format_args!("State        {}\nRevision     {revision}", summary.state));
        say(format_args!("Supervisor   {}", super::supervision::describe(&supervision)));
        if let Some(at) = supervision.expires_at {
            say(format_args!("Expires      {at:.0}"));
        }
        if let Some(error) = summary.error {
            say(format_args!("Error        {error}"));
        }
        for (name, value) in parameters {
            say(format_args!("Parameter    {name} = {value}"));
        }
        say("");
        print_roles(false, &roles);
        print_endpoints(&endpoints);
        Ok(0)
    }

    pub async fn list_goals(&self) -> Result<Status> {
        let goals = self.listed(async |name| self.backend.goals(name).await).await?;
        rows(self.json, &goals, ["GOAL", "NAME", "ROLES"], |it| {
            [it.slug.clone(), it.name.clone(), joined(&it.roles)]
        });
        Ok(0)
    }

    pub async fn list_roles(&self) -> Result<Status> {
        print_roles(self.json, &self.listed(async |name| self.backend.roles(name).await).await?);
        Ok(0)
    }

    pub async fn list_instances(&self, role: Option<&str>) -> Result<Status> {
        let instances = self.listed(async |name| self.backend.instances(name, role).await).await?;
        let header = [
            "NAME", "ROLE", "INDEX", "VERSION", "SITE", "ADDRESS", "PUBLIC", "STAGE", "PLANNED",
            "HEALTH", "EXPORTS",
        ];
        rows(self.json, &instances, header, |InstanceRow { facts: it, public_ip }| {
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
                or_dash(*public_ip),
                word(it.stage),
                word(it.planned_stage),
                word(it.health),
                joined(exports),
            ]
        });
        Ok(0)
    }

    pub async fn list_tasks(&self) -> Result<Status> {
        let tasks = self.listed(async |name| self.backend.tasks(name).await).await?;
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
        let entries = self.backend.history(&self.environment).await?;
        let header = [
            "REVISION",
            "FINISHED",
            "PURPOSE",
            "SPEC",
            "ADDED",
            "RECONFIGURED",
            "REMOVED",
            "CAUSE",
        ];
        rows(self.json, &entries, header, |it| {
            [
                it.revision.to_string(),
                format!("{:.0}", it.finished_at),
                word(it.purpose),
                format!("{:.8}", it.spec),
                it.added.to_string(),
                it.reconfigured.to_string(),
                it.removed.to_string(),
                or_dash(it.cause.as_ref()),
            ]
        });
        Ok(0)
    }

    pub async fn drift(&self) -> Result<Status> {
        let found = self.backend.drift(&self.environment).await?;
        if found.is_empty() && !self.json {
            output::say("No drift.");
            return Ok(0);
        }
        rows(self.json, &found, ["SITE", "KIND", "SUBJECT", "DETAIL"], |it| {
            [it.site.to_string(), word(it.kind), it.subject.clone(), it.detail.clone()]
        });
        Ok(if found.is_empty() { 0 } else { 3 })
    }

    pub async fn hiera(&self, name: &str, key: Option<&str>, reveals: bool) -> Result<Status> {
        output::json(&self.backend.hiera(&self.environment, name, key, reveals).await?);
        Ok(0)
    }

    /// With a `host`, only its variables.
    pub async fn inventory(&self, host: Option<&str>, reveals: bool) -> Result<Status> {
        let all = self.backend.inventory(&self.environment, reveals).await?;
        let unknown = |name: &str| Error::NotFound {
            kind: "instance",
            name: name.into(),
            help: "`ancor inventory` lists them".into(),
        };
        let one = host.map(|name| all["_meta"]["hostvars"].get(name).ok_or_else(|| unknown(name)));
        output::json(one.transpose()?.unwrap_or(&all));
        Ok(0)
    }

    /// JSON is YAML too, and the only kind in which Ruby takes all text for text.
    pub async fn classify(&self, within: Option<&str>, certname: &str) -> Result<Status> {
        output::json(&self.backend.classify(within, certname).await?);
        Ok(0)
    }

    pub async fn doctor(&self) -> Result<Status> {
        let findings = self.backend.doctor().await?;
        rows(self.json, &findings, ["CHECK", "STATUS", "DETAIL"], |it| {
            [it.subject.clone(), it.status.clone(), it.detail.clone()]
        });
        Ok(findings.iter().any(|finding| finding.status == "error").into())
    }

    pub async fn logs(&self, name: &str, lines: Option<usize>, follow: bool) -> Result<Status> {
        attached(async |streams| {
            self.backend.logs(&self.environment, name, lines, follow, streams).await
        })
        .await
    }

    pub async fn exec(&self, name: &str, command: &[String]) -> Result<Status> {
        attached(async |streams| self.backend.exec(&self.environment, name, command, streams).await)
            .await
    }
}

/// Runs a command on an instance with this process's output, until it ends or Ctrl-C.
async fn attached(command: impl AsyncFnOnce(Streams) -> Result<Status>) -> Result<Status> {
    let (input, mut output, mut errors) = (&mut io::empty(), io::stdout(), io::stderr());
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
