//! Reboots hosts one at a time, while their instances are out of service.
//!
//! For each host, its masters fail over. Then a change takes the instances that other hosts can cover
//! for out of all member lists, and stops them. That change stays unfinished during the reboot, and
//! resuming it starts them again. The remaining instances go down and come back with the host.

use std::collections::BTreeSet;
use std::time::Duration;

use ancor_compiler::lower::Intent;
use ancor_compiler::name::{InstanceId, RoleName};
use ancor_compiler::requirement::Hook;
use ancor_compiler::system::{Instance, Phase};
use ancor_store::Lease;
use tokio::time::{Instant, sleep};

use super::{HostError, HostPlan, foreign_instances, stage_in, tenants};
use crate::Result;
use crate::change::pipeline::Proposal;
use crate::change::run::progress;
use crate::change::stage::lease_for_user;
use crate::change::{ChangeError, StageOptions};
use crate::executor::Controls;
use crate::query::HostRow;
use crate::query::hosts::{Host, connect};
use crate::runtime::{inspector, sites};
use crate::state::{Context, Environment, Verdict};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Reboot {
    hosts: Vec<Host>,
    command: Option<String>,
    options: StageOptions,
}

/// What happens to one environment's ready instances on a host.
#[derive(Default)]
struct Outage {
    failovers: BTreeSet<InstanceId>,
    suspended: BTreeSet<InstanceId>,
    down: BTreeSet<RoleName>,
}

impl Outage {
    fn of(host: &Host, environment: &Environment) -> Self {
        let ready: Vec<_> = host.instances(environment).filter(|it| it.is_in_service()).collect();
        let count = |role: &RoleName| ready.iter().filter(|it| it.placement.role == *role).count();
        let roles = environment.latest().map(|it| &it.target.blueprint.roles);
        let mut outage = Self::default();
        for it in ready.iter().map(|it| &it.placement) {
            let replicas = roles.and_then(|roles| roles.get(&it.role)?.failover.as_ref());
            // A replica on the same host might be the one that is promoted.
            if host.can_fail_over(environment, &it.role)
                && replicas.is_some_and(|it| count(it) == 0)
            {
                outage.failovers.insert(it.id.clone());
            // A cluster may lose its quorum without two members.
            } else if host.is_covered(environment, &it.role)
                && (!it.is_stable || count(&it.role) == 1)
            {
                outage.suspended.insert(it.id.clone());
            } else {
                outage.down.insert(it.role.clone());
            }
        }
        // Nothing needs a replica while its master serves, unless a role imports it.
        let is_needed = |role: &RoleName| {
            let all = || roles.into_iter().flatten();
            let Some((master, _)) = all().find(|it| it.1.failover.as_ref() == Some(role)) else {
                return true;
            };
            let mut others = all().filter(|it| it.0 != master && it.0 != role);
            others.any(|it| it.1.role_config.imports.contains_key(role))
                || all().any(|it| it.0 == role && it.1.is_public)
        };
        outage.down.retain(is_needed);
        outage
    }
}

impl Reboot {
    /// Checks every host before the first reboot, so that a refusal leaves nothing half done.
    pub async fn stage(
        context: &Context,
        hosts: Vec<(Host, HostRow)>,
        command: Option<String>,
        options: &StageOptions,
        plan: &mut HostPlan,
    ) -> Result<Self> {
        let (dry, mut refused) = (StageOptions { dry_run: true, ..options.clone() }, Vec::new());
        for (host, row) in &hosts {
            let address = host.address;
            if row.error.is_some() {
                return Err(HostError::unreachable(row).into());
            } else if let Some(instances) =
                foreign_instances(row).filter(|_| !options.waivers.force)
            {
                return Err(HostError::ForeignInstances { host: address, instances }.into());
            }
            for name in tenants(context, host).await? {
                let environment = context.environment(&name).await?;
                if environment.active.is_some() {
                    return Err(ChangeError::UnfinishedChange { environment: name }.into());
                }
                let Outage { failovers, suspended, down } = Outage::of(host, &environment);
                for role in down {
                    plan.notes.push(format!("{name}/{role} is down while {address} reboots"));
                    let is_refused = !options.waivers.allow_downtime(&role);
                    refused.extend(is_refused.then(|| format!("{name}/{role} on {address}")));
                }
                let intents = [
                    (!failovers.is_empty()).then_some(Intent::Replace(failovers)),
                    (!suspended.is_empty()).then_some(Intent::Suspend(suspended)),
                ];
                for intent in intents.into_iter().flatten() {
                    let change = stage_in(context, &name, &dry, None, |it| {
                        Proposal::modifying(it, intent.clone())
                    });
                    plan.plans.push(change.await?.report());
                }
            }
        }
        if !refused.is_empty() {
            return Err(HostError::Downtime { roles: refused.join(", ") }.into());
        }
        let hosts = hosts.into_iter().map(|it| it.0).collect();
        Ok(Self { hosts, command, options: options.clone() })
    }

    pub async fn run(self, context: &Context, controls: &Controls<'_>) -> Result<()> {
        for host in &self.hosts {
            if controls.is_halted() {
                return Err(HostError::Halted { host: host.address }.into());
            }
            // The leases keep other changes, and the supervisor's repairs, away from the host.
            let mut leases = Vec::new();
            for name in tenants(context, host).await? {
                leases.push(lease_for_user(context, &name).await?);
            }
            let session = Session { context, host, options: &self.options, controls };
            session.reboot(&leases, self.command.as_deref()).await?;
        }
        Ok(())
    }
}

