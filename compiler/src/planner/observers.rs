//! Telling observers. No other step waits for one of these.

use super::draft::{Attempt, Draft};
use crate::plan::Operation;
use crate::system::Sight;

impl Draft<'_> {
    /// An observer hears of new members at the start, and of those that leave once they are gone. A
    /// configure tells it all that exists at the time.
    pub fn tell_observers(&mut self) -> Attempt {
        let cast = self.cast;
        for (at, member) in cast.members.iter().enumerate().filter(|it| it.1.stays) {
            let sight = Sight::of(cast.target, member.placement);
            let told = member.before.and_then(|it| it.told.as_ref());
            if sight.is_empty() && told.is_none() {
                continue;
            }
            let is_leaver =
                |it: &usize| !cast.members[*it].stays && sight.has(cast.members[*it].placement);
            let leavers: Vec<_> = (0..cast.members.len()).filter(is_leaver).collect();
            let leaving = leavers.iter().map(|&it| cast.members[it].placement);
            let first = sight.digest(cast.target.all().chain(leaving));
            let knows = told.is_some_and(|it| it.settled && Some(&it.value) == first.as_ref());
            let had =
                member.before.and_then(|it| it.published.as_ref()).map_or(0, |it| it.generation);
            if !knows && self.track(at).generation == had {
                self.operate(at, Operation::Observe, &[])?;
            }
            let gone: Vec<_> = leavers.iter().filter_map(|&it| self.track(it).last).collect();
            if !gone.is_empty() {
                self.operate(at, Operation::Observe, &gone)?;
            }
        }
        Ok(())
    }
}
