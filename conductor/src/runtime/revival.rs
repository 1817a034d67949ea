//! Starts the services of `local` sites again after this machine has rebooted. Other sites do that
//! by themselves, but a `local` site installs nothing that runs at boot.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use ancor_compiler::system::Instance;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use procfs::process::Process;
use procfs::sys::kernel::random::boot_id;
use tokio::time::{sleep, timeout};

use super::configurer::Lifecycle;
use super::sites::connect_if_present;
use crate::Result;
use crate::state::{Context, Redactor, Verdict, snapshot};

const MAX_CONCURRENT: usize = 32;
/// How long the command waits for the services, so that it does not find them all starting.
const START_TIME: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns how many instances were started. Failures are left for `status` to report, so that they
/// block no command. If nothing is down, this reads only a few small files for each instance.
pub async fn revive_local_instances(context: &Context) -> usize {
    let mut revived = 0;
    for (environment, folder) in ancor_sites::local_environments(&context.home) {
        let folders = fs::read_dir(folder).into_iter().flatten().flatten();
        let down = folders.filter(|it| is_down(&it.path()));
        let down: BTreeSet<_> = down.filter_map(|it| it.file_name().into_string().ok()).collect();
        if !down.is_empty() {
            revived += revive(context, &environment, &down).await.unwrap_or(0);
        }
    }
    revived
}

/// The agent's `state.sh` describes these files.
fn is_down(root: &Path) -> bool {
    let has_died = |file| {
        fs::read_to_string(root.join(file))
            .is_ok_and(|it| !it.trim().is_empty() && is_alive(&it) != Some(true))
    };
    root.join("serving").exists() && (has_died("logger") || has_died("keeper"))
}

fn is_alive(record: &str) -> Option<bool> {
    let [pid, started, boot] = record.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let stat = Process::new(pid.parse().ok()?).ok()?.stat().ok()?;
    Some(stat.state != 'Z' && stat.starttime.to_string() == started && boot_id().ok()? == boot)
}

async fn revive(context: &Context, name: &str, down: &BTreeSet<String>) -> Result<usize> {
    let snapshot = snapshot::load(context, name).await?;
    let (environment, model) = (&snapshot.environment, &snapshot.environment.model);
    let is_due = |it: &&Instance| it.is_in_service() && down.contains(&it.placement.name);
    let due: Vec<_> = model.instances.values().filter(is_due).collect();
    let mut lifecycles = Vec::new();
    for site in due.iter().map(|it| &it.placement.site).collect::<BTreeSet<_>>() {
        let provider = connect_if_present(context, environment, site).await?;
        provider.respawn().await;
        let here = due.iter().filter(|it| it.placement.site == *site);
        lifecycles.extend(here.map(|it| Lifecycle::new(&*provider, model, it)));
    }
    for batch in lifecycles.chunks(MAX_CONCURRENT) {
        join_all(batch.iter().map(Lifecycle::revive)).await;
    }
    let ready = stream::iter(&lifecycles).for_each_concurrent(MAX_CONCURRENT, async |it| {
        while it.check(START_TIME, false, &Redactor::Everything).await.verdict == Verdict::Failing {
            sleep(POLL_INTERVAL).await;
        }
    });
    let _ = timeout(START_TIME, ready).await;
    Ok(lifecycles.len())
}
