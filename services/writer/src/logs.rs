//! Making the streams of a subscription, as a subscriber may create nothing on NATS itself.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, DiscardPolicy};
use kubebus_bus::{Bus, Error, random_id};
use kubebus_protocol::{
    Code, Done, Name, Refusal, refusal,
    subscription::{DEFINITION, Definition, LOG_ID},
};
use serde_json::json;

use crate::admit::Policy;

/// What the store must have left, beyond all that is reserved, for members and feeds.
const SPARE: i64 = 64 << 20;

pub(crate) async fn provide(
    (bus, policy): (Bus, Policy),
    name: Name,
    definition: Definition,
) -> Result<Done, Refusal> {
    policy.check(&name)?;
    if policy.profile(&name).is_some() {
        return Err(refusal!(NotAllowed, "{name} is the name of a built-in worker; choose another"));
    }
    // To NATS, 0 means that there is no limit.
    if definition.retain_seconds == 0 || !(1 << 20..=1 << 40).contains(&definition.max_bytes) {
        return Err(refusal!(Invalid, "a log needs an age, and a size between 1 MiB and 1 TiB"));
    }
    let subjects = bus.subjects();
    let stream = |stream: String, prefix: String, bytes: u64| Config {
        max_bytes: bytes.cast_signed(),
        allow_atomic_publish: true,
        ..bus.stream_config(&stream, &format!("{prefix}>"))
    };
    let log = Config {
        max_age: Duration::from_secs(definition.retain_seconds),
        metadata: [(DEFINITION.into(), json!(definition).to_string()), (LOG_ID.into(), random_id())].into(),
        ..stream(subjects.log_stream(&name), subjects.log_prefix(&name), definition.max_bytes)
    };
    let checkpoint = Config {
        max_messages_per_subject: 1,
        allow_message_ttl: true,
        discard: DiscardPolicy::New,
        ..stream(subjects.checkpoint_stream(&name), subjects.checkpoint_prefix(&name), definition.max_bytes)
    };
    for config in [log, checkpoint] {
        make(&bus, config).await.map_err(|error| match error {
    Error::JetStream { ref description, .. } if description.contains("insufficient storage") => {
        let mib = (2 * definition.max_bytes.cast_signed() + SPARE) >> 20;
        refusal!(TooLarge, "{name} needs {mib} MiB of NATS's store, which has less left; lower --max-mib, or give NATS more storage")
    }
    error => Refusal::new(Code::Unavailable, error),
})?;
    }
    Ok(Done::default())
}

/// Makes a stream, or gives one that exists the limits and the definition of `wanted`.
///
/// NATS reserves a stream's `max_bytes`, and refuses what it cannot reserve. A client cannot see a server's
/// limit, so asking for [`SPARE`] more at first is how to know that the stream can never fill the store.
async fn make(bus: &Bus, wanted: Config) -> Result<(), Error> {
    let with_spare = |config: &Config| Config { max_bytes: wanted.max_bytes + SPARE, ..config.clone() };
    let stored = match bus.stream_info(&wanted.name).await {
        Err(Error::NoStream) => {
            bus.create_stream(&with_spare(&wanted)).await?;
            bus.stream_info(&wanted.name).await?.config
        }
        info => info?.config,
    };
    let mut changed = Config { max_bytes: wanted.max_bytes, max_age: wanted.max_age, ..stored.clone() };
    changed.metadata.extend(wanted.metadata.get(DEFINITION).map(|text| (DEFINITION.into(), text.clone())));
    if changed == stored {
        return Ok(());
    }
    // NATS refuses a window that is longer than the age, and chooses one that is not.
    changed.duplicate_window = Duration::ZERO;
    if changed.max_bytes > stored.max_bytes {
        bus.update_stream(&with_spare(&changed)).await?;
    }
    bus.update_stream(&changed).await
}
