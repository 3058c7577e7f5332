//! `kubebus tail`: follows a feed like any worker, and compares each object with its last version.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::ExitCode,
};

use futures::future::try_join_all;
use jiff::Timestamp;
use kubebus_bus::{
    Bus,
    feed::{Change, Sink, Status, feeds, follow},
};
use kubebus_protocol::{Diff, Feed, FeedState, Mark, Op, Selector, Target, codec};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;

use super::{
    Common, Format,
    print::{self, Page},
    selection::{self, Objects, Scope},
};
use crate::Error;

#[derive(clap::Args)]
#[group(id = "tail")]
pub struct Options {
    /// Kinds and names as kubectl takes them: pods, pods,deploy, pod db-0 or pod/db-0
    #[arg(required = true, value_name = "KIND [NAME]")]
    objects: Vec<String>,
    #[command(flatten)]
    scope: Scope,
    /// Only objects whose labels match, before or after the change
    #[arg(short = 'l', long, env = "KUBEBUS_TAIL_SELECTOR", value_name = "SELECTOR")]
    selector: Option<Selector>,
    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options) -> Result<ExitCode, Error> {
    let chosen = selection::parse(&options.objects)?;
    let bus = options.common.connect().await?;
    try_join_all(chosen.into_iter().map(|objects| tail(&bus, objects, &options))).await?;
    Ok(ExitCode::SUCCESS)
}

async fn tail(bus: &Bus, Objects { spelling, names }: Objects, options: &Options) -> Result<(), Error> {
    let kinds = super::kinds(bus, &spelling)
        .await
        .map_err(|error| format!("cannot look up {spelling:?}: {error}"))?;
    let kind = kinds.first().ok_or_else(|| super::no_such_kind(&spelling))?;
    let namespace = if kind.namespaced { options.scope.namespace() } else { "" };
    let mut wanted = Feed::preferred(&kind.group, &kind.kind).namespace(namespace);
    if !kind.version.is_empty() {
        wanted.version.clone_from(&kind.version);
    }
    let feed = shared(bus, &wanted).await?.unwrap_or_else(|| match &names[..] {
        [name] => wanted.clone().named(name),
        _ => wanted.clone(),
    });

    let (stop, stopped) = oneshot::channel();
    let selector = options.selector.clone().unwrap_or_default();
    let tracker = Tracker { wanted, names, selector, ..Tracker::default() };
    let format = options.common.output;
    let mut printer = Printer { tracker, format, word: "syncing", detail: String::new(), stop: Some(stop) };
    tokio::select! {
        never = follow(bus, &feed, &mut printer) => match never {},
        error = stopped => Err(error?),
    }
}

/// A live feed that covers `wanted`, and so costs the API server no second watch.
async fn shared(bus: &Bus, wanted: &Feed) -> Result<Option<Feed>, Error> {
    for feed in feeds(bus).await?.into_iter().filter(|running| covers(running, wanted)) {
        let subjects = bus.subjects();
        let id = feed.id();
        if let Ok(Some(stored)) = bus.last_on(&subjects.feed_stream(&id), &subjects.mark(&id)).await
            && codec::decode(&stored.payload).is_ok_and(|mark: Mark| mark.state == FeedState::Live)
        {
            return Ok(Some(feed));
        }
    }
    Ok(None)
}

/// Whether a feed holds all of another.
fn covers(running: &Feed, wanted: &Feed) -> bool {
    let mut widened = wanted.clone();
    if running.namespace.is_empty() {
        widened.namespace.clear();
    }
    if wanted.version.is_empty() {
        widened.version.clone_from(&running.version);
    }
    *running == widened
}

#[derive(Serialize)]
struct Event {
    time: Timestamp,
    /// `created`, `changed` or `deleted`.
    event: &'static str,
    target: Target,
    uid: String,
    resource_version: String,
    /// `None` if a version was too large for the bus.
    diff: Option<Diff>,
}

type Versions = BTreeMap<(String, String), Change>;

