//! Guarantee 3: a firewall admits at most what the old or the new model requires, and finally
//! exactly the new. A rule outlives the data that uses it, and no two instances share an address.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use foldhash::HashMap;
use ipnet::Ipv4Net;

use super::Guarantee::{self, LeastAccess};
use super::Violation;
use super::imports::{Imports, List};
use super::order::Interval;
use super::timeline::{Lifecycle, Timeline};
use crate::name::{ChannelName, RoleName};
use crate::plan::Action;
use crate::system::Firewall;

type Rule<'a> = (&'a ChannelName, Source);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Importer(Ipv4Addr),
    Outside(Ipv4Net),
}

pub(super) fn check<'a>(
    timeline: &Timeline<'a>,
    imports: &Imports<'a>,
    name: &RoleName,
) -> Result<(), Violation> {
    let (order, importers) = (timeline.order, imports.importers_of(name));
    let at_start = timeline.model.firewalls.get(name);
    let old = at_start.map(|it| rules(&it.value)).unwrap_or_default();
    let new = required_rules(timeline, imports, name, |life| life.stays);
    let temporary = required_rules(timeline, imports, name, |life| !life.exists_at_start);

    // Each state lasts from the start of the step that sets it to the end of the next step. Rules
    // left by a half-finished step are allowed, but cannot be relied on.
    let is_certain = at_start.is_none_or(|it| it.settled);
    let mut states = vec![(is_certain.then(|| old.clone()), Interval { from: None, until: None })];
    for &(step, firewall) in &timeline.roles[name].firewalls {
        let rules = rules(firewall);
        let is_required =
            rules.iter().all(|rule| [&old, &new, &temporary].iter().any(|it| it.contains(rule)));
        LeastAccess.require(is_required, || {
            format!("step {step} opens the firewall of `{name}` to more than its imports require")
        })?;
        if let Some(previous) = states.last_mut() {
            previous.1.until = Some(step);
        }
        states.push((Some(rules), Interval { from: Some(step), until: None }));

        // The step updates only existing instances, so none may be created or destroyed meanwhile.
        let replicas = timeline.lives_of(name).filter_map(|it| it.placement.promoted_from.as_ref());
        let releases = replicas
            .filter_map(|id| timeline.lives.iter().find(|it| it.placement.id == *id)?.destroy);
        let own = timeline.lives_of(name).flat_map(|it| [it.create, it.promotion, it.destroy]);
        let mut others = own.flatten().chain(releases);
        let is_alone = others.all(|it| order.before(it, step) || order.before(step, it));
        LeastAccess.require(is_alone, || {
            format!("step {step} can set the firewall of `{name}` while an instance comes or goes")
        })?;
    }
    let ends_exact = states.last().is_some_and(|last| last.0.as_ref() == Some(&new));
    LeastAccess.require(ends_exact, || {
        format!("after the last step, the firewall of `{name}` does not match its imports")
    })?;

    let has_failed = |life: &Lifecycle| timeline.model.has_failed(&life.placement.id);
    for (rules, state) in &states {
        // A failed instance lost its access when it was withdrawn, and needs none to leave.
        for user in importers.iter().filter(|it| it.life.stays || !has_failed(it.life)) {
            let address = Source::Importer(user.life.placement.address);
            let is_admitted = |list: &List| {
                let admits =
                    |channel| rules.as_ref().is_some_and(|it| it.contains(&(channel, address)));
                let was_so_at_start = state.from.is_none() && list.interval.from.is_none();
                list.link.channels.iter().all(admits)
                    || was_so_at_start
                    || order.disjoint(*state, list.interval)
            };
            LeastAccess.require(user.lists.iter().all(is_admitted), || {
                format!("`{name}` can refuse {}, which uses it", user.life.placement.name)
            })?;
        }
    }
    Ok(())
}

