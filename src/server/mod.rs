//! `ancor serve`: the conductor's operations over HTTP.

mod access;
mod dashboard;
mod extract;
mod fulfil;
mod listen;
mod metrics;
mod routes;
mod runs;
mod stream;
mod supervise;
mod troubles;

use std::fmt::Display;
use std::io::IsTerminal;
use std::sync::{Arc, OnceLock};

use ancor_conductor::state::Context;
use ancor_conductor::state::token;
use ancor_conductor::{Error, Result, notify};
use ancor_sites::files;
use tokio::signal::unix::{SignalKind, signal};
use utoipa::openapi::OpenApi;

use crate::api::Problem;
use crate::arguments::ServeOptions;
use crate::output;

/// What every request shares.
struct Server {
    context: Context,
    has_tokens: bool,
    has_tls: bool,
    metrics: metrics::Metrics,
    runs: runs::Runs,
    troubles: troubles::Troubles,
    /// Made with the routes, before the first request.
    document: OnceLock<OpenApi>,
}

type State = axum::extract::State<Arc<Server>>;
type Answer<T> = Result<T, Problem>;

/// Serves until it is told to stop. `announce` gets its URL.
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
    let (mut interrupts, mut terminations) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let mut stop = async || {
        tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
    };

    let (metrics, runs, troubles, document) = Default::default();
    let server = Arc::new(Server {
        context,
        has_tokens: !options.no_auth,
        has_tls: options.tls_cert.is_some(),
        metrics,
        runs,
        troubles,
        document,
    });
    announce(&listener.url);
    troubles::watch_over(
        &server,
        "taking over changes",
        tokio::spawn(runs::adopt_orphans(server.clone())),
    );
    troubles::watch_over(
        &server,
        "fulfilling requests",
        tokio::spawn(fulfil::requests(server.clone())),
    );
    if !options.no_supervisor {
        let leading = spawn_apart(&server, {
            let server = server.clone();
            async move |_| supervise::lead(server).await
        });
        troubles::watch_over(&server, "the supervisor", leading);
    }
    // Lookups are answered to the end, since a step that is running may be a Puppet run.
    let stopping = async {
        stop().await;
        log("stopping after the steps that are running; the next server goes on from there");
        tokio::select! { () = server.runs.wind_down() => {}, () = stop() => {} }
    };
    listener.serve(routes::all(&server, dashboard::routes(&server)?), stopping).await
}

/// It goes to a file, because a service's output is usually kept where others can read it.
async fn first_token(context: &Context) -> Result<()> {
    let (path, mut shown) = (context.home.join("first-token"), String::new());
    let hand_over = |token: &str| {
        if std::io::stderr().is_terminal() {
            shown = format!(":\n\n  {token}\n");
        }
        Ok(files::replace(&path, format!("{token}\n").as_bytes(), 0o600)?)
    };
    if token::create_first(context, hand_over).await? {
        log(format_args!(
            "made the first token, which allows everything, in {}{shown}",
            path.display()
        ));
    }
    Ok(())
}

fn log(line: impl Display) {
    output::tell(format_args!("{:.0} {line}", jiff::Timestamp::now()));
}

/// Gives work a thread of its own, so that planning holds up no lookup and a client that hangs up
/// cuts nothing short.
async fn apart<T: Send + 'static>(
    server: &Arc<Server>,
    work: impl AsyncFnOnce(&Server) -> Result<T> + Send + 'static,
) -> Answer<T> {
    Ok(spawn_apart(server, work).await.map_err(Problem::internal)??)
}

fn spawn_apart<T: Send + 'static>(
    server: &Arc<Server>,
    work: impl AsyncFnOnce(&Server) -> T + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    let server = server.clone();
    tokio::task::spawn_blocking(move || tokio::runtime::Handle::current().block_on(work(&server)))
}