/// Turns a feed's messages into events. What exists at the start is no event.
#[derive(Default)]
struct Tracker {
    wanted: Feed,
    /// Empty for all.
    names: Vec<String>,
    selector: Selector,
    known: Option<Versions>,
    loading: Option<Versions>,
}

impl Tracker {
    fn change(&mut self, change: Change) -> Vec<Event> {
        let live = self.loading.is_none();
        let objects = self.loading.as_mut().or(self.known.as_mut());
        let Some(objects) = objects.filter(|_| {
            ["", &change.namespace].contains(&self.wanted.namespace.as_str())
                && (self.names.is_empty() || self.names.contains(&change.name))
        }) else {
            return Vec::new();
        };
        let key = (change.namespace.clone(), change.name.clone());
        // A copy, as the body is a slice that would keep a whole network buffer alive.
        let kept = Change { body: change.body.to_vec().into(), ..change.clone() };
        let old = if change.op == Op::Delete { objects.remove(&key) } else { objects.insert(key, kept) };
        match change.op {
            _ if !live => Vec::new(),
            Op::Delete => self.events(Some(&change), None),
            _ => self.events(old.as_ref(), Some(&change)),
        }
    }

    /// Ends a load, and gives what changed while the feed was not being read.
    fn loaded(&mut self) -> Vec<Event> {
        let old = self.loading.take().and_then(|new| self.known.replace(new));
        let (Some(old), Some(new)) = (&old, &self.known) else { return Vec::new() };
        let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
        keys.into_iter().flat_map(|key| self.events(old.get(key), new.get(key))).collect()
    }

    fn events(&self, old: Option<&Change>, new: Option<&Change>) -> Vec<Event> {
        let (event, latest) = match (old, new) {
            (Some(a), Some(b)) if a.uid != b.uid => {
                return self.events(old, None).into_iter().chain(self.events(None, new)).collect();
            }
            (Some(a), Some(b))
                if a.resource_version != b.resource_version || (a.op == b.op && a.body != b.body) =>
            {
                ("changed", b)
            }
            (None, Some(new)) => ("created", new),
            (Some(old), None) => ("deleted", old),
            _ => return Vec::new(),
        };
        let bodies =
            [old, new].map(|side| side.map(|side| codec::decode::<Value>(&side.body).unwrap_or_default()));
        let labels =
            |body: &Value| serde_json::from_value(body["metadata"]["labels"].clone()).unwrap_or_default();
        if !bodies.iter().flatten().any(|body| self.selector.matches(&labels(body))) {
            return Vec::new();
        }
        let target = Target::new(&latest.api_version, &self.wanted.kind, &latest.namespace, &latest.name);
        let diff = match bodies {
            [_, None] => Some(Diff::default()),
            _ if [old, new].iter().flatten().any(|side| side.op == Op::Withheld) => None,
            [before, Some(after)] => Some(Diff::between(&before.unwrap_or_default(), &after).fit(&target)),
        };
        let Change { uid, resource_version, .. } = latest.clone();
        vec![Event { time: Timestamp::now(), event, target, uid, resource_version, diff }]
    }
}

struct Printer {
    tracker: Tracker,
    format: Format,
    /// The feed's state, as last told.
    word: &'static str,
    /// The last cause that was told for the feed not being live.
    detail: String,
    stop: Option<oneshot::Sender<Error>>,
}

impl Event {
    fn page(&self) -> Page {
        let mut page = Page::default();
        page.line(format_args!("{:.3} {} {}", self.time, self.event, self.target));
        let lines = match &self.diff {
            _ if self.event == "created" => Vec::new(),
            Some(diff) => print::fields(diff),
            None => vec!["(it is too large for the bus to carry its fields)".into()],
        };
        lines.iter().for_each(|line| page.line(format_args!("  {line}")));
        page
    }
}

