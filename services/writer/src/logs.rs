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

/// What the store must have left, beyond all that is reserved: half for the feed's history, which the watcher makes
/// later, and half for members and feeds.
const SPARE: i64 = 128 << 20;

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
        // Each message is a rollup of its subject. With a limit of one for each subject instead, a crash of
        // NATS would revive deleted objects.
        allow_rollup: true,
        allow_message_ttl: true,
        discard: DiscardPolicy::New,
        ..stream(subjects.checkpoint_stream(&name), subjects.checkpoint_prefix(&name), definition.max_bytes)
    };
    let made = async {
        // The first stream is tried with room for both, so that a refusal leaves everything as it was.
        let reserved = match bus.stream_info(&log.name).await {
            Err(Error::NoStream) => 0,
            info => info?.config.max_bytes,
        };
        make(&bus, checkpoint, SPARE + (log.max_bytes - reserved).max(0)).await?;
        make(&bus, log, SPARE).await
    };
    match made.await {
        Ok(()) => Ok(Done::default()),
        Err(Error::JetStream { description, .. }) if description.contains("insufficient storage") => {
            let mib = (2 * definition.max_bytes.cast_signed() + SPARE) >> 20;
            let fix = "lower --max-mib, or give NATS more storage";
            Err(refusal!(TooLarge, "{name} needs {mib} MiB of NATS's store, which has less left; {fix}"))
        }
        Err(error) => Err(Refusal::new(Code::Unavailable, error)),
    }
}

/// Makes a stream, or gives one that exists the limits and the definition of `wanted`.
///
/// NATS reserves a stream's `max_bytes`, and refuses what it cannot reserve. A client cannot see a server's
/// limit, so asking for `spare` more at first is how to know that so much is left.
async fn make(bus: &Bus, wanted: Config, spare: i64) -> Result<(), Error> {
    let with_spare = |config: &Config| Config { max_bytes: wanted.max_bytes + spare, ..config.clone() };
    let info = match bus.stream_info(&wanted.name).await {
        Err(Error::NoStream) => {
            bus.create_stream(&with_spare(&wanted)).await?;
            bus.stream_info(&wanted.name).await?
        }
        info => info?,
    };
    let stored = info.config;
    // A checkpoint that is cut down loses objects, and one that is full can no longer be replaced.
    let needed = if wanted.discard == DiscardPolicy::New { 2 * info.state.bytes.cast_signed() } else { 0 };
    let max_bytes = wanted.max_bytes.max(needed.min(stored.max_bytes));
    let mut changed = Config { max_bytes, max_age: wanted.max_age, ..stored.clone() };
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
