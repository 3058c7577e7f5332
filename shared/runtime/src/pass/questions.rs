//! The worker's side of `kubebus keys` and `kubebus retry`.

use futures::{Stream, StreamExt};
use kubebus_bus::Bus;
use kubebus_protocol::{
    Target,
    keys::{Answer, Choice, MAX_LISTED, Question},
};
use tokio::time::Instant;

use super::troubles::{Entry, Troubles, oldest};
use crate::{cache::Registry, model::Key};

/// What an answer's key takes besides its texts, rounded up.
const ENTRY_BYTES: usize = 200;

pub(super) enum Asked {
    List(Question),
    Retry(Question),
}

/// The operators' questions. A shadow answers none.
pub(super) async fn listen(bus: &Bus) -> impl Stream<Item = Asked> + use<> {
    let subjects = [bus.subjects().keys(bus.identity()), bus.subjects().retry(bus.identity())];
    let mut subscribers = Vec::new();
    for subject in subjects.into_iter().filter(|_| !bus.is_shadow()) {
        subscribers.extend(bus.client().subscribe(subject).await);
    }
    futures::stream::select_all(subscribers).filter_map(|message| {
        let kind = if message.subject.ends_with(".retry") { Asked::Retry } else { Asked::List };
        std::future::ready(Bus::read(&message).ok().map(kind))
    })
}

/// The keys in trouble that `choice` means.
pub(super) fn chosen<'a>(troubles: &'a Troubles, registry: &Registry, choice: &Choice) -> Vec<Entry<'a>> {
    let Choice { state, namespace, text, keys, object } = choice;
    let is_about = |entry: &Entry, object: &Target| {
        let is_same = |other: &Target| {
            (other.kind_name(), &other.namespace, &other.name)
                == (object.kind_name(), &object.namespace, &object.name)
        };
        let is_namesake = *entry.key == Key::new(&object.namespace, &object.name);
        entry.object.is_some_and(is_same)
            || (is_namesake && stood_for(registry, entry.key).is_some_and(|own| is_same(&own)))
            || entry.cause().starts_with(&format!("{object} is unknown"))
    };
    let is_meant = |entry: &Entry| {
        let is_named = keys.iter().any(|key| key == entry.key.as_str());
        state.is_none_or(|state| state == entry.state)
            && (namespace.is_empty() || entry.key.namespace() == namespace)
            && (entry.key.as_str().contains(text) || entry.cause().contains(text))
            && (is_named || object.as_ref().map_or(keys.is_empty(), |object| is_about(entry, object)))
    };
    troubles.all(Instant::now()).filter(is_meant).collect()
}

/// The object that has a key's name, and stands for it.
fn stood_for(registry: &Registry, key: &Key) -> Option<Target> {
    let caches = registry.caches();
    let feed = caches.iter().find(|cache| cache.has_key(key) && cache.cached(key).object.is_some())?.feed();
    let api_version = format!("{}/{}", feed.group, feed.version);
    Some(Target::new(api_version.trim_start_matches('/'), &feed.kind, key.namespace(), key.name()))
}

/// Lists as many of the keys as are asked for and fit in `max_bytes`.
pub(super) fn list(
    troubles: &Troubles,
    registry: &Registry,
    question: &Question,
    max_bytes: usize,
) -> Answer {
    let chosen = chosen(troubles, registry, &question.choice);
    let mut answer = Answer::default();
    answer.total = chosen.len();
    let mut bytes = 0;
    for entry in oldest(chosen, question.limit.min(MAX_LISTED)) {
        let mut trouble = entry.describe(Instant::now());
        trouble.object = trouble.object.or_else(|| stood_for(registry, entry.key));
        let names =
            trouble.object.as_ref().map_or(0, |object| object.to_string().len() + object.api_version.len());
        bytes += ENTRY_BYTES + trouble.key.len() + trouble.why.len() + names;
        answer.keys.extend((bytes <= max_bytes).then_some(trouble));
    }
    answer
}
