//! Runs `check.sh` on an instance, and turns its result into a verdict and metrics.

use std::collections::BTreeMap;
use std::time::Duration;

use ancor_compiler::requirement::{Hook, Needs};
use ancor_sites::transport::capture;
use serde_json::Value;

use super::error::{HookError, InstanceError};
use super::{Lifecycle, agent};
use crate::Result;
use crate::state::health::{Check, Exits, Verdict};
use crate::state::redactor::Redactor;

/// The number of metrics is limited because every sample is stored.
const MAX_METRICS: usize = 32;
const MAX_DETAIL_CHARS: usize = 200;

impl Lifecycle {
    /// Runs the ready check once. With `with_metrics`, a check that passes also collects metrics.
    pub async fn check(&self, timeout: Duration, with_metrics: bool, redactor: &Redactor) -> Check {
        let check = self.run_check(timeout, with_metrics, redactor).await;
        let instance = self.instance.placement.name.as_str();
        tracing::trace!(instance, verdict = ?check.verdict, "health check ended");
        check
    }

    async fn run_check(&self, timeout: Duration, with_metrics: bool, redactor: &Redactor) -> Check {
        let (agent, ready) = (self.agent(), self.ready_line().unwrap_or("true".into()));
        let metrics = self.build.options.metrics.as_deref().filter(|_| with_metrics);
        let metrics = metrics.map(|line| self.hook_line(Hook::Metrics, line));
        let metrics = metrics.as_deref();
        let timeouts = [Hook::Ready, Hook::Metrics].map(|it| self.build.timeout(it).min(timeout));
        let [first, second] = timeouts.map(|it| it.as_secs_f32().to_string());
        let mut arguments =
            vec!["sh", "-c", &agent::CHECK, "check", agent.model_state, &first, &ready];
        if with_metrics {
            arguments.extend([&second, metrics.unwrap_or_default()]);
        }
        let measures_container = self.build.options.measures_container;
        let mut command = agent.exec(&arguments);
        command.variables.extend(measures_container.then(|| ("ANCOR_MEASURES".into(), "1".into())));
        command.hook = Some(Hook::Ready.key());

        let time_limit = timeouts[0]
            + metrics.map_or(Duration::ZERO, |_| timeouts[1])
            + Duration::from_secs(if measures_container { 10 } else { 5 });
        let answer = tokio::time::timeout(time_limit, capture(&*self.transport, &command, &[]));
        let (status, output) = match answer.await {
            Ok(Ok(answer)) => answer,
            Ok(Err(ancor_sites::Error::Gone(why))) => return Check::new(Verdict::Gone, why),
            Ok(Err(error)) => return Check::new(Verdict::Unreachable, error),
            Err(_) => return Check::new(Verdict::Unreachable, InstanceError::NoAnswer(time_limit)),
        };
        let output = String::from_utf8_lossy(&output);
        let (exits, output) = split_exits(&output);
        let last_line = output.trim_end().lines().last();
        let with_last_line = |what: &str| {
            let Some(line) = last_line else { return what.to_string() };
            let line = redactor.text(line).trim().replace(char::is_control, " ");
            format!("{what}: {line:.MAX_DETAIL_CHARS$}")
        };
        let check = match status {
            0 if with_metrics => self.passed(output, redactor),
            0 => Check::new(Verdict::Healthy, ""),
            11 => Check::new(Verdict::Failing, with_last_line("`ready` failed")),
            12 => Check::new(Verdict::Failing, format!("`ready` took over {first}s")),
            13 => Check::new(
                Verdict::Exited,
                last_line.map_or(HookError::NotRunning.to_string(), Into::into),
            ),
            15 => Check::new(Verdict::Failing, last_line.unwrap_or_default()),
            _ => Check::new(Verdict::Unreachable, with_last_line("the check could not run")),
        };
        let reason = exits.iter().find(|it| !it.reason.is_empty() && matches!(status, 13 | 15));
        let detail = match reason {
            Some(it) => format!("{}; its last run {}", check.detail, it.reason),
            None => check.detail,
        };
        Check { exits, detail, ..check }
    }

    /// Returns how many times the agent has restarted the service.
    pub async fn restarts(&self) -> Result<u32> {
        let exits = self.transport.read("exits").await?.unwrap_or_default();
        let exits = String::from_utf8_lossy(&exits);
        Ok(exits.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0))
    }

    fn passed(&self, output: &str, redactor: &Redactor) -> Check {
        let (usage, printed) = output.split_once('\n').unwrap_or_default();
        let mut check = Check::new(Verdict::Healthy, "");
        check.metrics = percentages(usage, &self.build.needs);
        // Only the first JSON value is read, because the transport's own messages may follow it.
        let values = serde_json::Deserializer::from_str(printed);
        match values.into_iter::<BTreeMap<String, Value>>().next() {
            Some(Ok(object)) => {
                let numbers = object.into_iter().filter_map(|(key, it)| Some((key, it.as_f64()?)));
                let is_plain = |key: &str| {
                    key.len() <= 64 && !key.contains(char::is_control) && !redactor.finds(key)
                };
                let numbers = numbers.filter(|(key, value)| is_plain(key) && value.abs() < 1e100);
                check.metrics.extend(numbers.take(MAX_METRICS));
            }
            _ if self.build.options.metrics.is_some() => {
                check.detail = "`metrics` failed, or printed no JSON object".into()
            }
            _ => {}
        }
        check
    }
}

/// Parses the first line of a check's output, and returns the other lines too.
fn split_exits(output: &str) -> (Option<Exits>, &str) {
    let parse = || {
        let (line, rest) = output.strip_prefix("restarts ")?.split_once('\n')?;
        let mut words = line.splitn(3, ' ');
        let (restarts, has_crashed) = (words.next()?.parse().ok()?, words.next()? == "1");
        Some((Some(Exits { restarts, has_crashed, reason: words.next()?.into() }), rest))
    };
    parse().unwrap_or((None, output))
}

/// Returns CPU and memory use in percent of the machine or, on a shared machine, of `needs`.
fn percentages(usage: &str, needs: &Needs) -> BTreeMap<String, f64> {
    let numbers: Vec<_> = usage.split(' ').map(|it| it.parse::<f64>().ok()).collect();
    let [load, Some(mut cores), used, Some(mut memory), Some(is_shared)] = numbers[..] else {
        return BTreeMap::new();
    };
    if is_shared > 0.0 {
        cores = needs.cpu.unwrap_or(1).into();
        memory = needs.memory.map_or(memory, |it| it.0 as f64 / 1024.0);
    }
    let shares = [("cpu", load, cores), ("memory", used, memory)].into_iter();
    let shares = shares.filter_map(|(key, part, whole)| {
        Some((key.into(), (1000.0 * part? / whole).round() / 10.0))
    });
    shares.filter(|it: &(_, f64)| it.1.is_finite()).collect()
}
