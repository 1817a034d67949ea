//! Performs one operation on one instance. A `Work` owns all that it needs, so it can be spawned.

use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::emit;
use ancor_compiler::plan::Operation;
use ancor_compiler::requirement::Method;
use ancor_compiler::system::Instance;
use ancor_sites::layout::{Machine, SiteFirewall};
use ancor_sites::provider::Provider;
use ancor_store::Store;
use serde_json::Value;

use super::core::Found;
use super::data::require_backups;
use super::{StepError, outputs};
use crate::error::Cause;
use crate::runtime::backups::StepBackups;
use crate::runtime::configurer::{Failover, Lifecycle};
use crate::runtime::master::MasterConnection;
use crate::state::health::{Check, Verdict};
use crate::state::notes::{FACTS, Notes};
use crate::state::redactor::Redactor;
use crate::state::removed_logs::{KEPT_BYTES, RemovedLog};
use crate::state::vault::Vault;
use crate::{Error, Result};

/// How long a failover waits for a failed master to hand over its last writes.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(15);

const LOG_TIMEOUT: Duration = Duration::from_secs(5);
const OBSERVER_CHECK_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Work {
    pub store: Arc<dyn Store>,
    pub environment: String,
    pub provider: Arc<dyn Provider>,
    pub master: Option<MasterConnection>,
    pub lifecycle: Lifecycle,
    /// `None` if the build has no files, or if the instance must keep the code that it has.
    pub files: Option<Arc<Bundle>>,
    /// The firewalls that the machine must have after this step. Only a promotion sets them.
    pub firewalls: Vec<SiteFirewall>,
    /// Set only for a step that creates or boots the machine.
    pub machine: Option<Machine>,
    pub data: Value,
    pub failover: Option<Failover>,
    /// The backups that must have succeeded before a migration.
    pub required_backups: Option<Arc<StepBackups>>,
    pub vault: Vault,
    pub redactor: Redactor,
    pub force: bool,
    /// A temporary replica is marked as leaving, but it must come up like a permanent instance.
    pub is_temporary_replica: bool,
    /// False if the environment is being removed, and its store of logs with it.
    pub keeps_log: bool,
}

impl Work {
    pub async fn run(self, operation: Operation) -> Result<Found> {
        let instance = &self.lifecycle.instance;
        if let Method::UserData { template } = &self.lifecycle.build.method {
            return self.perform_immutable(&operation, template).await.map(|()| Found::Nothing);
        }
        let is_removal =
            matches!(operation, Operation::Fence | Operation::Detach | Operation::Destroy);
        let log = if is_removal && self.keeps_log { self.read_log().await } else { None };
        self.perform(&operation).await?;
        let host_key = || self.provider.host_key(&instance.placement);
        match operation {
            Operation::Create => Ok(host_key().map_or(Found::Nothing, Found::HostKey)),
            Operation::Ready { .. } if !instance.leaving => {
                outputs::seal(self.lifecycle.outputs().await?, &self).map(Found::Outputs)
            }
            _ => Ok(log.map_or(Found::Nothing, Found::Log)),
        }
    }

    /// An instance that does not answer at once loses its log, so that its removal is not delayed.
    async fn read_log(&self) -> Option<RemovedLog> {
        let Instance { placement, is_detached, .. } = &self.lifecycle.instance;
        let read = (!is_detached).then(|| self.lifecycle.log_end(KEPT_BYTES))?;
        let text = tokio::time::timeout(LOG_TIMEOUT, read).await.ok()?.ok()?;
        Some(RemovedLog { instance: placement.name.clone(), text: self.redactor.text(&text) })
    }

    /// Stores the facts of a Puppet run, even of one that failed, because the next preview may need
    /// them to do better. Failing to store them fails no step.
    async fn keep_facts(&self) -> Option<()> {
        let text = tokio::time::timeout(LOG_TIMEOUT, self.lifecycle.facts()).await.ok()??;
        let facts =
            serde_json::from_str(&self.redactor.text(&text)).ok().filter(Value::is_object)?;
        let notes = Notes::new(&*self.store, &self.environment);
        notes.set_for(FACTS, &self.lifecycle.instance.placement.id, &facts).await.ok()
    }

