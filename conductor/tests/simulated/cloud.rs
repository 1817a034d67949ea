//! A provider and a store that live in memory, count their effects, and can stop at any of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard};

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::SiteFacts;
use ancor_compiler::system::Firewall;
use ancor_compiler::target::Placement;
use ancor_conductor::config::Site;
use ancor_conductor::provider::{Connector, Owner, Provider};
use ancor_conductor::store::{Lease, Record, Store, Write};
use ancor_conductor::transport::{Command, Streams, Transport};
use ancor_conductor::{Error, Result};
use async_trait::async_trait;
use ipnet::Ipv4Net;
use serde_json::Value;
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub struct Cloud {
    state: Arc<Mutex<State>>,
    pub crash: Arc<Notify>,
}

#[derive(Clone, Default)]
pub struct State {
    pub networks: BTreeSet<Ipv4Net>,
    pub machines: Vec<Machine>,
    records: BTreeMap<(String, String, String), Vec<u8>>,
    /// Each effect has two moments: just before it, and just after.
    pub moments: usize,
    pub crash_at: Option<usize>,
    /// Each of these makes one call fail: a verb, and the start of an instance's name.
    pub faults: Vec<(&'static str, &'static str)>,
    /// A planted defect: creating what exists makes another.
    pub forgets_to_adopt: bool,
    /// Each time that a running service has named one that was not running.
    pub dangling: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub name: String,
    uploaded: Value,
    configured: Value,
    /// What its service is using, while that runs.
    pub using: Option<Value>,
    pub firewall: Firewall,
    pub public: Option<Ipv4Addr>,
}

impl Cloud {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn copy(&self) -> Self {
        Self { state: Arc::new(Mutex::new(self.state().clone())), crash: Arc::default() }
    }

    async fn effect<T>(&self, effect: impl FnOnce(&mut State) -> T) -> T {
        self.moment().await;
        let outcome = effect(&mut self.state());
        self.state().look_for_dangling();
        self.moment().await;
        outcome
    }

    /// From the crash on, nothing returns.
    async fn moment(&self) {
        tokio::task::yield_now().await;
        self.state().moments += 1;
        let has_crashed = {
            let state = self.state();
            state.crash_at.is_some_and(|it| state.moments > it)
        };
        if has_crashed {
            self.crash.notify_one();
            std::future::pending::<()>().await;
        }
    }

    async fn on<T>(
        &self,
        verb: &str,
        name: &str,
        effect: impl FnOnce(&mut Machine) -> T,
    ) -> Result<T> {
        self.effect(|state| {
            state.fault(verb, name)?;
            state
                .machines
                .iter_mut()
                .find(|it| it.name == name)
                .map(effect)
                .ok_or(Error::Gone(name.into()))
        })
        .await
    }
}

impl State {
    fn fault(&mut self, verb: &str, name: &str) -> Result<()> {
        let planted = self.faults.iter().position(|it| it.0 == verb && name.starts_with(it.1));
        planted.map_or(Ok(()), |nth| {
            Err(Error::Site(format!("planted in {}", self.faults.remove(nth).0)))
        })
    }

    fn look_for_dangling(&mut self) {
        let runs =
            |name: &&String| self.machines.iter().any(|it| it.name == **name && it.using.is_some());
        for machine in &self.machines {
            let lists =
                machine.using.iter().flat_map(|data| data["imports"].as_object().unwrap().values());
            let down =
                lists.flat_map(|list| list.as_object().unwrap().keys()).filter(|it| !runs(it));
            self.dangling.extend(down.map(|member| format!("{} names {member}", machine.name)));
        }
    }
}

