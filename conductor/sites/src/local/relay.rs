//! The relay: a process that listens at a public address of a `local` site, and forwards traffic to
//! the instance that holds the address. Without root, this is the only way to move an address.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ancor_compiler::requirement::Protocol;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use super::public::{RelayConfig, replace_file, status_path};

/// How long new connections wait while the address moves from one instance to another.
const HANDOVER: Duration = Duration::from_secs(5);
/// How long an idle UDP peer keeps its socket to the instance.
const IDLE: Duration = Duration::from_secs(60);

type Holder = watch::Receiver<Option<Ipv4Addr>>;

/// Runs a relay from the configuration file at `path`, which it reloads at each SIGHUP. The relay
/// exits when no instance has held the address for `HANDOVER`.
pub async fn serve(path: &Path) -> io::Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    // A port range needs one socket for each port.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let (holder, _) = watch::channel(None);
    let (mut tasks, mut listeners) = (JoinSet::new(), HashMap::<_, AbortHandle>::new());
    loop {
        let config: RelayConfig = serde_json::from_slice(&std::fs::read(path)?)?;
        holder.send_replace(config.holder);
        let ports = config.ports.iter().flat_map(|it| {
            (it.first()..=it.last()).map(|port| (port, it.protocol() == Protocol::Tcp))
        });
        let ports: BTreeSet<_> = ports.collect();
        listeners.extract_if(|port, _| !ports.contains(port)).for_each(|(_, task)| task.abort());
        let mut problem = String::new();
        let added: Vec<_> = ports.into_iter().filter(|it| !listeners.contains_key(it)).collect();
        for (port, is_tcp) in added {
            let (at, holder) = ((config.address, port), holder.subscribe());
            let task = if is_tcp {
                TcpListener::bind(at).await.map(|it| tasks.spawn(relay_tcp(it, port, holder)))
            } else {
                UdpSocket::bind(at).await.map(|it| tasks.spawn(relay_udp(it, port, holder)))
            };
            match task {
                Ok(task) => drop(listeners.insert((port, is_tcp), task)),
                // A service that listens on every address already receives this traffic.
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => problem = format!("port {port}: {error}"),
            }
        }
        replace_file(&status_path(path), format!("{}\n{problem}", config.serial).as_bytes())?;

        if config.holder.is_some() {
            hangups.recv().await;
        } else if timeout(HANDOVER, hangups.recv()).await.is_err() {
            return Ok(());
        }
    }
}

async fn holder_of(mut holder: Holder) -> Option<Ipv4Addr> {
    *holder.wait_for(Option::is_some).await.ok()?
}

async fn relay_tcp(listener: TcpListener, port: u16, holder: Holder) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            // The process is out of file descriptors until a connection closes.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let holder = holder.clone();
        tokio::spawn(async move {
            let mut server = TcpStream::connect((holder_of(holder).await?, port)).await.ok()?;
            client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await.ok()
        });
    }
}

async fn relay_udp(socket: UdpSocket, port: u16, holder: Holder) {
    let (socket, mut buffer) = (Arc::new(socket), Vec::new());
    let mut peers = HashMap::<SocketAddr, mpsc::Sender<Vec<u8>>>::new();
    // The buffer is allocated at the first datagram, since most ports of a range never get one.
    while socket.readable().await.is_ok() {
        buffer.resize(u16::MAX.into(), 0);
        let Ok((length, peer)) = socket.try_recv_from(&mut buffer) else { continue };
        if peers.get(&peer).is_none_or(mpsc::Sender::is_closed) {
            peers.retain(|_, session| !session.is_closed());
            let (session, datagrams) = mpsc::channel(64);
            tokio::spawn(udp_session(socket.clone(), peer, datagrams, port, holder.clone()));
            peers.insert(peer, session);
        }
        let _ = peers[&peer].try_send(buffer[..length].to_vec());
    }
}

async fn udp_session(
    front: Arc<UdpSocket>,
    peer: SocketAddr,
    mut datagrams: mpsc::Receiver<Vec<u8>>,
    port: u16,
    holder: Holder,
) -> Option<()> {
    let back = UdpSocket::bind((front.local_addr().ok()?.ip(), 0)).await.ok()?;
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        tokio::select! {
            datagram = datagrams.recv() => {
                back.send_to(&datagram?, (holder_of(holder.clone()).await?, port)).await.ok()?
            }
            answer = timeout(IDLE, back.recv(&mut buffer)) => {
                front.send_to(&buffer[..answer.ok()?.ok()?], peer).await.ok()?
            }
        };
    }
}
