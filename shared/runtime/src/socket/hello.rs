//! Declaring a worker from its hello.

use std::sync::Arc;

use futures::FutureExt;
use kubebus_protocol::Feed;
use kubebus_webhook::Refusal;
use serde_json::json;

use super::{
    connection::Connection,
    messages::{Declared, Greeting, Head, Message, PROTOCOL, Role, decode},
    objects::{Cached, Kept, Narrowing, Source, to_json},
    passes::Remote,
};
use crate::{
    api::Worker,
    cache::Store,
    model::{Key, Managed},
};

const MAX_FEEDS: usize = 256;

pub(super) fn declare(
    name: &str,
    line: &str,
    connection: &Arc<Connection>,
) -> Result<(Worker, Remote), String> {
    // A newer hello may have fields that are refused below, so this comes first.
    if let Some(newer) = Head::of(line)?.protocol.filter(|protocol| *protocol > PROTOCOL) {
        return Err(format!(
            "the worker speaks protocol {newer}, and this kubebus only {PROTOCOL}; upgrade kubebus"
        ));
    }
    let Greeting::Hello(hello) = decode(line)?;
    let managed = hello.feeds.iter().filter(|feed| feed.role == Role::Manage).count();
    let has_work = |feed: &Declared| !feed.keys.is_empty() || feed.validate;
    if hello.protocol != PROTOCOL {
        return Err(format!("the worker's hello lacks `protocol`, which must be {PROTOCOL}"));
    } else if hello.feeds.len() > MAX_FEEDS {
        return Err(format!("the worker declares more than {MAX_FEEDS} feeds"));
    } else if managed > 1 {
        return Err("the worker manages more than one feed, but a key cannot say which it is from".into());
    } else if managed == 0 && !hello.feeds.iter().any(has_work) {
        return Err(
            "none of the worker's feeds has keys, so no pass would ever run; give one the key `self`".into(),
        );
    }
    let mut worker = Worker::new(name, &hello.version);
    if let Some(passes) = hello.concurrency {
        worker = worker.concurrency(passes.into());
    }
    for right in hello.rights {
        let feed = Feed::new(&right.api_version, &right.kind).namespace(&right.namespace);
        worker.grants.set_plural(&feed, &right.plural);
        worker.grants.allow(&feed, &right.subresource, right.verb);
    }
    let managed = hello.feeds.iter().position(|feed| feed.role == Role::Manage);
    let stores = hello.feeds.into_iter().enumerate().map(|(place, feed)| {
        follow(&mut worker, place, feed, connection)
            .map_err(|why| format!("feed {place} of the worker: {why}"))
    });
    let stores = stores.collect::<Result<_, _>>()?;
    Ok((worker, Remote { connection: connection.clone(), stores, managed }))
}

fn follow(
    worker: &mut Worker,
    place: usize,
    declared: Declared,
    connection: &Arc<Connection>,
) -> Result<Store<Managed<Kept>>, String> {
    let feed = declared.feed();
    feed.validate().map_err(|error| error.to_string())?;
    let Declared { plural, role, fields, keys, indexes, finalizers, validate, .. } = declared;
    let is_managed = role == Role::Manage;
    let is_path =
        |path: &&String| !path.split('.').any(str::is_empty) && !path.contains(['[', '*', ',', ' ']);
    let mut paths = fields.iter().flatten().chain(keys.iter().chain(&indexes).filter_map(Source::path));
    let is_lacking = |path: &&String| {
        let top = path.split('.').next().unwrap_or_default().to_lowercase();
        feed.metadata_only && !["metadata", "apiversion", "kind"].contains(&&*top)
    };
    if let Some(path) = paths.find(is_lacking) {
        return Err(format!("a metadata-only feed never has {path}"));
    } else if is_managed && feed.metadata_only {
        return Err("a managed feed cannot be metadata-only, since the runtime needs its status".into());
    } else if let Some(path) = fields.iter().flatten().find(|path| !is_path(path)) {
        return Err(format!("{path:?} is no path of a field; write it as in spec.containers.image"));
    } else if !is_managed && !finalizers.is_empty() {
        return Err("only a managed feed can have a clean-up".into());
    }
    worker.grants.set_plural(&feed, &plural);
    if validate {
        judge_remotely(worker, feed.clone(), place, connection.clone());
    }
    let mut declaration =
        worker.feed(feed).keys(|object: &Cached| Vec::from_iter(object.keys.iter().cloned().map(Key::from)));
    for (at, source) in indexes.iter().enumerate() {
        // A process has one hello, so this leak is bounded.
        declaration = declaration.index(source.name.clone().leak(), move |object| object.values[at].clone());
    }
    let narrowing = Narrowing { fields, keys, indexes, is_managed };
    declaration.shape.narrow = Some(Box::new(move |object| narrowing.keep(object)));
    let store = match role {
        Role::Watch => declaration.build(),
        Role::Manage => declaration.managed().build(),
        Role::Own => declaration.owned().build(),
    };
    for finalizer in finalizers {
        let (connection, name) = (connection.clone(), finalizer.clone());
        worker.clean_up(&store, &finalizer, move |object| {
            let object: serde_json::Value = serde_json::from_str(&to_json(&object)).unwrap_or_default();
            let job = json!({"type": "clean_up", "feed": place, "finalizer": name, "object": object});
            let connection = connection.clone();
            async move { finish(&connection, job).await? }
        });
    }
    Ok(store)
}

fn judge_remotely(worker: &mut Worker, feed: Feed, place: usize, connection: Arc<Connection>) {
    worker.hooks.validating.push((
        feed,
        Box::new(move |request, _| {
            let job = json!({"type": "validate", "feed": place, "object": request.object, "old": request.old_object});
            let connection = connection.clone();
            async move {
                let verdict = finish(&connection, job).await.map_err(|why| {
                    tracing::warn!("a validation failed: {why}");
                    Refusal::Unknown("the worker failed, as its log says".into())
                });
                verdict?.map_err(Refusal::Invalid)
            }
            .boxed()
        }),
    ));
}

/// Runs a job that has no reads. The inner error is the worker's refusal, and the outer one a failure.
async fn finish(connection: &Connection, job: serde_json::Value) -> Result<Result<(), String>, String> {
    match connection.begin(job).await?.next().await? {
        Message::Done {} => Ok(Ok(())),
        Message::Refusal { message } => Ok(Err(message)),
        Message::Failure { message } => Err(message),
        _ => Err("the worker must end this job with `done`, `refusal` or `failure`".into()),
    }
}
