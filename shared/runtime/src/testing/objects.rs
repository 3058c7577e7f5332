//! The objects of a test, with the bookkeeping that an API server and its garbage collector would do.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kubebus_protocol::Target;
use serde_json::{Value, json};

use crate::model::{Key, json::without_nulls};

/// A kind with its group, and a key.
pub(super) type Id = (String, Key);

pub(super) fn id(target: &Target) -> Id {
    (target.kind_name(), Key::new(&target.namespace, &target.name))
}

/// Whether `name` is the kind of `id`, with or without its group.
pub(super) fn is_kind(id: &Id, name: &str) -> bool {
    id.0 == name || id.0.split('.').next() == Some(name)
}

#[derive(Default)]
pub(super) struct Objects {
    pub all: BTreeMap<Id, Value>,
    /// The last resourceVersion.
    pub revision: u64,
    pub now: Timestamp,
}

/// What `metadata.generation` counts the changes to.
fn spec(object: &Value) -> Value {
    let mut spec = object.clone();
    json_patch::merge(&mut spec, &json!({"metadata": null, "status": null}));
    spec
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"].as_array().is_some_and(|finalizers| !finalizers.is_empty())
}

impl Objects {
    /// What `object` would be once stored. A new one keeps any uid, generation and creation time that it has.
    pub fn completed(&self, object: Value) -> Value {
        let mut object = without_nulls(object);
        let next = self.revision + 1;
        let old = self.all.get(&id(&Target::of(&object)));
        let mut kept = json!({"uid": format!("uid-{next}"), "generation": 1, "creationTimestamp": self.now});
        for field in ["uid", "generation", "creationTimestamp", "deletionTimestamp", "resourceVersion"] {
            if let Some(value) = old.unwrap_or(&object)["metadata"].get(field) {
                kept[field] = value.clone();
            }
        }
        if old.is_some_and(|old| spec(old) != spec(&object)) {
            kept["generation"] = kept["generation"].as_i64().unwrap_or(0).saturating_add(1).into();
        }
        json_patch::merge(&mut object, &json!({"metadata": kept}));
        if old != Some(&object) {
            object["metadata"]["resourceVersion"] = next.to_string().into();
        }
        object
    }

    /// Stores an object, and gives it as stored. One that is being deleted goes with its last finalizer.
    pub fn store(&mut self, object: Value) -> Value {
        let object = self.completed(object);
        let id = id(&Target::of(&object));
        let old = self.all.insert(id.clone(), object.clone());
        self.revision += 1;
        if old.as_ref().is_some_and(has_finalizers)
            && !object["metadata"]["deletionTimestamp"].is_null()
            && !has_finalizers(&object)
        {
            self.delete(&id);
        }
        object
    }

    /// Marks an object that has finalizers. Any other goes, with all that has no other owner.
    pub fn delete(&mut self, id: &Id) {
        self.revision += 1;
        let Some(object) = self.all.get_mut(id) else { return };
        if has_finalizers(object) {
            if object["metadata"]["deletionTimestamp"].is_null() {
                object["metadata"]["deletionTimestamp"] = json!(self.now);
                object["metadata"]["resourceVersion"] = self.revision.to_string().into();
            }
            return;
        }
        let uid = object["metadata"]["uid"].take();
        self.all.remove(id);
        let is_owned = |object: &Value| {
            let owners = object["metadata"]["ownerReferences"].as_array().map_or(&[][..], Vec::as_slice);
            let exists = |owner: &Value| self.all.values().any(|it| it["metadata"]["uid"] == owner["uid"]);
            owners.iter().any(|owner| owner["uid"] == uid) && !owners.iter().any(exists)
        };
        let owned =
            Vec::from_iter(self.all.iter().filter(|(_, object)| is_owned(object)).map(|(id, _)| id.clone()));
        owned.iter().for_each(|id| self.delete(id));
    }
}
