//! Leases that expire unless they are renewed. Expiry is measured only by the clock of MongoDB's
//! primary, so the clocks of ancor's servers need not agree.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use mongodb::ClientSession;
use mongodb::bson::{DateTime, Document, doc};
use mongodb::options::ReturnDocument;
use tokio::sync::oneshot;

use super::Cluster;
use crate::contract::{Lease, LeaseDeadline, this_process};
use crate::error::{Error, Result};

/// How long dropping a lease waits for MongoDB to release it. After that, it is left to expire.
const RELEASE_WAIT: Duration = Duration::from_secs(3);

type Session = Arc<tokio::sync::Mutex<ClientSession>>;

/// Each lease writes in its own session, which the next holder kills. Otherwise a process that was
/// paused inside a transaction would block the space until MongoDB aborted it, a minute later.
#[derive(Clone, Default)]
pub(super) struct Sessions(Arc<Mutex<HashMap<(String, i64), Session>>>);

impl Sessions {
    fn all(&self) -> MutexGuard<'_, HashMap<(String, i64), Session>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of(&self, lease: &Lease) -> Result<Session> {
        self.all().get(&(lease.space.clone(), lease.token)).cloned().ok_or(Error::LeaseLost)
    }
}

/// Releases the lease when dropped. The drop blocks, since the process may be about to exit.
struct Guard {
    release: Option<oneshot::Sender<()>>,
    released: Mutex<mpsc::Receiver<()>>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.release.take();
        let _ = self.released.get_mut().map(|released| released.recv_timeout(RELEASE_WAIT));
    }
}

fn is_live() -> Document {
    doc! { "$gt": ["$expires", "$$NOW"] }
}

impl Cluster {
    fn expiry(&self) -> Document {
        doc! { "$add": ["$$NOW", self.lease_time.as_millis() as i64] }
    }

    pub async fn holder(&self, space: &str) -> Result<Option<String>> {
        let found =
            self.collection("leases").find_one(doc! { "_id": space, "$expr": is_live() }).await;
        Ok(found.map_err(self.failed())?.map(|it| it.get_str("holder").unwrap_or_default().into()))
    }

    pub async fn lease(self, space: String, sessions: Sessions) -> Result<Lease> {
        let (leases, session) = (self.collection("leases"), self.session().await?);
        let never = DateTime::from_millis(0);
        let unheld = doc! { "$setOnInsert": { "token": 0_i64, "expires": never } };
        let insert = leases.update_one(doc! { "_id": &space }, unheld);
        insert.upsert(true).await.map_err(self.failed())?;

        let claim = doc! { "$set": {
            "token": { "$add": ["$token", 1_i64] },
            "expires": self.expiry(),
            "holder": { "$literal": this_process() },
            "session": { "$literal": session.id() },
        } };
        let (free, requested_at) =
            (doc! { "_id": &space, "$expr": { "$not": is_live() } }, Instant::now());
        let before =
            leases.find_one_and_update(free, vec![claim]).return_document(ReturnDocument::Before);
        let Some(before) = before.await.map_err(self.failed())? else {
            let holder = self.holder(&space).await?.unwrap_or("another process".into());
            return Err(Error::Locked { space, holder });
        };
        let token = before.get_i64("token").map_err(|_| self.damaged("leases", "token"))? + 1;
        let deadline = LeaseDeadline::default();
        deadline.set(requested_at + self.lease_time);

        let ((release, dropped), (done, released)) = (oneshot::channel(), mpsc::channel());
        let key = (space.clone(), token);
        sessions.all().insert(key.clone(), Arc::new(session.into()));
        let renewal = self.clone().keep_alive(key.clone(), deadline.clone(), dropped);
        tokio::spawn(async move {
            renewal.await;
            sessions.all().remove(&key);
            done.send(())
        });

        if let Ok(stale) = before.get_document("session") {
            let admin = self.database.client().database("admin");
            // If MongoDB denies this command, the update of `fence` waits for the old transaction.
            let _ = admin.run_command(doc! { "killSessions": [stale] }).await;
        }
        let spaces = self.collection("spaces");
        let fence = spaces.update_one(doc! { "_id": &space }, doc! { "$max": { "fence": token } });
        fence.upsert(true).await.map_err(self.failed())?;
        let guard = Box::new(Guard { release: Some(release), released: released.into() });
        Ok(Lease { space, token, deadline, guard })
    }

    /// Renews a lease until it is dropped or lost, and then releases it.
    async fn keep_alive(
        self,
        (space, token): (String, i64),
        deadline: LeaseDeadline,
        dropped: oneshot::Receiver<()>,
    ) {
        let (leases, own_lease) =
            (self.collection("leases"), doc! { "_id": &space, "token": token });
        let renewing = async {
            loop {
                tokio::time::sleep(self.lease_time / 10).await;
                let requested_at = Instant::now();
                let live = doc! { "_id": &space, "token": token, "$expr": is_live() };
                let extend = vec![doc! { "$set": { "expires": self.expiry() } }];
                match leases.update_one(live, extend).await {
                    // Work was cancelled when the deadline passed, so the lease must stay expired.
                    _ if deadline.check().is_err() => return,
                    Ok(renewed) if renewed.matched_count == 0 => return deadline.set(requested_at),
                    Ok(_) => deadline.set(requested_at + self.lease_time),
                    Err(_) => {}
                }
            }
        };
        tokio::select! { () = renewing => {}, _ = dropped => {} }
        let release = doc! { "$set": { "expires": DateTime::from_millis(0), "session": null } };
        let _ = leases.update_one(own_lease, release).await;
    }
}