    async fn set_firewall(&self) -> Result<()> {
        if !self.firewalls.is_empty() {
            let members = std::slice::from_ref(&self.lifecycle.instance.placement);
            self.provider.set_firewall(members, &self.firewalls).await?;
        }
        Ok(())
    }

    fn machine(&self) -> Result<&Machine> {
        Ok(self.machine.as_ref().ok_or(StepError::NoMachine)?)
    }

    /// ancor never logs in to an immutable instance. The instance boots once its data is known, and
    /// deleting it is the only way to stop it.
    async fn perform_immutable(&self, operation: &Operation, template: &str) -> Result<()> {
        match operation {
            Operation::Create => self.provider.create_instance(self.machine()?).await?,
            Operation::Configure { .. } => {
                let data = self.vault.reveal(self.data.clone())?;
                let user_data = emit::render_user_data(template, &data)?;
                self.provider.boot(self.machine()?, &user_data).await?;
            }
            Operation::Ready { watch } => tokio::time::sleep(*watch).await,
            Operation::Start | Operation::Drain => {}
            Operation::Stop => {
                self.stop_writing_to_volumes().await?;
                self.provider.destroy_instance(&self.lifecycle.instance.placement).await?;
            }
            _ => self.perform(operation).await?,
        }
        Ok(())
    }

    fn failover(&self) -> Result<&Failover> {
        Ok(self.failover.as_ref().ok_or(StepError::NoReplica)?)
    }

    async fn perform(&self, operation: &Operation) -> Result<()> {
        let Work { provider, lifecycle, .. } = self;
        let placement = &lifecycle.instance.placement;
        let outcome = match operation {
            Operation::Create => {
                provider.create_instance(self.machine()?).await?;
                lifecycle.install(self.files.as_deref()).await
            }
            Operation::Configure { .. } => self.configure().await,
            Operation::Migrate => {
                require_backups(self.required_backups.clone()).await?;
                lifecycle.migrate().await
            }
            Operation::Job { .. } | Operation::Backup | Operation::Restore { .. } => {
                unreachable!("`Effects` performs these steps itself")
            }
            Operation::Observe => return self.observe().await,
            Operation::Start => {
                let limits = lifecycle.role_config.service.limits;
                provider.set_limits(placement, &lifecycle.build, limits).await?;
                lifecycle.start().await
            }
            Operation::Ready { watch } => lifecycle.await_ready(*watch).await,
            Operation::Expose { address } => {
                provider.expose(placement, *address).await.map_err(Error::from)
            }
            Operation::Unexpose { address } => {
                provider.unexpose(placement, *address).await.map_err(Error::from)
            }
            Operation::Drain => return self.tolerate_shutdown_error(lifecycle.drain().await),
            Operation::Stop => {
                let ended = lifecycle.terminate().await;
                self.tolerate_shutdown_error(if self.has_failed() { Ok(()) } else { ended })?;
                return self.tolerate_shutdown_error(lifecycle.stop().await);
            }
            Operation::CatchUp => {
                self.failover()?.check_failed_masters().await?;
                self.failover()?.check_other_replicas().await?;
                return self.failover()?.catch_up().await;
            }
            Operation::Demote => return self.tolerate_shutdown_error(lifecycle.demote().await),
            Operation::Fence => return self.fence().await,
            Operation::Promote => {
                self.set_firewall().await?;
                self.failover()?.promote().await
            }
            Operation::Resign => Ok(()),
            Operation::Release => {
                if let Some(exposure) = &lifecycle.instance.exposure {
                    provider.unexpose(placement, exposure.value).await?;
                }
                return self.set_firewall().await;
            }
            Operation::Detach if !placement.is_stable => {
                self.stop_writing_to_volumes().await?;
                return self.tolerate_host_error(provider.detach_volumes(placement).await);
            }
            Operation::Detach | Operation::Destroy => {
                self.stop_writing_to_volumes().await?;
                self.revoke_certificate().await?;
                return self.tolerate_host_error(provider.destroy_instance(placement).await);
            }
        };
        let is_leaving = lifecycle.instance.leaving && !self.is_temporary_replica;
        if is_leaving { self.tolerate_shutdown_error(outcome) } else { outcome }
    }

