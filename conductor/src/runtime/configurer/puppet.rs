//! Configures an instance from a Puppet class: either with `puppet apply` and the instance's Hiera
//! data, or with an agent of the site's Puppet master.

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::{Bundle, File};
use serde_json::Value;

use super::{Configurer, PREAMBLE};
use crate::Result;

pub(super) struct Puppet;

pub(super) struct PuppetAgent;

const HIERARCHY: &str =
    "version: 5\nhierarchy: [{ name: ancor, lookup_key: 'ancor_instance::data' }]\n";

/// Without `--detailed-exitcodes`, Puppet exits 0 even when a resource fails. With it, 2 means that
/// changes succeeded. Without `--no-noop`, it exits 0 if the host's own puppet.conf has `noop`.
const APPLY: &str = r#"
puppet apply --detailed-exitcodes --color=false --no-noop \
    --no-report --certname "$ANCOR_INSTANCE" --hiera_config "$root/hiera/hiera.yaml" \
    --modulepath "$root/modules:\$basemodulepath" --execute "include(lookup('classes'))"
status=$?
[ $status = 2 ] || exit $status
"#;

/// An agent also succeeds on a cached catalog, in no-op mode, and with a master that never asks
/// ancor. So the class `ancor` writes a receipt for the data that the catalog was compiled from.
/// `--test` is avoided because it prints file contents. enrol.sh has written `puppet.conf`.
const AGENT: &str = r#"
rm -f "$root/receipt"
FACTER_ancor_receipt=$root/receipt puppet agent --onetime --no-daemonize --verbose --color=false \
    --config "$root/puppet.conf" --detailed-exitcodes --no-usecacheonfailure --no-use_cached_catalog \
    --no-splay --waitforlock 1 --maxwaitforlock 1d --waitforcert 0
status=$?
[ $status = 0 ] || [ $status = 2 ] || exit $status
if [ ! -e "$root/receipt" ]; then
    echo "the run did not apply ancor's data. The master needs ancor's Hiera backend, a token that"
    echo "covers this environment, and \`include ancor\` for this node"
    exit 1
elif [ "$(cat "$root/receipt")" != "$(cat "$root/receipt.due")" ]; then
    echo "the run applied the data of $(cat "$root/receipt"), and not $(cat "$root/receipt.due")."
    echo "The master must read it from a server of this store, with no cache between"
    exit 1
fi
"#;

impl Configurer for Puppet {
    fn installed_files(&self, _: &Build, files: &Bundle) -> Bundle {
        files.inside("modules")
    }

    fn data_files(&self, _: &Build, _: &Bundle, _: &str, _: &Value) -> Result<Bundle> {
        let backend = "modules/ancor_instance/lib/puppet/functions/ancor_instance/data.rb";
        Ok(Bundle::from_iter([
            ("hiera/hiera.yaml", File::new(HIERARCHY)),
            (backend, File::new(include_str!("data.rb"))),
        ]))
    }

    fn command(&self, _: &Build) -> Option<String> {
        Some([PREAMBLE, APPLY].concat())
    }
}

impl Configurer for PuppetAgent {
    fn installed_files(&self, _: &Build, _: &Bundle) -> Bundle {
        Bundle::default()
    }

    fn data_files(&self, _: &Build, _: &Bundle, name: &str, data: &Value) -> Result<Bundle> {
        let receipt = format!("{name} at generation {}", data["ancor"]["generation"]);
        Ok(Bundle::from_iter([("receipt.due", File::new(receipt))]))
    }

    fn command(&self, _: &Build) -> Option<String> {
        Some([PREAMBLE, AGENT].concat())
    }
}
