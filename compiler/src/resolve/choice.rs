//! Chooses for each role an implementation that its sites can run, so that every `requires` is met.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use super::ResolveContext;
use crate::conflict;
use crate::diagnostic::{Diagnostic, Span};
use crate::name::SiteName;
use crate::requirement::{Implementation, Role, Settings, Spec};

/// Limits each search, which is exponential in the worst case. Real specs need only a few.
const MAX_BACKTRACKS: usize = 10_000;

/// A condition that may rule out an implementation. Roles and implementations are given by index.
#[derive(Clone)]
struct Restriction {
    role: usize,
    implementation: usize,
    span: Span,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    /// This site cannot run the implementation, for the given reason.
    Site(SiteName, &'static str),
    /// The exporter must use one of `providers`, its implementations that provide all the `words`.
    Requires { exporter: usize, words: BTreeSet<String>, providers: BTreeSet<usize> },
}

/// Returns one implementation for each role. A role prefers the implementation that it runs now,
/// and then the order in the spec. If preferences conflict, deployed roles win over new roles, and
/// then importers win over exporters.
pub(super) fn choose<'s>(
    spec: &'s Spec,
    context: &ResolveContext,
    settings: &dyn Fn(&Implementation) -> Settings,
) -> Result<Vec<&'s Implementation>, Vec<Diagnostic>> {
    let roles = spec.roles();
    let live: Vec<_> = (roles.iter())
        .map(|role| {
            let live = &context.live?.roles;
            let live = live.get(&role.slug).or_else(|| live.get(role.renamed_from.as_ref()?))?;
            role.implementations.iter().position(|it| it.slug == live.implementation)
        })
        .collect();
    let mut chosen: Vec<_> = live.iter().map(|live| live.unwrap_or(0)).collect();
    let mut errors = Vec::new();
    for restrictions in independent_groups(roles.len(), restrictions(spec, context, settings)) {
        let solve = |restrictions: &[Restriction]| solve(spec, &live, restrictions);
        match solve(&restrictions) {
            Some(solution) => solution.into_iter().for_each(|(role, nth)| chosen[role] = nth),
            None => {
                let conflict = conflict::smallest(&restrictions, |it| solve(it).is_none());
                errors.push(explain(spec, &conflict));
            }
        }
    }
    if !errors.is_empty() {
        return Err(errors);
    }
    Ok(roles.iter().zip(chosen).map(|(role, nth)| &role.implementations[nth]).collect())
}

fn restrictions(
    spec: &Spec,
    context: &ResolveContext,
    settings: &dyn Fn(&Implementation) -> Settings,
) -> Vec<Restriction> {
    let mut restrictions = Vec::new();
    for (at, role) in spec.roles().iter().enumerate() {
        for (nth, implementation) in role.implementations.iter().enumerate() {
            let mut add = |span, kind| {
                restrictions.push(Restriction { role: at, implementation: nth, span, kind })
            };
            if let Some((site, why)) = context.unsupported_site(role, implementation) {
                add(implementation.span, Kind::Site(site, why));
            }
            for (name, (words, span)) in settings(implementation).requires {
                // A class's defaults may name a role that is not imported in this spec.
                let import = role.imports.iter().find(|import| spec[import.role].slug == name);
                let Some(exporter) = import.map(|import| import.role) else { continue };
                let offers = spec[exporter].implementations.iter().enumerate();
                let providers = offers.filter(|(_, it)| words.is_subset(&settings(it).provides));
                let providers = providers.map(|(nth, _)| nth).collect();
                add(span, Kind::Requires { exporter: exporter.0, words, providers });
            }
        }
    }
    restrictions
}

/// Splits the restrictions into groups that share no role, so that each can be solved separately.
fn independent_groups(
    roles: usize,
    restrictions: Vec<Restriction>,
) -> impl Iterator<Item = Vec<Restriction>> {
    let mut links = UnionFind::new(roles);
    for restriction in &restrictions {
        if let Kind::Requires { exporter, .. } = restriction.kind {
            links.union(restriction.role, exporter);
        }
    }
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for restriction in restrictions {
        groups.entry(links.find_mut(restriction.role)).or_default().push(restriction);
    }
    groups.into_values()
}

/// The implementations that each role can still use, most preferred first.
type Candidates = BTreeMap<usize, Vec<usize>>;

