//! From an intent to an HTTP request, with its preconditions put where the API server enforces them.

use http::Method;
use kubebus_protocol::{
    intent::{Intent, PatchType, Verb},
    reply::{Code, Refusal},
};
use serde_json::{Value, json};

/// The others stream, run commands or hand out credentials.
const SUBRESOURCES: [&str; 9] =
    ["", "approval", "binding", "ephemeralcontainers", "eviction", "finalize", "resize", "scale", "status"];

/// The part of a request that the intent alone decides.
#[derive(Debug, PartialEq)]
pub(crate) struct Call {
    pub method: Method,
    pub content_type: &'static str,
    pub body: Value,
}

fn require(holds: bool, problem: impl std::fmt::Display) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::new(Code::Invalid, problem)) }
}

/// Whether it changes an existing object. An eviction or a binding is a create only in form.
fn needs_preconditions(intent: &Intent) -> bool {
    intent.verb.needs_preconditions() || (intent.verb == Verb::Create && !intent.subresource.is_empty())
}

/// Refuses what could not be carried out safely.
pub(crate) fn validate(intent: &Intent) -> Result<(), Refusal> {
    let Intent { verb, target, subresource, uid, resource_version, body, .. } = intent;
    target.validate().map_err(|error| Refusal::new(Code::Invalid, error))?;
    require(
        SUBRESOURCES.contains(&subresource.as_str()),
        format_args!("the subresource {subresource:?} is not offered"),
    )?;
    require(
        !target.name.is_empty() || (*verb == Verb::Create && subresource.is_empty()),
        "the target has no name",
    )?;
    if needs_preconditions(intent) && !intent.dry_run {
        // Either alone has holes: with only a stale resourceVersion, a replace re-creates a deleted object.
        let given = !uid.is_empty() && !resource_version.trim_start_matches('0').is_empty();
        require(
            given,
            format_args!(
                "a {} needs the uid and the resourceVersion that were read; make a new object with create",
                verb.as_str()
            ),
        )?;
    }
    match verb {
        Verb::Get => Ok(()),
        Verb::Delete => {
            require(body.is_null() || body.is_object(), "the body of a delete must be DeleteOptions")
        }
        Verb::Patch if intent.patch_type == PatchType::Json => {
            require(body.is_array(), "a JSON patch must be a list")
        }
        _ => {
            let metadata = body.get("metadata");
            require(
                body.is_object() && metadata.is_none_or(Value::is_object),
                "the body and its metadata must be maps",
            )?;
            let agrees = |field, wanted: &str| {
                body["metadata"][field].as_str().is_none_or(|given| given.is_empty() || given == wanted)
            };
            require(
                agrees("name", &target.name) && agrees("namespace", &target.namespace),
                "the body names another object than the target",
            )
        }
    }
}

/// The call for an intent that passed [`validate`].
pub(crate) fn of(intent: &Intent) -> Call {
    let (mut body, target) = (intent.body.clone(), &intent.target);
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
            operations.extend(preconditions.map(|(field, value)| json!({"op": "replace", "path": format!("/metadata/{field}"), "value": value})));
        }
        (verb, _) => {
            if verb != Verb::Patch && !target.name.is_empty() {
                body["metadata"]["name"] = target.name.as_str().into();
            }
            if verb == Verb::Apply && body.get("kind").is_none() {
                (body["apiVersion"], body["kind"]) =
                    (target.api_version.as_str().into(), target.kind.as_str().into());
            }
            preconditions.for_each(|(field, value)| body["metadata"][field] = value.as_str().into());
        }
    }
    let (method, content_type) = match (intent.verb, intent.patch_type) {
        (Verb::Create, _) => (Method::POST, "application/json"),
        (Verb::Replace, _) => (Method::PUT, "application/json"),
        (Verb::Delete, _) => (Method::DELETE, "application/json"),
        (Verb::Apply, _) => (Method::PATCH, "application/apply-patch+yaml"),
        (Verb::Patch, PatchType::Merge) => (Method::PATCH, "application/merge-patch+json"),
        (Verb::Patch, PatchType::Strategic) => (Method::PATCH, "application/strategic-merge-patch+json"),
        (Verb::Patch, PatchType::Json) => (Method::PATCH, "application/json-patch+json"),
        _ => (Method::GET, "application/json"),
    };
    Call { method, content_type, body }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;

    use super::*;

    fn intent(verb: Verb, body: Value) -> Intent {
        Intent::new(verb, Target::new("v1", "Pod", "ns", "a"), body).against("u", "7")
    }

    #[test]
    fn a_change_of_an_existing_object_needs_both_preconditions() {
        for verb in [Verb::Replace, Verb::Patch, Verb::Apply, Verb::Delete] {
            validate(&intent(verb, json!({}))).unwrap();
            for (uid, version) in [("", ""), ("u", ""), ("", "7"), ("u", "0"), ("u", "00")] {
                assert!(
                    validate(&intent(verb, json!({})).against(uid, version)).is_err(),
                    "{verb:?} {uid} {version}"
                );
            }
        }
    }

    #[test]
    fn a_body_cannot_undo_the_preconditions() {
        let hostile = json!({"metadata": {"uid": null, "resourceVersion": "0"}, "preconditions": 1});
        for verb in [Verb::Replace, Verb::Patch, Verb::Apply] {
            let metadata = &of(&intent(verb, hostile.clone())).body["metadata"];
            assert_eq!((&metadata["uid"], &metadata["resourceVersion"]), (&json!("u"), &json!("7")));
        }
        assert_eq!(
            of(&intent(Verb::Delete, hostile)).body["preconditions"],
            json!({"uid": "u", "resourceVersion": "7"})
        );
        let patch = of(&intent(Verb::Patch, json!([{"op": "remove", "path": "/x"}])).json_patch()).body;
        assert_eq!(patch[2], json!({"op": "replace", "path": "/metadata/resourceVersion", "value": "7"}));
    }

    #[test]
    fn an_eviction_and_a_binding_are_guarded_like_any_change() {
        for (subresource, place) in [("eviction", "/deleteOptions/preconditions"), ("binding", "/metadata")] {
            let create = intent(Verb::Create, json!({"deleteOptions": 1})).subresource(subresource);
            let guard = of(&create).body.pointer(place).unwrap().clone();
            assert_eq!((&guard["uid"], &guard["resourceVersion"]), (&json!("u"), &json!("7")));
            assert!(validate(&create.against("", "")).is_err());
        }
    }

    #[test]
    fn a_dry_run_of_a_delete_says_so_in_its_body() {
        assert_eq!(of(&intent(Verb::Delete, Value::Null).dry_run()).body["dryRun"], json!(["All"]));
    }

    #[test]
    fn an_intent_cannot_reach_past_its_target() {
        let named = |name: &str| Intent::get(Target::new("v1", "Pod", "ns", name));
        let refused = [
            named(""),
            named(".."),
            named("a/log"),
            named("a").subresource("exec"),
            intent(Verb::Create, json!({})).subresource("token"),
            intent(Verb::Create, json!({"metadata": {"name": "b"}})),
            intent(Verb::Patch, json!({"metadata": null})),
            intent(Verb::Patch, json!([])),
            intent(Verb::Replace, json!("text")),
        ];
        for intent in refused {
            assert_eq!(validate(&intent).unwrap_err().code, Code::Invalid, "{intent:?}");
        }
    }
}
