//! Carries out approved requests. Every server tries, and the environment's lease chooses one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ancor_conductor::{Error, catalogue};
use tokio::task::JoinHandle;
use tracing::error;

use super::failures::ErrorLog;
use super::runs;
use super::state::Server;
use crate::api::spawn_offloaded;

const POLL_INTERVAL: Duration = Duration::from_millis(300);
const MAX_CONCURRENT: usize = 8;

pub(super) async fn requests(server: Arc<Server>) {
    let mut running = HashMap::<String, JoinHandle<()>>::new();
    let mut log = ErrorLog::default();
    while !server.runs.is_stopping() {
        running.retain(|_, it| !it.is_finished());
        let due = catalogue::due_requests(&server.context).await;
        for id in log.check("cannot look for requests", due).unwrap_or_default() {
            if running.len() < MAX_CONCURRENT && !running.contains_key(&id) {
                let task = running.entry(id.clone());
                task.or_insert(spawn_offloaded(&server, async move |server| {
                    fulfil(server, &id).await
                }));
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn fulfil(server: &Server, id: &str) {
    let Some(_running) = server.runs.enter() else { return };
    match catalogue::fulfil(&server.context, id, None).await {
        Ok(Some(change)) => runs::run(server, id, change, &drop).await,
        Ok(None) | Err(Error::Locked { .. }) => {}
        Err(error) => {
            let (code, message) = (error.code(), error.in_one_line());
            error!(request = id, code, "cannot carry out the request: {message}");
        }
    }
}
