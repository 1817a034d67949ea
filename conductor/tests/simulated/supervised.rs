//! An environment in which the test decides when each supervisor round runs.

use std::cell::Cell;

use ancor_conductor::Result;
use ancor_conductor::change::Change;
use ancor_conductor::executor::Controls;
use ancor_conductor::reconcile::DecisionKind;
use ancor_conductor::supervisor::{self, Instruction, StagedWork, Supervisor};
use jiff::{SignedDuration, Timestamp};

use crate::cloud::{Cloud, Death};
use crate::{NAME, Operator, SPEC};

/// The supervisor's default interval.
pub const INTERVAL: SignedDuration = SignedDuration::from_secs(10);

pub struct Supervised {
    pub operator: Operator,
    pub now: Cell<Timestamp>,
}

impl Supervised {
    /// Deploys the test spec with `keys` in place of the `min` of `app`. `; ` separates the keys.
    pub async fn with(keys: &str) -> Self {
        let operator = Operator::on(Cloud::default());
        let spec = SPEC
            .replace("run: app", "run: app, reload: hup")
            .replace("run: db", "run: db, reload: hup");
        operator.up(&spec.replace("min: 2", &keys.replace("; ", "\n    "))).await.unwrap();
        let this = Self { operator, now: Timestamp::now().into() };
        assert_eq!(this.rounds(2).await, [DecisionKind::Ready]);
        this
    }

    pub fn copy(&self) -> Self {
        Self { operator: Operator::on(self.operator.cloud.copy()), now: self.now.clone() }
    }

    pub async fn rounds(&self, count: usize) -> Vec<DecisionKind> {
        self.rounds_with(count, |_| {}).await
    }

    /// Each round runs as if in a new server, so only state in the store carries over.
    pub async fn rounds_with(&self, count: usize, edit: impl Fn(&mut Change)) -> Vec<DecisionKind> {
        let mut kinds = Vec::new();
        for _ in 0..count {
            self.pass(INTERVAL);
            let (context, clock) = (self.operator.context(), || self.now.get());
            let Ok(round) = Supervisor::new(&context, NAME, &clock).round().await else { break };
            round.decisions.iter().for_each(|it| println!("{it}"));
            kinds.extend(round.decisions.iter().map(|it| it.kind));
            let controls = Controls { parallelism: Some(4), ..Controls::quiet() };
            match round.work {
                Some(StagedWork::Change(mut change)) => {
                    edit(&mut change);
                    change.accept(Some(4), 0).await.unwrap();
                    let _ = change.run(&controls).await;
                }
                Some(StagedWork::Withdrawal(withdrawal)) => drop(withdrawal.run(&controls).await),
                None => {}
            }
        }
        kinds
    }

    /// Runs `count` rounds, and returns the supervisor's decisions other than `Wait` and `Settle`.
    pub async fn instance_actions(&self, count: usize) -> Vec<DecisionKind> {
        let mut kinds = self.rounds(count).await;
        kinds.retain(|it| !matches!(it, DecisionKind::Wait | DecisionKind::Settle));
        kinds
    }

    pub fn pass(&self, time: SignedDuration) {
        self.now.set(self.now.get() + time);
    }

    pub fn state(&self) -> std::sync::MutexGuard<'_, crate::cloud::State> {
        self.operator.cloud.state()
    }

    pub fn first(&self, role: &str) -> String {
        self.operator.machines(role).remove(0)
    }

    pub fn kill(&self, role: &str) -> String {
        let name = self.first(role);
        self.state().kill(&name);
        name
    }

    pub fn hang(&self, role: &str) -> String {
        let name = self.first(role);
        self.state().die(&name, Death::Hangs);
        name
    }

    pub async fn instruct(&self, instruction: Instruction) -> Result<()> {
        supervisor::instruct(&self.operator.context(), NAME, &instruction, self.now.get())
            .await
            .map(drop)
    }

    pub async fn assert_converged(&self) {
        self.state().dangling.clear();
        assert_eq!(self.operator.discrepancies().await, [""; 0]);
        assert_eq!(self.state().premature, [""; 0]);
        let environment = self.operator.context().environment(NAME).await.unwrap();
        assert!(environment.model.instances.values().all(|it| it.failure.is_none()));
    }
}
