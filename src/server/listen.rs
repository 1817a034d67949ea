//! Opens the server's socket and serves on it, with TLS if that is configured.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use ancor_conductor::{Error, Result};
use axum::Router;
use axum_server::Handle;
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use hyper_util::rt::TokioTimer;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{info, warn};

use super::error::ServerError;
use super::options::ServeOptions;

/// The time limit for a request's headers to arrive, which also limits idle connections.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long responses may continue at shutdown. Streams are cut off after that.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    pub url: String,
    socket: TcpListener,
    tls: Option<(RustlsConfig, [PathBuf; 2])>,
    /// SIGHUP is caught before the address is announced, even without TLS, so that a service
    /// manager's reload never ends the server.
    hangups: Signal,
}

impl Listener {
    pub async fn bind(options: &ServeOptions) -> Result<Self> {
        let named = &options.listen;
        let addresses = named.to_socket_addrs().into_iter().flatten();
        let address = addresses.min_by_key(SocketAddr::is_ipv6);
        let address = address.ok_or_else(|| ServerError::InvalidAddress(named.clone()))?;
        if !address.ip().is_loopback() && options.no_auth {
            return Err(ServerError::NoAuthBeyondLoopback(address).into());
        }
        if !address.ip().is_loopback() && options.tls_cert.is_none() && !options.allow_plain_http {
            return Err(ServerError::PlainHttpBeyondLoopback(address).into());
        }

        let mut tls = None;
        if let Some((cert, key)) = options.tls_cert.clone().zip(options.tls_key.clone()) {
            let config = RustlsConfig::from_pem_file(&cert, &key).await;
            let files = [cert, key];
            tls = Some((config.map_err(|cause| unusable(&files, cause))?, files));
        }
        let bind = || {
            let socket = TcpListener::bind(address)?;
            socket.set_nonblocking(true)?;
            let scheme = if tls.is_some() { "https" } else { "http" };
            let url = format!("{scheme}://{}", socket.local_addr()?);
            Ok(Self { url, socket, tls, hangups: signal(SignalKind::hangup())? })
        };
        bind().map_err(Error::io("listen on", named))
    }

    pub async fn serve(self, routes: Router, stopping: impl Future<Output = ()>) -> Result<()> {
        let (handle, service) = (Handle::new(), routes.into_make_service());
        let serving = async {
            let mut server = axum_server::from_tcp(self.socket)?.handle(handle.clone());
            let builder = server.http_builder();
            builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
            let mut hangups = self.hangups;
            let Some((config, files)) = self.tls else {
                return server.acceptor(NoDelayAcceptor::new()).serve(service).await;
            };
            let renewed = config.clone();
            tokio::spawn(async move {
                while hangups.recv().await.is_some() {
                    match renewed.reload_from_pem_file(&files[0], &files[1]).await {
                        Ok(()) => info!("read the certificate again"),
                        Err(cause) => warn!("keeping the certificate: {}", unusable(&files, cause)),
                    }
                }
            });
            let acceptor = RustlsAcceptor::new(config).acceptor(NoDelayAcceptor::new());
            server.acceptor(acceptor).serve(service).await
        };
        let stopping = async {
            stopping.await;
            handle.graceful_shutdown(Some(GRACE));
            std::future::pending().await
        };
        tokio::select! {
            served = serving => served.map_err(Error::io("serve", &self.url)),
            never = stopping => never,
        }
    }
}

fn unusable([cert, key]: &[PathBuf; 2], cause: std::io::Error) -> ServerError {
    ServerError::UnusableCertificate { cert: cert.clone(), key: key.clone(), cause }
}