fn rules(firewall: &Firewall) -> BTreeSet<Rule<'_>> {
    let sources = |channel| {
        firewall.sources(channel).map(move |address| (channel, Source::Importer(address)))
    };
    let public = firewall.openings().map(|(channel, range)| (channel, Source::Outside(range)));
    firewall.importers.keys().flat_map(sources).chain(public).collect()
}

/// Derives the rules from the imports, because the target's own firewalls are being checked.
fn required_rules<'a>(
    timeline: &Timeline<'a>,
    imports: &Imports<'a>,
    name: &RoleName,
    counts: fn(&Lifecycle) -> bool,
) -> BTreeSet<Rule<'a>> {
    let roles = &timeline.target.blueprint.roles;
    let (importers, mut rules) = (imports.importers_of(name), BTreeSet::new());
    for life in importers.iter().map(|user| user.life).filter(|life| counts(life)) {
        let link = life.wanted.and_then(|role| role.role_config.imports.get(name));
        let channels = link.into_iter().flat_map(|link| &link.channels);
        rules.extend(channels.map(|channel| (channel, Source::Importer(life.placement.address))));
    }
    for &(observer, channels) in imports.observers_of(name) {
        for it in timeline.target.instances_of(observer) {
            rules.extend(channels.iter().map(|channel| (channel, Source::Importer(it.address))));
        }
    }
    if let Some(role) = roles.get(name)
        && !timeline.target.instances_of(name).is_empty()
    {
        rules.extend(role.openings().map(|(channel, range)| (channel, Source::Outside(range))));
    }
    rules
}

pub(super) fn check_addresses(timeline: &Timeline) -> Result<(), Violation> {
    let mut private = HashMap::default();
    let mut public: HashMap<Ipv4Addr, Vec<_>> = HashMap::default();
    // An external member and its replacement are often one host.
    for life in timeline.lives.iter().filter(|life| !life.placement.site.is_external()) {
        let (name, address) = (&life.placement.name, life.placement.address);
        // `data::check` proves that a pool host or a reused address has one holder at a time.
        let own = life.placement;
        let may_share = private.insert(address, own).is_none_or(|other| {
            let is_passed_on = (&own.role, own.index) == (&other.role, other.index)
                && own.promoted_from.is_none()
                && other.promoted_from.is_none();
            other.machine() == own.machine()
                || own.is_pooled
                || (own.is_stable && other.is_stable)
                || is_passed_on
        });
        LeastAccess.require(may_share, || format!("{name} shares the address {address}"))?;
        // On a shared host the port decides which instance is reached, and `hosts` checks those.
        for &(address, interval) in life.exposures.iter().filter(|_| !own.shares_host) {
            let holders = public.entry(address).or_default();
            let is_sole = holders
                .iter()
                .all(|&(it, held)| it == name || timeline.order.disjoint(held, interval));
            LeastAccess.require(is_sole, || format!("{address} can lead to two instances"))?;
            holders.push((name, interval));
        }
    }
    Ok(())
}

/// Checks that an instance exists only while its network does, and that network steps are ordered.
pub(super) fn check_networks(timeline: &Timeline) -> Result<(), Violation> {
    let (order, mut last) = (timeline.order, HashMap::default());
    for (id, step) in timeline.plan.steps.iter().enumerate() {
        let (Action::CreateNetwork { site, cidr } | Action::RemoveNetwork { site, cidr }) =
            &step.action
        else {
            continue;
        };
        let is_in_order = |life: &Lifecycle| match step.action {
            Action::CreateNetwork { .. } => life.create.is_none_or(|it| order.before(id, it)),
            _ => life.destroy.is_some_and(|it| order.before(it, id)),
        };
        let mut there = timeline.lives.iter().filter(|life| life.placement.site == *site);
        let follows = last.insert(cidr, id).is_none_or(|earlier| order.before(earlier, id));
        let detail = || format!("an instance at `{site}` can be without its network");
        Guarantee::WellFormed.require(follows && there.all(is_in_order), detail)?;
    }
    Ok(())
}
