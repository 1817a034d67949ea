//! The effects of the steps that run a job, or that back up or load data.

use std::sync::Arc;

use ancor_compiler::name::InstanceId;
use ancor_compiler::plan::{Operation, Reason};
use futures_util::FutureExt;

use super::StepError;
use super::effect::{Effect, Effects};
use crate::Result;
use crate::runtime::backups::{StepBackups, describe};
use crate::runtime::configurer::Lifecycle;
use crate::runtime::jobs::Runner;
use crate::state::job_runs::JobState;
use crate::state::{Environment, Notes};

impl Effects {
    pub(super) fn job(
        &self,
        environment: &Environment,
        id: &InstanceId,
        name: String,
        release: String,
        reason: Reason,
    ) -> Effect<()> {
        let (model, job) = (&environment.model, self.target.blueprint.jobs[&name].clone());
        let others = self.members_of(model, &job.role).filter(|it| it.placement.id != *id);
        let others = others.filter_map(|it| self.lifecycle(model, it, reason).ok());
        let members = self
            .subject(environment, id, reason)
            .map(|it| Vec::from_iter([it].into_iter().chain(others)));
        let (store, redactor, environment) =
            (self.store.clone(), self.redactor.clone(), environment.name.clone());
        let backups = self.required_backups();
        let effect = async move {
            require_backups(backups).await?;
            let runner = Runner {
                store: &*store,
                environment: &environment,
                name: &name,
                redactor: &redactor,
            };
            runner.run_for_release(&job, &release, &members?).await
        };
        effect.boxed()
    }

    pub(super) fn transfer(
        &self,
        environment: &Environment,
        id: &InstanceId,
        operation: Operation,
        reason: Reason,
    ) -> Effect<()> {
        let (lifecycle, backups) = (self.subject(environment, id, reason), self.backups.clone());
        let archives = self.target.restores.iter().find_map(|it| it.archives.get(id)).cloned();
        let model = &environment.model;
        let role =
            model.instances.get(id).filter(|_| archives.is_some()).map(|it| &it.placement.role);
        let members = role.into_iter().flat_map(|role| self.members_of(model, role));
        let members =
            Vec::from_iter(members.filter_map(|it| self.lifecycle(model, it, reason).ok()));
        let store = self.store.clone();
        let (redactor, environment, force) =
            (self.redactor.clone(), environment.name.clone(), self.force);
        let effect = async move {
            let (lifecycle, backups) = (lifecycle?, backups.ok_or(StepError::NoRepository)?);
            let Some(archives) = archives else {
                return backups.back_up(&lifecycle, &environment, &redactor).await;
            };
            stop_jobs(&Notes::new(&*store, &environment), &members).await?;
            if operation != Operation::Backup {
                return backups.restore(&lifecycle, &archives).await;
            }
            let saved = backups.back_up(&lifecycle, &environment, &redactor).await;
            // The data that a restore overwrites may be too damaged for a backup.
            saved.or_else(|it| {
                if force { Ok(()) } else { Err(StepError::NotBackedUp(describe(&it)).into()) }
            })
        };
        effect.boxed()
    }

    /// The backups that a job or a migration needs. A restore orders its own.
    pub(super) fn required_backups(&self) -> Option<Arc<StepBackups>> {
        self.backups.clone().filter(|_| !self.force && self.target.restores.is_empty())
    }

    fn subject(
        &self,
        environment: &Environment,
        id: &InstanceId,
        reason: Reason,
    ) -> Result<Lifecycle> {
        let instance = environment.model.instances.get(id);
        self.lifecycle(
            &environment.model,
            instance.ok_or_else(|| StepError::NotInModel(id.clone()))?,
            reason,
        )
    }
}

/// A backup step that fails lets its instance start again. The step that would change data fails instead.
pub(super) async fn require_backups(backups: Option<Arc<StepBackups>>) -> Result<()> {
    let Some(backups) = backups else { return Ok(()) };
    match backups.outcomes().await.into_iter().find_map(Result::err) {
        Some(error) => Err(StepError::NotBackedUp(error.to_string()).into()),
        None => Ok(()),
    }
}

/// A role that a hook restores keeps running, but its jobs must not write to the data meanwhile.
async fn stop_jobs(notes: &Notes<'_>, members: &[Lifecycle]) -> Result<()> {
    for run in notes.job_runs().await?.iter().filter(|it| it.state == JobState::Running) {
        if let Some(it) = members.iter().find(|it| it.instance.placement.id == run.instance_id) {
            it.stop_job(run).await?;
            it.follow_job(run, &mut tokio::io::sink()).await?;
        }
    }
    Ok(())
}
