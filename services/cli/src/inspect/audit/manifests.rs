//! Turning the last states of deleted objects into manifests that `kubectl apply` takes.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::ExitCode,
};

use kubebus_protocol::{Target, audit::Record};
use kubebus_runtime::json::SERVER_METADATA;
use serde_json::{Value, json};

use crate::{
    Error,
    inspect::{
        count,
        print::{Format, Page, remark},
        some,
    },
};

/// The latest deletion of each object, with the uid that it deleted.
#[derive(Default)]
pub struct Manifests(BTreeMap<Target, (String, Option<Value>)>);

impl Manifests {
    pub fn note(&mut self, record: Record) {
        let may_have_landed = record.refusal.is_none() || record.last_state.is_some();
        if record.is_deletion() && may_have_landed {
            // An object with a grace period is deleted twice, and the second time may have no state.
            let earlier = self.0.remove(&record.target).filter(|(uid, _)| *uid == record.uid);
            self.0.insert(
                record.target,
                (record.uid, record.last_state.or(earlier.and_then(|(_, state)| state))),
            );
        }
    }

    /// The manifests, those first that others depend on; and the objects that have none.
    fn sorted(self) -> (Vec<Value>, Vec<Target>) {
        let gone = BTreeSet::from_iter(self.0.values().map(|(uid, _)| uid.clone()));
        let (mut manifests, mut lacking) = (Vec::new(), Vec::new());
        for (target, (_, state)) in self.0 {
            match state.filter(|_| !target.is_secret()) {
                Some(object) if is_made_again(&object, &gone) => {}
                Some(object) => manifests.push(manifest(object, &gone)),
                None => lacking.push(target),
            }
        }
        let first = ["Namespace", "CustomResourceDefinition", "ServiceAccount"];
        manifests.sort_by_key(|manifest| {
            first.iter().position(|kind| manifest["kind"] == *kind).unwrap_or(first.len())
        });
        (manifests, lacking)
    }

    /// It fails if any deleted object has no manifest, so that a script does not take a part for the whole.
    pub fn print(self, format: Format) -> Result<ExitCode, Error> {
        let (manifests, lacking) = self.sorted();
        let format = if format == Format::Text { Format::Yaml } else { format };
        manifests.iter().try_for_each(|manifest| format.print_one(manifest, Page::default))?;
        match some(lacking.iter().map(ToString::to_string), 10) {
            Some(names) => Err(format!(
                "{} left out: {names}. The audit keeps no Secret's values, nothing over 256 KiB, and nothing that the worker may not get",
                count(lacking.len(), "deleted object")
            )
            .into()),
            None => {
                if manifests.is_empty() {
                    remark("no deletion matches");
                }
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

/// Whether it is a pod whose controller was deleted too. That will make new ones, and the work would run twice.
fn is_made_again(object: &Value, gone: &BTreeSet<String>) -> bool {
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    Target::of(object).kind_name() == "Pod"
        && owners.any(|owner| {
            owner["controller"] == true && owner["uid"].as_str().is_some_and(|uid| gone.contains(uid))
        })
}

/// Removes what the API server sets itself, or refuses in a new object.
fn manifest(mut object: Value, gone: &BTreeSet<String>) -> Value {
    let metadata = Value::from_iter(SERVER_METADATA.map(|field| (field, Value::Null)));
    let mut removals = json!({"status": null, "metadata": metadata});
    match Target::of(&object).kind_name().as_str() {
        "Pod" => removals["spec"] = json!({"ephemeralContainers": null}),
        // The API server makes a Job's selector from its uid.
        "Job.batch" if object["spec"]["manualSelector"] != true => {
            let labels =
                json!({"labels": {"controller-uid": null, "batch.kubernetes.io/controller-uid": null}});
            removals["spec"] = json!({"selector": null, "template": {"metadata": labels}});
            removals["metadata"]["labels"] = labels["labels"].clone();
        }
        _ => {}
    }
    json_patch::merge(&mut object, &removals);
    // An owner that is made again has a new uid, and the garbage collector would delete what names the old one.
    if let Some(Value::Array(owners)) = object.pointer_mut("/metadata/ownerReferences") {
        owners.retain(|owner| !owner["uid"].as_str().is_some_and(|uid| gone.contains(uid)));
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::causes::tests::record;

    #[test]
    fn each_object_comes_once_after_its_namespace_and_without_owners_that_are_gone_too() {
        let deletion = |kind: &str, uid: &str, state: Option<Value>| {
            let state = state.map(
                |metadata| json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "status": {}}),
            );
            record(json!({"verb": "delete", "target": {"kind": kind}, "uid": uid, "last_state": state}))
        };
        let mut deleted = Manifests::default();
        for record in [
            deletion("ConfigMap", "old", Some(json!({"name": "old"}))),
            deletion(
                "ConfigMap",
                "c",
                Some(json!({"uid": "c", "ownerReferences": [{"uid": "n"}, {"uid": "alive"}]})),
            ),
            deletion("ConfigMap", "c", None),
            deletion("Namespace", "n", Some(json!({}))),
            deletion("Pod", "p", Some(json!({"ownerReferences": [{"uid": "n", "controller": true}]}))),
            deletion("Secret", "s", Some(json!({}))),
            deletion("Service", "v", None),
            record(json!({"verb": "delete", "refusal": {"code": "held"}})),
        ] {
            deleted.note(record);
        }
        let (manifests, lacking) = deleted.sorted();
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"ownerReferences": [{"uid": "alive"}]}});
        assert_eq!(manifests, [json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {}}), map]);
        assert_eq!(Vec::from_iter(lacking.iter().map(|target| &target.kind)), ["Secret", "Service"]);
    }
}
