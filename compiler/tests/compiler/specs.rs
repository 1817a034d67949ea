//! Generates random specs, with weak and cyclic imports, two sites, rollouts and constraints.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Role {
    exists: bool,
    min: u32,
    /// For each role, `Some(is_weak)` if this role imports it.
    imports: Vec<Option<bool>>,
    version: bool,
    /// If true, the role has different data, and its channel has a secret.
    data: bool,
    is_public: bool,
    /// The exported channel, `old` or `new`. `strict` exports `old` with a different `provides`.
    channel: &'static str,
    reloads: bool,
    sites: &'static [&'static str],
    rollout: Value,
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub text: String,
    /// The capacity of the site `a`.
    pub capacity: Option<u32>,
}

fn role(roles: usize, most: u32) -> impl Strategy<Value = Role> {
    let import = prop_oneof![6 => Just(None), 2 => Just(Some(false)), 1 => Just(Some(true))];
    let sometimes = prop::bool::weighted;
    let flags = (sometimes(0.9), sometimes(0.3), sometimes(0.2), sometimes(0.2), sometimes(0.7));
    let channel = select(&["old", "old", "old", "old", "old", "new", "strict"][..]);
    let sites = select(vec![&["a"][..], &["a"], &["a"], &["a"], &["b"], &["a", "b"]]);
    let rollout = (0..2, select(&["25%", "2", "100%"][..]), 0..2).prop_map(|(canaries, flying, unavailable)| {
        json!({ "canaries": canaries, "max_in_flight": flying, "max_unavailable": unavailable })
    });
    (1..=most, prop::collection::vec(import, roles), flags, channel, sites, rollout).prop_map(
        |(min, imports, (exists, version, data, is_public, reloads), channel, sites, rollout)| {
            Role {
                exists,
                min,
                imports,
                version,
                data,
                is_public,
                channel,
                reloads,
                sites,
                rollout,
            }
        },
    )
}

/// `A` and `B` stand for roles, and `N` and `M` for their counts plus a small offset.
const CONSTRAINTS: &[&str] = &[
    "ready(A) >= N",
    "ready(A) >= N - 1",
    "ready(A) <= N",
    "instances(A) <= N",
    "instances(A) <= N + 1",
    "instances(A) >= N",
    "instances(A) + instances(B) <= N + M + 1",
    "ready(A) + 2 * ready(B) >= N + M",
    "ready(A@a) + ready(A@b) >= 1",
    "instances(*@b) <= 2",
    "ready(A) - ready(B) <= N + 1 - M",
    "instances(A) - ready(A) <= 1",
    "ready(A) != N + 1",
    "if ready(A) > 0 then ready(B) >= M",
    "if ready(A@a) > 0 then ready(B@a) >= 1",
    "if instances(A) > N then instances(B) <= M",
    "if ready(A) == N then ready(B) >= 1",
];

fn constraints(roles: usize) -> impl Strategy<Value = Vec<(&'static str, usize, usize)>> {
    prop::collection::vec((select(CONSTRAINTS), 0..roles, 0..roles), 0..3)
}

fn render(roles: &[Role], constraints: &[(&str, usize, usize)], spare: Option<u32>) -> Spec {
    let exists = |at: usize| at == 0 || roles[at].exists;
    let channel = |at: usize| if roles[at].channel == "new" { "new" } else { "old" };
    let body = |at: usize| {
        let role = &roles[at];
        let imported = || {
            (0..roles.len()).filter(|&to| exists(to)).filter_map(|to| Some((to, role.imports[to]?)))
        };
        let imports = imported()
            .map(|(to, weak)| (format!("r{to}"), json!({ "channels": channel(to), "weak": weak })));
        let provides = |at: usize| if roles[at].channel == "strict" { "strict" } else { "plain" };
        let requires = imported().map(|(to, _)| (format!("r{to}"), provides(to)));
        let body = json!({
            "min": role.min, "version": role.version, "is_public": role.is_public, "sites": role.sites,
            "data": { "varies": role.data }, "rollout": role.rollout,
            "exports": { channel(at): { "type": "single_port", "protocol": "tcp", "secrets": role.data.then_some(["password"]) } },
            "imports": imports.collect::<Value>(),
            "implementations": { "it": {
                "run": provides(at), "reload": role.reloads.then_some("x"),
                "provides": provides(at), "requires": requires.collect::<Value>(),
            } },
        });
        (format!("r{at}"), body)
    };
    let constraints =
        constraints.iter().filter(|it| exists(it.1) && exists(it.2)).map(|&(text, a, b)| {
            let text = text.replace('A', &format!("r{a}")).replace('B', &format!("r{b}"));
            text.replace('N', &roles[a].min.to_string()).replace('M', &roles[b].min.to_string())
        });
    let present = || (0..roles.len()).filter(|&at| exists(at));
    let at_a = present().map(|at| {
        roles[at].min.div_ceil(roles[at].sites.len() as u32) * u32::from(roles[at].sites[0] == "a")
    });
    let spec = json!({ "roles": present().map(body).collect::<Value>(), "constraints": constraints.collect::<Value>() });
    Spec { text: spec.to_string(), capacity: spare.map(|spare| at_a.sum::<u32>() + spare) }
}

/// Generates a spec with no constraints or capacity, followed by `edits` specs that each change
/// some roles.
pub fn history(roles: usize, most: u32, edits: usize) -> impl Strategy<Value = Vec<Spec>> {
    history_of(roles, edits, move || role(roles, most))
}

/// Generates one edit of simple roles, so that only constraints and capacity decide the order of
/// the steps.
pub fn plain_history(roles: usize, most: u32) -> impl Strategy<Value = Vec<Spec>> {
    let plain = |role: Role| Role {
        imports: vec![None; role.imports.len()],
        is_public: false,
        reloads: true,
        rollout: json!({ "canaries": 0, "max_in_flight": "100%" }),
        ..role
    };
    history_of(roles, 1, move || role(roles, most).prop_map(plain))
}

fn history_of<S: Strategy<Value = Role>>(
    roles: usize,
    edits: usize,
    role: impl Fn() -> S,
) -> impl Strategy<Value = Vec<Spec>> {
    let changed = prop::collection::vec(prop::option::weighted(0.6, (role(), any::<u8>())), roles);
    let edit = (changed, constraints(roles), prop::option::weighted(0.3, 0..2u32));
    (prop::collection::vec(role(), roles), prop::collection::vec(edit, edits)).prop_map(
        |(mut roles, edits)| {
            let mut specs = vec![render(&roles, &[], None)];
            for (changed, constraints, spare) in edits {
                for (role, (new, which)) in
                    roles.iter_mut().zip(changed).filter_map(|(role, it)| Some((role, it?)))
                {
                    let old = std::mem::replace(role, new);
                    // Half of the edits keep the imports, and half keep the implementation.
                    if which & 1 == 0 {
                        role.imports = old.imports;
                    }
                    if which & 2 == 0 {
                        (role.version, role.channel, role.reloads, role.sites) =
                            (old.version, old.channel, old.reloads, old.sites);
                    }
                }
                specs.push(render(&roles, &constraints, spare));
            }
            specs
        },
    )
}
