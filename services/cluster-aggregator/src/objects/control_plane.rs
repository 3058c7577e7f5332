//! Control plane objects, of any kind and under either contract.

use serde::Deserialize;
use serde_json::Value;

use super::descendants::GROUP_CONDITIONS;
use super::{Conditions, Counters, Status, count, items, text, time};
use crate::contract::Contract;

/// A condition list that breaks the rules, which makes all of it unusable.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InvalidConditions {
    path: &'static str,
    cause: String,
}

impl InvalidConditions {
    /// The error in upstream's words.
    pub(crate) fn describe(&self, kind: &str) -> String {
        format!("failed to convert {} from {kind} to []metav1.Condition: {}", self.path, self.cause)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct ControlPlane {
    pub terminating: bool,
    pub conditions: Result<Conditions, InvalidConditions>,
    counters: Counters,
    initialized: bool,
    v1beta1: V1Beta1,
    /// The kind and name of the owner that controls it.
    controller: Option<[String; 2]>,
    /// Whether a field that upstream insists on has the wrong type, under the older contract and the newer.
    mistyped: [bool; 2],
}

/// The fields that the older contract has under other names.
#[derive(Clone, Debug, PartialEq)]
struct V1Beta1 {
    initialized: bool,
    updated: Option<i32>,
    unavailable: Option<i32>,
}

impl ControlPlane {
    pub(crate) fn has_another_controller(&self, cluster: &str) -> bool {
        self.controller.as_ref().is_some_and(|owner| *owner != ["Cluster", cluster])
    }

    pub(crate) fn has_mistyped_field(&self, contract: Contract) -> bool {
        self.mistyped[usize::from(contract == Contract::V1Beta2)]
    }

    pub(crate) fn is_initialized(&self, contract: Contract) -> bool {
        match contract {
            Contract::V1Beta1 => self.v1beta1.initialized,
            Contract::V1Beta2 => self.initialized,
        }
    }

    pub(crate) fn counters(&self, contract: Contract) -> Counters {
        let mut counters = self.counters.clone();
        if contract == Contract::V1Beta1 {
            let known = counters.desired.zip(self.v1beta1.unavailable);
            counters.available =
                known.map(|(desired, unavailable)| desired.saturating_sub(unavailable).max(0));
            counters.up_to_date = self.v1beta1.updated;
        }
        counters
    }
}

impl From<Value> for ControlPlane {
    fn from(object: Value) -> Self {
        let status = &object["status"];
        let owner = items(&object["metadata"]["ownerReferences"]).find(|owner| owner["controller"] == true);
        let has_odd_failure = ["failureReason", "failureMessage"]
            .iter()
            .any(|name| !status[name].is_null() && !status[name].is_string());
        let flags = [&status["initialized"], &status["initialization"]["controlPlaneInitialized"]];
        Self {
            controller: owner
                .map(|owner| ["kind", "name"].map(|field| text(&owner[field]).unwrap_or_default())),
            mistyped: flags.map(|flag| has_odd_failure || !(flag.is_null() || flag.is_boolean())),
            terminating: !object["metadata"]["deletionTimestamp"].is_null(),
            conditions: conditions(status),
            counters: Counters::read(&object["spec"]["replicas"], status),
            initialized: status["initialization"]["controlPlaneInitialized"] == true,
            v1beta1: V1Beta1 {
                initialized: status["initialized"] == true,
                updated: count(&status["updatedReplicas"]),
                unavailable: count(&status["unavailableReplicas"]),
            },
        }
    }
}

fn conditions(status: &Value) -> Result<Conditions, InvalidConditions> {
    let (path, list) = match &status["v1beta2"]["conditions"] {
        list @ Value::Array(_) => ("status.v1beta2.conditions", list),
        _ => ("status.conditions", &status["conditions"]),
    };
    // Upstream skips an entry that is not an object.
    let checked = items(list).filter(|entry| entry.is_object()).try_for_each(check);
    checked.map_err(|cause| InvalidConditions { path, cause })?;
    Ok(Conditions::read(list, &GROUP_CONDITIONS))
}

fn check(entry: &Value) -> Result<(), String> {
    match &entry["lastTransitionTime"] {
        Value::Null => {}
        Value::String(time) => {
            time::parse(time)
                .map_err(|error| format!("failed to unmarshal lastTransitionTime value: {time}: {error}"))?;
        }
        other => return Err(format!("failed to unmarshal lastTransitionTime value: {other}: not a string")),
    }
    let name = text(&entry["type"]).ok_or("type must be set for all conditions")?;
    let status = &entry["status"];
    if status.is_null() || status == "" {
        return Err(format!("status must be set for the {name} condition"));
    }
    match status.as_str().and_then(|text| text.parse::<Status>().ok()) {
        Some(_) => Ok(()),
        None => Err(format!("status for the {name} condition must be one of True, False, Unknown")),
    }
}
