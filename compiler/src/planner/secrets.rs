//! Gives a new secret to an exporter before its importers. In the opposite order, an importer's
//! hook that logs in with the secret would fail. Likewise, an exporter with mutual TLS is told of a
//! role before that role connects.

use super::draft::{Attempt, Blocked, Draft};
use super::member_state::Task;
use crate::name::Digest;
use crate::plan::StepId;
use crate::system::{Phase, Refusal};

impl Draft<'_> {
    /// Returns the imported roles that share a secret with `role` in `new` but not in `old`.
    fn exporters_of_new_secrets(&self, role: usize, old: &Digest, new: &Digest) -> Vec<usize> {
        if old == new {
            return Vec::new();
        }
        let input = self.input;
        let (old, new) = (input.role_config(role, old), input.role_config(role, new));
        let shares_one = |&exporter: &usize| {
            let it = &input.roles[exporter];
            let mut gained = &new.secrets_for(it.name) - &old.secrets_for(it.name);
            // In a rotation, the exporter has accepted the secret since an earlier phase.
            gained.retain(|secret| {
                let mut configs =
                    it.configs_at_start.iter().map(|id| input.role_config(exporter, id));
                configs.any(|config| !config.secrets_for(it.name).contains(secret))
                    || input.members[it.staying.clone()]
                        .iter()
                        .any(|it| it.phase_at_start() != Phase::Ready)
            });
            let accepted =
                it.wanted.as_ref().map(|wanted| wanted.0.role_config.secrets_for(it.name));
            let is_swapped = it.wanted.as_ref().is_some_and(|wanted| {
                matches!(old.refusal(it.name, &wanted.0.role_config), Some(Refusal::Secret(_)))
            });
            exporter != role && (is_swapped || accepted.is_some_and(|it| !it.is_disjoint(&gained)))
        };
        new.imports.keys().map(|name| input.role_at[name]).filter(shares_one).collect()
    }

    /// Returns the step by which every running member of `exporter` allows the importer's role.
    /// Blocks while one does not.
    pub fn role_allowed(
        &mut self,
        role: usize,
        config: &Digest,
        exporter: usize,
    ) -> Attempt<Option<StepId>> {
        let (input, name) = (self.input, self.input.roles[exporter].name);
        let importer = input.role_config(role, config);
        let refuses = |id: &Digest| {
            matches!(
                importer.refusal(name, input.role_config(exporter, id)),
                Some(Refusal::Role(_))
            )
        };
        if importer.tls.is_none()
            || !input.roles[exporter].configs_at_start.iter().any(|it| refuses(it))
        {
            return Ok(None);
        }
        let mut steps = Vec::new();
        for member in input.roles[exporter].members().filter(|&it| !input.members[it].has_failed())
        {
            let mut at_start =
                input.members[member].before.into_iter().flat_map(|it| it.configs_in_use());
            let state = self.state(member);
            if !at_start.any(|it| refuses(&it.role_config)) {
                continue;
            } else if state.is_unconfirmed
                || state.data.as_ref().is_some_and(|it| refuses(&it.role_config))
            {
                return Err(Blocked);
            }
            steps.extend(state.last);
        }
        Ok(self.await_all(exporter, steps))
    }

    /// Whether an exporter must be reconfigured before `role`. Roles in a cycle do not wait.
    pub fn awaits_secrets(&self, role: usize) -> bool {
        let old =
            self.due(role, Task::Refresh).first().and_then(|&it| self.state(it).data.as_ref());
        let Some((old, (_, new))) = old.zip(self.input.roles[role].wanted.as_ref()) else {
            return false;
        };
        self.exporters_of_new_secrets(role, &old.role_config, new).into_iter().any(|exporter| {
            !self.input.graph.any.joins(role, exporter)
                && !self.due(exporter, Task::Refresh).is_empty()
        })
    }

    /// Returns the step by which the exporters have the secrets that `role` gains. For an exporter
    /// that restarts, this is its `ready` step. For one that reloads it is its `configure` step,
    /// because a watch would prolong the time in which only one side has the secret.
    pub fn secrets_accepted(&mut self, role: usize, old: &Digest, new: &Digest) -> Option<StepId> {
        let (input, exporters) = (self.input, self.exporters_of_new_secrets(role, old, new));
        let members = exporters.into_iter().flat_map(|it| input.roles[it].staying.clone());
        let steps = members.filter(|&it| self.state(it).has_changed).filter_map(|member| {
            let check = self.state(member).last?;
            let is_reload = |it: &StepId| Some(*it) != self.state(member).started;
            self.previous[check].filter(is_reload).or(Some(check))
        });
        self.await_all(role, steps.collect())
    }
}
