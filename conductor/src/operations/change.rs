//! A verified plan that can be shown, stored as pending, or run.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::name::Digest;
use ancor_compiler::plan::{Action, Operation, Plan};
use ancor_compiler::target::Purpose;
use jiff::Timestamp;

use super::retry::Retries;
use super::{Conductor, PlanReport};
use crate::environment::{
    ACTIVE, COMMITTED, Environment, FILES, PENDING, Pending, Revision, TASK, put,
};
use crate::executor::{self, Controls, Effects};
use crate::plan_file::PlanFile;
use crate::provider::{Provider, Providers};
use crate::store::{Lease, Write};
use crate::{Error, Result, files, history};

pub struct Change<'a> {
    pub(super) conductor: &'a Conductor,
    pub(super) lease: Option<Lease>,
    pub(super) environment: Environment,
    pub(super) providers: Providers,
    pub(super) revision: Revision,
    pub(super) plan: Plan,
    pub(super) bundles: BTreeMap<Digest, Bundle>,
    pub(super) warnings: Vec<Diagnostic>,
    /// Whether running it makes the pending plan pointless, rather than stale.
    pub(super) supersedes_pending: bool,
}

impl Change<'_> {
    pub fn report(&self) -> PlanReport {
        let Self { environment, revision, plan, .. } = self;
        let mut report =
            PlanReport::new(&environment.name, &environment.model, &revision.target, plan);
        report.site = revision.site.clone();
        report.notes.extend(self.creators().flat_map(|provider| provider.caveats()));
        report
    }

    /// What the checker has said of the spec, if there is a new one.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// The plan, for a tool that studies other orders. What is edited here is not verified again.
    pub fn unverified_plan(&mut self) -> &mut Plan {
        &mut self.plan
    }

    /// The plan in a form that can be kept elsewhere, and run later.
    pub fn to_file(&self) -> PlanFile {
        let Environment { name, header, .. } = &self.environment;
        PlanFile::new(name, header.clone(), self.pending(self.plan.clone()), self.bundles.clone())
    }

    /// Stores it as the pending plan, in place of any other.
    pub async fn save(mut self) -> Result<()> {
        let (lease, plan) = (self.take_lease()?, std::mem::take(&mut self.plan));
        self.environment.pending = Some(self.pending(plan));
        let pending = put(PENDING, String::new(), self.environment.pending.as_ref())?;
        let mut batch = vec![self.environment.write_header()?, pending];
        batch.extend(self.write_files(&self.history().await?).await?);
        self.conductor.store.write(&lease, batch).await
    }

    fn pending(&self, plan: Plan) -> Pending {
        let (base, revision) = (self.environment.header.changed_at, self.revision.clone());
        Pending { base, revision, plan, planned_at: Timestamp::now() }
    }

    /// Runs it to its end, or as far as it goes. A later `Request::Commit` goes on from there.
    pub async fn run(mut self, controls: &Controls<'_>) -> Result<()> {
        let lease = self.take_lease()?;
        let store = self.conductor.store();
        for provider in self.providers.values() {
            provider.revive().await;
        }
        let is_remembered = |it: &Revision| {
            let kept = |it: &Revision| {
                it.recipe.as_ref().map(|it| (it.values.clone(), it.library.clone()))
            };
            it.target.scaled == self.revision.target.scaled && kept(it) == kept(&self.revision)
        };
        if self.changes_nothing() && self.environment.committed.as_ref().is_some_and(is_remembered)
        {
            let batch = self.supersedes_pending.then_some(Write::DeleteKind(PENDING));
            return store.write(&lease, batch.into_iter().collect()).await;
        }

        let (mut retries, asked_for) = (Retries::default(), history::counts(&self.plan));
        loop {
            self.prepare(controls).await?;
            store.write(&lease, self.begin().await?).await?;
            let (providers, force) = (self.providers.clone(), self.plan.waivers.force);
            let effects = Effects { providers, files: self.load_files().await?, force };
            let environment = &mut self.environment;
            match executor::execute(store, &lease, environment, &self.plan, &effects, controls)
                .await
            {
                Ok(()) => return store.write(&lease, self.conclude(asked_for).await?).await,
                Err(Error::Unfinished { failures })
                    if self.plan_around(&failures, &mut retries, controls).await => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn changes_nothing(&self) -> bool {
        self.environment.is_left_as_it_is(&self.revision, &self.plan)
    }

    async fn prepare(&self, controls: &Controls<'_>) -> Result<()> {
        let mut halt = controls.halt.clone();
        for provider in self.creators().collect::<Vec<_>>() {
            tokio::select! {
                prepared = provider.prepare(&self.revision.target, controls.observer) => prepared?,
                Ok(_) = halt.wait_for(|halt| *halt) => {
                    return Err(Error::Refused("stopped before the first step".into()));
                }
            }
        }
        Ok(())
    }

    fn take_lease(&mut self) -> Result<Lease> {
        self.lease.take().ok_or(Error::Refused("a dry run changes nothing".into()))
    }

    /// The providers of the sites where it creates instances.
    fn creators(&self) -> impl Iterator<Item = &Arc<dyn Provider>> {
        let created = self.plan.steps.iter().filter_map(|step| match &step.action {
            Action::Instance { id, operation: Operation::Create } => Some(id),
            _ => None,
        });
        let (created, instances) =
            (created.collect::<HashSet<_>>(), &self.revision.target.instances);
        let sites = instances.iter().filter(|it| created.contains(&it.id)).map(|it| &it.site);
        sites.collect::<BTreeSet<_>>().into_iter().filter_map(|site| self.providers.get(site))
    }

    /// Makes this the active change.
    async fn begin(&mut self) -> Result<Vec<Write>> {
        let changes_nothing = self.changes_nothing();
        let environment = &mut self.environment;
        environment.header.revision += 1;
        if !changes_nothing {
            environment.header.changed_at = environment.header.revision;
        }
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
    async fn conclude(&mut self, counts: [usize; 3]) -> Result<Vec<Write>> {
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
            counts,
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
        let mut needed: HashSet<_> = revisions.flat_map(Revision::files).collect();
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
        // An instance that is leaving is reconfigured from the files that it was made with.
        for digest in
            self.environment.model.builds.values().filter_map(|it| it.handling.files.as_ref())
        {
            if !files.contains_key(digest) {
                let bundle = self.environment.load_files(self.conductor.store(), digest).await?;
                files.insert(digest.clone(), Arc::new(bundle));
            }
        }
        Ok(files)
    }
}
