//! `kubebus console`.

mod browser;
mod pages;

use kubebus_sandbox::{Port, eventually, http_get};

use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    pages::register(suite);
    suite.test(it_changes_nothing_refuses_a_foreign_host_and_outlasts_nats);
}

async fn it_changes_nothing_refuses_a_foreign_host_and_outlasts_nats() {
    let sandbox = crate::sandbox().without_control_plane().start().await;
    sandbox.nats().stop().await;
    let port = Port::reserve();
    let console = sandbox.kubebus(["console", "--addr", &port.to_string()]).start().await;
    let shows = async |parts: &[&str]| {
        eventually(&format!("{parts:?}"), async || {
            let page = http_get(&format!("http://{port}/")).await?;
            if parts.iter().all(|part| page.contains(part)) { Ok(page) } else { Err(page) }
        })
        .await
    };
    shows(&["NATS is away", "Nothing has been read", "check NATS_URL"]).await;
    sandbox.nats().start().await;
    assert!(!shows(&["Nothing is running", "kubebus up"]).await.contains("NATS is away"));
    sandbox.nats().kill();
    shows(&["NATS is away", "This is how things were", "kubebus up"]).await;

    kubebus_telemetry::install_crypto_provider();
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let paths = [
        "",
        "feeds",
        "audit?since=x&kind=/&worker=%3C",
        "pools",
        "workers/%00",
        "object",
        "object?kind=.&name=%3E",
    ];
    for url in paths.map(|path| format!("http://{port}/{path}")) {
        let page = http.get(&url).send().await.unwrap();
        assert_eq!(page.status(), 200, "{url}");
        assert!(
            page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'")
        );
        assert_eq!(http.get(&url).header("host", "rebound.example").send().await.unwrap().status(), 403);
        assert_eq!(http.post(&url).send().await.unwrap().status(), 405);
    }

    sandbox.nats().start().await;
    eventually("it to recover", async || !shows(&[]).await.contains("NATS is away")).await;
    assert!(console.terminate().await.success());
    assert_eq!(sandbox.nats().nodes()[0].monitor("jsz").await["streams"], 0);
}
