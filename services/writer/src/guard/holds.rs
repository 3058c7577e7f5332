//! The ConfigMap that lists the workers that are stopped. It is in Kubernetes, so it outlives the bus.

use std::{collections::BTreeMap, time::Duration};

use http::Method;
use kubebus_kube::{Api, Call, Failure};
use kubebus_protocol::{HeldBy, Hold, Name};
use serde_json::{Value, json};

const NAME: &str = "kubebus-holds";
const CALL_TIME: Duration = Duration::from_secs(5);

pub(super) type Holds = BTreeMap<Name, Hold>;

pub(super) struct Store {
    api: Api,
    namespace: Name,
}

/// A value that was written by hand is a pause, with that text as its reason.
fn parse(config_map: &Value) -> Holds {
    let entries = config_map["data"].as_object().into_iter().flatten().filter_map(|(worker, value)| {
        let text = value.as_str()?;
        let hold = serde_json::from_str::<Hold>(text).map_or_else(
            |_| Hold::new(HeldBy::Operator, text, None),
            |hold| Hold::new(hold.by, &hold.reason, hold.since),
        );
        Some((worker.parse().ok()?, hold))
    });
    entries.collect()
}

impl Store {
    pub fn new(api: Api, namespace: Name) -> Self {
        Self { api, namespace }
    }

    /// What to tell an operator when the writer cannot `act` on the ConfigMap.
    pub fn problem(&self, act: &str, failure: &Failure) -> String {
        let advice = match failure.code() {
            403 | 404 => "; let the writer get, create and patch it, or set --holds-namespace",
            _ => "",
        };
        format!("the writer cannot {act} holds in the ConfigMap {}/{NAME}: {failure}{advice}", self.namespace)
    }

    async fn call(&self, call: Call) -> Result<Holds, Failure> {
        let name = if call.method == Method::POST { String::new() } else { format!("/{NAME}") };
        let manager = if call.method == Method::GET { "" } else { "?fieldManager=kubebus-writer" };
        let uri = format!("/api/v1/namespaces/{}/configmaps{name}{manager}", self.namespace);
        let stored: Value = self.api.call(call.to(&uri, None), CALL_TIME).await?.json()?;
        // A proxy's answer would otherwise end every hold.
        if stored["kind"] == "ConfigMap" {
            Ok(parse(&stored))
        } else {
            Err(Failure::garbled("it is no ConfigMap"))
        }
    }

    pub async fn read(&self) -> Result<Holds, Failure> {
        match self.call(Call::default()).await {
            Err(failure) if failure.is_no_such_object() => Ok(Holds::new()),
            read => read,
        }
    }

    /// Sets or removes one worker's hold, and gives all that there are then. It patches a single key, so
    /// replicas cannot undo each other's changes.
    pub async fn set(&self, worker: &Name, hold: Option<&Hold>) -> Result<Holds, Failure> {
        let data = json!({worker.as_str(): hold.map(|hold| json!(hold).to_string())});
        let patch = || self.call(Call::merge_patch(json!({"data": data})));
        match patch().await {
            Err(failure) if failure.is_no_such_object() && hold.is_none() => return Ok(Holds::new()),
            Err(failure) if failure.is_no_such_object() => {}
            patched => return patched,
        }
        match self.call(Call::post(json!({"metadata": {"name": NAME}, "data": data}))).await {
            Err(failure) if failure.code() == 409 => patch().await,
            created => created,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_value_under_a_workers_name_stops_it() {
        let data = json!({"a": r#"{"by":"breaker"}"#, "b": "ask Friday", "c": r#"{"by":"later"}"#, "Not_A_Name": ""});
        let holds = parse(&json!({"data": data}));
        let lines: Vec<_> = holds.iter().map(|(worker, hold)| format!("{worker} {hold}")).collect();
        assert_eq!(lines, ["a held by the breaker", "b paused: ask Friday", "c paused"]);
    }
}
