//! Shuts servers down, and starts stopped ones.

use std::time::{Duration, Instant};

use super::{Backoff, CloudError, CloudProvider, Outcome, State};

const SHUTDOWN_TIME: Duration = Duration::from_secs(180);
/// Short, because Nova accepts a start on a dead hypervisor and a failover may be waiting.
const START_TIME: Duration = Duration::from_secs(180);

impl CloudProvider {
    /// Shuts a server down cleanly, and fails unless the cloud confirms that it is off.
    pub(super) async fn shut_down(&self, name: &str) -> Outcome<()> {
        let (mut backoff, began) = (Backoff::new(), Instant::now());
        loop {
            let mut is_off = true;
            for server in self.cloud.servers(Some(name)).await? {
                // Repeat the request at each poll, because a rebooting server rejects it.
                if matches!(server.state, State::Running | State::Unknown(_) | State::Failed(_)) {
                    is_off &= !self.cloud.shut_down(&server).await?;
                }
            }
            if is_off {
                return Ok(());
            }
            if began.elapsed() > SHUTDOWN_TIME {
                let minutes = SHUTDOWN_TIME.as_secs() / 60;
                return Err(CloudError::ShutdownUnconfirmed { name: name.into(), minutes }.into());
            }
            backoff.pause().await;
        }
    }

    /// Starts a server if it is off. Returns whether it was off and now runs.
    pub(super) async fn start(&self, name: &str) -> Outcome<bool> {
        let (mut backoff, mut was_off, began) = (Backoff::new(), false, Instant::now());
        loop {
            let found = self.cloud.servers(Some(name)).await?;
            let Some(server) = found.iter().find(|it| it.port.is_some()) else { return Ok(false) };
            match &server.state {
                State::Stopped(_) if !was_off => {
                    self.cloud.start_server(server).await?;
                    was_off = true;
                }
                State::Running => return Ok(was_off),
                State::Stopped(_) | State::Building | State::Unknown(_)
                    if was_off && began.elapsed() < START_TIME => {}
                _ => return Ok(false),
            }
            backoff.pause().await;
        }
    }
}
