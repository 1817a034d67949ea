//! Regroups the plan's steps by what they act on. Building the timeline proves that the steps of
//! each instance, view and firewall are totally ordered, which the other checks rely on.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;

use foldhash::HashMap;

use super::order::{Interval, Order};
use super::{Guarantee::WellFormed, Violation};
use crate::blueprint::{Build, RoleBlueprint, RoleConfig};
use crate::name::{Digest, InstanceId, RoleName};
use crate::plan::{Action, Operation, Plan, StepId};
use crate::system::{Config, Delta, Firewall, Instance, Phase, SystemModel};
use crate::target::{Placement, Target};

pub(super) struct Timeline<'a> {
    pub model: &'a SystemModel,
    pub target: &'a Target,
    pub plan: &'a Plan,
    pub order: &'a Order<'a>,
    pub lives: Vec<Lifecycle<'a>>,
    pub roles: BTreeMap<&'a RoleName, RoleTimeline<'a>>,
    pub role_configs: HashMap<Digest, &'a RoleConfig>,
}

/// What happens to one instance during the plan.
pub(super) struct Lifecycle<'a> {
    pub placement: &'a Placement,
    pub build: &'a Build,
    /// The instance's role in the target.
    pub wanted: Option<&'a RoleBlueprint>,
    /// Whether the instance is in the target.
    pub stays: bool,
    pub exists_at_start: bool,
    pub ready_at_start: bool,
    /// The intervals in which the instance is not ready.
    pub outages: Vec<Interval>,
    /// The data that the instance may be using, oldest first.
    pub uses: Vec<Use<'a>>,
    pub exposures: Vec<(Ipv4Addr, Interval)>,
    pub create: Option<StepId>,
    /// The first start step.
    pub start: Option<StepId>,
    pub stop: Option<StepId>,
    pub detach: Option<StepId>,
    pub destroy: Option<StepId>,
    pub demote: Option<StepId>,
    pub migration: Option<StepId>,
    /// The name, the release and the step of each job that runs on the instance.
    pub jobs: Vec<(&'a str, &'a str, StepId)>,
    pub backup: Option<StepId>,
    /// Whether this replica is promoted, either by `promotion` or by an earlier plan.
    pub is_promoted: bool,
    pub promotion: Option<StepId>,
    /// The generations of the role's view that list this instance.
    pub listed: Vec<Range<u64>>,
    phase: Phase,
    last: Option<StepId>,
}

#[derive(Clone, Copy)]
pub(super) struct Use<'a> {
    pub config: &'a Config,
    pub interval: Interval,
    /// The check that makes the instance ready, if it was not ready when it got this data.
    pub ready_after: Option<StepId>,
    /// Whether the instance was ready when it got this data.
    pub was_ready: bool,
}

#[derive(Default)]
pub(super) struct RoleTimeline<'a> {
    /// Indexes into `Timeline::lives`.
    lives: Vec<usize>,
    /// Each generation's number of members, and the step that publishes it.
    pub generations: BTreeMap<u64, (usize, Option<StepId>)>,
    pub firewalls: Vec<(StepId, &'a Firewall)>,
}

impl<'a> Timeline<'a> {
    pub fn read(
        model: &'a SystemModel,
        target: &'a Target,
        plan: &'a Plan,
        order: &'a Order<'a>,
    ) -> Result<Self, Violation> {
        let mut lives = Vec::with_capacity(target.instances.len());
        let placements = || target.instances.iter().chain(&target.temporary_replicas);
        for (nth, placement) in placements().enumerate() {
            let Some(role) = target.blueprint.roles.get(&placement.role) else {
                let detail = format!("{} has no role", placement.name);
                return Err(Violation { guarantee: WellFormed, detail });
            };
            let stays = nth < target.instances.len();
            let before = model.instances.get(&placement.id);
            lives.push(Lifecycle::new(placement, &role.build, Some(role), before, stays));
        }
        let mut at: HashMap<_, _> = placements().map(|it| &it.id).zip(0..).collect();
        for (id, instance) in &model.instances {
            if instance.phase > Phase::Planned && !at.contains_key(id) {
                at.insert(id, lives.len());
                let (placement, build) = (&instance.placement, model.build_of(instance));
                let role = target.blueprint.roles.get(&placement.role);
                lives.push(Lifecycle::new(placement, build, role, Some(instance), false));
            }
        }
        let known = model.role_configs.iter().map(|(id, role_config)| (id.clone(), &**role_config));
        let wanted = target.role_configs().map(|it| (it.id(), &**it));
        let role_configs = known.chain(wanted).collect();

        let roles = BTreeMap::new();
        let mut this = Self { model, target, plan, order, lives, roles, role_configs };
        for name in target.blueprint.roles.keys().chain(model.firewalls.keys()) {
            this.roles.entry(name).or_default();
        }
        for (position, life) in this.lives.iter().enumerate() {
            this.roles.entry(&life.placement.role).or_default().lives.push(position);
        }
        for (role, view) in &model.views {
            for (&generation, delta) in &view.0 {
                this.list(&at, role, generation, delta, None);
            }
        }
        for (id, step) in plan.steps.iter().enumerate() {
            this.read_step(&at, id, &step.action)?;
        }
        this.check_end()?;
        Ok(this)
    }

