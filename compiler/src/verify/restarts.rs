//! Checks that an instance restarts if the change asks for it, if its variables may change, or if
//! its new code may restart a service. A service that was only reloaded would keep using members
//! that its data no longer names. A service that Puppet restarted would drop its requests.

use super::Guarantee::WellFormed;
use super::Violation;
use super::timeline::Timeline;
use crate::system::needs_restart;

pub(super) fn check(timeline: &Timeline) -> Result<(), Violation> {
    for life in &timeline.lives {
        let name = &life.placement.name;
        let is_due = life.ready_at_start && timeline.target.restarts.contains(&life.placement.id);
        WellFormed
            .require(!is_due || life.stop.is_some(), || format!("{name} does not restart"))?;
        let is_due = life.ready_at_start && timeline.target.reruns.contains(&life.placement.id);
        let runs = life.uses.iter().any(|it| it.interval.from.is_some());
        WellFormed.require(!is_due || runs, || format!("{name} is not configured again"))?;

        let reloads =
            life.uses.windows(2).filter(|it| it[1].was_ready && it[1].interval.from.is_some());
        for pair in reloads {
            let [old, new] = [&pair[0], &pair[1]]
                .map(|it| (timeline.role_configs[&it.config.role_config], &it.config.views));
            let restarts =
                needs_restart(old, new) || life.build.restarts_for_credentials(old.0, new.0);
            WellFormed.require(!restarts, || {
                format!("{name} gets new variables or code without a restart")
            })?;
        }
    }
    Ok(())
}
