//! Runs a user's command on an instance, with or without a terminal.

use ancor_sites::transport::{Streams, quoted};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Lifecycle, container};
use crate::Result;

/// Gives a command the spec's variables. It runs in the working folder.
pub(super) const WITH_ENV: &str = r#"[ ! -e ../env ] || . ../env; exec "$@""#;

/// `script` creates the terminal on the instance, so that every transport and the server can pass it
/// on as plain streams. The terminal's path is kept in a file, for resizing.
const IN_TERMINAL: &str = r#"
command -v script >/dev/null || { echo 'a terminal needs the program `script`, from util-linux, on the instance' >&2; exit 127; }
export ANCOR_SHELL="${SHELL:-/bin/sh}"
SHELL=/bin/sh script -qec "$1" /dev/null
status=$?
rm -f "$0"
exit $status"#;

/// The user's terminal.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    /// A random number that tells this session from others on the same instance.
    pub id: u32,
    /// The value of `TERM`.
    pub kind: String,
    pub rows: u16,
    pub columns: u16,
}

impl Terminal {
    /// Returns a command that gives a running session this terminal's size.
    pub fn resize_command(&self) -> Vec<String> {
        let line = format!(r#"{} -F "$(cat {})""#, self.set_size(), self.path_file());
        vec!["sh".into(), "-c".into(), line]
    }

    fn set_size(&self) -> String {
        format!("stty rows {} columns {}", self.rows, self.columns)
    }

    fn path_file(&self) -> String {
        format!("../terminal-{}", self.id)
    }

    fn wrap(&self, arguments: &[&str]) -> [String; 5] {
        let words: Vec<_> = arguments.iter().map(|it| quoted(it)).collect();
        let (size, file, kind) = (self.set_size(), self.path_file(), quoted(&self.kind));
        let line = format!(
            "{size}; tty >{file}; export SHELL=\"$ANCOR_SHELL\" TERM={kind}; unset ANCOR_SHELL; exec {}",
            words.join(" ")
        );
        ["sh".into(), "-c".into(), IN_TERMINAL.into(), file, line]
    }
}

impl Lifecycle {
    /// Runs a user's command as a hook would run, and returns its status.
    pub async fn exec(
        &self,
        arguments: &[&str],
        terminal: Option<&Terminal>,
        streams: Streams<'_>,
    ) -> Result<i32> {
        let in_container = container::call(r#"exec "$@""#);
        let line = if self.build.method.container().is_some() { &in_container } else { WITH_ENV };
        let arguments = [&["sh", "-c", line, "sh"], arguments].concat();
        let mut command = match terminal.map(|it| it.wrap(&arguments)) {
            Some(wrapped) => self.agent().exec(&wrapped.each_ref().map(String::as_str)),
            None => self.agent().exec(&arguments),
        };
        command.variables.retain(|(name, _)| name != "ANCOR_HAS_RUN" && name != "ANCOR_REASON");
        Ok(self.transport.run(&command, streams).await?)
    }
}
