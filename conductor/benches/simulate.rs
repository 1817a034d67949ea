//! `simulate HOME commit|remove` runs a change on instances that take no time, for `benches/run`.
//! `simulate HOME plan|plan-no-refresh SPEC` plans a spec for instances whose checks take 100 ms.
//!
//! The store, its synced journal, the executor and the configurers are the real ones. So is the site's
//! network, so that `ancor` itself can go on with the environment.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ancor_compiler::bundle::Bundle;
use ancor_compiler::lower::SiteFacts;
use ancor_compiler::name::VolumeId;
use ancor_compiler::target::Placement;
use ancor_conductor::change::{self, Edit, Request, StageOptions};
use ancor_conductor::config::Config;
use ancor_conductor::executor::Controls;
use ancor_conductor::source::{Library, SpecFile};
use ancor_conductor::state::Context;
use ancor_sites::Result;
use ancor_sites::connector::{ConfiguredProviders, Connector};
use ancor_sites::layout::{Drift, Layout, Machine, SiteFirewall};
use ancor_sites::provider::{Owner, Provider};
use ancor_sites::settings::Site;
use ancor_sites::transport::{Command, Streams, Transport};
use ancor_store::SqliteStore;
use async_trait::async_trait;
use ipnet::Ipv4Net;

/// How long a check takes while a spec is planned.
const CHECK_TIME: Duration = Duration::from_millis(100);

static CHECKS: AtomicUsize = AtomicUsize::new(0);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ancor_conductor::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let mut staging = StageOptions::default();
    let spec;
    let (home, request) = match &arguments[..] {
        [home, verb] if verb == "commit" => (PathBuf::from(home), Request::Commit),
        [home, verb] if verb == "remove" => (PathBuf::from(home), Request::RemoveEnvironment),
        [home, verb, path] if verb.starts_with("plan") => {
            spec = SpecFile::read(path.as_ref())?;
            (staging.dry_run, staging.no_refresh) = (true, verb == "plan-no-refresh");
            (PathBuf::from(home), Request::Spec(Edit::of(&spec)))
        }
        _ => {
            eprintln!("benches/run calls this; run that");
            return Ok(());
        }
    };
    let (config, store) = (Config::find(&home, None)?, Box::new(SqliteStore::open(&home)?));
    let check_time = if staging.dry_run { CHECK_TIME } else { Duration::ZERO };
    let simulation = Box::new(Simulation { check_time });
    let context = Context::new(home, config, Library::default(), store, simulation);
    let change = change::stage(&context, "production", request, &staging).await?;
    if staging.dry_run {
        println!("{} checks", CHECKS.load(Ordering::Relaxed));
        return Ok(());
    }
    let halt = tokio::sync::watch::channel(false).1;
    let observer = &|_: ancor_conductor::event::Event| {};
    change.run(&Controls { parallelism: None, retries: 0, observer, halt, controller: None }).await
}

#[derive(Clone, Copy)]
struct Simulation {
    check_time: Duration,
}

#[async_trait]
impl Connector for Simulation {
    async fn connect(&self, site: &Site, owner: Owner<'_>) -> Result<Arc<dyn Provider>> {
        Ok(Arc::new(OnlyNetwork(ConfiguredProviders::default().connect(site, owner).await?, *self)))
    }
}

struct OnlyNetwork(Arc<dyn Provider>, Simulation);

#[async_trait]
impl Provider for OnlyNetwork {
    async fn describe(&self) -> Result<String> {
        Ok(self.0.describe().await?)
    }

    async fn facts(&self) -> Result<SiteFacts> {
        Ok(self.0.facts().await?)
    }

    async fn drift(&self, _: &Layout) -> Result<Vec<Drift>> {
        Ok(Vec::new())
    }

    async fn create_network(&self, cidr: Ipv4Net) -> Result<()> {
        Ok(self.0.create_network(cidr).await?)
    }

    async fn remove_network(&self, cidr: Ipv4Net) -> Result<()> {
        Ok(self.0.remove_network(cidr).await?)
    }

    async fn create_instance(&self, _: &Machine) -> Result<()> {
        Ok(())
    }

    async fn destroy_instance(&self, _: &Placement) -> Result<()> {
        Ok(())
    }

    async fn remove_volume(&self, _: &VolumeId, _: Option<Ipv4Addr>) -> Result<()> {
        Ok(())
    }

    async fn set_firewall(&self, _: &[Placement], _: &[SiteFirewall]) -> Result<()> {
        Ok(())
    }

    async fn expose(&self, _: &Placement, _: Ipv4Addr) -> Result<()> {
        Ok(())
    }

    async fn unexpose(&self, _: &Placement, _: Ipv4Addr) -> Result<()> {
        Ok(())
    }

    fn transport(&self, _: &Placement) -> Box<dyn Transport> {
        Box::new(self.1)
    }
}

#[async_trait]
impl Transport for Simulation {
    fn root(&self) -> &str {
        "/ancor"
    }

    async fn run(&self, command: &Command, _: Streams<'_>) -> Result<i32> {
        // A check is the agent's verb `exec`.
        if !self.check_time.is_zero() && command.arguments[2] == "exec" {
            CHECKS.fetch_add(1, Ordering::Relaxed);
            tokio::time::sleep(self.check_time).await;
        }
        Ok(0)
    }

    async fn upload(&self, _: &Bundle) -> Result<()> {
        Ok(())
    }
}
