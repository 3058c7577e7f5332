//! What a subscription remembers of its log, so that another replica can go on with it.
//!
//! The log forgets old events, so each object's last logged state is kept in a stream of its own, beside one
//! [`Checkpoint`]. It is written every few seconds. What is newer is read back from the end of the log.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use kubebus_bus::{Error, Outgoing, Replay, Start, StreamDetails, expiring, protocol_headers};
use kubebus_protocol::{
    Feed, codec,
    names::token,
    subscription::{Definition, LOG_ID},
};
use serde::{Deserialize, Serialize};

use crate::{
    Subscription,
    event::{self, Reason},
    logged::{Key, Logged, Version},
    source::Place,
    webhook::Cursor,
};

/// The last token of the checkpoint's own subject. Those of objects have two.
const OWN: &str = "checkpoint";

/// How far a log has got. It only grows, unless NATS loses something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Grows with each series of syncs.
    pub generation: u64,
    /// The sequence of the last event.
    pub sequence: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Checkpoint {
    /// The id of the log that this is about.
    pub log: String,
    pub progress: Progress,
    pub feed: Feed,
    pub fields: Vec<String>,
    /// How many objects the log has at this point.
    pub objects: usize,
    pub place: Option<Place>,
    /// For each consumer, the first event that it may still need.
    pub needs: BTreeMap<String, u64>,
    pub cursor: Cursor,
}

/// What a log is now.
#[derive(Default)]
pub(crate) struct Extent {
    pub id: String,
    pub first: u64,
    pub last: u64,
}

impl From<StreamDetails> for Extent {
    fn from(mut info: StreamDetails) -> Self {
        let id = info.config.metadata.remove(LOG_ID).unwrap_or_default();
        Self { id, first: info.state.first_sequence, last: info.state.last_sequence }
    }
}

/// How a new owner goes on with a log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Opening {
    /// With the next change.
    Resume,
    /// With syncs, as nothing was ever logged.
    First,
    /// With a gap, and then syncs.
    Gap(Reason),
}

fn opening(stored: Option<&Checkpoint>, log: &Extent, seen: Progress, definition: &Definition) -> Opening {
    let Some(stored) = stored else {
        return match (seen == Progress::default(), log.last) {
            (true, 0) => Opening::First,
            (true, _) => Opening::Gap(Reason::Interrupted),
            (false, _) => Opening::Gap(Reason::Lost),
        };
    };
    let at = stored.progress.sequence;
    if stored.log != log.id || log.last < at || (Progress { sequence: log.last, ..stored.progress }) < seen {
        Opening::Gap(Reason::Lost)
    } else if (&stored.feed, &stored.fields) != (&definition.feed, &definition.fields) {
        Opening::Gap(Reason::Redefined)
    } else if log.first > at + 1 {
        Opening::Gap(Reason::Overrun)
    } else {
        Opening::Resume
    }
}

/// Reads what the last owner left. The checkpoint that it gives is for `log` as that is now.
pub(crate) async fn load(
    subscription: &Subscription,
    log: &Extent,
) -> Result<(Checkpoint, Logged, Opening), Error> {
    let Subscription { bus, definition, .. } = subscription;
    let stream = bus.subjects().checkpoint_stream(subscription.name());
    let mut replay = Replay::open(bus, &stream, &[]).await?;
    let mut read = 0;
    let own = subject(subscription, OWN);
    let mut stored = None;
    let mut objects = BTreeMap::new();
    while !replay.is_caught_up() {
        match replay.next().await?.inspect(|delivery| read = delivery.sequence) {
            Some(delivery) if *delivery.subject == own => stored = codec::decode(&delivery.payload).ok(),
            Some(delivery) => objects.extend(codec::decode::<(Key, Version)>(&delivery.payload)),
            None => {}
        }
    }
    if bus.last_on(&stream, &subject(subscription, ">")).await?.is_some_and(|last| last.sequence > read) {
        return Err(Error::Broken("the checkpoint was read from a server that is behind"));
    }
    let seen = *subscription.seen.lock();
    let mut opening = opening(stored.as_ref(), log, seen, definition);
    let mut checkpoint = stored.unwrap_or_default();
    let mut logged = Logged::from_checkpoint(objects);
    if opening == Opening::Resume {
        opening = read_back(subscription, log, &mut checkpoint, &mut logged).await?;
    }
    if checkpoint.log != log.id {
        checkpoint = Checkpoint { progress: checkpoint.progress, ..Checkpoint::default() };
    }
    checkpoint.cursor.limit(log.last);
    checkpoint.log.clone_from(&log.id);
    checkpoint.progress =
        Progress { generation: checkpoint.progress.generation.max(seen.generation), sequence: log.last };
    checkpoint.feed.clone_from(&definition.feed);
    checkpoint.fields.clone_from(&definition.fields);
    Ok((checkpoint, logged, opening))
}

