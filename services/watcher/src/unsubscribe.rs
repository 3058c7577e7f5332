//! Deleting what a subscription has stored. The watcher does it, as no other service may delete a stream.

use kubebus_bus::{Bus, Error};
use kubebus_protocol::{Code, Done, Name, Refusal, refusal};

pub(crate) async fn delete(bus: Bus, name: Name) -> Result<Done, Refusal> {
    let subjects = bus.subjects();
    let log = subjects.log_stream(&name);
    let unavailable = |error| Refusal::new(Code::Unavailable, error);
    // Without this, the name of a worker would have its bucket deleted.
    match bus.stream_state(&log).await {
        Err(Error::NoStream) => return Err(refusal!(NotFound, "there is no subscription named {name}")),
        state => state.map_err(unavailable)?,
    };
    // The log goes last, so that an attempt that fails can be repeated.
    for stream in [subjects.checkpoint_stream(&name), format!("KV_{}", subjects.bucket(&name)), log] {
        bus.delete_stream(&stream).await.map_err(unavailable)?;
    }
    tracing::info!("deleted the subscription {name}");
    Ok(Done::default())
}
