//! Warnings and advice about a spec that is valid.

use foldhash::{HashMap, HashSet};

use crate::constraint::{Sum, Term};
use crate::diagnostic::Severity;
use crate::requirement::{ChannelId, Role, RoleId, Spec};
use crate::yaml::Reader;

pub(super) fn advise(reader: &mut Reader, spec: &Spec) {
    check_constraints(reader, spec);
    let in_a_goal: HashSet<_> = spec.goals.iter().flat_map(|goal| &goal.roles).collect();
    let mut imported = HashSet::default();
    let mut needed_by = HashMap::default();
    for (id, role) in spec.roles.iter().enumerate() {
        for import in role.imports.iter().chain(&role.observes) {
            imported.extend(import.channels.iter().map(|&channel| (import.role, channel)));
            if !import.weak && import.role != RoleId(id) {
                needed_by.entry(import.role).or_insert((role, import.span));
            }
        }
    }

    for (id, role) in spec.roles.iter().enumerate() {
        let (id, slug) = (RoleId(id), &role.slug);
        if !in_a_goal.contains(&id) && !role.is_for_job() {
            reader
                .error("role-in-no-goal", role.span, format!("`{slug}` is in no goal"))
                .with_severity(Severity::Warning)
                .with_help(
                    "the role is still deployed; list it under a goal's `roles`, or remove it",
                );
        }
        if role.is_external() {
            continue;
        }
        let dependent = needed_by.get(&id);
        if role.min == 1 && role.failover.is_none() && (role.is_public || dependent.is_some()) {
            let message = format!("`{slug}` is a single point of failure");
            let advice = reader
                .error("single-point-of-failure", role.span, message)
                .with_severity(Severity::Advice)
                .with_help("it has one instance; if the service can run as several, set `min: 2`");
            if let Some((importer, span)) = dependent {
                advice.with_related(*span, format!("`{}` depends on it", importer.slug));
            }
        }
        for (channel, export) in role.exports.iter().enumerate() {
            if role.public_ranges(export).is_empty()
                && !imported.contains(&(id, ChannelId(channel)))
            {
                let message = format!("no role imports `{}` from `{slug}`", export.name);
                reader
                    .error("unused-export", export.span, message)
                    .with_severity(Severity::Advice)
                    .with_help("the firewall blocks this channel; import it, or make it `public`");
            }
        }
    }
}

/// An unmet constraint is only a warning, because an environment's roles may have been scaled.
fn check_constraints(reader: &mut Reader, spec: &Spec) {
    let count = |term: &Term, role: &Role| {
        let Some(site) = &term.site else { return role.min };
        let Some(nth) = role.sites.iter().position(|it| it == site) else { return 0 };
        role.min.saturating_sub(nth as u32).div_ceil(role.sites.len() as u32)
    };
    let value = |term: &Term| -> i64 {
        spec.counted_by(term).iter().map(|role| term.weight * i64::from(count(term, role))).sum()
    };
    let holds = |sum: &Sum| sum.constant + sum.terms.iter().map(value).sum::<i64>() >= 0;
    for (constraint, span) in spec.constraints.iter().filter(|it| !spec.depends_on_own_site(&it.0))
    {
        let constraint = constraint.among(|name| spec.role(name).map_or(0, |id| spec[id].min));
        if !constraint.clauses.iter().all(|clause| clause.iter().any(holds)) {
            let message = "this constraint is false with each role at its `min`".into();
            reader
                .error("constraint-unmet", *span, message)
                .with_severity(Severity::Warning)
                .with_help("a first deployment would be refused; change the constraint or a `min`");
        }
    }
}