/// Takes in the events that are newer than the checkpoint.
async fn read_back(
    subscription: &Subscription,
    log: &Extent,
    checkpoint: &mut Checkpoint,
    logged: &mut Logged,
) -> Result<Opening, Error> {
    let at = checkpoint.progress.sequence;
    let mut objects = checkpoint.objects;
    let by_count = |is_whole| Ok(if is_whole { Opening::Resume } else { Opening::Gap(Reason::Lost) });
    if at == log.last {
        return by_count(logged.objects().len() == objects);
    }
    let mut replay =
        Replay::open_at(&subscription.bus, &subscription.log_stream(), &[], Start::After(at)).await?;
    for sequence in at + 1..=log.last {
        let delivery = replay.next().await?.ok_or(Error::Broken("the log lacks its last event"))?;
        if delivery.sequence != sequence {
            return Ok(Opening::Gap(Reason::Lost));
        }
        // A checkpoint follows the last sync at once, so any that is newer may not have been the last.
        let Some((key, version, place)) = event::read_change(&delivery) else {
            return Ok(Opening::Gap(Reason::Interrupted));
        };
        logged.set(&key, version);
        checkpoint.place = place;
        match event::split_subject(&delivery.subject).0 {
            "created" => objects += 1,
            "deleted" => objects = objects.saturating_sub(1),
            _ => {}
        }
    }
    by_count(logged.objects().len() == objects)
}

/// A message that takes the place of any other on its subject.
fn replacing(subscription: &Subscription, tokens: &str, body: Bytes) -> Outgoing {
    let mut headers = protocol_headers(None);
    headers.insert("Nats-Rollup", "sub");
    (subject(subscription, tokens), headers, body)
}

/// A message that holds nothing, and soon goes.
pub(crate) fn blank(subscription: &Subscription, tokens: &str) -> Outgoing {
    let (subject, headers, body) = replacing(subscription, tokens, Bytes::new());
    (subject, expiring(headers, Duration::from_secs(5)), body)
}

/// The messages that store the objects which have changed, and last of all the checkpoint.
pub(crate) fn messages(
    subscription: &Subscription,
    checkpoint: &Checkpoint,
    logged: &mut Logged,
) -> impl Iterator<Item = Outgoing> {
    let unsaved = logged.take_unsaved();
    let logged = &*logged;
    let body = |encoded: Result<Vec<u8>, _>| Bytes::from(encoded.unwrap_or_default());
    let objects = unsaved.into_iter().map(move |key| {
        let tokens = format!("{}.{}", token(&key.0), token(&key.1));
        let Some(version) = logged.objects().get(&key) else { return blank(subscription, &tokens) };
        replacing(subscription, &tokens, body(codec::encode(&(&key, version))))
    });
    objects.chain([replacing(subscription, OWN, body(codec::encode(checkpoint)))])
}

/// How far the log has got, if it has a checkpoint that is for this definition.
pub(crate) async fn progress(subscription: &Subscription) -> Result<Option<Progress>, Error> {
    let Subscription { bus, definition, .. } = subscription;
    let stream = bus.subjects().checkpoint_stream(subscription.name());
    let Some(stored) = bus.last_on(&stream, &subject(subscription, OWN)).await? else { return Ok(None) };
    let stored: Checkpoint = codec::decode(&stored.payload)?;
    let log = Extent::from(bus.stream_info(&subscription.log_stream()).await?);
    let fits = opening(Some(&stored), &log, Progress::default(), definition) == Opening::Resume;
    Ok(fits.then_some(Progress { sequence: log.last, ..stored.progress }))
}

fn subject(subscription: &Subscription, rest: &str) -> String {
    subscription.bus.subjects().checkpoint_prefix(subscription.name()) + rest
}

#[cfg(test)]
mod tests {
    use super::{Opening::*, Reason::*, *};

    #[test]
    fn a_log_is_resumed_only_if_nothing_is_missing_from_it() {
        let progress = |generation, sequence| Progress { generation, sequence };
        let stored = Checkpoint { log: "a".into(), progress: progress(2, 10), ..Checkpoint::default() };
        let open = |stored, id: &str, first, last, seen| {
            opening(stored, &Extent { id: id.into(), first, last }, seen, &Definition::default())
        };
        let nothing = Progress::default();
        assert_eq!(open(None, "a", 0, 0, nothing), First);
        assert_eq!(open(None, "a", 1, 3, nothing), Gap(Interrupted));
        assert_eq!(open(None, "b", 0, 0, progress(1, 0)), Gap(Lost), "everything was wiped");
        assert_eq!(open(Some(&stored), "a", 1, 12, progress(2, 12)), Resume);
        assert_eq!(open(Some(&stored), "a", 11, 10, progress(1, 99)), Resume, "old events have expired");
        assert_eq!(open(Some(&stored), "b", 1, 12, nothing), Gap(Lost), "the log was made again");
        assert_eq!(open(Some(&stored), "a", 1, 9, nothing), Gap(Lost), "the log was rolled back");
        assert_eq!(open(Some(&stored), "a", 1, 12, progress(2, 13)), Gap(Lost), "both were rolled back");
        assert_eq!(open(Some(&stored), "a", 12, 12, nothing), Gap(Overrun));
        let narrower = Checkpoint { fields: vec!["spec".into()], ..stored.clone() };
        assert_eq!(open(Some(&narrower), "a", 1, 10, nothing), Gap(Redefined));
    }
}
