//! From an intent to an HTTP request, with its preconditions put where the API server enforces them.

use http::Method;
use kubebus_kube::Call;
use kubebus_protocol::{Intent, PatchType, Verb};
use serde_json::{Value, json};

use crate::classify::needs_preconditions;

/// The call for a valid intent.
pub(crate) fn call_for(intent: &Intent) -> Call {
    let target = &intent.target;
    let mut body = intent.body.clone();
    let read = [("uid", &intent.uid), ("resourceVersion", &intent.resource_version)];
    let preconditions =
        read.into_iter().filter(|(_, value)| needs_preconditions(intent) && !value.is_empty());
    match (intent.verb, &mut body) {
        (Verb::Get, _) => body = Value::Null,
        (Verb::Delete, _) => {
            body["preconditions"] = preconditions.map(|(field, value)| (field, value.as_str())).collect();
            // The server reads a delete's options from its body alone, if it has one.
            if intent.dry_run {
                body["dryRun"] = json!(["All"]);
            }
        }
        (Verb::Create, _) if intent.subresource == "eviction" => {
            if !body["deleteOptions"].is_object() {
                body["deleteOptions"] = json!({});
            }
            body["metadata"]["name"] = target.name.as_str().into();
            body["deleteOptions"]["preconditions"] =
                preconditions.map(|(field, value)| (field, value.as_str())).collect();
        }
        (_, Value::Array(operations)) => {
            for (field, value) in preconditions {
                operations
                    .push(json!({"op": "replace", "path": format!("/metadata/{field}"), "value": value}));
            }
        }
        (verb, _) => {
            if verb != Verb::Patch && !target.name.is_empty() {
                body["metadata"]["name"] = target.name.as_str().into();
            }
            if verb == Verb::Apply && body.get("kind").is_none() {
                body["apiVersion"] = target.api_version.as_str().into();
                body["kind"] = target.kind.as_str().into();
            }
            preconditions.for_each(|(field, value)| body["metadata"][field] = value.as_str().into());
        }
    }
    let (method, content_type) = match (intent.verb, intent.patch_type) {
        (Verb::Create, _) => (Method::POST, None),
        (Verb::Replace, _) => (Method::PUT, None),
        (Verb::Delete, _) => (Method::DELETE, None),
        (Verb::Apply, _) => (Method::PATCH, Some("application/apply-patch+yaml")),
        (Verb::Patch, PatchType::Merge) => (Method::PATCH, Some("application/merge-patch+json")),
        (Verb::Patch, PatchType::Strategic) => {
            (Method::PATCH, Some("application/strategic-merge-patch+json"))
        }
        (Verb::Patch, PatchType::Json) => (Method::PATCH, Some("application/json-patch+json")),
        _ => (Method::GET, None),
    };
    Call { method, content_type, body }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;

    use super::*;
    use crate::admit::validate;

    fn intent(verb: Verb, body: Value) -> Intent {
        Intent::new(verb, Target::new("v1", "Pod", "ns", "a"), body).against("u", "7")
    }

    #[test]
    fn a_body_cannot_undo_the_preconditions() {
        let hostile = json!({"metadata": {"uid": null, "resourceVersion": "0"}, "preconditions": 1});
        for verb in [Verb::Replace, Verb::Patch, Verb::Apply] {
            let metadata = &call_for(&intent(verb, hostile.clone())).body["metadata"];
            assert_eq!((&metadata["uid"], &metadata["resourceVersion"]), (&json!("u"), &json!("7")));
        }
        assert_eq!(
            call_for(&intent(Verb::Delete, hostile)).body["preconditions"],
            json!({"uid": "u", "resourceVersion": "7"})
        );
        let patch = call_for(&intent(Verb::Patch, json!([{"op": "remove", "path": "/x"}])).json_patch()).body;
        assert_eq!(patch[2], json!({"op": "replace", "path": "/metadata/resourceVersion", "value": "7"}));
    }

    #[test]
    fn an_eviction_and_a_binding_have_preconditions_like_any_change() {
        for (subresource, place) in [("eviction", "/deleteOptions/preconditions"), ("binding", "/metadata")] {
            let create = intent(Verb::Create, json!({"deleteOptions": 1})).subresource(subresource);
            let preconditions = call_for(&create).body.pointer(place).unwrap().clone();
            assert_eq!(
                (&preconditions["uid"], &preconditions["resourceVersion"]),
                (&json!("u"), &json!("7"))
            );
            assert!(validate(&create.against("", "")).is_err());
        }
    }

    #[test]
    fn a_dry_run_of_a_delete_says_so_in_its_body() {
        assert_eq!(call_for(&intent(Verb::Delete, Value::Null).dry_run()).body["dryRun"], json!(["All"]));
    }
}
