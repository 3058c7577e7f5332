//! Carrying out intents on the objects of a test. There are no defaults, no validation and no admission.

use std::collections::HashMap;

use kubebus_protocol::{Code, Done, Intent, PatchType, Refusal, Target, Verb, refusal};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::objects::{Id, Objects, id, is_kind};
use crate::{
    api::Grants,
    cache::AnyCache,
    model::{Key, Query, Unknown, json::replacing},
    pass::StandIn,
    write::belongs,
};

#[derive(Default)]
pub(super) struct Cluster {
    pub objects: Objects,
    pub grants: Grants,
    /// The writes that were carried out, Events included.
    pub writes: Vec<Intent>,
    /// Each kind and key whose writes are refused.
    pub refusals: HashMap<(String, Key), Refusal>,
    /// What was last applied, by uid and subresource.
    applied: HashMap<(String, String), Value>,
    /// The revision that each cache was last filled at.
    filled: HashMap<u64, u64>,
}

impl StandIn for Mutex<Cluster> {
    fn prepare(&self, cache: &dyn AnyCache, _: &Query) -> Result<(), Unknown> {
        self.lock().fill(cache);
        Ok(())
    }

    fn send(&self, intent: &Intent) -> Result<Done, Refusal> {
        self.lock().send(intent)
    }
}

fn text(object: &Value, field: &str) -> String {
    object["metadata"][field].as_str().unwrap_or_default().into()
}

/// A strategic merge patch, as far as it can be followed without a schema: lists merge by `type` or `name`.
fn merge_strategically(object: &mut Value, patch: &Value) {
    let key = |item: &Value| item.get("name").or(item.get("type")).cloned();
    match (object, patch) {
        (Value::Object(fields), Value::Object(patches)) => {
            patches.iter().for_each(|(name, patch)| {
                merge_strategically(fields.entry(name).or_insert(Value::Null), patch)
            });
        }
        (Value::Array(items), Value::Array(patches)) if patches.iter().all(|patch| key(patch).is_some()) => {
            for patch in patches {
                match items.iter_mut().find(|item| key(item) == key(patch)) {
                    Some(item) => merge_strategically(item, patch),
                    None => items.push(patch.clone()),
                }
            }
        }
        (object, patch) => *object = patch.clone(),
    }
}

impl Cluster {
    pub fn fill(&mut self, cache: &dyn AnyCache) {
        if self.filled.insert(cache.id(), self.objects.revision) != Some(self.objects.revision) {
            let feed = cache.feed();
            let held = |object: &&Value| feed.may_hold(&Target::of(object)) && belongs(feed, object);
            let version = if feed.version.is_empty() { "v1" } else { &feed.version };
            let asked = format!("{}/{version}", feed.group);
            let seen = self.objects.all.values().find(held).and_then(|object| object["apiVersion"].as_str());
            cache.fill(
                seen.unwrap_or(asked.trim_start_matches('/')),
                &mut self.objects.all.values().filter(held),
            );
        }
    }

    fn send(&mut self, intent: &Intent) -> Result<Done, Refusal> {
        let Intent { verb, target, subresource, .. } = intent;
        let id = id(target);
        let is_refused = |((kind, key), _): &(&(String, Key), _)| is_kind(&id, kind) && *key == id.1;
        if !self.grants.cover(intent) {
            let what = format!("{} {subresource}", target.kind);
            return Err(refusal!(
                Forbidden,
                "the worker does not declare that it may {} {}",
                verb.as_str(),
                what.trim()
            ));
        } else if let Some((_, refusal)) =
            self.refusals.iter().find(is_refused).filter(|_| *verb != Verb::Get)
        {
            return Err(refusal.clone());
        }
        let mut done = Done::default();
        done.held = intent.asks_hold.then_some(false);
        if let Some(object) = self.carry_out(intent, &id)? {
            [done.name, done.uid, done.resource_version] =
                ["name", "uid", "resourceVersion"].map(|field| text(&object, field));
            done.unchanged = intent.dry_run && done.resource_version == intent.resource_version;
            done.object = (intent.return_object || *verb == Verb::Get).then_some(object);
        }
        let is_repeated_event = *verb == Verb::Event && self.writes.contains(intent);
        self.writes.extend((intent.is_write() && !is_repeated_event).then(|| intent.clone()));
        Ok(done)
    }

