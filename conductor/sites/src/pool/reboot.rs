//! Reboots a host, and waits until it is back.

use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Pool, PoolError};
use crate::error::{Error, Result};
use crate::provider::Progress;

/// A server can spend minutes on its self-test.
const BOOT_TIME: Duration = Duration::from_secs(900);
/// A connection to a host that has gone down can hang for much longer than this.
const PROBE_TIME: Duration = Duration::from_secs(20);

/// A boot empties /run, so the file there tells this boot from the next.
const REBOOT: &str = r#"command -v systemctl >/dev/null && line='systemctl reboot' || line=reboot
: >/run/ancor-before-reboot && setsid -f sh -c "sleep 1; $line" </dev/null >/dev/null 2>&1"#;
const HAS_BOOTED: &str = r#"[ ! -e /run/ancor-before-reboot ] || exit 1
[ -d /run/systemd/system ] || exit 0
case $(systemctl is-system-running) in running | degraded) ;; *) exit 1 ;; esac"#;

impl Pool {
    pub(super) async fn reboot_host(
        &self,
        address: Ipv4Addr,
        command: Option<&str>,
        progress: Progress<'_>,
    ) -> Result<()> {
        let host = self.connect(address, None).await?;
        if let Some(command) = command {
            let script = r#"sh -c "$1" </dev/null 2>&1"#;
            let output = host.run_script("run the command", script, &[command], &[]).await?;
            output.lines().for_each(|line| progress(&format!("{address}: {line}")));
        }
        host.run_script("reboot the host", REBOOT, &[], &[]).await?;
        // The host must show the same key afterwards.
        let (key, began) = (host.host_key.clone(), Instant::now());
        drop(host);
        while began.elapsed() < BOOT_TIME {
            self.connections.close(&self.endpoint(address)).await;
            sleep(Duration::from_secs(1)).await;
            let probe = async {
                let host = self.connect(address, key.clone()).await?;
                host.run_script("check the boot", HAS_BOOTED, &[], &[]).await
            };
            if let Ok(Ok(_)) = timeout(PROBE_TIME, probe).await {
                return Ok(());
            }
        }
        Err(Error::Site(PoolError::NotBack { address, minutes: BOOT_TIME.as_secs() / 60 }.into()))
    }
}
