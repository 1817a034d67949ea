//! An in-memory provider and store that count their side effects and can simulate a crash at any
//! effect.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::SiteFacts;
use ancor_compiler::name::VolumeId;
use ancor_compiler::system::Firewall;
use ancor_compiler::target::{Placement, Target};
use ancor_sites::connector::Connector;
use ancor_sites::layout::{self, Drift, Layout, SiteFirewall};
use ancor_sites::provider::{Owner, Progress, Provider};
use ancor_sites::settings::Site;
use ancor_sites::transport::{Command, Streams, Transport};
use ancor_sites::{Error, Result};
use ancor_store::{Lease, Record, Store, VersionStamps, Write};
use async_trait::async_trait;
use ipnet::Ipv4Net;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use crate::credentials;

#[derive(Clone, Default)]
pub struct Cloud {
    state: Arc<Mutex<State>>,
    pub crash: Arc<Notify>,
    leases: Arc<Mutex<BTreeMap<String, Weak<()>>>>,
}

#[derive(Clone, Default)]
pub struct State {
    pub networks: BTreeSet<Ipv4Net>,
    pub machines: Vec<Machine>,
    records: BTreeMap<(String, String, String), Vec<u8>>,
    stamp: i64,
    /// Counts the possible crash points. Each effect has two: just before the effect and just
    /// after.
    pub moments: usize,
    pub crash_at: Option<usize>,
    /// Each entry makes one call fail. An entry is a verb and a prefix of an instance's name.
    pub faults: Vec<(&'static str, &'static str)>,
    /// Plants a defect: creating a resource that already exists creates a duplicate.
    pub forgets_to_adopt: bool,
    /// Records each time that a running service listed a member that was not running.
    pub dangling: Vec<String>,
    /// Records each time that a running service had a credential that a member would refuse.
    pub refused: Vec<String>,
    /// Records each time that an importer was given a new member that had not passed a ready check.
    pub premature: Vec<String>,
    /// Counts the calls that change or await a machine. The call whose number is `fail_at` fails.
    pub calls: usize,
    pub fail_at: Option<usize>,
    /// Like `faults`, but matching calls keep failing until the entry is removed.
    pub lasting_faults: Vec<(&'static str, &'static str)>,
    /// Matching calls block until the entry is removed. The verb `prepare` stands for building an
    /// image.
    pub delays: Vec<(&'static str, &'static str)>,
    /// How many calls `delays` has blocked.
    pub delayed: usize,
    /// The duration of each call that changes or awaits a machine.
    pub latency: Duration,
    /// Makes every health check pass, which in effect turns off the refresh and the gates.
    pub checks_always_pass: bool,
    /// The name of the checked machine, for each health check so far.
    pub checked: Vec<String>,
    /// The verb and the machine's name, for each agent call so far other than a health check.
    pub calls_made: Vec<(String, String)>,
    /// A service whose `motto` contains this text passes one ready check, and exits at the next.
    pub poison: Option<&'static str>,
    pub drift: Vec<Drift>,
    /// The names of the sites that do not answer.
    pub unreachable: Vec<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Death {
    /// The service's process exits, but a restart brings it back.
    Exits,
    /// The process exits, and exits again after every restart.
    ExitsForGood,
    /// The process keeps running, but never passes a health check again.
    Hangs,
    /// The whole machine disappears.
    Vanishes,
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub name: String,
    uploaded: Value,
    configured: Value,
    /// The data that the machine's service is using while it runs.
    pub using: Option<Value>,
    pub firewall: Firewall,
    pub public: Option<Ipv4Addr>,
    /// Whether the machine has passed a ready check since it last started or became unhealthy.
    is_proved: bool,
    /// While the machine is unhealthy, the agent verb that makes it healthy again.
    cure: Option<&'static str>,
    cannot_start: bool,
    is_demoted: bool,
    /// The replication position that the machine's `position` hook prints.
    pub position: u64,
}

impl Cloud {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn copy(&self) -> Self {
        Self { state: Arc::new(Mutex::new(self.state().clone())), ..Self::default() }
    }

