//! The [`Transport`] trait, which runs commands on an instance and copies files to it.

use std::process::Stdio;

use ancor_compiler::bundle::Bundle;
use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};

use crate::error::{Cause, Error, Result};

/// Access to one instance.
///
/// # Guarantees
///
/// - Arguments and variables arrive unchanged, and no shell interprets them.
/// - A failed command returns `Ok` with its exit status, which for a signal is 128 plus its number.
/// - The error is [`crate::Error::Gone`] if the instance does not exist or is not running, or if a
///   hook needs a volume that is not mounted.
///
/// # Caveats
///
/// `run` returns when the command's output closes, so a command that starts a daemon must redirect
/// the daemon's output. Dropping the future may leave the command running.
#[async_trait]
pub trait Transport: Send + Sync {
    /// The absolute path of ancor's folder on the instance.
    fn root(&self) -> &str;

    /// Whether commands use the CPU cores of the machine that ancor runs on.
    fn shares_cores(&self) -> bool {
        true
    }

    async fn run(&self, command: &Command, streams: Streams<'_>) -> Result<i32>;

    /// Writes files below the root, replacing any files of the same name.
    async fn upload(&self, files: &Bundle) -> Result<()>;

    /// Reads a small file below the root. Returns `None` if the file cannot be read.
    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let command = Command::new(&["cat", &format!("{}/{path}", self.root())]);
        let (mut output, mut errors) = (Vec::new(), tokio::io::sink());
        let streams =
            Streams { input: &mut tokio::io::empty(), output: &mut output, errors: &mut errors };
        let status = self.run(&command, streams).await?;
        Ok((status == 0).then_some(output))
    }

    /// Makes a machine that an older ancor created call the agent at boot. This is needed only
    /// where the agent cannot arrange that itself.
    async fn enable_start_at_boot(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Command {
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The operator's environment variables to pass on, if it runs on the operator's machine.
    pub passed_variables: Vec<String>,
    /// The hook or other action of the agent script that runs. `None` for a user's command.
    pub hook: Option<&'static str>,
    /// Whether the output is large enough to be worth [`enlarge_pipe`].
    pub has_large_output: bool,
}

pub type Output<'a> = &'a mut (dyn AsyncWrite + Send + Unpin);

pub struct Streams<'a> {
    pub input: &'a mut (dyn AsyncRead + Send + Unpin),
    pub output: Output<'a>,
    pub errors: Output<'a>,
}

/// The size of a pipe's buffer. Smaller reads would slow a backup down.
pub(crate) const BUFFER_BYTES: usize = 64 << 10;

/// Lets the processes at the ends of a pipe wait for each other less often. A user has a quota for
/// such pipes, and beyond it the pipe keeps its size.
pub fn enlarge_pipe(pipe: impl std::os::fd::AsFd) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20);
}

impl Command {
    pub fn new(arguments: &[&str]) -> Self {
        Self { arguments: arguments.iter().map(|&it| it.into()).collect(), ..Self::default() }
    }
}

/// Runs a command. Returns its exit status, and its standard output followed by its standard error.
pub async fn capture(
    transport: &dyn Transport,
    command: &Command,
    mut input: &[u8],
) -> Result<(i32, Vec<u8>)> {
    let (mut output, mut errors) = (Vec::new(), Vec::new());
    let streams = Streams { input: &mut input, output: &mut output, errors: &mut errors };
    let status = transport.run(command, streams).await?;
    output.append(&mut errors);
    Ok((status, output))
}

/// The child gets its own process group, so it does not receive the Ctrl-C meant for `ancor`.
pub(crate) fn spawn_piped(
    command: &mut tokio::process::Command,
) -> std::io::Result<(Child, ChildStdin, ChildStdout, ChildStderr)> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
    match (child.stdin.take(), child.stdout.take(), child.stderr.take()) {
        (Some(input), Some(output), Some(errors)) => Ok((child, input, output, errors)),
        _ => unreachable!("all three streams are piped"),
    }
}

/// Copies `input` to a command until `finished` completes. The command need not read all of it.
pub(crate) async fn with_input<T>(
    input: &mut (dyn AsyncRead + Send + Unpin),
    mut sink: impl AsyncWrite + Unpin,
    finished: impl Future<Output = T>,
) -> T {
    let feed = async move {
        let _ = tokio::io::copy(input, &mut sink).await;
        let _ = tokio::io::AsyncWriteExt::shutdown(&mut sink).await;
        drop(sink);
        std::future::pending().await
    };
    tokio::select! {
        outcome = finished => outcome,
        never = feed => never,
    }
}

/// Reports the failure of a command as [`Error::Hook`], with the end of its output.
pub fn command_failed(what: impl Into<Cause>, output: &[u8]) -> Error {
    Error::Hook { what: what.into(), output: last_lines(output) }
}

/// Returns the end of a command's output: enough for a stack trace, but at most one screen.
pub fn last_lines(output: &[u8]) -> String {
    const LINES: usize = 20;
    let text = String::from_utf8_lossy(output);
    let lines: Vec<_> = text.trim_end().lines().collect();
    lines[lines.len().saturating_sub(LINES)..].join("\n")
}

/// Quotes text as one word for a POSIX shell.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
