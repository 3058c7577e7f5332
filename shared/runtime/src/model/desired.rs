//! The part of a plan that says how things should be, and leaves the writes to the runtime.

use jiff::Timestamp;
use kubebus_protocol::{Intent, Target};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Condition, Object, Plan, Subject,
    json::{replacing, without_nulls},
};

/// What a plan wants for the object that it was [begun from](crate::Object::plan).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Desired {
    /// See [`Plan::finalizer`].
    pub finalizers: Vec<String>,
    /// See [`Plan::children`]. With `None` the children are left as they are.
    pub children: Option<Vec<Value>>,
    /// See [`Plan::spare`].
    pub spared: Vec<Target>,
    /// See [`Plan::report_children`].
    pub children_condition: Option<String>,
    /// See [`Plan::status`].
    pub status: Option<Value>,
    /// See [`Plan::condition`].
    pub conditions: Vec<Condition>,
    pub(crate) subject: Option<Box<Subject>>,
    /// Why a child or the status has no JSON form. The pass then fails.
    pub(crate) fault: Option<String>,
}

impl Plan {
    /// Adds to the children that should exist. Each is a manifest, as `json!` or as a Kubernetes type, and gets its
    /// owner's namespace if it has none. Its kind must be declared with [`Worker::own`](crate::Worker::own).
    ///
    /// Once this is called, even with nothing, the object's other children are deleted. A plan that never calls
    /// it leaves them all as they are.
    pub fn children(mut self, children: impl IntoIterator<Item: Serialize>) -> Self {
        let children = Vec::from_iter(children.into_iter().map(|child| self.desired.json(child)));
        self.desired.children.get_or_insert_default().extend(children);
        self
    }

    /// Leaves a child that exists as it is: it is not pruned, not repaired, and not made again if it goes. This
    /// counts as a call of [`Self::children`], so the children that are neither planned nor spared are deleted.
    pub fn spare<T>(mut self, child: &Object<T>) -> Self {
        self.desired.children.get_or_insert_default();
        self.desired.spared.push(child.target());
        self
    }

    /// Keeps a condition of this type that says whether the children are as planned, and if not, why.
    pub fn report_children(mut self, condition: &str) -> Self {
        self.desired.children_condition = Some(condition.into());
        self
    }

    /// Gives the object a finalizer before anything else is written. Its clean-up must be declared with
    /// [`Worker::clean_up`](crate::Worker::clean_up).
    pub fn finalizer(mut self, name: &str) -> Self {
        self.desired.finalizers.push(name.into());
        self
    }

    /// Sets the whole status, so a field that it lacks is removed. Conditions are the exception: any that it has
    /// count as given to [`Self::condition`].
    pub fn status(mut self, status: impl Serialize) -> Self {
        let mut status = self.desired.json(status);
        let conditions = status.as_object_mut().and_then(|fields| fields.remove("conditions"));
        match conditions.map(Vec::<Condition>::deserialize).transpose() {
            Ok(conditions) if status.is_object() => {
                self.desired.conditions.extend(conditions.into_iter().flatten())
            }
            Ok(_) => self.desired.fault = Some("a status must be a map".into()),
            Err(error) => self.desired.fault = Some(format!("the status has a bad condition: {error}")),
        }
        self.desired.status = Some(status);
        self
    }

    /// Sets one condition, with the generation that was read and the time of its last transition. Conditions
    /// of other types stay as they are.
    pub fn condition(mut self, condition: Condition) -> Self {
        self.desired.conditions.push(condition);
        self
    }

    /// The planned child of this kind and name, for a test to look at.
    pub fn child(&self, kind: &str, name: &str) -> Option<&Value> {
        self.desired
            .children
            .iter()
            .flatten()
            .find(|child| child["kind"] == kind && child["metadata"]["name"] == name)
    }
}

impl Desired {
    fn json(&mut self, value: impl Serialize) -> Value {
        let json = serde_json::to_value(value).inspect_err(|error| self.fault = Some(error.to_string()));
        without_nulls(json.unwrap_or_default())
    }

    /// The write that gives `subject` its status and conditions, unless it has them.
    pub(crate) fn status_patch(&self, subject: &Subject, now: Timestamp) -> Option<Intent> {
        let old = &subject.lifecycle.status;
        let mut patch = self.status.clone().map_or(json!({}), |status| replacing(old, status));
        patch.as_object_mut()?.remove("conditions");
        let before = old["conditions"].as_array().cloned().unwrap_or_default();
        let mut conditions = before.clone();
        for wanted in &self.conditions {
            let is_its = |condition: &Value| condition["type"] == wanted.r#type;
            let mut new = json!(wanted.clone().since(now));
            new["observedGeneration"] = subject.lifecycle.generation.into();
            let unturned = before.iter().find(|old| is_its(old) && old["status"] == wanted.status);
            if let Some(time) = unturned.and_then(|old| old.get("lastTransitionTime")) {
                new["lastTransitionTime"] = time.clone();
            }
            match conditions.iter_mut().find(|condition| is_its(condition)) {
                Some(condition) => *condition = without_nulls(new),
                None => conditions.push(without_nulls(new)),
            }
        }
        if conditions != before {
            patch["conditions"] = conditions.into();
        }
        let mut new = old.clone();
        json_patch::merge(&mut new, &patch);
        let differs = new != *old && !(old.is_null() && new == json!({}));
        differs.then(|| {
            subject.object().patch_status(json!({"status": patch})).because("its status is out of date")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Managed;

    const NOW: &str = "2027-01-02T03:04:05Z";
    const EARLIER: &str = "2027-01-01T00:00:00Z";

    fn patch(status: Value, wish: impl FnOnce(Plan) -> Plan) -> Option<Value> {
        let object = json!({"metadata": {"generation": 7}, "status": status});
        let object = Object::<Managed<Value>>::from_json(&object).unwrap();
        let now = NOW.replace('Z', ".678Z").parse().unwrap();
        Some(wish(object.plan()).desired.status_patch(&object.subject(), now)?.body["status"].take())
    }

    fn ready(status: &str, reason: &str, generation: i64, time: &str) -> Value {
        json!({
            "type": "Ready", "status": status, "reason": reason, "message": "",
            "observedGeneration": generation, "lastTransitionTime": time,
        })
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status_and_other_conditions_stay() {
        let theirs = json!({"type": "Other", "status": "True", "severity": "Info"});
        let set = |old: Value, holds: bool| {
            patch(json!({"url": "u", "conditions": [theirs, old]}), |plan| {
                plan.condition(Condition::new("Ready", holds, "New"))
            })
        };
        let old = ready("True", "Old", 6, EARLIER);
        assert_eq!(
            set(old.clone(), true),
            Some(json!({"conditions": [theirs, ready("True", "New", 7, EARLIER)]}))
        );
        assert_eq!(set(old, false), Some(json!({"conditions": [theirs, ready("False", "New", 7, NOW)]})));
        assert_eq!(set(ready("True", "New", 7, EARLIER), true), None);
    }

    #[test]
    fn a_status_loses_the_fields_that_it_lacks_but_keeps_its_conditions() {
        let old = json!({"a": 1, "b": 2, "conditions": [ready("True", "Old", 7, EARLIER)]});
        let set = |status| patch(old.clone(), |plan| plan.status(status));
        assert_eq!(set(json!({"a": 1, "conditions": []})), Some(json!({"a": 1, "b": null})));
        assert_eq!(set(json!({"a": 1, "b": 2, "c": null})), None);
        assert_eq!(patch(Value::Null, |plan| plan), None);
    }
}
