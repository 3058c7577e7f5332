//! The console's routes, and what every request and answer goes through.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{
    HeaderValue, StatusCode,
    header::{
        CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
    },
    uri::Authority,
};
use tokio::{sync::Semaphore, time::Instant};

use super::{Console, Options, pages};

/// Even if some text escaped its escaping, it could run no script and load nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const PAGE_TIME: Duration = Duration::from_secs(15);
static RENDERING: Semaphore = Semaphore::const_new(16);

pub(super) fn routes(console: Arc<Console>) -> Router {
    let file = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(pages::pipeline::page))
        .route("/feeds", get(pages::feeds::page))
        .route("/workers/{name}", get(pages::worker::page))
        .route("/object", get(pages::object::page))
        .route("/audit", get(pages::audit::page))
        .route("/pools", get(pages::pools::page))
        .route("/console.css", file("text/css", include_str!("assets/console.css")))
        .route("/console.js", file("text/javascript", include_str!("assets/console.js")))
        .route("/icon.svg", file("image/svg+xml", include_str!("assets/icon.svg")))
        .fallback(get(pages::not_found))
        .layer(middleware::from_fn_with_state(console.clone(), guard))
        .with_state(console)
}

/// Another site can point its own name at this machine, and its pages could then read the console.
fn is_ours(host: &str, options: &Options) -> bool {
    let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else {
        return false;
    };
    let name = authority.host().trim_matches(['[', ']']);
    name.parse().is_ok_and(|address: IpAddr| address.is_loopback() || address == options.addr.ip())
        || options
            .allow_host
            .iter()
            .map(String::as_str)
            .chain(["localhost"])
            .any(|ours| ours.eq_ignore_ascii_case(name))
}

async fn guard(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    let host = request.headers().get(HOST).and_then(|host| host.to_str().ok());
    let mut response = if host.is_some_and(|host| is_ours(host, &console.options)) {
        *console.observer.visited.lock() = Some(Instant::now());
        let rendering = async {
            let _turn = RENDERING.acquire().await;
            next.run(request).await
        };
        let late = |_| {
            (StatusCode::SERVICE_UNAVAILABLE, "The console is busy, or NATS is slow. Try again.\n")
                .into_response()
        };
        tokio::time::timeout(PAGE_TIME, rendering).await.unwrap_or_else(late)
    } else {
        (StatusCode::FORBIDDEN, "Open the console as localhost, or name this host in --allow-host.\n")
            .into_response()
    };
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_ours_only_if_it_is_loopback_or_was_given() {
        let options = Options {
            addr: "10.0.0.7:80".parse().unwrap(),
            allow_host: vec!["ops.example".into()],
            trace_url: None,
        };
        for host in ["localhost", "LOCALHOST:9", "127.0.0.1:8090", "[::1]:1", "10.0.0.7", "ops.example:443"] {
            assert!(is_ours(host, &options), "{host}");
        }
        for host in [
            "",
            "evil.example",
            "localhost.evil.example",
            "127.0.0.1.evil.example",
            "a@localhost",
            "10.0.0.8",
        ] {
            assert!(!is_ours(host, &options), "{host}");
        }
    }
}
