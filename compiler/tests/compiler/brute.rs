//! Decides by brute force whether a change has any safe order, by trying every step of every
//! instance with every member list. It shares no code with the planner.

use std::collections::HashSet;

use ancor_compiler::blueprint::{Build, Link, RoleConfig};
use ancor_compiler::name::{RoleName, SiteName};
use ancor_compiler::system::{Phase, SystemModel};
use ancor_compiler::target::{Placement, Target};

use crate::oracle::{floor, margin_among};

struct Actor<'a> {
    placement: &'a Placement,
    build: &'a Build,
    /// The instance's configuration at the start and in the target.
    role_configs: [Option<&'a RoleConfig>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ActorState {
    phase: u8,
    /// An index into `Actor::role_configs`.
    role_config: usize,
    /// One bit for each instance that this instance's data lists.
    names: u32,
}

/// The phase for each of the constants below. Constraints count `GONE` like `ABSENT`.
const PHASES: [Phase; 7] = [
    Phase::Planned,
    Phase::Created,
    Phase::Started,
    Phase::Ready,
    Phase::Draining,
    Phase::Stopped,
    Phase::Planned,
];
const ABSENT: u8 = 0;
const CREATED: u8 = 1;
const STARTED: u8 = 2;
const READY: u8 = 3;
const DRAINED: u8 = 4;
const STOPPED: u8 = 5;
const GONE: u8 = 6;

struct Problem<'a> {
    target: &'a Target,
    actors: Vec<Actor<'a>>,
    start: Vec<ActorState>,
    /// The (importer, exporter) pairs that a chain of imports links. `ANY` follows all imports,
    /// `STRONG` only strong imports, and `WANTED` only the target's strong imports.
    leads: [HashSet<(&'a RoleName, &'a RoleName)>; 3],
}

const ANY: usize = 0;
const STRONG: usize = 1;
const WANTED: usize = 2;

/// Six instances that all import each other can have a billion states.
const MAX_STATES: usize = 100_000;

/// Returns `None` if there are too many states to decide.
pub fn has_an_order(model: &SystemModel, target: &Target) -> Option<bool> {
    let mut model = model.clone();
    model.adopt(target);
    let ids: Vec<_> = model.instances.keys().collect();
    let (mut actors, mut start) = (Vec::new(), Vec::new());
    for (at, instance) in model.instances.values().enumerate() {
        let (placement, config) = (&instance.placement, instance.applied.as_ref());
        let old = config.map(|it| &*model.role_configs[&it.role_config]);
        let new =
            (!instance.leaving).then(|| &*target.blueprint.roles[&placement.role].role_config);
        let lists = config
            .iter()
            .flat_map(|it| &it.views)
            .filter_map(|(role, &it)| Some(model.views.get(role)?.members_at(it)));
        let names: u32 = lists.flatten().map(|id| 1 << ids.binary_search(&&id).unwrap()).sum();
        let phase = if old.is_some() { READY } else { ABSENT };
        start.push(ActorState {
            phase,
            role_config: usize::from(old == new),
            names: names & !(1 << at),
        });
        actors.push(Actor { placement, build: model.build_of(instance), role_configs: [old, new] });
    }
    let leads = [ANY, STRONG, WANTED].map(|which| {
        let mut leads: HashSet<_> =
            actors.iter().map(|it| (&it.placement.role, &it.placement.role)).collect();
        for actor in actors.iter().cycle().take(actors.len() * actors.len()) {
            let imports = actor.role_configs[usize::from(which == WANTED)..]
                .iter()
                .flatten()
                .flat_map(|it| &it.imports);
            for (to, _) in imports.filter(|it| which == ANY || !it.1.weak) {
                let from = leads.iter().filter(|it| *it.1 == actor.placement.role);
                leads.extend(from.map(|it| (it.0, to)).collect::<Vec<_>>());
            }
        }
        leads
    });
    let problem = Problem { target, actors, start, leads };

    let at_end = |at| ActorState {
        phase: if problem.stays(at) { READY } else { GONE },
        role_config: 1,
        names: 0,
    };
    let end: Vec<_> = problem.all().map(at_end).collect();
    let mut clauses = target.limits.constraints.iter().flat_map(|it| &it.clauses);
    if clauses.any(|clause| problem.margin(clause, &end) < 0) {
        return Some(false);
    }
    let (mut seen, mut states) = (HashSet::new(), vec![problem.start.clone()]);
    while let Some(state) = states.pop() {
        if problem.is_goal(&state) || seen.len() > MAX_STATES {
            return problem.is_goal(&state).then_some(true);
        }
        for at in 0..state.len() {
            for stand in problem.moves(&state, at) {
                let mut next = state.clone();
                next[at] = stand;
                let is_new = !seen.contains(&next);
                if is_new
                    && (stand.phase == state[at].phase
                        || problem.keeps_counts(&state, &next, false))
                {
                    seen.insert(next.clone());
                    states.push(next);
                }
            }
        }
    }
    Some(false)
}

