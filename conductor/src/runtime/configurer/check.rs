//! The conductor's side of `check.sh`.

use std::collections::BTreeMap;
use std::time::Duration;

use ancor_compiler::requirement::{Hook, Needs};
use ancor_sites::transport::capture;
use serde_json::Value;

use super::{Lifecycle, seconds, sockets};
use crate::state::health::{Check, Verdict};
use crate::state::redactor::Redactor;

/// Every sample is stored.
const MAX_METRICS: usize = 32;
const MAX_DETAIL_CHARS: usize = 200;

impl Lifecycle {
    /// Runs the ready check once, and takes the instance's metrics if it passes.
    pub async fn check(&self, timeout: Duration, redactor: &Redactor) -> Check {
        self.run_check(timeout, true, redactor).await
    }

    /// Runs the ready check once.
    pub async fn check_health(&self, timeout: Duration, redactor: &Redactor) -> Check {
        self.run_check(timeout, false, redactor).await
    }

    async fn run_check(&self, timeout: Duration, with_metrics: bool, redactor: &Redactor) -> Check {
        let listening = sockets::all_listening(&self.instance.placement);
        let ready = self.hook(Hook::Ready).or(listening.as_deref()).unwrap_or("true");
        let metrics = self.build.options.metrics.as_deref().filter(|_| with_metrics);
        let timeouts = [Hook::Ready, Hook::Metrics].map(|it| self.build.timeout(it).min(timeout));
        let [first, second] = timeouts.map(|it| it.as_secs_f32().to_string());
        let script = include_str!("check.sh");
        let arguments =
            ["sh", "-c", script, "check", &first, ready, &second, metrics.unwrap_or_default()];
        let arguments = &arguments[..arguments.len() - if with_metrics { 0 } else { 2 }];
        let mut command = self.agent().command("exec", Duration::ZERO, arguments);
        command.hook = Some(Hook::Ready.key());

        let time_limit =
            timeouts[0] + metrics.map_or(Duration::ZERO, |_| timeouts[1]) + Duration::from_secs(5);
        let (status, output) = match tokio::time::timeout(
            time_limit,
            capture(&*self.transport, &command, &[]),
        )
        .await
        {
            Ok(Ok(answer)) => answer,
            Ok(Err(ancor_sites::Error::Gone(why))) => return Check::new(Verdict::Gone, why),
            Ok(Err(error)) => return Check::new(Verdict::Unreachable, error),
            Err(_) => {
                return Check::new(
                    Verdict::Unreachable,
                    format!("no answer within {}", seconds(time_limit)),
                );
            }
        };
        let output = String::from_utf8_lossy(&output);
        let quoting =
            |what: &str| match output.trim_end().lines().last().map(|it| redactor.text(it)) {
                Some(line) => {
                    let shown =
                        line.trim().chars().map(|it| if it.is_control() { ' ' } else { it });
                    format!("{what}: {}", shown.take(MAX_DETAIL_CHARS).collect::<String>())
                }
                None => what.into(),
            };
        match status {
            0 if with_metrics => self.passed(&output, redactor),
            0 => Check::new(Verdict::Healthy, ""),
            11 => Check::new(Verdict::Failing, quoting("`ready` failed")),
            12 => {
                Check::new(Verdict::Failing, format!("`ready` took over {}", seconds(timeouts[0])))
            }
            13 => Check::new(Verdict::Exited, "the `run` command has exited"),
            _ => Check::new(Verdict::Unreachable, quoting("the check could not run")),
        }
    }

    fn passed(&self, output: &str, redactor: &Redactor) -> Check {
        let (usage, printed) = output.split_once('\n').unwrap_or_default();
        let mut check = Check::new(Verdict::Healthy, "");
        check.metrics = percentages(usage, &self.build.needs);
        // What the transport has to say comes after it.
        let object = serde_json::Deserializer::from_str(printed)
            .into_iter::<BTreeMap<String, Value>>()
            .next();
        match object {
            Some(Ok(object)) => {
                let numbers = object.into_iter().filter_map(|(key, it)| Some((key, it.as_f64()?)));
                let is_plain = |key: &str| {
                    key.len() <= 64 && !key.contains(char::is_control) && !redactor.finds(key)
                };
                check.metrics.extend(
                    numbers.filter(|it| is_plain(&it.0) && it.1.abs() < 1e100).take(MAX_METRICS),
                );
            }
            _ if self.build.options.metrics.is_some() => {
                check.detail = "`metrics` failed, or printed no JSON object".into()
            }
            _ => {}
        }
        check
    }
}

/// Of its machine, or where it shares one, of what it `needs`.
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