fn solve(
    spec: &Spec,
    live: &[Option<usize>],
    restrictions: &[Restriction],
) -> Option<Vec<(usize, usize)>> {
    let mut candidates = Candidates::new();
    let mut exporters = BTreeSet::new();
    for restriction in restrictions {
        let exporter = match restriction.kind {
            Kind::Requires { exporter, .. } => Some(exporter),
            Kind::Site(..) => None,
        };
        exporters.extend(exporter);
        for role in exporter.into_iter().chain([restriction.role]) {
            let mut all: Vec<_> = (0..spec.roles()[role].implementations.len()).collect();
            all.sort_by_key(|&nth| Some(nth) != live[role]);
            candidates.insert(role, all);
        }
    }
    let mut order: Vec<_> = candidates.keys().copied().collect();
    order.sort_by_key(|role| (live[*role].is_none(), exporters.contains(role)));

    let (mut untried, mut backtracks) = (vec![candidates], 0);
    while let Some(mut candidates) = untried.pop().filter(|_| backtracks < MAX_BACKTRACKS) {
        if prune(&mut candidates, restrictions).is_none() {
            backtracks += 1;
            continue;
        }
        let Some(&role) = order.iter().find(|role| candidates[role].len() > 1) else {
            return Some(candidates.into_iter().map(|(role, left)| (role, left[0])).collect());
        };
        let mut others = candidates.clone();
        others.insert(role, candidates.get_mut(&role)?.split_off(1));
        untried.extend([others, candidates]);
    }
    None
}

/// Removes candidates until no restriction rules out any more. Returns `None` if a role has none.
fn prune(candidates: &mut Candidates, restrictions: &[Restriction]) -> Option<()> {
    loop {
        let mut changed = false;
        let mut keep = |candidates: &mut Candidates, role, fits: &dyn Fn(&usize) -> bool| {
            let left = candidates.get_mut(&role)?;
            changed |= !left.iter().all(fits);
            left.retain(fits);
            left.first().map(drop)
        };
        for Restriction { role, implementation, kind, .. } in restrictions {
            match kind {
                Kind::Requires { exporter, providers, .. }
                    if candidates[role] == [*implementation] =>
                {
                    keep(candidates, *exporter, &|nth| providers.contains(nth))?;
                }
                Kind::Requires { exporter, providers, .. }
                    if candidates[exporter].iter().any(|nth| providers.contains(nth)) => {}
                _ => keep(candidates, *role, &|nth| nth != implementation)?,
            }
        }
        if !changed {
            return Some(());
        }
    }
}

fn explain(spec: &Spec, conflict: &[Restriction]) -> Diagnostic {
    let roles = spec.roles();
    let (mut labels, mut names) = (Vec::new(), BTreeSet::new());
    let mut notes = BTreeSet::new();
    for Restriction { role, implementation, span, kind } in conflict {
        let (name, slug) =
            (&roles[*role].slug, &roles[*role].implementations[*implementation].slug);
        names.insert(format!("`{name}`"));
        let label = match kind {
            Kind::Site(site, why) => {
                notes.insert(format!("`{site}` {why}."));
                format!("the site `{site}` cannot run `{slug}` of `{name}`")
            }
            Kind::Requires { exporter, words, providers } => {
                let Role { slug: exporter, implementations, .. } = &roles[*exporter];
                let words = words.iter().cloned().collect::<Vec<_>>().join(" and ");
                let slugs = providers.iter().map(|&nth| implementations[nth].slug.as_str());
                let slugs = slugs.collect::<Vec<_>>().join("` or `");
                notes.insert(if providers.is_empty() {
                    format!("No implementation of `{exporter}` has {words} in its `provides`.")
                } else {
                    format!("`{exporter}` provides {words} only as `{slugs}`.")
                });
                format!("`{slug}` of `{name}` requires {words} from `{exporter}`")
            }
        };
        labels.push((*span, label));
    }
    let names = names.into_iter().collect::<Vec<_>>().join(" and ");
    let message = match conflict.first().map(|it| &it.kind) {
        Some(Kind::Site(site, _))
            if conflict.iter().all(|it| matches!(it.kind, Kind::Site(..))) =>
        {
            format!("the site `{site}` cannot run {names}")
        }
        _ => format!("no choice of implementations fits {names}"),
    };
    let help = notes.into_iter().collect::<Vec<_>>().join("\n");
    let error = spec.error("no-implementation", Span::default(), message).and_help(help);
    Diagnostic { labels, ..error }
}
