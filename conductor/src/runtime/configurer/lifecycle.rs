//! Runs an instance's hooks, or their defaults. Every method is safe to repeat.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::blueprint::{Build, RoleConfig};
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit::{Endpoints, TLS_FILES, json_file, render_env};
use ancor_compiler::plan::Reason;
use ancor_compiler::requirement::{Data, Hook, Method};
use ancor_compiler::secret;
use ancor_compiler::system::{Instance, Phase, SystemModel};
use ancor_compiler::yaml::number;
use ancor_sites::isolation;
use ancor_sites::provider::Provider;
use ancor_sites::transport::{Command, Transport, capture, last_lines, quoted};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::SemaphorePermit;
use tokio::time::Instant;

use super::agent::{self, Agent, Status};
use super::error::{HookError, InstanceError};
use super::{CertificateTerms, SLOTS, code, container, for_build, http, image, sockets};
use crate::state::vault::Vault;
use crate::{Error, Result};

/// Outputs are limited because they are sent to every importer and stored with the instance.
const MAX_OUTPUTS_BYTES: usize = 64 << 10;

const MAX_FACTS_BYTES: usize = 256 << 10;

/// A request to a starting service can hang forever although the next request would be answered, so
/// the first try of a check is cut short. Later tries get longer, in case the check is just slow.
const FIRST_TRY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Lifecycle {
    pub transport: Box<dyn Transport>,
    pub instance: Instance,
    pub build: Arc<Build>,
    /// The role configuration of the instance's published data.
    pub role_config: Arc<RoleConfig>,
    pub reason: Reason,
    /// What the published data lets the instance connect to. Only `configure` needs this.
    pub endpoints: Endpoints,
    /// Only `configure` needs this too, and only if the role has certificates.
    pub certificate: CertificateTerms,
}

impl Lifecycle {
    pub fn new(provider: &dyn Provider, model: &SystemModel, instance: &Instance) -> Self {
        let transport = provider.transport(&instance.placement);
        let build = model.build_of(instance).clone();
        let role_config =
            instance.published.as_ref().map(|it| model.role_configs[&it.role_config].clone());
        let role_config = role_config.unwrap_or_default();
        let (instance, endpoints) = (instance.clone(), Endpoints::new());
        let (reason, certificate) = (Reason::Change, CertificateTerms::default());
        Self { transport, instance, build, role_config, reason, endpoints, certificate }
    }

    /// Copies the implementation's files to a new instance, and the agent to a new machine.
    pub async fn install(&self, files: Option<&Bundle>) -> Result<()> {
        let installed = files.map(|it| for_build(&self.build).installed_files(&self.build, it));
        let mut installed = installed.unwrap_or_default();
        if self.instance.placement.promoted_from.is_none() {
            installed.overlay(agent::installed_files());
        }
        Ok(self.transport.upload(&installed).await?)
    }

    /// Replaces an outdated agent. The service keeps running.
    pub async fn upgrade_agent(&self) -> Result<()> {
        self.agent().upgrade().await
    }

    /// Starts the keeper and the log writer of a service that must be running, if they are missing.
    pub async fn revive(&self) -> Result<()> {
        self.agent().call("revive", self.build.timeout(Hook::Run), "").await?.into_result()
    }

