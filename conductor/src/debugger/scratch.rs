//! Scratch environments, which exist for one run. Each has its own home, store, key, seed and
//! network, so it cannot refer to any resource of a real environment.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use ancor_compiler::name::SiteName;
use ancor_compiler::plan::Waivers;
use ancor_compiler::requirement::{Method, Spec};
use ancor_compiler::resolve::ResolveContext;
use ancor_sites::connector::ConfiguredProviders;
use ancor_sites::files;
use ancor_sites::settings::{Site, SiteKind};
use ancor_store::LockFile;

use super::error::DebuggerError;
use crate::change::{self, Edit, Request, StageOptions, Trigger};
use crate::config::Config;
use crate::error::HALTED;
use crate::event::{Event, StepFailure};
use crate::executor::Controls;
use crate::source::{Library, ParameterValues, SpecFile};
use crate::state::Context;
use crate::state::health::Health;
use crate::state::trace::{Entry, Trace};
use crate::{Error, Result, query, random};

pub(super) const NAME: &str = "scratch";
/// How many rounds of commit and repair may follow a fault.
const MAX_ROUNDS: usize = 4;

/// Creates and removes scratch environments.
pub struct Lab {
    /// Scratch environments are in this home's `scratch` folder.
    pub home: PathBuf,
    /// Only the sites are used.
    pub config: Config,
    pub library: Library,
    pub relay: Vec<OsString>,
}

pub(super) struct Scratch<'a> {
    pub context: Context,
    controls: &'a Controls<'a>,
    /// Every failure that was not injected, even if a retry later succeeded.
    failures: Mutex<Vec<StepFailure>>,
}

pub(super) struct Problem {
    pub summary: String,
    pub output: String,
}

impl Lab {
    /// Returns settings in which each site of the specs is a copy of one `local` or `docker` site.
    pub(super) fn scratch_config(
        &self,
        specs: &[&Spec],
        asked: Option<&str>,
        allows_external: bool,
    ) -> Result<Config> {
        let mut roles = specs.iter().flat_map(|it| it.roles());
        let is_external = |method: &Method| matches!(method, Method::External { .. });
        let external = roles.find(|it| it.implementations.iter().any(|it| is_external(&it.method)));
        if let Some(role) = external.filter(|_| !allows_external) {
            return Err(DebuggerError::ExternalRole(role.slug.clone()).into());
        }
        let named = specs.iter().flat_map(|it| it.sites().keys()).filter(|it| !it.is_external());
        let mut names: BTreeSet<_> = named.cloned().collect();
        let fits_local = || {
            let all: BTreeSet<_> = names.iter().cloned().chain(["default".into()]).collect();
            let context = ResolveContext {
                script_only_sites: all.clone(),
                non_cloud_sites: all,
                ..ResolveContext::stateless()
            };
            specs.iter().all(|it| context.can_run(it))
        };
        let is_here = |it: &&Site| matches!(it.kind, SiteKind::Local | SiteKind::Docker(_));
        let default = self.config.default_site.as_ref().and_then(|it| self.config.sites.get(it));
        let template = match (asked, default.filter(is_here)) {
            (Some(name), _) => self.config.site(name)?,
            (None, Some(site)) => site,
            (None, None) => self.config.site(if fits_local() { "local" } else { "docker" })?,
        };
        if !is_here(&template) {
            return Err(DebuggerError::RemoteSite(template.name.clone()).into());
        }
        names.insert(template.name.clone());
        let mut config = copies(template, &names);
        // Puppet classes come from the module paths of the real sites.
        let real = names.iter().filter_map(|it| self.config.sites.get(it)).chain(default);
        let module_path: Vec<_> = real.flat_map(|it| it.module_path.clone()).collect();
        config.sites.values_mut().for_each(|it| it.module_path = module_path.clone());
        Ok(config)
    }

