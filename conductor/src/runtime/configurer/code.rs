//! Replaces the Puppet or Ansible code on an instance.
//!
//! The code travels as one archive with a generation of the data. The run that applies that
//! generation unpacks it, so no other run sees half of the old code and half of the new.

use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::requirement::Method;
use ancor_sites::files::to_tar;
use ancor_sites::transport::{Command, capture};
use serde_json::Value;

use super::{Lifecycle, Recipient, for_build};
use crate::state::Vault;
use crate::{Error, Result};

pub(super) const ARCHIVE: &str = "code.tar";

/// The archive is deleted last, so that an interrupted run unpacks it again.
pub(super) const UNPACK: &str = r#"
if [ -e "$root/code.tar" ]; then
    (cd "$root" && rm -rf ansible environments hiera modules && tar -xmf code.tar && rm code.tar) || exit
fi
"#;

/// A no-op run must leave the instance's code alone, so it gets any newer code on its input.
pub(super) const UNPACK_INPUT: &str = r#"
if [ "$1" = newer ]; then
    code=$(mktemp -d "$root/noop.XXXXXX") || exit
    trap 'rm -rf "$code"' EXIT
    tar -xmf - -C "$code" || exit
fi
"#;

/// Prints the host's name, and the digest of its code unless other code is waiting to be unpacked.
const DESCRIBE: &str = r#"uname -n; [ -e "$0/code.tar" ] || cat "$0/code-digest" 2>/dev/null"#;

impl Lifecycle {
    /// Returns the archive of the code in `files`, unless the instance has that code already.
    pub(super) async fn code_archive(
        &self,
        files: Option<&Bundle>,
        data: &Value,
        vault: &Vault,
    ) -> Result<Option<File>> {
        let applies_code =
            matches!(self.build.method, Method::Puppet { .. } | Method::Ansible { .. });
        let Some(files) = files.filter(|_| applies_code) else { return Ok(None) };
        let ask = Command::new(&["sh", "-c", DESCRIBE, self.transport.root()]);
        let answer =
            String::from_utf8_lossy(&capture(&*self.transport, &ask, &[]).await?.1).into_owned();
        let (hostname, installed) = answer.split_once('\n').unwrap_or_default();
        let Lifecycle { build, role_config, .. } = self;
        let mut code = for_build(build)
            .code(files, &Recipient { build, role_config, data, hostname, vault })?;
        let digest = code.digest();
        if installed == digest.as_str() {
            return Ok(None);
        }
        code.insert("code-digest", File { private: true, ..File::new(digest.as_str()) });
        let archive =
            to_tar(&code).map_err(Error::io("pack the code of", &self.instance.placement.name))?;
        Ok(Some(File { private: true, ..File::new(archive) }))
    }
}
