//! The demo's scenes, one to a file. A scene starts its service, shows it at work, and suggests what to try.
//!
//! It waits for each result that it reports, so playing it is also what `--verify` checks.

mod clusters;
mod console;
mod events;
mod inspect;
mod mirrors;
mod nodes;
mod observe;
mod pipeline;
mod pods;
mod upgrade;

use crate::stage::Stage;

/// Plays every scene. Each finds what the earlier ones left.
pub async fn play(stage: &mut Stage) {
    console::open(stage).await;
    pipeline::play(stage).await;
    nodes::play(stage).await;
    upgrade::play(stage).await;
    clusters::play(stage).await;
    mirrors::play(stage).await;
    pods::play(stage).await;
    events::play(stage).await;
    inspect::play(stage).await;
    console::play(stage).await;
    // Last, so that Prometheus finds every service.
    observe::play(stage).await;
}
