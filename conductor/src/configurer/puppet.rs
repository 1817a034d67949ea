//! Implementations that are a Puppet class, applied with `puppet apply` and the instance's Hiera data.

use std::sync::LazyLock;

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::Bundle;
use ancor_compiler::emit;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::Configurer;
use crate::Result;

pub(super) struct Puppet;

/// Facter asks cloud metadata addresses for these facts, unless it has a configuration that blocks
/// them. Without `--detailed-exitcodes`, Puppet exits 0 even when a resource fails; with it, 2 means
/// that changes succeeded.
const APPLY: &str = r#"
root=${ANCOR_DATA%/*}
if [ ! -e /etc/facter/facter.conf ] && [ ! -e /etc/puppetlabs/facter/facter.conf ]; then
    for folder in /etc/facter /etc/puppetlabs/facter; do
        mkdir -p $folder
        echo 'facts: { blocklist: [EC2, gce, az_metadata, "cloud.provider"] }' >$folder/facter.conf
    done
fi
LC_ALL=C.UTF-8 PATH=$PATH:/opt/puppetlabs/bin puppet apply --detailed-exitcodes --color=false \
    --no-report --certname "$ANCOR_INSTANCE" --hiera_config "$root/hiera/hiera.yaml" \
    --modulepath "$root/modules:\$basemodulepath" --execute "include(lookup('classes'))"
status=$?
[ $status = 2 ] || exit $status
"#;

/// A Puppet process costs about 4 CPU seconds. Many more than there are cores only make each slower,
/// until they time out.
static SLOTS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(2 * std::thread::available_parallelism().map_or(1, usize::from))
});

impl Configurer for Puppet {
    fn installed_files(&self, files: &Bundle) -> Bundle {
        files.inside("modules")
    }

    fn data_files(&self, _: &Bundle, name: &str, data: &Value) -> Result<Bundle> {
        Ok(emit::hiera_for_instance(name, data).inside("hiera"))
    }

    fn command(&self, _: &Build) -> Option<String> {
        Some(APPLY.into())
    }

    fn slots(&self) -> Option<&'static Semaphore> {
        Some(&SLOTS)
    }
}
