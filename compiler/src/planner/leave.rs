//! Leaving: each importer confirms or stops, then drain, stop, destroy. The final member lists,
//! published while joining, have withdrawn the leavers already.

use super::draft::Draft;
use crate::plan::Operation;
use crate::system::Phase;

impl Draft<'_> {
    /// Drains and stops the leavers of some roles, which are in order, importers first.
    pub fn stop_leavers(&mut self, roles: &[usize]) {
        let stopping = &self.graph.stopping;
        let cycles: Vec<_> = roles.chunk_by(|&a, &b| stopping.joins(a, b)).collect();
        for cycle in cycles {
            // Every gate comes before any drain, so that a cycle's members drain together.
            let mut leavers = Vec::new();
            for &role in cycle {
                if !self.roles[role].leaving.is_empty() {
                    let confirmed = self.confirm(role);
                    leavers.extend(self.roles[role].leaving.iter().map(|&it| (it, confirmed)));
                }
            }
            let mut drained = Vec::new();
            for &(leaver, confirmed) in &leavers {
                if matches!(self.instances[leaver].phase(), Phase::Ready | Phase::Draining) {
                    drained.push(self.operate(leaver, Operation::Drain, confirmed.as_slice()));
                }
            }

            let gate = self.together(cycle, drained);
            for (leaver, confirmed) in leavers {
                let phase = self.instances[leaver].phase();
                if (Phase::Configuring..Phase::Stopped).contains(&phase) {
                    let undrained = !matches!(phase, Phase::Ready | Phase::Draining);
                    let after =
                        [gate.as_slice(), confirmed.filter(|_| undrained).as_slice()].concat();
                    self.operate(leaver, Operation::Stop, &after);
                }
            }
        }
    }

    /// An address outlives all data that names it, so in a cycle this waits for the others' stops.
    pub fn destroy_leavers(&mut self) {
        let mut gates = Vec::new();
        for role in 0..self.roles.len() {
            if !self.roles[role].leaving.is_empty() {
                gates.push((role, self.confirm(role)));
            }
        }
        for (role, confirmed) in gates {
            let after = [confirmed.as_slice(), self.roles[role].opened.as_slice()].concat();
            for leaver in self.roles[role].leaving.clone() {
                self.operate(leaver, Operation::Destroy, &after);
            }
        }
    }
}
