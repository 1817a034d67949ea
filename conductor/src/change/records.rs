//! Writes the records that mark the beginning and the end of a change.

use std::collections::HashSet;

use ancor_compiler::name::Digest;
use ancor_compiler::secret;
use ancor_compiler::system::Key;
use ancor_compiler::target::Purpose;
use ancor_compiler::verify::verify;
use ancor_store::{Lease, Write};

use super::{Change, ChangeError, channel_secrets, pipeline, request, rotated_secrets};
use crate::Result;
use crate::runtime::configurer::AGENT_VERSION;
use crate::state::environment::{ACTIVE, COMMITTED, PENDING, RUN, SECRET, TASK, Tombstone};
use crate::state::key_record::hold_for_first_write;
use crate::state::record::{FILES, put_files};
use crate::state::trace::{self, Head};
use crate::state::{Environment, Revision, history, notes, put, put_only, secrets};

/// The store space that a change leases while it claims a part of a site's `capacity`.
const SITES: &str = "@sites";

impl Change<'_> {
    /// Stores this change as the environment's active change.
    pub(super) async fn begin(&mut self, lease: &Lease) -> Result<()> {
        let _sites_lease = self.hold_capacity().await?;
        let _key_lease = hold_for_first_write(self.context, &self.vault, &self.revision).await?;
        let is_empty = self.environment.model.instances.is_empty();
        let batch = self.begin_writes().await?;
        self.context.store.write(lease, batch).await?;
        self.await_copies().await?;
        if is_empty {
            self.context
                .notes(&self.environment.name)
                .set(notes::AGENT_VERSION, &AGENT_VERSION)
                .await?;
        }
        tracing::debug!(revision = self.environment.header.revision, "change began");
        Ok(())
    }

    /// Verifies the plan again if another environment has taken capacity since planning. The caller
    /// must hold the returned lease until this change's instances are stored for others to count.
    async fn hold_capacity(&mut self) -> Result<Option<Lease>> {
        let (context, creates) = (self.context, self.created().next().is_some());
        let target = &mut self.revision.target;
        let planned = target.limits.capacity.clone();
        if planned.is_empty() || !creates {
            return Ok(None);
        }
        let lease = context.wait_for_lease(SITES).await?;
        for site in planned.keys() {
            let capacity =
                pipeline::remaining_capacity(context, &self.environment.name, site).await?;
            capacity.into_iter().for_each(|capacity| target.set_capacity(site, capacity));
        }
        if target.limits.capacity != planned {
            verify(&self.environment.model, target, &self.plan)
                .map_err(ChangeError::CapacityTaken)?;
        }
        Ok(Some(lease))
    }

    async fn begin_writes(&mut self) -> Result<Vec<Write>> {
        let store = self.context.store();
        history::check_overwritten_spec(store, &self.environment.name, &self.revision).await?;
        let mut traces = trace::heads(store, &self.environment.name).await?;
        let opening = self.open_trace(&mut traces).await?;
        let environment = &mut self.environment;
        environment.header.revision += 1;
        if !environment.is_unchanged_by(&self.revision, &self.plan) {
            environment.header.changed_at = environment.header.revision;
        }
        if self.revision.target.purpose == Purpose::Teardown && environment.latest().is_some() {
            let mut values = request::kept_values(environment);
            values.retain(|_, value| secret::reference(value).is_some());
            environment.header.tombstone =
                Some(Tombstone { site: self.revision.site.clone(), values });
        }
        if environment.model.networks.is_empty() && environment.model.volumes.is_empty() {
            environment.header.home =
                Some(self.context.home.clone()).filter(|it| it.to_str().is_some());
        }
        let known = environment.secrets.values().cloned().collect();
        let mut channels =
            channel_secrets::provide(environment, &self.vault, &self.revision.target)?;
        channels.extend(rotated_secrets::provide(environment, &self.vault, &self.revision)?);
        let before = secrets::keep_all_for_redaction(environment)?;
        environment.active = Some(self.revision.clone());
        let mut batch = vec![
            environment.write_header()?,
            put_only(ACTIVE, &self.revision)?,
            put(RUN, String::new(), environment.run.as_ref())?,
        ];
        // An environment that a restore creates has the secrets of the backup's environment.
        if self.revision.target.purpose == Purpose::Restore && environment.committed.is_none() {
            for (reference, sealed) in environment.secrets.iter() {
                batch.push(put(SECRET, reference.clone(), Some(sealed))?);
            }
        }
        batch.extend(channels.into_iter().chain(before));
        batch.extend(secrets::keep_all_for_redaction(environment)?);
        let lifetime = self.context.config.certificate_lifetime;
        batch.extend(rotated_secrets::record_issues(
            environment,
            &self.revision,
            &known,
            lifetime,
        )?);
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
        // The site will create a lost volume again, and must not expect to find data on it.
        for id in pipeline::started_volumes(&self.revision.target, &self.plan).into_keys() {
            let volume = environment.model.volumes.get_mut(id);
            if let Some(volume) = volume.filter(|_| self.lost_volumes.contains(id)) {
                volume.has_data = false;
                batch.push(environment.write_record(&Key::Volume(id.clone()))?);
            }
        }
        batch.extend(opening);
        let history = history::entries(store, &self.environment.name).await?;
        batch.extend(self.write_files(&history, &traces).await?);
        Ok(batch)
    }

    /// Returns the writes that make this the committed change.
    pub(super) async fn commit_writes(&mut self, counts: [usize; 3]) -> Result<Vec<Write>> {
        if self.revision.target.purpose == Purpose::Teardown {
            return self.environment.write_tombstone();
        }
        let environment = &mut self.environment;
        let mut marks = rotated_secrets::forget_old_values(environment, &self.revision)?;
        marks.extend(channel_secrets::mark_replaced(environment, &self.revision.target)?);
        environment.committed = environment.active.take();
        environment.header.tombstone = None;
        let mut batch = vec![
            environment.write_header()?,
            put_only(COMMITTED, &self.revision)?,
            Write::DeleteKind(ACTIVE),
            Write::DeleteKind(RUN),
        ];
        batch.extend(marks);
        batch.extend(channel_secrets::forget_old_names(environment, &self.revision.target));
        for key in environment.model.prune() {
            batch.push(environment.write_record(&key)?);
        }
        let (store, Environment { name, header, .. }) = (self.context.store(), &self.environment);
        let mut history = history::entries(store, name).await?;
        batch.extend(history::append(&mut history, header.revision, &self.revision, counts)?);
        batch.extend(self.write_files(&history, &trace::heads(store, name).await?).await?);
        Ok(batch)
    }

    /// Stores the bundles that the environment, its history or its traces use, and deletes others.
    pub(super) async fn write_files(
        &self,
        history: &[history::Entry],
        traces: &[Head],
    ) -> Result<Vec<Write>> {
        let Environment { name, model, pending, .. } = &self.environment;
        let revisions = self.environment.revisions().chain(pending.iter().map(|it| &it.revision));
        let mut needed: HashSet<_> = revisions.flat_map(Revision::files).collect();
        needed.extend(model.builds.values().filter_map(|build| build.options.files.as_ref()));
        needed.extend(history.iter().flat_map(|entry| &entry.files));
        needed.extend(traces.iter().flat_map(Head::contents));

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

    /// Must be called before this change becomes the active change.
    async fn open_trace(&mut self, heads: &mut Vec<Head>) -> Result<Vec<Write>> {
        let Some(intent) = self.traced_intent.take_if(|_| !self.plan.steps.is_empty()) else {
            return Ok(Vec::new());
        };
        let Self { environment, revision, bundles, .. } = self;
        let own = revision.site.as_ref().and_then(|site| revision.providers.get(site));
        let provider = own.or(revision.providers.values().next()).cloned().unwrap_or_default();
        let mut head = Head::new(environment, revision, intent, bundles);
        head.provider = Some(provider);
        trace::append(self.context.store(), heads, head).await
    }
}
