//! Transactions that outlast an election.

use std::time::{Duration, Instant};

use mongodb::ClientSession;
use mongodb::error::{TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT};
use mongodb::options::ReadConcern;

use super::{Cluster, RETRY_TIME, majority};
use crate::error::Result;

/// The tries at one transaction. The driver's own loop keeps at it for two minutes.
pub(super) struct Attempts<'a> {
    cluster: &'a Cluster,
    began: Instant,
}

impl Cluster {
    pub(super) async fn session(&self) -> Result<ClientSession> {
        self.database.client().start_session().await.map_err(self.failed())
    }

    pub(super) fn attempts(&self) -> Attempts<'_> {
        Attempts { cluster: self, began: Instant::now() }
    }
}

impl Attempts<'_> {
    pub async fn begin(&self, session: &mut ClientSession) -> Result<()> {
        let start = session.start_transaction().read_concern(ReadConcern::snapshot());
        start.write_concern(majority()).await.map_err(self.cluster.failed())
    }

    /// Starts its patience afresh, for a series of transactions that is getting on.
    pub fn renew(&mut self) {
        self.began = Instant::now();
    }

    /// Commits the work if it succeeded. `None` means that it is to be done again.
    pub async fn end<T>(
        &self,
        session: &mut ClientSession,
        work: mongodb::error::Result<T>,
    ) -> Result<Option<T>> {
        let may_retry = |error: &mongodb::error::Error, label| {
            error.contains_label(label) && self.began.elapsed() < RETRY_TIME
        };
        let error = match work {
            Ok(value) => loop {
                match session.commit_transaction().await {
                    Ok(()) => return Ok(Some(value)),
                    Err(error) if may_retry(&error, UNKNOWN_TRANSACTION_COMMIT_RESULT) => {
                        self.pause().await
                    }
                    Err(error) => break error,
                }
            },
            Err(error) => {
                // The server ends it anyway, if it cannot be told.
                let _ = session.abort_transaction().await;
                error
            }
        };
        if !may_retry(&error, TRANSIENT_TRANSACTION_ERROR) {
            return Err(self.cluster.failed()(error));
        }
        self.pause().await;
        Ok(None)
    }

    async fn pause(&self) {
        tokio::time::sleep((self.began.elapsed() / 4).min(Duration::from_millis(250))).await;
    }
}
