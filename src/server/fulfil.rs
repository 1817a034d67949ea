//! Carries out approved requests. Every server tries, and the environment's lease chooses one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ancor_conductor::{Error, catalogue};
use tokio::task::JoinHandle;
use tracing::error;

use super::runs;
use super::state::Server;
use super::troubles::Complaint;
use crate::api::spawn_apart;

const LOOKS: Duration = Duration::from_millis(300);
const MOST_AT_ONCE: usize = 8;

pub(super) async fn requests(server: Arc<Server>) {
    let mut running = HashMap::<String, JoinHandle<()>>::new();
    let mut complaint = Complaint::default();
    while !server.runs.is_stopping() {
        running.retain(|_, it| !it.is_finished());
        let due = catalogue::due_requests(&server.context).await;
        for id in complaint.about("cannot look for requests", due).unwrap_or_default() {
            if running.len() < MOST_AT_ONCE && !running.contains_key(&id) {
                let task = running.entry(id.clone());
                task.or_insert(spawn_apart(&server, async move |server| fulfil(server, &id).await));
            }
        }
        tokio::time::sleep(LOOKS).await;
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
