//! A loopback TCP proxy that plays a faulty network.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use crate::net::Port;

const CHUNK_BYTES: usize = 32 * 1024;
const CHUNKS_IN_FLIGHT: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    cut: bool,
    /// Lets a connection notice a cut that was healed before it ran.
    cuts: u64,
    /// Connections from before the last rise of this count carry nothing any more.
    abandonments: u64,
    hold_requests: bool,
    hold_replies: bool,
    delay: Duration,
    /// Where new connections go instead of to the server.
    diversion: Option<SocketAddr>,
}

/// Forwards connections to one server, on the tokio runtime that made it, until it is dropped.
#[derive(Debug)]
pub struct Proxy {
    port: Port,
    faults: watch::Sender<Faults>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Starts a healthy proxy in front of a loopback server.
    pub async fn start(server: SocketAddr) -> Self {
        assert!(server.ip().is_loopback(), "{server} is not a loopback address");
        let port = Port::reserve();
        let listener = TcpListener::bind(port.address()).await.expect("listen for the proxy");
        let (faults, receiver) = watch::channel(Faults::default());
        Self { port, faults, task: tokio::spawn(accept(listener, server, receiver)) }
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// That address as a value for `NATS_URL`.
    pub fn nats_url(&self) -> String {
        format!("nats://{}", self.port)
    }

    /// Closes every connection, losing what is held, and closes new ones as they come.
    pub fn cut(&self) {
        self.faults.send_modify(|faults| (faults.cut, faults.cuts) = (true, faults.cuts + 1));
    }

    /// Holds all bytes in both directions. Connections stay open, and nothing is lost.
    pub fn stall(&self) {
        self.faults.send_modify(|faults| (faults.hold_requests, faults.hold_replies) = (true, true));
    }

    /// Holds only the server's bytes: a request takes effect, and its sender does not learn of it.
    pub fn stall_replies(&self) {
        self.faults.send_modify(|faults| (faults.hold_requests, faults.hold_replies) = (false, true));
    }

    /// Leaves every open connection silent for good, as a NAT that forgot them would. New ones work.
    pub fn abandon(&self) {
        self.faults.send_modify(|faults| faults.abandonments += 1);
    }

    /// Adds this latency in each direction.
    pub fn delay(&self, delay: Duration) {
        self.faults.send_modify(|faults| faults.delay = delay);
    }

    /// Closes every connection, and sends new ones to another loopback server.
    pub fn divert(&self, server: SocketAddr) {
        assert!(server.ip().is_loopback(), "{server} is not a loopback address");
        self.faults.send_modify(|faults| (faults.diversion, faults.cuts) = (Some(server), faults.cuts + 1));
    }

    /// Ends every fault, and delivers what was held.
    pub fn heal(&self) {
        self.faults.send_modify(|faults| {
            *faults = Faults { cuts: faults.cuts, abandonments: faults.abandonments, ..Faults::default() };
        });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: TcpListener, server: SocketAddr, faults: watch::Receiver<Faults>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let at_start = *faults.borrow();
        if !at_start.cut {
            connections.spawn(relay(client, at_start.diversion.unwrap_or(server), faults.clone(), at_start));
        }
    }
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    faults: watch::Receiver<Faults>,
    Faults { cuts, abandonments, .. }: Faults,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let dead = |faults: &Faults| faults.abandonments != abandonments;
    let requests =
        pump(from_client, to_server, faults.clone(), |faults| faults.hold_requests || dead(faults));
    let replies = pump(from_server, to_client, faults.clone(), |faults| faults.hold_replies || dead(faults));
    let mut faults = faults;
    tokio::select! {
        biased;
        _ = faults.wait_for(|faults| faults.cuts != cuts) => Ok(()),
        ended = async { tokio::try_join!(requests, replies) } => ended.map(drop),
    }
}

/// Reading runs ahead of writing, so that a delay adds latency without costing throughput.
async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Faults>,
    held: impl Fn(&Faults) -> bool,
) -> io::Result<()> {
    let (sender, mut chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let read = async move {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            // An empty chunk is the end of the stream, which a stall holds back like any other.
            let length = from.read(&mut buffer).await.unwrap_or(0);
            if sender.send((Instant::now(), buffer[..length].to_vec())).await.is_err() || length == 0 {
                return Ok(());
            }
        }
    };
    let write = async move {
        while let Some((arrived, chunk)) = chunks.recv().await {
            let delay = faults.borrow().delay;
            if !delay.is_zero() {
                sleep_until(arrived + delay).await;
            }
            faults.wait_for(|faults| !held(faults)).await.map_err(io::Error::other)?;
            to.write_all(&chunk).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Link {
        proxy: Proxy,
        listener: TcpListener,
        client: TcpStream,
        server: TcpStream,
    }

    async fn link() -> Link {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Proxy::start(listener.local_addr().unwrap()).await;
        let client = TcpStream::connect(proxy.address()).await.unwrap();
        let server = listener.accept().await.unwrap().0;
        Link { proxy, listener, client, server }
    }

    async fn is_silent(stream: &mut TcpStream) -> bool {
        tokio::time::timeout(Duration::from_millis(100), stream.read_u8()).await.is_err()
    }

    #[tokio::test]
    async fn a_stall_holds_bytes_and_loses_none() {
        let Link { proxy, mut client, mut server, .. } = link().await;
        proxy.stall();
        client.write_u8(1).await.unwrap();
        server.write_u8(2).await.unwrap();
        assert!(is_silent(&mut server).await);
        proxy.stall_replies();
        assert_eq!(server.read_u8().await.unwrap(), 1);
        assert!(is_silent(&mut client).await);
        proxy.heal();
        assert_eq!(client.read_u8().await.unwrap(), 2);
    }

    #[tokio::test]
    async fn a_cut_closes_old_and_new_connections_until_healed() {
        let Link { proxy, listener, mut client, mut server } = link().await;
        proxy.cut();
        assert!(client.read_u8().await.is_err());
        assert!(server.read_u8().await.is_err());
        assert!(TcpStream::connect(proxy.address()).await.unwrap().read_u8().await.is_err());
        proxy.heal();
        let mut client = TcpStream::connect(proxy.address()).await.unwrap();
        client.write_u8(3).await.unwrap();
        assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 3);
    }

    #[tokio::test]
    async fn an_abandoned_connection_stays_silent_while_a_new_one_works() {
        let Link { proxy, listener, mut client, mut server } = link().await;
        proxy.abandon();
        proxy.heal();
        client.write_u8(1).await.unwrap();
        assert!(is_silent(&mut server).await && is_silent(&mut client).await);
        TcpStream::connect(proxy.address()).await.unwrap().write_u8(2).await.unwrap();
        assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 2);
    }

    #[tokio::test]
    async fn a_delay_holds_bytes_for_at_least_that_long() {
        let Link { proxy, mut client, mut server, .. } = link().await;
        proxy.delay(Duration::from_millis(150));
        let sent = Instant::now();
        client.write_u8(1).await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), 1);
        assert!(sent.elapsed() >= Duration::from_millis(150));
    }
}
