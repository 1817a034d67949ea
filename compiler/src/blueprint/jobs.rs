//! What a blueprint says about its `before` jobs.

use super::Blueprint;
use super::data::closure;
use crate::job::Job;
use crate::name::{Digest, RoleName};

impl Blueprint {
    /// Identifies the release for which a `before` job runs once: its role's version or, without
    /// one, a digest of that role's code and the job's command.
    pub fn release_for(&self, job: &Job) -> String {
        let build = &self.roles[&job.role].build;
        let code = || Digest::of(&(&build.method, &build.hooks, &build.content, &job.run));
        build.version.clone().unwrap_or_else(|| code().to_string())
    }

    /// Whether a job of `first` comes before `second`, directly or through the jobs of other roles.
    /// If that holds both ways, the two roles' jobs run in any order.
    pub fn has_job_before(&self, first: &RoleName, second: &RoleName) -> bool {
        let later = |role: &RoleName| {
            let jobs = self.jobs.values().filter(|it| it.role == *role);
            Vec::from_iter(jobs.flat_map(|it| &it.before))
        };
        closure(later(first), later).contains(second)
    }
}