    pub fn lives_of(&self, role: &RoleName) -> impl Iterator<Item = &Lifecycle<'a>> + Clone {
        let lives = self.roles.get(role).into_iter().flat_map(|it| &it.lives);
        lives.map(|&life| &self.lives[life])
    }

    fn read_step(
        &mut self,
        at: &HashMap<&InstanceId, usize>,
        id: StepId,
        action: &'a Action,
    ) -> Result<(), Violation> {
        let follows = |earlier: Option<StepId>| earlier.is_none_or(|it| self.order.before(it, id));
        let detail = || format!("step {id} ({}) can run too early", action.kind());
        match action {
            Action::Publish { role, generation, delta } => {
                let latest = self.roles.get(role).and_then(|it| it.generations.last_key_value());
                let (number, step) = latest.map_or((0, None), |(number, it)| (*number, it.1));
                WellFormed.require(*generation == number + 1 && follows(step), detail)?;
                self.list(at, role, *generation, delta, Some(id));
            }
            Action::Firewall { role, firewall } => {
                let firewalls = &mut self.roles.entry(role).or_default().firewalls;
                WellFormed.require(follows(firewalls.last().map(|it| it.0)), detail)?;
                firewalls.push((id, firewall));
            }
            Action::Instance { id: instance, operation } => {
                let Some(&life) = at.get(instance) else {
                    return WellFormed.require(false, || format!("step {id} has no instance"));
                };
                if let Operation::Configure { config } = operation {
                    let published = |(role, generation): (&RoleName, &u64)| {
                        let known =
                            self.roles.get(role).and_then(|it| it.generations.get(generation));
                        known.map_or(*generation == 0, |it| follows(it.1))
                    };
                    let known = self.role_configs.contains_key(&config.role_config);
                    WellFormed.require(known && config.views.iter().all(published), detail)?;
                }
                if *operation == Operation::Promote {
                    let replica =
                        self.lives[life].placement.promoted_from.as_ref().and_then(|id| at.get(id));
                    let replica = replica.map(|&it| &mut self.lives[it]);
                    WellFormed.require(
                        replica.is_some_and(|it| follows(it.last) && it.promote(id)),
                        detail,
                    )?;
                }
                let life = &mut self.lives[life];
                let is_any_time = matches!(operation, Operation::Unexpose { .. });
                WellFormed.require(is_any_time || follows(life.promotion), detail)?;
                WellFormed.require(follows(life.last) && life.advance(id, operation), detail)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn list(
        &mut self,
        at: &HashMap<&InstanceId, usize>,
        role: &'a RoleName,
        generation: u64,
        delta: &Delta,
        step: Option<StepId>,
    ) {
        let generations = &mut self.roles.entry(role).or_default().generations;
        let size = generations.values().next_back().map_or(0, |it| it.0) + delta.add.len();
        generations.insert(generation, (size.saturating_sub(delta.remove.len()), step));
        for &life in delta.add.iter().filter_map(|id| at.get(id)) {
            self.lives[life].listed.push(generation..u64::MAX);
        }
        for &life in delta.remove.iter().filter_map(|id| at.get(id)) {
            if let Some(listed) = self.lives[life].listed.last_mut() {
                listed.end = generation;
            }
        }
    }

    fn check_end(&self) -> Result<(), Violation> {
        for life in &self.lives {
            let arrives = match (life.stays, self.target.is_suspended(&life.placement.id)) {
                (true, _) => life.phase == Phase::Ready,
                (_, true) => life.phase == Phase::Stopped && life.destroy.is_none(),
                _ => life.destroy.is_some(),
            };
            let name = &life.placement.name;
            WellFormed.require(arrives, || format!("{name} does not reach its target state"))?;
        }
        Ok(())
    }
}

impl<'a> Lifecycle<'a> {
    fn new(
        placement: &'a Placement,
        build: &'a Build,
        wanted: Option<&'a RoleBlueprint>,
        before: Option<&'a Instance>,
        stays: bool,
    ) -> Self {
        let always = Interval { from: None, until: None };
        let phase = before.map_or(Phase::Planned, |it| it.phase);
        let configs = before.into_iter().flat_map(Instance::configs_in_use);
        let exposure = before.and_then(|it| it.exposure.as_ref());
        Self {
            placement,
            build,
            wanted,
            stays,
            exists_at_start: phase != Phase::Planned,
            ready_at_start: phase == Phase::Ready,
            outages: if phase == Phase::Ready { Vec::new() } else { vec![always] },
            uses: configs
                .map(|config| Use { config, interval: always, ready_after: None, was_ready: true })
                .collect(),
            exposures: exposure.map(|it| (it.value, always)).into_iter().collect(),
            create: None,
            start: None,
            stop: None,
            detach: None,
            destroy: None,
            demote: None,
            migration: None,
            jobs: Vec::new(),
            backup: None,
            is_promoted: before.is_some_and(|it| it.promoted_to.is_some()),
            promotion: None,
            listed: Vec::new(),
            phase,
            last: None,
        }
    }

    /// The step from which a new instance may serve. Configuring can start a service, so that is its
    /// first configure step, unless the instance must be configured to run a migration or a job.
    pub fn first_use(&self) -> Option<StepId> {
        match self.migration.is_some() || !self.jobs.is_empty() {
            true => self.start,
            false => self.uses.iter().find_map(|it| it.interval.from),
        }
    }

    pub fn is_listed(&self, generation: u64) -> bool {
        self.listed.iter().any(|listed| listed.contains(&generation))
    }

    /// Records the promotion, which ends the use of the replica's data. The replica must be ready.
    fn promote(&mut self, step: StepId) -> bool {
        (self.is_promoted, self.promotion) = (true, Some(step));
        self.uses.iter_mut().for_each(|it| it.interval.until = it.interval.until.or(Some(step)));
        self.phase == Phase::Ready
    }

    /// Applies the next step, and returns false if the current phase does not allow it.
    fn advance(&mut self, step: StepId, operation: &'a Operation) -> bool {
        use Phase::*;
        let from_here = Interval { from: Some(step), until: None };
        let end = |interval: &mut Interval| interval.until = interval.until.or(Some(step));
        self.last = Some(step);
        self.phase = match (operation, self.phase) {
            _ if self.destroy.is_some() => return false,
            (Operation::Resign, Ready) if self.is_promoted => {
                self.outages.push(from_here);
                self.uses.iter_mut().for_each(|it| end(&mut it.interval));
                Stopped
            }
            (Operation::Unexpose { .. }, phase) => {
                self.exposures.iter_mut().for_each(|it| end(&mut it.1));
                phase
            }
            _ if self.is_promoted != (*operation == Operation::Release) => return false,
            (Operation::CatchUp | Operation::Observe, Ready) => Ready,
            (Operation::Migrate, Configuring) => {
                self.migration = Some(step);
                Configuring
            }
            (Operation::Job { name, release }, Configuring | Ready) => {
                self.jobs.push((name, release, step));
                self.phase
            }
            (Operation::Backup, Stopped) => {
                self.backup = Some(step);
                Stopped
            }
            (Operation::Fence, Ready) => return false,
            (Operation::Demote | Operation::Fence, phase) => {
                self.demote = Some(step);
                phase
            }
            (Operation::Detach, Creating | Created | Stopped | Destroying) => {
                self.detach = Some(step);
                Destroying
            }
            (Operation::Create | Operation::Promote, Planned | Creating) => {
                if self.placement.promoted_from.is_some() != (*operation == Operation::Promote) {
                    return false;
                }
                self.create = Some(step);
                Created
            }
            (Operation::Configure { config }, Created | Configuring | Stopped | Ready) => {
                let is_newer = |earlier: &Use| {
                    let not_older = |(role, it)| earlier.config.views.get(role) <= Some(it);
                    earlier.config.generation < config.generation
                        && config.views.iter().all(not_older)
                };
                if !self.uses.last().is_none_or(is_newer)
                    || (self.build.method.is_immutable() && self.phase == Ready)
                {
                    return false;
                }
                let was_ready = self.phase == Ready;
                self.uses.push(Use { config, interval: from_here, ready_after: None, was_ready });
                if self.phase == Ready { Ready } else { Configuring }
            }
            (Operation::Start, Configuring) => {
                self.start.get_or_insert(step);
                Started
            }
            (Operation::Ready { .. }, Started | Ready) => {
                let Some((current, older)) = self.uses.split_last_mut() else { return false };
                let open = older.iter_mut().rev().take_while(|it| it.interval.until.is_none());
                open.for_each(|it| end(&mut it.interval));
                if self.phase == Started {
                    current.ready_after = Some(step);
                    self.outages.last_mut().map(end);
                }
                Ready
            }
            (Operation::Expose { address }, Ready) => {
                self.exposures.push((*address, from_here));
                Ready
            }
            (Operation::Drain, Ready) => {
                self.outages.push(from_here);
                Draining
            }
            (Operation::Drain, Draining) => Draining,
            (Operation::Stop, Configuring | Started | Draining | Stopping) => {
                self.stop = Some(step);
                self.uses.iter_mut().for_each(|it| end(&mut it.interval));
                Stopped
            }
            (
                Operation::Destroy | Operation::Release,
                Creating | Created | Stopped | Destroying,
            ) => {
                self.exposures.iter_mut().for_each(|it| end(&mut it.1));
                self.destroy = Some(step);
                Destroying
            }
            _ => return false,
        };
        true
    }
}
