//! Reads the files of `--values` and `--set-file`, any of which may be a pipe.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use ancor_compiler::yaml::MAX_BYTES;

static HAS_READ_STDIN: AtomicBool = AtomicBool::new(false);

/// Whether the values came from standard input, which then cannot answer a question.
pub fn has_read_stdin() -> bool {
    HAS_READ_STDIN.load(Ordering::Relaxed)
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is empty. Check whether the program that writes to the pipe has failed")]
    EmptyPipe,
    #[error("it is named twice, and a pipe can be read only once. Give each option its own pipe")]
    ReadTwice,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Remembers the pipes that have been read, by device and inode.
#[derive(Default)]
pub struct ValueFiles(HashSet<(u64, u64)>);

impl ValueFiles {
    /// Reads at most one byte past the size limit, which is enough to refuse a large file.
    pub fn read(&mut self, path: &Path) -> Result<Vec<u8>, ReadError> {
        let (mut bytes, limit) = (Vec::new(), MAX_BYTES as u64 + 1);
        // Opening /dev/stdin fails if it is a socket, or a pipe of another user as under sudo.
        let is_pipe = if is_stdin(path) {
            if HAS_READ_STDIN.swap(true, Ordering::Relaxed) {
                return Err(ReadError::ReadTwice);
            }
            io::stdin().take(limit).read_to_end(&mut bytes)?;
            true
        } else {
            let found = fs::metadata(path)?;
            let is_pipe = found.file_type().is_fifo();
            // Opening a named pipe for a second time would wait for ever.
            if is_pipe && !self.0.insert((found.dev(), found.ino())) {
                return Err(ReadError::ReadTwice);
            }
            File::open(path)?.take(limit).read_to_end(&mut bytes)?;
            is_pipe
        };
        // A shell does not tell ancor that the writer has failed, and the old values would be used.
        if is_pipe && bytes.trim_ascii().is_empty() { Err(ReadError::EmptyPipe) } else { Ok(bytes) }
    }
}

fn is_stdin(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].iter().any(|it| path == Path::new(it))
}

/// The name of a file in messages.
pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.to_string_lossy().into() }
}
