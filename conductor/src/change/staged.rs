//! A verified plan that can be shown, stored as pending, or run.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::name::{Digest, VolumeId};
use ancor_compiler::plan::{Action, Operation, Plan};
use ancor_compiler::secret;
use ancor_compiler::system::Key;
use ancor_compiler::target::{Placement, Purpose, Target};
use ancor_compiler::verify::verify;
use ancor_sites::provider::Provider;
use ancor_store::{Lease, Write};
use jiff::Timestamp;

use super::channel_secrets;
use super::manual_repair::ManualRepair;
use super::pipeline::{self, Connections, Repairs, started_volumes};
use crate::executor::{Controls, VerifiedPlan};
use crate::plan_report::PlanReport;
use crate::state::Context;
use crate::state::environment::{
    ACTIVE, COMMITTED, Environment, PENDING, Pending, RUN, Revision, TASK, Tombstone,
};
use crate::state::plan_file::PlanFile;
use crate::state::record::{FILES, put, put_files};
use crate::state::trace::{self, Head, TracedIntent};
use crate::state::vault::Vault;
use crate::state::{history, secrets};
use crate::{Error, Result};

/// The space whose lease a change holds while it takes room at sites that have a `capacity`.
const SITES: &str = "@sites";

pub struct Change<'a> {
    pub(super) context: &'a Context,
    pub(crate) lease: Option<Lease>,
    pub(crate) environment: Environment,
    pub(super) connections: Connections,
    pub(super) vault: Vault,
    pub(crate) revision: Revision,
    pub(super) plan: VerifiedPlan,
    /// Those that their site no longer has. The plan starts an instance on one only if that is accepted.
    pub(super) lost_volumes: BTreeSet<VolumeId>,
    /// Absent for a change of the supervisor's, which checks and repairs in its own rounds.
    pub(super) repairs: Option<Repairs>,
    /// Whether its plan was stored, and must do no more than it showed.
    pub(super) is_reviewed: bool,
    pub(super) bundles: BTreeMap<Digest, Bundle>,
    pub(super) warnings: Vec<Diagnostic>,
    /// Whether running it makes the pending plan pointless, rather than stale.
    pub(super) supersedes_pending: bool,
    /// Whether it is the active change already.
    pub(super) is_accepted: bool,
    /// Set for a repair on demand, which goes on with further plans.
    pub(super) manual_repair: Option<ManualRepair>,
    /// Until it has a trace, unless it goes on with that of an unfinished change.
    pub(super) aim: Option<TracedIntent>,
}