    /// Runs `work` in a new scratch environment, which is always removed. A halt cancels `work`.
    pub(super) async fn with_scratch<T>(
        &self,
        config: &Config,
        controls: &Controls<'_>,
        work: impl AsyncFnOnce(&Scratch) -> Result<T>,
    ) -> Result<T> {
        let provider = config.sites.values().next().map_or("local", Site::provider);
        let home = self.folder().join(format!("{provider}-{}", &random::hex(1)[..8]));
        files::create_private(&self.folder())?;
        let _owner = claim(&home)?;
        let context = self.open(&home, config.clone()).await?;
        let (scratch, mut halt) =
            (Scratch { context, controls, failures: Mutex::default() }, controls.halt.clone());
        let outcome = tokio::select! {
            biased;
            Ok(_) = halt.wait_for(|halt| *halt) => Err(DebuggerError::Interrupted.into()),
            outcome = work(&scratch) => outcome,
        };
        drop(scratch);
        let removed = self.remove(&home).await;
        removed.map_err(|cause| DebuggerError::ScratchNotRemoved { home, cause })?;
        outcome
    }

    /// Removes the scratch environments of processes that have died.
    pub(super) async fn remove_abandoned(&self, controls: &Controls<'_>) {
        let homes = fs::read_dir(self.folder()).into_iter().flatten().flatten().map(|it| it.path());
        for home in homes.filter(|it| it.is_dir()) {
            let Ok(Some(_owner)) = claim(&home) else { continue };
            let text = match self.remove(&home).await {
                Ok(()) => "Removed a scratch environment that an earlier run left.".into(),
                Err(error) => {
                    format!("warning: cannot remove {}: {}", home.display(), error.in_one_line())
                }
            };
            (controls.observer)(Event::Preparing(&text));
        }
    }

    fn folder(&self) -> PathBuf {
        self.home.join(NAME)
    }

    async fn open(&self, home: &Path, config: Config) -> Result<Context> {
        let connector = ConfiguredProviders { relay: self.relay.clone() };
        Context::open(home, config, self.library.clone(), connector).await
    }

    /// Needs only the home, because the home's name starts with the name of the provider.
    async fn remove(&self, home: &Path) -> Result<()> {
        let is_docker =
            home.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"docker"));
        let template = if is_docker { Site::docker("docker") } else { Site::local("local") };
        match self.open(home, Config::default()).await?.environment(NAME).await {
            Err(Error::NotFound { .. }) => {}
            Err(error) => return Err(error),
            Ok(environment) => {
                let with_volumes = environment.model.volumes.values().map(|it| &it.site);
                let named = environment.latest().into_iter().flat_map(|it| it.providers.keys());
                let sites = environment.model.networks.keys().chain(with_volumes).chain(named);
                let context = self.open(home, copies(&template, &sites.cloned().collect())).await?;
                // Skip the hooks, since draining would only delay the removal.
                change::destroy_scratch_environment(&context, NAME).await?;
            }
        }
        fs::remove_dir_all(home).map_err(Error::io("remove", home))
    }
}

pub(super) fn before_faults(trace: &Trace) -> impl Iterator<Item = &Entry> {
    trace.steps.iter().take_while(|it| !it.outcome.is_fault())
}

fn claim(home: &Path) -> Result<Option<LockFile>> {
    let path = home.with_extension("lock");
    LockFile::try_take(&path).map_err(Error::io("lock", &path))
}

/// The copies omit what real environments share: an existing network, a Puppet master and capacity.
fn copies(template: &Site, names: &BTreeSet<SiteName>) -> Config {
    let copy = |name: &SiteName| {
        let cidr = template.cidr.filter(|_| template.existing.is_none());
        let kind = template.kind.clone();
        (name.clone(), Site { name: name.clone(), cidr, kind, ..Site::local("") })
    };
    Config {
        default_site: Some(template.name.clone()),
        sites: names.iter().map(copy).collect(),
        ..Config::default()
    }
}

