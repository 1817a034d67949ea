//! `ancor serve`: the API, the dashboard, and the background work of a server.

mod access;
mod dashboard;
mod error;
mod failures;
mod fulfil;
mod listen;
mod metrics;
mod options;
mod routes;
mod runs;
mod schedule;
mod state;
mod stream;
mod supervise;

use std::io::{IsTerminal, Write};
use std::sync::Arc;

use ancor_conductor::state::{Context, token};
use ancor_conductor::{Error, Result, notify};
use ancor_sites::files;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use crate::api::spawn_offloaded;
pub(crate) use options::ServeOptions;
use state::Server;

/// Serves until SIGINT or SIGTERM. `announce` is called with the URL once the socket is open.
pub async fn serve(
    context: Context,
    options: &ServeOptions,
    announce: impl FnOnce(&str),
) -> Result<()> {
    if !options.no_supervisor {
        notify::check_recipients(&context)?;
    }
    let listener = listen::Listener::bind(options).await?;
    if !options.no_auth {
        first_token(&context).await?;
    }
    let listen = |kind| signal(kind).map_err(Error::io("listen for", "signals"));
    let mut interrupts = listen(SignalKind::interrupt())?;
    let mut terminations = listen(SignalKind::terminate())?;
    let mut stop = async || {
        tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
    };

    let (metrics, runs, failures, document) = Default::default();
    let context = Arc::new(context);
    let (has_tokens, has_tls) = (!options.no_auth, options.tls_cert.is_some());
    let server = Server { context, has_tokens, has_tls, metrics, runs, failures, document };
    let server = Arc::new(server);
    announce(&listener.url);
    let monitor = |work, task| failures::monitor(&server, work, task);
    monitor("taking over changes", tokio::spawn(runs::adopt_orphans(server.clone())));
    monitor("fulfilling requests", tokio::spawn(fulfil::requests(server.clone())));
    if !options.no_supervisor {
        monitor("the supervisor", spawn_offloaded(&server, async |it| supervise::lead(it).await));
    }
    // Keep serving lookups during shutdown, because a running step may be a Puppet run.
    let stopping = async {
        stop().await;
        info!("stopping after the steps that are running; the next server resumes from there");
        tokio::select! { () = server.runs.shut_down() => {}, () = stop() => {} }
    };
    listener.serve(routes::all(&server, dashboard::routes(&server)?), stopping).await
}

/// Writes the first token to a file, because other users can often read a service's output.
async fn first_token(context: &Context) -> Result<()> {
    let (path, mut shown) = (context.home.join("first-token"), String::new());
    let hand_over = |token: &str| {
        if std::io::stderr().is_terminal() {
            shown = format!("\n  {token}\n\n");
        }
        Ok(files::replace(&path, format!("{token}\n").as_bytes(), 0o600)?)
    };
    if token::create_first(context, hand_over).await? {
        info!("created the first token, which allows everything, in {}", path.display());
        // The token stays out of the log, which may be collected elsewhere.
        let _ = write!(std::io::stderr(), "{shown}");
    }
    Ok(())
}
