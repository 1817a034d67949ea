//! `placement HOSTS` places ten instances for each of that many shared hosts, for `benches/run`. It
//! prints the seconds that placing took, and the seconds that planning and verifying then took.

use std::net::Ipv4Addr;
use std::time::Instant;

use ancor_compiler::arml::{self, Values};
use ancor_compiler::diagnostic::Source;
use ancor_compiler::lower::{Baseline, Intent, MachineSource, PoolHost, Seed, SiteFacts, lower};
use ancor_compiler::planner;
use ancor_compiler::requirement::{Needs, Size};
use ancor_compiler::resolve::{ResolveContext, Sources, resolve};
use ancor_compiler::verify::verify;

/// The allocator of the `ancor` binary.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROLES: u32 = 100;

/// The roles need 78% of the memory. A tenth of them need a label, and a tenth have a fixed port.
fn spec(hosts: u32) -> String {
    let role = |nth: u32| {
        let labels = if nth % 10 == 1 { "disk: ssd" } else { "" };
        let number =
            if nth % 10 == 2 { format!(", number: {}", 8000 + nth / 20) } else { String::new() };
        let (count, cpu, memory) = (hosts * 10 / ROLES, 1 + nth % 2, 1 + nth % 4);
        format!(
            "  r{nth}: {{ min: {count}, placement: {{ labels: {{ {labels} }} }},
                exports: {{ x: {{ type: single_port, protocol: tcp{number} }} }},
                implementations: {{ it: {{ run: x, needs: {{ cpu: {cpu}, memory: {memory}GiB }} }} }} }}\n"
        )
    };
    format!("roles:\n{}", String::from_iter((0..ROLES).map(role)))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Some(hosts) = std::env::args().nth(1).and_then(|it| it.parse().ok()) else {
        eprintln!("benches/run calls this; run that");
        return Ok(());
    };
    let checked = arml::check(&Source::new("spec.yaml", spec(hosts)), &Values::default());
    let resolved = resolve(
        &checked.spec.ok_or("the spec has errors")?,
        &Sources::default(),
        &ResolveContext::stateless(),
    );
    let blueprint = resolved.map_err(|_| "the spec does not resolve")?.blueprint;
    let host = |nth: u32| {
        let has = Needs {
            cpu: Some(24),
            memory: Some(Size((24 + u64::from(nth % 3) * 8) << 30)),
            disk: None,
        };
        let mut host = PoolHost::new(Ipv4Addr::from(0x0a00_0001 + nth), has);
        host.labels.extend((nth % 4 == 1).then(|| ("disk".into(), "ssd".into())));
        host
    };
    let machine_source = MachineSource::Pool {
        is_shared: true,
        hosts: (0..hosts).map(host).collect(),
        left_out: String::new(),
    };
    let facts = SiteFacts {
        is_existing: true,
        machine_source,
        ..SiteFacts::new(Default::default(), 0, "pool".into())
    };
    let (model, observed, sites) =
        (&Default::default(), &Default::default(), [("default".into(), facts)].into());
    let baseline = Baseline {
        model,
        observed,
        previous: None,
        committed: None,
        seed: &Seed("bench".into()),
        revision: 0,
    };

    let began = Instant::now();
    let target = lower(&blueprint, baseline, &sites, &Intent::Apply)?;
    let placing = began.elapsed();
    verify(model, &target, &planner::plan(model, &target, &Default::default())?)?;
    println!("{} {}", placing.as_secs_f64(), (began.elapsed() - placing).as_secs_f64());
    Ok(())
}
