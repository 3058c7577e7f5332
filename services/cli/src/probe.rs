//! `kubebus probe`: a health check for an image that has no other program.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    process::ExitCode,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER: u64 = 64 << 10;

#[derive(clap::Args)]
#[group(id = "probe")]
pub struct Options {
    /// The service's own --http-addr
    #[arg(long, env = "KUBEBUS_HTTP_ADDR", value_name = "ADDR")]
    http_addr: SocketAddr,
}

pub async fn run(Options { mut http_addr }: Options) -> Result<ExitCode, Error> {
    if http_addr.ip().is_unspecified() {
        http_addr.set_ip(if http_addr.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let answer = tokio::time::timeout(TIMEOUT, ask(http_addr))
        .await
        .map_err(|_| format!("{http_addr} did not answer within {TIMEOUT:?}"))?
        .map_err(|error| format!("cannot ask {http_addr}: {error}"))?;
    match answer.split_once("\r\n\r\n") {
        Some((head, _)) if head.split(' ').nth(1) == Some("200") => Ok(ExitCode::SUCCESS),
        Some((_, reasons)) => Err(format!("not ready: {}", reasons.trim_end()).into()),
        None => Err(format!("{http_addr} does not answer in HTTP").into()),
    }
}

async fn ask(address: SocketAddr) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    let mut answer = String::new();
    stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await?;
    stream.take(MAX_ANSWER).read_to_string(&mut answer).await?;
    Ok(answer)
}
