//! Checks the order of `before` jobs, and of the backups that precede jobs and migrations.

use super::Guarantee::Data;
use super::Violation;
use super::sequence::new_members;
use super::timeline::{Lifecycle, Timeline};
use crate::plan::StepId;

/// Each due job runs exactly once, on its own role's new code, and before the roles that it names.
pub(super) fn check_jobs(timeline: &Timeline) -> Result<(), Violation> {
    let (blueprint, due) = (&timeline.target.blueprint, timeline.model.due_jobs(timeline.target));
    let planned = timeline.lives.iter().map(|it| it.jobs.len()).sum::<usize>();
    Data.require(planned <= due.len(), || "a job runs although it is not due".into())?;
    for (name, job) in due {
        let release = blueprint.release_for(job);
        let runs = timeline.lives_of(&job.role).filter(|it| it.stays).flat_map(|it| &it.jobs);
        let step = runs.filter(|it| (it.0, it.1) == (name, &release)).map(|it| it.2).next();
        let Some(step) = step else {
            return Data.require(false, || format!("the job `{name}` does not run"));
        };
        for role in &job.before {
            let firsts = new_members(timeline, role).filter_map(Lifecycle::first_use);
            let waits_too = !blueprint.has_job_before(role, &job.role);
            let own_jobs = timeline.lives_of(role).flat_map(|it| &it.jobs).map(|it| it.2);
            let mut later = firsts.chain(own_jobs.filter(|_| waits_too));
            Data.require(later.all(|it| timeline.order.before(step, it)), || {
                format!("`{role}` can start before the job `{name}` has run")
            })?;
        }
    }
    Ok(())
}

/// Each instance that the target names is backed up while it is stopped, before any data can change.
pub(super) fn check_backups(timeline: &Timeline) -> Result<(), Violation> {
    let wanted = &timeline.target.backups;
    let changes =
        |it: &Lifecycle| Vec::from_iter(it.jobs.iter().map(|it| it.2).chain(it.migration));
    let changes: Vec<StepId> = timeline.lives.iter().flat_map(changes).collect();
    for life in timeline.lives.iter().filter(|it| wanted.contains(&it.placement.id)) {
        let is_first = |backup| changes.iter().all(|&it| timeline.order.before(backup, it));
        Data.require(life.backup.is_some_and(is_first), || {
            format!("{} is not backed up before its data can change", life.placement.name)
        })?;
    }
    Ok(())
}