    /// Applies the data of the instance's published generation, and reloads a running service.
    /// Without `files`, an instance keeps the Puppet or Ansible code that it has.
    pub async fn configure(
        &self,
        files: Option<&Bundle>,
        data: &Value,
        vault: &Vault,
    ) -> Result<()> {
        let service = &self.role_config.service;
        let data = &vault.reveal(data.clone())?;
        let literals = vault.open_all(service.env.literals_as_json())?;
        let (agent, configurer) = (self.agent(), for_build(&self.build));
        let (name, none) = (&self.instance.placement.name, &Bundle::default());
        let mut incoming = configurer.data_files(&self.build, files.unwrap_or(none), name, data)?;
        incoming.overlay(
            self.code_archive(files, data, vault)
                .await?
                .map(|it| (code::ARCHIVE, it))
                .into_iter()
                .collect(),
        );
        let private = secret::are_revealed(data);
        incoming.insert("data.json", File { private, ..json_file(data) });
        let (placement, container) = (&self.instance.placement, self.build.method.container());
        let values = render_env(&service.env, &literals, data)?;
        match container {
            Some(container) => incoming.overlay(self.container_files(container, &values).await?),
            None => incoming.insert("env", agent::env_file(placement, service, &values)),
        }
        if placement.shares_host {
            let rules = isolation::outgoing_rules(placement, container.is_some(), &self.endpoints);
            incoming.insert("outgoing", File::new(rules));
        }
        if let Some(tls) = &self.role_config.tls {
            incoming.overlay(self.certificate_files(tls, vault).await?);
        }
        incoming.insert("service", agent.service_file.clone());
        self.transport.upload(&incoming.inside(&format!("incoming/{}", agent.generation))).await?;

        let slot = self.take_slot().await;
        let line = configurer.command(&self.build).unwrap_or_default();
        agent.call("configure", self.build.timeout(Hook::Configure), &line).await?.into_result()?;
        drop(slot);

        // Without `run`, an earlier configure started the service, and nothing here has stopped it.
        let is_up = self.instance.phase == Phase::Ready
            || self.instance.placement.promoted_from.is_some()
            || (self.instance.failure.is_some() && self.instance.applied.is_some())
            || (!self.build.has_kept_service() && agent.generation > 1);
        let Some(line) = self.hook(Hook::Reload).filter(|_| is_up) else { return Ok(()) };
        match self.call(Hook::Reload, &line).await? {
            // A service that has died reads the new data when it starts.
            reply if reply.status == Status::NotRunning => self.start().await,
            reply => reply.into_result(),
        }
    }

