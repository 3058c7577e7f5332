//! Past the writer's limits there is a clear refusal, and its memory stays bounded.

use futures::{StreamExt, stream};
use kubebus_runtime::{Code, Intent, Target, Writer};

use super::*;
use crate::harness::Suite;

/// The limits for one worker add up to under half of this. The flood is twice this.
const MEMORY_CAP: u64 = 300 << 20;

pub fn register(suite: &mut Suite) {
    suite.test(heavy_and_flooding_intents_are_refused_under_a_memory_cap);
}

async fn heavy_and_flooding_intents_are_refused_under_a_memory_cap() {
    let sb = crate::sandbox().start().await;
    let (proxy, kubeconfig) = sb.control_plane().proxy().await;
    let command = sb.kubebus(["writer", "--allow-worker=flood", "--write-budget=off"]);
    let service = command.kubeconfig(kubeconfig).start().await;
    let writer = Writer::new(connect(&sb.nats_url(), "flood", Role::Worker).await, "");
    let create = |data: Value| writer.send(Intent::create(config_map("default", "a", data)));

    // 900 kB on the wire, and 200 MB as a tree.
    let heavy = create(json!(vec![json!({"": null}); 300_000])).await.unwrap_err();
    assert_eq!(heavy.code, Code::TooLarge, "{heavy}");
    assert!(heavy.message.contains("too many values"), "{heavy}");

    let nested = (0..200).fold(Value::Null, |inner, _| json!([inner]));
    let deep = create(nested).await.unwrap_err();
    assert_eq!(deep.code, Code::Invalid, "{deep}");
    assert!(deep.message.contains("depth"), "{deep}");

    proxy.stall();
    let large = json!({"k": "x".repeat(500_000)});
    let flood = stream::repeat(&large).map(|data| create(data.clone())).take(1200).buffer_unordered(400);
    let refusals: Vec<_> = flood.map(Result::unwrap_err).collect().await;
    let full =
        refusals.iter().filter(|it| it.code == Code::Busy && it.message.contains("queue for flood is full"));
    assert!(full.count() > 0, "{:?}", refusals.last());
    assert!(service.peak_rss() < MEMORY_CAP, "the writer took {} MiB", service.peak_rss() >> 20);

    proxy.heal();
    let namespace = || writer.get::<Value>(Target::new("v1", "Namespace", "", "default"));
    kubebus_sandbox::eventually("the writer to serve again", async || namespace().await).await;
}
