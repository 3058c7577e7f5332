//! `/healthz`, `/readyz` and `/metrics`.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;

use crate::{Error, Health, Task};

/// Listens on `address`. `[::]` stands for every address of both families, and works on a kernel without IPv6 too.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) => TcpListener::bind(without_ipv6(address, error)?).await,
        listener => listener,
    }
}

fn without_ipv6(address: SocketAddr, error: io::Error) -> io::Result<SocketAddr> {
    let applies =
        address.ip() == Ipv6Addr::UNSPECIFIED && error.raw_os_error() == Some(nix::libc::EAFNOSUPPORT);
    if applies { Ok((Ipv4Addr::UNSPECIFIED, address.port()).into()) } else { Err(error) }
}

fn verdict(problems: &[String]) -> (StatusCode, String) {
    match problems {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    }
}

pub(crate) async fn serve(address: SocketAddr, health: Health, registry: Registry) -> Result<(), Error> {
    let listener = listen(address).await.map_err(|error| Error::Listen(address, error))?;
    tracing::info!("serving health and metrics on http://{}", listener.local_addr().unwrap_or(address));
    let for_liveness = health.clone();
    let alive = move || async move { verdict(&for_liveness.reasons_to_restart()) };
    let ready = move || async move { verdict(&health.problems()) };
    let metrics = move || async move {
        match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        }
    };
    let routes = Router::new()
        .route("/healthz", get(alive))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    Task::spawn("HTTP endpoints", axum::serve(listener, routes).into_future()).detach();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_lack_of_ipv6_turns_every_address_into_every_ipv4_address() {
        let instead = |address: &str, code| {
            without_ipv6(address.parse().unwrap(), io::Error::from_raw_os_error(code)).ok()
        };
        assert_eq!(instead("[::]:80", nix::libc::EAFNOSUPPORT), "0.0.0.0:80".parse().ok());
        assert_eq!(instead("[::]:80", nix::libc::EADDRINUSE), None);
        assert_eq!(instead("[::1]:80", nix::libc::EAFNOSUPPORT), None);
    }
}