    pub(super) async fn take_slot(&self) -> Option<SemaphorePermit<'static>> {
        let needs_slot = self.build.method.manages_machine() && self.transport.shares_cores();
        if needs_slot { SLOTS.acquire().await.ok() } else { None }
    }

    /// Returns the facts that the last `puppet apply` saved, as JSON.
    pub async fn facts(&self) -> Option<String> {
        matches!(self.build.method, Method::Puppet { .. }).then_some(())?;
        let path = format!("{}/facts.json", self.transport.root());
        let read = Command::new(&["head", "-c", &MAX_FACTS_BYTES.to_string(), &path]);
        String::from_utf8(capture(&*self.transport, &read, &[]).await.ok()?.1).ok()
    }

    /// Runs `before_rollout`. The instance records a success too, in case ancor dies first.
    pub async fn migrate(&self) -> Result<()> {
        let Some(line) = self.hook(Hook::BeforeRollout) else { return Ok(()) };
        // On a shared host, a hook may write only in its working folder.
        let mark = if self.instance.placement.shares_host { "work/.migrated" } else { "migrated" };
        let word = quoted(&line);
        let once = format!(
            r#"mark=${{ANCOR_DATA%/*}}/{mark}; [ -e "$mark" ] || {{ sh -c {word} && : >"$mark"; }}"#
        );
        self.call(Hook::BeforeRollout, &once).await?.into_result()
    }

    /// Starts `run`. The agent keeps the service running once it has passed a ready check.
    pub async fn start(&self) -> Result<()> {
        self.agent().call("start", self.build.timeout(Hook::Run), "").await?.into_result()
    }

    /// Repeats the ready check until it passes, `run` exits, or the time is up. It must then keep
    /// passing for `watch`.
    pub async fn await_ready(&self, watch: Duration) -> Result<()> {
        let ready = self.ready_line();
        let line = match (ready.as_deref(), self.build.has_kept_service()) {
            (Some(line), _) => line,
            (None, false) => "",
            (None, true) => {
                // The only test is whether `run` is alive, so give a broken command time to exit.
                tokio::time::sleep(Duration::from_millis(500)).await;
                ""
            }
        };
        let (agent, timeout, mut began) =
            (self.agent(), self.build.timeout(Hook::Ready), Instant::now());
        // The first try that hangs is not counted in the timeout, as the hook may only be slow.
        let (mut printed, mut short_try) = (String::new(), Some(FIRST_TRY_TIMEOUT));
        loop {
            let left = timeout.saturating_sub(began.elapsed()).max(timeout / 10);
            let limit = short_try.map_or(left, |it| it.min(left));
            let reply = agent.call("ready", limit, line).await?;
            if reply.status == Status::TimedOut && short_try.take().is_some() {
                began += limit;
            }
            if matches!(reply.status, Status::Done | Status::NotRunning) {
                reply.into_result()?;
                return self.watch(line, watch).await;
            }
            // The last try may be cut short before it prints anything.
            if !reply.output.is_empty() {
                printed = reply.output;
            }
            if began.elapsed() >= timeout {
                let output = last_lines((self.last_printed(10).await? + &printed).as_bytes());
                return Err(HookError::NotReady(timeout).with_output(output));
            }
            let pause =
                (began.elapsed() / 8).clamp(Duration::from_millis(20), Duration::from_secs(1));
            tokio::time::sleep(pause).await;
        }
    }

    /// Returns the command of the ready check, unless there is nothing to check.
    pub(super) fn ready_line(&self) -> Option<String> {
        let placement = &self.instance.placement;
        if let Some(container) = self.build.method.container().filter(|it| !it.is_for_job) {
            let default = || image::ready_line(placement, &self.build, container);
            return Some(self.hook(Hook::Ready).unwrap_or_else(default));
        }
        let http =
            self.build.http_check.as_ref().map(|it| http::request(placement, &self.build, it));
        http.or(self.hook(Hook::Ready)).or_else(|| sockets::all_listening(placement))
    }

    async fn watch(&self, line: &str, watch: Duration) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < watch {
            tokio::time::sleep((watch / 10).min(Duration::from_secs(1))).await;
            let reply = self.call_and_retry_timeout(Hook::Ready, line).await?;
            if let Err(Error::Hook { what: cause, output }) = reply.into_result() {
                let after = began.elapsed();
                return Err(HookError::DuringWatch { cause, after }.with_output(output));
            }
        }
        Ok(())
    }

    /// Returns the outputs that `configure` wrote for importers.
    pub async fn outputs(&self) -> Result<Data> {
        if self.instance.placement.ports.is_empty() {
            return Ok(Data::new());
        }
        let path = format!("{}/outputs.json", self.transport.root());
        let most = (MAX_OUTPUTS_BYTES + 1).to_string();
        let read =
            Command::new(&["sh", "-c", r#"[ ! -e "$0" ] || head -c "$1" "$0""#, &path, &most]);
        let (_, text) = capture(&*self.transport, &read, &[]).await?;
        let has_reserved_key = |outputs: &Data| {
            outputs.contains_key(secret::KEY)
                || outputs.values().any(|it| !secret::references(it).is_empty())
        };
        let error = match serde_json::from_slice::<Data>(&text) {
            _ if text.trim_ascii().is_empty() => return Ok(Data::new()),
            _ if text.len() > MAX_OUTPUTS_BYTES => InstanceError::OutputsTooLarge,
            Ok(_) if serde_json::from_slice(&text).is_ok_and(loses_digits) => {
                InstanceError::OutputLosesDigits
            }
            Ok(outputs) if has_reserved_key(&outputs) => InstanceError::OutputKeyReserved,
            Ok(outputs) => return Ok(outputs),
            Err(it) => InstanceError::OutputsNotJson { line: it.line(), column: it.column() },
        };
        Err(error.into())
    }

    pub async fn drain(&self) -> Result<()> {
        let default = match self.build.method.container().filter(|it| !it.is_for_job) {
            Some(_) => Some(container::call("idle")),
            None => sockets::await_closed(&self.instance.placement),
        };
        let line = self.hook(Hook::Drain).or(default).unwrap_or_default();
        let reply = self.call(Hook::Drain, &line).await?;
        match reply.status {
            Status::NotRunning => Ok(()),
            // Idle connections can stay open for ever.
            Status::TimedOut if self.hook(Hook::Drain).is_none() => Ok(()),
            _ => reply.into_result(),
        }
    }

    pub async fn terminate(&self) -> Result<()> {
        let Some(line) = self.hook(Hook::Terminate) else { return Ok(()) };
        self.call(Hook::Terminate, &line).await?.into_result()
    }

    /// Ends all processes that `run` or a hook has started, with SIGTERM and then SIGKILL.
    pub async fn stop(&self) -> Result<()> {
        self.call(Hook::Stop, "").await?.into_result()
    }

    /// Runs a hook that must exist, and returns the end of its output.
    pub(super) async fn run_hook(&self, hook: Hook) -> Result<String> {
        let lacking = || Error::Refused(HookError::Missing { hook: hook.key() }.into());
        let line = self.hook(hook).ok_or_else(lacking)?;
        let reply = match hook {
            Hook::Position => self.call_and_retry_timeout(hook, &line).await?,
            _ => self.call(hook, &line).await?,
        };
        let output = reply.output.clone();
        reply.into_result().map(|()| output)
    }

    /// Returns the line that runs one of the spec's hooks.
    pub(super) fn hook(&self, hook: Hook) -> Option<String> {
        self.build.hooks.get(&hook).map(|line| self.hook_line(hook, line))
    }

    pub(super) fn hook_line(&self, hook: Hook, line: &str) -> String {
        match self.build.method.container() {
            Some(_) => container::hook_line(hook, line),
            None => line.into(),
        }
    }

    pub(super) async fn call(&self, hook: Hook, line: &str) -> Result<agent::Reply> {
        self.agent().call(hook.key(), self.build.timeout(hook), line).await
    }

    /// For a hook that changes nothing. If a short first try hangs, a second gets the full timeout.
    async fn call_and_retry_timeout(&self, hook: Hook, line: &str) -> Result<agent::Reply> {
        let limit = FIRST_TRY_TIMEOUT.min(self.build.timeout(hook));
        match self.agent().call(hook.key(), limit, line).await? {
            reply if reply.status == Status::TimedOut => self.call(hook, line).await,
            reply => Ok(reply),
        }
    }

    pub(super) fn agent(&self) -> Agent<'_> {
        let (placement, root) = (&self.instance.placement, self.transport.root());
        let fixed = [
            ("ANCOR_INSTANCE", placement.name.clone()),
            ("ANCOR_ROLE", placement.role.to_string()),
            ("ANCOR_IP", placement.address.to_string()),
            ("ANCOR_INDEX", placement.index.to_string()),
            ("ANCOR_REASON", self.reason.word().into()),
            ("ANCOR_DATA", format!("{root}/data.json")),
            ("ANCOR_OUTPUTS", format!("{root}/outputs.json")),
            ("ANCOR_HAS_RUN", if self.build.has_kept_service() { "1" } else { "" }.into()),
        ];
        let mut variables = Vec::from(fixed.map(|(name, value)| (name.into(), value)));
        for (channel, ports) in &placement.ports {
            variables.push((channel.port_variable(), ports.first().to_string()));
        }
        for (key, it) in &placement.volumes {
            variables.push((format!("ANCOR_VOLUME_{}", key.to_ascii_uppercase()), it.path.clone()));
        }
        if self.role_config.tls.is_some() {
            // These are paths on the machine. A container has variables of its own.
            let folder = self.certificate_folder().0;
            variables.extend(
                TLS_FILES.map(|(_, name, file)| (name.into(), format!("{root}/{folder}/{file}"))),
            );
        }
        let generation = self.instance.published.as_ref().map_or(0, |it| it.generation);
        let passed_variables = &self.build.options.pass_env;
        let configure = for_build(&self.build).command(&self.build).unwrap_or_default();
        let service_file =
            agent::service_file(placement, &self.build, &self.role_config.service, &configure);
        let model_state = if self.instance.is_in_service() { "serving" } else { "" };
        Agent {
            transport: &*self.transport,
            passed_variables,
            generation,
            variables,
            service_file,
            model_state,
        }
    }
}

fn loses_digits(json: &RawValue) -> bool {
    let text = json.get();
    if let Ok(items) = serde_json::from_str::<Vec<_>>(text) {
        items.into_iter().any(loses_digits)
    } else if let Ok(entries) = serde_json::from_str::<BTreeMap<String, _>>(text) {
        entries.into_values().any(loses_digits)
    } else {
        serde_json::from_str(text).is_ok_and(|it| !number::keeps_digits(text, &it))
    }
}