    /// Gives the object as it is afterwards, if the API server would.
    fn carry_out(&mut self, intent: &Intent, id: &Id) -> Result<Option<Value>, Refusal> {
        let Intent { verb, target, subresource, body, .. } = intent;
        let is_creation = *verb == Verb::Create && subresource.is_empty();
        let object = match self.objects.all.get(id).cloned() {
            _ if *verb == Verb::Event => return Ok(None),
            Some(_) if is_creation => return Err(refusal!(AlreadyExists, "{target} already exists")),
            None if is_creation => {
                let generated = format!("{}{}", text(body, "generateName"), self.objects.revision);
                let name = if target.name.is_empty() { &generated } else { &target.name };
                let mut object = body.clone();
                json_patch::merge(
                    &mut object,
                    &json!({"metadata": {"name": name, "uid": null}, "status": null}),
                );
                object
            }
            None => return Err(refusal!(NotFound, "there is no {target}")),
            Some(live) if *verb == Verb::Get => return Ok(Some(live)),
            Some(live) => {
                let is_current = (text(&live, "uid"), text(&live, "resourceVersion"))
                    == (intent.uid.clone(), intent.resource_version.clone());
                if !is_current && (intent.is_write() || !intent.uid.is_empty()) {
                    return Err(refusal!(Conflict, "{target} is not the version that was read"));
                } else if *verb == Verb::Delete || subresource == "eviction" {
                    intent.is_write().then(|| self.objects.delete(id));
                    return Ok(None);
                }
                self.changed(live, intent)?
            }
        };
        if intent.dry_run {
            return Ok(Some(self.objects.completed(object)));
        }
        let stored = self.objects.store(object);
        if *verb == Verb::Apply || intent.whole {
            self.applied.insert((text(&stored, "uid"), subresource.clone()), body.clone());
        }
        Ok(Some(stored))
    }

    fn changed(&self, live: Value, intent: &Intent) -> Result<Value, Refusal> {
        let Intent { verb, subresource, body, .. } = intent;
        let invalid = |why: &dyn std::fmt::Display| Refusal::new(Code::Invalid, why);
        let mut new = live.clone();
        match (verb, intent.patch_type) {
            _ if !matches!(subresource.as_str(), "" | "status" | "scale") => {
                return Err(refusal!(NotServed, "the subresource {subresource} needs a real API server"));
            }
            (Verb::Apply, _) => {
                let earlier = self.applied.get(&(intent.uid.clone(), subresource.clone()));
                json_patch::merge(&mut new, &replacing(earlier.unwrap_or_default(), body.clone()));
            }
            (Verb::Replace, _) => new = body.clone(),
            (_, PatchType::Merge) => json_patch::merge(&mut new, body),
            (_, PatchType::Strategic) => merge_strategically(&mut new, body),
            (_, PatchType::Json) => {
                let patch = json_patch::Patch::deserialize(body).map_err(|error| invalid(&error))?;
                json_patch::patch(&mut new, &patch).map_err(|error| invalid(&error))?;
            }
        }
        if !new["metadata"].is_object() || id(&Target::of(&new)) != id(&intent.target) {
            return Err(invalid(&"the result is another object than the target"));
        }
        // The status is written only through its subresource, and nothing else is.
        let (mut object, status) = if subresource == "status" {
            (live, new["status"].take())
        } else {
            (new, live["status"].clone())
        };
        object["status"] = status;
        Ok(object)
    }
}
