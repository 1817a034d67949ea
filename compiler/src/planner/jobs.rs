//! Places each `before` job, and the backups that jobs and migrations wait for.
//!
//! A job runs on its role's first new member, between that member's configure and its start. If the
//! role gets no new member, the job runs on a ready one.

use super::draft::{Attempt, Blocked, Draft};
use crate::job::Job;
use crate::plan::{Operation, StepId};
use crate::system::Phase;

/// The steps that a role's new members wait for.
pub(super) struct Awaited {
    /// The role's own jobs and migration wait for these too.
    pub first: Vec<StepId>,
    /// The members start after these. `None` until all of them have been planned.
    pub start: Option<Vec<StepId>>,
}

impl<'a> Draft<'a> {
    fn job_step(&self, name: &str, job: &Job) -> Option<StepId> {
        self.progress(self.input.role_at[&job.role]).jobs.get(name).copied()
    }

    fn unplanned_jobs(&self, role: usize) -> Vec<(&'a String, &'a Job)> {
        let own = self.input.due_jobs.iter().filter(|it| it.1.role == *self.input.roles[role].name);
        own.filter(|it| self.job_step(it.0, it.1).is_none()).copied().collect()
    }

    pub fn has_unplanned_jobs(&self, role: usize) -> bool {
        !self.unplanned_jobs(role).is_empty()
    }

    /// Returns the jobs of other roles that this role waits for. It plans those that need no new
    /// member, and is blocked until the others have been planned, unless they wait for this role.
    pub fn awaited_jobs(&mut self, role: usize) -> Attempt<Awaited> {
        let (input, name) = (self.input, self.input.roles[role].name);
        let mut awaited = Awaited { first: Vec::new(), start: Some(Vec::new()) };
        for &(key, job) in &input.due_jobs {
            if job.role == *name || !job.before.contains(name) {
                continue;
            }
            let is_mutual = input.target.blueprint.has_job_before(name, &job.role);
            match (self.find_or_plan(key, job)?, is_mutual) {
                (None, false) => return Err(Blocked),
                (None, true) => awaited.start = None,
                (Some(step), _) => {
                    awaited.first.extend((!is_mutual).then_some(step));
                    awaited.start.iter_mut().for_each(|it| it.push(step));
                }
            }
        }
        Ok(awaited)
    }

    /// Returns `None` if the job will run on a new member that has not been planned yet.
    fn find_or_plan(&mut self, name: &str, job: &Job) -> Attempt<Option<StepId>> {
        let (input, role) = (self.input, self.input.role_at[&job.role]);
        let members = &input.members[input.roles[role].staying.clone()];
        if self.job_step(name, job).is_none() && members.iter().all(|it| it.has_served()) {
            self.run_jobs_on_ready_member(role)?;
        }
        Ok(self.job_step(name, job))
    }

    /// Runs the role's unplanned jobs on a member, in the order of their names.
    pub fn run_jobs(&mut self, member: usize, after: &[StepId]) -> Attempt<Option<StepId>> {
        let (role, mut last) = (self.input.members[member].role, None);
        for (name, job) in self.unplanned_jobs(role) {
            let release = self.input.target.blueprint.release_for(job);
            let step =
                self.add_operation(member, Operation::Job { name: name.clone(), release }, after)?;
            self.update_progress(role, |progress| _ = progress.jobs.insert(name.clone(), step));
            last = Some(step);
        }
        Ok(last)
    }

    /// The member must have the target's configuration, which the job may need.
    fn run_jobs_on_ready_member(&mut self, role: usize) -> Attempt {
        let (input, it) = (self.input, &self.input.roles[role]);
        let (_, wanted) = it.wanted.as_ref().ok_or(Blocked)?;
        let is_fit = |&member: &usize| {
            let state = self.state(member);
            state.phase == Phase::Ready
                && !state.needs_configure()
                && state.data.as_ref().is_some_and(|data| data.role_config == *wanted)
        };
        let member = it.staying.clone().find(is_fit).ok_or(Blocked)?;
        let mut after = self.awaited_backups(None)?;
        for &(name, job) in input.due_jobs.iter().filter(|(_, job)| job.before.contains(it.name)) {
            if !input.target.blueprint.has_job_before(it.name, &job.role) {
                after.push(self.find_or_plan(name, job)?.ok_or(Blocked)?);
            }
        }
        self.run_jobs(member, &after).map(drop)
    }

    /// Plans the jobs that no new member has waited for.
    pub fn run_remaining_jobs(&mut self) -> Attempt {
        let input = self.input;
        for role in input.due_jobs.iter().map(|it| input.role_at[&it.1.role]) {
            if self.has_unplanned_jobs(role) {
                self.run_jobs_on_ready_member(role)?;
            }
        }
        Ok(())
    }

    /// Returns the steps by which every backup of the plan has been taken, and the members that
    /// stopped for one serve again. The members of `starting` are still to start.
    pub fn awaited_backups(&self, starting: Option<usize>) -> Attempt<Vec<StepId>> {
        let input = self.input;
        let step = |member: usize| {
            let (it, state) = (&input.members[member], self.state(member));
            match it.stays && Some(it.role) != starting {
                true => state.backup.and(state.last).filter(|_| state.phase == Phase::Ready),
                false => state.backup,
            }
        };
        input.target.backups.iter().map(|id| step(input.member_at[id]).ok_or(Blocked)).collect()
    }

    pub fn awaits_backup(&self, member: usize) -> bool {
        self.input.target.backups.contains(&self.input.members[member].placement.id)
            && self.state(member).backup.is_none()
    }

    /// Any other member is backed up as soon as it stops.
    pub fn back_up_stopped_members(&mut self) -> Attempt {
        let input = self.input;
        for member in input.target.backups.iter().map(|id| input.member_at[id]) {
            if self.state(member).phase == Phase::Stopped {
                self.add_operation(member, Operation::Backup, &[])?;
            }
        }
        Ok(())
    }
}
