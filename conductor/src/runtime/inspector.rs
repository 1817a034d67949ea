//! Checks all of an environment's instances for the supervisor, and asks their sites about drift.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ancor_compiler::blueprint::Build;
use ancor_compiler::system::{Instance, Phase};
use ancor_sites::layout::{Drift, DriftKind};
use ancor_sites::provider::Providers;
use futures_util::{StreamExt, stream};

use super::checker::Checker;
use super::configurer::Lifecycle;
use super::sites::{connect_if_present, drift_at};
use crate::Result;
use crate::state::environment::Environment;
use crate::state::health::{Check, Checks, Verdict};
use crate::state::redactor::Redactor;
use crate::state::{Context, secrets};

const MAX_CONCURRENT: usize = 64;
const SITE_TIMEOUT: Duration = Duration::from_secs(60);

/// Keeps its connections to the sites from one round of checks to the next.
#[derive(Default)]
pub(crate) struct Inspector {
    /// The environment's id, revision and number of host keys. If any changes, the rest is reset.
    basis: (String, u64, usize),
    redactor: Option<Redactor>,
    providers: Providers,
    /// Whether drift decided a verdict in the last round. Only the site can revoke that verdict.
    has_drift_verdicts: bool,
}

pub(crate) struct Inspection {
    pub checks: Checks,
    /// `None` unless every site was asked and answered.
    pub drift: Option<Vec<Drift>>,
}

pub(crate) async fn build_checker(
    context: &Context,
    environment: &Environment,
    providers: &Providers,
) -> Checker {
    let redactor =
        secrets::build_redactor(context, environment).await.unwrap_or(Redactor::Everything);
    Checker::new(providers.clone(), redactor, context.config.supervisor.timeout)
}

/// Whether a health check of the instance is meaningful. While a change runs (`is_busy`), that is
/// true only of an instance that serves with confirmed data.
pub(crate) fn is_checkable(instance: &Instance, is_busy: bool) -> bool {
    match is_busy {
        _ if instance.placement.site.is_external() || instance.promoted_to.is_some() => false,
        true => instance.is_in_service() && instance.unconfirmed.is_empty(),
        false => (Phase::Configuring..Phase::Destroying).contains(&instance.phase),
    }
}

impl Inspector {
    /// The sites that the last inspection connected to, and that answered.
    pub fn providers(&self) -> &Providers {
        &self.providers
    }

    pub async fn inspect(
        &mut self,
        context: &Context,
        environment: &Environment,
        is_busy: bool,
        with_drift: bool,
    ) -> Inspection {
        let model = &environment.model;
        let basis =
            (environment.header.id.clone(), environment.header.revision, model.host_keys.len());
        if self.basis != basis {
            *self = Self { basis, ..Self::default() };
        }
        if self.redactor.is_none() {
            self.redactor = secrets::build_redactor(context, environment).await.ok();
        }
        let instances: Vec<_> =
            model.instances.values().filter(|it| is_checkable(it, is_busy)).collect();
        let sites = instances.iter().map(|it| &it.placement.site);
        let sites: BTreeSet<_> = sites.filter(|it| !self.providers.contains_key(*it)).collect();
        let mut site_errors = BTreeMap::new();
        for site in sites {
            match with_site_timeout(connect_if_present(context, environment, site)).await {
                Ok(provider) => drop(self.providers.insert(site.clone(), provider)),
                Err(why) => drop(site_errors.insert(site.clone(), why)),
            }
        }

        let (providers, timeout) = (&self.providers, context.config.supervisor.timeout);
        let redactor = self.redactor.as_ref().unwrap_or(&Redactor::Everything);
        let asked = instances.iter().map(async |it| {
            let (placement, build) = (&it.placement, model.build_of(it));
            let check = match providers.get(&placement.site) {
                None => Check::new(Verdict::Unreachable, &site_errors[&placement.site]),
                // ancor cannot log in to an immutable instance, so only its cloud can judge it.
                Some(_) if build.method.is_immutable() => Check::new(Verdict::Healthy, ""),
                Some(provider) => {
                    Lifecycle::new(&**provider, model, it).check(timeout, true, redactor).await
                }
            };
            (placement.id.clone(), check)
        });
        let mut checks: Checks =
            stream::iter(asked).buffer_unordered(MAX_CONCURRENT).collect().await;

        let is_unclear = |it: &Check| matches!(it.verdict, Verdict::Gone | Verdict::Unreachable);
        let mut drift = None;
        if !is_busy && (with_drift || self.has_drift_verdicts || checks.values().any(is_unclear)) {
            let mut found = Vec::new();
            for (site, provider) in &self.providers {
                match with_site_timeout(drift_at(environment, site, &**provider)).await {
                    Ok(more) => found.extend(more),
                    Err(why) => drop(site_errors.insert(site.clone(), why)),
                }
            }
            self.has_drift_verdicts = false;
            let can_power_on = |site| self.providers[site].can_power_on();
            for it in &instances {
                let Some(check) = checks.get_mut(&it.placement.id) else { continue };
                let (site, build) = (&it.placement.site, model.build_of(it));
                let from_site = match site_errors.get(site) {
                    Some(why) => (build.method.is_immutable() || check.verdict == Verdict::Gone)
                        .then(|| Check::new(Verdict::Unreachable, why)),
                    None => check_from_drift((it, build), check, &found, can_power_on(site)),
                };
                if let Some(from_site) = from_site {
                    *check = from_site;
                    self.has_drift_verdicts = true;
                }
            }
            drift = Some(found).filter(|_| site_errors.is_empty());
        }
        // The connection may be broken, so reconnect in the next round.
        for placement in instances.iter().map(|it| &it.placement) {
            if checks[&placement.id].verdict == Verdict::Unreachable {
                self.providers.remove(&placement.site);
            }
        }
        Inspection { checks, drift }
    }
}

/// Returns the verdict that the site's drift implies, if that overrides the instance's own check. A
/// machine that answered a check exists, whatever the site says. An immutable instance has no check
/// of its own. If it has stopped, it counts as gone, because it is recreated and not restarted.
pub(crate) fn check_from_drift(
    (instance, build): (&Instance, &Build),
    check: &Check,
    drift: &[Drift],
    can_power_on: bool,
) -> Option<Check> {
    let (placement, is_immutable) = (&instance.placement, build.method.is_immutable());
    let has_answered =
        !is_immutable && matches!(check.verdict, Verdict::Healthy | Verdict::Failing);
    drift.iter().find_map(|Drift { kind, subject, detail, .. }| match kind {
        DriftKind::Detached if placement.volumes.values().any(|it| it.id.as_str() == subject) => {
            Some(Check::new(Verdict::Gone, format!("its volume {subject} is no longer attached")))
        }
        _ if has_answered || *subject != placement.name => None,
        DriftKind::Stopped if can_power_on && !is_immutable => {
            Some(Check::new(Verdict::Stopped, detail))
        }
        DriftKind::Stopped | DriftKind::Missing => Some(Check::new(Verdict::Gone, detail)),
        DriftKind::Transient if is_immutable => Some(Check::new(Verdict::Unreachable, detail)),
        _ => None,
    })
}

pub(crate) async fn with_site_timeout<T>(
    work: impl Future<Output = Result<T>>,
) -> Result<T, String> {
    match tokio::time::timeout(SITE_TIMEOUT, work).await {
        Ok(outcome) => outcome.map_err(|error| error.in_one_line()),
        Err(_) => Err("its site does not answer".into()),
    }
}