impl Printer {
    /// A slow reader blocks this, and with it the feed, which starts over if it falls too far behind.
    fn print(&mut self, events: Vec<Event>) {
        let print = |event: &Event| self.format.print_one(event, || event.page());
        if let Err(error) = events.iter().try_for_each(print) {
            self.fail(error.into());
        }
    }

    fn fail(&mut self, error: Error) {
        self.stop.take().map(|stop| stop.send(error));
    }
}

impl Sink for Printer {
    fn restart(&mut self) {
        self.tracker.loading = Some(Versions::new());
    }

    fn change(&mut self, change: Change) {
        let events = self.tracker.change(change);
        self.print(events);
    }

    fn status(&mut self, status: &Status) {
        let feed = &self.tracker.wanted;
        let new_cause = !status.is_routine()
            && std::mem::replace(&mut self.detail, status.detail.clone()) != status.detail;
        let changed = std::mem::replace(&mut self.word, status.word()) != status.word() || new_cause;
        match status.state {
            FeedState::Forbidden => {
                return self.fail(format!("cannot follow {feed}: {}", status.detail).into());
            }
            FeedState::Live if changed => print::remark(format_args!("following {feed}")),
            _ if changed => print::remark(format_args!("{feed} is {}: {}", status.word(), status.detail)),
            _ => {}
        }
        if status.state.is_complete() {
            let events = self.tracker.loaded();
            self.print(events);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn put(name: &str, uid: &str, version: u32) -> Change {
        Change {
            op: Op::Put,
            namespace: "ns".into(),
            name: name.into(),
            uid: uid.into(),
            resource_version: version.to_string(),
            api_version: "v1".into(),
            traceparent: None,
            body: codec::encode(&json!({"metadata": {"labels": {"v": version.to_string()}}})).unwrap().into(),
        }
    }

    fn load(tracker: &mut Tracker, changes: &[Change]) -> Vec<String> {
        tracker.loading = Some(Versions::new());
        assert!(changes.iter().all(|change| tracker.change(change.clone()).is_empty()));
        tracker.loaded().iter().map(|event| format!("{} {}", event.event, event.target.name)).collect()
    }

    #[test]
    fn after_an_outage_only_what_differs_is_told() {
        let mut tracker = Tracker::default();
        let first = ["edited", "gone", "remade", "same"].map(|name| put(name, "u", 1));
        assert!(load(&mut tracker, &first).is_empty());
        let second =
            [put("edited", "u", 2), put("new", "u", 3), put("remade", "other", 4), put("same", "u", 1)];
        assert_eq!(
            load(&mut tracker, &second),
            ["changed edited", "deleted gone", "created new", "deleted remade", "created remade"]
        );
    }

    #[test]
    fn a_selector_shows_an_object_entering_and_leaving() {
        let mut tracker = Tracker { selector: "v=2".parse().unwrap(), ..Tracker::default() };
        load(&mut tracker, &[]);
        assert_eq!([1, 2, 3, 4].map(|version| tracker.change(put("a", "u", version)).len()), [0, 1, 1, 0]);
    }

    #[test]
    fn an_object_that_was_withheld_has_no_fields_to_compare() {
        let mut tracker = Tracker::default();
        load(&mut tracker, &[Change { op: Op::Withheld, ..put("a", "u", 1) }]);
        assert_eq!(tracker.change(put("a", "u", 2))[0].diff, None);
        assert_eq!(tracker.change(put("a", "u", 3))[0].diff.as_ref().unwrap().fields.len(), 1);
    }

    #[test]
    fn only_a_feed_with_every_wanted_object_is_shared() {
        let all = Feed::new("apps/v1", "Deployment");
        let wanted = Feed::preferred("apps", "Deployment").namespace("a");
        assert!(covers(&all, &wanted) && covers(&all.clone().namespace("a"), &wanted));
        for narrower in [all.clone().namespace("b"), all.clone().labels("x"), all.clone().metadata_only()] {
            assert!(!covers(&narrower, &wanted), "{narrower:?}");
        }
        assert!(!covers(&all, &Feed::new("apps/v2", "Deployment")));
    }
}
