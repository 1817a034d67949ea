//! Makes a container come back by itself after the engine restarts, with its firewall, its public
//! address and its service. `init.sh` reads the files that this module writes.

use ancor_compiler::bundle::{Bundle, File};
use bollard::models as api;

use super::error::failed;
use super::exec::Exec;
use crate::error::Result;

pub(super) const INIT_PATH: &str = "/etc/ancor-init";
pub(super) const FIREWALL_PATH: &str = "/etc/ancor-firewall";
pub(super) const PUBLIC_PATH: &str = "/etc/ancor-public";

/// Saves the public address, if there is one, and the rules that forward it.
pub(super) const SAVE_PUBLIC: &str = r#"address=$(ip -o -4 address show dev eth0 | sed -n 's|.* inet \([0-9.]*\)/32 .*|\1|p' | tail -n 1)
    { [ -z "$address" ] || { echo "$address" && nft list table ip ancor_public; }; } >/etc/ancor-public.new &&
        mv /etc/ancor-public.new /etc/ancor-public"#;

/// A container's entry point cannot be changed, and ancor 0.1.0 chose `setpriv` and an idle loop. So
/// such a container gets a `setpriv` earlier in its PATH, which runs the init script as process 1.
const REDIRECT_ENTRY_POINT: &str = r#"real=$(command -v setpriv) own=/usr/local/sbin/setpriv
    [ "$real" != $own ] && ! grep -qF /etc/ancor-init /proc/1/cmdline || exit 0
    mkdir -p ${own%/*}
    printf '#!/bin/sh\n%s\nexec %s "$@"\n' \
        '[ $$ != 1 ] || [ -n "$ANCOR_INIT" ] || ANCOR_INIT=1 exec sh /etc/ancor-init' "$real" >$own.new
    chmod 755 $own.new && mv $own.new $own"#;

/// A container that an operator has stopped stays stopped.
pub(super) fn restart_policy() -> Option<api::RestartPolicy> {
    let name = Some(api::RestartPolicyNameEnum::UNLESS_STOPPED);
    Some(api::RestartPolicy { name, maximum_retry_count: None })
}

/// Makes a container boot systemd, which needs to write to its own cgroups. `init.sh` uses SYS_ADMIN
/// to allow that, and drops the capability before systemd starts. Docker's AppArmor profile forbids
/// every mount, even with the capability.
pub(super) fn with_systemd(mut body: api::ContainerCreateBody) -> api::ContainerCreateBody {
    let host = body.host_config.get_or_insert_default();
    host.cap_add.get_or_insert_default().push("SYS_ADMIN".into());
    host.security_opt = Some(vec!["apparmor=unconfined".into()]);
    host.cgroupns_mode = Some(api::HostConfigCgroupnsModeEnum::PRIVATE);
    host.tmpfs = Some(["/run", "/run/lock"].map(|it| (it.into(), "exec,mode=755".into())).into());
    api::ContainerCreateBody {
        env: Some(vec!["ANCOR_BOOTS_SYSTEMD=1".into()]),
        stop_signal: Some("SIGRTMIN+3".into()),
        ..body
    }
}

impl Exec {
    /// Waits until systemd has booted, if the container has it. A failed unit is the role's concern.
    pub async fn await_systemd(&self) -> Result<()> {
        let script = r#"[ -n "$ANCOR_BOOTS_SYSTEMD" ] || exit 0
            until systemctl is-active --quiet basic.target 2>/dev/null; do sleep 0.1; done"#;
        self.run_script("boot systemd", script, "").await
    }

    /// Writes a file. This also works while the container is stopped.
    pub async fn write_file(&self, path: &str, text: &str) -> Result<()> {
        self.unpack(&Bundle::from_iter([(&path[1..], File::new(text))])).await
    }

    pub async fn install_init(&self) -> Result<()> {
        self.write_file(INIT_PATH, include_str!("init.sh")).await
    }

    pub async fn upgrade_boot(&self) -> Result<()> {
        self.install_init().await?;
        let script = format!("{SAVE_PUBLIC} || exit\n{REDIRECT_ENTRY_POINT}");
        self.run_script("prepare the container for restarts", &script, "").await?;
        let update =
            api::ContainerUpdateBody { restart_policy: restart_policy(), ..Default::default() };
        self.engine
            .update_container(&self.container, update)
            .await
            .map_err(failed("set the restart policy"))
    }
}