impl Problem<'_> {
    fn all(&self) -> std::ops::Range<usize> {
        0..self.actors.len()
    }

    fn role(&self, at: usize) -> &RoleName {
        &self.actors[at].placement.role
    }

    fn stays(&self, at: usize) -> bool {
        self.actors[at].role_configs[1].is_some()
    }

    fn bits(&self, is_in: impl Fn(usize) -> bool) -> u32 {
        self.all().filter(|&it| is_in(it)).map(|it| 1 << it).sum()
    }

    fn floor(&self, role: &RoleName) -> u32 {
        let ready = self.bits(|it| self.role(it) == role && self.start[it].phase == READY);
        floor(self.target, role, ready.count_ones() as usize) as u32
    }

    fn leads(&self, from: &RoleName, to: &RoleName, which: usize) -> bool {
        self.leads[which].contains(&(from, to))
    }

    fn is_goal(&self, state: &[ActorState]) -> bool {
        let is_done = |at: usize| match self.actors[at].role_configs[1] {
            None => state[at].phase == GONE,
            Some(role_config) => {
                let names = self.bits(|it| {
                    it != at && self.stays(it) && role_config.imports.contains_key(self.role(it))
                });
                state[at] == ActorState { phase: READY, role_config: 1, names }
            }
        };
        self.all().all(is_done)
    }

    fn moves(&self, state: &[ActorState], at: usize) -> Vec<ActorState> {
        let (stand, role) = (state[at], self.role(at));
        let namers = || self.all().filter(move |&it| state[it].names >> at & 1 == 1);
        let is_cyclic = |user: usize| self.leads(role, self.role(user), ANY);
        let link = |user: usize| {
            &self.actors[user].role_configs[state[user].role_config].unwrap().imports[role]
        };
        let to = |phase, is_allowed: bool| {
            Vec::from_iter(is_allowed.then_some(ActorState { phase, ..stand }))
        };
        match stand.phase {
            ABSENT => to(CREATED, true),
            CREATED => self
                .data(state, at, 1)
                .into_iter()
                .map(|names| ActorState { phase: STARTED, role_config: 1, names })
                .collect(),
            STARTED => {
                let is_missing = |it: usize| {
                    let is_needed =
                        || !self.actors[at].role_configs[1].unwrap().imports[self.role(it)].weak;
                    stand.names >> it & 1 == 1 && state[it].phase < STARTED && is_needed()
                };
                to(READY, !self.all().any(is_missing))
            }
            READY => {
                // Members of an import cycle may leave together, once their replacements are ready.
                let has_joined = |role| {
                    self.all().all(|it| {
                        self.role(it) != role || !self.stays(it) || state[it].phase == READY
                    })
                };
                let leaves_too = |user| {
                    let is_mutual = link(user).weak || self.leads(role, self.role(user), STRONG);
                    let is_due = state[user].phase != READY
                        || (has_joined(role) && has_joined(self.role(user)));
                    !self.stays(user) && is_cyclic(user) && is_mutual && is_due
                };
                let mut moves = to(DRAINED, !self.stays(at) && namers().all(leaves_too));
                let mut down = state.to_vec();
                down[at].phase = STOPPED;
                // An importer in the same cycle keeps listing the member, if dropping it would need
                // a restart.
                let is_excused = |user| {
                    is_cyclic(user)
                        && (self.actors[user].build.restarts_on_change()
                            || state[user].phase != READY)
                };
                let can_restart = namers().all(is_excused) && self.keeps_counts(state, &down, true);
                if !self.actors[at].build.restarts_on_change() || can_restart {
                    for role_config in stand.role_config..=usize::from(self.stays(at)) {
                        moves.extend(
                            self.data(state, at, role_config).into_iter().map(|names| ActorState {
                                role_config,
                                names,
                                ..stand
                            }),
                        );
                    }
                }
                moves
            }
            DRAINED => {
                let can_stop = namers().all(|it| link(it).weak || state[it].phase != READY);
                Vec::from_iter(can_stop.then_some(ActorState {
                    phase: STOPPED,
                    role_config: 0,
                    names: 0,
                }))
            }
            STOPPED => to(GONE, namers().next().is_none()),
            _ => Vec::new(),
        }
    }

    /// Returns every set of members that an instance could be given now.
    fn data(&self, state: &[ActorState], at: usize, role_config: usize) -> Vec<u32> {
        let mut sets = vec![0];
        for (role, link) in &self.actors[at].role_configs[role_config].unwrap().imports {
            let lists = self.lists(state, at, role, link);
            sets = sets.iter().flat_map(|set| lists.iter().map(move |list| set | list)).collect();
        }
        sets
    }

    fn lists(&self, state: &[ActorState], at: usize, role: &RoleName, link: &Link) -> Vec<u32> {
        let required = self.actors[at].build.options.requires.get(role);
        let suiting = self.bits(|it| {
            let Actor { placement, build, .. } = &self.actors[it];
            placement.role == *role
                && link.channels.iter().all(|channel| placement.ports.contains_key(channel))
                && required.is_none_or(|words| words.is_subset(&build.options.provides))
        });
        let ready = suiting & self.bits(|it| state[it].phase == READY);
        let restarts = ready & self.bits(|it| self.actors[it].build.restarts_on_change());
        let (own, floor) = (1 << at, self.floor(role));
        let least = floor.max((!link.weak && role != self.role(at)).into());
        // A list may lack one member if that member is about to restart.
        let is_enough = |list: &u32| {
            list.count_ones() + u32::from(*list != 0 && restarts & !list != 0) >= least
        };
        let mut lists: Vec<_> =
            (0..=ready).filter(|it| it & !ready == 0).filter(is_enough).collect();

        let is_cold = suiting & self.bits(|it| self.start[it].phase == READY) == 0;
        if is_cold
            && state[at].phase != READY
            && (link.weak || self.leads(role, self.role(at), WANTED))
        {
            lists.push(suiting & self.bits(|it| self.stays(it)));
        }
        lists.into_iter().map(|list| list & !own).collect()
    }

    fn margin(&self, clause: &ancor_compiler::constraint::Clause, state: &[ActorState]) -> i64 {
        margin_among(
            clause,
            self.actors
                .iter()
                .zip(state)
                .map(|(it, stand)| (it.placement, PHASES[stand.phase as usize])),
        )
    }

    fn keeps_counts(&self, before: &[ActorState], after: &[ActorState], is_restart: bool) -> bool {
        let limits = &self.target.limits;
        let is_available = |role: &RoleName| {
            let floor = self.floor(role);
            let ready = self.bits(|it| self.role(it) == role && after[it].phase == READY);
            ready.count_ones() >= floor - u32::from(is_restart && floor > 1)
        };
        let fits = |(site, &capacity): (&SiteName, &u32)| {
            let exist = |state: &[ActorState]| {
                self.bits(|it| {
                    self.actors[it].placement.site == *site
                        && (CREATED..GONE).contains(&state[it].phase)
                })
            };
            exist(after).count_ones() <= capacity.max(exist(&self.start).count_ones())
        };
        let holds = |clause| {
            let keeps = |before, after| {
                self.margin(clause, after)
                    >= if self.margin(clause, before) >= 0 {
                        0
                    } else {
                        self.margin(clause, &self.start)
                    }
            };
            keeps(before, after) && (!is_restart || keeps(after, before))
        };
        self.target.blueprint.roles.keys().all(is_available)
            && limits.capacity.iter().all(fits)
            && limits.constraints.iter().flat_map(|it| &it.clauses).all(holds)
    }
}