    async fn effect<T>(&self, effect: impl FnOnce(&mut State) -> T) -> T {
        self.moment().await;
        let outcome = effect(&mut self.state());
        self.state().look_for_dangling();
        self.moment().await;
        outcome
    }

    /// Passes one crash point. Once the simulated crash has happened, no call returns.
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

    async fn delay(&self, verb: &str, name: &str) {
        let is_delayed =
            || self.state().delays.iter().any(|it| it.0 == verb && name.starts_with(it.1));
        let (waits, latency) = (is_delayed(), self.state().latency);
        if verb != "exec" && !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        self.state().delayed += usize::from(waits);
        while is_delayed() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn on<T>(
        &self,
        verb: &str,
        name: &str,
        effect: impl FnOnce(&mut Machine) -> T,
    ) -> Result<T> {
        self.delay(verb, name).await;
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
    pub fn kill(&mut self, name: &str) {
        let machine = self.machine(name);
        (machine.using, machine.is_proved) = (None, false);
    }

    pub fn die(&mut self, name: &str, death: Death) {
        match death {
            Death::Exits => self.kill(name),
            Death::ExitsForGood => {
                self.kill(name);
                self.machine(name).cannot_start = true;
            }
            Death::Hangs => self.sicken(name, Some("nothing")),
            Death::Vanishes => self.machines.retain(|it| it.name != name),
        }
    }

    pub fn machine(&mut self, name: &str) -> &mut Machine {
        self.machines.iter_mut().find(|it| it.name == name).unwrap()
    }

    /// Returns the names of the machines that can serve requests now.
    pub fn serving(&self) -> BTreeSet<String> {
        let ready = self.machines.iter().filter(|it| it.is_proved && !it.is_demoted);
        ready.map(|it| it.name.clone()).filter(|it| self.works(it)).collect()
    }

    pub fn sicken(&mut self, name: &str, cure: Option<&'static str>) {
        let machine = self.machine(name);
        (machine.cure, machine.is_proved) = (cure, false);
    }

    /// The members that a role's first machine is using.
    pub fn members_of(&self, role: &str) -> Vec<String> {
        let machine = self.machines.iter().find(|it| it.name.starts_with(role)).unwrap();
        machine.using.iter().flat_map(members).collect()
    }

    /// Whether the machine is running and healthy, and each of its imports lists a member that
    /// works too. Imports of `cache` and of the machine's own role are ignored. A demoted master
    /// counts as working only for a replica.
    pub fn works(&self, name: &str) -> bool {
        let find = |name: &str| self.machines.iter().find(|it| it.name == name);
        let machine = find(name).filter(|it| it.cure.is_none());
        machine.and_then(|it| it.using.as_ref()).is_some_and(|data| {
            let role = data["ancor"]["role"].as_str().unwrap();
            let is_of_use = |name: &String| {
                self.works(name) && (role.ends_with("replica") || !find(name).unwrap().is_demoted)
            };
            let lists = data["imports"].as_object().unwrap().iter();
            let mut lists = lists.filter(|it| it.0 != "cache" && it.0 != role).map(|it| it.1);
            lists.all(|list| list.as_object().unwrap().keys().any(is_of_use))
        })
    }

    fn fault(&mut self, verb: &str, name: &str) -> Result<()> {
        self.calls += usize::from(verb != "exec");
        let is_lasting =
            self.lasting_faults.iter().any(|it| it.0 == verb && name.starts_with(it.1));
        if is_lasting || self.fail_at.take_if(|it| *it == self.calls).is_some() {
            return Err(Error::Site(format!("planted in {verb}").into()));
        }
        let planted = self.faults.iter().position(|it| it.0 == verb && name.starts_with(it.1));
        planted.map_or(Ok(()), |nth| {
            Err(Error::Site(format!("planted in {}", self.faults.remove(nth).0).into()))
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
        self.refused.extend(credentials::refusals(&self.machines));
    }
}

fn members(data: &Value) -> Vec<String> {
    let lists = data["imports"].as_object().into_iter().flat_map(|it| it.values());
    lists.flat_map(|list| list.as_object().unwrap().keys().cloned()).collect()
}

#[async_trait]
impl Connector for Cloud {
    async fn connect(&self, site: &Site, _: Owner<'_>) -> Result<Arc<dyn Provider>> {
        if self.state().unreachable.contains(&site.name.as_str()) {
            return Err(Error::Site(format!("`{}` does not answer", site.name).into()));
        }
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

    async fn drift(&self, _: &Layout) -> Result<Vec<Drift>> {
        Ok(self.state().drift.clone())
    }

    async fn prepare(&self, _: &Target, _: &[&Placement], _: Progress<'_>) -> Result<()> {
        self.delay("prepare", "").await;
        Ok(())
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        self.effect(|state| state.networks.insert(cidr)).await;
        Ok(())
    }

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()> {
        self.effect(|state| state.networks.remove(&cidr)).await;
        Ok(())
    }

    /// A failed call still leaves the machine behind, as can happen on a real cloud.
    async fn create_instance(&self, machine: &layout::Machine) -> Result<()> {
        let (placement, firewall) = (&machine.placement, &machine.site_firewall.firewall);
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

    async fn remove_volume(&self, _: &VolumeId, _: Option<Ipv4Addr>) -> Result<()> {
        Ok(())
    }

    async fn set_firewall(
        &self,
        members: &[Placement],
        site_firewalls: &[SiteFirewall],
    ) -> Result<()> {
        let firewall = SiteFirewall::union(site_firewalls);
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

    async fn unexpose(&self, placement: &Placement, _: Ipv4Addr) -> Result<()> {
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

    /// Simulates the agent script. A health check uses its verb `exec`.
    async fn run(&self, command: &Command, streams: Streams<'_>) -> Result<i32> {
        const FAILED: i32 = 11;
        const NOT_RUNNING: i32 = 13;
        if command.arguments[2].contains("openssl genpkey") {
            self.0.on("key", &self.1, |_| ()).await?;
            streams.output.write_all(credentials::PUBLIC_KEY.as_bytes()).await.unwrap();
            return Ok(0);
        }
        let verb = match (command.arguments[2].as_str(), command.hook) {
            ("exec", _) | (_, None) => command.arguments[2].as_str(),
            (_, Some(hook)) => hook,
        };
        let (works, poison) = {
            let state = &mut *self.0.state();
            match verb {
                "exec" if state.checks_always_pass => return Ok(0),
                "exec" => state.checked.push(self.1.clone()),
                _ => state.calls_made.push((verb.into(), self.1.clone())),
            }
            (verb == "exec" && state.works(&self.1), state.poison)
        };
        let mut printed = String::new();
        let perform = |machine: &mut Machine| {
            machine.cure.take_if(|cure| *cure == verb);
            let is_poisoned =
                |data: &mut Value| poison.is_some_and(|it| data["motto"].to_string().contains(it));
            if matches!(verb, "ready" | "exec") && machine.is_proved {
                machine.using.take_if(is_poisoned);
            }
            machine.is_proved &= verb != "stop" && machine.using.is_some();
            match (verb, &machine.using) {
                ("configure", _) => machine.configured = machine.uploaded.clone(),
                ("start", None) if machine.cannot_start => {}
                ("start", None) | ("reload", Some(_)) => {
                    machine.using = Some(machine.configured.clone())
                }
                ("stop", _) => machine.using = None,
                ("ready" | "reload" | "drain" | "exec", None) => return Ok(NOT_RUNNING),
                ("position" | "demote" | "promote", None) => return Ok(FAILED),
                ("exec", _) if !works => return Ok(FAILED),
                ("ready", _) if machine.cure.is_some() => {
                    return Err(Error::Site("it is ill".into()));
                }
                ("ready", _) => machine.is_proved = true,
                ("position", _) => printed = machine.position.to_string(),
                ("demote" | "promote", _) => machine.is_demoted = verb == "demote",
                _ => {}
            }
            Ok(0)
        };
        let status = self.0.on(verb, &self.1, perform).await??;
        streams.output.write_all(printed.as_bytes()).await.unwrap();
        Ok(status)
    }

    async fn upload(&self, files: &Bundle) -> Result<()> {
        let data = files.iter().find(|(path, _)| path.ends_with("/data.json"));
        let data = data.map(|(_, file)| serde_json::from_slice(&file.bytes).unwrap());
        let data = data.map(|it| credentials::with_certificates(it, files));
        {
            let state = &mut *self.0.state();
            let own = state.machines.iter().filter(|it| it.name == self.1);
            let known: Vec<_> = own.flat_map(|it| members(&it.uploaded)).collect();
            let is_unproved =
                |name: &String| !state.machines.iter().any(|it| it.name == *name && it.is_proved);
            let new = data.iter().flat_map(members).filter(|it| !known.contains(it));
            let premature: Vec<_> = new.filter(is_unproved).collect();
            state.premature.extend(premature);
        }
        self.0
            .on("upload", &self.1, |machine| data.into_iter().for_each(|it| machine.uploaded = it))
            .await
    }
}

#[async_trait]
impl Store for Cloud {
    fn describe(&self) -> String {
        "memory".into()
    }

    async fn stamps(&self) -> ancor_store::Result<VersionStamps> {
        let state = self.state();
        Ok(VersionStamps::new(
            state.records.keys().map(|key| (key.0.clone(), state.stamp)).collect(),
        ))
    }

    async fn read(&self, environment: &str, kinds: &[&str]) -> ancor_store::Result<Vec<Record>> {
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

    async fn get(
        &self,
        environment: &str,
        kind: &str,
        key: &str,
    ) -> ancor_store::Result<Option<Vec<u8>>> {
        Ok(self.state().records.get(&(environment.into(), kind.into(), key.into())).cloned())
    }

    async fn keys(&self, environment: &str, kind: &str) -> ancor_store::Result<Vec<String>> {
        Ok(self.read(environment, &[kind]).await?.into_iter().map(|record| record.key).collect())
    }

    async fn kinds(&self, space: &str) -> ancor_store::Result<Vec<String>> {
        let state = self.state();
        let kinds = state.records.keys().filter(|key| key.0 == space).map(|key| key.1.clone());
        Ok(Vec::from_iter(std::collections::BTreeSet::from_iter(kinds)))
    }

    async fn lease(&self, environment: &str) -> ancor_store::Result<Lease> {
        if self.is_leased(environment).await? {
            return Err(ancor_store::Error::Locked {
                space: environment.into(),
                holder: "a test".into(),
            });
        }
        let guard = Arc::new(());
        self.leases.lock().unwrap().insert(environment.into(), Arc::downgrade(&guard));
        let (space, guard) = (environment.into(), Box::new(guard));
        Ok(Lease { space, token: 0, deadline: Default::default(), guard })
    }

    async fn is_leased(&self, environment: &str) -> ancor_store::Result<bool> {
        Ok(self.leases.lock().unwrap().get(environment).is_some_and(|it| it.strong_count() > 0))
    }

    async fn write(&self, lease: &Lease, batch: Vec<Write>) -> ancor_store::Result<()> {
        self.write_unleased(&lease.space, batch).await
    }

    async fn write_unleased(&self, space: &str, batch: Vec<Write>) -> ancor_store::Result<()> {
        let name = &space.to_owned();
        self.effect(|State { records, stamp, .. }| {
            *stamp += 1;
            for write in batch {
                match write {
                    Write::Put(Record { kind, key, value }) => {
                        drop(records.insert((name.clone(), kind, key), value))
                    }
                    Write::Delete { kind, key } => {
                        drop(records.remove(&(name.clone(), kind.into(), key)))
                    }
                    Write::DeleteKind(kind) => {
                        records.retain(|key, _| (&key.0, key.1.as_str()) != (name, kind))
                    }
                    Write::DeleteAll => records.retain(|key, _| key.0 != *name),
                }
            }
        })
        .await;
        Ok(())
    }
}
