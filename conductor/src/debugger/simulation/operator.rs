//! Simulates what follows the end of a plan: first the commit's own retries, and then the commands
//! that error messages tell an operator to run. It calls the same code as those commands.

use std::collections::BTreeSet;

use ancor_compiler::lower::Intent;
use ancor_compiler::plan::{Plan, StepId};
use ancor_compiler::planner::PlanError;
use ancor_compiler::system::Phase;
use jiff::Timestamp;

use super::super::is_replaceable;
use super::sites::SimulatedSites;
use crate::change::pipeline::{
    LiveState, Proposal, base_revision, prepare_with_any_waiver, roles_down,
};
use crate::change::{MAX_ROUNDS, Retries};
use crate::config::SupervisorConfig;
use crate::executor::Controls;
use crate::reconcile::{self, ChangeStatus, Mode, RoundInput, SupervisorState};
use crate::state::environment::{Environment, Revision};
use crate::state::health::{Checks, Verdict};
use crate::state::trace::Label;
use crate::{Error, Result};

/// After this many plans the operator adds `--force`, and after twice as many gives up.
const UNFORCED_PLANS: usize = 8;

#[derive(Clone)]
pub(super) struct Operator {
    pub environment: Environment,
    pub sites: SimulatedSites,
    /// The number of plans since the last fault.
    pub plans: usize,
    /// The command-line flags that refusals have asked for.
    pub flags: BTreeSet<&'static str>,
    retries: Retries,
    supervisor: SupervisorState,
    /// Why the last command since the end of a plan was refused.
    refusal: Option<String>,
}

pub(super) enum Ending {
    Done,
    Failed(Vec<StepId>),
    Crashed,
}

pub(super) enum Next {
    Plan(Box<Plan>),
    Converged,
    /// An instance has died, and the spec does not allow repair to replace it.
    Lost,
    Violation(String),
}

impl Operator {
    pub fn new(environment: Environment) -> Self {
        let sites = SimulatedSites::of(&environment.model);
        let (plans, flags, retries, supervisor) = Default::default();
        Self { environment, sites, plans, flags, retries, supervisor, refusal: None }
    }

    pub fn begin(&mut self, revision: Revision) {
        self.environment.header.revision += 1;
        self.environment.model.adopt(&revision.target);
        self.environment.active = Some(revision);
        self.plans += 1;
    }

    pub fn resume(&mut self, plan: &Plan, ending: Ending) -> Next {
        self.refusal = None;
        match self.try_to_resume(plan, ending) {
            Ok(Some(next)) => next,
            Err(error) => Next::Violation(error.in_one_line()),
            Ok(None) if self.has_lost_for_good() => Next::Lost,
            Ok(None) => {
                let why = self.refusal.take().or_else(|| self.unhealthy());
                let why = why.unwrap_or("the change is unfinished".into());
                Next::Violation(format!("commit and repair do not converge: {why}"))
            }
        }
    }

    fn try_to_resume(&mut self, plan: &Plan, ending: Ending) -> Result<Option<Next>> {
        let has_deaths = !self.sites.deaths.is_empty();
        match &ending {
            Ending::Done => {
                self.environment.committed = self.environment.active.take();
                self.environment.model.prune();
                if !has_deaths || self.unhealthy().is_none() {
                    return Ok(Some(self.compare()));
                }
            }
            Ending::Failed(steps) => {
                let failed = steps.iter().map(|&id| &plan.steps[id]);
                let limit = Controls::DEFAULT_RETRIES;
                if let Some(discarded) = self.retries.next(&self.environment.model, failed, limit) {
                    let mut again = Proposal::resuming(&self.environment)?;
                    again.intent = Intent::Retry(discarded);
                    if let Some(next) = self.stage(again, false)? {
                        return Ok(Some(next));
                    }
                    self.refusal = None;
                }
            }
            Ending::Crashed => self.supervisor = SupervisorState::default(),
        }
        self.retries = Retries::default();
        let unforced = (self.plans < UNFORCED_PLANS).then_some(false);
        let forced = (has_deaths && self.plans < 2 * UNFORCED_PLANS).then_some(true);
        for force in unforced.into_iter().chain(forced) {
            if force && self.flags.insert("--force") {
                self.supervisor = SupervisorState::default();
            }
            let commits_first = !has_deaths || matches!(ending, Ending::Crashed);
            for commits in [commits_first, !commits_first] {
                let next = match commits {
                    true if self.environment.active.is_none() => None,
                    true => self.stage(Proposal::resuming(&self.environment)?, force)?,
                    false => self.repair(force)?,
                };
                if next.is_some() {
                    return Ok(next);
                }
            }
        }
        Ok(None)
    }

