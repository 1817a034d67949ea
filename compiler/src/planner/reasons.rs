//! Produces the reason that a plan shows for replacing or reconfiguring an instance.

use std::collections::BTreeSet;

use super::input::{Member, PlannerInput, Role};
use crate::blueprint::{Build, RoleBlueprint};
use crate::credentials::Tls;
use crate::name::InstanceId;
use crate::system::Config;
use crate::target::Purpose;

pub(super) fn for_replacement(input: &PlannerInput, old: &Member, new: &Member) -> String {
    if old.successor.is_some_and(|it| input.members[it].role != old.role) {
        return "the old instance is promoted".into();
    }
    let (from, to) = (&old.placement.site, &new.placement.site);
    let has_failed = old.before.is_some_and(|it| it.error.is_some() && !it.has_served);
    let failure = old.before.and_then(|it| it.failure.as_ref());
    let [was, is] = [old, new].map(|it| (&it.placement.name, it.placement.address));
    let changes_zone = !new.placement.is_pooled && old.placement.zone != new.placement.zone;
    let zone = new.placement.zone.as_ref().filter(|_| changes_zone);
    let is_outdated =
        new.build.method.is_immutable() && !matches!(input.target.purpose, Purpose::Replace);
    let moves = was.1 != is.1 && from == to && old.placement.is_pooled;
    let (old, new) = (old.build, new.build);
    if old.version != new.version {
        let [old, new] = [old, new].map(|it| it.version.as_deref().unwrap_or("none"));
        format!("the version changes from {} to {}", old.escape_debug(), new.escape_debug())
    } else if from != to {
        format!("it moves from {from} to {to}")
    } else if to.is_external() && was != is {
        match was.0 == is.0 {
            true => format!("its address changes from {}", was.1),
            false => "the `members` change".into(),
        }
    } else if old.exports != new.exports {
        let channels: BTreeSet<_> = old.exports.keys().chain(new.exports.keys()).collect();
        let changed =
            channels.into_iter().filter(|it| old.exports.get(*it) != new.exports.get(*it));
        let changed: Vec<_> = changed.map(|it| it.as_str()).collect();
        format!("its exports change ({})", changed.join(", "))
    } else if let Some(reason) = for_image(old, new) {
        reason
    } else if old.method != new.method
        || old.hooks != new.hooks
        || old.http_check != new.http_check
        || old.packages != new.packages
        || old.os != new.os
    {
        "its implementation changes".into()
    } else if old.needs != new.needs {
        "its `needs` change".into()
    } else if (&old.volumes, &old.shared_volumes) != (&new.volumes, &new.shared_volumes) {
        "its volumes change".into()
    } else if old.content != new.content {
        "its files change".into()
    } else if let Some(failure) = failure {
        format!("the old instance has failed ({failure})")
    } else if input.target.purpose == Purpose::Restore {
        "it is seeded again from the restored master".into()
    } else if input.target.purpose == Purpose::Rotate {
        "the old instance is due for rotation".into()
    } else if has_failed {
        "the old instance failed to come up".into()
    } else if let Some(zone) = zone {
        format!("it moves to the zone {zone}")
    } else if moves {
        format!("it moves from the host {}", was.1)
    } else if is_outdated {
        "its data changes, and `user_data` is applied only at boot".into()
    } else {
        "the old instance was selected for replacement".into()
    }
}

fn for_image(old: &Build, new: &Build) -> Option<String> {
    let (old, new) = (old.method.container()?, new.method.container()?);
    if old.image != new.image {
        return Some(format!("the image changes from {} to {}", old.image, new.image));
    }
    let (was, is) = old.pin.as_ref().zip(new.pin.as_ref()).filter(|(was, is)| was != is)?;
    Some(format!("the tag {} has moved from {} to {}", new.image, was.short(), is.short()))
}

