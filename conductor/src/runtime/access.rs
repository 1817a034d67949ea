//! Connects to one instance, so that a user can run a command on it or read its log.

use std::sync::Arc;

use ancor_compiler::system::Phase;
use ancor_sites::transport::Streams;
use async_trait::async_trait;
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;

use super::configurer::Lifecycle;
use super::error::ConnectError;
use super::sites;
use crate::state::environment::find_instance;
use crate::state::redactor::{KnownSecrets, Redactor};
use crate::state::snapshot::{self, Snapshot};
use crate::state::{Context, secrets};
use crate::{Error, Result};

pub async fn connect(context: &Context, environment: &str, name: &str) -> Result<Lifecycle> {
    let snapshot = snapshot::load(context, environment).await?;
    let environment = &snapshot.environment;
    let instance = find_instance(&environment.model, name)?;
    if instance.phase < Phase::Created {
        return Err(ConnectError::NotCreated { instance: name.into() }.into());
    }
    if instance.placement.site.is_external() {
        return Err(ConnectError::External { instance: name.into() }.into());
    }
    if environment.model.build_of(instance).method.is_immutable() {
        return Err(ConnectError::Immutable { instance: name.into() }.into());
    }
    let provider =
        sites::connect_if_present(context, environment, &instance.placement.site).await?;
    Ok(Lifecycle::new(&*provider, &environment.model, instance))
}

/// The log of an instance.
pub enum Log {
    Live {
        lifecycle: Box<Lifecycle>,
        environment: String,
    },
    /// What the store has kept of a removed instance's log.
    Removed(String),
}

/// Fails if the secrets in the log could not be redacted.
pub async fn open_log(context: &Context, environment: &str, name: &str) -> Result<Log> {
    match connect(context, environment, name).await {
        Ok(lifecycle) => {
            secrets_of(context, environment).redactor().await?;
            Ok(Log::Live { lifecycle: lifecycle.into(), environment: environment.into() })
        }
        Err(error @ Error::NotFound { kind: "instance", .. }) => {
            removed_log(context, environment, name).await?.ok_or(error)
        }
        Err(error) => Err(error),
    }
}

pub async fn removed_log(context: &Context, environment: &str, name: &str) -> Result<Option<Log>> {
    Ok(context.notes(environment).removed_log(name).await?.map(Log::Removed))
}

impl Log {
    /// Streams the log: all of it, or the last `lines`.
    pub async fn print(
        &self,
        context: &Context,
        lines: Option<usize>,
        follow: bool,
        streams: Streams<'_>,
    ) -> Result<i32> {
        match self {
            Self::Live { lifecycle, environment } => {
                lifecycle.log(lines, follow, &secrets_of(context, environment), streams).await
            }
            Self::Removed(text) => {
                let all: Vec<_> = text.split_inclusive('\n').collect();
                let last = all[lines.map_or(0, |it| all.len().saturating_sub(it))..].concat();
                let written = streams.output.write_all(last.as_bytes()).await;
                written.map(|()| 0).map_err(Error::io("write to", "the output"))
            }
        }
    }
}

/// The secrets of an environment, which may change while one of its logs is followed.
struct EnvironmentSecrets<'a> {
    context: &'a Context,
    name: String,
    /// The last redactor, with the snapshot that it was built from.
    known: Mutex<Option<(Arc<Snapshot>, Redactor)>>,
}

#[async_trait]
impl KnownSecrets for EnvironmentSecrets<'_> {
    async fn redactor(&self) -> Result<Redactor> {
        let mut known = self.known.lock().await;
        let snapshot = match (snapshot::load(self.context, &self.name).await, &*known) {
            // The environment was removed, and these are the last lines of its instance's log.
            (Err(Error::NotFound { .. }), Some((_, redactor))) => return Ok(redactor.clone()),
            (snapshot, _) => snapshot?,
        };
        match &*known {
            Some((seen, redactor)) if Arc::ptr_eq(seen, &snapshot) => Ok(redactor.clone()),
            _ => {
                let redactor = secrets::build_redactor(self.context, &snapshot.environment).await?;
                Ok(known.insert((snapshot, redactor)).1.clone())
            }
        }
    }
}

fn secrets_of<'c>(context: &'c Context, environment: &str) -> EnvironmentSecrets<'c> {
    EnvironmentSecrets { context, name: environment.into(), known: Mutex::default() }
}
