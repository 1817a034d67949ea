//! Adds the steps that send observers their monitored members. No other step waits for these.

use super::draft::{Attempt, Draft};
use crate::plan::Operation;
use crate::system::MonitoredMembers;

impl Draft<'_> {
    /// An observer learns of new members at the start, and of leaving members once they are gone.
    /// If the plan configures the observer, that step sends all members that exist at the time.
    pub fn notify_observers(&mut self) -> Attempt {
        let input = self.input;
        for (at, member) in input.members.iter().enumerate().filter(|it| it.1.stays) {
            let monitored = MonitoredMembers::of(input.target, member.placement);
            let last_sent = member.before.and_then(|it| it.last_sent.as_ref());
            if monitored.is_empty() && last_sent.is_none() {
                continue;
            }
            let is_leaving = |it: &usize| {
                !input.members[*it].stays && monitored.has(input.members[*it].placement)
            };
            let departing: Vec<_> = (0..input.members.len()).filter(is_leaving).collect();
            let leaving = departing.iter().map(|&it| input.members[it].placement);
            let first = monitored.digest(input.target.all().chain(leaving));
            let knows = last_sent.is_some_and(|it| it.settled && Some(&it.value) == first.as_ref());
            let had =
                member.before.and_then(|it| it.published.as_ref()).map_or(0, |it| it.generation);
            if !knows && self.state(at).generation == had {
                self.add_operation(at, Operation::Observe, &[])?;
            }
            let gone: Vec<_> = departing.iter().filter_map(|&it| self.state(it).last).collect();
            if !gone.is_empty() {
                self.add_operation(at, Operation::Observe, &gone)?;
            }
        }
        Ok(())
    }
}
