//! `instance exec --tty`: passes the user's terminal on to a command on an instance.

use std::hash::{BuildHasher, RandomState};
use std::io::{stdin, stdout};

use ancor_conductor::Result;
use ancor_conductor::runtime::configurer::Terminal;
use ancor_sites::transport::Streams;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::{empty, sink};
use tokio::signal::unix::{SignalKind, signal};

use super::attach::attached;
use super::session::{Cli, Status};
use crate::api::Exec;

/// While this exists, every key reaches the instance, including Ctrl-C.
struct RawMode(Termios);

impl RawMode {
    /// Returns `None` if the input is not a terminal.
    fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

fn describe_terminal(id: u32) -> Terminal {
    let size = tcgetwinsize(stdout()).or(tcgetwinsize(stdin())).ok().filter(|it| it.ws_row > 0);
    let (rows, columns) = size.map_or((24, 80), |it| (it.ws_row, it.ws_col));
    Terminal { id, kind: std::env::var("TERM").unwrap_or("xterm".into()), rows, columns }
}

impl Cli {
    pub async fn exec_in_terminal(&self, instance: &str, command: Vec<String>) -> Result<Status> {
        let (Self { backend, environment, .. }, id) = (self, RandomState::new().hash_one(0) as u32);
        let resizes = signal(SignalKind::window_change());
        let pass_on_resizes = async {
            if let Ok(mut resizes) = resizes {
                while resizes.recv().await.is_some() {
                    let resize =
                        Exec { command: describe_terminal(id).resize_command(), terminal: None };
                    let streams =
                        Streams { input: &mut empty(), output: &mut sink(), errors: &mut sink() };
                    let _ = backend.exec(environment, instance, &resize, empty(), streams).await;
                }
            }
            std::future::pending().await
        };
        let (exec, _raw_mode) =
            (Exec { command, terminal: Some(describe_terminal(id)) }, RawMode::enter());
        tokio::select! {
            outcome = attached(async |io| backend.exec(environment, instance, &exec, tokio::io::stdin(), io).await) => outcome,
            never = pass_on_resizes => never,
        }
    }
}
