//! What must hold before a replica may keep the log. Waiting mends some of it, and the rest is refused.

use std::{collections::BTreeSet, time::Duration};

use kubebus_bus::{Backoff, Bus, Error, Roster, View};
use kubebus_protocol::{
    Done, Feed,
    inspect::{Kind, Lookup},
    subscription::{DEFINITION, Definition, SUBSCRIBE},
};
use kubebus_telemetry::Check;
use tokio::time::sleep;

use crate::{Options, Subscription, source};

const MAX_FIELDS: usize = 64;
const POLL: Duration = Duration::from_millis(50);

/// Repeats a request until it is answered, or refused for good.
async fn persist<T>(check: &Check, request: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    let mut backoff = Backoff::up_to(Duration::from_secs(2));
    loop {
        match request().await {
            Err(Error::Refused(refusal)) if !refusal.code.is_transient() => return Err(refusal.into()),
            Err(error) => check.fail(format_args!("{error}; retrying")),
            answer => return answer,
        }
        backoff.wait().await;
    }
}

/// Turns the command line into a definition whose feed the watcher accepts.
pub(crate) async fn define(bus: &Bus, options: &Options, check: &Check) -> Result<Definition, Error> {
    let spelling = &options.kind;
    if spelling.contains([',', '/']) {
        return Err(Error::Config(format!(
            "{spelling:?} is not one kind: write it as pods or deployments.apps"
        )));
    }
    if options.field.len() > MAX_FIELDS {
        return Err(Error::Config(format!("a subscription can have at most {MAX_FIELDS} fields")));
    }
    let lookup = Lookup { spelling: spelling.clone() };
    let kinds: Vec<Kind> = persist(check, async || bus.ask("watcher", "kind", &lookup).await).await?;
    let kind = kinds.first().ok_or_else(|| {
        Error::Config(format!("the cluster has no kind {spelling:?}; `kubectl api-resources` lists them"))
    })?;
    let mut feed =
        Feed::preferred(&kind.group, &kind.kind).labels(options.selector.clone().unwrap_or_default());
    if !kind.version.is_empty() {
        feed.version.clone_from(&kind.version);
    }
    if let Some(namespace) = options.namespace.as_ref().filter(|_| !options.all_namespaces) {
        if !kind.namespaced {
            return Err(Error::Config(format!(
                "{} is not namespaced; leave out --namespace",
                kind.kind_name()
            )));
        }
        feed = feed.namespace(namespace.as_str());
    }
    persist(check, async || source::want(bus, &feed).await).await?;

    let mut definition = Definition::default();
    definition.feed = feed;
    definition.fields = BTreeSet::from_iter(options.field.clone()).into_iter().collect();
    definition.retain_seconds = options.retain.as_secs();
    definition.max_bytes = u64::from(options.max_mib) << 20;
    definition.webhook = options.webhook.described();
    Ok(definition)
}

/// Has the writer make the log, or change it to fit the definition.
pub(crate) async fn provide(subscription: &Subscription) -> Result<(), Error> {
    subscription.bus.ask::<Done>("writer", SUBSCRIBE, &subscription.definition).await.map(drop)
}

/// Waits until no replica with another definition runs, and the log exists. Gives the member id that is admitted.
pub(crate) async fn admit(
    subscription: &Subscription,
    roster: &Roster,
    check: &Check,
) -> Result<String, Error> {
    let id = agree(subscription, roster).await?;
    persist(check, async || provide(subscription).await).await?;
    Ok(id)
}

/// Checks the definitions again whenever the replica has joined anew, since others may have started while it
/// counted as dead.
pub(crate) async fn stay_admitted(subscription: &Subscription, roster: &Roster, mut id: String) -> Error {
    let mut standing = subscription.member.standing();
    loop {
        _ = standing.wait_for(|standing| standing.id != id).await;
        subscription.member.cool();
        match agree(subscription, roster).await {
            Ok(admitted) => id = admitted,
            Err(error) => return error,
        }
        subscription.member.warm();
    }
}

/// Fails if a member with another definition renews its entry after this one has joined. One that is dead is
/// revoked instead.
async fn agree(subscription: &Subscription, roster: &Roster) -> Result<String, Error> {
    let mut joined = None;
    loop {
        sleep(POLL).await;
        let id = subscription.member.standing().borrow().id.clone();
        let view = roster.view();
        let view = view.borrow();
        let Some(own) = view.members.get(&id).filter(|_| view.synced) else { continue };
        let (_, since) = *joined
            .insert(joined.filter(|(loads, _)| *loads == view.loads).unwrap_or((view.loads, own.revision)));
        let rivals = Vec::from_iter(rivals(&view, &subscription.definition));
        match rivals.iter().find(|(revision, _)| *revision > since) {
            Some((_, what)) => {
                return Err(Error::Config(format!("{} is already running {what}", subscription.name())));
            }
            None if rivals.is_empty() => return Ok(id),
            None => {}
        }
    }
}

/// The revision of each member that is not a replica of this definition, and how it differs.
fn rivals(view: &View, ours: &Definition) -> impl Iterator<Item = (u64, String)> {
    view.active().filter_map(move |(id, seen)| {
        let what = match seen.entry.details.get(DEFINITION).and_then(|text| serde_json::from_str(text).ok()) {
            Some(theirs) => format!(
                "{} on {id}; give every replica the same flags, or stop that one first",
                difference(ours, &theirs)?
            ),
            None => format!("as a worker on {id}; choose another name"),
        };
        Some((seen.revision, what))
    })
}

fn difference(ours: &Definition, theirs: &Definition) -> Option<String> {
    Some(if (&ours.feed, &ours.fields) != (&theirs.feed, &theirs.fields) {
        format!("for {theirs}, not {ours},")
    } else if ours.webhook != theirs.webhook {
        "with another --webhook".into()
    } else if ours != theirs {
        format!("with --retain {}s --max-mib {}", theirs.retain_seconds, theirs.max_bytes >> 20)
    } else {
        return None;
    })
}
