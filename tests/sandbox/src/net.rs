//! Loopback ports and plain HTTP.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpSocket;

/// Below the ports that the kernel hands to outgoing connections, which could take one at any moment.
const PORTS: Range<u16> = 12_000..32_000;
const HTTP_TIMEOUT: Duration = Duration::from_secs(20);

/// A free loopback TCP port that no other sandbox takes while this value lives, even if its server is down.
///
/// The reservation is the UDP port of the same number: exclusive across processes, and freed by any death.
/// It displays as `127.0.0.1:N`.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    _reservation: UdpSocket,
}

impl Port {
    /// Reserves a port.
    pub fn reserve() -> Self {
        (0..1000).find_map(|_| Self::try_reserve(fastrand::u16(PORTS)).ok()).expect("no free loopback port")
    }

    fn try_reserve(number: u16) -> std::io::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let reservation = UdpSocket::bind(address)?;
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(address)?;
        Ok(Self { address, _reservation: reservation })
    }

    /// The address to listen on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.address.port()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// The body of a successful plain HTTP GET. The error holds the status and the body, or why there was none.
pub async fn http_get(url: &str) -> Result<String, String> {
    http_call(http::Method::GET, url, String::new()).await
}

pub(crate) async fn http_call(method: http::Method, url: &str, body: String) -> Result<String, String> {
    let call = async {
        let request = http::Request::builder().method(method).uri(url).body(Full::new(Bytes::from(body)))?;
        let response = Client::builder(TokioExecutor::new()).build_http().request(request).await?;
        let status = response.status();
        let text = String::from_utf8_lossy(&response.into_body().collect().await?.to_bytes()).into_owned();
        let result: Result<_, Box<dyn std::error::Error + Send + Sync>> =
            if status.is_success() { Ok(text) } else { Err(format!("{status}: {text}").into()) };
        result
    };
    match tokio::time::timeout(HTTP_TIMEOUT, call).await {
        Ok(result) => result.map_err(|error| format!("{url}: {error}")),
        Err(_) => Err(format!("{url}: no answer in {HTTP_TIMEOUT:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_port_can_be_listened_on_but_not_reserved_again() {
        let port = Port::reserve();
        assert!(Port::try_reserve(port.number()).is_err());
        std::net::TcpListener::bind(port.address()).unwrap();
    }

    #[test]
    fn a_port_with_a_listener_is_not_reserved() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(Port::try_reserve(listener.local_addr().unwrap().port()).is_err());
    }
}
