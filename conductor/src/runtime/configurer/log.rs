//! Reads what an instance's hooks and service have printed.

use ancor_sites::transport::{Command, Streams, capture};

use super::Lifecycle;
use crate::Result;
use crate::state::redactor::{self, KnownSecrets};

/// The agent moves a full log to `log.old`.
const PRINT: &str = r#"umask 077; : >>"$0"; { tail -n "$1" "$0.old" 2>/dev/null; tail -n "$1" "$0"; } | tail -n "$1""#;
/// `tail -f` is killed when its input closes, because no transport promises to end a command whose
/// caller has gone.
const FOLLOW: &str = r#"umask 077; : >>"$0"; tail -f -n "$1" "$0" & cat >/dev/null; kill $!"#;

/// Splits a line of a log into its time and its text. Agent version 1 wrote most lines without one.
pub fn split_time(line: &str) -> (Option<&str>, &str) {
    let is_time = |it: &str| it.len() == 20 && it.parse::<jiff::Timestamp>().is_ok();
    match line.split_once(' ') {
        Some((time, text)) if is_time(time) => (Some(time), text),
        _ => (None, line),
    }
}

impl Lifecycle {
    /// Streams the log: all of it, or the last `lines`.
    pub async fn log(
        &self,
        lines: Option<usize>,
        follow: bool,
        secrets: &dyn KnownSecrets,
        streams: Streams<'_>,
    ) -> Result<i32> {
        let (_held_open, mut input) = tokio::io::duplex(1);
        let lines = lines.map_or("+1".into(), |lines| lines.to_string());
        let command = self.log_command(if follow { FOLLOW } else { PRINT }, &lines);
        let (mut output, printed) = tokio::io::duplex(1 << 16);
        let read = async move {
            let streams =
                Streams { input: &mut input, output: &mut output, errors: streams.errors };
            Ok(self.transport.run(&command, streams).await?)
        };
        let show = redactor::copy(secrets, printed, streams.output);
        Ok(tokio::try_join!(show, read)?.1)
    }

    /// Returns the complete lines among the last `bytes` of the log. Secrets are not hidden yet.
    pub async fn log_end(&self, bytes: usize) -> Result<String> {
        let print = r#"cat "$0.old" "$0" 2>/dev/null | tail -c "$1""#;
        let (_, text) =
            capture(&*self.transport, &self.log_command(print, &bytes.to_string()), &[]).await?;
        let (is_cut, text) = (text.len() >= bytes, String::from_utf8_lossy(&text));
        // The redactor would not recognize the rest of a secret in a line that was cut.
        Ok(text.split_inclusive('\n').skip(is_cut.into()).collect())
    }

    /// Returns the last lines of the log without their times, for an error message.
    pub(super) async fn last_printed(&self, lines: usize) -> Result<String> {
        let (_, text) =
            capture(&*self.transport, &self.log_command(PRINT, &lines.to_string()), &[]).await?;
        Ok(String::from_utf8_lossy(&text)
            .split_inclusive('\n')
            .map(|it| split_time(it).1)
            .collect())
    }

    fn log_command(&self, script: &str, amount: &str) -> Command {
        Command::new(&["sh", "-c", script, &format!("{}/log", self.transport.root()), amount])
    }
}
