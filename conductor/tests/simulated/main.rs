//! Tests the whole conductor against a simulated provider.

mod cloud;
mod crashes;
mod credentials;
mod deaths;
mod explorations;
mod faults;
mod library;
mod refresh;
mod rekeys;
mod repairs;
mod rollouts;
mod rotations;
mod sizes;
mod supervised;
mod withdrawals;

use std::collections::BTreeSet;

use ancor_compiler::emit;
use ancor_compiler::plan::Waivers;
use ancor_conductor::change::{self, Edit, Request, StageOptions};
use ancor_conductor::config::{Config, Key, KeySource};
use ancor_conductor::event::Observer;
use ancor_conductor::executor::Controls;
use ancor_conductor::plan_report::PlanReport;
use ancor_conductor::source::{Library, SpecFile};
use ancor_conductor::state::Context;
use ancor_conductor::{Error, Result};

use cloud::Cloud;

const NAME: &str = "production";

const ROLLBACK: Request = Request::Rollback { revision: None, restore_secrets: false };

const SPEC: &str = "
x-http: &http { http: { type: single_port, protocol: tcp } }
roles:
  lb:
    is_public: true
    exports: *http
    imports: { app: http }
    implementations: { it: { run: lb, reload: hup } }
  app:
    min: 2
    exports: *http
    imports: { db: http }
    implementations: { it: { run: app } }
  db:
    exports: *http
    implementations: { it: { run: db } }
";

/// A spec in which every role can reload and every imported role has two members.
const PAIRS: &str = "
x-http: &http { http: { type: single_port, protocol: tcp } }
roles:
  lb:
    is_public: true
    exports: *http
    imports: { app: http }
    implementations: { it: { run: lb, reload: hup } }
  app:
    min: 2
    data: { motto: one }
    exports: *http
    imports: { db: http }
    implementations: { it: { run: app, reload: hup } }
  db:
    min: 2
    exports: *http
    implementations: { it: { run: db, reload: hup } }
";

/// A master, `db`, with one replica and one importer.
const REPLICATED: &str = "
x-db: &db
  exports: { sql: { type: single_port, protocol: tcp } }
  volumes: { data: { path: /data, size: 1GiB } }
  implementations:
    it: { run: db, reload: hup, stateful: true, position: a, demote: b, promote: c }
roles:
  app:
    imports: { db: sql }
    implementations: { it: { run: app, reload: hup } }
  db: { <<: *db, failover: db_replica }
  db_replica: { <<: *db, min: 1, imports: { db: sql } }
";

const CLUSTER: &str = "
constraints: [ready(node) >= majority(node)]
roles:
  node:
    min: 3
    identity: stable
    exports: { peer: { type: single_port, protocol: tcp } }
    imports: { node: peer }
    volumes: { data: { path: /data, size: 1GiB } }
    implementations: { it: { run: node, reload: hup } }
";

fn spec(text: &str) -> SpecFile {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("spec.yaml"), text).unwrap();
    SpecFile::read(&folder.path().join("spec.yaml")).unwrap()
}

struct Operator {
    cloud: Cloud,
    library: Library,
    waivers: Waivers,
    parallelism: usize,
}

impl Operator {
    fn on(cloud: Cloud) -> Self {
        Self { cloud, library: Library::default(), waivers: Waivers::default(), parallelism: 4 }
    }

    async fn deployed() -> Self {
        Self::with(SPEC).await
    }

    async fn with(text: &str) -> Self {
        let operator = Self::on(Cloud::default());
        operator.up(text).await.unwrap();
        operator
    }

    /// Deploys with the two-member roles scaled up from a `min` of one, so that they can shrink.
    async fn shrinkable(text: &str) -> Self {
        let operator = Self::with(&text.replace("min: 2", "min: 1")).await;
        for role in ["app", "db"].into_iter().filter(|it| !operator.machines(it).is_empty()) {
            operator.ask(Request::Scale { role, count: Some(2) }).await.unwrap();
        }
        operator
    }

    fn copy(&self) -> Self {
        Self { waivers: self.waivers.clone(), ..Self::on(self.cloud.copy()) }
    }

    fn context(&self) -> Context {
        let (store, connector) = (Box::new(self.cloud.clone()), Box::new(self.cloud.clone()));
        let key = KeySource::Given(Key::new(&[b'k'; 32], "the test").unwrap());
        Context::new(
            "/".into(),
            Config { key, ..Config::default() },
            self.library.clone(),
            store,
            connector,
        )
    }

    async fn up(&self, text: &str) -> Result<PlanReport> {
        self.ask(Request::Spec(Edit::of(&spec(text)))).await
    }

    async fn ask(&self, request: Request<'_>) -> Result<PlanReport> {
        Box::pin(self.ask_observed(request, &|_| {})).await
    }

    async fn ask_observed(
        &self,
        request: Request<'_>,
        observer: Observer<'_>,
    ) -> Result<PlanReport> {
        let (context, halt) = (self.context(), tokio::sync::watch::channel(false).1);
        let staging = StageOptions { waivers: self.waivers.clone(), ..StageOptions::default() };
        let change = change::stage(&context, NAME, request, &staging).await?;
        let report = change.report();
        change
            .run(&Controls {
                parallelism: Some(self.parallelism),
                retries: 2,
                observer,
                halt,
                controller: None,
            })
            .await?;
        Ok(report)
    }

    fn machines(&self, role: &str) -> Vec<String> {
        let names =
            self.cloud.state().machines.iter().map(|it| it.name.clone()).collect::<Vec<_>>();
        names.into_iter().filter(|name| name.starts_with(role)).collect()
    }

    /// Returns the differences between the cloud and the committed target, such as duplicate or
    /// orphaned resources.
    async fn discrepancies(&self) -> Vec<String> {
        let environment = match self.context().environment(NAME).await {
            Err(Error::NotFound { .. }) => None,
            environment => Some(environment.unwrap()),
        };
        let state = self.cloud.state();
        let mut found = [&state.dangling[..], &state.refused].concat();
        let mut expect = |what: &str, holds: bool| found.extend((!holds).then(|| what.into()));
        let Some(environment) = environment else {
            expect("an orphan", state.machines.is_empty() && state.networks.is_empty());
            return found;
        };
        let (model, target) = (&environment.model, &environment.committed.as_ref().unwrap().target);
        expect("an unfinished change", environment.active.is_none());
        expect(
            "other networks",
            state.networks == BTreeSet::from_iter(target.networks.values().copied()),
        );
        expect("a duplicate or an orphan", state.machines.len() == target.instances.len());
        for placement in &target.instances {
            let machine = state
                .machines
                .iter()
                .find(|it| it.name == placement.name)
                .cloned()
                .unwrap_or_default();
            let data = emit::instance_data(model, NAME, &model.instances[&placement.id]).unwrap();
            let members = |data: &serde_json::Value| {
                let lists = data["imports"].as_object().unwrap().values();
                lists.flat_map(|list| list.as_object().unwrap().keys().cloned()).collect::<Vec<_>>()
            };
            expect("other data", machine.using.as_ref().map(members) == Some(members(&data)));
            expect("another public address", machine.public == placement.public_address);
            let firewall = target.firewalls.get(&placement.role).cloned().unwrap_or_default();
            expect("another firewall", machine.firewall == firewall);
        }
        found
    }
}
