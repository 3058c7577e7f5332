//! A proxy in front of NATS that holds back one feed, marks included, while everything else flows.

use std::collections::HashSet;
use std::io;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub struct Lag {
    pub nats_url: String,
    held: watch::Sender<Option<&'static str>>,
    _acceptor: JoinSet<()>,
}

impl Lag {
    pub async fn start(nats_url: &str) -> Self {
        let server = nats_url.trim_start_matches("nats://").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let nats_url = format!("nats://{}", listener.local_addr().unwrap());
        let (held, watched) = watch::channel(None);
        let mut acceptor = JoinSet::new();
        acceptor.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server.clone(), watched.clone()));
            }
        });
        Self { nats_url, held, _acceptor: acceptor }
    }

    /// Holds the feeds whose subjects contain `word`, in any case.
    pub fn hold(&self, word: &'static str) {
        self.held.send_replace(Some(word));
    }

    /// Delivers what was held, with the next message.
    pub fn release(&self) {
        self.held.send_replace(None);
    }
}

async fn relay(mut client: TcpStream, server: String, held: watch::Receiver<Option<&str>>) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
    let downstream = async {
        let mut from_server = BufReader::new(from_server);
        let mut backlog = Vec::new();
        let mut subscriptions = HashSet::new();
        loop {
            let (message, frame) = next_frame(&mut from_server).await?;
            let word = *held.borrow();
            if word.is_none() {
                subscriptions.clear();
                to_client.write_all(&std::mem::take(&mut backlog)).await?;
            }
            if let (Some(word), Some((subject, subscription))) = (word, message) {
                // From its first held message on, a subscription's heartbeats wait in line too.
                if subject.to_lowercase().contains(word) || subscriptions.contains(&subscription) {
                    subscriptions.insert(subscription);
                    backlog.extend(frame);
                    continue;
                }
            }
            to_client.write_all(&frame).await?;
        }
    };
    tokio::select! {
        result = tokio::io::copy(&mut from_client, &mut to_server) => result.map(drop),
        result = downstream => result,
    }
}

/// One operation of the NATS protocol, with its subject and subscription if it is a message.
async fn next_frame(
    from: &mut BufReader<impl AsyncRead + Unpin>,
) -> io::Result<(Option<(String, String)>, Vec<u8>)> {
    let mut line = String::new();
    if from.read_line(&mut line).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut frame = line.clone().into_bytes();
    let ["MSG" | "HMSG", subject, subscription, .., size] = line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return Ok((None, frame));
    };
    frame.resize(line.len() + size.parse::<usize>().unwrap() + "\r\n".len(), 0);
    from.read_exact(&mut frame[line.len()..]).await?;
    Ok((Some((subject.into(), subscription.into())), frame))
}
