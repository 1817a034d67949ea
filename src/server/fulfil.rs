//! Carries out the requests for environments. Every server does, and an environment's lease picks one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ancor_conductor::{Error, Result, catalogue};
use tokio::task::JoinHandle;
use tracing::error;

use super::runs;
use super::state::Server;
use super::supervise::Complaint;
use crate::api::spawn_apart;

const LOOKS: Duration = Duration::from_millis(300);
const MOST_AT_ONCE: usize = 8;

pub(super) async fn requests(server: Arc<Server>) {
    let (mut running, mut complaint) =
        (HashMap::<String, JoinHandle<()>>::new(), Complaint::default());
    while !server.runs.is_stopping() {
        running.retain(|_, it| !it.is_finished());
        let due = complaint
            .about("cannot look for requests", catalogue::due_requests(&server.context).await);
        for id in due.unwrap_or_default() {
            if running.len() < MOST_AT_ONCE && !running.contains_key(&id) {
                let own = id.clone();
                let work = async move |server: &Arc<Server>| match fulfil(server, &own).await {
                    Ok(()) | Err(Error::Locked { .. }) => {}
                    Err(error) => error!(
                        request = own,
                        code = error.code(),
                        "cannot carry out the request: {}",
                        error.in_one_line()
                    ),
                };
                running.insert(id, spawn_apart(&server, work));
            }
        }
        tokio::time::sleep(LOOKS).await;
    }
}

async fn fulfil(server: &Server, id: &str) -> Result<()> {
    let Some(_running) = server.runs.enter() else { return Ok(()) };
    if let Some(change) = catalogue::fulfil(&server.context, id, None).await? {
        runs::run(server, id, change, &drop).await;
    }
    Ok(())
}
