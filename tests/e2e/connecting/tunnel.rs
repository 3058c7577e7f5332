//! A proxy that speaks HTTP's CONNECT and SOCKS5. Whatever is asked for, it connects to one loopback server.

use std::{io, net::SocketAddr, sync::Arc};

use kubebus_sandbox::Port;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::{io::InspectReader, task::AbortOnDropHandle};

pub struct Tunnel {
    pub port: Port,
    pub seen: Arc<Mutex<Seen>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Seen {
    /// The head of each CONNECT, or `SOCKS`.
    pub requests: Vec<String>,
    /// The bytes that the server has sent.
    pub downloaded: usize,
}

impl Tunnel {
    pub async fn start(server: SocketAddr) -> Self {
        let port = Port::reserve();
        let listener = TcpListener::bind(port.address()).await.unwrap();
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = seen.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(serve(client, server, shared.clone()));
            }
        });
        Self { port, seen, _task: AbortOnDropHandle::new(task) }
    }
}

async fn serve(mut client: TcpStream, server: SocketAddr, seen: Arc<Mutex<Seen>>) -> io::Result<()> {
    let mut head = vec![client.read_u8().await?];
    if head == [5] {
        // One method, which is to have no login, and then a request for an IPv4 address.
        client.read_exact(&mut [0; 2]).await?;
        client.write_all(&[5, 0]).await?;
        client.read_exact(&mut [0; 10]).await?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
        head = "SOCKS".into();
    } else {
        while !head.ends_with(b"\r\n\r\n") {
            head.push(client.read_u8().await?);
        }
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    seen.lock().requests.push(String::from_utf8_lossy(&head).into());
    let (from_server, to_server) = TcpStream::connect(server).await?.into_split();
    let counted = InspectReader::new(from_server, |bytes| seen.lock().downloaded += bytes.len());
    tokio::io::copy_bidirectional(&mut client, &mut tokio::io::join(counted, to_server)).await.map(drop)
}
