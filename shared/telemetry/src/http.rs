//! `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

use crate::{Error, Health, Task};

fn verdict(problems: &[String]) -> (StatusCode, String) {
    match problems {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    }
}

pub(crate) async fn serve(address: SocketAddr, health: Health, registry: Registry) -> Result<(), Error> {
    let listener =
        tokio::net::TcpListener::bind(address).await.map_err(|error| Error::Listen(address, error))?;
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
