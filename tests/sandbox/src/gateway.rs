//! An HTTP proxy in front of the real API server, which answers some calls itself as an ingress might.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use http::Response;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::net::Port;
use crate::{Proxy, Sandbox};

type Rule = Box<dyn FnMut(&str) -> Option<Response<String>> + Send>;

/// Passes calls on as the administrator, until it is dropped.
pub struct Gateway {
    kubeconfig: PathBuf,
    rule: Arc<Mutex<Rule>>,
    front: Proxy,
    _port: Port,
    task: JoinHandle<()>,
}

impl Sandbox {
    /// Starts a gateway that passes every call on.
    pub async fn gateway(&self) -> Gateway {
        let rule = Arc::new(Mutex::<Rule>::new(Box::new(|_| None)));
        let client = self.api().client();
        let current = rule.clone();
        let serve = move |request| serve(client.clone(), current.clone(), request);
        let port = Port::reserve();
        let listener = TcpListener::bind(port.address()).await.expect("listen for the gateway");
        let routes = axum::Router::new().fallback(serve);
        let task = tokio::spawn(async { axum::serve(listener, routes).await.expect("serve the gateway") });
        let front = Proxy::start(port.address()).await;
        let config = json!({
            "current-context": "gateway",
            "clusters": [{"name": "gateway", "cluster": {"server": format!("http://{}", front.address())}}],
            "users": [{"name": "gateway", "user": {}}],
            "contexts": [{"name": "gateway", "context": {"cluster": "gateway", "user": "gateway"}}],
        });
        Gateway {
            kubeconfig: self.write_file("kubeconfig", &config.to_string()),
            rule,
            front,
            _port: port,
            task,
        }
    }
}

async fn serve(client: kube::Client, rule: Arc<Mutex<Rule>>, request: Request) -> Response<Body> {
    let (mut head, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let own_answer = rule.lock()(&format!("{} {}", head.method, head.uri));
    if let Some(answer) = own_answer {
        return answer.map(Body::from);
    }
    head.headers.remove(http::header::HOST);
    match client.send(http::Request::from_parts(head, body.into())).await {
        Ok(response) => response.map(Body::new),
        Err(error) => Gateway::answer(502, &error.to_string()).map(Body::from),
    }
}

impl Gateway {
    /// A kubeconfig that goes through it.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// From now on `rule` sees each call, as in `GET /api/v1/pods?limit=500`, and may give the answer.
    pub fn intercept(&self, rule: impl FnMut(&str) -> Option<Response<String>> + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }

    /// Passes every call on again.
    pub fn heal(&self) {
        self.intercept(|_| None);
    }

    /// Closes the open connections, and so ends every watch.
    pub fn hang_up(&self) {
        self.front.cut();
        self.front.heal();
    }

    /// An answer with this status and body.
    pub fn answer(code: u16, body: &str) -> Response<String> {
        Response::builder().status(code).body(body.into()).expect("a valid status")
    }

    /// A 429 that asks for a wait of so many seconds.
    pub fn too_many_requests(seconds: u32) -> Response<String> {
        let mut answer = Self::answer(429, "Too many requests, please try again later.");
        answer.headers_mut().insert(http::header::RETRY_AFTER, seconds.into());
        answer
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.task.abort();
    }
}
