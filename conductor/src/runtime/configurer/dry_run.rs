//! Runs Puppet with `--noop`, or Ansible with `--check`, and reads what a real run would change.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::requirement::Hook;
use ancor_sites::transport::{capture, last_lines};
use regex_lite::Regex;
use serde_json::Value;

use super::error::HookError;
use super::exec::WITH_ENV;
use super::{Lifecycle, for_build};
use crate::Result;
use crate::state::Vault;

const VERB: &str = "noop";
const REFRESH: &str = "refresh";

static PUPPET_EVENT: LazyLock<Regex> = LazyLock::new(|| {
    let event = r"(?:/(\w+): current_value|: Would have triggered 'refresh')";
    Regex::new(&format!(r"^Notice: /Stage\[.*?/([A-Z]\w*\[[^\]]*\]){event}")).expect("valid")
});

/// What a run would change: the properties of each resource, or the kind of each Ansible task.
/// Values are left out, because they may be secrets.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct DryRun(pub BTreeMap<String, Vec<String>>);

impl DryRun {
    fn of_puppet(output: &str) -> Self {
        let mut found = Self::default();
        for event in output.lines().filter_map(|line| PUPPET_EVENT.captures(line)) {
            let (resource, property) = (&event[1], event.get(2).map(|it| it.as_str()));
            // Puppet also reports a refresh for each class and defined type around a change.
            if property.is_some()
                || resource.starts_with("Service[")
                || resource.starts_with("Exec[")
            {
                found
                    .0
                    .entry(resource.into())
                    .or_default()
                    .push(property.unwrap_or(REFRESH).into());
            }
        }
        found
    }

    fn of_ansible(output: &str) -> Self {
        let (mut found, mut current) = (Self::default(), None);
        for line in output.lines() {
            let heading = line.split_once(" [").zip(line.rfind(']'));
            match heading.map(|((kind, _), end)| (kind, line.get(kind.len() + 2..end))) {
                Some(("TASK", Some(name))) => current = Some((name, "task")),
                Some(("RUNNING HANDLER", Some(name))) => current = Some((name, "handler")),
                Some(("changed:", _)) => {
                    found.0.extend(current.map(|(name, kind)| (name.into(), vec![kind.into()])))
                }
                _ => {}
            }
        }
        found
    }

    /// Names a change that may interrupt the instance's service.
    pub fn interruption(&self, build: &Build) -> Option<&str> {
        let interrupts = |(name, changes): &(&String, &Vec<String>)| {
            let has = |change: &str| changes.iter().any(|it| it == change);
            let lower = name.to_lowercase();
            match name.split_once('[').map(|it| it.0).filter(|_| build.method.runs_puppet()) {
                Some("Service") => has(REFRESH) && !build.options.catalog.reloaded.contains(*name),
                Some("Package") => has("ensure"),
                Some("Exec") => {
                    lower.contains("restart")
                        || build.options.catalog.restarting_commands.contains(*name)
                }
                Some(_) => false,
                None => lower.contains("restart") || has("handler") && !lower.contains("reload"),
            }
        };
        self.0.iter().find(interrupts).map(|it| it.0.as_str())
    }
}

impl Lifecycle {
    /// Uses the code that [`Lifecycle::configure`] would use with the same arguments.
    pub(crate) async fn dry_run(
        &self,
        files: Option<&Bundle>,
        data: &Value,
        vault: &Vault,
    ) -> Result<DryRun> {
        let Some(line) = for_build(&self.build).dry_run_command(&self.build) else {
            return Ok(DryRun::default());
        };
        let archive = self.code_archive(files, data, vault).await?;
        let (code, input) =
            archive.as_ref().map_or(("installed", &[][..]), |it| ("newer", &it.bytes));
        let _slot = self.take_slot().await;
        let timeout = self.build.timeout(Hook::Configure);
        let seconds = timeout.as_secs_f32().to_string();
        let words =
            ["sh", "-c", WITH_ENV, "sh", "timeout", &seconds, "sh", "-c", &line, "sh", code];
        let (status, output) = capture(&*self.transport, &self.agent().exec(&words), input).await?;
        let text = String::from_utf8_lossy(&output);
        match status {
            0 if self.build.method.runs_puppet() => Ok(DryRun::of_puppet(&text)),
            0 => Ok(DryRun::of_ansible(&text)),
            124 => {
                Err(HookError::TimedOut { hook: VERB, timeout }.with_output(last_lines(&output)))
            }
            _ => Err(HookError::Failed { hook: VERB }.with_output(last_lines(&output))),
        }
    }
}
