//! Waits until an external member has stopped using the members that its new data omits, or has
//! the secrets of a rotation's phase.
//!
//! ancor runs nothing on such a host, so the host's next Puppet report is its confirmation.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::name::{Digest, InstanceId, RoleName};
use ancor_compiler::plan::{StepId, Waivers};
use ancor_compiler::system::{Config, Instance, SystemModel};
use ancor_compiler::yaml::duration;
use ancor_store::Store;
use jiff::Timestamp;

use super::{StepError, VerifiedPlan};
use crate::Result;
use crate::state::notes::{AWAITED_REPORT, AwaitedReport, REPORT, Report};
use crate::state::{Environment, Notes};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct ReportWait {
    store: Arc<dyn Store>,
    environment: String,
    host: InstanceId,
    removal: Digest,
    timeout: Duration,
    /// The roles that lose a member, unless their downtime is waived.
    unwaived: BTreeSet<String>,
}

impl ReportWait {
    /// Returns `None` if the host loses no member that works. It learns of new members in its own
    /// time, and a failed or demoted member serves nobody anyway.
    pub fn of(store: &Arc<dyn Store>, environment: &Environment, host: &Instance) -> Option<Self> {
        let model = &environment.model;
        let kept = members(model, host.published.as_ref()?);
        let used: BTreeSet<_> = host.configs_in_use().flat_map(|it| members(model, it)).collect();
        let removed = used.difference(&kept).filter_map(|id| model.instances.get(id));
        let removed = removed.filter(|it| it.is_in_service() && it.failure.is_none());
        let removed: Vec<_> = removed.filter(|it| !it.placement.site.is_external()).collect();
        let rotating = rotating_exporters(environment, host);
        if removed.is_empty() && rotating.is_empty() || host.leaving || !host.has_served {
            return None;
        }
        let waivers =
            environment.active.as_ref().map_or(Waivers::default(), |it| it.waivers.clone());
        let roles = removed.iter().map(|it| &it.placement.role).chain(rotating);
        let unwaived = roles.filter(|it| !waivers.force && !waivers.allow_downtime(it));
        let ids = Vec::from_iter(removed.iter().map(|it| &it.placement.id));
        Some(Self {
            store: store.clone(),
            environment: environment.name.clone(),
            host: host.placement.id.clone(),
            removal: Digest::of(&(ids, host.applied.as_ref().map(|it| it.generation))),
            timeout: model.build_of(host).report_timeout(),
            unwaived: unwaived.map(ToString::to_string).collect(),
        })
    }

    pub async fn run(self) -> Result<()> {
        let notes = Notes::new(&*self.store, &self.environment);
        let earlier = notes.of_instance::<AwaitedReport>(AWAITED_REPORT, &self.host).await?;
        let earlier = earlier.filter(|it| it.removal == self.removal);
        let awaited =
            earlier.unwrap_or(AwaitedReport { removal: self.removal, since: Timestamp::now() });
        notes.set_for(AWAITED_REPORT, &self.host, &awaited).await?;
        let waited = Duration::try_from(awaited.since.duration_until(Timestamp::now()));
        let deadline =
            tokio::time::Instant::now() + self.timeout.saturating_sub(waited.unwrap_or_default());
        loop {
            let report = notes.of_instance::<Report>(REPORT, &self.host).await?;
            let is_late = tokio::time::Instant::now() >= deadline;
            if report.is_some_and(|it| it.confirms(awaited.since))
                || is_late && self.unwaived.is_empty()
            {
                return Ok(());
            } else if is_late {
                let roles = Vec::from_iter(self.unwaived).join(",");
                return Err(
                    StepError::NoReport { waited: duration::text(self.timeout), roles }.into()
                );
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// The exporters whose secrets a rotation changes in the host's new data.
fn rotating_exporters<'a>(environment: &'a Environment, host: &Instance) -> Vec<&'a RoleName> {
    let config = |it: &Config| &environment.model.role_configs[&it.role_config];
    let is_rotation = environment.active.as_ref().is_some_and(|it| !it.target.phases.is_empty());
    let new = host.published.as_ref().filter(|_| is_rotation).map(config);
    let changed =
        new.into_iter().flat_map(|it| it.all_secrets()).filter(|(exporter, channel, new)| {
            let mut old =
                host.configs_in_use().filter_map(|it| config(it).secrets_of(exporter, channel));
            old.any(|it| it != *new)
        });
    changed.map(|it| it.0).collect()
}

/// Whether the step is the ready check of an external member, which may wait for its report.
pub(super) fn awaits_report(plan: &VerifiedPlan, model: &SystemModel, step: StepId) -> bool {
    plan.is_ready_check(step) && plan.instance_of(step).is_some_and(|it| is_external(model, it))
}

pub(super) fn is_external(model: &SystemModel, id: &InstanceId) -> bool {
    model.instances.get(id).is_some_and(|it| it.placement.site.is_external())
}

fn members(model: &SystemModel, config: &Config) -> BTreeSet<InstanceId> {
    config.views.iter().flat_map(|(role, &generation)| model.members_at(role, generation)).collect()
}
