//! A verified plan that can be shown, stored as pending, or run.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{self, Action, Operation, Plan};
use ancor_compiler::target::Purpose;
use jiff::Timestamp;

use super::{Conductor, PlanReport};
use crate::environment::{
    ACTIVE, COMMITTED, Environment, FILES, PENDING, Pending, Revision, SiteRef, TASK, put,
};
use crate::executor::{self, Controls, Effects};
use crate::provider::Provider;
use crate::store::{Lease, Write};
use crate::{Error, Result, files, history};

pub struct Change<'a> {
    pub(super) conductor: &'a Conductor,
    pub(super) lease: Option<Lease>,
    pub(super) environment: Environment,
    pub(super) site: Option<SiteRef>,
    pub(super) provider: Option<Arc<dyn Provider>>,
    pub(super) revision: Revision,
    pub(super) plan: Plan,
    pub(super) bundles: BTreeMap<Digest, Bundle>,
    /// Whether running it makes the pending plan pointless, rather than stale.
    pub(super) supersedes_pending: bool,
}

impl Change<'_> {
    pub fn report(&self) -> PlanReport {
        let Self { environment, revision, plan, .. } = self;
        let mut report =
            PlanReport::new(&environment.name, &environment.model, &revision.target, plan);
        report.site = self.site.as_ref().map(|site| site.name.clone());
        if let Some(provider) = self.provider.as_ref().filter(|_| self.creates()) {
            report.notes.extend(provider.caveats());
        }
        report
    }

    /// The plan, for a tool that studies other orders. What is edited here is not verified again.
    pub fn unverified_plan(&mut self) -> &mut Plan {
        &mut self.plan
    }

    /// Stores it as the pending plan, in place of any other.
    pub async fn save(mut self) -> Result<()> {
        let lease = self.take_lease()?;
        let site = self.site.clone().ok_or(Error::Refused("this change has no site".into()))?;
        self.environment.pending = Some(Pending {
            base: self.environment.header.revision,
            site,
            revision: self.revision.clone(),
            plan: std::mem::take(&mut self.plan),
            planned_at: Timestamp::now(),
        });
        let pending = put(PENDING, String::new(), self.environment.pending.as_ref())?;
        let mut batch = vec![self.environment.write_header()?, pending];
        batch.extend(self.write_files(&self.history().await?).await?);
        self.conductor.store.write(&lease, batch).await
    }

    /// Runs it to its end, or as far as it goes. A later `Request::Commit` goes on from there.
    pub async fn run(mut self, controls: &Controls<'_>) -> Result<()> {
        let lease = self.take_lease()?;
        let store = self.conductor.store();
        let is_settled = self.plan.steps.is_empty()
            && self.environment.active.is_none()
            && self.environment.committed.as_ref().is_some_and(|it| {
                (&it.target.blueprint, &it.target.scaled)
                    == (&self.revision.target.blueprint, &self.revision.target.scaled)
            });
        if is_settled {
            // No revision is made, so a plan that is pending stays valid.
            let batch = self.supersedes_pending.then_some(Write::DeleteKind(PENDING));
            return store.write(&lease, batch.into_iter().collect()).await;
        }

        if let Some(provider) = self.provider.as_ref().filter(|_| self.creates()) {
            let mut halt = controls.halt.clone();
            tokio::select! {
                prepared = provider.prepare(&self.revision.target, controls.observer) => prepared?,
                Ok(_) = halt.wait_for(|halt| *halt) => {
                    return Err(Error::Refused("stopped before anything was changed".into()));
                }
            }
        }
        store.write(&lease, self.begin().await?).await?;
        if let Some(provider) = self.provider.clone() {
            let effects = Effects {
                provider,
                files: self.load_files().await?,
                force: self.plan.waivers.force,
            };
            executor::execute(store, &lease, &mut self.environment, &self.plan, &effects, controls)
                .await?;
        }
        store.write(&lease, self.conclude().await?).await
    }

    fn take_lease(&mut self) -> Result<Lease> {
        self.lease.take().ok_or(Error::Refused("a dry run changes nothing".into()))
    }

    fn creates(&self) -> bool {
        let creates = |it: &plan::Step| {
            matches!(it.action, Action::Instance { operation: Operation::Create, .. })
        };
        self.plan.steps.iter().any(creates)
    }

    /// Makes this the active change.
    async fn begin(&mut self) -> Result<Vec<Write>> {
        let environment = &mut self.environment;
        environment.header.revision += 1;
        environment.header.site = self.site.clone();
        environment.active = Some(self.revision.clone());
        let mut batch =
            vec![environment.write_header()?, put(ACTIVE, String::new(), Some(&self.revision))?];
        if self.supersedes_pending {
            environment.pending = None;
            batch.push(Write::DeleteKind(PENDING));
        }
        if !self.plan.steps.is_empty() {
            batch.push(Write::DeleteKind(TASK));
        }
        for key in environment.model.adopt(&self.revision.target) {
            batch.push(environment.write_record(&key)?);
        }
        batch.extend(self.write_files(&self.history().await?).await?);
        Ok(batch)
    }

    /// Makes this the committed change.
    async fn conclude(&mut self) -> Result<Vec<Write>> {
        if self.revision.target.purpose == Purpose::Teardown {
            return Ok(vec![Write::DeleteEnvironment]);
        }
        let environment = &mut self.environment;
        environment.committed = environment.active.take();
        let mut batch =
            vec![put(COMMITTED, String::new(), Some(&self.revision))?, Write::DeleteKind(ACTIVE)];
        for key in environment.model.prune() {
            batch.push(environment.write_record(&key)?);
        }
        let mut history = self.history().await?;
        batch.extend(history::append(
            &mut history,
            self.environment.header.revision,
            &self.revision,
            &self.plan,
        )?);
        batch.extend(self.write_files(&history).await?);
        Ok(batch)
    }

    async fn history(&self) -> Result<Vec<history::Entry>> {
        history::entries(self.conductor.store(), &self.environment.name).await
    }

    /// Stores the bundles that the environment or its history refers to, and deletes the rest.
    async fn write_files(&self, history: &[history::Entry]) -> Result<Vec<Write>> {
        let Environment { name, model, committed, active, pending, .. } = &self.environment;
        let revisions = committed.iter().chain(active).chain(pending.iter().map(|it| &it.revision));
        let mut needed: HashSet<_> = revisions.flat_map(|it| it.target.blueprint.files()).collect();
        needed.extend(model.builds.values().filter_map(|build| build.handling.files.as_ref()));
        needed.extend(history.iter().flat_map(|entry| &entry.files));

        let mut batch = Vec::new();
        for key in self.conductor.store.keys(name, FILES).await? {
            if !needed.remove(&Digest::from(key.as_str())) {
                batch.push(Write::Delete { kind: FILES, key });
            }
        }
        for (digest, bundle) in self.bundles.iter().filter(|(digest, _)| needed.contains(digest)) {
            let value = files::to_tar(bundle).map_err(|error| Error::Store(error.to_string()))?;
            batch.push(Write::Put { kind: FILES, key: digest.to_string(), value });
        }
        Ok(batch)
    }

    async fn load_files(&self) -> Result<HashMap<Digest, Arc<Bundle>>> {
        let mut files = HashMap::new();
        for digest in self.revision.target.blueprint.files() {
            if !files.contains_key(digest) {
                let bundle = self.environment.load_files(self.conductor.store(), digest).await?;
                files.insert(digest.clone(), Arc::new(bundle));
            }
        }
        Ok(files)
    }
}
