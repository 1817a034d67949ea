//! Giving new data to instances that stay: all at once where they reload, and otherwise by a leave
//! and a join in place, one at a time.

use super::PlanError;
use super::draft::{Draft, Inputs, RoleTrack};
use crate::name::Digest;
use crate::plan::{Operation, Reason};
use crate::system::{Delta, Phase};

/// A role of n instances that restarts reconfigures its importers n + 1 times, so a chain of such
/// roles grows exponentially. These bound the recursion and the memory that it can take.
const DEEPEST_CASCADE: usize = 12;
const MOST_CASCADE_STEPS: usize = 2_000_000;

impl Draft<'_> {
    /// Brings the instances of a role to the target's wiring and the latest member lists, unless
    /// that is the data they have. `depth` counts the restarts that this one is nested in.
    pub fn reconfigure(&mut self, role: usize, depth: usize) -> Result<(), PlanError> {
        let Some((wanted, wiring)) = self.roles[role].wanted.clone() else { return Ok(()) };
        let mut inputs = Inputs::default();
        for name in wanted.wiring.imports.keys() {
            self.read_latest(self.role_at[name], &mut inputs);
        }
        let mut stale = self.roles[role].staying.clone();
        stale.retain(|&instance| !self.has_data(instance, &wiring, &inputs));
        for &instance in &stale {
            self.instances[instance].reason = Reason::Change;
            self.instances[instance].reconfigured = true;
        }
        if wanted.build.restarts_on_change() && !stale.is_empty() {
            return self.restart(role, &stale, &wiring, &inputs, depth);
        }
        for instance in stale {
            self.configure(instance, &wiring, &inputs);
            self.operate(instance, Operation::Ready, &[]);
        }
        Ok(())
    }

    /// Compares lists by their members: a new generation alone reconfigures nobody.
    fn has_data(&mut self, instance: usize, wiring: &Digest, inputs: &Inputs) -> bool {
        let track = &self.instances[instance];
        let Some(config) = track.config.as_ref().filter(|it| it.wiring == *wiring) else {
            return false;
        };
        config.views.iter().zip(inputs.views.values()).all(|((name, &has), &wants)| {
            let role = self.role_at[name];
            let changed = self.differences.entry((role, has, wants)).or_insert_with(|| {
                self.roles[role].view.changed_between(has, wants).into_iter().take(2).collect()
            });
            // Over a self-import, an instance's data lists itself whether or not the view does.
            changed.iter().all(|id| *id == track.placement.id)
        })
    }

    fn restart(
        &mut self,
        role: usize,
        instances: &[usize],
        wiring: &Digest,
        inputs: &Inputs,
        depth: usize,
    ) -> Result<(), PlanError> {
        // The last member stays listed: most balancers reject an empty list.
        let is_alone = self.roles[role].staying.len() == 1;
        let RoleTrack { staying, leaving, .. } = &self.roles[role];
        let was_up =
            staying.iter().chain(leaving).any(|&it| self.instances[it].phase() == Phase::Ready);
        if is_alone && was_up {
            self.downtime.insert(self.roles[role].name.clone());
        }
        let withdraws = !is_alone && !self.graph.imports_of(role).is_empty();

        // Each wave lists the instance that has just restarted, and withdraws the next. The first
        // waits for the inputs, so that nothing goes down before it can come back.
        let mut add = Vec::new();
        let mut after = inputs.after.clone();
        for &instance in instances {
            let id = &self.instances[instance].placement.id;
            let remove = if withdraws { vec![id.clone()] } else { Vec::new() };
            self.publish(role, Delta { add, remove: remove.clone() }, after);
            self.update_importers(role, depth)?;
            let confirmed = self.confirm(role);
            self.operate(instance, Operation::Drain, confirmed.as_slice());
            self.operate(instance, Operation::Stop, &[]);
            self.configure(instance, wiring, inputs);
            self.operate(instance, Operation::Start, &[]);
            after = vec![self.operate(instance, Operation::Ready, &[])];
            add = remove;
        }
        self.publish(role, Delta { add, remove: Vec::new() }, after);
        self.update_importers(role, depth)
    }

    fn update_importers(&mut self, role: usize, depth: usize) -> Result<(), PlanError> {
        if depth > DEEPEST_CASCADE || (depth > 0 && self.steps.len() > MOST_CASCADE_STEPS) {
            return Err(PlanError::Cascade(self.roles[role].name.clone()));
        }
        for edge in self.graph.imports_of(role).to_vec() {
            let wanted = self.roles[edge.importer].wanted.as_ref();
            let restarts = wanted.is_some_and(|it| it.0.build.restarts_on_change());
            // Restarting an importer in the same cycle would restart this role again, without end.
            // Such an importer keeps naming the member while it is down.
            if !(restarts && self.graph.any.joins(role, edge.importer)) {
                self.reconfigure(edge.importer, depth + 1)?;
            }
        }
        Ok(())
    }
}
