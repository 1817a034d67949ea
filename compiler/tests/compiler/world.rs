//! A simulated environment, whose steps change only the model. Tests make their plans through it,
//! and it verifies each plan.

use std::collections::BTreeMap;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::blueprint::Blueprint;
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::{Baseline, Intent, LowerError, Seed, SiteFacts, Sites, lower};
use ancor_compiler::name::SiteName;
use ancor_compiler::plan::{Plan, Waivers};
use ancor_compiler::planner::{self, PlanError};
use ancor_compiler::requirement::Spec;
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::system::{Observed, SystemModel};
use ancor_compiler::target::{Placement, Target};
use ancor_compiler::verify::verify;

pub const TIERS: &str = "
roles:
  lb:
    is_public: true
    exports: { http: { type: single_port, protocol: tcp, number: 80 } }
    imports: { app: http }
    implementations: { default: { run: lb, reload: hup } }
  app:
    min: 2
    max: 5
    exports: { http: { type: single_port, protocol: tcp } }
    imports: { db: sql }
    implementations: { default: { run: app } }
  db:
    exports: { sql: { type: single_port, protocol: tcp } }
    implementations: { default: { run: db, stateful: true } }
";

pub fn checked(spec: &str) -> Spec {
    let checked = arml::check(&Source::new("spec.yaml", spec), &Values::default());
    checked.spec.unwrap_or_else(|| panic!("{spec}\n{:#?}", checked.diagnostics))
}

pub fn blueprint(spec: &str) -> Blueprint {
    let sources = Sources { trusts_classes: true, ..Sources::default() };
    resolve(&checked(spec), &sources, &ResolveContext::stateless()).unwrap().blueprint
}

pub struct World {
    pub model: SystemModel,
    pub previous: Option<Target>,
    pub committed: Option<Target>,
    pub blueprint: Blueprint,
    /// The sites `default`, `a` and `b`.
    pub sites: Sites,
    pub capacity: BTreeMap<SiteName, u32>,
    pub waivers: Waivers,
    pub observed: Observed,
    revision: u64,
}

impl World {
    pub fn new(spec: &str) -> Self {
        Self {
            model: SystemModel::default(),
            previous: None,
            blueprint: blueprint(spec),
            committed: None,
            sites: SiteFacts::stateless(&["default", "a", "b"].map(SiteName::from)),
            capacity: BTreeMap::new(),
            waivers: Waivers::default(),
            observed: Observed::default(),
            revision: 0,
        }
    }

    pub fn deployed(spec: &str) -> Self {
        let mut world = Self::new(spec);
        world.apply(Intent::Apply);
        world
    }

    pub fn lower(&self, intent: &Intent) -> Result<Target, LowerError> {
        let (previous, committed) = (self.previous.as_ref(), self.committed.as_ref());
        let (model, seed, revision) = (&self.model, &Seed("test".into()), self.revision);
        let mut sites = self.sites.clone();
        sites.iter_mut().for_each(|(name, it)| it.capacity = self.capacity.get(name).copied());
        let blueprint = match (intent, previous) {
            (Intent::Resume | Intent::Retry(_), Some(previous)) => &previous.blueprint,
            _ => &self.blueprint,
        };
        lower(
            blueprint,
            Baseline { model, observed: &self.observed, previous, committed, seed, revision },
            &sites,
            intent,
        )
    }

    pub fn site(&mut self, name: &str) -> &mut SiteFacts {
        self.sites.get_mut(name).unwrap()
    }

    pub fn plan(&self, intent: Intent) -> Result<(Target, Plan), PlanError> {
        let target = self.lower(&intent).unwrap();
        let plan = planner::plan(&self.model, &target, &self.waivers)?;
        if let Err(violation) = verify(&self.model, &target, &plan) {
            panic!("{violation}\n{}", self.render(&target, &plan));
        }
        Ok((target, plan))
    }

    /// Plans, runs every step, and asserts that nothing is left to plan.
    pub fn apply(&mut self, intent: Intent) -> Plan {
        let (target, plan) = self.plan(intent).unwrap();
        self.model = self.model.after(&target, &plan);
        self.committed = Some(target.clone());
        self.began(target);
        let (target, again) = self.plan(Intent::Resume).unwrap();
        assert_eq!(self.render(&target, &again), "", "a second plan is not empty");
        plan
    }

    pub fn edit(&mut self, spec: &str) -> Plan {
        self.blueprint = blueprint(spec);
        self.apply(Intent::Apply)
    }

    pub fn began(&mut self, target: Target) {
        self.previous = Some(target);
        self.revision += 1;
    }

    pub fn instances(&self, role: &str) -> Vec<Placement> {
        self.previous.as_ref().unwrap().instances_of(&role.into()).to_vec()
    }

    /// Formats one line per step. An instance is shown as `role/index`, with `'` if the change adds
    /// it.
    pub fn render(&self, target: &Target, plan: &Plan) -> String {
        let line = |(id, step): (usize, &ancor_compiler::plan::Step)| {
            let is_new =
                |id| !self.model.instances.contains_key(id) && !self.model.instances.is_empty();
            let mark = if step.action.instance().is_some_and(is_new) { "'" } else { "" };
            let placement = step.action.instance().map(|id| {
                let wanted = target
                    .instances
                    .iter()
                    .chain(&target.temporary_replicas)
                    .find(|it| it.id == *id);
                wanted.unwrap_or_else(|| &self.model.instances[id].placement)
            });
            let role = step.action.role().map(ToString::to_string);
            let subject = placement.map(|it| format!("{}/{}{mark}", it.role, it.index)).or(role);
            format!(
                "{id} {} {} after {:?}\n",
                step.action.kind(),
                subject.unwrap_or("-".into()),
                step.after
            )
        };
        plan.steps.iter().enumerate().map(line).collect()
    }
}

pub fn scale(role: &str, count: u32) -> Intent {
    Intent::Scale(role.into(), Some(count))
}

/// The intent to replace a role's first instance.
pub fn replace(world: &World, role: &str) -> Intent {
    Intent::Replace([world.instances(role)[0].id.clone()].into())
}

pub fn data(world: &World, role: &str) -> serde_json::Value {
    let instance = &world.model.instances[&world.instances(role)[0].id];
    ancor_compiler::emit::instance_data(&world.model, "production", instance).unwrap()
}
