//! Runs the hooks that promote a replica to master. Every method is safe to repeat.

use std::time::Duration;

use ancor_compiler::blueprint::Build;
use ancor_compiler::requirement::Hook;
use ancor_sites::transport::quoted;
use tokio::time::Instant;

use super::Lifecycle;
use super::error::{HookError, InstanceError, hook_output};
use crate::Result;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a replica gets to apply the writes that it has already received.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Failover {
    pub replica: Lifecycle,
    /// The instances that may have writes which the replica lacks.
    pub masters: Vec<Lifecycle>,
    /// The masters that have failed. The failover does not wait for them.
    pub failed: Vec<Lifecycle>,
    /// The other candidates for promotion. Empty unless a master has failed.
    pub other_replicas: Vec<Lifecycle>,
    /// The replicas whose promotion began and was then abandoned.
    pub abandoned: Vec<Lifecycle>,
    /// Continue without the writes of a master that does not answer.
    pub force: bool,
}

impl Failover {
    /// Waits until the replica has all the writes that its masters have now.
    pub async fn catch_up(&self) -> Result<()> {
        let mut goal = None;
        for master in &self.masters {
            match master.position().await {
                Ok(position) => goal = goal.max(Some(position)),
                Err(_) if self.force => {}
                Err(error) => {
                    let (master, output) =
                        (master.instance.placement.name.clone(), hook_output(&error));
                    let error = HookError::NoMasterPosition { master, cause: error.into() };
                    return Err(error.with_output(output));
                }
            }
        }
        let Some(goal) = goal else { return Ok(()) };
        let waited = self.replica.build.timeout(Hook::Promote);
        match self.replica.await_position(goal, waited).await? {
            position if position >= goal => Ok(()),
            position => Err(InstanceError::BehindMaster { waited, position, goal }.into()),
        }
    }

    /// Fails if a failed master still answers, and reports more writes than the replica has.
    pub async fn check_failed_masters(&self) -> Result<()> {
        for master in self.failed.iter().filter(|it| !it.instance.is_demoted && !self.force) {
            let answer = tokio::time::timeout(REPLAY_TIMEOUT, master.position()).await;
            let Ok(Ok(goal)) = answer else { continue };
            let position = self.replica.await_position(goal, REPLAY_TIMEOUT).await?;
            if position < goal {
                return Err(InstanceError::BehindFailedMaster { position, goal }.into());
            }
        }
        Ok(())
    }

    /// Tries to demote a failed master and to let the replica catch up with it. Errors are ignored.
    pub async fn collect_last_writes(&self, master: &Lifecycle) {
        let _ = master.demote().await;
        if let Ok(goal) = master.position().await {
            let _ = self.replica.await_position(goal, REPLAY_TIMEOUT).await;
        }
    }

    /// Fails if another replica is ahead. That can happen because the replica was chosen while its
    /// failed master could still write.
    pub async fn check_other_replicas(&self) -> Result<()> {
        for other in &self.other_replicas {
            if let Ok(goal) = other.position().await
                && self.replica.await_position(goal, REPLAY_TIMEOUT).await? < goal
            {
                let other = other.instance.placement.name.clone();
                return Err(InstanceError::BehindReplica { other }.into());
            }
        }
        Ok(())
    }

    pub async fn promote(&self) -> Result<()> {
        for abandoned in &self.abandoned {
            // Abandoning the promotion needed --force, so this instance is probably broken.
            let _ = abandoned.demote().await;
        }
        self.catch_up().await?;
        self.replica.run_hook(Hook::Promote).await.map(drop)
    }
}

/// Returns the first build in `have`, with each failover hook taken from the first build that
/// defines it. If such a hook fails, the `wanted` builds' version of it runs next, so that an edit
/// of the spec can fix a broken hook.
pub(crate) fn failover_build<const N: usize>(have: [&Build; N], wanted: Vec<&Build>) -> Build {
    let mut build = have[0].clone();
    for hook in [Hook::Demote, Hook::Position, Hook::Promote] {
        let brings = |it: &&&Build| it.hooks.contains_key(&hook);
        let (old, new) = (have.iter().find(brings), wanted.iter().find(brings));
        let Some(latest) = new.or(old) else { continue };
        let in_shell = |it: &Build| format!("sh -c {}", quoted(&it.hooks[&hook]));
        let line = match old.filter(|old| old.hooks[&hook] != latest.hooks[&hook]) {
            Some(old) => format!("{} || {}", in_shell(old), in_shell(latest)),
            None => latest.hooks[&hook].clone(),
        };
        build.hooks.insert(hook, line);
        build.options.timeouts.insert(hook, latest.timeout(hook));
    }
    build
}

impl Lifecycle {
    /// Returns this replica's position once it has reached the goal or the time is up.
    pub(crate) async fn await_position(&self, goal: i128, time_limit: Duration) -> Result<i128> {
        let began = Instant::now();
        loop {
            match self.position().await? {
                position if position >= goal || began.elapsed() > time_limit => {
                    return Ok(position);
                }
                _ => tokio::time::sleep(POLL_INTERVAL.max(began.elapsed() / 8)).await,
            }
        }
    }

    pub async fn demote(&self) -> Result<()> {
        self.run_hook(Hook::Demote).await.map(drop)
    }

    pub(crate) async fn position(&self) -> Result<i128> {
        let output = self.run_hook(Hook::Position).await?;
        let position = output.lines().last().and_then(|line| line.trim().parse().ok());
        position.ok_or_else(|| HookError::BadPosition.with_output(output))
    }
}
