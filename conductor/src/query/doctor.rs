//! The checks behind `ancor doctor`: the store, the backups, the sites and each environment.

use ancor_sites::host::find_program;
use ancor_sites::provider::Owner;
use ancor_sites::transport::{Command, capture};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ReadModel, load_read_models, supervision, unreadable_environments};
use crate::runtime::master::Master;
use crate::runtime::repository::{self, RepositoryError};
use crate::runtime::sites;
use crate::state::key_record::KeyRecord;
use crate::state::kinds::LEADERSHIP;
use crate::state::{Context, secrets, snapshot};
use crate::{Error, Result};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub subject: String,
    /// `ok`, `warning` (a problem that nothing depends on yet) or `error`.
    pub status: String,
    pub detail: String,
}

impl Finding {
    pub fn new(subject: String, outcome: Result<String, String>, is_required: bool) -> Self {
        let status = match outcome {
            Ok(_) => "ok",
            Err(_) if is_required => "error",
            Err(_) => "warning",
        };
        Self { subject, status: status.into(), detail: outcome.unwrap_or_else(|problem| problem) }
    }
}

pub async fn doctor(context: &Context) -> Result<Vec<Finding>> {
    context.store.check().await?;
    let mut environments = unreadable_environments(context).await?;
    environments.extend(load_read_models(context, None).await?.iter().map(ReadModel::summary));
    environments.sort_by(|a, b| a.slug.cmp(&b.slug));
    let python = find_program("python3").map(|path| path.display().to_string());
    let python = python.ok_or("not in PATH; the quick start needs it".into());
    let mut findings = vec![
        Finding::new("home".into(), Ok(context.home.display().to_string()), true),
        Finding::new("store".into(), check_store(context).await.map_err(|it| it.to_string()), true),
        Finding::new("python3".into(), python, false),
    ];
    if let Ok(Some(record)) = KeyRecord::load(context).await {
        let outcome = record.key(context).map(|it| format!("{it:?}")).map_err(|it| it.to_string());
        findings.push(Finding::new("key".into(), outcome, record.unfinished.is_some()));
    }
    if context.config.backups.is_some() {
        let listed = match find_program("restic") {
            Some(_) => repository::list(context, None).await,
            None => Err(RepositoryError::NoRestic.into()),
        };
        let outcome =
            listed.map(|it| format!("{} in the repository", it.len())).map_err(|it| it.to_string());
        findings.push(Finding::new("backups".into(), outcome, true));
    }
    for (name, site) in &context.config.sites {
        let owner = Owner::new("doctor", "doctor", &context.home);
        let described = async { context.connector.connect(site, owner).await?.describe().await };
        let mut outcome = described.await.map_err(|error| error.to_string());
        if let Some(folder) = site.module_path.iter().find(|folder| !folder.is_dir()) {
            outcome = Err(format!("{} in its `module_path` is not a folder", folder.display()));
        }
        let is_required = context.config.default_site.as_ref() == Some(name)
            || environments.iter().any(|it| it.sites.contains(name));
        findings.push(Finding::new(format!("site {name}"), outcome, is_required));
        if let Some(settings) = &site.puppet {
            let outcome = async { Master::new(settings)?.check().await }.await;
            let outcome = outcome.map_err(|error| error.to_string());
            findings.push(Finding::new(format!("master of {name}"), outcome, is_required));
        }
    }
    for environment in environments {
        let name = &environment.slug;
        let undeclared =
            environment.sites.iter().find(|it| !context.config.sites.contains_key(*it));
        let damage = context.store.check_values(name).await.err();
        let outcome = match (environment.state.as_str(), damage, undeclared) {
            ("unreadable", ..) => Err(environment.error.unwrap_or_default()),
            (_, Some(damage), _) => Err(damage.to_string()),
            (.., Some(site)) => Err(format!("its site `{site}` is not in ancor.yaml")),
            ("unfinished", ..) => {
                Err("a change is unfinished; run `ancor environment commit`".into())
            }
            (state, ..) => Ok(state.into()),
        };
        findings.push(Finding::new(format!("environment {name}"), outcome, true));
        findings.extend(check_access(context, name).await);
        findings.extend(check_credentials(context, name).await);
        if let Ok(Some(problem)) = stalled_supervisor(context, name).await {
            findings.push(Finding::new(format!("supervisor of {name}"), Err(problem), true));
        }
    }
    Ok(findings)
}

/// Warns of each secret or certificate that is due. One that has expired is an error.
async fn check_credentials(context: &Context, name: &str) -> Vec<Finding> {
    let Ok(snapshot) = snapshot::load(context, name).await else { return Vec::new() };
    let (credentials, now) = (snapshot.environment.credentials(), Timestamp::now());
    let findings = credentials.iter().filter_map(|it| {
        Some(Finding::new(
            format!("{} of {name}", it.name),
            Err(it.warning(now)?),
            it.has_expired(now),
        ))
    });
    findings.collect()
}

/// Checks that this machine can open an environment's secrets and log in to its cloud instances.
async fn check_access(context: &Context, name: &str) -> Vec<Finding> {
    /// One successful login among this many instances proves that a site is accessible.
    const MAX_LOGINS: usize = 3;
    let Ok(snapshot) = snapshot::load(context, name).await else { return Vec::new() };
    let (environment, model) = (&snapshot.environment, &snapshot.environment.model);
    if let Err(error) = secrets::open_vault(context, environment) {
        return vec![Finding::new(format!("secrets of {name}"), Err(error.to_string()), true)];
    }
    let mut findings = Vec::new();
    for (site, _) in context.config.sites.iter().filter(|it| it.1.is_cloud()) {
        let there = model.instances.values().filter(|it| it.placement.site == *site);
        let serving =
            there.filter(|it| it.is_in_service() && !model.build_of(it).method.is_immutable());
        let mut outcome = None;
        for it in serving.take(MAX_LOGINS).map(|it| &it.placement) {
            let login = async {
                let transport =
                    sites::connect_provider(context, environment, site).await?.transport(it);
                Ok::<_, Error>(capture(&*transport, &Command::new(&["true"]), &[]).await?)
            };
            let tried = login.await.map(|_| format!("logged in to {}", it.name));
            if outcome.insert(tried.map_err(|it| it.in_one_line())).is_ok() {
                break;
            }
        }
        findings
            .extend(outcome.map(|it| Finding::new(format!("login to {name} at {site}"), it, true)));
    }
    findings
}

/// Taking a lease is a write that changes no record, so it safely detects a full or read-only disk.
async fn check_store(context: &Context) -> Result<String> {
    match context.store.lease("@doctor").await {
        Ok(_) | Err(ancor_store::Error::Locked { .. }) => {}
        Err(error) => return Err(error.into()),
    }
    for space in context.store.stamps().await?.keys().filter(|it| it.starts_with('@')) {
        context.store.check_values(space).await?;
    }
    Ok(context.store.describe())
}

/// Describes the problem if a server leads supervision but has stopped checking an environment.
async fn stalled_supervisor(context: &Context, environment: &str) -> Result<Option<String>> {
    let supervision = supervision::show_supervision(context, environment).await?;
    let last = supervision.checked_at.filter(|_| !supervision.watched);
    let is_led = last.is_some() && context.store.is_leased(LEADERSHIP).await?;
    let is_deployed = snapshot::load(context, environment).await?.environment.latest().is_some();
    Ok(last.filter(|_| is_led && is_deployed).map(|it| {
        format!(
            "a server is the supervisor, but has not finished a round since {it:.0}. See \
             that server's log"
        )
    }))
}
