//! `Change`, a verified plan that can be shown, stored as the pending plan, or run.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::diagnostic::Diagnostic;
use ancor_compiler::name::{Digest, VolumeId};
use ancor_compiler::plan::{Action, Operation, Plan};
use ancor_compiler::target::{Placement, Target};
use ancor_sites::provider::Provider;
use ancor_store::Lease;
use jiff::Timestamp;

use super::ChangeError;
use super::backups::BackupFirst;
use super::manual_repair::ManualRepair;
use super::pipeline::{Connections, Repairs};
use crate::Result;
use crate::executor::VerifiedPlan;
use crate::plan_report::PlanReport;
use crate::runtime::backups::StepBackups;
use crate::state::environment::PENDING;
use crate::state::key_record::hold_for_first_write;
use crate::state::plan_file::FORMAT;
use crate::state::trace::{self, TracedIntent};
use crate::state::{
    Context, Environment, Pending, PlanFile, Revision, SpecSource, Vault, history, put_only,
};

pub struct Change<'a> {
    pub(super) context: &'a Context,
    pub(crate) lease: Option<Lease>,
    pub(crate) environment: Environment,
    pub(super) connections: Connections,
    pub(super) vault: Vault,
    pub(crate) revision: Revision,
    pub(super) plan: VerifiedPlan,
    /// Volumes that their site no longer has. Starting an instance on one may need a waiver.
    pub(super) lost_volumes: BTreeSet<VolumeId>,
    /// `None` for the supervisor's changes, since the supervisor checks and repairs in its rounds.
    pub(super) repairs: Option<Repairs>,
    /// True if the plan was stored earlier, so that the change must do no more than it showed.
    pub(super) is_reviewed: bool,
    pub(super) bundles: BTreeMap<Digest, Bundle>,
    pub(super) warnings: Vec<Diagnostic>,
    /// True if running this change deletes the pending plan, instead of leaving it stale.
    pub(super) supersedes_pending: bool,
    /// True if a server has already stored this as the active change.
    pub(super) is_accepted: bool,
    /// Set for `environment repair`, which continues with further plans after this one.
    pub(super) manual_repair: Option<ManualRepair>,
    /// Taken when the trace is opened. `None` if the change continues an unfinished change's trace.
    pub(super) traced_intent: Option<TracedIntent>,
    /// The roles to back up before the first step. Emptied once that is done.
    pub(super) backups_first: Vec<BackupFirst>,
    /// Holds the repository while a plan with backup or restore steps runs.
    pub(super) backups: Option<Arc<StepBackups>>,
    /// Whether any plan of this change has been set up to take a backup.
    pub(super) takes_backups: bool,
    /// Whether a change was unfinished when this one was planned.
    pub(super) follows_unfinished: bool,
}

impl Change<'_> {
    pub fn report(&self) -> PlanReport {
        let Self { environment, revision, plan, .. } = self;
        let mut report =
            PlanReport::new(&environment.name, &environment.model, &revision.target, plan);
        report.site = revision.site.clone();
        report.notes.extend(self.creators().flat_map(|provider| provider.caveats()));
        if plan.changes.iter().any(|change| change.site.is_external()) {
            let note = "the steps of external members change only their data, and touch no host";
            report.notes.push(note.into());
        }
        report
    }

    /// Two changes have the same fingerprint only if they show the same plan to a reviewer.
    pub fn fingerprint(&self) -> Digest {
        let Plan { changes, data, openings, steps, downtime, data_loss, .. } = &*self.plan;
        let changes = changes.iter().map(|it| (it.action, &it.instance, it.restart));
        let steps = steps.iter().map(|it| (it.action.kind(), it.action.instance(), &it.after));
        let (changes, steps) = (Vec::from_iter(changes), Vec::from_iter(steps));
        let shown = (changes, data, openings, steps, downtime, data_loss);
        Digest::of(&(&self.environment.header.id, self.revision.target.blueprint.id(), shown))
    }

    /// The warnings about the spec, if the change has a new spec.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// Lets a test try other orders of steps. Edits are not verified again.
    pub fn unverified_plan(&mut self) -> &mut Plan {
        self.plan.unverified_mut()
    }

    pub fn to_file(&self) -> PlanFile {
        let mut pending = self.pending(Plan::clone(&self.plan));
        // A running change alters the system but not the header, so mark the plan as outdated.
        if self.lease.is_none() && self.environment.active.is_some() {
            pending.base = u64::MAX;
        }
        PlanFile {
            format: FORMAT,
            environment: self.environment.name.clone(),
            header: self.environment.header.clone(),
            basis: self.environment.latest().map(|it| it.target.blueprint.id()),
            pending,
            bundles: self.bundles.clone(),
        }
    }

    /// Stores the plan as the pending plan, replacing any earlier one.
    pub async fn save(mut self) -> Result<()> {
        let _key_lease = hold_for_first_write(self.context, &self.vault, &self.revision).await?;
        let (lease, plan) = (self.take_lease()?, std::mem::take(&mut self.plan).into_plan());
        let target = std::mem::replace(&mut self.revision.target, Target::teardown());
        let mut pending = self.pending(plan);
        pending.revision.target = target;
        let mut batch = vec![self.environment.write_header()?, put_only(PENDING, &pending)?];
        self.environment.pending = Some(pending);
        let (store, name) = (self.context.store(), &self.environment.name);
        let history = history::entries(store, name).await?;
        batch.extend(self.write_files(&history, &trace::heads(store, name).await?).await?);
        Ok(store.write(&lease, batch).await?)
    }

    fn pending(&self, plan: Plan) -> Pending {
        let (base, revision) = (self.environment.header.changed_at, self.revision.clone());
        Pending { base, revision, plan, planned_at: Timestamp::now() }
    }

    /// Returns true if the change alters neither the system nor the stored counts and parameters.
    pub(super) fn is_no_op(&self) -> bool {
        let parameters = |it: &SpecSource| (it.values.clone(), it.library.clone());
        let stored =
            |it: &Revision| (it.target.scaled.clone(), it.spec_source.as_ref().map(parameters));
        self.environment.is_unchanged_by(&self.revision, &self.plan)
            && self.environment.committed.as_ref().map(stored) == Some(stored(&self.revision))
    }

    pub(super) fn take_lease(&mut self) -> Result<Lease> {
        self.lease.take().ok_or_else(|| ChangeError::DryRun.into())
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

    /// The providers of the sites where the plan creates instances.
    pub(super) fn creators(&self) -> impl Iterator<Item = &Arc<dyn Provider>> {
        let sites: BTreeSet<_> = self.created().map(|it| &it.site).collect();
        sites.into_iter().filter_map(|site| self.connections.providers.get(site))
    }
}
