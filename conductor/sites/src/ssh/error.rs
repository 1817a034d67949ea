//! The errors of logging in to a host over SSH, and of running commands there.

use crate::error::Error;
use crate::transport::quoted;

#[derive(Debug, thiserror::Error)]
pub(super) enum SshError {
    #[error("this site needs `ssh` in PATH. Install OpenSSH's client")]
    NoClient,
    #[error("cannot derive an SSH key from the environment's secret ({0}). This is a bug in ancor")]
    KeyDerivation(aws_lc_rs::error::KeyRejected),
    #[error("cannot connect through the jump host in the site's `ssh.jump`: {0}")]
    JumpHost(Error),
    #[error("cannot log in to {host}: it does not answer")]
    NoAnswer { host: String },
    #[error(
        "cannot log in to {host}: {stderr} Check the site's `ssh`: its `user`, and its `key_file` \
         or the agent"
    )]
    LoginDenied { host: String, stderr: String },
    #[error("cannot log in to {host}: {stderr}")]
    Login { host: String, stderr: String },
    #[error(
        "the host key of {host} is not the one that is pinned, so this may be another machine. If \
         it has been reinstalled, replace its instance with --force"
    )]
    PinnedKeyChanged { host: String },
    #[error(
        "the host key of {host} is not the one in {file}, so this may be another machine. If it \
         has been reinstalled, run `ssh-keygen -R {} -f {}`", quoted(.entry), quoted(.file)
    )]
    KnownKeyChanged { host: String, entry: String, file: String },
    #[error("ssh refuses the host key of {host}, which may be revoked. Log in with ssh to see why")]
    KeyRefused { host: String },
    #[error("cannot run a command on {host}: {stderr}{}", sudo_advice(.stderr))]
    NotStarted { host: String, stderr: String },
    #[error("{host} has no {folder}")]
    NoFolder { host: String, folder: String },
    #[error("the volume at {path} is not mounted on {host}")]
    NotMounted { host: String, path: String },
    #[error("the SSH connection to {host} was lost during a command")]
    ConnectionLost { host: String },
    #[error("could not {action} on {host}")]
    Script { action: &'static str, host: String },
    #[error(
        "could not {action} on {host}: it took too long. Check the host's load and its network, \
         and try again"
    )]
    ScriptTimedOut { action: &'static str, host: String },
    #[error("could not copy files to {instance}")]
    Upload { instance: String },
}

impl From<SshError> for Error {
    fn from(error: SshError) -> Self {
        match error {
            SshError::NoFolder { .. } | SshError::NotMounted { .. } => Error::Gone(error.into()),
            _ => Error::Site(error.into()),
        }
    }
}

fn sudo_advice(stderr: &str) -> &str {
    let advice = ". Log in as root, or as a user whose sudo needs no password";
    if stderr.contains("sudo") { advice } else { "" }
}
