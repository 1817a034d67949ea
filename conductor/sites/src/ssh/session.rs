//! Runs one command as root over an open connection.

use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};

use super::Connection;
use super::error::SshError;
use crate::error::{Error, Result};
use crate::transport::{
    BUFFER_BYTES, Command, Streams, command_failed, quoted, spawn_piped, with_input,
};

/// This marker is printed on stdout and stderr just before the command starts. Earlier output is
/// from the login shell or sudo. If the marker never arrives, the exit status is not the command's.
const BEGIN: &str = "ancor: the command begins";
const NO_FOLDER: &str = "ancor: no folder";
const NO_MOUNT: &str = "ancor: no mount at ";

/// The time limit for ancor's own scripts, the slowest of which installs packages.
const SCRIPT_TIME: Duration = Duration::from_secs(1800);

impl Connection {
    /// Runs one of ancor's own scripts and returns its output. `action` completes "could not ...".
    pub(crate) async fn run_script(
        &self,
        action: &'static str,
        script: &str,
        arguments: &[&str],
        input: &[u8],
    ) -> Result<String> {
        // sudo logs a command's arguments, so the script is sent on stdin, ahead of the input. The
        // braces prevent a truncated script from running.
        let script = format!("{{\n{script}\n}}");
        let reader = format!(
            r#"eval "$(dd bs={} count=1 iflag=fullblock 2>/dev/null || echo exit 1)""#,
            script.len()
        );
        let command = Command::new(&[&["sh", "-c", &reader, "sh"], arguments].concat());
        let mut input = script.as_bytes().chain(input);
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let mut streams = Streams { input: &mut input, output: &mut output, errors: &mut errors };
        let status =
            tokio::time::timeout(SCRIPT_TIME, self.run("/", &[], &command, &mut streams)).await;
        let host = self.host.clone();
        match status.map_err(|_| SshError::ScriptTimedOut { action, host: host.clone() })?? {
            0 => Ok(String::from_utf8_lossy(&output).into()),
            _ => Err(command_failed(SshError::Script { action, host }, &[output, errors].concat())),
        }
    }

    /// The error is `Gone` if `folder` is missing, or if no volume is mounted at one of `mounts`.
    pub(crate) async fn run(
        &self,
        folder: &str,
        mounts: &[&str],
        command: &Command,
        streams: &mut Streams<'_>,
    ) -> Result<i32> {
        let host = self.host.clone();
        let broken = |cause| Error::io("run a command on", &self.host)(cause);
        let mut client = tokio::process::Command::new("ssh");
        let line = remote_line(folder, mounts, command);
        client.args(self.client_options()).args(["instance", &line]);
        let (mut child, input, output, errors) = spawn_piped(&mut client).map_err(broken)?;
        let (mut output, mut errors) =
            (BufReader::with_capacity(BUFFER_BYTES, output), BufReader::new(errors));
        let preambles = tokio::try_join!(skip_to_begin(&mut output), skip_to_begin(&mut errors));
        match preambles.map_err(broken)? {
            (None, None) => {}
            (Some(stdout), _) if stdout.contains(NO_FOLDER) => {
                return Err(SshError::NoFolder { host, folder: folder.into() }.into());
            }
            (Some(stdout), _) if stdout.contains(NO_MOUNT) => {
                let path = stdout.rsplit(NO_MOUNT).next().unwrap_or_default().trim_end().into();
                return Err(SshError::NotMounted { host, path }.into());
            }
            (_, stderr) => {
                let stderr = stderr.unwrap_or_default().trim().into();
                return Err(SshError::NotStarted { host, stderr }.into());
            }
        }
        let finished = async {
            let output = tokio::io::copy_buf(&mut output, streams.output);
            tokio::try_join!(child.wait(), output, tokio::io::copy(&mut errors, streams.errors))
        };
        let (status, ..) = with_input(streams.input, input, finished).await.map_err(broken)?;
        match status.code() {
            Some(code) if code != 255 || self.is_alive().await => Ok(code),
            _ => Err(SshError::ConnectionLost { host }.into()),
        }
    }
}

/// Reads past the `BEGIN` marker. If the stream ends first, returns all that was read.
async fn skip_to_begin(from: &mut (impl AsyncBufRead + Unpin)) -> std::io::Result<Option<String>> {
    let mut text = Vec::new();
    while from.read_until(b'\n', &mut text).await? > 0 {
        if text.trim_ascii_end().ends_with(BEGIN.as_bytes()) {
            return Ok(None);
        }
    }
    Ok(Some(String::from_utf8_lossy(&text).into()))
}

/// Builds the line for the remote shell. The command runs in a subshell so that a signal becomes an
/// exit status, and the shell's own message about the signal is discarded.
fn remote_line(folder: &str, mounts: &[&str], command: &Command) -> String {
    let export = |(name, value): &(String, String)| format!("export {name}={}\n", quoted(value));
    let exports: String = command.variables.iter().map(export).collect();
    // `cover.sh` mounts a placeholder named `ancor-no-volume` at the path of a missing volume.
    let test = |path: String| {
        format!(
            "case $({{ findmnt -no SOURCE {path} || [ $? != 1 ] || echo ancor-no-volume; }} | tail -n 1) in
             ancor-no-volume) printf '{NO_MOUNT}%s' {path}; exit ;;
             esac\n"
        )
    };
    let tests: String = mounts.iter().map(|it| test(quoted(it))).collect();
    let script = format!(
        "cd \"$0\" 2>/dev/null || {{ echo {NO_FOLDER}; exit; }}
         export PATH=$PATH:/usr/sbin:/sbin
         {tests}{exports}echo {BEGIN}; echo {BEGIN} >&2
         exec 3>&2 2>/dev/null
         (exec \"$@\" 2>&3 3>&-)
         exit $?"
    );
    let arguments = command.arguments.iter().map(String::as_str);
    let words = ["sh", "-c", &script, folder].into_iter().chain(arguments);
    let as_root = r#"[ "$(id -u)" = 0 ] && exec "$@"; exec sudo -n -H "$@""#;
    format!("exec sh -c {} sh {}", quoted(as_root), words.map(quoted).collect::<Vec<_>>().join(" "))
}
