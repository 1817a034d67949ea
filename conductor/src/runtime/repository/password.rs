//! Moves a repository whose password comes from the store's key to a new key.

use async_trait::async_trait;
use jiff::Timestamp;
use serde::Deserialize;

use super::restic::{Failure, Obstacle, Restic};
use crate::Result;
use crate::config::{BackupConfig, Key};
use crate::state::rekey::KeyUser;
use crate::state::used_repository::SPACE;
use crate::state::{Context, await_lease, backup};

pub struct Passwords<'a> {
    context: &'a Context,
    config: &'a BackupConfig,
}

#[derive(Deserialize)]
struct Password {
    id: String,
    current: bool,
}

impl<'a> Passwords<'a> {
    /// Returns `None` if no repository's password depends on the key.
    pub fn of(context: &'a Context) -> Option<Self> {
        let config = context.config.backups.as_ref().filter(|it| it.password_file.is_none())?;
        Some(Self { context, config })
    }

    fn with(&self, key: &Key) -> Restic {
        Restic::with_key(self.config.clone(), key)
    }

    /// Returns the id under which the repository has the key's password, if it has.
    async fn find(&self, key: &Key) -> Result<Option<String>> {
        let (restic, action) = (self.with(key), "list its passwords");
        match restic.run(action, &["key", "list", "--json", "--no-lock"], &[]).await {
            Err(Failure { obstacle: Obstacle::NoRepository | Obstacle::WrongPassword, .. }) => {
                Ok(None)
            }
            printed => {
                let all: Vec<Password> = restic.parse(action, &printed?)?;
                Ok(all.into_iter().find(|it| it.current).map(|it| it.id))
            }
        }
    }
}

#[async_trait]
impl KeyUser for Passwords<'_> {
    async fn accept(&self, old: &[Key], new: &Key) -> Result<()> {
        for key in old {
            if self.find(key).await?.is_some() && self.find(new).await?.is_none() {
                let (add, password) =
                    (["key", "add", "--new-password-file=/dev/stdin"], new.repository_password());
                self.with(key).run("add the new password", &add, password.as_bytes()).await?;
            }
        }
        Ok(())
    }

    /// Also backs the store up, since the new key opens no secret in its earlier backups.
    async fn revoke(&self, old: &[Key], new: &Key) -> Result<()> {
        if self.find(new).await?.is_none() {
            return Ok(());
        }
        let (_lease, restic) =
            (await_lease(self.context.store(), SPACE, |_| {}).await?, self.with(new));
        let state = backup::export(self.context).await?;
        restic
            .add_record(Vec::new(), Timestamp::now(), &backup::as_rekeyed(state, new)?.to_text())
            .await?;
        for key in old {
            if let Some(id) = self.find(key).await? {
                restic.run_locking("remove the old password", &["key", "remove", &id]).await?;
            }
        }
        Ok(())
    }
}