impl Change<'_> {
    pub fn report(&self) -> PlanReport {
        let Self { environment, revision, plan, .. } = self;
        let mut report =
            PlanReport::new(&environment.name, &environment.model, &revision.target, plan);
        report.site = revision.site.clone();
        report.notes.extend(self.creators().flat_map(|provider| provider.caveats()));
        if plan.changes.iter().any(|change| change.site.is_external()) {
            report.notes.push(
                "the steps of external members change only their data, and touch no host".into(),
            );
        }
        report
    }

    /// The same for two changes only if whoever has reviewed one has reviewed the other.
    pub fn fingerprint(&self) -> Digest {
        let Plan { changes, data, openings, steps, downtime, data_loss, .. } = &*self.plan;
        let changes = changes.iter().map(|it| (it.action, &it.instance, it.restart));
        let steps = steps.iter().map(|it| (it.action.kind(), it.action.instance(), &it.after));
        let (changes, steps) = (Vec::from_iter(changes), Vec::from_iter(steps));
        let shown = (changes, data, openings, steps, downtime, data_loss);
        Digest::of(&(&self.environment.header.id, self.revision.target.blueprint.id(), shown))
    }

    /// What the checker has said of the spec, if there is a new one.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// The plan, for a tool that studies other orders. What is edited here is not verified again.
    pub fn unverified_plan(&mut self) -> &mut Plan {
        self.plan.unverified_mut()
    }

    /// The plan in a form that can be kept elsewhere, and run later.
    pub fn to_file(&self) -> PlanFile {
        let mut pending = self.pending(Plan::clone(&self.plan));
        // Steps of a change that is running alter the system, but not the header.
        if self.lease.is_none() && self.environment.active.is_some() {
            pending.base = u64::MAX;
        }
        PlanFile::new(&self.environment, pending, self.bundles.clone())
    }

    /// Stores it as the pending plan, in place of any other.
    pub async fn save(mut self) -> Result<()> {
        let (lease, plan) = (self.take_lease()?, std::mem::take(&mut self.plan).into_plan());
        let target = std::mem::replace(&mut self.revision.target, Target::teardown());
        let mut pending = self.pending(plan);
        pending.revision.target = target;
        let mut batch =
            vec![self.environment.write_header()?, put(PENDING, String::new(), Some(&pending))?];
        self.environment.pending = Some(pending);
        batch.extend(self.write_files(&self.history().await?).await?);
        Ok(self.context.store.write(&lease, batch).await?)
    }

    fn pending(&self, plan: Plan) -> Pending {
        let (base, revision) = (self.environment.header.changed_at, self.revision.clone());
        Pending { base, revision, plan, planned_at: Timestamp::now() }
    }

    /// Runs it to its end, or as far as it goes. A later `Request::Commit` goes on from there.
    pub async fn run(mut self, controls: &Controls<'_>) -> Result<()> {
        let lease = self.take_lease()?;
        match self.manual_repair.take() {
            Some(manual_repair) => manual_repair.run(self, &lease, controls).await,
            None => {
                let outcome = self.run_under(&lease, controls).await;
                self.roll_back_if_asked(outcome, &lease, controls).await
            }
        }
    }

    pub(super) async fn run_under(&mut self, lease: &Lease, controls: &Controls<'_>) -> Result<()> {
        if !self.is_accepted {
            self.context.check_store(&self.environment.name).await?;
        }
        for provider in self.connections.providers.values() {
            provider.revive().await;
        }
        if self.is_accepted {
            self.run_accepted(lease, controls).await
        } else if self.is_pointless() {
            // A cloud's rules and jump host follow from ancor.yaml too, and may have drifted.
            let addresses = lease.deadline.clone().during(self.reserve()).await?;
            let mut batch = self.note_reserved(addresses)?;
            lease.deadline.clone().during(self.tidy()).await?;
            batch.extend(self.forget_released()?);
            batch.extend(self.supersedes_pending.then_some(Write::DeleteKind(PENDING)));
            self.context.store.write(lease, batch).await?;
            self.report_what_is_down()
        } else {
            self.environment.run = None;
            Box::pin(self.carry_out(lease, controls)).await
        }
    }

    /// Whether it would leave even the record of the environment as it is.
    pub(super) fn is_pointless(&self) -> bool {
        let kept = |it: &Revision| {
            it.spec_source.as_ref().map(|it| (it.values.clone(), it.library.clone()))
        };
        let is_remembered = |it: &Revision| {
            it.target.scaled == self.revision.target.scaled && kept(it) == kept(&self.revision)
        };
        self.changes_nothing() && self.environment.committed.as_ref().is_some_and(is_remembered)
    }

    fn changes_nothing(&self) -> bool {
        self.environment.is_left_as_it_is(&self.revision, &self.plan)
    }

    pub(super) fn take_lease(&mut self) -> Result<Lease> {
        self.lease.take().ok_or(Error::Refused("a dry run changes nothing".into()))
    }

    pub(super) fn created(&self) -> impl Iterator<Item = &Placement> {
        let created = self.plan.steps.iter().filter_map(|step| match &step.action {
            Action::Instance { id, operation: Operation::Create } => Some(id),
            _ => None,
        });
        let created: HashSet<_> = created.collect();
        let Target { instances, temporary_replicas, .. } = &self.revision.target;
        instances.iter().chain(temporary_replicas).filter(move |it| created.contains(&it.id))
    }

    /// The providers of the sites where it creates instances.
    pub(super) fn creators(&self) -> impl Iterator<Item = &Arc<dyn Provider>> {
        let sites: BTreeSet<_> = self.created().map(|it| &it.site).collect();
        sites.into_iter().filter_map(|site| self.connections.providers.get(site))
    }

    /// Makes this the active change.
    pub(super) async fn begin(&mut self, lease: &Lease) -> Result<()> {
        let _room = self.hold_capacity().await?;
        let batch = self.beginning().await?;
        Ok(self.context.store.write(lease, batch).await?)
    }

    /// Another environment may have taken room at a site since this was planned. None can while the
    /// lease that this returns is held, and by then this change's instances are in the store for it to count.
    async fn hold_capacity(&mut self) -> Result<Option<Lease>> {
        let (context, creates) = (self.context, self.created().next().is_some());
        let target = &mut self.revision.target;
        let planned = target.limits.capacity.clone();
        if planned.is_empty() || !creates {
            return Ok(None);
        }
        let lease = context.lease_briefly(SITES).await?;
        for site in planned.keys() {
            let room = pipeline::remaining_capacity(context, &self.environment.name, site).await?;
            room.into_iter().for_each(|room| target.set_capacity(site, room));
        }
        if target.limits.capacity != planned {
            verify(&self.environment.model, target, &self.plan).map_err(|violation| {
                Error::Refused(format!(
                    "another environment has taken room since this was planned: {}. Run the command again",
                    violation.detail
                ).into())
            })?;
        }
        Ok(Some(lease))
    }

    async fn beginning(&mut self) -> Result<Vec<Write>> {
        let changes_nothing = self.changes_nothing();
        history::check_overwritten_spec(
            self.context.store(),
            &self.environment.name,
            &self.revision,
        )
        .await?;
        let mut traces = trace::heads(self.context.store(), &self.environment.name).await?;
        let opening = self.open_trace(&mut traces).await?;
        let environment = &mut self.environment;
        environment.header.revision += 1;
        if !changes_nothing {
            environment.header.changed_at = environment.header.revision;
        }
        if self.revision.target.purpose == Purpose::Teardown && environment.latest().is_some() {
            let spec_source = environment
                .active
                .iter()
                .chain(&environment.committed)
                .find_map(|it| it.spec_source.as_ref());
            let values = spec_source.map(|it| &it.values).or(environment
                .header
                .tombstone
                .as_ref()
                .map(|it| &it.values));
            let mut values = values.cloned().unwrap_or_default();
            values.retain(|_, value| secret::reference(value).is_some());
            environment.header.tombstone =
                Some(Tombstone { site: self.revision.site.clone(), values });
        }
        if environment.model.networks.is_empty() && environment.model.volumes.is_empty() {
            environment.header.home =
                Some(self.context.home.clone()).filter(|it| it.to_str().is_some());
        }
        let channels = channel_secrets::provide(environment, &self.vault, &self.revision.target)?;
        let before = secrets::remember(environment)?;
        environment.active = Some(self.revision.clone());
        let mut batch = vec![
            environment.write_header()?,
            put(ACTIVE, String::new(), Some(&self.revision))?,
            put(RUN, String::new(), environment.run.as_ref())?,
        ];
        batch.extend(channels.into_iter().chain(before).chain(secrets::remember(environment)?));
        batch.extend(secrets::write_ssh_secret(environment)?);
        self.vault.channels = environment.secrets.clone();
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
        // The site makes these anew, and must not take them for volumes that have been emptied.
        for id in started_volumes(&self.revision.target, &self.plan).into_keys() {
            let volume = environment.model.volumes.get_mut(id);
            if let Some(volume) = volume.filter(|_| self.lost_volumes.contains(id)) {
                volume.has_data = false;
                batch.push(environment.write_record(&Key::Volume(id.clone()))?);
            }
        }
        batch.extend(opening);
        batch.extend(self.write_files_for(&self.history().await?, &traces).await?);
        Ok(batch)
    }

    /// Makes this the committed change.
    pub(super) async fn conclude(&mut self, counts: [usize; 3]) -> Result<Vec<Write>> {
        if self.revision.target.purpose == Purpose::Teardown {
            return self.environment.write_tombstone();
        }
        let environment = &mut self.environment;
        let marks = channel_secrets::mark_replaced(environment, &self.revision.target)?;
        environment.committed = environment.active.take();
        environment.header.tombstone = None;
        let mut batch = vec![
            environment.write_header()?,
            put(COMMITTED, String::new(), Some(&self.revision))?,
            Write::DeleteKind(ACTIVE),
            Write::DeleteKind(RUN),
        ];
        batch.extend(marks);
        batch.extend(channel_secrets::forget_old_names(environment, &self.revision.target));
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
        history::entries(self.context.store(), &self.environment.name).await
    }

    async fn write_files(&self, history: &[history::Entry]) -> Result<Vec<Write>> {
        let traces = trace::heads(self.context.store(), &self.environment.name).await?;
        self.write_files_for(history, &traces).await
    }

    /// Stores the bundles that the environment, its history or its traces refer to, and deletes the rest.
    async fn write_files_for(
        &self,
        history: &[history::Entry],
        traces: &[trace::Head],
    ) -> Result<Vec<Write>> {
        let Environment { name, model, committed, active, pending, .. } = &self.environment;
        let revisions = committed.iter().chain(active).chain(pending.iter().map(|it| &it.revision));
        let mut needed: HashSet<_> = revisions.flat_map(Revision::files).collect();
        needed.extend(model.builds.values().filter_map(|build| build.options.files.as_ref()));
        needed.extend(history.iter().flat_map(|entry| &entry.files));
        needed.extend(traces.iter().flat_map(trace::Head::contents));

        let mut batch = Vec::new();
        for key in self.context.store.keys(name, FILES).await? {
            if !needed.remove(&Digest::from(key.as_str())) {
                batch.push(Write::Delete { kind: FILES, key });
            }
        }
        for (digest, bundle) in self.bundles.iter().filter(|(digest, _)| needed.contains(digest)) {
            batch.push(put_files(digest, bundle)?);
        }
        Ok(batch)
    }

    /// Comes before it is the active change.
    pub(super) async fn open_trace(&mut self, heads: &mut Vec<Head>) -> Result<Vec<Write>> {
        let Some(aim) = self.aim.take_if(|_| !self.plan.steps.is_empty()) else {
            return Ok(Vec::new());
        };
        let Self { environment, revision, bundles, .. } = self;
        let own = revision.site.as_ref().and_then(|site| revision.providers.get(site));
        let provider = own.or(revision.providers.values().next()).cloned().unwrap_or_default();
        let head =
            Head { provider: Some(provider), ..Head::new(environment, revision, aim, bundles) };
        trace::append(self.context.store(), heads, head).await
    }
}
