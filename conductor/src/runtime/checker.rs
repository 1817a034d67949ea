//! Runs the health checks of a change: at planning time, before a step, and at the end.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ancor_compiler::name::InstanceId;
use ancor_compiler::system::{Instance, Phase, SystemModel};
use ancor_sites::provider::Providers;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::sync::Semaphore;

use super::configurer::Lifecycle;
use crate::state::health::{Check, Checks, Verdict};
use crate::state::redactor::Redactor;

/// How many checks in a row a running instance must fail to count as failed.
pub(crate) const TRIES: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The last try gives a slow `ready` hook this long, unless the hook's own timeout is shorter.
const LAST_TRY_TIMEOUT: Duration = Duration::from_secs(30);

const MAX_CONCURRENT: usize = 128;
/// Retries are less concurrent, so that the load of checking does not make them fail.
const MAX_CONCURRENT_RETRIES: usize = 16;

#[derive(Clone)]
pub(crate) struct Checker(Arc<Shared>);

struct Shared {
    providers: Providers,
    redactor: Redactor,
    timeout: Duration,
    first_tries: Semaphore,
    later_tries: Semaphore,
    /// The instances that this change has configured.
    configured: Mutex<HashSet<InstanceId>>,
}

impl Checker {
    pub fn new(providers: Providers, redactor: Redactor, timeout: Duration) -> Self {
        let first_tries = Semaphore::new(MAX_CONCURRENT);
        let later_tries = Semaphore::new(MAX_CONCURRENT_RETRIES);
        let configured = Mutex::default();
        Self(Arc::new(Shared {
            providers,
            redactor,
            timeout,
            first_tries,
            later_tries,
            configured,
        }))
    }

    /// From now on, the instance fails its checks if its service has exited since it was configured.
    /// The agent's restart would otherwise hide that new code or data crashes the service.
    pub fn note_configured(&self, id: &InstanceId) {
        self.configured().insert(id.clone());
    }

    fn configured(&self) -> MutexGuard<'_, HashSet<InstanceId>> {
        self.0.configured.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn check_all<'a>(
        &self,
        model: &SystemModel,
        instances: impl IntoIterator<Item = &'a Instance>,
        tries: u32,
    ) -> Checks {
        let checks = instances.into_iter().map(|it| {
            let id = it.placement.id.clone();
            self.check(model, it, tries).map(|check| (id, check))
        });
        join_all(checks.collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// Tries until the instance passes or is known to be dead, at most `tries` times. An instance
    /// that is already out of service gets one try.
    pub fn check(
        &self,
        model: &SystemModel,
        instance: &Instance,
        tries: u32,
    ) -> BoxFuture<'static, Check> {
        let placement = &instance.placement;
        let Some(provider) = self.0.providers.get(&placement.site) else {
            let why = format!("its site `{}` does not answer", placement.site);
            return std::future::ready(Check::new(Verdict::Unreachable, why)).boxed();
        };
        // ancor cannot log in to an immutable instance, so only its cloud can report a failure.
        if model.build_of(instance).method.is_immutable() {
            return std::future::ready(Check::new(Verdict::Healthy, "")).boxed();
        }
        let tries = if instance.phase == Phase::Ready { tries } else { 1 };
        let lifecycle = Lifecycle::new(&**provider, model, instance);
        let (shared, was_configured) = (self.0.clone(), self.configured().contains(&placement.id));
        async move {
            let (mut tried, mut unanswered) = (0, 0);
            loop {
                let slots = if tried == 0 { &shared.first_tries } else { &shared.later_tries };
                tried += 1;
                let is_last = tried > 1 && tried == tries;
                let timeout =
                    if is_last { shared.timeout.max(LAST_TRY_TIMEOUT) } else { shared.timeout };
                let slot = slots.acquire().await;
                let check = lifecycle.check(timeout, false, &shared.redactor).await;
                drop(slot);
                if let Some(exits) =
                    check.exits.as_ref().filter(|it| it.has_crashed && was_configured)
                {
                    return Check::new(
                        Verdict::Exited,
                        format!("the `run` command has exited: it {}", exits.reason),
                    );
                }
                // An unanswered check takes the whole timeout, so it is retried only once.
                unanswered += u32::from(check.verdict == Verdict::Unreachable);
                let is_certain = check.verdict == Verdict::Healthy || check.verdict.is_dead();
                if is_certain || tried >= tries || unanswered > 1 {
                    return check;
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
        .boxed()
    }
}