    /// Configures an observer. The check comes first, so that a dead one costs no hook timeout.
    async fn observe(&self) -> Result<()> {
        match self.lifecycle.check(OBSERVER_CHECK_TIMEOUT, true, &self.redactor).await {
            Check { verdict: Verdict::Healthy, .. } => self.configure().await,
            Check { detail, .. } => Err(StepError::ObserverUnhealthy { detail }.into()),
        }
    }

    fn has_failed(&self) -> bool {
        self.lifecycle.instance.failure.is_some()
    }

    /// Stops a failed master from taking writes. If it still answers, it first hands over its last
    /// writes. Only the site can confirm that it has stopped.
    async fn fence(&self) -> Result<()> {
        let Work { provider, lifecycle, failover, .. } = self;
        let handing_over = async {
            if let Some(failover) = failover {
                failover.collect_last_writes(lifecycle).await;
            }
            lifecycle.terminate().await
        };
        let _ = tokio::time::timeout(HANDOVER_TIMEOUT, handing_over).await;
        let placement = &lifecycle.instance.placement;
        self.unless_forced(provider.power_off(placement).await, StepError::MayTakeWrites)?;
        self.unless_forced(provider.detach_volumes(placement).await, StepError::MayTakeWrites)
    }

    /// If a hypervisor does not answer, its cloud can delete a server and free the volumes while
    /// the server still runs. Two machines would then write to one file system.
    async fn stop_writing_to_volumes(&self) -> Result<()> {
        let placement = &self.lifecycle.instance.placement;
        if placement.volumes.is_empty() {
            return Ok(());
        }
        self.unless_forced(self.provider.power_off(placement).await, StepError::MayWriteToVolumes)
    }

    /// A Puppet agent gets its certificate only now, when there is data for it to look up.
    async fn configure(&self) -> Result<()> {
        let Lifecycle { transport, instance, role_config, .. } = &self.lifecycle;
        // A promoted instance has the files of its old role, or of an abandoned build.
        if instance.placement.promoted_from.is_some() && !instance.has_served {
            self.lifecycle.install(self.files.as_deref()).await?;
        }
        if let Some(master) = self.master.clone() {
            let master = master.map_err(|cause| Error::Site(cause.into()))?;
            let environment = role_config.code.puppet_environment.as_deref();
            master.set_up_agent(&**transport, &instance.placement, environment).await?;
        }
        let outcome =
            self.lifecycle.configure(self.files.as_deref(), &self.data, &self.vault).await;
        self.keep_facts().await;
        outcome
    }

    async fn revoke_certificate(&self) -> Result<()> {
        let instance = &self.lifecycle.instance;
        let Some(master) = self.master.clone().filter(|_| instance.published.is_some()) else {
            return Ok(());
        };
        let master = master.map_err(|cause| Error::Site(cause.into()));
        let revoked = async { master?.revoke_certificate(&instance.placement.name).await };
        self.unless_forced(revoked.await, StepError::NotRevoked)
    }

    /// Ignores the error with `--force`, and otherwise wraps it in advice on that option.
    fn unless_forced(
        &self,
        outcome: Result<(), impl Into<Cause>>,
        advise: fn(Cause) -> StepError,
    ) -> Result<()> {
        outcome.or_else(|cause| if self.force { Ok(()) } else { Err(advise(cause.into()).into()) })
    }

    /// Removing an instance from a `static` site needs its host to answer, which may be impossible.
    fn tolerate_host_error(&self, outcome: ancor_sites::Result<()>) -> Result<()> {
        match outcome.map_err(Error::from) {
            outcome if !self.lifecycle.instance.placement.is_pooled => outcome,
            Err(_) if self.force || self.has_failed() => Ok(()),
            Err(Error::Site(cause)) => Err(StepError::HostNotReleased(cause).into()),
            outcome => outcome,
        }
    }

    /// An instance that is gone, has failed or has never served has no requests in flight. An error
    /// on such an instance must not block its removal.
    fn tolerate_shutdown_error(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(Error::Gone(_)) => Ok(()),
            Err(_) if self.force || !self.lifecycle.instance.has_served => Ok(()),
            Err(_) if self.has_failed() && self.lifecycle.instance.leaving => Ok(()),
            Err(Error::Hook { what, output }) => {
                Err(Error::Hook { what: StepError::NotShutDown(what).into(), output })
            }
            Err(Error::Site(cause)) => Err(StepError::NotShutDown(cause).into()),
            outcome => outcome,
        }
    }
}
