//! The two services that every worker needs.

use crate::stage::Stage;

pub async fn play(stage: &mut Stage) {
    stage.title("The watcher puts changes on the bus, and the writer takes intents from it");
    stage.start(&["watcher", "--allow-kinds=*,Secret"]).await;
    // Pools can then apply objects, and the examples or any worker named my-something can join.
    stage.start(&["writer", "--allow-worker=pool-*,my-*", "--allow-kinds=*,Secret"]).await;
}
