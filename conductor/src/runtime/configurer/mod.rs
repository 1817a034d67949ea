//! Applies an instance's data and runs its hooks, through any transport.
//!
//! Each kind of implementation has its own [`Configurer`]. The hooks around it are the same for all
//! kinds, and [`Lifecycle`] runs them.

mod agent;
mod ansible;
mod archive;
mod certificate;
mod check;
mod code;
mod container;
mod dry_run;
mod error;
mod exec;
mod failover;
mod http;
mod image;
mod job;
mod lifecycle;
mod log;
mod puppet;
mod script;
mod sockets;

use std::sync::LazyLock;

use ancor_compiler::blueprint::{Build, RoleConfig};
use ancor_compiler::bundle::Bundle;
use ancor_compiler::requirement::Method;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::Result;
use crate::state::Vault;
pub(crate) use agent::VERSION as AGENT_VERSION;
pub(crate) use certificate::CertificateTerms;
pub(crate) use dry_run::DryRun;
pub(crate) use error::hook_output;
pub use exec::Terminal;
pub(crate) use failover::{Failover, failover_build};
pub(crate) use job::JobReport;
pub use lifecycle::Lifecycle;
pub use log::split_time;

/// `$code` is the folder with the Puppet or Ansible code.
///
/// Stops Facter from querying cloud metadata addresses, unless Facter is already configured.
/// Ansible runs Facter too.
const PREAMBLE: &str = r#"
root=${ANCOR_DATA%/*}
code=$root
if [ ! -e /etc/facter/facter.conf ] && [ ! -e /etc/puppetlabs/facter/facter.conf ]; then
    for folder in /etc/facter /etc/puppetlabs/facter; do
        mkdir -p $folder
        echo 'facts: { blocklist: [EC2, gce, az_metadata, "cloud.provider"] }' >$folder/facter.conf
    done
fi
export LC_ALL=C.UTF-8 PATH=$PATH:/opt/puppetlabs/bin
"#;

/// Limits how many Puppet and Ansible runs share this machine. A Puppet run costs about 4 CPU
/// seconds, so many more runs than cores only slow each other down until they time out.
static SLOTS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(2 * std::thread::available_parallelism().map_or(1, usize::from))
});

/// Paths are relative to the instance's root folder. Commands run in its subfolder `work`.
///
/// # Guarantees
///
/// - The command may run twice, and exits 0 only if the data has been applied.
/// - Text in the data reaches the implementation unchanged.
pub trait Configurer: Send + Sync {
    /// Returns the files that a new instance gets once. `files` are the implementation's files.
    fn installed_files(&self, _build: &Build, _files: &Bundle) -> Bundle {
        Bundle::default()
    }

    /// Returns the code that replaces the instance's, if this kind of code changes in place.
    fn code(&self, _files: &Bundle, _recipient: &Recipient) -> Result<Bundle> {
        Ok(Bundle::default())
    }

    /// Returns the files that the instance gets with every generation of its data.
    fn data_files(&self, build: &Build, files: &Bundle, name: &str, data: &Value)
    -> Result<Bundle>;

    /// Returns the `sh -c` line that applies the data, if there is anything to run.
    fn command(&self, build: &Build) -> Option<String>;

    /// Returns the `sh -c` line that prints what `command` would change, if there is one.
    fn dry_run_command(&self, _build: &Build) -> Option<String> {
        None
    }
}

/// The instance for which code is laid out.
pub struct Recipient<'a> {
    build: &'a Build,
    role_config: &'a RoleConfig,
    data: &'a Value,
    hostname: &'a str,
    vault: &'a Vault,
}

fn for_build(build: &Build) -> &'static dyn Configurer {
    match build.method {
        Method::Puppet { .. } => &puppet::Puppet,
        Method::Ansible { .. } => &ansible::Ansible,
        Method::Agent { .. } => &puppet::PuppetAgent,
        Method::Image(_) => &image::Image,
        Method::Script { .. } | Method::External { .. } | Method::UserData { .. } => {
            &script::Scripts
        }
    }
}