#[async_trait]
impl Connector for Cloud {
    async fn connect(&self, _: &Site, _: Owner<'_>) -> Result<Arc<dyn Provider>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Provider for Cloud {
    async fn describe(&self) -> Result<String> {
        Ok("simulated".into())
    }

    async fn facts(&self) -> Result<SiteFacts> {
        let facts = SiteFacts::stateless([&"any".into()]).into_values().next().unwrap();
        Ok(SiteFacts { network_bits: 10, shares_network: false, ..facts })
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        self.effect(|state| state.networks.insert(cidr)).await;
        Ok(())
    }

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()> {
        self.effect(|state| state.networks.remove(&cidr)).await;
        Ok(())
    }

    /// A failure leaves the machine behind, as a real one can.
    async fn create_instance(&self, placement: &Placement, firewall: &Firewall) -> Result<()> {
        let name = placement.name.clone();
        self.effect(|state| {
            assert!(state.networks.iter().any(|it| it.contains(&placement.address)));
            if state.forgets_to_adopt || state.machines.iter().all(|it| it.name != name) {
                state.machines.push(Machine { name, ..Machine::default() });
            }
        })
        .await;
        self.on("create", &placement.name, |machine| machine.firewall = firewall.clone()).await
    }

    async fn destroy_instance(&self, placement: &Placement) -> Result<()> {
        self.effect(|state| state.machines.retain(|it| it.name != placement.name)).await;
        Ok(())
    }

    async fn set_firewall(&self, members: &[Placement], firewall: &Firewall) -> Result<()> {
        for member in members {
            match self
                .on("firewall", &member.name, |machine| machine.firewall = firewall.clone())
                .await
            {
                Err(Error::Gone(_)) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn expose(&self, placement: &Placement, address: Ipv4Addr) -> Result<()> {
        self.on("expose", &placement.name, |machine| machine.public = Some(address)).await
    }

    async fn conceal(&self, placement: &Placement, _: Ipv4Addr) -> Result<()> {
        self.on("conceal", &placement.name, |machine| machine.public = None).await
    }

    fn transport(&self, placement: &Placement) -> Box<dyn Transport> {
        Box::new(Console(self.clone(), placement.name.clone()))
    }
}

struct Console(Cloud, String);

#[async_trait]
impl Transport for Console {
    fn root(&self) -> &str {
        "/ancor"
    }

    /// Stands in for the agent, whose third argument is the verb.
    async fn run(&self, command: &Command, _: Streams<'_>) -> Result<i32> {
        const NOT_RUNNING: i32 = 13;
        let verb = command.arguments[2].as_str();
        let perform = |machine: &mut Machine| {
            match (verb, &machine.using) {
                ("configure", _) => machine.configured = machine.uploaded.clone(),
                ("start", None) | ("reload", Some(_)) => {
                    machine.using = Some(machine.configured.clone())
                }
                ("stop", _) => machine.using = None,
                ("ready" | "reload" | "drain", None) => return NOT_RUNNING,
                _ => {}
            }
            0
        };
        self.0.on(verb, &self.1, perform).await
    }

    async fn upload(&self, files: &Bundle) -> Result<()> {
        let data = files.iter().find(|(path, _)| path.ends_with("/data.json"));
        let data = data.map(|(_, file)| serde_json::from_slice(&file.bytes).unwrap());
        self.0
            .on("upload", &self.1, |machine| data.into_iter().for_each(|it| machine.uploaded = it))
            .await
    }
}

#[async_trait]
impl Store for Cloud {
    async fn environments(&self) -> Result<Vec<String>> {
        let names: BTreeSet<_> = self.state().records.keys().map(|key| key.0.clone()).collect();
        Ok(names.into_iter().collect())
    }

    async fn read(&self, environment: &str, kinds: &[&str]) -> Result<Vec<Record>> {
        let state = self.state();
        let found = state
            .records
            .iter()
            .filter(|(key, _)| key.0 == environment && kinds.contains(&key.1.as_str()));
        Ok(found
            .map(|(key, value)| Record {
                kind: key.1.clone(),
                key: key.2.clone(),
                value: value.clone(),
            })
            .collect())
    }

    async fn get(&self, environment: &str, kind: &str, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.state().records.get(&(environment.into(), kind.into(), key.into())).cloned())
    }

    async fn keys(&self, environment: &str, kind: &str) -> Result<Vec<String>> {
        Ok(self.read(environment, &[kind]).await?.into_iter().map(|record| record.key).collect())
    }

    async fn lease(&self, environment: &str) -> Result<Lease> {
        Ok(Lease { environment: environment.into(), token: 0, guard: Box::new(()) })
    }

    async fn is_leased(&self, _: &str) -> Result<bool> {
        Ok(false)
    }

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> Result<()> {
        let name = &lease.environment;
        self.effect(|State { records, .. }| {
            for write in batch {
                match write {
                    Write::Put { kind, key, value } => {
                        drop(records.insert((name.clone(), kind.into(), key), value))
                    }
                    Write::Delete { kind, key } => {
                        drop(records.remove(&(name.clone(), kind.into(), key)))
                    }
                    Write::DeleteKind(kind) => {
                        records.retain(|key, _| (&key.0, key.1.as_str()) != (name, kind))
                    }
                    Write::DeleteEnvironment => records.retain(|key, _| key.0 != *name),
                }
            }
        })
        .await;
        Ok(())
    }
}
