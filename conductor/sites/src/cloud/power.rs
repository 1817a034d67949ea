//! Stopping a server for certain, and starting one that has stopped.

use std::time::{Duration, Instant};

use super::{Backoff, Fault, Fleet, Outcome, State};

const SHUTDOWN_TIME: Duration = Duration::from_secs(180);
/// Nova accepts a start on a hypervisor that is dead, and a failover may be waiting for the outcome.
const START_TIME: Duration = Duration::from_secs(180);

impl Fleet {
    /// Lets a server's system write out what it has, and fails unless the cloud then reports it off.
    pub(super) async fn shut_down(&self, name: &str) -> Outcome<()> {
        let (mut backoff, began) = (Backoff::new(), Instant::now());
        loop {
            let mut is_off = true;
            for server in self.cloud.servers(Some(name)).await? {
                // It is asked each time, since a server that is rebooting turns the request down.
                if matches!(server.state, State::Running | State::Unknown(_) | State::Failed(_)) {
                    is_off &= !self.cloud.shut_down(&server).await?;
                }
            }
            if is_off {
                return Ok(());
            }
            if began.elapsed() > SHUTDOWN_TIME {
                return Err(Fault::Refused(format!(
                    "after {} minutes, the cloud has not confirmed that the server {name} is off",
                    SHUTDOWN_TIME.as_secs() / 60
                )));
            }
            backoff.poll(|| format!("the server {name} has not shut down")).await?;
        }
    }

    /// Starts a server if it is off, and says whether it was.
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
            backoff.poll(|| format!("the server {name} has not started")).await?;
        }
    }
}
