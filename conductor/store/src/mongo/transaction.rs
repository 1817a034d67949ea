//! Retries transactions, so that they survive the election of a new primary.

use std::time::{Duration, Instant};

use mongodb::ClientSession;
use mongodb::error::{TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT};
use mongodb::options::ReadConcern;

use super::{Cluster, DriverResult, RETRY_TIME, majority};
use crate::error::Result;

/// The attempts at one transaction. The driver's own retry loop would continue for two minutes.
pub(super) struct Attempts<'a> {
    cluster: &'a Cluster,
    began: Instant,
}

impl Cluster {
    pub async fn session(&self) -> Result<ClientSession> {
        self.database.client().start_session().await.map_err(self.failed())
    }

    pub fn attempts(&self) -> Attempts<'_> {
        Attempts { cluster: self, began: Instant::now() }
    }
}

impl Attempts<'_> {
    pub async fn begin(&self, session: &mut ClientSession) -> Result<()> {
        let start = session.start_transaction().read_concern(ReadConcern::snapshot());
        start.write_concern(majority()).await.map_err(self.cluster.failed())
    }

    /// Restarts the time limit, for a series of transactions that is making progress.
    pub fn reset_timeout(&mut self) {
        self.began = Instant::now();
    }

    /// Commits the work if it succeeded. Returns `None` if the caller must run the work again.
    pub async fn end<T>(
        &self,
        session: &mut ClientSession,
        work: DriverResult<T>,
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
                // If the abort fails, the server times the transaction out.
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
