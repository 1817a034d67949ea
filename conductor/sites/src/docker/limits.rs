//! Applies a service's limits to its container.

use ancor_compiler::blueprint::Build;
use ancor_compiler::requirement::ResourceLimits;
use ancor_compiler::target::Placement;
use bollard::models as api;

use super::Docker;
use super::error::failed;
use crate::error::Result;

/// Hooks run in the container too, so it gets this much more memory than its service. The agent
/// holds the service itself to its limit.
const HOOK_BYTES: i64 = 64 << 20;
const PUPPET_OR_ANSIBLE_BYTES: i64 = 1 << 30;
/// Docker cannot remove a memory limit, so it is raised to this instead.
const NO_MEMORY_LIMIT: i64 = 1 << 56;
const CPU_PERIOD_MICROS: i64 = 100_000;

impl Docker {
    /// Whether the engine can limit memory, and CPU time. A rootless engine may do neither.
    pub(super) async fn supported_limits(&self) -> Result<[bool; 2]> {
        let info = self.engine.info().await.map_err(failed("report its features"))?;
        Ok([info.memory_limit, info.cpu_cfs_quota].map(|it| it == Some(true)))
    }

    pub(super) async fn limit_container(
        &self,
        placement: &Placement,
        build: &Build,
        limits: ResourceLimits,
    ) -> Result<()> {
        let name = self.container_name(placement);
        let container = self.engine.inspect_container(&name, None).await;
        let old = container
            .map_err(|it| self.exec(placement).classify(it))?
            .host_config
            .unwrap_or_default();
        let hooks =
            if build.method.manages_machine() { PUPPET_OR_ANSIBLE_BYTES } else { HOOK_BYTES };
        let memory = limits.memory.map(|it| it.0 as i64 + hooks);
        let memory = memory.or(old.memory.filter(|it| *it > 0).map(|_| NO_MEMORY_LIMIT));
        let quota = limits.cpu_percent.map(|it| i64::from(it) * CPU_PERIOD_MICROS / 100);
        let quota = quota.or(old.cpu_quota.filter(|it| *it > 0).map(|_| -1));
        if memory.is_none() && quota.is_none() {
            return Ok(());
        }
        let [has_memory, has_cpu] = self.supported_limits().await?;
        let (memory, cpu_quota) = (memory.filter(|_| has_memory), quota.filter(|_| has_cpu));
        let update = api::ContainerUpdateBody {
            memory,
            memory_swap: memory,
            cpu_quota,
            cpu_period: cpu_quota.map(|_| CPU_PERIOD_MICROS),
            ..Default::default()
        };
        self.engine.update_container(&name, update).await.map_err(failed("limit the container"))
    }
}
