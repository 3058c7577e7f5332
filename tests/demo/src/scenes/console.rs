//! The console, started first so that the rest of the demo can be watched in it.

use kubebus_sandbox::{eventually, http_get};

use crate::stage::Stage;

pub async fn open(stage: &mut Stage) {
    stage.title(&format!("Watch the demo in the console: {}", stage.console_url()));
    let mut args = vec!["console".into(), format!("--addr={}", stage.console)];
    args.extend(stage.jaeger.as_ref().map(|jaeger| format!("--trace-url={}", jaeger.url())));
    stage.start(&Vec::from_iter(args.iter().map(String::as_str))).await;
}

/// Checks that it shows what the other scenes have started.
pub async fn play(stage: &mut Stage) {
    let url = stage.console_url();
    let shows_all =
        |page: String| ["lease-renewer", "my-releases", "writes/min"].iter().all(|part| page.contains(part));
    eventually("the console to show the pipeline", async || http_get(&url).await.is_ok_and(shows_all)).await;
}