    fn repair(&mut self, force: bool) -> Result<Option<Next>> {
        let checks = self.sites.checks(&self.environment.model);
        if base_revision(&self.environment).is_err() {
            return self.stage(Proposal::interrupting(&self.environment)?, force);
        }
        while let Some(order) = self.order(&checks, force) {
            let proposal = Proposal::ordered(&self.environment, &order)?;
            self.supervisor.record_intent(order, None, Timestamp::UNIX_EPOCH);
            if let Some(next) = self.stage(proposal, force)? {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }

    fn order(&mut self, checks: &Checks, force: bool) -> Option<reconcile::SupervisorIntent> {
        let (environment, now) = (&self.environment, Timestamp::UNIX_EPOCH);
        let is_active = environment.active.is_some();
        let input = RoundInput {
            environment,
            status: if is_active { ChangeStatus::Unfinished } else { ChangeStatus::Idle },
            checks,
            drift: None,
            mode: Mode::Manual { force },
            lifetime: None,
            settings: &SupervisorConfig::default(),
            began: now,
            now,
        };
        (0..MAX_ROUNDS).find_map(|_| reconcile::decide(&mut self.supervisor, &input).intent)
    }

    /// Plans a proposal. If it is refused, this returns `None` and records the reason.
    fn stage(&mut self, mut proposal: Proposal, force: bool) -> Result<Option<Next>> {
        proposal.waivers.force |= force;
        let (environment, model) = (&self.environment, &self.environment.model);
        // Every replica that answers has the same position.
        let ready = model.instances.iter().filter(|it| it.1.phase == Phase::Ready);
        let answering = ready.filter(|it| self.sites.has(it.0));
        let live = LiveState {
            checks: self.sites.checks(model),
            positions: answering.map(|it| (it.0.clone(), 0)).collect(),
            ..LiveState::imaginary(environment, &proposal)
        };
        let (target, plan) = match prepare_with_any_waiver(environment, &live, &proposal) {
            Ok(prepared) if prepared.1.data_loss.is_empty() || proposal.waivers.data_loss => {
                prepared
            }
            Ok((_, plan)) => {
                self.refusal = Some(PlanError::DataLoss(plan.data_loss.clone()).to_string());
                return Ok(None);
            }
            Err(error @ Error::Unproved(_)) => return Err(error),
            Err(error) => {
                self.refusal = Some(error.in_one_line());
                return Ok(None);
            }
        };
        let is_idle_repair = proposal.repairs.as_ref().is_some_and(|it| it.are_requested)
            && target.faults.failed.is_empty();
        if is_idle_repair {
            return Ok(None);
        }
        let begun = roles_down(model, &target.blueprint, &target.faults);
        let mut downtime = plan.waivers.downtime.iter();
        if downtime.any(|it| !proposal.waivers.allow_downtime(it) && !begun.contains(it)) {
            self.flags.insert("--allow-downtime");
        }
        let (Proposal { spec_source, cause, .. }, waivers) = (proposal, plan.waivers.clone());
        let providers = Default::default();
        self.begin(Revision {
            target,
            spec_source,
            site: None,
            providers,
            waivers,
            cause,
            actor: None,
        });
        Ok(Some(Next::Plan(Box::new(plan.into_plan()))))
    }

    fn has_lost_for_good(&self) -> bool {
        let blueprint = self.environment.latest().map(|it| &it.target.blueprint);
        blueprint.is_some_and(|all| !self.sites.deaths.iter().all(|it| is_replaceable(all, it)))
    }

    fn compare(&self) -> Next {
        let Environment { model, committed, .. } = &self.environment;
        match committed.as_ref().and_then(|it| self.sites.differs_from(model, &it.target)) {
            Some(difference) => Next::Violation(format!("the change has ended, but {difference}")),
            None => Next::Converged,
        }
    }

    fn unhealthy(&self) -> Option<String> {
        let model = &self.environment.model;
        let checks = self.sites.checks(model);
        model.by_role().into_values().flatten().find_map(|it| {
            let failing = checks.get(&it.placement.id).filter(|it| it.verdict != Verdict::Healthy);
            let why = failing.map(|it| &it.detail).or(it.failure.as_ref())?;
            Some(format!("{} has failed ({why})", Label::slot(it)))
        })
    }
}