/// The reboot of one host. Each lease is that of an environment with an instance on the host.
struct Session<'a> {
    context: &'a Context,
    host: &'a Host,
    options: &'a StageOptions,
    controls: &'a Controls<'a>,
}

impl Session<'_> {
    async fn reboot(&self, leases: &[Lease], command: Option<&str>) -> Result<()> {
        let (address, mut healthy) = (self.host.address, Vec::new());
        let mut outcome = async {
            for lease in leases {
                healthy.push(self.take_out_of_service(lease).await?);
            }
            // An environment's provider knows the key that the host must show.
            let provider = match leases.first() {
                Some(lease) => {
                    let environment = self.context.environment(&lease.space).await?;
                    sites::connect_provider(self.context, &environment, &self.host.site).await?
                }
                None => connect(self.context, &self.host.site).await?,
            };
            progress(self.controls, &format!("Rebooting {address}."));
            Ok(provider.reboot(address, command, &|text| progress(self.controls, text)).await?)
        }
        .await;
        // After a failure too, the instances return to service if they can.
        for (nth, lease) in leases.iter().enumerate() {
            if outcome.is_ok() {
                outcome = self.wait_until_healthy(&lease.space, &healthy[nth]).await;
            }
            let resumed = self.resume(lease).await;
            outcome = outcome.and(resumed);
        }
        outcome.inspect(|()| progress(self.controls, &format!("{address} is back in service.")))
    }

    /// Returns the healthy instances that remain in service on the host.
    async fn take_out_of_service(&self, lease: &Lease) -> Result<BTreeSet<InstanceId>> {
        let (name, address) = (&lease.space, self.host.address);
        let outage = async || {
            Ok::<_, crate::Error>(Outage::of(self.host, &self.context.environment(name).await?))
        };
        let failovers = outage().await?.failovers;
        if !failovers.is_empty() {
            progress(self.controls, &format!("Failing the masters of {name} on {address} over."));
            self.change(lease, |it| Proposal::modifying(it, Intent::Replace(failovers.clone())))
                .await?;
        }
        let Outage { suspended, down, .. } = outage().await?;
        // A member on another host may have failed since the reboots were planned.
        if let Some(role) = down.iter().find(|it| !self.options.waivers.allow_downtime(it)) {
            return Err(HostError::Downtime { roles: format!("{name}/{role} on {address}") }.into());
        }
        if !suspended.is_empty() {
            progress(
                self.controls,
                &format!("Taking the instances of {name} on {address} out of service."),
            );
            self.change(lease, |it| Proposal::modifying(it, Intent::Suspend(suspended.clone())))
                .await?;
        }
        self.healthy(&self.context.environment(name).await?).await
    }

    async fn resume(&self, lease: &Lease) -> Result<()> {
        let active = self.context.environment(&lease.space).await?.active;
        match active.is_some_and(|it| !it.target.suspended.is_empty()) {
            true => self.change(lease, Proposal::resuming).await,
            false => Ok(()),
        }
    }

    async fn change(
        &self,
        lease: &Lease,
        propose: impl Fn(&Environment) -> Result<Proposal>,
    ) -> Result<()> {
        let mut change =
            stage_in(self.context, &lease.space, self.options, Some(lease), propose).await?;
        change.run_under(lease, self.controls).await
    }

    async fn healthy(&self, environment: &Environment) -> Result<BTreeSet<InstanceId>> {
        let provider = sites::connect_provider(self.context, environment, &self.host.site).await?;
        let providers = [(self.host.site.clone(), provider)].into();
        let checker = inspector::build_checker(self.context, environment, &providers).await;
        let ready = self.host.instances(environment).filter(|it| it.phase == Phase::Ready);
        let checks = checker.check_all(&environment.model, ready, 1).await;
        Ok(checks
            .into_iter()
            .filter(|it| it.1.verdict == Verdict::Healthy)
            .map(|it| it.0)
            .collect())
    }

    /// Waits for the instances that the host starts by itself.
    async fn wait_until_healthy(&self, name: &str, expected: &BTreeSet<InstanceId>) -> Result<()> {
        let environment = self.context.environment(name).await?;
        let expected = || expected.iter().filter_map(|id| environment.model.instances.get(id));
        let time_to_start = |it: &Instance| {
            let build = environment.model.build_of(it);
            build.timeout(Hook::Configure) + build.timeout(Hook::Ready)
        };
        let deadline = Instant::now() + expected().map(time_to_start).max().unwrap_or_default();
        loop {
            let healthy = self.healthy(&environment).await?;
            let waiting = expected().map(|it| &it.placement).filter(|it| !healthy.contains(&it.id));
            let instances = Vec::from_iter(waiting.map(|it| it.name.as_str())).join(", ");
            if instances.is_empty() {
                return Ok(());
            } else if Instant::now() > deadline || self.controls.is_halted() {
                let (host, environment) = (self.host.address, name.into());
                return Err(HostError::NotReady { host, environment, instances }.into());
            }
            sleep(CHECK_INTERVAL).await;
        }
    }
}
