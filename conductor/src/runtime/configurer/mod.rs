//! Bringing an instance to its data, through any transport.
//!
//! A [`Configurer`] is what differs between kinds of implementation. The hooks around it are the
//! same for all, and [`Lifecycle`] runs them.

mod agent;
mod ansible;
mod check;
mod error;
mod failover;
mod lifecycle;
mod puppet;
mod script;
mod sockets;

use std::sync::LazyLock;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::requirement::Method;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::Result;
pub(crate) use error::hook_output;
pub use failover::Failover;
pub(crate) use failover::failover_build;
pub use lifecycle::Lifecycle;

/// Facter asks cloud metadata addresses for these facts, unless it has a configuration that blocks
/// them. Ansible runs it too.
const PREAMBLE: &str = r#"
root=${ANCOR_DATA%/*}
if [ ! -e /etc/facter/facter.conf ] && [ ! -e /etc/puppetlabs/facter/facter.conf ]; then
    for folder in /etc/facter /etc/puppetlabs/facter; do
        mkdir -p $folder
        echo 'facts: { blocklist: [EC2, gce, az_metadata, "cloud.provider"] }' >$folder/facter.conf
    done
fi
export LC_ALL=C.UTF-8 PATH=$PATH:/opt/puppetlabs/bin
"#;

/// A Puppet process costs about 4 CPU seconds. Many more than there are cores only make each slower,
/// until they time out.
static SLOTS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(2 * std::thread::available_parallelism().map_or(1, usize::from))
});

/// Paths are relative to the instance's root, in which `work` is the working folder.
///
/// # Guarantees
///
/// - The command may run twice, and exits 0 only if the instance has reached its data.
/// - Text in the data reaches the implementation unchanged.
pub trait Configurer: Send + Sync {
    /// What a new instance gets once, given the implementation's files.
    fn installed_files(&self, build: &Build, files: &Bundle) -> Bundle;

    /// What it gets with every generation of its data.
    fn data_files(&self, build: &Build, files: &Bundle, name: &str, data: &Value)
    -> Result<Bundle>;

    /// The `sh -c` line that applies the data, if there is anything to run.
    fn command(&self, build: &Build) -> Option<String>;
}

pub fn for_build(build: &Build) -> &'static dyn Configurer {
    match build.method {
        Method::Puppet { .. } => &puppet::Puppet,
        Method::Ansible { .. } => &ansible::Ansible,
        Method::Agent { .. } => &puppet::PuppetAgent,
        Method::Script { .. } | Method::External { .. } | Method::UserData { .. } => {
            &script::Scripts
        }
    }
}

/// Quotes text as one word for `sh`.
fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
