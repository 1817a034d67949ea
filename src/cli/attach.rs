//! Connects a command on an instance to this process's standard output and error.

use std::io::{ErrorKind, Write};

use ancor_conductor::{Error, Result};
use ancor_sites::transport::Streams;
use tokio::io::{self, AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};

use super::output;
use super::session::Status;

const BUFFER_BYTES: usize = 1 << 16;

/// Runs a command until it ends or Ctrl-C, and passes its output on unchanged.
pub(super) async fn attached(
    command: impl AsyncFnOnce(Streams) -> Result<Status>,
) -> Result<Status> {
    let (input, mut output, mut errors) = (&mut io::empty(), io::stdout(), io::stderr());
    let outcome =
        until_interrupted(command(Streams { input, output: &mut output, errors: &mut errors }))
            .await;
    let _ = tokio::join!(output.flush(), errors.flush());
    outcome
}

/// A closed output, as after `| head`, is not an error.
pub(super) async fn until_interrupted(
    work: impl Future<Output = Result<Status>>,
) -> Result<Status> {
    let outcome = tokio::select! {
        outcome = work => outcome,
        _ = tokio::signal::ctrl_c() => Ok(130),
    };
    match outcome {
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => Ok(0),
        outcome => outcome,
    }
}

/// Runs a command, and prints each line of its output after `name`. If the instance cannot be
/// reached, this prints why and returns 1, so that the other instances are not affected.
pub(super) async fn prefixed(
    name: &str,
    command: impl AsyncFnOnce(Streams) -> Result<Status>,
) -> Result<Status> {
    let ((mut output, printed), (mut errors, complained)) =
        (io::duplex(BUFFER_BYTES), io::duplex(BUFFER_BYTES));
    let run = async move {
        Ok(command(Streams { input: &mut io::empty(), output: &mut output, errors: &mut errors })
            .await)
    };
    let lines = (
        copy_lines(name, printed, std::io::stdout()),
        copy_lines(name, complained, std::io::stderr()),
    );
    let (outcome, ..) =
        tokio::try_join!(run, lines.0, lines.1).map_err(Error::io("write to", "the output"))?;
    Ok(outcome.unwrap_or_else(|error| {
        output::eprint(format_args!("{name}: error: {}", error.in_one_line()));
        1
    }))
}

/// Each line is written in one piece, so that the lines of different instances do not mix.
async fn copy_lines(name: &str, from: DuplexStream, mut to: impl Write) -> io::Result<()> {
    let mut lines = BufReader::new(from).split(b'\n');
    while let Some(line) = lines.next_segment().await? {
        to.write_all(&[name.as_bytes(), b": ", &line, b"\n"].concat())?;
    }
    Ok(())
}
