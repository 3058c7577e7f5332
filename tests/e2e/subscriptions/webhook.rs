//! `--webhook`.

use std::sync::Arc;

use axum::{Router, body::Bytes};
use http::{HeaderMap, StatusCode, Uri};
use kubebus_sandbox::{Port, eventually, eventually_eq};
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Rig,
    consumer::{checked, told},
};

const TOKEN: &str = "token-7f3a9c";

/// A receiver that answers each event with the status that `judge` gives.
struct Receiver {
    posts: Arc<Mutex<Vec<Post>>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

struct Post {
    path: String,
    headers: HeaderMap,
    event: Value,
    status: u16,
}

impl Receiver {
    async fn start(
        port: &Port,
        judge: impl Fn(&Value, &HeaderMap) -> u16 + Clone + Send + Sync + 'static,
    ) -> Self {
        let posts = Arc::<Mutex<Vec<Post>>>::default();
        let noted = posts.clone();
        let routes = Router::new().fallback(async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            let event = checked(&body);
            let status = judge(&event, &headers);
            noted.lock().push(Post { path: uri.path().into(), headers, event, status });
            (StatusCode::from_u16(status).unwrap(), [("location", "/elsewhere")])
        });
        let listener = tokio::net::TcpListener::bind(port.address()).await.unwrap();
        Self {
            posts,
            _server: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())),
        }
    }

    /// What was accepted about one object.
    fn accepted(&self, name: &str) -> Vec<String> {
        let posts = self.posts.lock();
        let accepted = posts.iter().filter(|post| post.status == 200 && post.event["data"]["name"] == name);
        accepted.map(|post| told(&post.event)).collect()
    }
}

pub async fn one_that_was_down_gets_every_event_in_order(rig: &Rig) {
    let space = rig.space("my-hook").await;
    let port = Port::reserve();
    // As Windows's editors save it.
    let file = rig.sb.write_file("headers", "\u{feff}Authorization: Bearer old\r\n");
    let flags = format!(" --webhook=http://{port}/{TOKEN} --webhook-headers-file={}", file.display());
    let mut subscriber = space.subscribe(&flags).start().await;
    for name in ["a", "b"] {
        space.put(name, "1").await;
        space.put(name, "2").await;
        space.delete(name).await;
    }
    let findings = eventually("a problem", async || {
        Some(rig.findings().await).filter(|found| found.contains("my-hook holds up 2 objects"))
    })
    .await;

    let receiver =
        Receiver::start(
            &port,
            |_, headers| if headers["authorization"] == format!("Bearer {TOKEN}") { 200 } else { 401 },
        )
        .await;
    eventually("a post with the old token", async || !receiver.posts.lock().is_empty()).await;
    std::fs::write(&file, format!("Authorization: Bearer {TOKEN}")).unwrap();
    for name in ["a", "b"] {
        let expected =
            [format!("created {name} >1"), format!("updated {name} 1>2"), format!("deleted {name} 2>")];
        eventually_eq("the events", expected, async || receiver.accepted(name)).await;
    }
    {
        let posts = receiver.posts.lock();
        assert!(
            posts.iter().any(|post| post.status == 200 && post.event == posts[0].event),
            "a retry is the same event"
        );
        assert_eq!(posts[0].headers["content-type"], "application/cloudevents+json");
        assert_eq!(posts[0].headers["traceparent"], posts[0].event["traceparent"].as_str().unwrap());
    }
    subscriber.terminate().await;
    let status = rig.kubebus("status -o json").output().await.success();
    assert!(![subscriber.log(), findings, status].concat().contains(TOKEN));

    subscriber.restart();
    space.put("a", "3").await;
    eventually("the next event", async || receiver.accepted("a").last().unwrap() == "created a >3").await;
    assert_eq!(
        [receiver.accepted("a").len(), receiver.accepted("b").len()],
        [4, 3],
        "a restart repeats nothing"
    );
}

pub async fn an_event_that_is_rejected_holds_up_only_its_object(rig: &Rig) {
    let space = rig.space("my-picky").await;
    let port = Port::reserve();
    let is_mended = Arc::new(Mutex::new(false));
    let mended = is_mended.clone();
    let receiver =
        Receiver::start(
            &port,
            move |event, _| if told(event) == "updated bad 1>2" && !*mended.lock() { 500 } else { 200 },
        )
        .await;
    let mut subscriber = space.subscribe(&format!(" --webhook=http://{port}")).start().await;
    for value in ["1", "2", "3"] {
        space.put("bad", value).await;
        space.put("good", value).await;
    }
    eventually_eq("the other object's events", 3, async || receiver.accepted("good").len()).await;
    eventually("a problem", async || {
        let findings = rig.findings().await;
        findings.contains("my-picky holds up 1 object, first my-picky/bad")
            && findings.contains("it answers 500")
    })
    .await;
    assert_eq!(subscriber.metrics().await.sum("kubebus_subscription_stuck", &[]), 1.0);
    assert_eq!(receiver.accepted("bad"), ["created bad >1"]);

    subscriber.terminate().await;
    *is_mended.lock() = true;
    subscriber.restart();
    eventually_eq("the rest", ["created bad >1", "updated bad 1>2", "updated bad 2>3"], async || {
        receiver.accepted("bad")
    })
    .await;
    assert_eq!(receiver.accepted("good").len(), 3);
}

pub async fn a_redirect_is_not_followed(rig: &Rig) {
    let space = rig.space("my-redirect").await;
    let port = Port::reserve();
    let receiver = Receiver::start(&port, |_, _| 307).await;
    space.put("a", "1").await;
    let subscriber = space.subscribe(&format!(" --webhook=http://{port}/here")).start().await;
    subscriber.logged("307 Temporary Redirect, and redirects are not followed").await;
    assert!(receiver.posts.lock().iter().all(|post| post.path == "/here"));
}

pub async fn an_authority_of_ones_own_is_trusted(rig: &Rig) {
    let space = rig.space("my-tls").await;
    let port = Port::reserve();
    let receiver = Receiver::start(&port, |_, _| 200).await;
    let front = rig.sb.tls_front(port.address(), false).await;
    space.put("a", "1").await;
    let flags = format!(" --webhook={}", front.url());
    let doubting = space.subscribe(&flags).start().await;
    doubting.logged("certificate").await;
    doubting.terminate().await;
    let _trusting = space.subscribe(&flags).arg("--webhook-ca-file").arg(rig.sb.ca_file()).start().await;
    eventually_eq("the event", ["sync a >1"], async || receiver.accepted("a")).await;
}
