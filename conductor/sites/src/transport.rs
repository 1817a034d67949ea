//! Running commands on an instance, and copying files to it.

use ancor_compiler::bundle::Bundle;
use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::error::Result;

/// A way into one instance.
///
/// # Guarantees
///
/// - Arguments and variables arrive byte for byte: no shell reads them on the way.
/// - A command that fails is an `Ok` with its status. A signal's status is 128 plus its number.
/// - If the instance does not exist or is not running, the error is [`crate::Error::Gone`].
///   So it is for a hook that needs a volume which is not mounted.
///
/// # Caveats
///
/// `run` returns when the command's output closes, so one that leaves a daemon must redirect it.
/// Dropping the future need not end the command.
#[async_trait]
pub trait Transport: Send + Sync {
    /// The absolute path, on the instance, of the folder that is ancor's.
    fn root(&self) -> &str;

    /// Whether its commands use the cores of the machine that ancor runs on.
    fn shares_cores(&self) -> bool {
        true
    }

    async fn run(&self, command: &Command, streams: Streams<'_>) -> Result<i32>;

    /// Writes files below the root, over any of the same name.
    async fn upload(&self, files: &Bundle) -> Result<()>;
}

#[derive(Clone, Debug, Default)]
pub struct Command {
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The operator's variables that it may see, if it runs on the operator's machine.
    pub passed_variables: Vec<String>,
    /// The hook or other verb of the agent that it runs. A user's command has none.
    pub hook: Option<&'static str>,
}

pub struct Streams<'a> {
    pub input: &'a mut (dyn AsyncRead + Send + Unpin),
    pub output: &'a mut (dyn AsyncWrite + Send + Unpin),
    pub errors: &'a mut (dyn AsyncWrite + Send + Unpin),
}

impl Command {
    pub fn new(arguments: &[&str]) -> Self {
        Self { arguments: arguments.iter().map(|&it| it.into()).collect(), ..Self::default() }
    }
}

/// Runs a command, and returns its status with its output followed by its errors.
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

/// Feeds a command's input until `finished` is. A command need not read all that it is offered.
pub(crate) async fn feeding<T>(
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

/// The last lines of a command's output: enough for a stack trace, and few enough for a screen.
pub fn last_lines(output: &[u8]) -> String {
    const LINES: usize = 20;
    let text = String::from_utf8_lossy(output);
    let lines: Vec<_> = text.trim_end().lines().collect();
    lines[lines.len().saturating_sub(LINES)..].join("\n")
}
