//! Empties a host. No environment changes until the plans of all of them have been verified.

use ancor_compiler::lower::Intent;

use super::{HostPlan, foreign_instances, stage_in, tenants};
use crate::Result;
use crate::change::pipeline::{PlannedDrain, Proposal};
use crate::change::run::progress;
use crate::change::stage::lease_for_user;
use crate::change::{Change, StageOptions};
use crate::executor::Controls;
use crate::query::HostRow;
use crate::query::hosts::Host;
use crate::state::{Context, drained_hosts};

pub(super) struct Drain<'a> {
    host: Host,
    changes: Vec<Change<'a>>,
}

impl<'a> Drain<'a> {
    pub async fn stage(
        context: &'a Context,
        (host, row): &(Host, HostRow),
        options: &StageOptions,
        plan: &mut HostPlan,
    ) -> Result<Self> {
        let mut drain =
            PlannedDrain { site: host.site.clone(), host: host.address, planned: Vec::new() };
        let mut changes = Vec::new();
        for name in tenants(context, host).await? {
            let lease = match options.dry_run {
                true => None,
                false => Some(lease_for_user(context, &name).await?),
            };
            let change = stage_in(context, &name, options, lease.as_ref(), |environment| {
                let ids = host.instances(environment).map(|it| it.placement.id.clone()).collect();
                let proposal = Proposal::modifying(environment, Intent::Replace(ids))?;
                Ok(Proposal { planned_drain: Some(drain.clone()), ..proposal })
            });
            let change = change.await?;
            let roles = &change.revision.target.blueprint.roles;
            drain
                .planned
                .extend(change.created().map(|it| (it.clone(), roles[&it.role].build.needs)));
            plan.plans.push(change.report());
            changes.push(Change { lease, ..change });
        }
        plan.notes.extend(foreign_instances(row).map(|names| {
            format!(
                "{names} will stay, because another store manages that. Drain the host there too"
            )
        }));
        Ok(Self { host: host.clone(), changes })
    }

    /// The host is marked first, so that it gets no new instance even if a change fails.
    pub async fn run(self, context: &Context, controls: &Controls<'_>) -> Result<()> {
        drained_hosts::set(context, &self.host.site, self.host.address, true).await?;
        for change in self.changes {
            progress(controls, &format!("Moving the instances of {}.", change.environment.name));
            Box::pin(change.run(controls)).await?;
        }
        Ok(())
    }
}
