//! Configures an instance from a Puppet class: either with `puppet apply` and the instance's Hiera
//! data, or with an agent of the site's Puppet master.

use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit::json_file;
use serde_json::{Value, json};

use super::code::{UNPACK, UNPACK_INPUT};
use super::{Configurer, PREAMBLE, Recipient};
use crate::Result;
use crate::puppet::facts::ancor_fact;
use crate::puppet::hierarchy::Identity;
use crate::puppet::layout;

pub(super) struct Puppet;

pub(super) struct PuppetAgent;

/// An instance that 0.1.0 has set up has no `environments` until it is next given its code.
const APPLY: &str = r#"
run_puppet() {
    if [ -d "$code/environments" ]; then
        set -- "$@" --environmentpath "$code/environments" --environment production \
            --node_terminus ancor_instance "$code/environments/production/manifests"
    else
        set -- "$@" --execute "include(lookup('classes'))"
    fi
    ANCOR_FACTS=$root/facts.json puppet apply --detailed-exitcodes --color=false --no-report \
        --certname "$ANCOR_INSTANCE" --hiera_config "$code/hiera/hiera.yaml" \
        --modulepath "$code/modules:\$basemodulepath" "$@"
}
"#;

/// `--test` is avoided because it prints file contents. enrol.sh has written `puppet.conf`.
const AGENT: &str = r#"
run_puppet() {
    puppet agent --onetime --no-daemonize --verbose --color=false --config "$root/puppet.conf" \
        --detailed-exitcodes --no-usecacheonfailure --no-use_cached_catalog \
        --no-splay --waitforlock 1 --maxwaitforlock 1d --waitforcert 0 "$@"
}
"#;

/// The link gives the fact `ancor` to every run of Facter, also to an agent's own scheduled runs.
///
/// Without `--detailed-exitcodes`, Puppet exits 0 even when a resource fails. With it, 2 means that
/// changes succeeded. Without `--no-noop`, it exits 0 if the host's own puppet.conf has `noop`.
/// Puppet's errors are printed again at the end, because only the end of the output is shown.
const RUN: &str = r#"
[ ! -e "$root/fact.json" ] || { mkdir -p /etc/facter/facts.d && ln -sf "$root/fact.json" /etc/facter/facts.d/ancor.json; }
(umask 077 && rm -f "$root/last-run" "$root/last-status" && : >"$root/last-run")
{
    run_puppet --no-noop 2>&1
    echo $? >"$root/last-status"
} | tee "$root/last-run"
read -r status <"$root/last-status"
if [ "$status" != 0 ] && [ "$status" != 2 ]; then
    echo "Puppet's first errors:"
    grep -aE '^Error: |/returns: ' "$root/last-run" | grep -av ': executed successfully' | head -n 15
    exit "${status:-1}"
fi
"#;

const DRY_RUN: &str = r#"
run_puppet --noop 2>&1
status=$?
[ $status = 2 ] || exit $status
"#;

/// An agent also succeeds on a cached catalog, in no-op mode, and with a master that never asks
/// ancor. So the class `ancor` writes a receipt for the data that the catalog was compiled from.
const ASK_FOR_RECEIPT: &str = r#"
rm -f "$root/receipt"
export FACTER_ancor_receipt="$root/receipt"
"#;

const CHECK_RECEIPT: &str = r#"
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

fn fact_file(data: &Value) -> (&'static str, File) {
    ("fact.json", json_file(&json!({ "ancor": ancor_fact(&data["ancor"]) })))
}

impl Configurer for Puppet {
    fn code(&self, files: &Bundle, recipient: &Recipient) -> Result<Bundle> {
        let &Recipient { build, role_config, data, hostname, vault } = recipient;
        let (class, known_files) =
            (build.method.class().unwrap_or_default(), &build.options.catalog.data_files);
        let identity = Identity { own: &data["ancor"], class, hostname, known_files };
        let secrets =
            role_config.code.secrets.iter().map(|(digest, it)| Ok((digest, vault.open(it)?)));
        Ok(layout::for_instance(files, &identity, &secrets.collect::<Result<_>>()?))
    }

    fn data_files(&self, _: &Build, _: &Bundle, _: &str, data: &Value) -> Result<Bundle> {
        Ok(Bundle::from_iter([fact_file(data)]))
    }

    fn command(&self, _: &Build) -> Option<String> {
        Some([PREAMBLE, UNPACK, APPLY, RUN].concat())
    }

    fn dry_run_command(&self, _: &Build) -> Option<String> {
        Some([PREAMBLE, UNPACK_INPUT, APPLY, DRY_RUN].concat())
    }
}

impl Configurer for PuppetAgent {
    fn data_files(&self, _: &Build, _: &Bundle, name: &str, data: &Value) -> Result<Bundle> {
        let receipt = format!("{name} at generation {}", data["ancor"]["generation"]);
        Ok(Bundle::from_iter([("receipt.due", File::new(receipt)), fact_file(data)]))
    }

    fn command(&self, _: &Build) -> Option<String> {
        Some([PREAMBLE, AGENT, ASK_FOR_RECEIPT, RUN, CHECK_RECEIPT].concat())
    }

    fn dry_run_command(&self, _: &Build) -> Option<String> {
        Some([PREAMBLE, AGENT, DRY_RUN].concat())
    }
}