impl Scratch<'_> {
    /// Deploys the system that a change starts from, without forcing an order.
    pub async fn deploy(&self, file: &SpecFile, values: &ParameterValues) -> Result<()> {
        let request = Request::Spec(Edit { values: values.clone(), ..Edit::of(file) });
        self.prepare(Trigger::Requested(request)).await
    }

    pub async fn prepare(&self, trigger: Trigger<'_>) -> Result<()> {
        let observer = &|event: Event| {
            if let Event::Preparing(_) = event {
                (self.controls.observer)(event);
            }
        };
        let retries = Controls::DEFAULT_RETRIES;
        let controls = Controls { observer, controller: None, retries, ..self.controls.clone() };
        let waivers = Waivers { any_downtime: true, ..Waivers::default() };
        let options = StageOptions { waivers, ..StageOptions::default() };
        let change = change::stage_trigger(&self.context, NAME, trigger, &options).await?;
        change.run(&controls).await.map_err(|error| match error {
            Error::Unfinished { .. } => DebuggerError::BaselineFailed(error).into(),
            error => error,
        })
    }

    /// Returns whether the change finished.
    pub async fn run(
        &self,
        trigger: Trigger<'_>,
        waivers: &Waivers,
        controls: &Controls<'_>,
    ) -> Result<bool> {
        let observer = &|event: Event| {
            if let Event::Failed(failure) = &event
                && !failure.is_injected
            {
                let mut failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
                failures.push((*failure).clone());
            }
            (controls.observer)(event);
        };
        let options = StageOptions { waivers: waivers.clone(), ..StageOptions::default() };
        let change = change::stage_trigger(&self.context, NAME, trigger, &options).await?;
        match change.run(&Controls { observer, ..controls.clone() }).await {
            Err(Error::Unfinished { .. }) => Ok(false),
            // The caller checks the instances itself.
            Err(Error::Unhealthy(_)) => Ok(true),
            outcome => outcome.map(|()| true),
        }
    }

    pub fn failures(&self) -> Vec<StepFailure> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub async fn next_revision(&self) -> u64 {
        self.context.environment(NAME).await.map_or(0, |it| it.header.revision) + 1
    }

    /// Before the first fault, any failed step is a problem. After a fault, there is a problem only
    /// if commit and repair cannot recover.
    pub async fn find_problem(&self, trace: &Trace, is_done: bool) -> Result<Option<Problem>> {
        if let Some(entry) = before_faults(trace).find(|it| it.error.is_some()) {
            let output = self.failures().into_iter().next().map(|it| it.output).unwrap_or_default();
            return Ok(Some(Problem { summary: entry.to_string(), output }));
        }
        let why = match before_faults(trace).count() == trace.steps.len() {
            true if is_done || !self.failures().is_empty() => {
                self.unhealthy().await?.map(|it| format!("the change has ended, but {it}"))
            }
            true => None,
            false => {
                self.recover().await?.map(|it| format!("commit and repair do not converge: {it}"))
            }
        };
        Ok(why.map(|summary| Problem { summary, output: String::new() }))
    }

    /// Runs commit and repair, with more waivers in later rounds. Returns why they did not recover.
    async fn recover(&self) -> Result<Option<String>> {
        let (controls, mut why) = (Controls { controller: None, ..self.controls.clone() }, None);
        for round in 0..MAX_ROUNDS {
            let (any_downtime, force) = (round > 0, round + 1 == MAX_ROUNDS);
            let waivers = Waivers { any_downtime, force, ..Waivers::default() };
            for request in [Request::Commit, Request::Repair] {
                let is_repair = matches!(request, Request::Repair);
                why = match self.run(Trigger::Requested(request), &waivers, &controls).await {
                    Ok(true) => self.unhealthy().await?,
                    Ok(false) => {
                        Some(self.failures().last().map_or(HALTED.into(), ToString::to_string))
                    }
                    Err(Error::NotFound { .. }) => None,
                    Err(error) => why.filter(|_| is_repair).or(Some(error.in_one_line())),
                };

                if why.is_none() {
                    return Ok(None);
                }
            }
        }
        Ok(why)
    }

    /// Describes an unhealthy instance, if two rounds of checks in a row find one.
    async fn unhealthy(&self) -> Result<Option<String>> {
        let mut unhealthy = None;
        for pause in [0, 1].map(Duration::from_secs) {
            tokio::time::sleep(pause).await;
            let rows = match query::status(&self.context, NAME).await {
                Err(Error::NotFound { .. }) => Vec::new(),
                rows => rows?,
            };
            let Some(row) = rows.into_iter().find(|it| it.health != Health::Healthy) else {
                return Ok(None);
            };
            unhealthy =
                Some(format!("an instance of `{}` fails its check: {}", row.role, row.detail));
        }
        Ok(unhealthy)
    }
}