/// Describes how a member's final data differs from its current `config`.
pub(super) fn for_reconfigure(
    input: &PlannerInput,
    role: &Role,
    wanted: &RoleBlueprint,
    config: &Config,
) -> String {
    let (old, new) = (&input.model.role_configs[&config.role_config], &wanted.role_config);
    let mut parts = Vec::new();
    for (name, former) in &old.former_names {
        parts.push(match name == role.name {
            true => format!("its role is renamed from {former}"),
            false => format!("{former} is renamed to {name}"),
        });
    }
    for (name, link) in &new.imports {
        let (Some(had), Some(&generation)) = (old.imports.get(name), config.views.get(name)) else {
            parts.push(format!("now imports {name}"));
            continue;
        };
        if had != link {
            parts.push(format!("its import of {name} changes"));
        }
        let had = input.model.members_at(name, generation);
        let gets: BTreeSet<_> =
            input.target.instances_of(name).iter().map(|it| it.id.clone()).collect();
        let [gained, lost] =
            [gets.difference(&had), had.difference(&gets)].map(|it| listed(input, it.collect()));
        let is_stable = input.target.blueprint.roles[name].is_stable;
        if let Some(members) = gained.as_ref().filter(|_| is_stable && gained == lost) {
            parts.push(format!("{name} has {members} replaced"));
            continue;
        }
        parts.extend(gained.map(|members| format!("{name} gains {members}")));
        parts.extend(lost.map(|members| format!("{name} loses {members}")));
    }
    if old.secrets != new.secrets && old.former_names.is_empty() && old.imports == new.imports {
        parts.push("its secrets change".into());
    }
    parts.extend(for_certificates(old.tls.as_ref(), new.tls.as_ref()).map(String::from));
    let dropped = old.imports.keys().filter(|name| !new.imports.contains_key(*name));
    parts.extend(dropped.map(|name| format!("no longer imports {name}")));
    let keys = new.data.keys().chain(old.data.keys().filter(|it| !new.data.contains_key(*it)));
    let changed = keys.filter(|key| old.data.get(*key) != new.data.get(*key));
    parts.extend(changed.map(|key| format!("data `{key}` changes")));
    if old.code.revision != new.code.revision {
        let code = if wanted.build.method.runs_puppet() { "Puppet catalog" } else { "playbook" };
        parts.push(format!("its {code} changes"));
    }
    let has_new_secrets = old.code.secrets != new.code.secrets;
    parts.extend(has_new_secrets.then(|| "its eyaml secrets change".into()));
    let moves = old.code.puppet_environment != new.code.puppet_environment;
    parts.extend(moves.then(|| "its `puppet_environment` changes".into()));
    let [was, is] = [old, &**new].map(|it| &it.service);
    let names: BTreeSet<_> = was.env.variables().keys().chain(is.env.variables().keys()).collect();
    let changed =
        names.into_iter().filter(|it| was.env.variables().get(*it) != is.env.variables().get(*it));
    parts.extend(changed.map(|name| match name.contains(['/', '[']) {
        true => format!("`{name}` changes"),
        false => format!("the variable `{name}` changes"),
    }));
    parts.extend((was.user != is.user).then(|| "its `user` changes".into()));
    parts.extend((was.limits != is.limits).then(|| "its `limits` change".into()));
    if parts.is_empty() { "members that it imports restart".into() } else { parts.join("; ") }
}

fn for_certificates(old: Option<&Tls>, new: Option<&Tls>) -> Option<&'static str> {
    Some(match (old, new) {
        (None, Some(_)) => "it gets a certificate",
        (Some(_), None) => "it no longer uses TLS",
        (Some(old), Some(new))
            if old.trusted() != new.trusted() || old.authority != new.authority =>
        {
            "the certificate authority changes"
        }
        (Some(old), Some(new)) if old.allowed_roles != new.allowed_roles => {
            "the roles that may connect change"
        }
        _ if old == new => return None,
        _ => "its certificate is renewed",
    })
}

fn listed(input: &PlannerInput, members: Vec<&InstanceId>) -> Option<String> {
    let name = |id: &InstanceId| {
        let member = input.member_at.get(id).map(|&it| input.members[it].placement);
        let withdrawn = || input.target.withdrawn.iter().find(|it| it.id == *id);
        member.or_else(withdrawn).map_or("a destroyed member", |it| &it.name)
    };
    match members.len() {
        0 => None,
        1..=3 => Some(members.into_iter().map(name).collect::<Vec<_>>().join(", ")),
        count => Some(format!("{count} members")),
    }
}
